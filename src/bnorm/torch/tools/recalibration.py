"""`recalibrate`, which measures the running statistics of a model anew."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from bnorm.call import stages
from bnorm.definition import conventions, running, statistics, variations
from bnorm.definition.operands import Inputs, Options
from bnorm.errors import BadTypeError, BadValueError, Error, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers.base import Base
from bnorm.torch.layers.common import modules_of
from bnorm.torch.ops import composite, sync
from bnorm.torch.ops.groups import Groups


def _pooled(parts: Any) -> Any:
    """Each part, like the result, is a mean, a variance and a count."""
    means, variances, counts = torch.stack(parts).unbind(1)
    return torch.stack([*statistics.pooled(means, variances, counts), counts.sum(0)])


def _moments(x: Tensor, axis: int, mask: Tensor | None) -> Tensor:
    try:
        options = Options(axis, variation=variations.of(mask))
        mean, var = torch.as_tensor(stages.moments(Inputs(x), options).stats)[:2]
    except UnsupportedError:
        mean, var = Groups(mask).moments(composite.wide(x).movedim(axis, -1))
    count = x.numel() // max(len(mean), 1) if mask is None else mask.sum()
    return torch.stack([mean, var, torch.zeros_like(mean) + count])


class _Watcher:
    """Pools what one layer is given, and puts back what the layer's own updates change."""

    def __init__(self) -> None:
        self.seen: Tensor | None = None
        self._before: list[tuple[Tensor, Tensor]] = []

    def __call__(self, layer: Any, args: Any, keywords: Any) -> None:
        if not self._before:  # only now, since a lazy layer has just been built
            self._before = [(buffer, buffer.clone()) for buffer in layer.buffers(recurse=False)]
        x = args[0] if args else keywords.get("input", keywords.get("x"))
        axis, mask = (layer.axis, keywords.get("mask")) if isinstance(layer, Base) else (1, None)
        if isinstance(x, Tensor) and x.dim() > 1 and x.shape[axis] == len(layer.running_mean):
            found = _moments(x, axis, mask)
            self.seen = found if self.seen is None else _pooled([self.seen, found])

    def put_back(self) -> None:
        for buffer, values in self._before:
            buffer.copy_(values)


@contextlib.contextmanager
def _watching(model: nn.Module) -> Iterator[dict[str, _Watcher]]:
    """Only the BatchNorms are in training mode, and they normalize by their plain batch."""
    modules = dict(model.named_modules())
    with contextlib.ExitStack() as stack:
        for module in modules.values():
            stack.callback(setattr, module, "training", module.training)
        if not model.training:
            model.train()  # a model's own `train` may keep some layers frozen
        watchers = {}
        for name, module in modules.items():
            is_norm = isinstance(module, internals.BatchNormBase) and module.track_running_stats
            is_frozen = isinstance(module, Base) and module.frozen
            module.training = bool(is_norm and module.training and not is_frozen)
            if not module.training:
                continue
            watchers[name] = _Watcher()
            stack.enter_context(module.register_forward_pre_hook(watchers[name], with_kwargs=True))
            stack.callback(watchers[name].put_back)
            for option in ("ghost", "renorm") if isinstance(module, Base) else ():
                if getattr(module, option) is not None:
                    stack.callback(setattr, module, option, getattr(module, option))
                    setattr(module, option, None)
        yield watchers


def _usual_call(model: nn.Module, batch: Any) -> None:
    device = next((buffer.device for buffer in model.buffers()), None)
    given = batch[0] if isinstance(batch, tuple | list) and batch else batch
    given = dict(given) if isinstance(given, Mapping) else given
    given = internals.map_only(Tensor, lambda tensor: tensor.to(device), given)
    if isinstance(given, dict):
        model(**given)
    else:
        model(given)


def _measure(model: nn.Module, batches: Iterable[Any], call: Callable[..., Any]) -> dict[str, Any]:
    # Compiled code would not run the hooks.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _watching(model) as watchers:
        for batch in track(batches, "Recalibrating", console=Console(stderr=True), transient=True):
            call(model, batch)
    return {name: each.seen.cpu() for name, each in watchers.items() if each.seen is not None}


def _everywhere(measure: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """A process that fails takes part too, so that the others do not wait for it."""
    if not sync.spans_processes(None):
        return [measure()]
    everyones: list[Any] = [None] * dist.get_world_size()
    mine = None
    try:
        mine = measure()
    finally:
        dist.all_gather_object(everyones, mine)
    if None in everyones:
        raise Error(f"recalibration failed in the process of rank {everyones.index(None)}")
    return everyones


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

    results = []
    for name in dict.fromkeys(name for each in found for name in each):
        layer: Any = inner.get_submodule(name)
        mean, var, counts = _pooled([each[name] for each in found if name in each])
        if counts.any():
            rule = conventions.named(layer.convention if isinstance(layer, Base) else "torch")
            var = var * running.correction(rule, int(counts[0]))
            for buffer, values in (layer.running_mean, mean), (layer.running_var, var):
                if not values.to(buffer.dtype).isfinite().all():
                    raise BadValueError(
                        f"the statistics of {name!r} are not finite in {buffer.dtype}"
                    )
                results.append((buffer, values))
    if not results:
        raise BadValueError("no BatchNorm saw any data: the batches are empty, or all are frozen")
    for buffer, values in results:
        buffer.detach().copy_(values)
    return model
