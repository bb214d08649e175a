"""The result of `diagnose`, and how a terminal and a notebook show it."""

import dataclasses
import html
import math
import re
import textwrap
from typing import NamedTuple

from bnorm.host.text import as_text

_WIDTH, _BAR, _LIMIT_AT = 80, 10, 3
_LEGEND = (
    "The median channel's mean lies so many deviations from the stored one, and its variance is so "
    "many times the stored one. A bar that passes the mark has drifted too far."
)


class Row(NamedTuple):
    """One BatchNorm. The figures are None if it was skipped."""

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
    cure: str | None = None  # It is "recalibrate" or "eps", if that was tried and lowered the loss.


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
    # A call of a function stays in one piece, so that it can be copied.
    text = re.sub(r"\w\([^)]*\)", lambda call: call[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    layers: list[Row]
    gap: float  # The relative L2 distance between the outputs with stored and batch statistics.
    findings: list[Finding]
    trials: dict[str, float]  # Each has its mean loss.
    skipped: dict[str, str]  # Each layer that was not examined has its reason.
    _is_sound: bool

    def _verdict(self) -> list[str]:
        examined = sum(row.drift is not None for row in self.layers)
        count = f"{examined} of {examined + len(self.skipped)} layers were examined."
        gap = f"Stored and batch statistics give outputs that are {self.gap:.1%} apart."
        gap = "The gap between the two modes is not a number." if math.isnan(self.gap) else gap
        if not examined:
            verdict = f"{count} So nothing is known of their statistics."
        elif self._is_sound:
            verdict = f"No fault was found. {count} {gap}"
        else:
            verdict = f"{count} {gap}" + " No cause was found for that." * (not self.findings)
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(as_text(name) or "the model")
        return [verdict] + [
            f"Skipped, as {reason}: {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
            for reason, names in by_reason.items()
        ]

    def __repr__(self) -> str:
        lines = [f"{'drift':<{_BAR + 1}} {'mean':>5} {'var':>6} layer"]
        for row in self.layers:
            shift, ratio = _figures(row)
            lines.append(f"{_bar(row)} {shift:>5} {ratio:>6} {as_text(row.name)}".rstrip())
        lines += ["", *_wrapped(_LEGEND), ""]
        lines += [line for sentence in self._verdict() for line in _wrapped(sentence)]
        lines += ["", f"{'trial':<12} {'loss':>9}"] if self.trials else []
        lines += [f"{name:<12} {loss:>9.4g}" for name, loss in self.trials.items()]
        for what, advice in map(_sentences, self.findings):
            lines += ["", *_wrapped(what), *_wrapped(advice, "  ")]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(sentence)}</p>" for sentence in self._verdict()]
        if self.trials:
            rows = "".join(
                f"<tr><td>{n}</td><td>{loss:.4g}</td></tr>" for n, loss in self.trials.items()
            )
            parts.append(f"<table><tr><th>trial</th><th>loss</th></tr>{rows}</table>")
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
