"""`recalibrate`, which measures the running statistics of a model anew."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bnorm.definition import conventions, running
from bnorm.errors import BadValueError, Error
from bnorm.torch import internals
from bnorm.torch.layers.base import modules_of, options_of, synchronizes
from bnorm.torch.request import spanning
from bnorm.torch.tools import feeding, measuring

Value = TypeVar("Value")


def _from_all(mine: Value) -> list[Value]:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


def _communicates(module: nn.Module) -> bool:
    return synchronizes(module) or internals.is_sharded(module)


def _in_step(model: nn.Module, batches: Iterable[Any]) -> Generator[tuple[Any, bool], None, None]:
    """Yield each batch, and whether every process has one, so that the layers may communicate."""
    together = bool(spanning(None)) and any(map(_communicates, model.modules()))
    try:
        for batch in batches:
            together = together and all(_from_all(True))
            if not together and spanning(None) and any(map(internals.is_sharded, model.modules())):
                raise BadValueError("under FSDP every process needs the same number of batches")
            yield batch, together
    finally:
        if together:
            _from_all(False)


def _measure(model: nn.Module, batches: Iterable[Any], call: feeding.Call) -> dict[str, Any]:
    measurement = measuring.Measurement(measuring.layers_of(model))
    with (
        measuring.batch_statistics(model, measurement),
        contextlib.closing(_in_step(model, batches)) as stream,
        feeding.progress("Recalibrating", batches) as advance,
    ):
        for batch, measurement.synchronizes in stream:
            with measurement:
                call(model, batch)
            advance()
    return measurement.seen


def _everywhere(measure: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """A process that fails takes part too, so that the others do not wait for it."""
    if not spanning(None):
        return [measure()]
    mine: dict[str, Any] | None = None
    try:
        mine = measure()
    finally:
        everyones: list[dict[str, Any] | None] = _from_all(mine)
    if None in everyones:
        raise Error(f"recalibration failed in the process of rank {everyones.index(None)}")
    return [each for each in everyones if each is not None]


def _new_values(name: str, layer: Any, seen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each buffer with its new values. A channel that saw nothing keeps its own."""
    mean, var, counts = seen
    rule = conventions.named(options_of(layer).convention)
    corrections = [running.correction(rule, round(count)) for count in counts.tolist()]
    for buffer, values in (
        (layer.running_mean, mean),
        (layer.running_var, var * var.new_tensor(corrections)),
    ):
        is_distributed, values = measuring.is_distributed(buffer), values.to(buffer.dtype)
        if not values.isfinite().all():
            raise BadValueError(f"the statistics of {name!r} are not finite in {buffer.dtype}")
        old = buffer.full_tensor() if is_distributed else buffer
        values = torch.where(counts > 0, values, old.cpu()).to(buffer.device)
        if is_distributed:
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, buffer.device_mesh, buffer.placements)
        yield buffer, values


def recalibrate(
    model: nn.Module, batches: Iterable[Any], call: feeding.Call | None = None
) -> nn.Module:
    """Give each BatchNorm the mean and variance of all that it sees in these batches, in place.

    A layer sees what the earlier ones give with batch statistics, so use batches of some dozens of
    samples. Dropout is off. Layers that are frozen, never called, or in eval mode while the model
    trains are left alone. Under `torch.distributed` every process must call this, and each gets
    the statistics of all.

    Args:
        model: Any module, converted or not, in either mode.
        batches: Any iterable, which is read once. A batch is a tensor, an (input, target) pair or
            a dict of keywords.
        call: For any other kind of batch, a function `call(model, batch)` that runs the model.

    Returns:
        The model.

    Raises:
        bnorm.Error: If no layer saw data, or a statistic would not be finite. Whatever is raised,
            the model is left exactly as it was.
    """
    modules_of(model)
    feeding.check(batches)
    inner = feeding.unwrapped(model)
    found = _everywhere(lambda: _measure(inner, batches, call or feeding.usual_call))

    results = list[tuple[Tensor, Tensor]]()
    for name in dict.fromkeys(name for each in found for name in each):
        seen = measuring.pooled([each[name] for each in found if name in each])
        _, _, counts = seen
        if counts.any():
            results += _new_values(name, inner.get_submodule(name), seen)
    if not results:
        raise BadValueError("no BatchNorm saw any data: the batches are empty, or all are frozen")
    for buffer, values in results:
        buffer.detach().copy_(values)
    return model
