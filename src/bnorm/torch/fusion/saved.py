"""What autograd holds under `recompute=True`, in place of a tensor. `get` gives the tensor."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from bnorm import settings
from bnorm.call import run, stages
from bnorm.call.run import Tape
from bnorm.definition.activations import Activation
from bnorm.errors import InputChangedError
from bnorm.torch import internals
from bnorm.torch.ops import composite, eager

# Rounding commutes with these, so the kernel's result has the bits that PyTorch's function gave.
_EXACT = (None, Activation("relu"), Activation("relu6"))


class Kept:
    """A tensor that is held as it is, and checked for changes as autograd would check it."""

    depth = 0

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


class Recipe:
    """The way to rebuild activation(BatchNorm(x) + residual), with the bits that it first had.

    It holds the result from its first use in backward, until the last node that saved it has run.
    """

    def __init__(
        self,
        tape: Tape,
        x: "Kept | Rebuilt",
        norm: "weakref.ref[eager.Node]",
        residual: "Kept | Rebuilt | None" = None,
        activation: Activation | None = None,
    ) -> None:
        self._tape, self._x, self._residual, self._activation = tape, x, residual, activation
        self.depth: int = 1 + max(x.depth, residual.depth if residual else 0)
        self._results: dict[Hashable, Tensor] = {}  # They are by stream, so that none must wait.
        self.norm = norm

    @property
    def can_add(self) -> bool:
        return self._residual is None and self.can_activate

    @property
    def can_activate(self) -> bool:
        return self._activation is None and self._tape.call.problem.activation is None

    def plus(self, residual: "Kept | Rebuilt") -> "Recipe":
        return Recipe(self._tape, self._x, self.norm, residual)

    def activated(self, activation: Activation) -> "Recipe":
        return Recipe(self._tape, self._x, self.norm, self._residual, activation)

    def _rebuild(self) -> Tensor:
        tape, x, activation = self._tape, self._x.get(), self._activation
        # To keep each result along a chain until its turn would take much of the saving back.
        residual = None if self._residual is None else self._residual.get(caches=False)
        # In a half type, PyTorch's add took a z that had been rounded.
        if activation in _EXACT and (residual is None or x.itemsize >= 4):
            return stages.apply(tape, x, residual, activation or tape.call.problem.activation)
        z = stages.apply(tape, x, None, None)
        return composite.finish(z if residual is None else z.add_(residual), None, activation)

    def get(self, stream: Hashable, caches: bool) -> Tensor:
        if (result := self._results.get(stream)) is None:
            # A buffer that waits to be reused is memory too.
            with run.as_in_forward(self._tape), settings.changed(reuse_mb=0):
                result = self._rebuild()
            if caches:
                self._results[stream] = result
        return result


class Rebuilt(NamedTuple):
    """A result that has a recipe, or a view of one."""

    recipe: Recipe
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: torch.device

    @classmethod
    def in_place_of(cls, tensor: Tensor, recipe: Recipe) -> "Rebuilt":
        offset = int(tensor.storage_offset())
        return cls(recipe, tensor.shape, tensor.stride(), offset, tensor.device)

    @property
    def depth(self) -> int:
        return self.recipe.depth

    def get(self, caches: bool = True) -> Tensor:
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        with internals.unobserved():
            result = self.recipe.get(stream, caches)
            return result.as_strided(self.shape, self.strides, self.offset)
