"""Follow a tensor's channel axis through a reshape, where it stays whole at every size of input."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BY_AXES = ("flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_BY_SIZES = ("view", "reshape")
NAMES = (*_BY_AXES, *_BY_SIZES)
FUNCTIONS = {
    getattr(home, name) for home in (torch, Tensor) for name in NAMES if hasattr(home, name)
}
# These read nothing of their second tensor but its shape or type.
LIKE_ANOTHER = ("reshape_as", "view_as", "type_as")


class Channels(NamedTuple):
    axis: int
    repeats: int = 1  # So many neighbours on the axis belong to one channel.
    is_reshaped: bool = False
    # The later dimensions have been merged into the axis, so its size depends on theirs. Only the
    # layer that takes the tensor next makes sure of that size.
    is_merged: bool = False


def _sizes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    _, *sizes = *args, *kwargs.values()
    return [*sizes[0]] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def after(
    before: Channels, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
) -> Channels | None:
    """Return where the channels lie in the result, or None if this call could mix them."""
    x, old, new = args[0], args[0].shape, result.shape
    if before.is_merged or result.dtype != x.dtype or old[before.axis] == 1:
        return None
    size, outer = old[before.axis], math.prod(old[: before.axis])
    places = [at for at in range(len(new)) if new[at] > 1 and math.prod(new[:at]) == outer]
    if not places:
        return None
    (axis,), was_last = places, before.axis == len(old) - 1
    is_last = axis == len(new) - 1
    if new[axis] != size and not (is_last and new[axis] % size == 0):
        return None
    # In `view(-1, C)`, a larger image would add rows that each hold one channel's pixels.
    if function.__name__ in _BY_SIZES and not was_last and -1 in _sizes(args, kwargs)[:axis]:
        return None
    return Channels(axis, new[axis] // size, is_reshaped=True, is_merged=is_last and not was_last)
