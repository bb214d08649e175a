"""What a layer holds. `steps` and `state` work on it, and `BatchNorm` adds the methods."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bnorm.arrays import Array
from bnorm.definition.activations import Spelled
from bnorm.definition.layout import Axis
from bnorm.functional import Saved


class LastCall(NamedTuple):
    thread: int
    saved: Callable[[], Saved] | None  # It is None if the call overwrote what backward needs.
    kept: dict[str, Array]  # These are the arrays that `saved` keeps alive.


class Layer:
    """A field with a value here is missing from older pickles."""

    convention: str
    eps: float
    momentum: float | None
    axis: Axis
    activation: Spelled
    backend: str | None
    fix_gamma: bool
    use_global_stats: bool
    lock_gamma_beta: bool
    use_log_std: bool
    deferred: bool
    skip_nonfinite: bool = True
    ghost: int | None = None
    renorm: tuple[float, float] | None = None

    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array
    num_batches_tracked: int
    training: bool

    _pending: tuple[np.ndarray, np.ndarray] | None  # The statistics after any deferred updates.
    _last: LastCall | None = None
    _threads: frozenset[int] = frozenset()  # Those that have called the layer.

    @property
    def _newest(self) -> tuple[Array, Array]:
        """The running statistics, with any deferred updates that nobody has taken."""
        return self._pending or (self.running_mean, self.running_var)
