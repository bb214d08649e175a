"""The operator under autograd, straight to the kernels.

The kernel runs and the running statistics move first, and the result joins the graph afterwards.
Checkpointing stops its second forward at the last tensor saved, which in stock follows the update.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, is_grad_enabled

from bnorm.call.context import Context
from bnorm.call.prepared import Arrays, Prepared, prepare
from bnorm.definition import batching, statistics
from bnorm.definition.operands import GradientMask, Inputs, Options
from bnorm.definition.problem import GRADIENTS
from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.internals import has_memory, is_followed
from bnorm.torch.ops import decomposition, saving, sync
from bnorm.torch.request import Maybe, Request

_NO_GRADIENTS = (None,) * 5


class AutogradContext(Protocol):
    """The context of an autograd function, which is also its node in the graph."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: saving.Saved

    # Forward sets these, as `save_for_backward`, `set_materialize_grads` and `mark_dirty` would.
    to_save: saving.Saved
    materialize_grads: bool
    dirty_tensors: tuple[Tensor]


class Node(AutogradContext, Protocol):
    """A BatchNorm in the graph."""

    prepared: Prepared | sync.SyncBackward  # It runs the backward.
    context: Context
    bias: Maybe  # Stock does not save the bias, so a change to it must not be an error.
    keeps_x: bool
    held: tuple[object, ...]  # These live until the node has run.


def in_order_of(x: Tensor, result: Tensor) -> Tensor:
    """Return the result with the strides of `empty_like(x)`, as a compiled graph expects."""
    if x.layout != torch.strided or result.stride() == x.stride():
        return result
    if result.stride() == torch.empty_like(x, device="meta").stride():
        return result
    return torch.empty_like(x).copy_(result)


@functools.cache
def gradient_mask(flags: tuple[bool, ...], gated: bool) -> GradientMask:
    """`flags` says which of x, weight, bias and residual need a gradient."""
    needs = frozenset(name for name, flag in zip(GRADIENTS, flags, strict=False) if flag)
    return GradientMask(needs, gated=gated)


def kernels_can_take(dy: Tensor) -> bool:
    """They cannot if the gradient must itself be differentiated or traced, or has no memory."""
    if is_grad_enabled() or is_followed():
        return False
    return type(dy) is Tensor and has_memory(dy)


def differentiable(node: Node, x: Tensor, weight: Maybe) -> tuple[Inputs, Options]:
    """Describe the node's forward again, for `decomposition` to go through."""
    call, stats = node.context.call, torch.as_tensor(node.context.stats)
    problem = call.problem
    inputs = decomposition.as_in_forward(x, weight, node.bias, stats, problem.frozen)
    renorm = stats[statistics.RENORM] if problem.renorm else None
    batch_options = batching.of(node.context.mask, problem.ghost, renorm)
    return inputs, Options(
        call.layout.axes[0], problem.eps, problem.activation, None, batch_options
    )


def _gradients(node: Node, dy: Tensor) -> Sequence[Maybe]:
    x, weight, other = node.saved_tensors
    flags, activation = node.needs_input_grad, node.context.call.problem.activation
    *_, needs_dresidual, _ = flags
    gated = other is not None and saving.gradient_from_y(activation)
    if kernels_can_take(dy) or not node.prepared.is_local:
        # Without an activation or a mask, the residual's gradient is dy itself.
        passes_on = needs_dresidual and activation is None and node.context.mask is None
        asked = gradient_mask(flags[:3] if passes_on else flags, gated)
        try:
            # If x was not kept, no gradient that is asked for depends on it.
            grads = node.prepared.backward(
                node.context, x if node.keeps_x else dy, dy, other, asked
            )
        except UnsupportedError:
            if dy.is_cpu or not node.prepared.is_local:
                raise
        else:
            return (*grads[:3], dy) if passes_on else grads
    x = x if x is not None and node.keeps_x else torch.zeros_like(dy)
    inputs, options = differentiable(node, x, weight)
    gate = other if gated else None
    grads = decomposition.backward(dy, inputs._replace(residual=other), options, gate)
    return [grad if flag else None for grad, flag in zip(grads, flags, strict=False)]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Node,
        x: Tensor,
        weight: Maybe,
        bias: Maybe,
        residual: Maybe,
        done: tuple[Prepared | sync.SyncBackward, tuple[Tensor, Context]],
    ) -> Tensor:
        ctx.prepared, (y, ctx.context) = done
        ctx.bias, ctx.materialize_grads = bias, False
        problem = ctx.context.call.problem
        if residual is None and not problem.frozen and weight is not None and weight.requires_grad:
            ctx.to_save = x, weight, None  # This is the usual result of `for_backward`.
            return y
        ctx.to_save = kept, _, _ = saving.for_backward(
            x, weight, residual, y, problem.frozen, problem.activation
        )
        ctx.keeps_x = kept is x
        return y

    @staticmethod
    def backward(ctx: Node, dy: Maybe) -> tuple[Maybe, ...]:
        ctx.held = ()
        if dy is None:  # A fused activation was the only user, and has done this node's work.
            return _NO_GRADIENTS
        return *_gradients(ctx, dy), None


_Nodes = internals.node_class(_Normalize)
_Nodes.held, _Nodes.keeps_x = (), True
attach = internals.direct_apply(_Normalize)


def prepare_call(request: Request) -> tuple[Prepared, Arrays]:
    prepared, arrays = prepare(request.op, request.inputs, request.options, request.running)
    if (prepared.backend, prepared.chosen_by) == ("cudnn", "default"):
        # PyTorch's operator calls cuDNN too, in 3 launches a step where this takes 22 or more.
        raise UnsupportedError("a module takes cuDNN only if it is preferred or tuned")
    return prepared, arrays


def finish(
    request: Request, prepared: Prepared | sync.SyncBackward, y: Tensor, context: Context
) -> Tensor:
    """Give a result the strides of x, and its place in the graph."""
    x, weight, bias, _, _, residual = request.inputs
    y = in_order_of(x, y)
    return (
        attach(x, weight, bias, residual, (prepared, (y, context))) if request.needs_gradient else y
    )


def forward(request: Request) -> Tensor:
    prepared, arrays = prepare_call(request)
    if request.op == "infer":
        return in_order_of(request.inputs.x, prepared.infer(arrays))
    return finish(request, prepared, *prepared.forward(arrays))
