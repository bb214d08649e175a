"""Keep for backward, in place of a BatchNorm's result, the way to make it again from x.

Saved-tensor hooks stand around the model's forward. They see each tensor that any operation saves,
and know a result by its storage, so a view of one counts too.
"""

import contextlib
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm import settings
from bnorm.call.run import Tape
from bnorm.definition.activations import Activation
from bnorm.torch import composite, gpu, internals
from bnorm.torch.composite import Maybe
from bnorm.torch.fusion.habits import Habit
from bnorm.torch.fusion.saved import Delegated, Kept, Maker, Remade

# A block's result needs its residual, which is the result of the block before. Making one makes all
# that it depends on, so every so often one is kept.
_LONGEST_CHAIN = 8


class _Result(NamedTuple):
    maker: Maker
    dtype: torch.dtype
    stream: Hashable
    habit: Habit
    first: Maybe  # on a layer's first call, a copy of the values as they were made


def _description(tensor: Tensor) -> tuple[Any, ...]:
    place = tensor.shape, tensor.stride(), tensor.storage_offset()
    return *place, tensor.dtype, internals.version(tensor)


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = internals.has_own_memory(tensor) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_neg())


def _unpack(saved: Any) -> Tensor:
    return saved.get()


class _Scope:
    """One call of a model."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._outer = model, internals.saved_tensor_hooks()
        # By storage: the results that can be made again, and what was last saved from the others.
        self._results = weakref.WeakKeyDictionary[Any, _Result]()
        self._saved = weakref.WeakKeyDictionary[Any, tuple[Any, weakref.ref[Any]]]()
        self._noted: list[Habit] = []
        self._exit = contextlib.ExitStack()
        self._exit.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
        # A buffer that waits to be reused is memory too.
        self._exit.enter_context(settings.changed(reuse_mb=0))

    def close(self) -> None:
        self._exit.close()
        self._results.clear()
        for habit in self._noted:
            habit.keeps_values = habit.keeps_values is not False

    def is_innermost(self) -> bool:
        hooks = internals.saved_tensor_hooks()
        return hooks is not None and hooks[0] == self._pack

    def _remade(self, tensor: Tensor) -> Remade | None:
        result = self._results.get(tensor.untyped_storage())
        if result is None or internals.version(tensor) or tensor.dtype != result.dtype:
            return None
        if result.stream != gpu.stream_of(tensor):  # backward would make it there, unordered
            return None
        habit, remade = result.habit, Remade(result.maker, tensor)
        if result.first is not None and habit.keeps_values is not False:
            # A write through `.data` or NumPy leaves the version alone, so compare the values once.
            habit.keeps_values = composite.is_same(remade.within(result.first), tensor.detach())
        return None if habit.keeps_values is False else remade

    def _pack(self, tensor: Tensor) -> Any:
        with internals.without_subclasses():
            is_ordinary = _is_ordinary(tensor)
            if is_ordinary and (remade := self._remade(tensor)):
                return remade
        saved = Kept(tensor) if self._outer is None else Delegated(tensor, self._outer)
        if is_ordinary:
            self._saved[tensor.untyped_storage()] = _description(tensor), weakref.ref(saved)
        return saved

    def held(self, tensor: Tensor) -> Any:
        """The tensor as autograd has it anyway, or None if to hold it would cost memory."""
        if remade := self._remade(tensor):
            return remade
        description, saved = self._saved.get(tensor.untyped_storage(), (None, None))
        return saved() if saved and description == _description(tensor) else None

    def note(self, result: Tensor, maker: Maker, habit: Habit) -> None:
        is_first = habit.keeps_values is None
        if maker.depth <= _LONGEST_CHAIN and not (is_first and gpu.is_capturing(result)):
            first, stream = result.detach().clone() if is_first else None, gpu.stream_of(result)
            noted = _Result(maker, result.dtype, stream, habit, first)
            self._results[result.untyped_storage()] = noted
            self._noted.append(habit)


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.open: list[_Scope] = []


_scopes = _Scopes()


class Source(NamedTuple):
    """The inputs of a BatchNorm, as autograd holds them."""

    scope: _Scope
    habit: Habit
    tape: Tape
    x: Any
    residual: Any = None

    def plus(self, residual: Tensor) -> "Source | None":
        held = self.scope.held(residual)
        return None if held is None else self._replace(residual=held)

    def made(self, result: Maybe, activation: Activation | None) -> None:
        if result is not None and not self.habit.inputs_change:
            maker = Maker(self.tape, self.x, self.residual, activation)
            with internals.without_subclasses():
                self.scope.note(result, maker, self.habit)


def source(x: Tensor, tape: Tape, habit: Habit) -> Source | None:
    """For a BatchNorm whose node has just saved x. Inside a checkpoint there is nothing to gain."""
    if not _scopes.open or not (scope := _scopes.open[-1]).is_innermost():
        return None
    held = scope.held(x)
    return None if held is None else Source(scope, habit, tape, held)


def enter(model: nn.Module, args: Any) -> None:
    """A forward pre-hook. Pickles name it."""
    if torch.compiler.is_compiling():
        return
    leave(model, args, None)  # no hook runs after a KeyboardInterrupt
    if torch.is_grad_enabled() and not internals.is_intercepted():
        _scopes.open.append(_Scope(model))


def leave(model: nn.Module, args: Any, output: Any) -> None:
    """A forward hook, which also runs if the forward raises. Pickles name it."""
    if torch.compiler.is_compiling() or not _scopes.open:
        return
    if _scopes.open[-1].model is model and _scopes.open[-1].is_innermost():
        _scopes.open.pop().close()
