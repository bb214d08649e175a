"""With autotuning on, time a GPU layer's whole step against PyTorch's own operator.

On a small tensor the host's time decides, which a timing of the kernels alone would not show.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnorm import settings
from bnorm.arrays.torch_tensors import TORCH
from bnorm.call import run
from bnorm.definition.operands import Inputs, Options
from bnorm.dispatch import health, tuning
from bnorm.dispatch.store import Timing
from bnorm.errors import UnsupportedError
from bnorm.host.timing import interleaved_medians
from bnorm.torch import eager, gpu, internals
from bnorm.torch.batches import Batch

Route = Callable[[Inputs, Options, Batch | None], Tensor]


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _step(route: Route, inputs: Inputs, options: Options, batch: Batch | None, dy: Any) -> None:
    with torch.set_grad_enabled(dy is not None):
        y = route(inputs, options, batch)
    if dy is not None:
        torch.autograd.grad(y, [t for t in inputs if t is not None and t.requires_grad], dy)


def _timings(
    routes: dict[str, Route], inputs: Inputs, options: Options, batch: Batch | None, device: str
) -> list[Timing]:
    has_backward = eager.needs_gradient(inputs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.unobserved())
        stack.enter_context(settings.changed(autotune=False))
        if internals.saved_tensor_hooks():  # a checkpoint must not count these tensors as its own
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
        copies = Inputs._make(map(_copy, inputs))
        batch = None if batch is None else Batch._make(map(_copy, batch))
        dy = torch.ones_like(copies.x) if has_backward else None
        sides = {
            name: functools.partial(_step, route, copies, options, batch, dy)
            for name, route in routes.items()
        }
        try:
            sides["pytorch"]()
        except RuntimeError as error:
            if health.is_out_of_memory(error):
                raise
            return [Timing("pytorch", "module", None, "it does not take these types")]
        medians = interleaved_medians(sides, tuning.ROUNDS, lambda: TORCH.synchronize(device))
    return [Timing(name, "module", seconds) for name, seconds in medians.items()]


def why_stock(
    inputs: Inputs, options: Options, batch: Batch | None, ours: Route, stock: Route
) -> str | None:
    """Settled on first sight, so checkpointing's second forward goes the way of its first."""
    op = "infer" if batch is None and not eager.needs_gradient(inputs) else "forward"
    try:
        plan = run.plan_forward(op, inputs, options)
    except UnsupportedError:
        return None
    problem = plan.call.problem
    if plan.backend not in gpu.BACKENDS or not tuning.is_tunable(problem):
        return None
    if not (tuning.stored(problem, TORCH, of_module=True) or gpu.is_capturing(inputs.x)):
        try:
            with tuning.lock:
                routes = {"pytorch": stock, plan.backend: ours}
                timings = _timings(routes, inputs, options, batch, problem.device)
        except Exception as error:
            if not health.is_out_of_memory(error):
                raise
            timings = [Timing("pytorch", "module", None, "there was too little memory to time it")]
        tuning.keep_module_timings(problem, TORCH, timings)
    return tuning.why_stock(problem, TORCH)
