"""The update of a module's running statistics, after the forward that measured its batch.

A back end's kernel does it where the buffers are ordinary. Otherwise the same formula runs in the
array library's own operations, which a compiler or a tracer can also follow.
"""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from bnorm import arrays, settings
from bnorm.arrays import Array, Library
from bnorm.arrays.base import ITEMSIZES
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend import native, triton
from bnorm.backend.base import Backend, Kernel, UpdateKernel
from bnorm.call.context import Context
from bnorm.definition import running as formulas
from bnorm.definition.description import Call
from bnorm.definition.operands import RunningStats
from bnorm.definition.problem import Problem
from bnorm.definition.statistics import COUNT, MEAN, VAR
from bnorm.dispatch import cache, eligibility, health
from bnorm.host import process

if TYPE_CHECKING:
    from bnorm.backend.triton.launch import Updater

Made = TypeVar("Made")

GPU_BACKENDS = ("triton", "cudnn")
# A step of less than half the spacing of a buffer's values is rounded away, so the buffer can come
# to rest eps / (2 factor) short of its goal. Below these factors, that is more than 4%.
_LEAST_FACTOR = {"float16": 2**-10 / 0.08, "bfloat16": 2**-7 / 0.08}

_lock = process.Lock()  # Threads that call one layer at once must not lose an update.


def why_too_coarse(running: RunningStats) -> str | None:
    factor = 1e-9 if running.factor is None else running.factor  # A plain average's goes to 0.
    if not 0 < factor < _LEAST_FACTOR.get(dtype_name(running.mean.dtype), 0):
        return None
    return (
        f"running statistics in {running.mean.dtype} are too coarse for momentum "
        f"{running.momentum}, and would stall short of the true values; keep them in float32"
    )


def warn_if_too_coarse(running: RunningStats) -> None:
    """Only a layer that keeps PyTorch's rules comes this far with such statistics."""
    if reason := why_too_coarse(running):
        warnings.warn(reason, RuntimeWarning, stacklevel=1)


def by_formulas(
    library: Library,
    running: RunningStats,
    mean: Array,
    var: Array,
    correction: Array,
    allowed: Array = None,
) -> None:
    """Update from a batch's mean and biased variance. The array `allowed` says whether to."""
    factor = running.factor
    if factor is None:
        factor = formulas.factor(running.rule, None, library.cast(running.counter, mean))
    old_mean, old_var = library.cast(running.mean, mean), library.cast(running.var, mean)
    mean, var = formulas.updated(old_mean, old_var, mean, var, factor, correction)
    mean, var = library.cast(mean, running.mean), library.cast(var, running.var)
    if running.skip_nonfinite:
        is_finite = mean.isfinite().all() & var.isfinite().all()
        allowed = is_finite if allowed is None else allowed & is_finite
    library.store(running.mean, mean, allowed)
    library.store(running.var, var, allowed)
    if running.counter is not None:
        library.store(running.counter, running.counter + 1, allowed)


def with_measured_count(
    library: Library,
    running: RunningStats,
    mean: Array,
    var: Array,
    count: Array,
    allowed: Array = None,
) -> None:
    """As `by_formulas`, with a count that a GPU or a compiler cannot be asked for.

    Too few values then skip the update, where they would otherwise be an error.
    """
    unbiased = running.rule.unbiased
    correction = count / (count - 1).clip(1) if unbiased else 1
    allowed = count > unbiased if allowed is None else allowed & (count > unbiased)
    by_formulas(library, running, mean, var, correction, allowed)


def suits_a_kernel(running: RunningStats) -> bool:
    """Whether the buffers are dense and of usual types. One with too little memory is an error."""
    mean = arrays.describe(running.mean, "running_mean")
    var = arrays.describe(running.var, "running_var")
    if running.counter is not None:
        counter = arrays.describe(running.counter, "num_batches_tracked")
        if (counter.dtype, counter.device) != ("int64", mean.device):
            return False
    is_dense = all(info.strides == (1,) and not info.quirk for info in (mean, var))
    return is_dense and mean.dtype == var.dtype and mean.dtype in ITEMSIZES


def _from_backend(
    backend: Backend, device: str, library: Library, prepare: Callable[[], Made]
) -> Made | None:
    """Return what `prepare` makes, unless the back end may not be used or fails."""
    if eligibility.unsupported_reasons(
        backend.name, Problem("forward", 2, 1, 1, "float32", device), library
    ):
        return None
    try:
        return prepare()
    except Exception as error:
        health.drop_for(backend.name, "prepare the update of running statistics", error)
        return None


@functools.lru_cache(maxsize=64)
def _pooler(library: Library, device: str, *conditions: object) -> "Updater | None":
    return _from_backend(
        triton.BACKEND, device, library, lambda: triton.BACKEND.pooler(library, device)
    )


def pooler(context: Context) -> "Updater | None":
    """Return Triton's kernel that pools the moments of all processes and updates, if it serves."""
    call, conditions = context.call, (settings.current(), cache.generation.value)
    is_on_gpu = context.backend in GPU_BACKENDS
    return _pooler(call.library, call.problem.device, *conditions) if is_on_gpu else None


class Update:
    """The update that follows a forward, for buffers of one kind. It holds none of them."""

    def __init__(self, call: Call, backend: str, forward: Kernel, running: RunningStats) -> None:
        problem, self._library, self._forward = call.problem, call.library, forward
        self._rule, _, _, _, self._momentum, self._skips_nonfinite = running
        self._count, self._has_mask = problem.count, problem.masked and problem.size > 0
        if not self._has_mask:  # One value for each channel is an error before anything is written.
            formulas.correction(running.rule, problem.count)
        self._is_due = running.mean is not None and problem.count > 0
        if self._is_due:
            warn_if_too_coarse(running)
        is_usual = self._is_due and suits_a_kernel(running)
        # It is the forward's own launches, where those can also update.
        self.with_forward = forward.updating if is_usual else None
        self._kernel: UpdateKernel | None = None
        if is_usual and not self.with_forward:
            is_on_gpu = backend in GPU_BACKENDS and not self._has_mask
            chosen = triton.BACKEND if is_on_gpu else native.BACKEND
            prepare = functools.partial(chosen.prepare_update, problem, call.library, running)
            self._kernel = _from_backend(chosen, problem.device, call.library, prepare)

    def running(self, mean: Array, var: Array, counter: Array) -> RunningStats:
        """Return these buffers with the rule that the update was prepared for."""
        return RunningStats(self._rule, mean, var, counter, self._momentum, self._skips_nonfinite)

    def by_address(self, running: RunningStats) -> Callable[..., None] | None:
        """Return one launch for the forward and the update, if there is one."""
        is_by_a_kernel, launch = self.with_forward or self._kernel, self._forward.with_update
        return launch(running) if launch and is_by_a_kernel else None

    def after_forward(self, stats: Array, running: RunningStats) -> None:
        if self._is_due and not self.with_forward:
            self.apply(stats, running)

    def apply(self, stats: Array, running: RunningStats) -> None:
        """Update from a batch's statistics. The momentum may be any."""
        library, count = self._library, self._count
        if self._has_mask:
            if library.whole(stats) is stats:  # They are on a device, and so is the count.
                with_measured_count(library, running, stats[MEAN], stats[VAR], stats[COUNT, 0])
                return
            if not (count := int(stats[COUNT, 0])):
                return
        correction = formulas.correction(running.rule, count)
        if self._kernel is not None:
            self._kernel(stats, running, correction)
        else:
            rows = library.rows(stats)
            with _lock:
                by_formulas(library, running, rows[MEAN], rows[VAR], correction)
