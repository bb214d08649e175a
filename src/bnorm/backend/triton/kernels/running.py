"""The running update of `definition.running`, and the pooling of several processes' moments.

The buffers' type is an argument, `kind`, so that one compiled kernel serves every layer. It is 0
where there are none.
"""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.channels import INVSTD, MEAN, VAR, from_bits, read, stat
from bnorm.backend.triton.kernels.tiles import put

KINDS = {"float32": 1, "float64": 2, "float16": 3, "bfloat16": 4}
_CHANNELS, _RANKS = tl.constexpr(256), tl.constexpr(8)


@triton.jit
def _move_as(
    TYPE: tl.constexpr,
    buffer: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    keep: tl.tensor,
    added: tl.tensor,
    writes: tl.tensor,
) -> tl.tensor:
    buffer = buffer.to(tl.pointer_type(TYPE))
    new = read(buffer, channel, mask, 0.0) * keep + added
    put(buffer, channel, writes, new, False)
    if tl.float64 != TYPE:
        new = new.to(tl.float32).to(TYPE).to(tl.float32)
    return new.to(tl.float64)


@triton.jit
def _move(
    buffer: tl.tensor,
    kind: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    keep: tl.tensor,
    added: tl.tensor,
    writes: tl.tensor,
) -> tl.tensor:
    """The new values, as the buffer holds them."""
    if kind == 1:
        new = _move_as(tl.float32, buffer, channel, mask, keep, added, writes)
    elif kind == 2:
        new = _move_as(tl.float64, buffer, channel, mask, keep, added, writes)
    elif kind == 3:
        new = _move_as(tl.float16, buffer, channel, mask, keep, added, writes)
    else:
        new = _move_as(tl.bfloat16, buffer, channel, mask, keep, added, writes)
    return new


@triton.jit
def _update(stats: tl.tensor, buffers: tl.tensor, count: tl.tensor, channels: tl.tensor) -> None:
    """Update every channel in one program, since whether any is updated may depend on them all."""
    running_mean, running_var, counter, kind, has_counter, factor_bits, unbiased, skips = buffers
    factor, updates = from_bits(factor_bits), tl.load(counter, has_counter != 0, 0) + 1
    if factor < 0:  # That stands for a plain average.
        factor = 1 / updates.to(tl.float64)
    keep, corrected = 1 - factor, factor * (count / (count - unbiased))
    tl.debug_barrier()  # Every thread has now read the counter, and written its part of `stats`.
    # The first of two passes only looks.
    is_allowed, turn = (kind != 0) & (count > unbiased), skips * -1
    while is_allowed & (turn < 1):
        start, spoilt = channels * 0, tl.full((_CHANNELS,), 0, tl.float64)
        while start < channels:
            channel = start + tl.arange(0, _CHANNELS)
            mask, writes = channel < channels, channel < tl.where(turn == 0, channels, 0)
            mean, var = stat(stats, MEAN, channels, channel), stat(stats, VAR, channels, channel)
            mean = _move(running_mean, kind, channel, mask, keep, mean * factor, writes)
            var = _move(running_var, kind, channel, mask, keep, var * corrected, writes)
            spoilt += (mean - mean) + (var - var)  # It stays 0 while they are finite.
            start += _CHANNELS
        is_allowed = (turn == 0) | (tl.sum(spoilt, 0) == 0)
        turn += 1
    if is_allowed & (has_counter != 0):
        tl.store(counter, updates)


@triton.jit
def update_if_last(
    arrivals: tl.tensor,
    programs: tl.tensor,
    stats: tl.tensor,
    buffers: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
) -> None:
    """Each of so many programs calls this once it has written its channels of `stats`."""
    tl.debug_barrier()
    if tl.atomic_add(arrivals, 1.0) + 1 == programs.to(tl.float64):
        _update(stats, buffers, count, channels.to(tl.int64))


@triton.jit
def _pooled_sums(
    gathered: tl.tensor,
    ranks: tl.tensor,
    pivot: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    """Over all the processes' values: of 1, of d and of d^2, where d is x less the pivot."""
    count, first, second = pivot * 0, pivot * 0, pivot * 0
    start = ranks * 0
    while start < ranks:
        rank = (start + tl.arange(0, _RANKS)).to(tl.int64)[:, None]
        place = gathered + 3 * rank * channels + channel[None, :]
        mask = (rank < ranks) & (channel < channels)[None, :]
        d = tl.load(place, mask, 0.0) - pivot[None, :]
        var, n = tl.load(place + channels, mask, 0.0), tl.load(place + 2 * channels, mask, 0.0)
        count += tl.sum(n, 0)
        first += tl.sum(n * d, 0)
        second += tl.sum(n * var + n * d * d, 0)
        start += _RANKS
    return count, first, second


@triton.jit
def follow_batch(
    stats: tl.tensor,
    gathered: tl.tensor,
    joined_count: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    kind: tl.tensor,
    has_counter: tl.tensor,
    factor_bits: tl.tensor,
    unbiased: tl.tensor,
    skips: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    ranks: tl.tensor,
    eps_bits: tl.tensor,
) -> None:
    """The update as a launch of its own, of one program.

    `gathered` holds each process's mean, variance and count, which then replace those of `stats`.
    """
    count, channels, lane = count.to(tl.float64), channels.to(tl.int64), tl.arange(0, _CHANNELS)
    if gathered is not None:
        start = channels * 0
        while start < channels:
            channel, zero = start + lane, tl.full((_CHANNELS,), 0, tl.float64)
            n, first, _ = _pooled_sums(gathered, ranks, zero, channels, channel)
            count, n = tl.max(n, 0), tl.maximum(n, 1.0)
            _, rest, second = _pooled_sums(gathered, ranks, first / n, channels, channel)
            var = second / n - (rest / n) * (rest / n)
            var = tl.where(var < 0, 0.0, var)
            place, mask = stats + channel, channel < channels
            tl.store(place + channels * MEAN, first / n + rest / n, mask)
            tl.store(place + channels * VAR, var, mask)
            tl.store(place + channels * INVSTD, 1 / tl.sqrt(var + from_bits(eps_bits)), mask)
            start += _CHANNELS
        tl.store(joined_count, count)

    buffers = running_mean, running_var, counter, kind, has_counter, factor_bits, unbiased, skips
    _update(stats, buffers, count, channels)
