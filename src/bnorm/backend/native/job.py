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

# The rows of a block. Each channel has two totals and a flag, and then the sums of each tile.
TOTALS, DOUBTED, PARTS = 0, 2, 3

ENTRY = "bnorm_kernel"

# A call runs these in order. The even ones work on tiles, and the odd ones on channels.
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
    # For a team, the tiles may be cut in two more ways, neither of which changes a sum.
    strip: int  # channels of a group that one task adds up
    sweep_rows: int  # rows that one task writes

    @property
    def strips(self) -> int:
        return -(-self.group // self.strip)

    @property
    def stride(self) -> int:
        """Values from one row to the next, with folded rows counted as one."""
        return self.channels * self.inner * self.fold

    @property
    def pitch(self) -> int:
        """The length of a row of a block: the channels of a group, in whole vectors."""
        return -(-self.group // LANES) * LANES


class Schedule(NamedTuple):
    """The rest of what stays the same from call to call."""

    is_backward: bool
    has_batch_options: bool
    eps: float
    parameter: float  # the activation's
    values: float  # in a channel
    slack: float  # Unless this is 0, backward refines its statistics. See `statistics.refine`.
    ghost_groups: int  # with batch options, `groups` counts those of every ghost batch
    ghost_rows: int
    mask_pitch: int  # bytes of the mask for each row
    pitch: int
    summed: int  # It counts a tile's sums: two, and two more to refine the statistics.
    block: int  # float64 values for one group's totals, its flags, and the sums of each part
    strips: int
    sweep_parts: int  # tasks that write one group
    across: bool  # The tasks that write follow the rows, from one group to the next.
    merged: int  # channels in one task of a merge
    seats: int  # shares into which each phase's work is dealt
    by_group: bool  # one thread takes a group through every phase
    first_phase: int
    last_phase: int
    usual: bool  # every result that the kernel has is wanted, and is overwritten
    stream: bool
    sum_ahead: int  # how many values ahead to prefetch
    map_ahead: int
    frozen: bool
    x_format: int
    itemsize: int
    weight_format: int
    bias_format: int
    mean_format: int
    var_format: int
    add_x: bool
    add_weight: bool
    add_bias: bool
    add_residual: bool


class Functions(NamedTuple):
    """The addresses of the C functions that the core calls."""

    rest: int  # It gives up the processor for some microseconds.
    sums: int = 0
    sweeps: int = 0
    thread_number: int = 0  # OpenMP's. Without it, threads are seated in the order of arrival.


class Update(NamedTuple):
    """The update of the running statistics, which are at the addresses `mean` and `var`."""

    # The address of two counters, of the turns taken and finished. It is 0 if nothing is updated.
    lock: int = 0
    running_format: int = 0
    averages: bool = False  # The factor is that of a plain average, by the counter.
    largest: float = 0.0  # Unless this is 0, an update that would store a larger value is left out.
    # These two come last, so that `packer` can leave them to each call.
    factor: float = 0.0
    correction: float = 1.0


# Addresses, 0 where absent. Forward writes y to `out`. Backward writes dx to `out`, dresidual to
# `second`, and the other gradients to `weight` and `bias`.
ADDRESSES = (
    *("stats", "x", "dy", "out", "weight", "bias", "mean", "var", "counter"),
    *("residual", "second", "means"),
    *("mask", "flags", "samples", "renorm"),  # Only batch options have these. See `masks`.
)
SAMPLES = 8  # from which a channel's mean is guessed
_FIXED = Tiling._fields + Schedule._fields + Functions._fields + Update._fields
_REAL = ("eps", "parameter", "values", "slack", "factor", "correction", "largest")
RECORD = np.dtype([(name, "f8" if name in _REAL else "i8") for name in _FIXED + ADDRESSES])
# The team's scratch memory starts at the last cache line before this: counters, then the blocks.
SCRATCH_OFFSET = RECORD.itemsize + 8 * LINE

_pack_fixed = struct.Struct("".join("d" if name in _REAL else "q" for name in _FIXED)).pack


def packer(
    fixed: Mapping[str, float], given: Collection[str], scratch: int
) -> Callable[..., bytes]:
    """Return a function from the addresses that are `given`, in their order, to a new job.

    If "factor" is given, the function first takes the update's factor and correction.

    The job ends in `scratch` zeros of eight bytes. The kernel writes there, which is safe because
    nothing else ever refers to that `bytes`.
    """
    start = _pack_fixed(*(fixed.get(name, 0) for name in _FIXED))
    addresses = "".join("q" if name in given else "8x" for name in ADDRESSES)
    if "factor" in given:
        start, addresses = start[: -struct.calcsize("dd")], f"dd{addresses}"
    layout = struct.Struct(f"{len(start)}s{addresses}{8 * (LINE + scratch)}x")
    return functools.partial(layout.pack, start)


class Spec(NamedTuple):
    """What is fixed at compile time. Shape and layout are not, so a new shape compiles nothing."""

    # "core" shares out the work and does all that is per channel, in float32 or float64. It calls
    # the loops over a tile: "sums" and "sweeps", or "copy" in the place of the sweeps.
    # "front" is what PyTorch calls under `enable`.
    kernel: str
    dtype: str
    is_backward: bool = False
    activation: str | None = None
    residual: bool = False
    gated: bool = False  # Backward reads a gate in the residual's place.
    masked: bool = False
    rounds_z: bool = False
    refines: bool = False  # The sums of backward include those of forward.

    @property
    def precision(self) -> str:
        """The type in which the loops work."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def core(self) -> "Spec":
        return Spec("core", self.precision)
