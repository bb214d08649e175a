"""Whether each back end can be used in this process, found out once."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

from bnorm import settings
from bnorm.arrays import Library
from bnorm.backend import registry
from bnorm.backend.base import DEFAULT, Backend, NotInstalledError
from bnorm.definition.problem import Problem
from bnorm.dispatch import cache
from bnorm.dispatch.probe import Probe
from bnorm.host import process


class Health(NamedTuple):
    version: str | None
    fault: str | None = None


_known: dict[str, Health] = {}
_checked: set[Hashable] = set()  # It has the names of back ends, and the self-tests of kernels.
_lock = process.Lock()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. Loaders and PyTorch's allocator say so only in their message."""
    words = "cannot allocate memory", "can't allocate memory", "failed to map segment"
    is_said = any(each in str(error).lower() for each in words)
    return is_said or isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__


def drop(name: str, fault: str) -> None:
    """Stop using a back end that is present and does not work."""
    with _lock:
        before = _known.get(name, Health(None))
        if before.fault:
            return
        _known[name] = Health(before.version, fault)
    cache.clear()
    settings.log.info("dropped %s: %s", name, fault)
    warnings.warn(f"bnorm will not use {name}: {fault}", RuntimeWarning, stacklevel=2)


def failure(action: str, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"it failed to {action}: {cause}"


def drop_for(name: str, action: str, error: Exception) -> None:
    if is_out_of_memory(error):
        raise error
    settings.log.debug("%s failed to %s", name, action, exc_info=error)
    drop(name, failure(action, error))


def loaded(name: str) -> Health:
    if name not in _known:
        with _lock:
            try:
                if name not in _known:
                    _known[name] = Health(registry.get(name).load())
            except NotInstalledError as error:
                _known[name] = Health(None, str(error))
            except Exception as error:
                drop_for(name, "load", error)
    return _known[name]


def _fault_of(backend: Backend, library: Library, variant: str, *problems: Problem) -> str | None:
    kernels = [backend.prepare(problem, library, variant) for problem in problems]
    fault = Probe(library, *problems).disagreement(*kernels)
    return fault and f"it failed the known-answer check: in {problems[0].op}, {fault}"


def _known_answer(backend: Backend, library: Library, device: str) -> str | None:
    shapes, threads = [(6, 8, 1), (6, 8, 5)], 1
    if "cuda" not in backend.support.devices:
        # A CPU library divides only a larger problem among threads, and may get that wrong.
        shapes, threads = [*shapes, (2048, 32, 1), (8, 32, 256)], max(library.threads(), 2)
    for shape in shapes:
        forward = Problem("forward", *shape, "float32", device, threads, eps=1e-3)
        forward = forward._replace(weight="float32", bias="float32")
        infer = forward._replace(op="infer", frozen=True, mean="float32", var="float32")
        for problems in (forward, forward.backward(backend.name)), (infer,):
            if fault := _fault_of(backend, library, DEFAULT, *problems):
                return fault
    return None


def checked(name: str, library: Library, device: str) -> Health:
    """Load a back end, and test a vendor's library against known answers on this device.

    The check reads its results, so it is put off while a graph is captured.
    """
    backend = registry.get(name)
    is_due = not loaded(name).fault and backend.needs_check and name not in _checked
    if is_due and not library.is_capturing(device):
        with _lock:
            if name not in _checked:
                try:
                    fault = _known_answer(backend, library, device)
                except Exception as error:
                    drop_for(name, "run the known-answer check", error)
                else:
                    if fault:
                        drop(name, fault)
                _checked.add(name)
    return _known[name]


def check_kernel(name: str, problem: Problem, library: Library) -> None:
    """Try the machine code that this problem would run, once. A wrong answer drops the back end."""
    backend = registry.get(name)
    self_test = backend.self_test(problem)
    if self_test is None or (name, self_test) in _checked or library.is_capturing(problem.device):
        return
    small, variant = self_test
    if fault := _fault_of(backend, library, variant, small):
        drop(name, fault)
        raise RuntimeError(fault)
    _checked.add((name, self_test))
