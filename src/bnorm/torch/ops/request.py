"""One call of a BatchNorm, as the layers hand it to `routes`."""

from collections.abc import Hashable
from typing import NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from bnorm.call.step import Arrays
from bnorm.definition.layout import Axis, channel_axes
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import BadShapeError, BadTypeError, BadValueError, UnsupportedError

Value = TypeVar("Value")

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Peers(NamedTuple):
    """The processes whose batches count as one. No group means all of them."""

    group: ProcessGroup | None


class Key(NamedTuple):
    """What a layer will show on its next call, by which `routes.repeat` knows the call again."""

    arrays: Arrays
    conditions: Hashable


class Request(NamedTuple):
    inputs: Inputs
    options: Options
    running: RunningStats | None = None  # It is None if the statistics are given, in `inputs`.
    peers: Peers | None = None
    torch_compatible: bool = (
        False  # The layer was PyTorch's, so the model may rely on PyTorch's strides.
    )
    key: Key | None = None
    # Compiled code finds out only when it runs whether it is a checkpoint's second forward.
    updates_once: bool = False

    @property
    def needs_gradient(self) -> bool:
        inputs = self.inputs
        sources = inputs.x, inputs.weight, inputs.bias, inputs.residual
        return torch.is_grad_enabled() and any(
            getattr(source, "requires_grad", False) for source in sources
        )

    @property
    def op(self) -> str:
        return "infer" if self.running is None and not self.needs_gradient else "forward"

    @property
    def mask(self) -> Tensor | None:
        return None if self.options.batch_options is None else self.options.batch_options.mask


def refuse_second_renorm() -> NoReturn:
    raise UnsupportedError(
        "renorm cannot run inside activation checkpointing, whose second forward would find other "
        "running statistics than the first. Leave this layer out of the checkpoint"
    )


def number(value: Value) -> Value:
    """PyTorch takes a tensor of one value wherever it takes a number."""
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    return value.item() if is_scalar else value  # type: ignore[attr-defined]


def channels_of(x: Tensor, axis: Axis) -> int:
    shape = x.shape
    if type(axis) is not int or not -len(shape) <= axis < len(shape):
        channel_axes(axis, len(shape))
        raise BadTypeError(f"axis is {axis!r}; use one integer")
    return shape[axis]


def check_running(running: RunningStats, x: Tensor, axis: Axis) -> None:
    """Raise unless the running statistics fit x, before anything is written."""
    channels = channels_of(x, axis)
    if running.mean is None and running.var is None:
        return
    for name, buffer in ("running_mean", running.mean), ("running_var", running.var):
        if not (isinstance(buffer, Tensor) and buffer.dtype in _FLOATS):
            raise BadTypeError(f"{name} is {buffer!r}; use a floating-point tensor")
        if buffer.requires_grad:
            raise BadValueError(f"{name} requires a gradient, which it cannot have; detach it")
        if buffer.shape != (channels,) or buffer.device != x.device:
            raise BadShapeError(
                f"{name} has shape {tuple(buffer.shape)} on {buffer.device}; it must be "
                f"({channels},) on {x.device}, one value for each channel of x"
            )


def check_stored(inputs: Inputs) -> None:
    if inputs.mean is None or inputs.var is None:
        raise BadShapeError("running_mean and running_var must both be given outside training")
    if (inputs.mean.requires_grad or inputs.var.requires_grad) and torch.is_grad_enabled():
        raise BadValueError("running_mean and running_var cannot have gradients; detach them")
