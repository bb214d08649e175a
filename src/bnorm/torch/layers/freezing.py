"""A layer with `frozen=True` keeps its statistics when a tool resets them to measure them anew."""

import threading
import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn

from bnorm.torch import internals

_STARTING_VALUES = {"running_mean": 0, "running_var": 1}


class _Replaced(NamedTuple):
    """A statistic that the last assignment to a frozen layer set to its starting value."""

    layer: weakref.ref[nn.Module]
    name: str
    values: Tensor


class _ThisThread(threading.local):
    replaced: _Replaced | None = None
    is_loading = False


_this = _ThisThread()


def _is_starting_value(name: str, values: Tensor | None) -> bool:
    if name not in _STARTING_VALUES or values is None or values.is_meta:
        return False
    return not nn.parameter.is_lazy(values) and bool((values == _STARTING_VALUES[name]).all())


class KeepsFrozenStatistics(nn.Module):
    def _bnorm_is_frozen(self) -> bool:
        raise NotImplementedError

    def reset_running_stats(self) -> None:
        if not self._bnorm_is_frozen():
            super().reset_running_stats()  # type: ignore[misc]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Lightning's weight averaging resets a layer by assigning zeros, and then ones."""
        buffers = internals.buffers(self)
        if self._bnorm_is_frozen() and buffers.get(name) is not None and not _this.is_loading:
            earlier, _this.replaced = _this.replaced, None
            if _is_starting_value(name, tensor):
                if earlier and earlier.layer() is self and earlier.name != name:
                    buffers[earlier.name] = earlier.values
                    return
                _this.replaced = _Replaced(weakref.ref(self), name, buffers[name])
        super().register_buffer(name, tensor, persistent)

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        _this.is_loading = True
        try:
            super()._load_from_state_dict(*args, **keywords)
        finally:
            _this.is_loading = False
