"""The result of `diagnose`, and how a terminal and a notebook show it."""

import dataclasses
import html
import math
import re
import textwrap
from typing import Any, NamedTuple

from bnorm.host.text import as_text

_WIDTH, _BAR, _LIMIT_AT = 80, 10, 3
_LEGEND = (
    "The median channel's mean lies so many deviations from the stored one, and its variance is so "
    "many times the stored one. A bar that passes the mark has drifted too far."
)


class Row(NamedTuple):
    """One BatchNorm. The figures are None if it is frozen, has no statistics or was not called."""

    name: str
    shift: float | None = None  # The median channel's mean is so many deviations from the stored.
    variance_ratio: float | None = None  # Its variance is so many times the stored one.
    drift: float | None = None  # This is the larger of the two, as a share of its limit.
    values: float | None = None  # A batch gives it so many values for each channel.
    kind: str | None = None  # This is the cause that applies to it, if any does.


class Finding(NamedTuple):
    level: str
    kind: str
    what: str
    advice: str
    layer: str


def _length(row: Row) -> int:
    """The scale is linear up to the limit, and then gives each doubling two more places."""
    drift = math.inf if row.drift != row.drift else row.drift or 0.0
    return round(
        min(drift * _LIMIT_AT if drift <= 1 else _LIMIT_AT + 1 + 2 * math.log2(drift), _BAR)
    )


def _bar(row: Row) -> str:
    bar = ("#" * _length(row)).ljust(_BAR)
    return f"{bar[:_LIMIT_AT]}|{bar[_LIMIT_AT:]}"


def _figures(row: Row) -> tuple[str, str]:
    if row.shift is None or row.variance_ratio is None:
        return "-", "-"
    return (
        f"{row.shift:.2f}" if row.shift < 100 else f"{row.shift:.2g}",
        f"{row.variance_ratio:.2g}x",
    )


def _sentences(finding: Finding) -> tuple[str, str]:
    where = as_text(finding.layer) or "the model"
    return f"{finding.level}, {finding.kind}, in {where}: {finding.what}.", f"{finding.advice}."


def _wrapped(text: str, indent: str = "") -> list[str]:
    whole_words: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    # A call of a function stays in one piece, so that it can be copied.
    text = re.sub(r"\w\([^)]*\)", lambda call: call[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, **whole_words
    )
    return [line.replace("\0", " ") for line in lines]


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    layers: list[Row]
    gap: float  # The relative L2 distance between the outputs with stored and batch statistics.
    findings: list[Finding]

    def _verdict(self) -> str:
        gap = f"Stored and batch statistics give outputs that are {self.gap:.1%} apart."
        gap = "The gap between the two modes is not a number." if math.isnan(self.gap) else gap
        return gap if self.findings else f"No fault was found. {gap}"

    def __repr__(self) -> str:
        lines = [f"{'drift':<{_BAR + 1}} {'mean':>5} {'var':>6} layer"]
        for row in self.layers:
            shift, ratio = _figures(row)
            lines.append(f"{_bar(row)} {shift:>5} {ratio:>6} {as_text(row.name)}".rstrip())
        lines += ["", *_wrapped(_LEGEND), "", *_wrapped(self._verdict())]
        for what, advice in map(_sentences, self.findings):
            lines += ["", *_wrapped(what), *_wrapped(advice, "  ")]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(self._verdict())}</p>"]
        for what, advice in map(_sentences, self.findings):
            parts.append(f"<p><b>{html.escape(what)}</b><br>{html.escape(advice)}</p>")
        headings = "".join(f"<th>{h}</th>" for h in ("layer", "mean", "variance", "drift", "cause"))
        parts.append(f"<table><tr>{headings}</tr>")
        for row in self.layers:
            colour = "#d55e00" if _length(row) > _LIMIT_AT else "#0072b2"
            bar = (
                f'<svg width="{10 * _BAR}" height="12"><rect width="{10 * _length(row)}" '
                f'height="12" fill="{colour}"/><rect x="{10 * _LIMIT_AT}" width="1" height="12" '
                'fill="gray"/></svg>'
            )
            cells = html.escape(as_text(row.name)), *_figures(row), bar, row.kind or ""
            parts.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
        return "\n".join([*parts, f"</table><p>{html.escape(_LEGEND)}</p>"])
