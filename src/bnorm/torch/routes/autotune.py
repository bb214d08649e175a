"""With autotuning on, time a GPU layer's whole step against PyTorch's own operator.

On a small tensor the host's time decides, which a timing of the kernels alone would not show.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from bnorm import settings
from bnorm.arrays.torch_tensors import TORCH
from bnorm.call import check, prepared, update
from bnorm.definition.operands import Inputs, RunningStats
from bnorm.dispatch import health, tuning
from bnorm.dispatch.store import Timing
from bnorm.errors import UnsupportedError
from bnorm.host.timing import interleaved_medians
from bnorm.torch import internals, override
from bnorm.torch.ops import aten, kernels
from bnorm.torch.request import Maybe, Request

Value = TypeVar("Value")


def _copy(value: Value) -> Value | Tensor:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _step(route: Callable[[Request], Tensor], request: Request, dy: Maybe) -> None:
    with torch.set_grad_enabled(dy is not None):
        y = route(request)
    if dy is not None:
        sources = [each for each in request.inputs if each is not None and each.requires_grad]
        torch.autograd.grad(y, sources, dy)


def _timings(request: Request, backend: str, device: str) -> list[Timing]:
    has_backward = request.needs_gradient
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.unobserved())
        stack.enter_context(settings.changed(autotune=False))
        if internals.saved_tensor_hooks():  # A checkpoint must not count these tensors as its own.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
        running = request.running and RunningStats._make(map(_copy, request.running))
        copy = request._replace(inputs=Inputs._make(map(_copy, request.inputs)), running=running)
        dy = torch.ones_like(copy.inputs.x) if has_backward else None
        sides = {
            "pytorch": functools.partial(override.without_it, _step, aten.forward, copy, dy),
            backend: functools.partial(_step, kernels.forward, copy, dy),
        }
        try:
            sides["pytorch"]()
        except RuntimeError as error:
            if health.is_out_of_memory(error):
                raise
            return [Timing("pytorch", "module", None, "it does not take these types")]
        medians = interleaved_medians(sides, tuning.ROUNDS, lambda: TORCH.synchronize(device))
    return [Timing(name, "module", seconds) for name, seconds in medians.items()]


def aten_is_faster(request: Request) -> bool:
    """Time the two sides when a problem is first seen, and answer from that ever after."""
    try:
        known, _ = prepared.prepare(request.op, request.inputs, request.options)
    except UnsupportedError:
        return False
    problem = known.call.problem
    if known.backend not in update.GPU_BACKENDS or not tuning.is_tunable(problem):
        return False
    if not (tuning.stored(problem, TORCH, of_module=True) or TORCH.is_capturing(problem.device)):
        try:
            with tuning.lock:
                timings = _timings(request, known.backend, problem.device)
        except Exception as error:
            if not health.is_out_of_memory(error):
                raise
            timings = [Timing("pytorch", "module", None, "there was too little memory to time it")]
        tuning.keep_module_timings(problem, TORCH, timings)
    return tuning.why_stock(problem, TORCH) is not None


def kernels_were_faster(request: Request) -> bool:
    """Whether a stored tuning says so. This prepares no kernel."""
    if not tuning.has_module_timings():
        return False
    problem = check.forward_call(request.op, request.inputs, request.options).problem
    return tuning.kernels_won(problem, TORCH)
