"""A call that uses its batch's statistics: whose batch it is, and which buffers follow it."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnorm import settings
from bnorm.arrays import NUMPY, Array
from bnorm.arrays.torch_tensors import require_memory
from bnorm.backend.native import job
from bnorm.call import run
from bnorm.definition import conventions, running, statistics
from bnorm.definition.layout import channel_axes
from bnorm.definition.operands import Inputs, Running
from bnorm.definition.variations import Variation
from bnorm.dispatch import eligibility, health
from bnorm.errors import BadShapeError, BadTypeError, BadValueError
from bnorm.torch import gpu, internals

_FORMATS = {getattr(torch, name): code for name, code in job.FORMATS.items() if name}
# A step of less than half the spacing of a buffer's values is rounded away, so the buffer can come
# to rest eps / (2 share) short of its goal. Below these shares, that is more than 4%.
_LEAST_SHARE = {kind: torch.finfo(kind).eps / 0.08 for kind in (torch.float16, torch.bfloat16)}


@functools.lru_cache(maxsize=64)
def native_blend(now: settings.Settings) -> Any:
    """None if the native back end may not be used under these settings."""
    if eligibility.switches("native", None) or health.loaded("native").fault:
        return None
    from bnorm.backend.native import compiler

    try:
        return compiler.load(job.Spec("blend"))
    except Exception as error:
        health.drop_for("native", "prepare the update of running statistics", error)
        return None


def _address(buffer: Tensor, name: str) -> int:
    """Of a contiguous tensor."""
    address = buffer.data_ptr()
    if not address or buffer.storage_offset() or buffer.untyped_storage().nbytes() < buffer.nbytes:
        require_memory(buffer, name)
    return address


def _refuse(name: str, buffer: Any, x: Tensor, channels: int) -> None:
    if not (isinstance(buffer, Tensor) and buffer.dtype in _FORMATS):
        raise BadTypeError(f"{name} is {buffer!r}; use a floating-point tensor")
    if buffer.requires_grad:
        raise BadValueError(f"{name} requires a gradient, which it cannot have; detach it")
    raise BadShapeError(
        f"{name} has shape {tuple(buffer.shape)} on {buffer.device}; it must be "
        f"({channels},) on {x.device}, one value for each channel of x"
    )


def channels_of(x: Tensor, axis: Any) -> int:
    shape = x.shape
    if type(axis) is not int or not -len(shape) <= axis < len(shape):
        channel_axes(axis, len(shape))
        raise BadTypeError(f"axis is {axis!r}; use one integer")
    return shape[axis]


class Batch(NamedTuple):
    rule: conventions.Convention
    mean: Any = None  # the running statistics, or None if there are none to move
    var: Any = None
    counter: Tensor | None = None
    momentum: float | None = 0.0
    skip_nonfinite: bool = False
    synchronized: bool = False
    group: Any = None
    repeat: Any = None  # a `Repeat`, once its guard has held

    def count(self, x: Tensor, axis: Any) -> int:  # type: ignore[override]
        """Values in each channel. Checks the running statistics too, before anything is written."""
        channels = channels_of(x, axis)
        if self.mean is not None or self.var is not None:
            on_cpu, shape = x.is_cpu, (channels,)
            for buffer in (self.mean, self.var):
                if not (
                    isinstance(buffer, Tensor)
                    and buffer.shape == shape
                    and (buffer.is_cpu if on_cpu else buffer.device == x.device)
                    and buffer.dtype in _FORMATS
                    and not buffer.requires_grad
                ):
                    name = "running_mean" if buffer is self.mean else "running_var"
                    _refuse(name, buffer, x, channels)
        return x.numel() // channels if channels else 0

    def _share(self, updates: Any) -> Any:
        if self.momentum is None and updates is None:  # as PyTorch
            return 0.0
        return running.share(self.rule, self.momentum, updates)

    def for_kernel(self) -> Running | None:
        """The running statistics, if there are any, and a GPU's kernel can write them."""
        mean, var, counter = self.mean, self.var, self.counter
        if not self.is_usual():
            return None
        if mean.dtype in _LEAST_SHARE:
            self._warn_if_too_coarse()
        _address(mean, "running_mean"), _address(var, "running_var")
        if counter is not None:
            _address(counter, "num_batches_tracked")
        share = None if self.momentum is None and counter is not None else self._share(None)
        dtype = str(mean.dtype).removeprefix("torch.")
        return Running(mean, var, counter, dtype, share, self.rule.unbiased, self.skip_nonfinite)

    def compute(
        self, plan: run.Plan, inputs: Inputs, variation: Variation | None = None
    ) -> tuple[Any, run.Tape]:
        """The forward kernel and the update, in the fewest launches."""
        problem, count = plan.call.problem, plan.call.problem.count
        if problem.masked and problem.size:
            y, tape = run.taped(plan, inputs, None, variation)
            self.update_for(tape.stats, tape.stats[statistics.COUNT, 0])
            return y, tape
        correction = running.correction(self.rule, count)
        moves = self.for_kernel() if plan.backend in gpu.BACKENDS else None
        if moves is not None and plan.kernel.updating and not self.skip_nonfinite:
            return run.taped(plan, inputs, None, moves)
        y, tape = run.taped(plan, inputs, None, variation)
        if moves is not None and count and (follow := gpu.follower(tape)):
            follow(problem, tape.stats, moves)
        elif count:
            self.update(tape.stats, correction)
        return y, tape

    def update_for(self, stats: Array, count: Any) -> None:
        """With a count that was measured. A GPU or a compiler cannot be asked for it, so there one
        value alone skips the update, where it would otherwise raise."""
        if isinstance(count, Tensor):
            unbiased = self.rule.unbiased
            self.update(
                stats, count / (count - 1).clamp(min=1) if unbiased else 1, count > unbiased
            )
        elif count:
            self.update(stats, running.correction(self.rule, int(count)))

    def update(self, stats: Array, correction: Any, allowed: Tensor | None = None) -> None:
        """Follow the rows `MEAN` and `VAR`. `allowed` says whether to, without a GPU's wait."""
        if self.mean is None:
            return
        if self.mean.dtype in _LEAST_SHARE and not torch.compiler.is_compiling():
            self._warn_if_too_coarse()
        if (
            type(stats) is np.ndarray
            and not self.skip_nonfinite
            and self.is_usual()
            and self._update_natively(stats, correction)
        ):
            return
        mean, var = torch.as_tensor(stats[statistics.MEAN]), torch.as_tensor(stats[statistics.VAR])
        buffers, counter = (self.mean, self.var), self.counter
        is_seen = torch.compiler.is_compiling() or internals.is_intercepted()
        for name in "mean", "var", "counter":
            if not is_seen and type(buffer := getattr(self, name)) is Tensor:
                require_memory(buffer, f"the running {name}")
        share = self._share(counter if counter is None else counter.to(mean.dtype))
        old_mean, old_var = (buffer.to(mean.dtype) for buffer in buffers)
        moved = running.moved(old_mean, old_var, mean, var, share, correction)
        new = [value.to(buffer.dtype) for buffer, value in zip(buffers, moved, strict=True)]
        if self.skip_nonfinite:
            finite = new[0].isfinite().all() & new[1].isfinite().all()
            allowed = finite if allowed is None else allowed & finite
        # Like PyTorch, leave the version alone: a saved weight may be a view of the same memory.
        # A tracer or a transform, though, has to see the write.
        for old, value in zip(buffers, new, strict=True):
            target = old if is_seen else old.data
            target.copy_(value if allowed is None else torch.where(allowed, value, old))
        if counter is not None:
            counter.add_(1 if allowed is None else allowed.to(counter.dtype))

    def _warn_if_too_coarse(self) -> None:
        share = 1e-9 if self.momentum is None else self._share(None)  # an average's goes to 0
        if 0 < share < _LEAST_SHARE[self.mean.dtype]:
            warnings.warn(
                f"running statistics in {self.mean.dtype} are too coarse for momentum "
                f"{self.momentum}, and will stall short of the true values; keep them in float32",
                RuntimeWarning,
                stacklevel=1,
            )

    def is_usual(self) -> bool:
        """Whether a kernel can do the update. A dozen small operations cost more."""
        mean, var, counter = self.mean, self.var, self.counter
        if mean is None or mean.dtype is not var.dtype:
            return False
        if not (mean.is_contiguous() and var.is_contiguous()) or mean.is_neg() or var.is_neg():
            return False
        return counter is None or (counter.dtype is torch.int64 and counter.device == mean.device)

    def _update_natively(self, stats: np.ndarray, correction: float) -> bool:
        mean, var, counter = self.mean, self.var, self.counter
        blend = native_blend(settings.current())
        if blend is None:
            return False
        mean_at, var_at = _address(mean, "running_mean"), _address(var, "running_var")
        count_at = 0 if counter is None else _address(counter, "num_batches_tracked")
        share = self._share(None if self.momentum is not None or counter is None else int(counter))
        addresses = NUMPY.address(stats), mean_at, var_at, count_at
        blend(job.pack_blend(*addresses, stats.shape[1], _FORMATS[mean.dtype], share, correction))
        return True
