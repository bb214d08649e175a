"""The operator as `torch.ops.bnorm.*`, for `torch.compile` and `torch.export`.

A call through PyTorch's dispatcher costs 14 us, so eager code does not come this way. Exported
programs store the arguments by name, so a new one goes last and has a default.
"""

from typing import Any

import torch
from torch import Tensor

from bnorm.call import masks, run
from bnorm.definition import activations, statistics, variations
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Inputs, Options
from bnorm.errors import UnsupportedError
from bnorm.torch import composite, eager
from bnorm.torch.composite import Maybe


def _activation(name: str | None, parameter: float | None) -> Activation | None:
    return activations.parse(name if parameter is None else (name, parameter))


def normalize(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    axis, eps, spelled, _, variation = options
    given = (spelled, None) if spelled is None or isinstance(spelled, str) else spelled
    if variation is None:
        return batch_norm(*inputs, axis, eps, *given)
    mask, ghost, renorm = variation
    if renorm is not None:
        rows = [each.to(inputs.x.device, torch.float64) for each in renorm]
        renorm = torch.stack(torch.broadcast_tensors(*rows))
    return batch_norm(*inputs, axis, eps, *given, mask, ghost, renorm)


def _options(axis: int, eps: float, activation: Activation | None, *variation: Any) -> Options:
    return Options(axis, eps, activation, None, variations.of(*variation))


@torch.library.custom_op("bnorm::batch_norm", mutates_args=())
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
    """y and the block of statistics. It updates nothing."""
    inputs = Inputs(x, weight, bias, mean, var, residual)
    options = _options(axis, eps, _activation(activation, parameter), mask, ghost, renorm)
    try:
        y, tape = run.forward(inputs, options)
        stats = tape.stats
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
    *options: Any,
) -> tuple[Tensor, Tensor]:
    shape = _rows(x, *options[3:]), x.shape[axis]
    return torch.empty_like(x), x.new_empty(shape, dtype=torch.float64)


def _rows(x: Tensor, mask: Maybe = None, ghost: int | None = None, renorm: Maybe = None) -> int:
    if mask is None and ghost is None and renorm is None:
        return statistics.ROWS
    runs = 1 if ghost is None or not x.numel() else (x.shape[0] + ghost - 1) // ghost
    return statistics.HEAD + statistics.SECTION * runs


@torch.library.custom_op("bnorm::batch_norm_backward", mutates_args=())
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
    """Those of the gradients of x, weight, bias and residual that are wanted.

    `gate` is the residual, or y where the activation's gradient can be read from that.
    """
    parsed = _activation(activation, parameter)
    renorm = stats[statistics.RENORM] if has_renorm else None
    options = _options(axis, eps, parsed, mask, ghost, renorm)
    gated = gate is not None and eager.gradient_from_y(parsed)
    stored = (stats[statistics.MEAN], stats[statistics.VAR]) if frozen else (None, None)
    # With no activation a residual is never read, so x can stand for it.
    residual = x if gate is None and wanted[3] else gate
    inputs = Inputs(x, weight, bias, stored[0], stored[1], residual)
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
        tape = run.Tape(plan.call, None if activation else plan.backend, block)
        tape = tape._replace(mask=masks.own_copy(plan.call, mask))
        gradients = run.backward(tape, x, dy, residual, eager.wanted(tuple(wanted), gated))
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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, mean, _, residual, axis, eps, activation, parameter, mask, ghost, renorm = (
        inputs
    )
    y, stats = output
    ctx.mark_non_differentiable(stats)
    ctx.gated = residual is not None and eager.gradient_from_y(_activation(activation, parameter))
    gate = y if ctx.gated else residual
    ctx.save_for_backward(x, weight, bias, gate if activation else None, stats, mask)
    ctx.options = mean is not None, axis, eps, activation, parameter
    ctx.variation = ghost, renorm is not None


def _backward(ctx: Any, dy: Tensor, dstats: Maybe) -> tuple[Maybe, ...]:
    flags = [*ctx.needs_input_grad[:3], ctx.needs_input_grad[5]]
    x, weight, bias, gate, stats, mask = ctx.saved_tensors
    ghost, has_renorm = ctx.variation
    frozen, axis, eps, activation, parameter = ctx.options
    if torch.is_grad_enabled():
        inputs = composite.as_in_forward(x, weight, bias, stats, frozen)._replace(residual=gate)
        renorm = stats[statistics.RENORM] if has_renorm else None
        options = _options(axis, eps, _activation(activation, parameter), mask, ghost, renorm)
        every = composite.backward(dy, inputs, options, gate if ctx.gated else None)
        gradients = [each if flag else None for each, flag in zip(every, flags, strict=True)]
    else:
        passes_through = flags[3] and activation is None and mask is None
        wanted = [*flags[:3], flags[3] and not passes_through]
        given = dy, x, weight, bias, gate, stats, *ctx.options[:4], wanted, parameter
        computed = iter(batch_norm_backward(*given, mask, ghost, has_renorm))
        gradients = [next(computed) if flag else None for flag in wanted]
        gradients[3] = dy if passes_through else gradients[3]
    return *gradients[:3], None, None, gradients[3], *[None] * (len(ctx.needs_input_grad) - 6)


batch_norm.register_autograd(_backward, setup_context=_save)
