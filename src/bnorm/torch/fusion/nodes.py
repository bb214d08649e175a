"""The node of a fused activation. It has an edge to z, and edges of its own to x, weight and bias.

Usually it runs one kernel for both layers, and returns the gradients of x, weight and bias. The
BatchNorm's node then gets no gradient, and does nothing. If anyone could ask for the gradient of z,
the node returns that instead, and the two layers run as they would unfused. Nothing passes from
node to node but gradients, so it does not matter how many users z has, or how many threads run.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from bnorm.call import stages
from bnorm.definition.activations import Activation
from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.fusion import tensors
from bnorm.torch.fusion.aliases import Activating
from bnorm.torch.ops import decomposition, kernels
from bnorm.torch.ops.kernels import gradient_mask, kernels_can_take
from bnorm.torch.request import Maybe

Sources = tuple[Tensor, Maybe, Maybe]  # The BatchNorm's x, weight and bias.

_aten = torch.ops.aten
# PyTorch's own backward of each activation, from dy, z and the activation's parameter.
_BACKWARDS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "relu": lambda dy, z, p: _aten.threshold_backward(dy, z, 0),
    "relu6": lambda dy, z, p: _aten.hardtanh_backward(dy, z, 0, 6),
    "silu": lambda dy, z, p: _aten.silu_backward(dy, z),
    "leaky_relu": lambda dy, z, p: _aten.leaky_relu_backward(dy, z, p, False),
    "hardswish": lambda dy, z, p: _aten.hardswish_backward(dy, z),
    "gelu": lambda dy, z, p: _aten.gelu_backward(dy, z),
}
CURVED = ("silu", "hardswish", "gelu")  # Their gradients depend on z smoothly.


class Node(kernels.AutogradContext, Protocol):
    norm: kernels.Node
    activation: Activation
    z: Callable[[], Maybe]  # It gives z for as long as anyone else holds z.
    is_observed: bool  # Someone has touched z, or this node, since the activation.
    edge_to_z: Maybe  # It has no values. A second derivative reaches the node of z through it.


def _unchanged_z(node: Node) -> Maybe:
    z = None if internals.in_compiled_autograd() else node.z()
    with internals.without_subclasses():
        return None if z is None or internals.version(z) else z.detach()


def _values_of_z(node: Node, dy: Tensor) -> Tensor:
    """Return z, or a tensor at which the activation has the same gradient."""
    norm = node.norm
    try:
        x, weight, gate = node.saved_tensors
    except RuntimeError:  # x was changed in place, which matters only to the BatchNorm's node.
        if (z := _unchanged_z(node)) is None:
            raise
        return z
    if x is None:
        assert gate is not None
        return gate
    # Across processes, x alone does not give the statistics.
    if not norm.prepared.is_local or kernels_can_take(dy):
        with contextlib.suppress(UnsupportedError):
            return stages.apply(norm.context, x, None, None)
    z, _, _ = decomposition.forward(*kernels.differentiable(norm, x, weight))
    return z


def _gradient_of_z(node: Node, dy: Tensor) -> Tensor:
    z, activation = _values_of_z(node, dy), node.activation
    if torch.is_grad_enabled() and node.edge_to_z is not None:
        node.edge_to_z.data = z.new_zeros(()).expand(z.shape)
        z = z.detach() + node.edge_to_z
    if activation.name == "silu" and torch.is_grad_enabled():  # PyTorch's has no derivative.
        return activation.gradient(z, dy, torch)
    return _BACKWARDS[activation.name](dy, z, activation.parameter)


def _zero_gradients(norm: kernels.Node, dy: Tensor) -> list[Maybe]:
    per_channel = (norm.context.call.problem.channels,)
    pairs = zip((dy.shape, per_channel, per_channel), norm.needs_input_grad, strict=False)
    return [dy.new_zeros(shape) if is_needed else None for shape, is_needed in pairs]


def _has_sign_of_z(activation: Activation, in_place: bool) -> bool:
    """Whether PyTorch's own backward would read y, and not z."""
    is_leaky = activation.name == "leaky_relu" and in_place and activation.parameter >= 0
    return activation.name == "relu" or is_leaky


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Node,
        z: Tensor,
        x: Maybe,
        weight: Maybe,
        bias: Maybe,
        call: tuple[kernels.Node, Activating, Maybe],
    ) -> Tensor:
        """Call the activation. `call` is in one piece, since autograd looks at each argument."""
        ctx.norm, (ctx.activation, in_place, apply), ctx.edge_to_z = call
        if ctx.norm.keeps_x:
            ctx.to_save = x, weight, None
            y = apply(z)
        elif _has_sign_of_z(ctx.activation, in_place):  # It saves what stock would, as z is lost.
            ctx.to_save = None, None, (y := apply(z))
        else:
            ctx.to_save = None, None, z.clone() if in_place else z.detach()
            y = apply(z)
        if in_place:
            ctx.dirty_tensors = (z,)
        else:
            ctx.z = weakref.ref(z)
            tensors.watch(z, _Activated(ctx))
        ctx.materialize_grads = False
        return y

    @staticmethod
    def backward(ctx: Node, dy: Maybe) -> tuple[Maybe, ...]:
        if dy is None:
            return None, None, None, None, None
        if kernels_can_take(dy) and not ctx.is_observed and ctx.z() is None:
            (x, _, gate), norm = ctx.saved_tensors, ctx.norm
            context, asked = norm.context, gradient_mask(norm.needs_input_grad, gate is not None)
            if gate is not None:  # x was not kept, as no gradient that is asked for depends on it.
                context, x = context.followed_by(None, residual=True), dy
            try:
                return None, *norm.prepared.backward(context, x, dy, gate, asked, ctx.activation)
            except UnsupportedError:
                pass
        dz = _gradient_of_z(ctx, dy)
        if internals.in_compiled_autograd():  # Its graph adds up the gradients of all edges.
            return dz, *_zero_gradients(ctx.norm, dy), None
        return dz, None, None, None, None


class _Activated(tensors.Watcher):
    """The watcher of a z that has gone into a fused activation, and may yet get a hook."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def notice(self, tensor: Tensor, user: str) -> None:
        self._node.is_observed = True


def _edges(node: Node) -> tuple[object, ...]:
    """Whoever walks the graph finds the model's own, and may hook or capture what they find."""
    node.is_observed = True
    return internals.all_edges(node)[:1]


def _register_hook(node: Node, hook: Callable[[Any, Any], Any]) -> object:
    """The hook is given, and may replace, the one gradient that a stock activation has."""

    def on_gradient_of_z(gradients: tuple[Maybe, ...], upstream: tuple[Maybe, ...]) -> object:
        replaced = hook(gradients[:1], upstream)
        return None if replaced is None else (*replaced, *gradients[1:])

    node.is_observed = True
    return internals.register_hook(node, on_gradient_of_z)


_Nodes = internals.node_class(_Activate)
_Nodes.z, _Nodes.is_observed = staticmethod(lambda: None), False
_Nodes.next_functions, _Nodes.register_hook = property(_edges), _register_hook
activate = internals.direct_apply(_Activate)
