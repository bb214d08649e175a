"""Which kernels a problem takes, queued on the caller's stream. Nothing waits for the device."""

import functools
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

from bnorm.arrays import Array, Library
from bnorm.arrays.base import ITEMSIZES
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend.base import Kernel
from bnorm.backend.triton import grids
from bnorm.backend.triton.binding import ALIGNMENT, Compiler, Launch
from bnorm.backend.triton.kernels import activations, backward, forward, running
from bnorm.definition.activations import TABLE
from bnorm.definition.operands import Grads, Inputs, Running, Upstream
from bnorm.definition.problem import GRADIENTS, Problem

_TENSORS = ("x", "dy", "residual", "y", "kept_g", "dx", "dresidual", "truth")
_BUFFERS = {"running_mean": "float32", "running_var": "float32", "counter": "int64"}
_CHANNELS = 8  # for each program of a kernel that only adds the splits' sums


@functools.lru_cache(maxsize=256)
def _bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


@functools.cache
def _kind(dtype: Hashable) -> int:
    return running.KINDS[dtype_name(dtype)]


class _Update(NamedTuple):
    """The kernels' arguments that describe the update of the running statistics."""

    running_mean: Any
    running_var: Any
    counter: Any
    kind: int = 0
    has_counter: int = 0
    factor_bits: int = 0
    unbiased: int = 0
    skips: int = 0


def _update(compiler: Compiler, given: Running | None, other: Any) -> _Update:
    unused = compiler.unused(other)
    if given is None:
        return _Update(unused, unused, unused)
    at, has_counter, factor = compiler.at, given.counter is not None, given.factor
    return _Update(
        at(given.mean),
        at(given.var),
        at(given.counter) if has_counter else unused,
        _kind(given.mean.dtype),
        int(has_counter),
        _bits(-1.0 if factor is None else factor),
        int(given.rule.unbiased),
        int(given.skip_nonfinite),
    )


class _Prepared:
    """Everything is compiled at once, so that a failure falls back, and a new batch finds it."""

    def __init__(self, problem: Problem, library: Library, compiler: Compiler, vector: int) -> None:
        self.problem, self.library, self.compiler = problem, library, compiler
        self.grid = grid = grids.grid(*problem.shape, vector, problem.run_rows)
        self.merges = grid.merges and not problem.is_varied
        name, parameter = problem.activation or ("identity", 0.0)
        self.bound = grid._asdict() | {"ACTIVATION": getattr(activations, name)}
        self.bound |= {"parameter": parameter, "CHANNELS": _CHANNELS}
        self.arrays: dict[str, str | None] = {"x": problem.dtype, "stats": "float64"}
        self.arrays["truth"] = "bool" if problem.masked else None
        self._compile()

    def _compile(self) -> None:
        raise NotImplementedError

    def _bind(self, kernel: Any, **arrays: str | None) -> Launch:
        grid, arrays = self.grid, self.arrays | arrays
        if "PLANAR" not in kernel.arg_names:
            programs = grid.runs * grids.divide_up(grid.channels, _CHANNELS)
            return self.compiler.bind(kernel, programs, arrays, (), self.bound)
        aligned = _TENSORS if grid.VEC > 1 else ()
        return self.compiler.bind(kernel, grid.programs, arrays, aligned, self.bound)

    def _block(self, rows: int) -> Array:
        return self.library.block(rows * self.grid.runs, self.problem.channels, self.problem.device)

    @functools.cached_property
    def _unaligned(self) -> Self:
        return type(self)(self.problem, self.library, self.compiler, 1)


class _Forward(_Prepared):
    def _compile(self) -> None:
        problem, dtype = self.problem, self.problem.dtype
        self._merges = problem.stage != "moments" and (problem.frozen or self.merges)
        self.bound |= {"merges": int(self._merges), "eps_bits": _bits(problem.eps)}
        self.bound |= {"eps_is_tiny": int(problem.eps < 1e-20)}
        self.arrays |= {"weight": problem.weight, "bias": problem.bias, "partial": "float64"}
        self.arrays |= {"given_mean": problem.mean, "given_var": problem.var, **_BUFFERS}
        if not problem.frozen:
            self._moment_sums = self._bind(forward.moment_sums)
        if problem.stage == "moments" or not problem.frozen:
            self._fill_stats = self._bind(
                forward.fill_stats, renorm="float64" if problem.renorm else None
            )
        if problem.stage != "moments":
            self._apply = self._bind(
                forward.apply,
                residual=dtype if problem.residual else None,
                y=dtype,
                stats=None if problem.op == "infer" else "float64",
            )

    def varied(self, inputs: Inputs, y: Array, sections: Array, mask: Array, renorm: Array) -> None:
        self(inputs, y, sections, None, mask, renorm)

    def __call__(
        self,
        inputs: Inputs,
        y: Array,
        stats: Array,
        buffers: Running | None = None,
        mask: Array = None,
        renorm: Array = None,
    ) -> None:
        compiler, at = self.compiler, self.compiler.at
        if not compiler.is_current():
            with compiler.made_current():
                return self(inputs, y, stats, buffers, mask, renorm)
        x, weight, bias, mean, var, residual = map(at, inputs)
        tensors = x, residual, at(y)
        if self.grid.VEC > 1 and not compiler.is_aligned(*tensors):
            return self._unaligned(inputs, y, stats, buffers, mask, renorm)

        stream, block = compiler.stream(), at(stats)
        update = _update(compiler, buffers, x)
        sums, truth = compiler.unused(x), at(mask)
        if mean is None:
            partial = self._block(2 * self.grid.splits + 1)
            sums = at(partial)
            self._moment_sums(stream, x, truth, sums, update.kind)
        rest = truth, weight, bias, mean, var, block, sums, *update
        if not self._merges:
            self._fill_stats(stream, x, at(renorm), *rest)
        if y is not None:
            self._apply(stream, *tensors, *rest)


