"""Lines and tables for people, and JSON for programs."""

import dataclasses
import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from bnorm.host.text import as_text

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_BAR = 20
# A bar ends at so many times the shortest, so that one very slow back end does not flatten all.
_LONGEST_BAR = 5


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):  # a name that is not UTF-8
        return value.decode(errors="backslashreplace")
    # JSON has no NaN or infinity.
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: object) -> None:
    print(json.dumps(_plain(value), indent=2))


def width() -> int:
    """A pipe has no width, and a sentence that stays on one line can be searched."""
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    return max(shutil.get_terminal_size().columns, 40) if has_width else sys.maxsize


def say(text: object, first: str = "", later: str = "") -> None:
    """Print the text in lines that fit, after these indents. Only a word that fits none is cut."""
    lines = textwrap.fill(
        as_text(text),
        width(),
        initial_indent=first,
        subsequent_indent=later,
        break_on_hyphens=False,
    )
    print(lines or first.rstrip())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column takes the room that is left, or the next line if that is too little."""
    cells = [[as_text("" if cell is None else cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    for *fixed, last in cells:
        start = "".join(cell.ljust(room) for cell, room in zip(fixed, widths, strict=False))
        room, longest = width() - len(start), max(map(len, last.split()), default=0)
        if len(last) > room and (longest > room or room < width() // 2):
            say("", start)
            start = "    "
        say(last, start, " " * len(start))


def bars(seconds: Mapping[str, float]) -> dict[str, str]:
    longest = min(max(seconds.values()), _LONGEST_BAR * min(seconds.values())) or 1.0
    return {
        name: "#" * max(round(_BAR * min(taken / longest, 1)), 1) + ">" * (taken > longest)
        for name, taken in seconds.items()
    }


def verdict(seconds: Mapping[str, float]) -> str:
    """Name the fastest back end, and its margin over the next."""
    winner, *others = sorted(seconds, key=seconds.__getitem__)
    if not others:
        return f"{winner} is the only back end that serves it"
    margin = seconds[others[0]] / (seconds[winner] or 1e-12)
    return f"{winner} wins, {margin:.2f}x as fast as {others[0]}"
