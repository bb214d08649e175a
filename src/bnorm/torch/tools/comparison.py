"""What a model would gain from `fuse`, measured on copies."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.arrays import reuse
from bnorm.errors import BadValueError
from bnorm.host import progress
from bnorm.host.timing import interleaved_medians
from bnorm.torch import conversion, internals, override
from bnorm.torch.layers.base import modules_of
from bnorm.torch.tools import reporting

_ROUNDS = 7


@dataclasses.dataclass(frozen=True)
class Comparison:
    error: float  # the largest in any output, against max(1, the stock value's size)
    speedup: float
    memory: float  # the peak of a step, ours over stock's
    _table: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._table


def tensors_in(value: object) -> list[Tensor]:
    found = []
    for leaf in internals.leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += tensors_in(vars(leaf))
        elif isinstance(leaf, dict):
            found += tensors_in(dict(leaf))
    return found


def _own(tensor: Tensor) -> Tensor:
    """Return a copy that the model may write to, and whose gradient does not reach the caller's."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _step(model: nn.Module, inputs: object, keywords: Any) -> list[Tensor]:
    with (
        internals.same_random_state(),
        torch.set_grad_enabled(model.training and torch.is_grad_enabled()),
    ):
        outputs = outputs_of(model, inputs, keywords)
        if losses := [each.float().square().mean() for each in outputs if each.requires_grad]:
            torch.autograd.backward(losses)
    model.zero_grad()
    return [each.detach() for each in outputs]


def outputs_of(model: nn.Module, inputs: object, keywords: Any) -> list[Tensor]:
    """Call the model on copies of the inputs, and with the same random numbers each time."""
    inputs, keywords = internals.map_only(Tensor, _own, (inputs, keywords))
    with internals.same_random_state():
        return tensors_in(model(*inputs, **keywords))


def _error(stock: list[Tensor], fused: list[Tensor]) -> float:
    if [each.shape for each in stock] != [each.shape for each in fused]:
        return float("inf")  # as when a detector's threshold falls between two scores
    errors = [torch.zeros(())]
    for want, got in zip(stock, fused, strict=True):
        want, got = want.cpu().double(), got.cpu().double()
        agree = (want == got) | (want.isnan() & got.isnan())
        error = ((got - want).abs() / want.abs().clamp(min=1)).masked_fill(agree, 0)
        errors.append(error.flatten())
    return torch.cat([each.reshape(-1) for each in errors]).max().item()


def _peak(step: Callable[[], object]) -> int:
    """Return the most bytes of tensors that the step has at once, beyond those it starts with."""
    # The profiler sees no allocation where a buffer is reused.
    with (
        reuse.suspended(),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        step()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=1))


def compare(
    model: nn.Module, *inputs: object, recompute: bool = False, **keywords: object
) -> Comparison:
    """Run a model as PyTorch would and as `fuse` would, on copies.

    In training mode a step is forward and backward. In eval mode it is a forward without gradients.

    Args:
        model: Any module, which is left as it was.
        *inputs, **keywords: The model's arguments.
        recompute: As for `fuse`.

    Returns:
        A record of the largest `error`, the `speedup`, and the peak `memory` as a share of stock's.
        Print it for a table.

    Raises:
        bnorm.Error: If `model` is not a module, or returns no tensor.
    """
    modules_of(model)
    stock = conversion.revert(copy.deepcopy(model))
    fused = conversion.fuse(copy.deepcopy(model), recompute)
    models = {"stock": stock, "fused": fused}
    steps = {name: functools.partial(_step, m, inputs, keywords) for name, m in models.items()}
    steps["stock"] = functools.partial(override.without_it, steps["stock"])
    finish = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    with progress.bar("Comparing", _ROUNDS + 2) as advance:
        want = steps["stock"]()
        if not want:
            raise BadValueError("the model returned no tensor, so there is nothing to compare")
        error = _error(want, steps["fused"]())
        advance()
        seconds = interleaved_medians(steps, _ROUNDS, finish, advance)
        peaks = {name: _peak(step) for name, step in steps.items()}
        advance()

    speedup, memory = seconds["stock"] / seconds["fused"], peaks["fused"] / peaks["stock"]
    fusions = [bool(entry.fused) for entry in reporting.report(fused)]
    lines = [
        f"{'':<16}{'stock':>10}{'fused':>10}",
        f"{'step, ms':<16}{seconds['stock'] * 1e3:>10.2f}{seconds['fused'] * 1e3:>10.2f}"
        f"  {speedup:.2f}x as fast",
        f"{'peak memory, MB':<16}{peaks['stock'] / 1e6:>10.1f}{peaks['fused'] / 1e6:>10.1f}"
        f"  {memory:.0%}",
        f"{'largest error':<16}{'':>10}{error:>10.1e}",
        f"{sum(fusions)} of {len(fusions)} BatchNorms fused in training",
    ]
    return Comparison(error, speedup, memory, "\n".join(lines))
