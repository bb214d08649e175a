"""A tensor that tells a watcher of its next use, and is a plain tensor from then on."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import internals
from bnorm.torch.fusion import aliases
from bnorm.torch.fusion.aliases import ACTIVATIONS

Function = Callable[..., Any]
Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

_is_traced = torch.compiler.is_dynamo_compiling
_inspected: list[weakref.ref[Tensor]] = []  # The watched inputs of code that is being compiled.


class Watcher:
    """It is told of one use of one tensor. This base lets the use go ahead unchanged."""

    __slots__ = ()

    def notice(self, tensor: Tensor, user: str) -> None:
        """Called before a function takes the tensor. `user` is that function's name."""

    def run(self, function: Function, args: Arguments, kwargs: Keywords) -> object:
        """Call that function. Where it takes several watched tensors, the first one's does."""
        return function(*args, **kwargs)

    def activate(self, z: Tensor, function: Function, args: Arguments, kwargs: Keywords) -> object:
        """Called in place of the other two, if the function may be an activation of the tensor."""
        self.notice(z, function.__name__)
        return self.run(function, args, kwargs)


class Watched(Tensor):
    """It has its values, so code that bypasses `__torch_function__` reads it like any tensor."""

    @classmethod
    @internals.never_compile  # Stock would run an operation between two graphs eagerly.
    def __torch_function__(
        cls, function: Function, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if _is_traced():  # The compiler traces this method, and must not follow the code below.
            with internals.without_subclasses():
                return function(*args, **kwargs)
        if function in ACTIVATIONS and args and (watcher := release(args[0])):
            return watcher.activate(args[0], function, args, kwargs)
        return _on_other_use(function, len(types) == 1, args, kwargs)


def watch(tensor: Tensor, watcher: Watcher) -> Tensor:
    tensor._bnorm_watcher = watcher  # type: ignore[attr-defined]
    tensor.__class__ = Watched
    return tensor


def release(value: object) -> Watcher | None:
    """Make a watched tensor plain, and return its watcher."""
    if type(value) is not Watched:
        return None
    value.__class__ = Tensor  # type: ignore[assignment]
    return value.__dict__.pop("_bnorm_watcher", None)


def note_use(value: object, user: str) -> Watcher | None:
    if watcher := release(value):
        assert isinstance(value, Tensor)
        watcher.notice(value, user)
    return watcher


def _values_in(args: Arguments, kwargs: Keywords) -> Iterator[object]:
    """PyTorch looks for subclasses among the arguments, and in the lists among those."""
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, list | tuple) else (value,)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "another function")
    is_property = name in ("__get__", "__set__")
    return getattr(function.__self__, "__name__", "a property") if is_property else name


def _release_inspected(compilation: object) -> None:
    """A compiled graph refuses a subclass on its first run, and takes it on every later one.

    The compiler must see the class all the same, or its code would not serve the next call.
    """
    while _inspected:
        note_use(_inspected.pop()(), "compiled code")


def _on_other_use(function: Function, is_alone: bool, args: Arguments, kwargs: Keywords) -> object:
    """`is_alone` says that no other subclass is among the arguments."""
    if is_inspected := internals.compilation() is not None:
        _inspected.extend(weakref.ref(value) for value in args if type(value) is Watched)
        internals.after_each_compilation(_release_inspected)
    drops_nothing = function in aliases.DROPOUTS and aliases.drops_nothing(kwargs)
    if is_inspected or drops_nothing or function in aliases.METADATA:
        with internals.without_subclasses():
            return function(*args, **kwargs)
    if function in aliases.CONVERSIONS and is_alone:
        with internals.without_subclasses():
            result = function(*args, **kwargs)
        if result is not args[0]:
            note_use(args[0], function.__name__)
        return result

    user = _name_of(function)
    found = [note_use(value, user) for value in _values_in(args, kwargs) if type(value) is Watched]
    if watcher := next(filter(None, found), None):
        return watcher.run(function, args, kwargs)
    # Another thread has released the tensor, or it lies deeper in the arguments.
    for value in internals.leaves((args, kwargs)):
        note_use(value, user)
    with internals.without_subclasses():
        return function(*args, **kwargs)
