"""What a BatchNorm saves for backward, which is the same on every route.

Activation checkpointing runs a forward twice, and matches the saved tensors by their order. The
second forward may take another route than the first: it can be under a dispatch mode, or on a
thread with other settings.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bnorm.definition import activations
from bnorm.definition.activations import Activation
from bnorm.errors import InputChangedError
from bnorm.torch import internals
from bnorm.torch.request import Maybe, Request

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
    """Under a checkpoint it does not depend on `requires_grad`, which may change meanwhile."""
    # The context has the weight's values, so only a second derivative needs the tensor.
    is_checkpointed = internals.is_in_checkpoint()
    weight = weight if weight is not None and (weight.requires_grad or is_checkpointed) else None
    if residual is not None and activation is not None:
        # The next layer keeps y anyway.
        return x, weight, y if gradient_from_y(activation) else residual
    # With stored statistics only the weight's gradient depends on x.
    needs_x = not is_frozen or weight is not None or activation is not None
    return x if needs_x or is_checkpointed or x.layout != torch.strided else None, weight, None


class Kept:
    """A tensor that is held as it is, and checked for changes as autograd would check it."""

    depth = 0  # See `fusion.saved`.

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), internals.version(tensor)
        self._stream = internals.current_stream(tensor)

    def get(self, caches: bool = True) -> Tensor:
        tensor = self._tensor
        if internals.version(tensor) != self._version:
            raise InputChangedError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(tensor.shape)} is at version "
                f"{internals.version(tensor)}; expected version {self._version} instead"
            )
        if internals.current_stream(tensor) != self._stream:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor


def as_the_kernels_would(compute: Callable[[], Tensor], request: Request) -> Tensor:
    """Run another route, and show the hooks that are in force what `kernels` would have saved.

    All else that the route saves is kept from those hooks. For PyTorch's operator that is a few
    vectors, which are copied, since the hooks may allow them to change.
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

    def hold(tensor: Tensor) -> Kept | None:
        if id(tensor) not in wanted:
            return Kept(tensor.detach().clone() if tensor.dim() == 1 else tensor)
        wanted.clear()
        return None

    def release(held: Kept | None) -> Tensor:
        return unpack(packed[0]) if held is None else held.get()

    with torch.autograd.graph.saved_tensors_hooks(hold, release):
        y = compute()
    with torch.no_grad():
        packed.extend(pack(tensor) for tensor in to_save(y) if tensor is not None)
    return y
