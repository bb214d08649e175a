"""`bnorm check`."""

import collections
import itertools
from typing import Annotated, Any, NamedTuple

import typer

from bnorm.checkpoints import health, reading
from bnorm.cli import output
from bnorm.layer import BatchNorm

_FLAGS = ("fix_gamma", "use_global_stats", "lock_gamma_beta", "use_log_std")
_MOST_LISTED = 12  # With more layers, the sound ones and the notes are only counted.
_SHORTEST_PREFIX = 16


class Row(NamedTuple):
    name: str
    health: str
    channels: tuple[int, ...]
    convention: str
    eps: float
    momentum: float | None
    axis: Any
    flags: list[str]
    assumed: list[str]
    findings: list[health.Finding]


def _row(name: str, layer: BatchNorm, assumed: list[str]) -> Row:
    flags = [flag for flag in _FLAGS if getattr(layer, flag)]
    flags += [f"no {part}" for part in ("weight", "bias") if getattr(layer, part) is None]
    found, shape = health.findings(layer), layer.running_mean.shape
    settings = layer.convention, layer.eps, layer.momentum, layer.axis
    return Row(
        name, found[0].level if found else health.OK, shape, *settings, flags, assumed, found
    )


def _print_layers(rows: list[Row], listed: list[Row], prefix: str) -> None:
    """What every layer has in common is said once, which leaves the names room."""
    settings = {
        r.name: {"eps": f"{r.eps:g}", "momentum": str(r.momentum), "axis": str(r.axis)}
        | {"flags": ",".join(r.flags)}
        for r in rows
    }
    first = settings[rows[0].name]
    differing = [key for key in first if len({each[key] for each in settings.values()}) > 1]
    if listed:
        cells = (
            (r.health, "x".join(map(str, r.channels)), *map(settings[r.name].get, differing))
            for r in listed
        )
        names = (row.name.removeprefix(prefix) for row in listed)
        lines = ((*own, name) for own, name in zip(cells, names, strict=True))
        output.print_table(("health", "channels", *differing, "layer"), lines)
        print()
    common = [f"{key} {value}" for key, value in first.items() if value and key not in differing]
    sentences = [f"Every layer has {', '.join(common)}."] if common else []
    sentences += [f"Every name begins with {prefix}"] if prefix else []
    output.say(" ".join(sentences))


def _print_findings(rows: list[Row], prefix: str, counts_notes: bool) -> None:
    """Each piece of advice is given once, under all that it answers."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = collections.defaultdict(dict)
    for row in rows:
        for level, _, what, advice in row.findings:
            groups[level, advice].setdefault(what, []).append(row.name.removeprefix(prefix))
    for level, advice in sorted(groups, key=lambda key: health.LEVELS.index(key[0])):
        print()
        for what, names in (found := groups[level, advice]).items():
            which = "every layer" if len(names) == len(rows) > 1 else ", ".join(names)
            count = sum(map(len, found.values()))
            if level == health.NOTE and counts_notes and count > 1 and len(names) < len(rows):
                output.say(f"note: {count} layers, such as {names[0]}: {what}", later="    ")
                break
            output.say(f"{level}: {which}: {what}", later="    ")
        output.say(f"{advice}.", "  ", "  ")


def _print(rows: list[Row], checkpoint: reading.Checkpoint) -> None:
    is_long = len(rows) > _MOST_LISTED
    listed = [row for row in rows if not is_long or row.health in (health.ERROR, health.WARNING)]
    parts = zip(*(row.name.split(".")[:-1] for row in rows), strict=False)
    prefix = "".join(f"{same[0]}." for same in itertools.takewhile(lambda p: len({*p}) == 1, parts))
    prefix = prefix if len(rows) > 1 and len(prefix) >= _SHORTEST_PREFIX else ""
    _print_layers(rows, listed, prefix)
    _print_findings(rows, prefix, counts_notes=is_long)
    counts = collections.Counter(row.health for row in rows)
    summary = ", ".join(f"{counts[level]} {level}" for level in health.LEVELS if counts[level])
    print()
    output.say(f"BatchNorms by their worst finding: {summary}." + " --json lists all." * is_long)
    if assumptions := reading.assumptions(checkpoint):
        output.say(f"The file does not hold every setting. Assumed: {assumptions}.")
    for remark in reading.remarks(checkpoint):
        output.say(f"{remark[0].upper()}{remark[1:]}.")


def check(
    file: Annotated[str, typer.Argument(help="A checkpoint's file or folder.")],
    eps: Annotated[float | None, typer.Option(help="For a file that does not hold it.")] = None,
    symbol: Annotated[str | None, typer.Option(help="MXNet's JSON, if it lies elsewhere.")] = None,
    json: output.Json = False,
) -> None:
    """List a checkpoint's BatchNorms and their health, worst first."""
    checkpoint = reading.opened(file, symbol, eps=eps)
    rows = [
        _row(name, layer, list(checkpoint.assumed.get(name, ())))
        for name, layer in checkpoint.layers.items()
    ]
    rows.sort(key=lambda row: health.LEVELS.index(row.health))
    if json:
        output.print_json(
            {"layers": rows, "unresolved": checkpoint.unresolved, "remarks": checkpoint.remarks}
        )
    elif not (rows or checkpoint.unresolved):
        output.say(f"bnorm found no BatchNorm with running statistics in {file}.")
    else:
        if rows:
            _print(rows, checkpoint)
        for name, reason in checkpoint.unresolved.items():
            output.say(f"{name} could not be checked: {reason}.")
    if rows and rows[0].health == health.ERROR:
        raise typer.Exit(1)
