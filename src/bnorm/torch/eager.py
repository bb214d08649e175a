"""The operator under autograd, straight to the kernels.

The kernel runs and the running statistics move first, and the result joins the graph afterwards.
Checkpointing stops its second forward at the last tensor saved, which in stock follows the update.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.call import run
from bnorm.call.run import Tape
from bnorm.definition import activations, statistics, variations
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Grads, Inputs, Options, Wanted
from bnorm.definition.problem import GRADIENTS
from bnorm.errors import UnsupportedError
from bnorm.torch import composite, internals, spare, sync
from bnorm.torch.batches import Batch
from bnorm.torch.composite import Maybe

Node = Any  # the context of a `_Normalize`, which is also its node in the graph


def in_order_of(x: Tensor, result: Any) -> Any:
    """The result with the strides of `empty_like(x)`, which is what a compiled graph expects."""
    if result is None or x.layout != torch.strided or result.stride() == x.stride():
        return result
    if result.stride() == torch.empty_like(x, device="meta").stride():
        return result
    return torch.empty_like(x).copy_(result)


def gradient_from_y(activation: Activation | None) -> bool:
    return activation is not None and activations.TABLE[activation.name].gradient_from_y


@functools.cache
def wanted(flags: tuple[bool, ...], gated: bool) -> Wanted:
    """`flags` says which of x, weight, bias and residual need a gradient."""
    needs = frozenset(name for name, flag in zip(GRADIENTS, flags, strict=False) if flag)
    return Wanted(needs, gated=gated)


def needs_gradient(inputs: Inputs) -> bool:
    x, weight, bias, _, _, residual = inputs
    return torch.is_grad_enabled() and (
        x.requires_grad
        or getattr(weight, "requires_grad", False)
        or getattr(bias, "requires_grad", False)
        or getattr(residual, "requires_grad", False)
    )


def needs_x(inputs: Inputs) -> bool:
    """With stored statistics, only the weight's gradient depends on x."""
    return inputs.mean is None or getattr(inputs.weight, "requires_grad", False)


def kernels_can_take(dy: Tensor) -> bool:
    """Not if the gradient must itself be differentiated, or has no memory of its own."""
    return type(dy) is Tensor and not (
        torch.is_grad_enabled() or internals.transforms_active() or internals.is_batched(dy)
    )


def compute(
    inputs: Inputs, options: Options, batch: Batch | None, stage: str | None = None
) -> tuple[Any, Tape, sync.Joined | None]:
    """Run the kernel, and move the running statistics."""
    if batch is None:
        return *run.forward(inputs, options, None, stage), None
    if batch.repeat is not None:
        return batch.repeat.compute(inputs, options, batch, stage)
    batch.count(inputs.x, options.axis)
    if batch.synchronized:
        return sync.compute(inputs, options, batch, stage)
    plan = run.plan_forward("forward", inputs, options, None, stage)
    return *batch.compute(plan, inputs, run.checked(plan, options.variation)), None


class Handover(NamedTuple):
    """Work that a later node of the graph leaves to this one, in one backward pass."""

    backward_pass: int
    saved: tuple[Any, ...]  # checkpointing lets a tensor be unpacked only once
    finish: Any = None  # from the gradient that reaches the node, or None, to its gradients


def saved_by(node: Node) -> tuple[Any, ...]:
    """x, the weight, and the tensor that the activation's gradient needs beside x."""
    handover = node.handover
    if handover is not None and handover.backward_pass == internals.backward_pass():
        return handover.saved
    return node.saved_tensors


