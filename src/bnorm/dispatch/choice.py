"""Choose the back end for a problem: an explicit choice, then a measurement, then the default."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from bnorm import settings
from bnorm.backend import registry
from bnorm.backend.base import DEFAULT, UNCHECKED, Kernel
from bnorm.definition.description import Call
from bnorm.dispatch import eligibility, health, tuning
from bnorm.dispatch.decision import Decision
from bnorm.dispatch.store import Timing
from bnorm.errors import UnsupportedError


class Choice(NamedTuple):
    backend: str
    chosen_by: str
    kernel: Kernel


def _timings(call: Call, may_measure: bool) -> tuple[Timing, ...]:
    problem = call.problem
    may_measure = may_measure and settings.current().autotune and problem.op != "backward"
    if may_measure and not call.library.is_capturing(problem.device):
        with tuning.lock:
            if tuning.is_tunable(problem) and not tuning.stored(problem, call.library):
                try:
                    tuning.measure(problem, call.library)
                except Exception as error:
                    # Its scratch data and float64 check take many times what the call does.
                    if not health.is_out_of_memory(error):
                        raise
                    settings.log.info("there is too little memory to tune %s", problem)
    return tuning.stored(problem, call.library)


def ranking(call: Call, strict: str | None, measured: bool = True) -> Iterator[tuple[str, str]]:
    """Yield the back ends in the order in which they are tried, each with what put it there."""
    if strict is not None:
        yield strict, "argument"
        return
    if call.problem.forward_backend is not None:
        yield call.problem.forward_backend, "forward"
    now = settings.current()
    yield from ((name, now.preferred_by) for name in now.prefer)
    if measured:
        timings = _timings(call, may_measure=True)
        # On a tiny problem, noise can put the reference first.
        yield from (
            (t.backend, "tuning")
            for t in timings
            if t.seconds is not None and t.backend in registry.ORDER and t.backend != "reference"
        )
    yield from ((name, "default") for name in registry.ORDER)


def _variant(call: Call, name: str) -> str:
    known = registry.get(name).variants(call.problem)
    for timing in _timings(call, may_measure=False):
        if timing.backend == name and timing.seconds is not None and timing.variant in known:
            return timing.variant
    return DEFAULT


def choose(call: Call, strict: str | None) -> Choice | None:
    problem, library = call.problem, call.library
    for name, chosen_by in ranking(call, strict):
        if not eligibility.unsupported_reasons(name, problem, library, strict=strict is not None):
            is_unchecked = strict is not None and registry.get(name).checks_results
            variant = UNCHECKED if is_unchecked else _variant(call, name)
            kernel = eligibility.prepare(name, problem, library, variant)
            if kernel is not None:
                return Choice(name, chosen_by, kernel)
    return None


def _outranked(winner: str | None, chosen_by: str | None) -> str:
    """Return the reason against a back end that could have served."""
    return {
        "config": f"config() prefers {winner}",
        "variable": f"BNORM_PREFER prefers {winner}",
        "tuning": f"{winner} was faster in a stored tuning",
        "forward": f"forward ran on {winner}",
    }.get(chosen_by or "", f"it comes after {winner} in the default order")


def _on_a_gpu(call: Call, winner: str | None, chosen_by: str) -> str | None:
    """Say where the modules of `bnorm.torch` differ from this choice."""
    if winner == "cudnn" and chosen_by == "default":
        return (
            f"The modules of bnorm.torch run PyTorch's own operator here. {how_to_prefer('cudnn')}."
        )
    if call.problem.has_batch_options or (
        chosen_by == "tuning" and tuning.kernels_won(call.problem, call.library)
    ):
        return None
    return f"bnorm.torch.fuse leaves this to PyTorch's own operator. {how_to_prefer('triton')}."


def how_to_prefer(name: str) -> str:
    return f"To use {name}, set BNORM_PREFER={name} or enter bnorm.config(prefer={name!r})"


def decision(
    call: Call,
    strict: str | None,
    winner: str | None,
    chosen_by: str | None,
    against: dict[str, list[str]],
    **details: Any,
) -> Decision:
    """Return the record of a choice. `against` holds the reasons against each back end."""
    rejected = {}
    for name, reasons in against.items():
        named_another = [] if strict in (None, name) else [f"backend= names {strict}"]
        if name != winner:
            rejected[name] = named_another + reasons or [_outranked(winner, chosen_by)]
    if winner is None and strict is None and call.problem.device != "cpu":
        details["fallback"] = "No back end serves this, so bnorm.torch runs PyTorch's own operator."
    elif chosen_by in ("default", "tuning") and call.problem.device_type == "cuda":
        details["fallback"] = details.get("fallback") or _on_a_gpu(call, winner, chosen_by)
    return Decision(str(call.problem), winner, chosen_by, rejected, call.copies, **details)


def describe(call: Call, strict: str | None, choice: Choice | None) -> Decision:
    winner, chosen_by, kernel = choice or (None, None, None)
    against = {
        name: eligibility.unsupported_reasons(
            name, call.problem, call.library, strict=name == strict, complete=True
        )
        for name in registry.ORDER
        if name != winner
    }
    timings = list(_timings(call, may_measure=False)) if winner else []
    return decision(
        call,
        strict,
        winner,
        chosen_by,
        against,
        kernel=kernel.description if kernel else None,
        timings=timings,
        fallback=None if strict else tuning.why_stock(call.problem, call.library),
    )


def require(call: Call, strict: str | None) -> Choice:
    choice = choose(call, strict)
    if choice is None:
        refusal = describe(call, strict, None)
        if strict is None:
            raise UnsupportedError(f"no back end can serve {refusal}")
        raise UnsupportedError(
            f"backend={strict!r} cannot serve {call.problem}: "
            f"{'; '.join(refusal.rejected[strict])}. Leave backend out to let another serve"
        )
    if settings.log.isEnabledFor(logging.INFO):
        settings.log.info("%s", describe(call, strict, choice))
    return choice
