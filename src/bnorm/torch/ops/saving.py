"""What a BatchNorm saves for backward, which is the same on every route.

Activation checkpointing runs a forward twice, and matches the saved tensors by their order. The
second forward may take another route than the first: it can be under a dispatch mode, or on a
thread with other settings.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bnorm.definition import activations
from bnorm.definition.activations import Activation
from bnorm.torch import internals
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Request

# x, the weight, and the tensor from which an activation's gradient is read if x cannot give it.
Saved = tuple[Maybe, Maybe, Maybe]


def gradient_from_y(activation: Activation | None) -> bool:
    return activation is not None and activations.TABLE[activation.name].gradient_from_y


def for_backward(
    x: Tensor,
    weight: Maybe,
    residual: Maybe,
    y: Tensor,
    is_frozen: bool,
    activation: Activation | None,
) -> Saved:
    # The context has the weight's values, so only a second derivative needs the tensor.
    weight = weight if weight is not None and weight.requires_grad else None
    if residual is not None and activation is not None:
        # The next layer keeps y anyway.
        return x, weight, y if gradient_from_y(activation) else residual
    if not is_frozen or weight is not None or activation is not None or x.layout != torch.strided:
        return x, weight, None
    # With stored statistics only the weight's gradient depends on x. Hooks still get a tensor in
    # its place, so that a checkpoint repeats as much of its forward as it would with stock.
    return x.new_empty(0) if internals.saved_tensor_hooks() else None, None, None


class _Held(NamedTuple):
    tensor: Maybe  # None stands for x, which the outer hooks hold.


def as_the_kernels_would(compute: Callable[[], Tensor], request: Request) -> Tensor:
    """Run another route, and show the hooks that are in force what `eager` would have saved.

    All else that the route saves is held as it is. For PyTorch's operator that is a few vectors.
    """
    pack, unpack = internals.saved_tensor_hooks()
    inputs, packed = request.inputs, list[object]()
    activation = activations.parse(request.options.activation)

    def to_save(y: Tensor) -> Saved:
        is_frozen = request.running is None
        return for_backward(inputs.x, inputs.weight, inputs.residual, y, is_frozen, activation)

    # A checkpoint lets each tensor be unpacked once, so the outer hooks serve one user of x. The
    # closures live as long as the graph, and so must not refer to x.
    wanted = [id(inputs.x)] if to_save(inputs.x)[0] is inputs.x else []

    def hold(tensor: Tensor) -> _Held:
        if id(tensor) not in wanted:
            return _Held(tensor.detach())
        wanted.clear()
        return _Held(None)

    def release(held: _Held) -> Tensor:
        return unpack(packed[0]) if held.tensor is None else held.tensor

    with torch.autograd.graph.saved_tensors_hooks(hold, release):
        y = compute()
    with torch.no_grad():
        packed.extend(pack(tensor) for tensor in to_save(y) if tensor is not None)
    return y