def on_kernels(
    node: Node, tape: Tape, x: Maybe, dy: Tensor, gate: Maybe, asked: Wanted, is_spare: bool = False
) -> Grads:
    """If dy `is_spare`, a gradient goes over it, which needs no new pages or cache lines."""
    x = dy if x is None else x  # none of the gradients that are asked for depends on it
    if node.joined is None:
        room, needs = run.NO_GRADIENTS, asked.needs or ()
        if is_spare and x is not dy and dy.stride() == tape.call.layout.strides:
            if "residual" in needs:
                room = Grads(residual=dy)
            elif "x" in needs:
                room = Grads(x=dy)
        return run.backward(tape, x, dy, gate, asked, room=room)
    return node.joined.gradients(tape, x, dy, gate, asked)


def differentiable(node: Node, x: Tensor, weight: Maybe) -> tuple[Inputs, Options]:
    """The node's forward, for PyTorch's operations to go through."""
    if node.joined is not None:
        raise UnsupportedError(sync.NO_SECOND_DERIVATIVE)
    call, stats = node.tape.call, torch.as_tensor(node.tape.stats)
    inputs = composite.as_in_forward(x, weight, node.bias, stats, call.problem.frozen)
    problem = call.problem
    renorm = stats[statistics.RENORM] if problem.renorm else None
    variation = variations.of(node.tape.mask, problem.ghost, renorm)
    return inputs, Options(call.layout.axes[0], problem.eps, problem.activation, None, variation)


def gradients(
    node: Node, saved: tuple[Any, ...], dy: Tensor, is_spare: bool = False
) -> tuple[Maybe, ...]:
    x, weight, other = saved
    flags, activation = node.needs_input_grad, node.tape.call.problem.activation
    gated = other is not None and gradient_from_y(activation)
    if kernels_can_take(dy):
        # Without an activation or a mask, the residual's gradient is dy itself.
        passes_on = flags[3] and activation is None and node.tape.mask is None
        asked = wanted(flags[:3] if passes_on else flags, gated)
        try:
            is_spare = is_spare and not passes_on
            dx, dweight, dbias, g = on_kernels(node, node.tape, x, dy, other, asked, is_spare)
        except UnsupportedError:
            if dy.is_cpu:
                raise
        else:
            return dx, dweight, dbias, dy if passes_on else g, None
    inputs, options = differentiable(node, torch.zeros_like(dy) if x is None else x, weight)
    grads = composite.backward(
        dy, inputs._replace(residual=other), options, other if gated else None
    )
    return *(grad if flag else None for grad, flag in zip(grads, flags, strict=False)), None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Node, x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, done: tuple[Any, ...]
    ) -> Tensor:
        y, ctx.tape, ctx.joined, keeps_x, other = done
        # Stock does not save the bias, so a change to it must not be an error.
        ctx.bias, ctx.handover = bias, None
        ctx.save_for_backward(x if keeps_x else None, weight, other)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Node, dy: Maybe) -> tuple[Maybe, ...]:
        is_spare = spare.is_spare(dy)
        handover, ctx.handover = ctx.handover, None
        if handover is None or handover.backward_pass != internals.backward_pass():
            saved = ctx.saved_tensors
        elif handover.finish is None:
            saved = handover.saved
        else:
            return handover.finish(ctx, handover.saved, dy)
        return (None,) * 5 if dy is None else gradients(ctx, saved, dy, is_spare)


attach = internals.direct_apply(_Normalize)


def forward(inputs: Inputs, options: Options, batch: Batch | None) -> Tensor:
    x, weight, bias, _, _, residual = inputs
    needs_grad = needs_gradient(inputs)
    if batch is None and not needs_grad:
        return in_order_of(x, run.infer(inputs, options))
    y, tape, joined = compute(inputs, options, batch)
    if batch is None or batch.repeat is None:
        y = in_order_of(x, y)
    if not needs_grad:
        return y
    activation, other = tape.call.problem.activation, None
    if residual is not None and activation is not None:
        # The next layer keeps y anyway.
        other = y if gradient_from_y(activation) else residual
    keeps_x = (
        batch is not None or activation is not None or needs_x(inputs) or x.layout != torch.strided
    )
    return attach(x, weight, bias, residual, (y, tape, joined, keeps_x, other))
