"""The block that pools the moments of several forwards, and updates once."""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bnorm.arrays.torch_tensors import TORCH
from bnorm.call import update
from bnorm.definition import statistics
from bnorm.definition.operands import RunningStats
from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.request import Request, widest
from bnorm.torch.scopes.blocks import Block, Compute, blocks_on, with_scratch


def pooled(parts: list[Tensor]) -> Tensor:
    """Each part, like the result, has three rows: the mean, the biased variance and the count."""
    means, variances, counts = torch.stack(parts).unbind(1)
    return torch.stack([*statistics.pooled(means, variances, counts), counts.sum(0)])


@dataclasses.dataclass
class _Waiting:
    running: RunningStats
    moments: Tensor


def _count(request: Request, like: Tensor) -> Tensor:
    x, mask = request.inputs.x, request.mask
    count = like.new_full((), x.numel() // len(like)) if mask is None else mask.sum().to(like)
    if request.group is not None:
        dist.all_reduce(count, group=request.group)
    return count


class Accumulate(Block):
    title, rank, holds_statistics, needs_the_call = "accumulate", 1, True, True

    def __init__(self) -> None:
        super().__init__()
        # A layer that runs only some of its channels has an entry for each set of those.
        self._waiting: dict[nn.Module, dict[object, _Waiting]] = {}

    def _add(self, layer: nn.Module, running: RunningStats, moments: Tensor) -> None:
        place = running.mean.storage_offset(), running.mean.shape, running.mean.stride()
        earlier = self._waiting.setdefault(layer, {}).get(place)
        self._waiting[layer][place] = (
            _Waiting(running, moments)
            if earlier is None
            else _Waiting(earlier.running, pooled([earlier.moments, moments]))
        )

    def normalize(self, layer: nn.Module, request: Request, compute: Compute) -> Tensor:
        running, own = request.running, internals.buffers(layer).get("running_mean")
        if running is None or running.mean is None or own is None or not own.numel():
            return compute(request)
        y = compute(request := with_scratch(request))
        assert request.running is not None
        mean, var = request.running.mean, request.running.var
        if mean.device != own.device:  # Only DataParallel's first replica counts.
            return y
        if not internals.is_alias(running.mean, own):
            raise UnsupportedError(
                f"accumulate cannot serve {type(layer).__name__}, which gives batch_norm a copy of "
                "its running statistics. Pass a part of the model that lacks this layer"
            )
        mean, var = mean.to(widest(mean)), var.to(widest(var))
        count = _count(request, mean)
        if running.rule.unbiased:  # One value updates nothing.
            var, count = var * (count - 1) / count.clamp(min=1), count * (count > 1)
        self._add(layer, running, torch.stack([mean, var, count.expand_as(mean)]))
        return y

    @torch.no_grad()
    def finish(self) -> None:
        for layer, entries in self._waiting.items():
            outer = next((b for b in blocks_on(layer)[::-1] if isinstance(b, Accumulate)), None)
            counter = getattr(layer, "num_batches_tracked", None)
            for waiting in entries.values():
                running, (mean, var, counts) = waiting.running, waiting.moments
                if outer is not None:
                    outer._add(layer, running, waiting.moments)
                    continue
                running, counter = running._replace(counter=counter), None
                update.with_measured_count(TORCH, running, mean, var, counts[0])
