"""What autograd holds under `recompute=True`, in place of a tensor. `get` gives the tensor."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bnorm.definition.activations import Activation
from bnorm.torch import internals
from bnorm.torch.fusion.origins import Origin
from bnorm.torch.ops.saving import Kept


class Holder(Protocol):
    """It keeps a BatchNorm's recipes alive until that BatchNorm's backward has run."""

    held: tuple[object, ...]


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def fits(self, tensor: Tensor) -> bool:
        steps = zip(self.shape, tensor.stride(), self.strides, strict=False)
        is_alike = tensor.shape == self.shape and tensor.dtype == self.dtype
        return is_alike and all(size == 1 or a == b for size, a, b in steps)


@dataclasses.dataclass(eq=False)
class Recipe:
    """The way to rebuild activation(BatchNorm(x) + residual).

    It holds the result from its first use in backward, until the last node that saved it has run.
    """

    origin: Origin
    form: Form
    holder: weakref.ref[Holder]
    x: "Kept | Rebuilt"
    residual: "Kept | Rebuilt | None" = None
    activation: Activation | None = None

    def __post_init__(self) -> None:
        self.depth: int = 1 + max(self.x.depth, self.residual.depth if self.residual else 0)
        self._results: dict[Hashable, Tensor] = {}  # They are by stream, so that none must wait.

    @property
    def can_add(self) -> bool:
        return self.residual is None and self.can_activate

    @property
    def can_activate(self) -> bool:
        return self.activation is None and not self.origin.has_activation

    def plus(self, residual: "Kept | Rebuilt") -> "Recipe":
        return dataclasses.replace(self, residual=residual)

    def activated(self, activation: Activation) -> "Recipe":
        return dataclasses.replace(self, activation=activation)

    def get(self, stream: Hashable, caches: bool) -> Tensor:
        if (result := self._results.get(stream)) is None:
            x = self.x.get()
            # To keep each result along a chain until its turn would take much of the saving back.
            residual = None if self.residual is None else self.residual.get(caches=False)
            result = self.origin.rebuild(x, residual, self.activation)
            if not self.form.fits(result):  # Another of PyTorch's kernels may choose another order.
                shape, strides, _ = self.form
                result = result.new_empty_strided(shape, strides).copy_(result)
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
