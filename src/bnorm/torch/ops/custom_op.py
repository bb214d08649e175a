"""The operator as `torch.ops.bnorm.*`, for `torch.compile`, dispatch modes and stored exports.

A call through PyTorch's dispatcher costs 14 us, so eager code does not come this way. Exports of
earlier releases store the arguments by name, so a new one goes last and has a default.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.call import prepared, stages
from bnorm.call.context import Context
from bnorm.definition import activations, batching, statistics
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Grads, Inputs, Options
from bnorm.definition.statistics import MEAN, VAR
from bnorm.errors import UnsupportedError
from bnorm.torch.ops import decomposition, kernels, saving
from bnorm.torch.request import Maybe

# The kernels take any dense order. Without the tag, Inductor copies x to the order it had in eager.
TAGS = (torch.Tag.flexible_layout,)


def _activation(name: str | None, parameter: float | None) -> Activation | None:
    return activations.parse(name if parameter is None else (name, parameter))


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the mean and the biased variance, as `decomposition.forward` does."""
    spelled = options.activation
    activation = (spelled, None) if spelled is None or isinstance(spelled, str) else spelled
    mask, ghost, renorm = options.batch_options or batching.BatchOptions()
    if renorm is not None:
        rows = [each.to(inputs.x.device, torch.float64) for each in renorm]
        renorm = torch.stack(torch.broadcast_tensors(*rows))
    y, stats = batch_norm(*inputs, options.axis, options.eps, *activation, mask, ghost, renorm)
    return y, stats[MEAN], stats[VAR]


def _options(
    axis: int, eps: float, activation: Activation | None, *batch_options: object
) -> Options:
    return Options(axis, eps, activation, None, batching.of(*batch_options))


@torch.library.custom_op("bnorm::batch_norm", mutates_args=(), tags=TAGS)
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    mean: Maybe,
    var: Maybe,
    residual: Maybe,
    axis: int,
    eps: float,
    activation: str | None,
    parameter: float | None = None,
    mask: Maybe = None,
    ghost: int | None = None,
    renorm: Maybe = None,
) -> tuple[Tensor, Tensor]:
    """Return y and the statistics. It updates nothing."""
    inputs = Inputs(x, weight, bias, mean, var, residual)
    options = _options(axis, eps, _activation(activation, parameter), mask, ghost, renorm)
    try:
        y, context = prepared.forward(inputs, options)
        stats = context.stats
    except UnsupportedError:
        if x.is_cpu:
            raise
        y, mean, var = decomposition.forward(inputs, options)
        stats = mean.new_zeros(_rows(x, mask, ghost, renorm), len(mean))
        statistics.fill(stats, mean, var, eps, weight, bias)
        if renorm is not None:
            stats[statistics.RENORM] = renorm
    return kernels.in_order_of(x, y), torch.as_tensor(stats)


@batch_norm.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = _Arguments(*arguments)
    x, rows = given.x, _rows(given.x, given.mask, given.ghost, given.renorm)
    return torch.empty_like(x), x.new_empty((rows, x.shape[given.axis]), dtype=torch.float64)


def _rows(x: Tensor, mask: Maybe = None, ghost: int | None = None, renorm: Maybe = None) -> int:
    if mask is None and ghost is None and renorm is None:
        return statistics.ROWS
    runs = 1 if ghost is None or not x.numel() else (x.shape[0] + ghost - 1) // ghost
    return statistics.HEAD + statistics.SECTION * runs


