"""Seals, which stand in for the tensors that a fold has changed. A seal is no tensor.

It tells its shape and type, and only the other half of its pair can open it. Any other use raises.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn

from bnorm.errors import Error
from bnorm.torch import internals
from bnorm.torch.guards import reshapes
from bnorm.torch.guards.reshapes import Channels
from bnorm.torch.internals import Keywords

CASTS = ("to", "type_as", "float", "double", "half", "bfloat16")
_METADATA = (
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "dtype", "device", "layout"),
    *("is_floating_point", "is_cpu", "is_cuda", "requires_grad"),
)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
_PROTOCOLS = (
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "bool", "float", "int", "index"),
    *("getitem", "setitem", "iter", "contains", "array", "dlpack", "dlpack_device"),
)


class PartedError(Error):
    """A call has used one half of a folded pair without the other."""

    name = ""  # It is that of the pair's BatchNorm.


class _ThisThread(threading.local):
    fault: Error | None = None


_this = _ThisThread()


@internals.outside_compiler
def fail(error: Error) -> NoReturn:
    """A handler in the model may swallow the error, so `after_call` raises it again."""
    _this.fault = error
    raise error


@internals.outside_compiler
def refuse(name: str, what: str) -> NoReturn:
    error = PartedError(
        f"{name!r} is folded into the layer beside it, and this call {what}. To keep the two "
        f"apart, fold a fresh model with exclude={name!r}"
    )
    error.name = name
    fail(error)


@internals.outside_compiler
def _forget() -> None:
    """The fault is of an earlier call, unless this model is a part of another that is running."""
    if sum(internals.has_hook(each, after_call) for each in internals.running_modules()) <= 1:
        _this.fault = None


def before_call(model: nn.Module, args: object) -> None:
    if _this.fault is not None:
        _forget()


def after_call(model: nn.Module, args: object, result: object) -> None:
    if (fault := _this.fault) is not None:
        _forget()
        raise fault
    for each in () if type(result) is Tensor else internals.leaves(result):
        if isinstance(each, Seal):
            each._refuse()


class Guard(Protocol):
    """The keeper of one module's arrays."""

    @property
    def name(self) -> str: ...
    def array(self, name: str) -> Tensor: ...
    def intercept(
        self, function: object, args: Sequence[Any], kwargs: Mapping[str, object]
    ) -> object:
        """Compute a function that was given one of the arrays, if it is the module's own work."""


class Seal:
    """Its own names begin with an underscore, since all of a tensor's are taken."""

    _guard: Guard
    _what: str

    def _tensor(self) -> Tensor:
        raise NotImplementedError

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        refuse(self._guard.name, f"uses {self._what} in another way")

    def __len__(self) -> int:
        return len(self._tensor())

    def __repr__(self) -> str:
        return f"<{self._what}, which fold has sealed for {self._guard.name!r}>"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Keywords = None
    ) -> object:
        """A layer's own forward runs, with all its branches, and arrives here."""
        kwargs, x, second = kwargs or {}, *(*args, None, None)[:2]
        if func in reshapes.LIKE_ANOTHER and not isinstance(x, Seal) and isinstance(second, Seal):
            return func(x, second._tensor())
        if isinstance(x, Result) and func in reshapes.FUNCTIONS:
            return x._reshaped(func, *args[1:], **kwargs)
        if isinstance(x, Result) and reshapes.drops_nothing(func, kwargs):
            return x
        for each in *args, *kwargs.values():
            if isinstance(each, Array):
                return each._guard.intercept(func, args, kwargs)
        return next(s for s in internals.leaves((args, kwargs)) if isinstance(s, Seal))._refuse()


class Array(Seal):
    """A parameter or a buffer of either half, under its old name."""

    _what = "one of the pair's parameters or buffers"

    def __init__(self, guard: Guard, name: str, cast: Tensor | None = None) -> None:
        self._guard, self._name, self._cast = guard, name, cast

    def _tensor(self) -> Tensor:
        return self._guard.array(self._name) if self._cast is None else self._cast

    def _converted(self, how: str, *arguments: object, **keywords: object) -> "Array":
        cast = getattr(self._tensor(), how)(*arguments, **keywords)
        return Array(self._guard, self._name, cast) if cast.is_floating_point() else self._refuse()


class Result(Seal):
    """What the first half has computed."""

    _what = "the result that passes between the two"
    _is_fresh = True  # Once it is opened, the model may write over its values.

    def __init__(self, guard: Guard, value: Tensor, axis: int) -> None:
        self._guard, self._value, self._axis = guard, value, axis

    def _tensor(self) -> Tensor:
        return self._value

    def _whence(self) -> tuple["Result", Channels]:
        """Return the seal as it was first made, and where the channels lie now."""
        return self, Channels(self._axis)

    def _reshaped(
        self, function: Callable[..., Tensor], *args: object, **kwargs: object
    ) -> "Result":
        (first, before), value = self._whence(), function(self._value, *args, **kwargs)
        if (channels := reshapes.after(before, function, self._value, args, value)) is None:
            self._refuse()
        return _Reshaped(first, value, channels)

    def __getitem__(self, index: object) -> "Result":
        return self._reshaped(Tensor.__getitem__, index)


class _Reshaped(Result):
    _is_fresh = False  # Only the first seal knows.

    def __init__(self, first: Result, value: Tensor, channels: Channels) -> None:
        self._guard, self._value, self._first, self._channels = first._guard, value, first, channels

    def _whence(self) -> tuple[Result, Channels]:
        return self._first, self._channels


def opened(seal: object, guard: Guard, axis: int, can_repeat: bool = False) -> Tensor:
    """Return the values of a result that this guard sealed, if its channels lie on this axis."""
    if not isinstance(seal, Result) or seal._guard is not guard:
        refuse(guard.name, "gives the second of the two something else than the first one's result")
    x, (first, (at, repeats, _)) = seal._value, seal._whence()
    if (at - axis) % x.dim() or (repeats > 1 and not can_repeat):
        refuse(guard.name, "has the channels of the two on different axes")
    if not first._is_fresh:
        seal._refuse()
    first._is_fresh = False
    # A crop leaves gaps, which a BatchNorm's result does not have.
    return x if first is seal else x.contiguous(memory_format=internals.result_format(x))


def _reader(name: str) -> property:
    return property(lambda seal: getattr(seal._tensor(), name), Seal._refuse)


def _method(function: Callable[..., object], first: object) -> Callable[..., object]:
    return lambda seal, *args, **keywords: function(seal, first, *args, **keywords)


for _name in dir(Tensor):
    if not _name.startswith("_"):
        _refusal = property(Seal._refuse, Seal._refuse)
        setattr(Seal, _name, _reader(_name) if _name in _METADATA else _refusal)
for _name in *_PROTOCOLS, *_OPERATORS, *(f"r{name}" for name in _OPERATORS):
    setattr(Seal, f"__{_name}__", Seal._refuse)
for _name in CASTS:
    setattr(Array, _name, _method(Array._converted, _name))
for _name in reshapes.NAMES:
    setattr(Result, _name, _method(Result._reshaped, getattr(Tensor, _name)))
