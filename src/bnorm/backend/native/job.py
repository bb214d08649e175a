"""The block of memory through which Python hands one call to a kernel."""

import struct
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

# Values in one vector: a cache line of float32. LLVM maps it to the host's registers (one of
# AVX-512, two of AVX2, four of NEON), so the order of summation is the same everywhere.
LANES = 16
# Most columns in one tile: five rows of float32 coefficients then take 20 kB, inside any L1.
MAX_WIDTH = 1024
# Rows added in registers before the sums of their columns go back to memory. The loop is
# written out for this many.
STRIP = 4
# float64 values that a thread has on its stack for the block of one group.
LOCAL_BLOCK = 5 * MAX_WIDTH

ENTRY = "bnorm_kernel"

# A kernel runs these in order. The odd ones run once per group, the even ones once per tile.
SUM, MERGE, SUM_AGAIN, MERGE_AGAIN, MAP = range(5)
PHASES = 5
# Threads share one cache line of counters for the team, and one for each seat in it.
LINE = 8

# How a kernel is told the type of a per-channel array.
FORMATS = {None: 0, "float32": 1, "float64": 2, "float16": 3, "bfloat16": 4}


class Tiling(NamedTuple):
    """An (outer, channels, inner) tensor cut into `groups` of channels, each of `parts` tiles."""

    outer: int
    channels: int
    inner: int
    planar: bool  # lanes run along one channel's plane, not across columns
    group: int  # channels in a group
    groups: int
    parts: int
    rows: int  # rows in a tile
    fold: int  # columns only: rows taken as one wide row
    piece: int  # planes only: values of one plane in a tile
    pieces: int

    @property
    def stride(self) -> int:
        """Values from one row to the next, with folded rows counted as one."""
        return self.channels * self.inner * self.fold

    @property
    def block(self) -> int:
        """float64 values for one group's totals, its flags, and the two sums of each part."""
        return self.group * (3 + 2 * self.parts)


class Schedule(NamedTuple):
    """The rest of what stays the same from call to call."""

    eps: float
    parameter: float  # the activation's
    values: float  # in a channel
    run_groups: int  # with a variation, `groups` counts those of every run
    run_rows: int
    mask_pitch: int  # bytes of the mask for each row
    block: int
    seats: int  # shares into which each phase's work is dealt
    by_group: bool  # one thread takes a group through every phase
    first_phase: int
    last_phase: int
    usual: bool  # every result that the kernel has is wanted, and is overwritten
    stream: bool
    sum_ahead: int  # how many values ahead to prefetch
    map_ahead: int
    frozen: bool
    weight_format: int
    bias_format: int
    mean_format: int
    var_format: int
    add_x: bool
    add_weight: bool
    add_bias: bool
    add_residual: bool
    relax: int  # address of a C function that gives up the processor


# Addresses, 0 where absent. Forward writes y to `out`. Backward writes dx to `out`, dresidual to
# `second`, and the other gradients to `weight` and `bias`.
ADDRESSES = (
    *("x", "residual", "dy", "out", "second"),
    *("weight", "bias", "mean", "var", "stats", "means", "scratch"),
)
# More of them, which only a variation has. See `masks` for the first three.
VARIED = ("mask", "flags", "samples", "renorm")
SAMPLES = 8  # from which a channel's mean is guessed
_FIXED = Tiling._fields + Schedule._fields
_REAL = ("eps", "parameter", "values")
RECORD = np.dtype([(name, "f8" if name in _REAL else "i8") for name in ADDRESSES + VARIED + _FIXED])

pack_addresses = struct.Struct(f"{len(ADDRESSES)}q").pack
pack_varied = struct.Struct(f"{len(VARIED)}q").pack


def packer(names: tuple[str, ...], given: Collection[str]) -> Callable[..., bytes]:
    """Return a function that packs the addresses that are `given`, and 0 for the other `names`."""
    return struct.Struct("".join("q" if name in given else "8x" for name in names)).pack


def pack_fixed(tiling: Tiling, schedule: Schedule) -> bytes:
    """The end of the record. Each call puts its addresses in front."""
    return struct.pack(
        "".join("d" if name in _REAL else "q" for name in _FIXED), *tiling, *schedule
    )


# The job of the one kernel that is not a batch normalization: the update of running statistics.
UPDATE_ADDRESSES = ("stats", "mean", "var", "counter")
_UPDATE_INTEGERS = (*UPDATE_ADDRESSES, "channels", "format", "averages")
UPDATE_RECORD = np.dtype(
    [*((name, "i8") for name in _UPDATE_INTEGERS), ("factor", "f8"), ("correction", "f8")]
)
pack_update_fixed = struct.Struct("3q2d").pack


class Spec(NamedTuple):
    """What is fixed at compile time. Shape and layout are not, so a new shape compiles nothing."""

    # forward, apply (with given statistics), backward, copy or update
    kernel: str
    dtype: str = "float64"
    activation: str | None = None
    residual: bool = False
    gated: bool = False  # Backward reads a gate in the residual's place.
    varied: bool = False
    masked: bool = False
