"""Measure the back ends on a problem, and remember which was fastest.

Training is timed as a forward with its backward, because backward runs where forward ran.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable

from bnorm import settings
from bnorm.arrays import Library
from bnorm.backend import registry
from bnorm.backend.base import DEFAULT, Kernel
from bnorm.definition.problem import Problem
from bnorm.dispatch import cache, eligibility, health, store
from bnorm.dispatch.probe import Probe
from bnorm.dispatch.store import Timing
from bnorm.host import process
from bnorm.host.timing import interleaved_medians

ROUNDS = 9
# Other threads wait for a measurement, and do not disturb it with one of their own.
lock = process.Lock()


def is_tunable(problem: Problem) -> bool:
    is_served = problem.device_type in ("cpu", "cuda")
    is_plain = not (problem.sparse or problem.has_batch_options or problem.stage)
    return is_served and is_plain and problem.size > 0


def key(problem: Problem, library: Library, of_module: bool = False) -> str:
    versions = {
        name: health.loaded(name).version
        for name in registry.ORDER
        if problem.device_type in registry.get(name).support.devices
        and not eligibility.switches(name, None)
    }
    fields = ("outer", "channels", "inner", "dtype", "residual", "frozen", "threads")
    parts = {name: getattr(problem, name) for name in fields}
    parts["activation"] = problem.activation_name
    parts.update(op="infer" if problem.op == "infer" else "train", versions=versions)
    if of_module:
        parts["module"] = True
    return json.dumps({**parts, "hardware": library.hardware(problem.device)}, sort_keys=True)


def stored(problem: Problem, library: Library, of_module: bool = False) -> tuple[Timing, ...]:
    """Return the stored timings, fastest first, of the kernels or of a module and PyTorch's."""
    if not is_tunable(problem) or not (known := store.known()):
        return ()
    return known.get(key(problem, library, of_module), ())


def keep_module_timings(problem: Problem, library: Library, timings: Iterable[Timing]) -> None:
    ranked = sorted(timings, key=lambda t: math.inf if t.seconds is None else t.seconds)
    store.add(key(problem, library, of_module=True), tuple(ranked))
    cache.clear()


def has_module_timings() -> bool:
    return _has_module_timings(cache.generation.value)


@functools.lru_cache(maxsize=1)
def _has_module_timings(generation: int) -> bool:
    """Every new tuning clears the cache, so the answer holds until that is cleared."""
    return any('"module": true' in each for each in store.known())


def kernels_won(problem: Problem, library: Library) -> bool:
    """Whether a stored tuning found a module faster on bnorm's kernels than on PyTorch's."""
    timings = stored(problem, library, of_module=True)
    return len(timings) > 1 and timings[0].backend != "pytorch"


def why_stock(problem: Problem, library: Library) -> str | None:
    """Say why a module runs PyTorch's operator, if a stored tuning found that faster.

    The operator is less accurate, so this choice is made only while autotuning is on.
    """
    if not settings.current().autotune or problem.op == "backward":
        return None
    match stored(problem, library, of_module=True):
        case [Timing("pytorch", _, float(theirs)), Timing(_, _, float(ours))]:
            return (
                f"A module runs PyTorch's own operator here, which took {theirs * 1e3:.3f} ms "
                f"against {ours * 1e3:.3f} ms in a stored tuning."
            )
    return None


def _backward(problem: Problem, library: Library, name: str, variant: str) -> Kernel | None:
    """Return the backward that would follow a forward on this back end."""
    then = problem.backward(name)
    for candidate in (name, *registry.ORDER):
        if not eligibility.unsupported_reasons(candidate, then, library):
            return eligibility.prepare(
                candidate, then, library, variant if candidate == name else DEFAULT
            )
    return None


def _candidates(problem: Problem, library: Library) -> dict[tuple[str, str], list[Kernel]]:
    found, seen = {}, set()
    for name in registry.ORDER:
        if eligibility.unsupported_reasons(name, problem, library):
            continue
        for variant in registry.get(name).variants(problem):
            forward = eligibility.prepare(name, problem, library, variant)
            if forward is not None and (name, forward.description) not in seen:
                seen.add((name, forward.description))
                is_training = problem.op == "forward"
                backward = _backward(problem, library, name, variant) if is_training else None
                found[name, variant] = [forward, backward] if backward else [forward]
    return found


def measure(
    problem: Problem, library: Library, after_round: Callable[[], None] = lambda: None
) -> bool:
    """Time every eligible back end on scratch data. Return whether the result reached the disk."""
    needed, free = Probe.nbytes(problem), process.free_memory()
    if problem.device == "cpu" and free is not None and needed > free:
        raise MemoryError(f"tuning needs about {needed:,} bytes, and {free:,} are free")
    then = [problem.backward(None)] if problem.op == "forward" else []
    probe = Probe(library, problem, *then)
    sides, rejected = {}, []
    for (name, variant), kernels in _candidates(problem, library).items():
        if fault := probe.disagreement(*kernels):
            rejected.append(Timing(name, variant, None, fault))
        else:
            sides[name, variant] = functools.partial(probe.run, *kernels)
    finish = functools.partial(library.synchronize, problem.device)
    medians = interleaved_medians(sides, ROUNDS, finish, after_round)
    timed = [Timing(*side, medians[side]) for side in sorted(medians, key=medians.__getitem__)]
    written = store.add(key(problem, library), (*timed, *rejected))
    cache.clear()
    return written
