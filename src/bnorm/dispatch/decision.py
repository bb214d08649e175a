"""The record of which back end serves a call, and why."""

import textwrap
from dataclasses import dataclass, field

from bnorm.dispatch.store import Timing

CHOSEN_BY = {
    "argument": "named by backend=",
    "config": "preferred by config()",
    "variable": "preferred by BNORM_PREFER",
    "tuning": "fastest in a stored tuning",
    "forward": "forward ran there",
    "default": "first in the default order that can serve",
}


@dataclass(frozen=True)
class Decision:
    """What `explain` found out about one call. Print it for a table.

    `backend` is the one that serves, or None, and `chosen_by` says what put it first. `rejected`
    has the reasons against each other back end. `copies` lists the arrays that would be copied,
    `kernel` describes the kernel, and `timings` has any stored tuning. `fallback` says where the
    modules of `bnorm.torch` would run PyTorch's operator instead.
    """

    problem: str
    backend: str | None  # None if nothing can serve
    chosen_by: str | None  # argument, config, variable, tuning, forward or default
    rejected: dict[str, list[str]]
    copies: list[str] = field(default_factory=list)
    kernel: str | None = None
    timings: list[Timing] = field(default_factory=list)
    fallback: str | None = None  # why a module of bnorm.torch would run PyTorch's operator
    prediction: bool = False  # made for a described device, not on a real one

    @property
    def _why(self) -> str:
        return CHOSEN_BY.get(self.chosen_by or "", "")

    def __str__(self) -> str:
        return self.as_text(100)

    def as_text(self, width: int) -> str:
        """Return the decision as it is printed, in lines of at most this width."""
        rows = []
        if self.backend is not None:
            rows += [(self.backend, "runs", self._why)]
            if self.kernel:
                rows.append(("", "", f"kernel: {self.kernel}"))
        for name, reasons in self.rejected.items():
            rows += [(name, "no", reasons[0]), *(("", "", reason) for reason in reasons[1:])]
        rows += [("", "copy", copy) for copy in self.copies]
        for name, variant, seconds, rejected in self.timings:
            result = f"rejected: {rejected}" if seconds is None else f"{seconds * 1e3:.3f} ms"
            rows.append((name, "timed", f"{variant}: {result}"))
        lines = textwrap.wrap(self.problem, width)
        lines += textwrap.wrap(self.fallback or "", width)
        if self.prediction:
            lines.append("This is a prediction: it assumes that cuDNN and Triton are installed.")
        for name, verdict, text in rows:
            start = f"  {name:<10} {verdict:<6} "
            lines += textwrap.wrap(
                text,
                width,
                initial_indent=start,
                subsequent_indent=" " * len(start),
                break_long_words=False,
                break_on_hyphens=False,
            )
        return "\n".join(lines)