@torch.library.custom_op("bnorm::batch_norm_backward", mutates_args=(), tags=TAGS)
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    gate: Maybe,
    stats: Tensor,
    frozen: bool,
    axis: int,
    eps: float,
    activation: str | None,
    wanted: list[bool],
    parameter: float | None = None,
    mask: Maybe = None,
    ghost: int | None = None,
    has_renorm: bool = False,
) -> list[Tensor]:
    """Return those of the gradients of x, weight, bias and residual that are wanted.

    `gate` is the residual, or y where the activation's gradient can be read from that.
    """
    parsed = _activation(activation, parameter)
    renorm = stats[statistics.RENORM] if has_renorm else None
    options = _options(axis, eps, parsed, mask, ghost, renorm)
    gated = gate is not None and saving.gradient_from_y(parsed)
    mean, var = (stats[MEAN], stats[VAR]) if frozen else (None, None)
    # With no activation a residual is never read, so x can stand for it.
    residual = x if gate is None and Grads(*wanted).residual else gate
    inputs = Inputs(x, weight, bias, mean, var, residual)
    try:
        known, _ = prepared.prepare("forward", inputs, options)
        problem = known.call.problem
        expected = (problem.block_rows, problem.channels), torch.float64, x.device
        if (stats.shape, stats.dtype, stats.device) != expected:
            raise UnsupportedError(f"stats of shape {tuple(stats.shape)} are not those of this x")
        block = stats.detach().contiguous().numpy() if stats.is_cpu else stats.contiguous()
        # A back end's own workspace does not travel through a graph, so none may count on one.
        backend = None if activation else known.backend
        context = Context(known.call, backend, block, mask=known.copy_mask(mask))
        asked = kernels.gradient_mask(tuple(wanted), gated)
        gradients = prepared.backward(context, x, dy, residual, asked)
    except UnsupportedError:
        if x.is_cpu:
            raise
        gradients = decomposition.backward(dy, inputs, options, gate if gated else None)
    likes: tuple[Any, ...] = x, weight, bias, x
    return [
        kernels.in_order_of(like, gradient.to(like.dtype))
        for gradient, like, flag in zip(gradients, likes, wanted, strict=True)
        if flag
    ]


@batch_norm_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    wanted = next(argument for argument in rest if isinstance(argument, list))
    pairs = zip((x, weight, bias, x), wanted, strict=True)
    return [torch.empty_like(like) for like, flag in pairs if flag]


class _Arguments(NamedTuple):
    """Those of `batch_norm`."""

    x: Tensor
    weight: Maybe
    bias: Maybe
    mean: Maybe
    var: Maybe
    residual: Maybe
    axis: int
    eps: float
    activation: str | None
    parameter: float | None = None
    mask: Maybe = None
    ghost: int | None = None
    renorm: Maybe = None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    given, (y, stats) = _Arguments(*inputs), output
    ctx.mark_non_differentiable(stats)
    activation, gate = _activation(given.activation, given.parameter), None
    ctx.gated = given.residual is not None and saving.gradient_from_y(activation)
    if activation is not None:
        gate = y if ctx.gated else given.residual
    ctx.save_for_backward(given.x, given.weight, given.bias, gate, stats, given.mask)
    ctx.frozen, ctx.has_renorm = given.mean is not None, given.renorm is not None
    ctx.given = _Arguments._make(None if isinstance(each, Tensor) else each for each in given)


def _backward(ctx: Any, dy: Tensor, dstats: Maybe) -> tuple[Maybe, ...]:
    needs, given = _Arguments(*ctx.needs_input_grad), ctx.given
    flags = Grads(needs.x, needs.weight, needs.bias, needs.residual)
    x, weight, bias, gate, stats, mask = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs = decomposition.as_in_forward(x, weight, bias, stats, ctx.frozen)._replace(
            residual=gate
        )
        renorm = stats[statistics.RENORM] if ctx.has_renorm else None
        activation = _activation(given.activation, given.parameter)
        options = _options(given.axis, given.eps, activation, mask, given.ghost, renorm)
        every = decomposition.backward(dy, inputs, options, gate if ctx.gated else None)
        grads = Grads(*[each if flag else None for each, flag in zip(every, flags, strict=True)])
    else:
        # Without an activation or a mask, the residual's gradient is dy itself.
        passes_on = flags.residual and given.activation is None and mask is None
        wanted = list(flags._replace(residual=flags.residual and not passes_on))
        tensors, batch_options = (
            (dy, x, weight, bias, gate, stats),
            (mask, given.ghost, ctx.has_renorm),
        )
        settings = ctx.frozen, given.axis, given.eps, given.activation, wanted, given.parameter
        computed = iter(batch_norm_backward(*tensors, *settings, *batch_options))
        grads = Grads(*[next(computed) if flag else None for flag in wanted])
        grads = grads._replace(residual=dy) if passes_on else grads
    # The dispatcher leaves out the last arguments where they have their defaults.
    return tuple(map(grads._asdict().get, _Arguments._fields))[: len(ctx.needs_input_grad)]


