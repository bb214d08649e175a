"""Give a checkpoint's second forward the settings of its first, and so the same back end.

`torch.utils.checkpoint` carries no context variable, and autograd may run on other threads.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from bnorm import settings
from bnorm.torch import internals


class _ThisThread(threading.local):
    has_first_settings = False


_this = _ThisThread()


class Wrapper:
    """It stands in for the function that a checkpoint will run again."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function


Kind = TypeVar("Kind", bound=Wrapper)


class _WithSettings(Wrapper):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._settings = settings.current()._asdict()

    def __call__(self, *args: object, **keywords: object) -> object:
        before, _this.has_first_settings = _this.has_first_settings, True
        try:
            with settings.changed(**self._settings):
                return self.function(*args, **keywords)
        finally:
            _this.has_first_settings = before


def wrapped(place: object, attribute: str, kind: type[Kind]) -> Kind:
    """Return the wrapper of this class around what a checkpoint will run again. It is made once."""
    function = outermost = getattr(place, attribute)
    while isinstance(function, Wrapper):
        if isinstance(function, kind):
            return function
        function = function.function
    setattr(place, attribute, wrapper := kind(outermost))
    return wrapper


def as_in_first_forward() -> contextlib.AbstractContextManager[None]:
    """A BatchNorm runs in this. Outside any `config` it does nothing, and need not be called."""
    if settings.current() is settings.AT_START:
        return contextlib.nullcontext()
    if not _this.has_first_settings and internals.is_recomputation():
        return settings.changed(**settings.AT_START._asdict())
    for place, attribute in internals.open_checkpoints():
        if getattr(place, attribute, None) is not None:
            wrapped(place, attribute, _WithSettings)
    return contextlib.nullcontext()