class _Backward(_Prepared):
    def _compile(self) -> None:
        problem, dtype, needs = self.problem, self.problem.dtype, self.problem.needs
        activation, adds = problem.activation_name, problem.accumulate
        self._sums, self._maps = problem.needs_gradient_sums, bool(needs & {"x", "residual"})
        self._merges = self._sums and self._maps and self.merges
        # If the first pass writes g, the second reads that in place of dy and the gate. g must
        # survive being stored, as it does if it is dy or 0.
        is_exact = dtype == "float32" or (activation and TABLE[activation].gradient_from_y)
        self._keeps_g = bool(
            self._sums and activation and is_exact and {"x", "residual"} <= needs - adds
        )
        self.bound |= {f"ADD_{name.upper()}": name in adds for name in GRADIENTS}
        self.bound |= {"merges": int(self._merges), "GATED": problem.gated}
        self.bound |= {"CENTRED": "x" in needs and not problem.frozen}
        self.arrays |= {"dy": dtype, "residual": dtype if problem.residual and activation else None}
        self.arrays |= {"dweight": problem.weight, "dbias": problem.bias, "partial": "float64"}
        if self._sums:
            kept_g = dtype if self._keeps_g else None
            self._gradient_sums = self._bind(backward.gradient_sums, kept_g=kept_g)
            sums = "float64" if self._maps else None
            self._parameter_gradients = self._bind(backward.parameter_gradients, sums=sums)
        if self._keeps_g:
            self.bound |= {"ACTIVATION": activations.identity, "GATED": False}
            self.arrays["residual"] = None
        if self._maps:
            is_joined = problem.stage == "input"
            self._input_gradient = self._bind(
                backward.input_gradient,
                dx=dtype if "x" in needs else None,
                dresidual=dtype if "residual" in needs and not self._keeps_g else None,
                sums="float64" if self._sums or is_joined else None,
                joined_count="float64" if is_joined else None,
            )

    def __call__(self, given: Upstream, out: Grads) -> None:
        compiler, at = self.compiler, self.compiler.at
        if not compiler.is_current():
            with compiler.made_current():
                return self(given, out)
        x, dy, residual = at(given.x), at(given.dy), at(given.residual)
        dx, dweight, dbias, dresidual = map(at, out)
        if self.grid.VEC > 1 and not compiler.is_aligned(x, dy, residual, dx, dresidual):
            return self._unaligned(given, out)

        stream, stats, sums, count = compiler.stream(), at(given.stats), None, None
        truth = at(given.mask)
        if given.joined is not None:
            sums, count = map(at, given.joined)
        if self._sums:
            partial = self._block(2 * self.grid.splits)
            sums, kept_g = at(partial), dresidual if self._keeps_g else None
            self._gradient_sums(stream, x, dy, residual, kept_g, truth, stats, sums)
            if not self._merges:
                merged = self._block(2) if self._maps else None
                of_splits, sums = sums, at(merged)
                self._parameter_gradients(stream, of_splits, sums, dweight, dbias)
        if self._keeps_g:
            dy, residual, dresidual = dresidual, None, None
        if self._maps:
            tensors = x, dy, residual, dx, dresidual
            self._input_gradient(stream, *tensors, dweight, dbias, truth, stats, sums, count)


def prepare(problem: Problem, library: Library, compiler: Compiler) -> Kernel:
    kind = _Backward if problem.op == "backward" else _Forward
    prepared: Any = kind(problem, library, compiler, ALIGNMENT // ITEMSIZES[problem.dtype])
    cut = prepared.grid
    description = f"{cut.programs} programs, {cut.ROWS} x {cut.COLUMNS} tiles, {cut.VEC} to a load"
    if problem.is_varied:
        return Kernel(prepared, prepared, description, varied=getattr(prepared, "varied", None))
    return Kernel(prepared, prepared, description, updating=None if problem.frozen else prepared)


class Updater:
    """The running update as a launch of its own, after the pooling of `gathered` if it is given."""

    def __init__(self, compiler: Compiler, pools: bool) -> None:
        pooled = dict.fromkeys(("gathered", "joined_count"), "float64" if pools else None)
        arrays = {"stats": "float64", **_BUFFERS, **pooled}
        self._compiler, self._launch = (
            compiler,
            compiler.bind(running.follow_batch, 1, arrays, (), {}),
        )

    def __call__(
        self,
        problem: Problem,
        stats: Array,
        buffers: Running | None,
        gathered: Array = None,
        joined_count: Array = None,
    ) -> None:
        compiler = self._compiler
        block = compiler.at(stats)
        arguments = block, compiler.at(gathered), compiler.at(joined_count)
        sizes = problem.channels, problem.count, 0 if gathered is None else len(gathered)
        update = _update(compiler, buffers, block)
        with compiler.made_current():
            stream = compiler.stream()
            self._launch(stream, *arguments, *update, *sizes, _bits(problem.eps))
