"""Every reason why a back end cannot, or may not, serve a problem."""

import functools

from bnorm import settings
from bnorm.arrays import Library
from bnorm.backend import empty, registry, sections
from bnorm.backend.base import Kernel
from bnorm.definition.problem import Problem
from bnorm.dispatch import health

# Each back end's last failure is kept for `explain`. It does not prevent another try.
_last_failure: dict[str, tuple[Problem, str]] = {}


def switches(name: str, op: str | None) -> list[str]:
    return [
        f"switched off{f' for {switch.op}' if switch.op else ''} by {switch.source}"
        for switch in settings.current().disable
        if switch.backend == name and switch.op in (None, op)
    ]


def unsupported_reasons(
    name: str, problem: Problem, library: Library, *, strict: bool = False, complete: bool = False
) -> list[str]:
    """Return the reasons why a back end cannot serve. An empty list means that it can.

    `strict` overrides the switches, as `backend=` does. Unless the list must be `complete`, a
    library that is ruled out already is not loaded; one that is switched off never is.
    """
    backend = registry.get(name)
    found = [] if strict else switches(name, problem.op)
    is_off = bool(found) and bool(switches(name, None))
    found += backend.support.unsupported_reasons(problem)
    if problem.device_type == "cuda" and not strict:
        found += library.switches(name)
    if is_off or problem.device_type not in backend.support.devices or (found and not complete):
        return found
    if fault := health.checked(name, library, problem.device).fault:
        return [*found, fault]
    if complete and _last_failure.get(name, (None,))[0] == problem:
        found.append(_last_failure[name][1])
    return found + backend.unsupported_reasons(problem)


def _kernel(name: str, library: Library, variant: str, problem: Problem) -> Kernel:
    # On a GPU, to fill the block by array operations would take seven launches.
    only_fills = problem.frozen and problem.stage == "moments" and name != "triton"
    if problem.size == 0 or only_fills:
        return empty.prepare(problem, library)
    health.check_kernel(name, problem, library)
    return registry.get(name).prepare(problem, library, variant)


def prepare(name: str, problem: Problem, library: Library, variant: str) -> Kernel | None:
    """Return the kernel, or None if the back end fails.

    A failure drops the back end, unless the fault lies with this shape alone.
    """
    kernel = functools.partial(_kernel, name, library, variant)
    try:
        if problem.has_batch_options and problem.op == "backward":
            return sections.prepare_backward(problem, library, kernel)
        return kernel(problem)
    except Exception as error:
        if health.is_out_of_memory(error):
            raise
        action = f"prepare {problem}"
        ordinary = problem._replace(outer=8, channels=8, inner=8, batch=8)
        try:
            registry.get(name).prepare(ordinary, library, variant)
        except Exception:
            health.drop_for(name, action, error)
        _last_failure[name] = problem, health.failure(action, error)
        return None
