"""The block of memory through which Python hands one call to a kernel."""

import functools
import struct
from collections.abc import Callable, Collection, Mapping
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


class Update(NamedTuple):
    """The update of the running statistics, which are at the addresses `mean` and `var`."""

    update: int = 0  # The address of its kernel, if a forward is to end by calling that.
    lock: int = 0  # The address of two counters: the turns taken, and the turns finished.
    running_format: int = 0
    averages: bool = False  # The factor is that of a plain average, by the counter.
    factor: float = 0.0
    correction: float = 1.0
    largest: float = 0.0  # Unless this is 0, an update that would store a larger value is left out.


# Addresses, 0 where absent. Forward writes y to `out`. Backward writes dx to `out`, dresidual to
# `second`, and the other gradients to `weight` and `bias`.
ADDRESSES = (
    *("stats", "x", "dy", "out", "weight", "bias", "mean", "var", "counter"),
    *("residual", "second", "means"),
    *("mask", "flags", "samples", "renorm"),  # Only a variation has these. See `masks`.
)
SAMPLES = 8  # from which a channel's mean is guessed
_FIXED = Tiling._fields + Schedule._fields + Update._fields
_REAL = ("eps", "parameter", "values", "factor", "correction", "largest")
RECORD = np.dtype([(name, "f8" if name in _REAL else "i8") for name in _FIXED + ADDRESSES])
# The team's scratch memory follows the record, a cache line apart: counters, and then shared sums.
SCRATCH_OFFSET = RECORD.itemsize + 8 * LINE

_pack_fixed = struct.Struct("".join("d" if name in _REAL else "q" for name in _FIXED)).pack


def packer(
    fixed: Mapping[str, float], given: Collection[str], scratch: int
) -> Callable[..., bytes]:
    """Return a function from the addresses that are `given`, in their order, to a new job.

    The job ends in `scratch` zeros of eight bytes. The kernel writes there, which is safe because
    nothing else ever refers to that `bytes`.
    """
    start = _pack_fixed(*(fixed.get(name, 0) for name in _FIXED))
    addresses = "".join("q" if name in given else "8x" for name in ADDRESSES)
    layout = struct.Struct(f"{len(start)}s{addresses}{8 * (LINE + scratch)}x")
    return functools.partial(layout.pack, start)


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
