"""Cut a problem into programs, and queue the Triton kernels on the caller's stream."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from bnorm.arrays import Array, Library
from bnorm.arrays.torch_tensors import TORCH
from bnorm.backend.base import Kernel
from bnorm.backend.triton.kernels import activations, backward, forward
from bnorm.definition import statistics
from bnorm.definition.operands import Grads, Inputs, Upstream
from bnorm.definition.problem import Problem

# These follow from the cards' published limits, and have not been tuned on one. A tile gives each
# of 256 threads eight values, whose two float64 sums take 32 registers.
_TILE = 2048
# No fused operations but those that are written, so forward and backward round alike at a kink.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_WIDEST_COLUMNS = 64
# About eight programs for each multiprocessor of the largest cards, however few the channels.
_PROGRAMS = 1024


class Grid(NamedTuple):
    """The arguments that every tiled kernel takes. They depend on the shape alone."""

    outer: int
    channels: int
    inner: int
    stride: int
    pieces: int
    tiles: int
    splits: int
    PLANAR: bool
    ROWS: int
    COLUMNS: int

    @property
    def programs(self) -> int:
        return self.splits * (self.channels if self.PLANAR else -(-self.channels // self.COLUMNS))


def grid(outer: int, channels: int, inner: int) -> Grid:
    planar = inner > 1
    width = triton.next_power_of_2(inner if planar else channels)
    height = triton.next_power_of_2(outer)
    # A plane is cut into pieces of 256, so that little of the last one is wasted.
    columns = min(width, max(256, _TILE // height) if planar else _WIDEST_COLUMNS)
    tile_rows = min(height, _TILE // columns)
    pieces = triton.cdiv(inner, columns) if planar else 1
    tiles = triton.cdiv(outer, tile_rows) * pieces
    groups = channels if planar else triton.cdiv(channels, columns)
    splits = min(triton.cdiv(tiles, 4), triton.cdiv(_PROGRAMS, groups))
    return Grid(
        outer, channels, inner, channels * inner, pieces, tiles, splits, planar, tile_rows, columns
    )


def _tensor(array: Array) -> Any:
    if array is None or isinstance(array, torch.Tensor):
        return array if array is None else array.data
    return TORCH.adopt(array) if type(array) is np.ndarray else torch.from_dlpack(array)


def queue(kernel: Any, programs: int, *arrays: Array, **scalars: Any) -> None:
    kernel[(programs,)](*map(_tensor, arrays), **scalars, **OPTIONS)


class _Prepared:
    def __init__(self, problem: Problem, library: Library, interpreted: bool) -> None:
        self.problem, self.library, self.interpreted = problem, library, interpreted
        self.grid = grid(*problem.shape)
        self.tiled = self.grid._asdict()
        name, parameter = problem.activation or ("identity", 0.0)
        self.activated = self.tiled | {
            "ACTIVATION": getattr(activations, name),
            "parameter": parameter,
        }
        splits = triton.next_power_of_2(self.grid.splits)
        width = min(triton.next_power_of_2(problem.channels), max(_TILE // splits, 1))
        self.mergers = triton.cdiv(problem.channels, width)
        self.merged = {"channels": problem.channels, "count": problem.count}
        self.merged |= {"splits": self.grid.splits, "SPLITS": splits, "CHANNELS": width}

    def _block(self, height: int) -> Array:
        return self.library.block(height, self.problem.channels, self.problem.device)

    @contextlib.contextmanager
    def _callers_stream(self) -> Iterator[None]:
        """Triton launches on PyTorch's current device and stream, so make those the caller's."""
        device = self.problem.device
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.library.on_device(device))
            if self.interpreted:
                stack.enter_context(np.errstate(all="ignore"))
            elif self.library is not TORCH:
                stack.enter_context(TORCH.on_device(device))
                address = self.library.stream(device)
                stream = (
                    torch.cuda.ExternalStream(address) if address else torch.cuda.default_stream()
                )
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def forward(self, inputs: Inputs, y: Array, z: Array, stats: Array) -> None:
        problem, programs = self.problem, self.grid.programs
        x, *per_channel, residual = inputs
        with self._callers_stream():
            stats, partial = self._block(statistics.ROWS) if stats is None else stats, None
            if not problem.frozen:
                partial = self._block(2 * self.grid.splits)
                queue(forward.moment_sums, programs, x, partial, **self.tiled)
            (eps_bits,) = struct.unpack("q", struct.pack("d", problem.eps))
            queue(
                forward.fill_stats,
                self.mergers,
                x,
                partial,
                *per_channel,
                stats,
                **self.merged,
                inner=problem.inner,
                eps_bits=eps_bits,
            )
            if y is not None:
                queue(forward.apply, programs, x, residual, y, z, stats, **self.activated)

    def backward(self, given: Upstream, out: Grads) -> None:
        problem, programs, adds = self.problem, self.grid.programs, self.problem.accumulate
        dx, dweight, dbias, dresidual = out
        inputs, stats, means = given[:4], given.stats, given.means
        options = self.activated | {"GATED": problem.gated}
        with self._callers_stream():
            if problem.needs_gradient_sums:
                partial, own_means = self._block(2 * self.grid.splits), self._block(2)
                queue(backward.gradient_sums, programs, *inputs, partial, **options)
                queue(
                    backward.parameter_gradients,
                    self.mergers,
                    partial,
                    stats,
                    dweight,
                    dbias,
                    own_means,
                    **self.merged,
                    ADD_WEIGHT="weight" in adds,
                    ADD_BIAS="bias" in adds,
                )
                means = own_means if means is None and not problem.frozen else means
            if dx is not None or dresidual is not None:
                queue(
                    backward.input_gradient,
                    programs,
                    *inputs,
                    means,
                    dx,
                    dresidual,
                    **options,
                    ADD_X="x" in adds,
                    ADD_RESIDUAL="residual" in adds,
                )


def prepare(problem: Problem, library: Library, interpreted: bool) -> Kernel:
    prepared = _Prepared(problem, library, interpreted)
    cut = prepared.grid
    description = f"{cut.programs} programs on {cut.ROWS} x {cut.COLUMNS} tiles"
    if interpreted:
        description += ", interpreted"
    return Kernel(prepared.forward, prepared.backward, description)
