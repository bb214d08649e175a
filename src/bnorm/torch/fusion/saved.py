"""What autograd holds, under `recompute=True`, in place of a tensor, which `get` gives."""

from typing import Any

from torch import Tensor

from bnorm import settings
from bnorm.call import stages
from bnorm.call.run import Tape, as_in_forward
from bnorm.definition.activations import Activation
from bnorm.errors import InputChangedError
from bnorm.torch import internals
from bnorm.torch.composite import Maybe


class Kept:
    """A tensor saved as it is. With hooks in place PyTorch no longer checks for changes to it."""

    depth = 0

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), internals.version(tensor)

    def get(self) -> Tensor:
        tensor = self._tensor
        if internals.version(tensor) != self._version:
            raise InputChangedError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(tensor.shape)} is at version "
                f"{internals.version(tensor)}; expected version {self._version} instead"
            )
        return tensor


class Delegated:
    """A tensor given to the hooks that were in place before ours. Only the innermost pair runs."""

    depth = 0

    def __init__(self, tensor: Tensor, hooks: tuple[Any, Any]) -> None:
        self._packed, self._unpack = hooks[0](tensor), hooks[1]
        self._value: Maybe = None

    def get(self) -> Tensor:
        if self._value is None:  # it may have two users, and checkpointing unpacks only once
            self._value = self._unpack(self._packed)
        return self._value


class Maker:
    """Makes a result once, and holds it until the last node that saved it has run."""

    def __init__(self, tape: Tape, x: Any, residual: Any, activation: Activation | None) -> None:
        self._tape, self._x, self._residual, self._activation = tape, x, residual, activation
        self.depth = 1 + max(x.depth, residual.depth if residual else 0)
        self._value: Maybe = None

    def _make(self) -> Tensor:
        residual = out = None
        if isinstance(self._residual, Remade) and (earlier := self._residual.whole_and_unmade()):
            # To keep each result along a chain until its turn would take much of the saving back.
            residual = out = earlier._make()
        elif self._residual is not None:
            residual = self._residual.get()
        return stages.apply(self._tape, self._x.get(), residual, self._activation, out=out)[0]

    def get(self) -> Tensor:
        if self._value is None:
            with as_in_forward(self._tape), settings.changed(reuse_mb=0), internals.unobserved():
                self._value = self._make()
        return self._value


class Remade:
    """A result, or a view of one."""

    def __init__(self, maker: Maker, tensor: Tensor) -> None:
        self._maker, self.depth = maker, maker.depth
        self._place = tensor.shape, tensor.stride(), tensor.storage_offset()

    def whole_and_unmade(self) -> Maker | None:
        maker, layout = self._maker, self._maker._tape.call.layout
        return (
            maker
            if maker._value is None and self._place == (layout.shape, layout.strides, 0)
            else None
        )

    def within(self, result: Tensor) -> Tensor:
        return result.as_strided(*self._place)

    def get(self) -> Tensor:
        return self.within(self._maker.get())
