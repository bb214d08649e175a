"""Decide how a problem is run: its kernel, its threads and its use of the caches."""

from bnorm.arrays.base import ITEMSIZES
from bnorm.backend.base import DEFAULT
from bnorm.backend.native import job, masks, processor, team
from bnorm.backend.native.tiling import tile, tile_in_order, tile_run
from bnorm.definition.problem import Problem, thread_count

VARIANTS = (DEFAULT, "streaming stores", "cached stores", "one thread")

# Waking a thread takes some microseconds, in which one thread gets through this much.
BYTES_PER_THREAD = 1 << 16
# How far ahead to prefetch, in bytes. Beyond the caches, leaving it out costs up to 30%.
AHEAD = 2048
# A share of the last cache. Of 32 MB, streaming can halve the speed with up to 16 MB of tensors,
# is about level with 21 MB, and mostly gains 25% or more with 26 MB.
CROWDED = 0.55


def spec_of(problem: Problem) -> job.Spec:
    dtype, activation = problem.dtype, problem.activation_name
    varied = problem.is_varied, problem.masked
    if problem.op != "backward":
        kernel = "apply" if problem.frozen else "forward"
        return job.Spec(kernel, dtype, activation, problem.residual, False, *varied)
    needs_residual = problem.residual and activation is not None
    return job.Spec("backward", dtype, activation, needs_residual, problem.gated, *varied)


def tiling_of(problem: Problem) -> job.Tiling:
    itemsize = ITEMSIZES[problem.dtype]
    if not problem.is_varied:
        first_phase, _ = _phases(problem)
        cut = tile if first_phase == job.SUM else tile_in_order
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


def schedule_of(problem: Problem, tiling: job.Tiling, variant: str) -> job.Schedule:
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
        problem.needs & tensors == (tensors if spec_of(problem).residual else {"x"})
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


def describe(tiling: job.Tiling, schedule: job.Schedule) -> str:
    return (
        f"{'planes' if tiling.planar else 'columns'} in {tiling.groups} x {tiling.parts} tiles, "
        f"{'group by group' if schedule.by_group else 'stage by stage'}, "
        f"{thread_count(schedule.seats)}, "
        f"{'streaming' if schedule.stream else 'cached'} stores"
    )
