"""Decide how a problem is run, and bind that to a compiled kernel. None of it changes a result."""

from collections.abc import Callable

import numpy as np

from bnorm.arrays import NUMPY, Array, Library
from bnorm.arrays.base import ITEMSIZES, no_memory
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend.base import DEFAULT, Kernel, UpdateKernel
from bnorm.backend.native import compiler, job, masks, processor, team
from bnorm.backend.native.tiling import tile, tile_in_order, tile_run
from bnorm.definition.operands import Grads, Inputs, Running, Upstream
from bnorm.definition.problem import Problem, thread_count
from bnorm.definition.running import correction
from bnorm.definition.statistics import COUNT, SECTION

Packer = Callable[..., bytes]

VARIANTS = (DEFAULT, "streaming stores", "cached stores", "one thread")

# Waking a thread takes some microseconds, in which one thread gets through this much.
BYTES_PER_THREAD = 1 << 16
# How far ahead to prefetch, in bytes. Beyond the caches, leaving it out costs up to 30%.
AHEAD = 2048
# A share of the last cache. Of 32 MB, streaming can halve the speed with up to 16 MB of tensors,
# is about level with 21 MB, and mostly gains 25% or more with 26 MB.
CROWDED = 0.55


def _spec(problem: Problem) -> job.Spec:
    dtype, activation = problem.dtype, problem.activation_name
    varied = problem.is_varied, problem.masked
    if problem.op != "backward":
        kernel = "apply" if problem.frozen else "forward"
        return job.Spec(kernel, dtype, activation, problem.residual, False, *varied)
    needs_residual = problem.residual and activation is not None
    return job.Spec("backward", dtype, activation, needs_residual, problem.gated, *varied)


def _tiling(problem: Problem) -> job.Tiling:
    itemsize = ITEMSIZES[problem.dtype]
    if not problem.is_varied:
        cut = tile if _phases(problem)[0] == job.SUM else tile_in_order
        return cut(*problem.shape, itemsize)
    run = tile_run(problem.run_rows, problem.channels, problem.inner, itemsize, problem.masked)
    return run._replace(outer=problem.outer, groups=run.groups * problem.runs)


def _phases(problem: Problem) -> tuple[int, int]:
    if problem.op == "backward":
        sums, maps = problem.needs_gradient_sums, bool(problem.needs & {"x", "residual"})
    else:
        sums, maps = not problem.frozen, problem.stage != "moments"
    return job.SUM if sums else job.MAP, job.MAP if maps else job.MERGE_AGAIN


