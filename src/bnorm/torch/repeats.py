"""A call like one that has run before, without its checks.

On a tiny tensor those take longer than the kernels. One guard stands for them all.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm import settings
from bnorm.arrays import NUMPY, torch_tensors
from bnorm.backend.native import job
from bnorm.call import run
from bnorm.definition import running, statistics
from bnorm.definition.operands import Inputs, Options, Running
from bnorm.dispatch import cache
from bnorm.torch import gpu
from bnorm.torch.batches import Batch, native_blend

_FORMAT = job.FORMATS["float32"]


class Repeat:
    """Stands in for the `Batch` of a training call with weight, bias and float32 statistics."""

    __slots__ = ("_blend", "_plans", "_rule", "_update", "holds")

    def __init__(self, tensors: tuple[Tensor, ...], count: int, batch: Batch, blend: Any) -> None:
        self.holds, self._blend = torch_tensors.guard(tensors), blend
        share = running.share(batch.rule, batch.momentum, None)
        self._update = len(batch.mean), _FORMAT, share, running.correction(batch.rule, count)
        self._rule = "float32", share, batch.rule.unbiased, False
        self._plans: dict[tuple[Any, str | None], run.Plan] = {}

    def compute(
        self, inputs: Inputs, options: Options, batch: Batch, stage: str | None
    ) -> tuple[Any, run.Tape, None]:
        variant = options[2], stage
        if (plan := self._plans.get(variant)) is None:
            if len(self._plans) > 8:  # a slope that is drawn anew for each call
                self._plans.clear()
            plan = run.plan_forward("forward", inputs, options, None, stage)
            if plan.lasts:
                self._plans[variant] = plan
        if plan.kernel.updating is not None:
            return *run.taped(
                plan, inputs, None, run.record(Running, batch[1:4] + self._rule)
            ), None
        if self._blend is None:
            return *batch.compute(plan, inputs), None
        stats = np.empty((statistics.ROWS, self._update[0]))
        y, _, workspace = run.write(plan, inputs, None, stats)
        _, mean, var, counter, *_ = batch
        at = 0 if counter is None else counter.data_ptr()
        self._blend(
            job.pack_blend(NUMPY.address(stats), mean.data_ptr(), var.data_ptr(), at, *self._update)
        )
        return (
            y,
            run.record(run.Tape, (plan.call, plan.backend, stats, workspace, run.origin(), None)),
            None,
        )


def _key(x: Tensor, options: Options, batch: Batch) -> Hashable:
    conditions = batch[0].name, batch[3] is None, batch[4:7]
    own = torch.get_num_threads() if x.is_cpu else torch_tensors.cudnn_is_enabled()
    return x.shape, options, conditions, settings.current(), own


def _tensors(inputs: Inputs, batch: Batch) -> tuple[Any, ...]:
    return inputs[:3] + (batch[1:3] if batch[3] is None else batch[1:4])


def find(inputs: Inputs, options: Options, batch: Batch) -> Repeat | None:
    if type(batch[4]) is float and run.are_plain(options):
        tensors = _tensors(inputs, batch)
        for repeat in cache.shortcuts.get(_key(inputs[0], options, batch), ()):
            if repeat.holds(*tensors):
                return repeat
    return None


def remember(inputs: Inputs, options: Options, batch: Batch) -> None:
    """After a call that went to the kernels."""
    x, tensors = inputs.x, _tensors(inputs, batch)
    if batch.synchronized or batch.skip_nonfinite or not batch.is_usual():
        return
    if not (type(batch.momentum) is float and run.are_plain(options)):
        return
    if not all(type(t) in torch_tensors.PLAIN and t.layout == torch.strided for t in tensors):
        return
    if x.is_inference() or torch.is_inference_mode_enabled() or batch.mean.dtype != torch.float32:
        return
    key = _key(x, options, batch)
    has_room = len(cache.shortcuts.get(key, ())) < cache.SHORTCUTS
    if has_room and x.numel() and torch_tensors.is_dense(x) and gpu.can_stage(inputs, options):
        blend = native_blend(settings.current()) if x.is_cpu else None
        cache.keep_shortcut(key, Repeat(tensors, batch.count(x, options.axis), batch, blend))
