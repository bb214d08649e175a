"""Each split leaves two sums for each channel, and a later kernel adds the splits in order."""

import triton
import triton.language as tl


@triton.jit
def this_block(channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """The ghost batch and the channels of a program that only adds the splits' sums."""
    program, blocks = tl.program_id(0).to(tl.int64), (channels + CHANNELS - 1) // CHANNELS
    return program // blocks, program % blocks * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def total(tile: tl.tensor, PLANAR: tl.constexpr) -> tl.tensor:
    """For each of the program's channels."""
    if PLANAR:
        tile = tl.sum(tile, 1)[:, None]
    return tl.sum(tile, 0)


@triton.jit
def leave_sums(
    partial: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    split: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
) -> None:
    place = partial + 2 * split * channels + channel
    tl.store(place, first, channel < channels)
    tl.store(place + channels, second, channel < channels)


@triton.jit
def merge_sums(
    partial: tl.tensor, splits: tl.tensor, channels: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    AT_ONCE: tl.constexpr = 256 if channel.shape[0] == 1 else 1024 // channel.shape[0]
    first = tl.full((AT_ONCE, channel.shape[0]), 0, tl.float64)
    second = first
    start = splits * 0
    while start < splits:
        split = (start + tl.arange(0, AT_ONCE)).to(tl.int64)[:, None]
        place = partial + 2 * split * channels + channel[None, :]
        mask = (split < splits) & (channel < channels)[None, :]
        first += tl.load(place, mask, 0.0)
        second += tl.load(place + channels, mask, 0.0)
        start += AT_ONCE
    return tl.sum(first, 0), tl.sum(second, 0)
