"""Each split leaves two sums for each channel, and a later kernel adds the splits in order."""

import triton
import triton.language as tl


@triton.jit
def leave_sums(
    partial: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    split: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
    PLANAR: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    place = partial + 2 * split * channels
    if PLANAR:
        tl.store(place + group, tl.sum(tl.sum(first, 0), 0))
        tl.store(place + channels + group, tl.sum(tl.sum(second, 0), 0))
    else:
        channel = group * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(place + channel, tl.sum(first, 0), channel < channels)
        tl.store(place + channels + channel, tl.sum(second, 0), channel < channels)


@triton.jit
def merge_sums(
    partial: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    split = tl.arange(0, SPLITS).to(tl.int64)[:, None]
    place = partial + 2 * split * channels + channel[None, :]
    mask = (split < splits) & (channel < channels)[None, :]
    return tl.sum(tl.load(place, mask, 0.0), 0), tl.sum(tl.load(place + channels, mask, 0.0), 0)
