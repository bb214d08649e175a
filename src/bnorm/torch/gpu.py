"""What the adapter must know of a GPU: which back ends serve there, its streams, and its graphs."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from bnorm import settings
from bnorm.arrays.torch_tensors import TORCH
from bnorm.backend import triton
from bnorm.call import run
from bnorm.call.run import Tape
from bnorm.definition.operands import Inputs, Options
from bnorm.definition.problem import Problem
from bnorm.dispatch import cache, eligibility, health
from bnorm.errors import UnsupportedError
from bnorm.torch import internals

BACKENDS = ("triton", "cudnn")


def can_stage(inputs: Inputs, options: Options) -> bool:
    """Whether all four stages can run apart. On a GPU only Triton does that."""
    if inputs.x.is_cpu:
        return True
    try:
        run.plan_forward("forward", inputs, options, stage="moments")
    except UnsupportedError:
        return False
    return all(switch.backend != "triton" for switch in settings.current().disable)


def follower(tape: Tape, pools: bool = False) -> Any:
    """The kernel for a running update in one launch, if this tape is a GPU's and Triton serves."""
    if tape.backend not in BACKENDS:
        return None
    device = tape.call.problem.device
    key = "follower", device, pools, settings.current()
    if key not in cache.shortcuts:
        found = None
        if not eligibility.objections(
            "triton", Problem("forward", 2, 1, 1, "float32", device), TORCH
        ):
            try:
                found = triton.BACKEND.follower(TORCH, device, pools)
            except Exception as error:
                health.drop_for("triton", "prepare the update of running statistics", error)
        cache.keep_shortcut(key, found)
        return found
    return next(iter(cache.shortcuts.get(key, ())), None)


def is_capturing(x: Tensor) -> bool:
    return TORCH.is_capturing(str(x.device))


def stream_of(x: Tensor) -> Hashable:
    """The stream on which an operation on x would now be queued. None on the CPU."""
    return None if x.is_cpu else internals.current_stream(x.get_device())


@contextlib.contextmanager
def back_on(stream: Hashable, x: Tensor) -> Iterator[None]:
    """Do work late on the stream where it belongs, which the others believe to have done it."""
    own = internals.as_stream(stream)
    with torch.cuda.stream(own):
        yield
    if is_capturing(x):
        torch.cuda.current_stream(x.device).wait_stream(own)
    else:
        own.synchronize()
