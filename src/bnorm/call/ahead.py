"""Compile the kernels that later calls are known to need, all at once and so side by side."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator

from bnorm import settings
from bnorm.arrays import NUMPY
from bnorm.backend import native
from bnorm.backend.native import front as front
from bnorm.definition.activations import TABLE, Activation, parse
from bnorm.definition.problem import Problem
from bnorm.dispatch import eligibility
from bnorm.errors import UnsupportedError
from bnorm.host import stacks


def _forward(dtype: str, activation: Activation | None = None, residual: bool = False) -> Problem:
    """The shape is any, since the kernels do not depend on it."""
    return Problem("forward", 2, 1, 1, dtype, activation=activation, residual=residual)


def _fused(dtype: str, name: str) -> Problem:
    """Return the backward of a layer whose activation PyTorch has applied."""
    plain, activation = _forward(dtype), parse(name)
    assert activation is not None
    rounds_z = plain.rounding_matters(activation)
    return plain.backward(None)._replace(activation=activation, rounds_z=rounds_z)


def _step(forward: Problem) -> tuple[Problem, Problem]:
    return forward, forward.backward(None)


def _behind_pytorch(dtype: str) -> tuple[Problem, Problem]:
    """Return a step under `enable`, whose backward refines the statistics that PyTorch saved."""
    forward, backward = _step(_forward(dtype))
    return forward, backward._replace(saved_as=dtype)


def _usual(dtype: str) -> Iterator[Problem]:
    yield from _behind_pytorch(dtype)
    for activation in None, *map(parse, TABLE):
        yield from _step(_forward(dtype, activation))
    yield from (_fused(dtype, name) for name in TABLE)
    for activation in None, Activation("relu"):
        yield from _step(_forward(dtype, activation, residual=True))
    for activation in map(parse, TABLE):  # A frozen layer keeps z or y in the place of x.
        yield _forward(dtype, activation, residual=True).backward(None)._replace(gated=True)


def usual(dtypes: Iterable[str]) -> None:
    """Compile all that a call of these types can need, but for masks and rarer adds."""
    problems = [problem for dtype in dtypes for problem in _usual(dtype)]
    _require(problems)
    native.BACKEND.compile_ahead(problems, with_front=sys.platform == "linux")


def _require(problems: Iterable[Problem]) -> None:
    for problem in problems:
        if reasons := eligibility.unsupported_reasons("native", problem, NUMPY, strict=True):
            raise UnsupportedError(f"the native kernels cannot be used: {'; '.join(reasons)}")


def require_front(torch_version: str) -> None:
    """Compile the front beside the kernels of its self-test, or raise the reason against it."""
    if reason := front.why_unavailable(torch_version):
        raise UnsupportedError(reason)
    if switch := next((s for s in settings.AT_START.disable if s[:2] == ("native", None)), None):
        raise UnsupportedError(f"the native kernels are switched off by {switch.source}")
    _require(problems := _behind_pytorch("float32"))
    native.BACKEND.compile_ahead(problems, with_front=True)


@functools.lru_cache(maxsize=64)
def for_training(dtype: str, fused: tuple[str, ...], now: settings.Settings) -> None:
    """Compile a step on the CPU, and a backward through each activation that may be fused.

    It is only a head start. If it fails, each call compiles what it needs, and reports why not.
    """
    problems = [*_step(_forward(dtype)), *(_fused(dtype, name) for name in fused)]
    if now.prefer[:1] not in ((), ("native",)) or stacks.this.is_small:
        return
    if not any(eligibility.unsupported_reasons("native", problem, NUMPY) for problem in problems):
        with contextlib.suppress(Exception):
            native.BACKEND.compile_ahead(problems)
