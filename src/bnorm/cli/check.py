"""`bnorm check`."""

import collections
from typing import Annotated, Any, NamedTuple

import typer

from bnorm.checkpoints import health, reading
from bnorm.cli import output
from bnorm.layer import BatchNorm

_FLAGS = ("fix_gamma", "use_global_stats", "lock_gamma_beta", "use_log_std")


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


def _print(rows: list[Row], assumptions: str | None) -> None:
    # What every layer has in common is said once, which leaves the names room.
    settings = [
        {"eps": f"{r.eps:g}", "momentum": str(r.momentum), "axis": str(r.axis)}
        | {"flags": ",".join(r.flags)}
        for r in rows
    ]
    differing = [key for key in settings[0] if len({each[key] for each in settings}) > 1]
    output.print_table(
        ("health", "channels", *differing, "layer"),
        (
            (row.health, "x".join(map(str, row.channels)), *map(own.get, differing), row.name)
            for row, own in zip(rows, settings, strict=True)
        ),
    )
    if common := [f"{k} {v}" for k, v in settings[0].items() if v and k not in differing]:
        print()
        output.say(f"Every layer has {', '.join(common)}.")
    # Each piece of advice is given once, under all that it answers.
    groups: dict[tuple[str, str], dict[str, list[str]]] = collections.defaultdict(dict)
    for row in rows:
        for level, _, what, advice in row.findings:
            groups[level, advice].setdefault(what, []).append(row.name)
    for level, advice in sorted(groups, key=lambda key: health.LEVELS.index(key[0])):
        print()
        for what, names in groups[level, advice].items():
            which = "every layer" if len(names) == len(rows) > 1 else ", ".join(names)
            output.say(f"{level}: {which}: {what}", later="    ")
        output.say(f"{advice}.", "  ", "  ")
    counts = collections.Counter(row.health for row in rows)
    summary = ", ".join(f"{counts[level]} {level}" for level in health.LEVELS if counts[level])
    print(f"\nBatchNorms by their worst finding: {summary}.")
    if assumptions:
        output.say(f"The file does not hold every setting. Assumed: {assumptions}.")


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
        output.print_json({"layers": rows, "unresolved": checkpoint.unresolved})
    elif not (rows or checkpoint.unresolved):
        output.say(f"{file} has no BatchNorm.")
    else:
        if rows:
            _print(rows, reading.assumptions(checkpoint))
        for name, reason in checkpoint.unresolved.items():
            output.say(f"{name} could not be checked: {reason}.")
    if rows and rows[0].health == health.ERROR:
        raise typer.Exit(1)
