"""The nodes that a fused add and a fused activation put into the graph.

The graph has the model's own shape, so hooks and `autograd.grad` find on each tensor the gradient
that they would find in stock. Where that cannot matter, an activation's node and its BatchNorm's
share one kernel.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from bnorm.call import run, stages
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Grads
from bnorm.torch import composite, eager, internals, spare
from bnorm.torch.composite import Maybe

_ONLY_G = eager.wanted((False, False, False, True), gated=True)


class Link:
    """What an activation's node knows of the tensor z before it. It keeps no tensor alive."""

    __slots__ = ("adds", "is_observed", "norm", "tape", "z")

    def __init__(self, tape: run.Tape, norm: eager.Node | None, adds: bool) -> None:
        self.tape, self.norm, self.adds = tape, norm, adds
        self.is_observed = False
        self.z: weakref.ref[Tensor] | None = None


class _Pass(torch.autograd.Function):
    """Gives a ready result the place of the sum of the other arguments, or of the only one."""

    @staticmethod
    def forward(ctx: Any, result: tuple[Tensor], *terms: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Maybe) -> tuple[Maybe, ...]:
        return None, *[gradient] * (len(ctx.needs_input_grad) - 1)


def _gradient_at_z(
    link: Link, activation: Activation, dy: Tensor, gate: Maybe, saved: tuple[Any, ...]
) -> Tensor:
    """g alone, for a backward pass that cannot take the shortcut."""
    if eager.kernels_can_take(dy):
        if gate is None:
            gate = stages.apply(link.tape, saved[0], None, None)[0]
        tape = stages.followed_by(link.tape, activation, True)
        return run.backward(tape, gate, dy, gate, _ONLY_G).residual
    if gate is None:
        gate = link.z() if link.z else None
    if gate is None:
        gate = composite.forward(*eager.differentiable(link.norm, *saved[:2]))[0]
    return activation.gradient(composite.wide(gate), composite.wide(dy), torch).to(dy.dtype)


def _through_both(
    ctx: Any,
    dy: Tensor,
    gate: Maybe,
    is_spare: bool,
    norm: eager.Node,
    saved: tuple[Any, ...],
    dz: Maybe,
) -> tuple[Maybe, ...]:
    """At the BatchNorm's node, which also gets a gradient `dz` if z had a user that went unseen."""
    if dz is not None:
        g = _gradient_at_z(ctx.link, ctx.activation, dy, gate, saved)
        return eager.gradients(norm, saved, g + dz)
    asked = eager.wanted(norm.needs_input_grad, gate is not None)
    return *eager.on_kernels(norm, ctx.tape, saved[0], dy, gate, asked, is_spare), None


def _if_unchanged(
    grads: Grads, version: int, norm: eager.Node, saved: tuple[Any, ...], dz: Maybe
) -> tuple[Maybe, ...]:
    """At the BatchNorm's node: the gradients computed ahead, if they were computed from `dz`."""
    if dz is not None and dz is grads.residual and internals.version(dz) == version:
        return *grads[:3], None, None
    return (None,) * 5 if dz is None else eager.gradients(norm, saved, dz)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, done: tuple[Any, ...]) -> Tensor:
        y, ctx.activation, ctx.link, ctx.tape, gate = done
        if gate is not None:
            ctx.save_for_backward(gate)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, None]:
        is_spare = spare.is_spare(dy)
        link, norm, this_pass = ctx.link, ctx.link.norm, internals.backward_pass()
        (gate,) = ctx.saved_tensors or (None,)
        if norm is None:
            return _gradient_at_z(link, ctx.activation, dy, gate, ()), None
        saved, finish, g = eager.saved_by(norm), None, None
        is_usual = eager.kernels_can_take(dy)
        if is_usual and not (link.adds or link.is_observed or (link.z and link.z() is not None)):
            # Nobody can ask for g, so it need never be in memory.
            finish = functools.partial(_through_both, ctx, dy, gate, is_spare)
        elif is_usual and link.adds and norm.joined is None:
            # The residual needs g anyway, and the kernel that writes it can write the rest too.
            asked = eager.wanted((*norm.needs_input_grad[:3], True), True)
            grads = eager.on_kernels(norm, ctx.tape, saved[0], dy, gate, asked, is_spare)
            g = grads.residual
            finish = functools.partial(_if_unchanged, grads, internals.version(g))
        else:
            g = _gradient_at_z(link, ctx.activation, dy, gate, saved)
        norm.handover = run.record(eager.Handover, (this_pass, saved, finish))
        return g, None


pass_on = internals.direct_apply(_Pass)
activate = internals.direct_apply(_Activate)
