"""Follow a tensor's channel axis through a reshape or a crop that keeps the channels apart."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bnorm.torch.fusion import aliases

NAMES = ("flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "view", "reshape")
FUNCTIONS = {
    getattr(home, name) for home in (torch, Tensor) for name in NAMES if hasattr(home, name)
} | {Tensor.__getitem__}
# These read nothing of their second tensor but its shape or type.
LIKE_ANOTHER = {Tensor.reshape_as, Tensor.view_as, Tensor.type_as}


class Channels(NamedTuple):
    axis: int  # It may count from the end.
    repeats: int = 1  # So many neighbours on the axis belong to one channel.
    is_reshaped: bool = False


def drops_nothing(function: object, kwargs: Mapping[str, object]) -> bool:
    """Someone may switch a dropout back on, so only one that can never drop is passed over."""
    return function in aliases.DROPOUTS and kwargs.get("p") == 0


def after(
    before: Channels, function: object, x: Tensor, others: Sequence[object], result: Tensor
) -> Channels | None:
    """Return where the channels lie in the result, or None if this call has mixed them."""
    old, new, axis = x.shape, result.shape, before.axis % x.dim()
    if function is Tensor.__getitem__:
        parts = others[0] if isinstance(others[0], tuple) else others
        is_crop = all(part is ... or isinstance(part, slice) for part in parts)
        return before if is_crop and new[axis] == old[axis] else None
    size, outer = old[axis], math.prod(old[:axis])
    for at in range(len(new)) if result.dtype == x.dtype and size > 1 else ():
        if new[at] > 1 and math.prod(new[:at]) == outer and new[at] % size == 0:
            return Channels(at, before.repeats * (new[at] // size), is_reshaped=True)
    return None
