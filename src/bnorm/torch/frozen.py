"""Frozen layers, which multiply and add by hand: those of torchvision, transformers and detectron2.

One is known by its four buffers. A trial of its own forward then confirms that it computes the
formula, with which eps and in which type, and which of its children it applies to the result.
"""

import copy
import functools
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.definition.operands import Inputs, Options
from bnorm.torch import composite, internals, routes
from bnorm.torch.fusion.habits import Habit

_BUFFERS = ("weight", "bias", "running_mean", "running_var")
_USUAL_EPS = (1e-5, 1e-3, 0.0)
_SIMPLE = (bool, int, float, str, type(None))
NOT_THE_FORMULA = "its forward does something other than the formula of a frozen BatchNorm"


class Finding(NamedTuple):
    eps: float
    dtype: torch.dtype  # of the result
    children: tuple[str, ...]


def looks_frozen(module: nn.Module) -> bool:
    buffers = internals.members(module)[1]
    return not isinstance(module, internals.BatchNormBase | torch.jit.ScriptModule) and all(
        buffers.get(name) is not None and buffers[name].dim() == 1 for name in _BUFFERS
    )


def _settings(layer: nn.Module) -> tuple[Any, ...]:
    """The attributes on which a forward might branch, `training` among them."""
    return tuple([pair for pair in vars(layer).items() if isinstance(pair[1], _SIMPLE)])


def _mark(called: list[str], name: str, z: Tensor) -> Tensor:
    """Stands in for a child, and leaves a trace of itself that depends on the order."""
    called.append(name)
    return z * 2 + len(called)


def _run(layer: nn.Module, kind: Any, inputs: Inputs) -> tuple[Tensor, tuple[str, ...]]:
    double, called = copy.copy(layer), list[str]()
    state = vars(double)
    for name, value in state.items():
        if isinstance(value, list | dict | set):
            state[name] = copy.copy(value)
    state.update(zip(_BUFFERS, (values.clone() for values in inputs[1:5]), strict=True))
    state.update(
        {name: functools.partial(_mark, called, name) for name in internals.children(layer)}
    )

    def snapshot() -> Any:
        sizes = [len(value) for value in state.values() if isinstance(value, list | dict | set)]
        return len(state), _settings(double), sizes, [internals.version(state[n]) for n in _BUFFERS]

    before = snapshot()
    result = kind.forward(double, inputs.x.clone())
    if snapshot() != before:
        raise ValueError("the forward has effects of its own")
    return result, tuple(called)


def _trial(layer: nn.Module, kind: Any, rank: int, dtype: torch.dtype) -> Finding | None:
    buffers = internals.members(layer)[1]
    channels = len(buffers["weight"])
    shape = (2, channels, *[3] * (rank - 2))

    def wave(size: int, phase: int) -> Tensor:
        return (torch.arange(size, dtype=torch.float64, device="cpu") * 1.7 + phase).sin()

    # Variances near eps, so that another eps gives another result.
    per_channel = [*(wave(channels, phase) for phase in (1, 2, 3)), (wave(channels, 4) + 2) * 1e-5]
    inputs = Inputs(wave(torch.Size(shape).numel(), 0).reshape(shape), *per_channel)
    typed = (values.to(buffers[n].dtype) for n, values in zip(_BUFFERS, per_channel, strict=True))
    got, children = _run(layer, kind, inputs)
    result_type = _run(layer, kind, Inputs(inputs.x.to(dtype), *typed))[0].dtype
    for eps in (getattr(layer, "eps", 1e-5), *_USUAL_EPS):
        want, called = composite.forward(inputs, Options(1, eps))[0], list[str]()
        for name in children:
            want = _mark(called, name, want)
        if got.shape == want.shape and torch.allclose(got, want, rtol=1e-6, atol=1e-6):
            return Finding(float(eps), result_type, children)
    return None


def trial(layer: nn.Module, kind: Any, rank: int, dtype: torch.dtype) -> Finding | None:
    dice = random.getstate()
    try:
        with internals.unobserved(), torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            finding = _trial(layer, kind, rank, dtype)
            drew = random.getstate() != dice or not torch.equal(before, torch.get_rng_state())
            return None if drew else finding
    except Exception:  # the layer's own code, on input that it may not expect
        return None
    finally:
        random.setstate(dice)


def forward(layer: nn.Module, kind: Any, x: Any, habit: Habit | None) -> Tensor | None:
    """The layer's result, or None if its own forward must run."""
    if habit is None or not looks_frozen(layer):
        return None
    buffers = internals.members(layer)[1]
    weight, bias, mean, var = (buffers[name] for name in _BUFFERS)
    fits = isinstance(x, Tensor) and x.is_floating_point() and x.shape[1:2] == weight.shape
    if not fits or internals.is_intercepted() or mean.requires_grad or var.requires_grad:
        habit.begin("a transform, a tracer or its input needs its own forward")
        return None
    children = tuple(internals.children(layer))
    key = kind.forward, x.dim(), x.dtype, weight.dtype, var.dtype, _settings(layer), children
    if habit.trial is None or habit.trial[0] != key:
        habit.trial = key, trial(layer, kind, x.dim(), x.dtype)
    if (finding := habit.trial[1]) is None:
        habit.begin(NOT_THE_FORMULA)
        return None
    inputs = Inputs(x.to(finding.dtype), weight, bias, mean, var)
    y = routes.normalize(inputs, Options(1, finding.eps), None, habit)
    for name in finding.children:
        y = getattr(layer, name)(y)
    return y
