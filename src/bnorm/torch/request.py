"""One call of a BatchNorm, as the layers hand it to `routes`, and the meaning of each option."""

from typing import NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bnorm.call import check
from bnorm.call.prepared import Arrays
from bnorm.definition import activations, batching, conventions
from bnorm.definition.layout import channel_axes
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import BadShapeError, BadTypeError, BadValueError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.options import LayerOptions

Maybe = Tensor | None
Value = TypeVar("Value")

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Arguments(NamedTuple):
    """Those of `F.batch_norm`."""

    input: Tensor
    running_mean: Maybe
    running_var: Maybe
    weight: Maybe = None
    bias: Maybe = None
    training: bool = False
    momentum: float | None = 0.1
    eps: float = 1e-5


class Signature(NamedTuple):
    """What a layer will show on its next call, by which `routes.repeat` knows the call again."""

    arrays: Arrays  # They are in the order of `prepared.Operands`, up to the mask.
    options: object


class Request(NamedTuple):
    inputs: Inputs
    options: Options
    running: RunningStats | None = None  # It is None if the statistics are given, in `inputs`.
    group: dist.ProcessGroup | None = None  # The batches of these processes count as one.
    layer: LayerOptions = LayerOptions()
    signature: Signature | None = None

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
    def axis(self) -> int:
        return self.layer.axis

    @property
    def mask(self) -> Maybe:
        return None if self.options.batch_options is None else self.options.batch_options.mask

    def bare(self) -> "Request":
        """Return the request without its residual and its activation."""
        inputs, options = self.inputs._replace(residual=None), self.options
        return self._replace(inputs=inputs, options=options._replace(activation=None))


def spanning(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the group if it has several processes. Given None, that is the group of all."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        return group or dist.group.WORLD
    return None


def is_recomputation() -> bool:
    """Whether a checkpoint is running a forward again. Compiled code asks when it runs."""
    return not torch.compiler.is_compiling() and internals.is_recomputation()


def refuse_recomputed_renorm() -> NoReturn:
    raise UnsupportedError(
        "renorm cannot run inside activation checkpointing, whose second forward would find other "
        "running statistics than the first. Leave this layer out of the checkpoint"
    )


def number(value: Value) -> Value:
    """PyTorch takes a tensor of one value wherever it takes a number."""
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    return value.item() if is_scalar else value  # type: ignore[attr-defined]


def _running(layer: LayerOptions, given: Arguments, counter: Maybe, is_alone: bool) -> RunningStats:
    x, mean, var, *_ = given
    rule = conventions.CONVENTIONS[layer.convention]
    if layer.update_once and is_recomputation():
        return RunningStats(rule)
    has_nothing = mean is None and var is None
    is_empty = is_alone and not torch.compiler.is_compiling() and x.numel() == 0
    if counter is not None and (has_nothing or is_empty):
        if layer.torch_compatible:  # PyTorch counts such a call all the same.
            counter.add_(1)
        counter = None
    if has_nothing:
        return RunningStats(rule)
    momentum = number(given.momentum)
    if type(momentum) is not float:
        momentum = conventions.check_momentum(momentum)
    return RunningStats(rule, mean, var, counter, momentum, layer.skip_nonfinite)


def _renorm(layer: LayerOptions, x: Tensor, running: RunningStats, limits: Tensor) -> object:
    """Return the field `renorm` of `BatchOptions`."""
    if is_recomputation():
        refuse_recomputed_renorm()
    if running.mean is None:
        raise BadValueError("renorm needs stored statistics; leave track_running_stats on")
    if torch.compiler.is_compiling() or internals.is_intercepted():
        return running.mean, running.var, *limits.to(widest(x)).to(x.device).unbind()
    return running.mean, running.var, *(layer.renorm or ())


def build_request(
    layer: LayerOptions,
    given: Arguments,
    residual: Maybe = None,
    mask: Maybe = None,
    counter: Maybe = None,
    group: dist.ProcessGroup | None = None,
    limits: Maybe = None,
) -> Request:
    """Return what a call of `F.batch_norm` means under these options.

    `counter` is the layer's count of batches, unless its own forward keeps that. `limits` is
    `layer.renorm` as a tensor, since a compiler would compile again for each new number.
    """
    x, mean, var, weight, bias, training, _, eps = given
    running = ghost = renorm = None
    if training and not (layer.frozen and mean is not None):
        running, mean, var = _running(layer, given, counter, group is None), None, None
        ghost, renorm = layer.ghost, None if limits is None else _renorm(layer, x, running, limits)
    inputs = Inputs(x, None if layer.fix_gamma else weight, bias, mean, var, residual)
    batch_options = batching.of(mask, ghost, renorm)
    options = Options(layer.axis, number(eps), layer.activation, None, batch_options)
    return Request(inputs, options, running, None if running is None else group, layer)


def widest(x: Tensor) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if x.is_mps else torch.float64


def channels_of(x: Tensor, axis: int) -> int:
    if not -x.dim() <= axis < x.dim():
        channel_axes(axis, x.dim())
    return x.shape[axis]


def _check_running(running: RunningStats, x: Tensor, channels: int) -> None:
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


def _check_mask(mask: object, x: Tensor, axis: int) -> None:
    if not isinstance(mask, Tensor):
        raise BadTypeError(f"mask is of type {type(mask).__name__}; pass a tensor of booleans")
    wanted = torch.bool, x.device, x.movedim(axis, -1).shape[:-1]
    if (mask.dtype, mask.device, mask.shape) != wanted:
        described = tuple(mask.shape), str(mask.dtype).removeprefix("torch."), str(mask.device)
        check.mask(*described, tuple(x.shape), (axis % x.dim(),), str(x.device))


def check_request(request: Request) -> None:
    """Raise for what no route may be given, before anything is written."""
    (x, _, _, mean, var, _), axis = request.inputs, request.axis
    activations.parse(request.options.activation)
    if request.options.batch_options is not None:
        mask, ghost, renorm = request.options.batch_options
        channels_of(x, axis)
        if ghost is not None:
            check.ghost_axis(axis, (axis % x.dim(),))
        if mask is not None:
            _check_mask(mask, x, axis)
        if request.group is not None and (ghost or renorm):
            raise UnsupportedError("SyncBatchNorm cannot have ghost batches or renormalization")
    if request.running is not None:
        _check_running(request.running, x, channels_of(x, axis))
    elif mean is None or var is None:
        raise BadShapeError("running_mean and running_var must both be given outside training")
    elif (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise BadValueError("running_mean and running_var cannot have gradients; detach them")
