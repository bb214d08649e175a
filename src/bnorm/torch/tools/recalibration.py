"""`recalibrate`, which measures the running statistics of a model anew."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from bnorm.definition import conventions, running
from bnorm.errors import BadTypeError, BadValueError, Error
from bnorm.torch import internals
from bnorm.torch.layers.common import modules_of
from bnorm.torch.layers.options import WithOptions
from bnorm.torch.ops import sync
from bnorm.torch.tools import measuring

Value = TypeVar("Value")


def _usual_call(model: nn.Module, batch: Any) -> None:
    device = next((buffer.device for buffer in model.buffers()), None)
    given = batch[0] if isinstance(batch, tuple | list) and batch else batch
    given = dict(given) if isinstance(given, Mapping) else given
    given = internals.map_only(Tensor, lambda tensor: tensor.to(device), given)
    if isinstance(given, dict):
        model(**given)
    else:
        model(given)


def _from_all(mine: Value) -> list[Value]:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


def _communicates(module: nn.Module) -> bool:
    is_ours = getattr(module, "_may_synchronize", False) or getattr(module, "_bnorm_group", None)
    return bool(is_ours) or isinstance(module, nn.SyncBatchNorm) or internals.is_sharded(module)


def _in_step(model: nn.Module, batches: Iterable[Any]) -> Generator[tuple[Any, bool], None, None]:
    """Yield each batch, and whether every process has one, so that the layers may communicate."""
    together = sync.spans_processes(None) and any(map(_communicates, model.modules()))
    try:
        for batch in batches:
            together = together and all(_from_all(True))
            if (
                not together
                and sync.spans_processes(None)
                and any(map(internals.is_sharded, model.modules()))
            ):
                raise BadValueError("under FSDP every process needs the same number of batches")
            yield batch, together
    finally:
        if together:
            _from_all(False)


def _measure(model: nn.Module, batches: Iterable[Any], call: Callable[..., Any]) -> dict[str, Any]:
    total = None
    with contextlib.suppress(Exception):  # A loader of a stream may raise anything here.
        total = operator.length_hint(batches) or None
    progress = Progress(console=Console(stderr=True), transient=True)
    steps = contextlib.closing(_in_step(model, batches))
    with measuring.measuring(model) as measurement, steps as stream, progress:
        task = progress.add_task("Recalibrating", total=total)
        for batch, measurement.synchronizes in stream:
            with measurement:
                call(model, batch)
            progress.advance(task)
    return measurement.seen


def _everywhere(measure: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """A process that fails takes part too, so that the others do not wait for it."""
    if not sync.spans_processes(None):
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
    rule = conventions.named(layer.convention if isinstance(layer, WithOptions) else "torch")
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
    model: nn.Module,
    batches: Iterable[Any],
    call: Callable[[nn.Module, Any], object] | None = None,
) -> nn.Module:
    """Give each BatchNorm the exact mean and variance of all that it sees in these batches.

    A batch is a tensor, an (input, target) pair or a dict of keywords; for any other, give
    `call(model, batch)`. Dropout is off. Under `torch.distributed` every process must call this,
    and the statistics are those of all. Layers that are frozen, or in eval mode while the model
    trains, or never called, are left alone. If it raises, the model is left as it was.
    """
    modules_of(model)
    if isinstance(batches, Tensor | np.ndarray | Mapping) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise BadTypeError(f"batches is of type {kind}; pass an iterable of batches, such as [x]")
    # Its wrapper would exchange buffers on each call, so that batches could not differ in number.
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    found = _everywhere(lambda: _measure(inner, batches, call or _usual_call))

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
