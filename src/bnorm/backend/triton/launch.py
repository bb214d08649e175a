"""Which kernels a problem takes, queued on the caller's stream. Nothing waits for the device."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

from bnorm.arrays import Array, Library
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend.base import Kernel
from bnorm.backend.triton import grids
from bnorm.backend.triton.binding import Compiler, Launch
from bnorm.backend.triton.grids import ALIGNMENT
from bnorm.backend.triton.kernels import activations, backward, forward, running
from bnorm.definition.activations import TABLE
from bnorm.definition.operands import BackwardInputs, Grads, Inputs, RunningStats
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


_KIND = _Update._fields.index("kind")


def _update(compiler: Compiler, given: RunningStats | None, other: Any) -> _Update:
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


def _spreader(*present: object) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Return a function that puts each address in its place, given them and then a None."""
    counts = itertools.accumulate(map(bool, present))
    return operator.itemgetter(
        *(n - 1 if has else -1 for n, has in zip(counts, present, strict=True))
    )


class _Prepared:
    """Everything is compiled at once, so that a failure falls back, and a new batch finds it."""

    def __init__(
        self, problem: Problem, library: Library, compiler: Compiler, vector: int, may_merge: bool
    ) -> None:
        self.problem, self.library, self.compiler = problem, library, compiler
        self.grid = grid = grids.grid(*problem.shape, vector, problem.ghost_rows)
        self.merges = may_merge and grid.merges and not problem.has_batch_options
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
            programs = grid.ghosts * grids.divide_up(grid.channels, _CHANNELS)
            return self.compiler.bind(kernel, programs, arrays, (), self.bound)
        aligned = _TENSORS if grid.VEC > 1 else ()
        return self.compiler.bind(kernel, grid.programs, arrays, aligned, self.bound)

    def _scratch(self, rows: int) -> Callable[[], Array]:
        """Return a maker of blocks with so many rows for each ghost batch."""
        problem = self.problem
        return self.library.block_maker(rows * self.grid.ghosts, problem.channels, problem.device)

    @functools.cached_property
    def _unaligned(self) -> Self:
        return type(self)(self.problem, self.library, self.compiler, 1, self.merges)


class _Forward(_Prepared):
    def _compile(self) -> None:
        problem, dtype = self.problem, self.problem.dtype
        self._merges = problem.stage != "moments" and (problem.frozen or self.merges)
        self.bound |= {"merges": int(self._merges), "eps_bits": _bits(problem.eps)}
        self.bound |= {"eps_is_tiny": int(problem.eps < 1e-20)}
        self.arrays |= {"weight": problem.weight, "bias": problem.bias, "partial": "float64"}
        self.arrays |= {"given_mean": problem.mean, "given_var": problem.var, **_BUFFERS}
        self._new_partial = self._scratch(2 * self.grid.splits + 1)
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

    def with_batch_options(
        self, inputs: Inputs, y: Array, sections: Array, mask: Array, renorm: Array
    ) -> None:
        self(inputs, y, sections, None, mask, renorm)

    def __call__(
        self,
        inputs: Inputs,
        y: Array,
        stats: Array,
        buffers: RunningStats | None = None,
        mask: Array = None,
        renorm: Array = None,
    ) -> None:
        at = self.compiler.at
        x, weight, bias, mean, var, residual = map(at, inputs)
        update = _update(self.compiler, buffers, x)
        self._launch(
            update, at(stats), x, at(y), weight, bias, mean, var, residual, at(mask), at(renorm)
        )

    def by_address(self) -> Callable[..., None]:
        problem, update = self.problem, _update(self.compiler, None, 0)
        spread = _spreader(
            problem.op != "infer", "x", "y", problem.weight, problem.bias, problem.mean, problem.var
        )
        return lambda *addresses: self._launch(update, *spread((*addresses, None)))

    def with_update(self, like: RunningStats) -> Callable[..., None]:
        spread = _spreader("stats", "x", "y", self.problem.weight, self.problem.bias)
        buffers, rule = (2, 3)[like.counter is not None], _update(self.compiler, like, 0)
        rest = rule[buffers:]

        def launch(*addresses: int) -> None:
            self._launch((*addresses[-buffers:], *rest), *spread((*addresses, None)))

        def usual(stats: int, x: int, y: int, weight: int, bias: int, *running: int) -> None:
            """This is `_launch` for a module's usual step, without the layers of calls."""
            if (x | y) % ALIGNMENT or not is_current():
                return launch(stats, x, y, weight, bias, *running)
            stream, sums = current_stream(), address(_partial := self._new_partial())
            self._moment_sums(stream, x, None, sums, rule.kind)
            vectors = weight, bias, None, None, stats, sums
            self._apply(stream, x, None, y, None, *vectors, *running, *rest)

        address, is_current = self.library.raw_address, self.compiler.is_current
        current_stream = self.compiler.stream
        return usual if self._merges and self.problem.weight and self.problem.bias else launch

    def _launch(
        self,
        update: tuple[Any, ...],
        stats: Any,
        x: Any,
        y: Any,
        weight: Any,
        bias: Any,
        mean: Any = None,
        var: Any = None,
        residual: Any = None,
        truth: Any = None,
        renorm: Any = None,
    ) -> None:
        """`update` has the fields of `_Update`. The others are what `Compiler.at` gives."""
        compiler, prepared = self.compiler, self
        if not compiler.is_current():
            with compiler.made_current():
                arrays = stats, x, y, weight, bias, mean, var, residual, truth, renorm
                return self._launch(update, *arrays)
        if self.grid.VEC > 1 and not compiler.is_aligned(x, y, residual):
            prepared = self._unaligned
        stream = compiler.stream()
        if mean is None:
            partial = prepared._new_partial()
            sums, kind = compiler.at(partial), update[_KIND]
            prepared._moment_sums(stream, x, truth, sums, kind)
        else:
            sums = compiler.unused(x)
        rest = truth, weight, bias, mean, var, stats, sums, *update
        if not prepared._merges:
            prepared._fill_stats(stream, x, renorm, *rest)
        if y is not None:
            prepared._apply(stream, x, residual, y, *rest)


