"""Which values share statistics, for the formulas in PyTorch's operations. Channels are last."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.call import masks
from bnorm.definition.batching import BatchOptions
from bnorm.errors import BadTypeError, BadValueError


def channel_sum(values: Tensor) -> Tensor:
    return values.unsqueeze(0).sum(tuple(range(values.dim())))


def check(x: Tensor, axis: int, batch_options: BatchOptions) -> None:
    mask, axes = batch_options.mask, (axis % x.dim(),)
    if batch_options.ghost is not None and axes == (0,):
        raise BadValueError(f"ghost cuts axis 0 into runs, and axis {axis} puts channels there")
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise BadTypeError(f"mask is of type {type(mask).__name__}; pass a tensor of booleans")
    if (
        mask.dtype != torch.bool
        or mask.device != x.device
        or mask.shape != x.movedim(axis, -1).shape[:-1]
    ):
        described = str(mask.dtype).removeprefix("torch."), str(mask.device)
        masks.require(tuple(mask.shape), *described, tuple(x.shape), axes, str(x.device))


class Groups:
    def __init__(self, mask: Tensor | None = None, ghost: int | None = None) -> None:
        self._mask, self._ghost = None if mask is None else mask.unsqueeze(-1), ghost

    def only(self, values: Tensor) -> Tensor:
        """Put 0 at the positions that do not count, whatever they hold, and in every derivative."""
        return values if self._mask is None else torch.where(self._mask, values, 0)

    def _total(self, values: Tensor) -> Tensor:
        if self._ghost is None or not values.numel():
            return channel_sum(values)
        samples, channels = values.shape[0], values.shape[-1]
        ghost = min(self._ghost, samples)
        each = F.pad(values.reshape(samples, -1, channels).sum(1), (0, 0, 0, -samples % ghost))
        spread = each.reshape(-1, ghost, channels).sum(1).repeat_interleave(ghost, 0)[:samples]
        return spread.reshape(samples, *[1] * (values.dim() - 2), channels)

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of each value's group, in a shape that broadcasts against the values."""
        counts = self._total(self.only(values.new_ones(*values.shape[:-1], 1)))
        return self._total(self.only(values)) / counts.clamp(min=1)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(x)
        return mean, self.mean((x - mean) ** 2)
