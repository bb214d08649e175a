"""The operator as `torch.ops.bnorm.*`, for `torch.compile`, dispatch modes and stored exports.

A call through PyTorch's dispatcher costs 14 us, so eager code does not come this way. Exports of
earlier releases store the arguments by name, so a new one goes last and has a default.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.call import masks, run
from bnorm.definition import activations, batching, statistics
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Grads, Inputs, Options
from bnorm.errors import UnsupportedError
from bnorm.torch.ops import composite, eager, saving
from bnorm.torch.ops.composite import Maybe

# The kernels take any dense order. Without the tag, Inductor copies x to the order it had in eager.
TAGS = (torch.Tag.flexible_layout,)


def _activation(name: str | None, parameter: float | None) -> Activation | None:
    return activations.parse(name if parameter is None else (name, parameter))


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the mean and the biased variance, as `composite.forward` does."""
    spelled = options.activation
    activation = (spelled, None) if spelled is None or isinstance(spelled, str) else spelled
    mask, ghost, renorm = options.batch_options or batching.BatchOptions()
    if renorm is not None:
        rows = [each.to(inputs.x.device, torch.float64) for each in renorm]
        renorm = torch.stack(torch.broadcast_tensors(*rows))
    y, stats = batch_norm(*inputs, options.axis, options.eps, *activation, mask, ghost, renorm)
    return y, stats[statistics.MEAN], stats[statistics.VAR]


def _options(axis: int, eps: float, activation: Activation | None, *batch_options: Any) -> Options:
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
    """Return y and the block of statistics. It updates nothing."""
    inputs = Inputs(x, weight, bias, mean, var, residual)
    options = _options(axis, eps, _activation(activation, parameter), mask, ghost, renorm)
    try:
        y, context = run.forward(inputs, options)
        stats = context.stats
    except UnsupportedError:
        if x.is_cpu:
            raise
        y, mean, var = composite.forward(inputs, options)
        stats = mean.new_zeros(_rows(x, mask, ghost, renorm), len(mean))
        statistics.fill(stats, mean, var, eps, weight, bias)
        if renorm is not None:
            stats[statistics.RENORM] = renorm
    return eager.in_order_of(x, y), torch.as_tensor(stats)


@batch_norm.register_fake
def _(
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
    shape = _rows(x, mask, ghost, renorm), x.shape[axis]
    return torch.empty_like(x), x.new_empty(shape, dtype=torch.float64)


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
    mean, var = (stats[statistics.MEAN], stats[statistics.VAR]) if frozen else (None, None)
    # With no activation a residual is never read, so x can stand for it.
    residual = x if gate is None and Grads(*wanted).residual else gate
    inputs = Inputs(x, weight, bias, mean, var, residual)
    try:
        plan = run.plan_forward("forward", inputs, options)
        block = stats.detach().contiguous().numpy() if stats.is_cpu else stats.contiguous()
        if (
            block.shape != (plan.call.problem.block_rows, plan.call.problem.channels)
            or stats.dtype != torch.float64
            or stats.device != x.device
        ):
            raise UnsupportedError(f"stats of shape {tuple(stats.shape)} are not those of this x")
        # A back end's own workspace does not travel through a graph, so none may count on one.
        context = run.Context(plan.call, None if activation else plan.backend, block)
        context = context._replace(mask=masks.own_copy(plan.call, mask))
        gradients = run.backward(context, x, dy, residual, eager.wanted(tuple(wanted), gated))
    except UnsupportedError:
        if x.is_cpu:
            raise
        gradients = composite.backward(dy, inputs, options, gate if gated else None)
    likes: tuple[Any, ...] = x, weight, bias, x
    return [
        eager.in_order_of(like, gradient.to(like.dtype))
        for gradient, like, flag in zip(gradients, likes, wanted, strict=True)
        if flag
    ]


@batch_norm_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    wanted = next(argument for argument in rest if isinstance(argument, list))
    pairs = zip((x, weight, bias, x), wanted, strict=True)
    return [torch.empty_like(like) for like, flag in pairs if flag]


class _Arguments(NamedTuple):
    """Those of `batch_norm`, or one value for each of them."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    mean: Any = None
    var: Any = None
    residual: Any = None
    axis: Any = None
    eps: Any = None
    activation: Any = None
    parameter: Any = None
    mask: Any = None
    ghost: Any = None
    renorm: Any = None


def _save(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    given, (y, stats) = _Arguments(*inputs), output
    ctx.mark_non_differentiable(stats)
    activation, gate = _activation(given.activation, given.parameter), None
    ctx.gated = given.residual is not None and saving.gradient_from_y(activation)
    if activation is not None:
        gate = y if ctx.gated else given.residual
    ctx.save_for_backward(given.x, given.weight, given.bias, gate, stats, given.mask)
    ctx.frozen, ctx.has_renorm = given.mean is not None, given.renorm is not None
    ctx.given = given._replace(**dict.fromkeys((*Inputs._fields, "mask", "renorm")))


def _backward(ctx: Any, dy: Tensor, dstats: Maybe) -> tuple[Maybe, ...]:
    needs, given = _Arguments(*ctx.needs_input_grad), ctx.given
    flags = Grads(needs.x, needs.weight, needs.bias, needs.residual)
    x, weight, bias, gate, stats, mask = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs = composite.as_in_forward(x, weight, bias, stats, ctx.frozen)._replace(residual=gate)
        renorm = stats[statistics.RENORM] if ctx.has_renorm else None
        activation = _activation(given.activation, given.parameter)
        options = _options(given.axis, given.eps, activation, mask, given.ghost, renorm)
        every = composite.backward(dy, inputs, options, gate if ctx.gated else None)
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
    return tuple(_Arguments(**grads._asdict()))[: len(ctx.needs_input_grad)]


batch_norm.register_autograd(_backward, setup_context=_save)