def _streams(problem: Problem, tiling: job.Tiling) -> bool:
    """Streaming wins once the tensors of both directions together crowd the last cache.

    It loses several times over on short runs that end inside both a vector and a cache line.
    """
    tensors = (2 + problem.residual) * (1 if problem.op == "infer" else 2)
    crowded = tensors * problem.nbytes >= CROWDED * processor.last_cache()
    run = tiling.piece if tiling.planar else tiling.group * tiling.inner * tiling.fold
    step = tiling.inner if tiling.planar else tiling.stride
    itemsize = ITEMSIZES[problem.dtype]
    unit = min(job.LANES, 64 // itemsize)
    return crowded and (run % unit == step % unit == 0 or run * itemsize >= 2048)


def _schedule(problem: Problem, tiling: job.Tiling, variant: str) -> job.Schedule:
    itemsize = ITEMSIZES[problem.dtype]
    most = min(problem.nbytes // BYTES_PER_THREAD, tiling.groups * tiling.parts)
    seats = 1 if variant == "one thread" else max(min(problem.threads, most), 1)
    first, last = _phases(problem)

    # Taking a group through every phase finds it still in the cache for the second pass, but
    # there must be groups enough to keep the threads level.
    level = tiling.groups % seats == 0 or tiling.groups >= 8 * seats
    fits = tiling.block <= job.LOCAL_BLOCK
    by_group = fits and (tiling.parts == 1 or (level and first == job.SUM))

    stream = {"streaming stores": True, "cached stores": False}.get(
        variant, _streams(problem, tiling)
    )
    near, stride = AHEAD // itemsize, tiling.stride
    if not tiling.planar:
        # Four rows are read at once, so each needs less of a lead.
        has_whole_rows = tiling.groups == problem.runs
        sum_ahead = near // 2 if has_whole_rows else stride
        map_ahead = near if stream and has_whole_rows else 2 * stride
    else:
        # Near a plane's end, `near` would fetch the wrong channel. Up to 32 kB a plane, fetching
        # the same place in the next row gains 4 to 30% on a large batch.
        sum_ahead = stride if tiling.inner <= 16 * near and tiling.rows > 1 else 2 * near
        map_ahead = near if first == job.MAP else sum_ahead
        # Each thread would hold two groups of two tensors, and may count on half of the cache.
        has_room = 8 * seats * (problem.nbytes // tiling.groups) <= processor.last_cache()
        if stream and by_group and first == job.SUM and has_room:
            # Fetch the next group while this one is written, so memory works in both directions.
            map_ahead = tiling.group * tiling.inner
    tensors = {"x", "residual"}
    usual = problem.op != "backward" or (
        problem.needs & tensors == (tensors if _spec(problem).residual else {"x"})
        and not (problem.frozen or problem.accumulate & tensors)
    )
    return job.Schedule(
        eps=problem.eps,
        parameter=problem.activation.parameter if problem.activation else 0.0,
        values=problem.count,
        run_groups=tiling.groups // problem.runs,
        run_rows=problem.run_rows,
        mask_pitch=masks.pitch(tiling),
        block=tiling.block,
        seats=seats,
        by_group=by_group,
        first_phase=first,
        last_phase=last,
        usual=usual,
        stream=stream and usual,
        sum_ahead=sum_ahead,
        map_ahead=map_ahead,
        frozen=problem.frozen,
        weight_format=job.FORMATS[problem.weight],
        bias_format=job.FORMATS[problem.bias],
        mean_format=job.FORMATS[problem.mean],
        var_format=job.FORMATS[problem.var],
        add_x="x" in problem.accumulate,
        add_weight="weight" in problem.accumulate,
        add_bias="bias" in problem.accumulate,
        add_residual="residual" in problem.accumulate,
        relax=team.yield_address(),
    )


def _describe(tiling: job.Tiling, schedule: job.Schedule) -> str:
    return (
        f"{'planes' if tiling.planar else 'columns'} in {tiling.groups} x {tiling.parts} tiles, "
        f"{'group by group' if schedule.by_group else 'stage by stage'}, "
        f"{thread_count(schedule.seats)}, "
        f"{'streaming' if schedule.stream else 'cached'} stores"
    )


def _addresses_of(problem: Problem) -> set[str]:
    """The fields of the job that `Kernel.by_address` fills."""
    is_backward = problem.op == "backward"
    has = {
        "dy": is_backward,
        "out": "x" in problem.needs or not is_backward,
        "weight": problem.weight,
        "bias": problem.bias,
        "mean": problem.mean,
        "var": problem.var,
        "stats": problem.op != "infer",
    }
    return {"x", "scratch", *(name for name, is_there in has.items() if is_there)}


def prepare(problem: Problem, library: Library, variant: str, copy: bool = False) -> Kernel:
    tiling = _tiling(problem)
    schedule = _schedule(problem, tiling, variant)
    function = compiler.load(_spec(problem)._replace(kernel="copy") if copy else _spec(problem))
    fixed, pack, seats = job.pack_fixed(tiling, schedule), job.pack_addresses, schedule.seats
    at, host_at = library.raw_address, NUMPY.address
    plain = job.pack_varied(0, 0, 0, 0) + fixed
    flags = host_at(masks.FLAGS) if masks.is_by_row(tiling) and problem.masked else 0

    counters = job.LINE * (seats + 1)
    shared_sums = not schedule.by_group and schedule.first_phase == job.SUM
    scratch_size = counters + (tiling.groups * tiling.block if shared_sums else 0)
    is_simple = seats == 1 and not shared_sums

    def with_scratch(addresses: tuple[int, ...], rest: bytes, pack: Packer = pack) -> None:
        scratch = np.empty(scratch_size)
        scratch[:counters] = 0
        record = pack(*addresses, host_at(scratch)) + rest
        if seats == 1:
            function(record)
        else:
            team.run(function, record, seats)

    # Both are written out, since a loop here would show in the cost of a small call.
    def forward(inputs: Inputs, y: Array, stats: Array, rest: bytes = plain) -> None:
        x, weight, bias, mean, var, residual = inputs
        addresses = (
            at(x) or no_memory(),
            0 if residual is None else at(residual) or no_memory(),
            0,
            0 if y is None else at(y) or no_memory(),
            0,
            0 if weight is None else at(weight) or no_memory(),
            0 if bias is None else at(bias) or no_memory(),
            0 if mean is None else at(mean) or no_memory(),
            0 if var is None else at(var) or no_memory(),
            0 if stats is None else host_at(stats),
            0,
        )
        if is_simple:
            function(pack(*addresses, 0) + rest)
        else:
            with_scratch(addresses, rest)

    def varied(inputs: Inputs, y: Array, sections: Array, mask: Array, renorm: Array) -> None:
        samples = None
        if mask is not None and not problem.frozen:
            samples = masks.samples(mask, problem, sections[COUNT::SECTION, 0])
        mask = None if mask is None else masks.padded(mask, problem, tiling)
        mask_at, *others = (
            0 if each is None else host_at(each) for each in (mask, samples, renorm)
        )
        forward(inputs, y, sections, job.pack_varied(mask_at, flags, *others) + fixed)

    def backward(given: Upstream, out: Grads) -> None:
        x, dy, residual, stats, _, joined, mask = given
        rest = plain
        if mask is not None:
            mask = masks.padded(mask, problem, tiling)
            rest = job.pack_varied(host_at(mask), flags, 0, 0) + fixed
        means = None if joined is None else joined.means
        dx, dweight, dbias, dresidual = out
        addresses = (
            at(x) or no_memory(),
            0 if residual is None else at(residual) or no_memory(),
            at(dy) or no_memory(),
            0 if dx is None else at(dx) or no_memory(),
            0 if dresidual is None else at(dresidual) or no_memory(),
            0 if dweight is None else at(dweight) or no_memory(),
            0 if dbias is None else at(dbias) or no_memory(),
            0,
            0,
            host_at(stats),
            0 if means is None else host_at(means),
        )
        if is_simple:
            function(pack(*addresses, 0) + rest)
        else:
            with_scratch(addresses, rest)

    pack_those_given = job.packer(job.ADDRESSES, _addresses_of(problem))

    def by_address(*addresses: int) -> None:
        if is_simple:
            function(pack_those_given(*addresses, 0) + plain)
        else:
            with_scratch(addresses, plain, pack_those_given)

    description = _describe(tiling, schedule)
    return Kernel(forward, backward, description, len(fixed), varied=varied, by_address=by_address)


def prepare_update(channels: int, library: Library, running: Running, count: int) -> UpdateKernel:
    function, factor = compiler.load(job.Spec("update")), running.factor
    given = job.UPDATE_ADDRESSES[: 3 if running.counter is None else 4]
    pack = job.packer(job.UPDATE_ADDRESSES, given)
    fixed = job.pack_update_fixed(
        channels,
        job.FORMATS[dtype_name(running.mean.dtype)],
        factor is None,
        factor or 0.0,
        correction(running.rule, count),
    )

    def by_address(*addresses: int) -> None:
        function(pack(*addresses) + fixed)

    def run(stats: Array, running: Running) -> None:
        buffers = running.mean, running.var, running.counter
        addresses = (library.address(buffer) for buffer in buffers if buffer is not None)
        by_address(NUMPY.address(stats), *addresses)

    return UpdateKernel(run, by_address)
