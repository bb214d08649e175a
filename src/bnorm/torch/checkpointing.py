"""Give a checkpoint's second forward the settings of its first, and so the same back end.

`torch.utils.checkpoint` carries no context variable, and autograd may run on other threads.
"""

import contextlib
import threading
from collections.abc import Callable

from bnorm import settings
from bnorm.torch import internals


class _ThisThread(threading.local):
    has_first_settings = False


_this = _ThisThread()


class _WithSettings:
    def __init__(self, function: Callable[..., object]) -> None:
        self.function, self._settings = function, settings.current()._asdict()

    def __call__(self, *args: object, **keywords: object) -> object:
        before, _this.has_first_settings = _this.has_first_settings, True
        try:
            with settings.changed(**self._settings):
                return self.function(*args, **keywords)
        finally:
            _this.has_first_settings = before


def wrapper_of(function: object, kind: type) -> object:
    """Return the wrapper of this class around what a checkpoint will run again, or None."""
    while not isinstance(function, kind) and type(function).__module__.startswith("bnorm."):
        function = function.function  # type: ignore[attr-defined]
    return function if isinstance(function, kind) else None


def as_in_first_forward() -> contextlib.AbstractContextManager[None]:
    """A BatchNorm runs in this. Outside any `config` it does nothing, and need not be called."""
    if settings.current() is settings.AT_START:
        return contextlib.nullcontext()
    if not _this.has_first_settings and internals.is_recomputation():
        return settings.changed(**settings.AT_START._asdict())
    for place, attribute in internals.open_checkpoints():
        function = getattr(place, attribute, None)
        if function is not None and not wrapper_of(function, _WithSettings):
            setattr(place, attribute, _WithSettings(function))
    return contextlib.nullcontext()