batch_norm.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("bnorm::batch_norm_moments", mutates_args=(), tags=TAGS)
def moments(x: Tensor, axis: int, eps: float) -> Tensor:
    """Return the mean and the biased variance of each channel, as two rows of float64."""
    try:
        stats = torch.as_tensor(stages.moments(Inputs(x), Options(axis, eps)).stats)
        return stats[MEAN : VAR + 1].clone()
    except UnsupportedError:
        if x.is_cpu:
            raise
        return torch.stack(decomposition.Groups().moments(decomposition.wide(x).movedim(axis, -1)))


@moments.register_fake
def _(x: Tensor, axis: int, eps: float) -> Tensor:
    return x.new_empty((2, x.shape[axis]), dtype=torch.float64)


def _affine(
    x: Tensor, axis: int, mean: Tensor, unit: Tensor, gain: Tensor, shift: Tensor
) -> Tensor:
    """Return (x - mean) * unit * gain + shift in x's type. `unit` is a constant near 1 / sigma.

    As in the kernels, x and the centre are halved so that their difference cannot overflow, and
    what the centre loses to rounding goes into the shift.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    half_centre = (mean.detach() / 2).to(dtype)
    shift = shift - (mean - 2 * half_centre.double()) * unit * gain
    shape = (x.shape[axis], *[1] * (x.dim() - 1 - axis % x.dim()))

    def stored(vector: Tensor) -> Tensor:
        # With `view`, Inductor would repeat each channel's float64 arithmetic for every value.
        return vector.to(dtype).as_strided(shape, [1] * len(shape))

    near_one = (x.to(dtype) * 0.5 - stored(half_centre)) * stored(2 * unit)
    return (near_one * stored(gain) + stored(shift)).to(x.dtype)


def _save_moments(ctx: Any, inputs: tuple[Tensor, int, float], output: Tensor) -> None:
    x, ctx.axis, ctx.eps = inputs
    ctx.save_for_backward(x, output)


def _moments_backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
    """dx = (dmean + 2 * (x - mean) * dvar) / count"""
    x, (mean, var) = ctx.saved_tensors
    dmean, dvar = gradients / (x.numel() // x.shape[ctx.axis])
    unit = (var.detach() + ctx.eps).rsqrt()
    return _affine(x, ctx.axis, mean, unit, 2 * dvar / unit, dmean), None, None


moments.register_autograd(_moments_backward, setup_context=_save_moments)


def for_compiler(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """As `forward`, but for a plain BatchNorm only the moments are opaque to the compiler.

    It merges the traced arithmetic with the layers around it, as it does with PyTorch's BatchNorm.
    Around one opaque operator it would save each activation's mask in another order of memory.
    """
    x, weight, bias, mean, var, residual = inputs
    is_plain = residual is None and options.activation is None and options.batch_options is None
    # An activation of the layer's own is one pass in the kernels, which the compiler cannot beat.
    if not (is_plain and x.layout == torch.strided and x.is_floating_point() and x.numel()):
        return forward(inputs, options)
    assert isinstance(options.axis, int)
    if mean is None:
        mean, var = moments(x, options.axis, options.eps)
    else:  # These are copies, so that backward has the values of now.
        mean, var = (each.to(torch.float64, copy=True) for each in (mean, var))
    invstd = (var + options.eps).rsqrt()
    unit = invstd.detach()
    gain = invstd / unit if weight is None else invstd / unit * weight
    shift = torch.zeros_like(mean) if bias is None else bias
    return _affine(x, options.axis, mean, unit, gain, shift), mean.detach(), var.detach()