class _Backward(_Prepared):
    def _compile(self) -> None:
        problem, dtype, needs = self.problem, self.problem.dtype, self.problem.needs
        activation, adds = problem.activation_name, problem.accumulate
        self._sums, self._maps = problem.needs_gradient_sums, bool(needs & {"x", "residual"})
        self._new_partial, self._new_merged = self._scratch(2 * self.grid.splits), self._scratch(2)
        self._merges = self._sums and self._maps and self.merges
        # If the first pass writes g, the second reads that in place of dy and the gate. g must
        # survive being stored, as it does if it is dy or 0.
        is_exact = dtype == "float32" or (activation and TABLE[activation].gradient_from_y)
        self._keeps_g = bool(
            self._sums and activation and is_exact and {"x", "residual"} <= needs - adds
        )
        self.bound |= {f"ADD_{name.upper()}": name in adds for name in GRADIENTS}
        self.bound |= {"merges": int(self._merges), "GATED": problem.gated}
        self.bound["ROUNDS_Z"] = problem.rounds_z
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

    def __call__(self, given: BackwardInputs, out: Grads) -> None:
        arrays = given.stats, given.x, given.dy, *out, given.residual, given.mask
        self._launch(*map(self.compiler.at, (*arrays, *(given.joined or ()))))

    def by_address(self) -> Callable[..., None]:
        needed = (name in self.problem.needs for name in ("x", "weight", "bias"))
        spread = _spreader("stats", "x", "dy", *needed)
        address, is_current = self.library.raw_address, self.compiler.is_current
        current_stream = self.compiler.stream

        def usual(stats: int, x: int, dy: int, dx: int, dweight: int, dbias: int) -> None:
            """This is `_launch` for a module's usual step, without the layers of calls."""
            if (x | dy | dx) % ALIGNMENT or not is_current():
                return self._launch(stats, x, dy, dx, dweight, dbias)
            stream, sums = current_stream(), address(_partial := self._new_partial())
            self._gradient_sums(stream, x, dy, None, None, None, stats, sums)
            gradients = dx, None, dweight, dbias
            self._input_gradient(stream, x, dy, None, *gradients, None, stats, sums, None)

        if self._merges and self.problem.needs == {"x", "weight", "bias"}:
            return usual
        return lambda *addresses: self._launch(*spread((*addresses, None)))

    def _launch(
        self,
        stats: Any,
        x: Any,
        dy: Any,
        dx: Any,
        dweight: Any,
        dbias: Any,
        dresidual: Any = None,
        residual: Any = None,
        truth: Any = None,
        sums: Any = None,
        count: Any = None,
    ) -> None:
        """`sums` and `count` are given for the stage "input" alone."""
        compiler, prepared = self.compiler, self
        if not compiler.is_current():
            with compiler.made_current():
                arrays = stats, x, dy, dx, dweight, dbias, dresidual, residual, truth, sums, count
                return self._launch(*arrays)
        if self.grid.VEC > 1 and not compiler.is_aligned(x, dy, residual, dx, dresidual):
            prepared = self._unaligned
        stream = compiler.stream()
        if self._sums:
            partial = prepared._new_partial()
            sums, kept_g = compiler.at(partial), dresidual if self._keeps_g else None
            prepared._gradient_sums(stream, x, dy, residual, kept_g, truth, stats, sums)
            if not prepared._merges:
                merged = self._new_merged() if self._maps else None
                of_splits, sums = sums, compiler.at(merged)
                prepared._parameter_gradients(stream, of_splits, sums, dweight, dbias)
        if self._keeps_g:
            dy, residual, dresidual = dresidual, None, None
        if self._maps:
            tensors = x, dy, residual, dx, dresidual
            prepared._input_gradient(stream, *tensors, dweight, dbias, truth, stats, sums, count)


def prepare(problem: Problem, library: Library, compiler: Compiler, may_merge: bool) -> Kernel:
    kind = _Backward if problem.op == "backward" else _Forward
    prepared: Any = kind(problem, library, compiler, grids.widest_vector(problem), may_merge)
    cut = prepared.grid
    description = f"{cut.programs} programs, {cut.ROWS} x {cut.COLUMNS} tiles, {cut.VEC} to a load"
    kernel = Kernel(prepared, prepared, description)
    if problem.has_batch_options:
        return kernel._replace(with_batch_options=getattr(prepared, "with_batch_options", None))
    updates = problem.op == "forward" and not problem.frozen
    kernel = kernel._replace(updating=prepared if updates else None)
    if problem.residual or problem.stage or not compiler.takes_addresses:
        return kernel
    with_update = prepared.with_update if updates else None
    return kernel._replace(by_address=prepared.by_address(), with_update=with_update)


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
        buffers: RunningStats | None,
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
