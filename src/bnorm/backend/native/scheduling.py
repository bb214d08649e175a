"""Decide how a problem is run: its kernel, its threads and its use of the caches."""

from bnorm.arrays.base import ITEMSIZES
from bnorm.backend.base import DEFAULT
from bnorm.backend.native import job, masks, processor
from bnorm.backend.native.tiling import for_team, shares_rows, tile, tile_ghost, tile_in_order
from bnorm.definition.problem import Problem, thread_count
from bnorm.definition.statistics import SLACK

VARIANTS = (DEFAULT, "streaming stores", "cached stores", "one thread")

# Waking a thread and joining it take about 4 us, in which one thread gets through this much.
BYTES_PER_THREAD = 1 << 17
# Inference has no barrier, so two threads start where PyTorch's own operators start them, and each
# finds its half in its own cache. Just above that size, they gain 15% inside a model.
BYTES_PER_INFERRING_THREAD = 1 << 16
# The statistics of a channel of planes take as long as this much data. Stored ones take half.
BYTES_FOR_A_CHANNEL = 512
# A task of a merge has at least so many sums of parts to add up, counting 16 for each channel's own
# formulas. That takes about 1 us.
FEWEST_MERGED = 1 << 11
# How far ahead to prefetch, in bytes. Beyond the caches, leaving it out costs up to 30%.
AHEAD = 2048
# A share of the last cache. Of 32 MB, streaming can halve the speed with up to 16 MB of tensors,
# loses 30% with 19 MB, is about level with 21 MB, and mostly gains 25% or more with 26 MB.
CROWDED = 0.65
# A tensor of up to this share of the last cache is found there. If it is read in order, the
# processor's own prefetching serves, and ours costs 5 to 10%.
SMALL = 1 / 8


def _reads_residual(problem: Problem) -> bool:
    return problem.residual and (problem.op != "backward" or problem.activation is not None)


def specs_of(problem: Problem) -> dict[str, job.Spec]:
    """Return the kernels that a problem needs at any shape, by their names in the job."""
    is_backward, (first, last) = problem.op == "backward", _phases(problem)
    sweeps = job.Spec(
        "sweeps",
        problem.dtype,
        is_backward,
        problem.activation_name,
        _reads_residual(problem),
        problem.gated,
        problem.masked,
        problem.rounds_z,
    )
    specs = {"core": sweeps.core}
    if first == job.SUM:  # The moments of x do not depend on what follows the normalization.
        sums = sweeps if is_backward else sweeps._replace(activation=None, residual=False)
        specs["sums"] = sums._replace(kernel="sums", refines=problem.saved_as is not None)
    if last == job.MAP:
        specs["sweeps"] = sweeps
    return specs


def _seats(problem: Problem, variant: str) -> int:
    work = problem.size * max(ITEMSIZES[problem.dtype], 4)  # Half types take as long as float32.
    if problem.inner >= job.LANES:
        work += problem.channels * BYTES_FOR_A_CHANNEL // (2 if problem.frozen else 1)
    share = BYTES_PER_INFERRING_THREAD if problem.op == "infer" else BYTES_PER_THREAD
    most = 1 if variant == "one thread" else max(work // share, 1)
    return min(problem.threads, most)


def _threads_for_ghost(problem: Problem, variant: str) -> int:
    return -(-_seats(problem, variant) // problem.ghosts)


def tiling_of(problem: Problem, variant: str) -> job.Tiling:
    itemsize, threads = ITEMSIZES[problem.dtype], _threads_for_ghost(problem, variant)
    if not problem.has_batch_options:
        first_phase, _ = _phases(problem)
        cut = tile if first_phase == job.SUM else tile_in_order
        return for_team(cut(*problem.shape, itemsize), threads)
    ghost = tile_ghost(
        problem.ghost_rows, problem.channels, problem.inner, itemsize, problem.masked
    )
    ghost = for_team(ghost, threads)
    return ghost._replace(outer=problem.outer, groups=ghost.groups * problem.ghosts)


def _phases(problem: Problem) -> tuple[int, int]:
    if problem.op == "backward":
        sums, maps = problem.needs_gradient_sums, bool(problem.needs & {"x", "residual"})
    else:
        sums, maps = not problem.frozen, problem.stage != "moments"
    return job.SUM if sums else job.MAP, job.MAP if maps else job.MERGE_AGAIN


def _streams(problem: Problem, tiling: job.Tiling, seats: int) -> bool:
    """Streaming wins once the tensors of both directions together crowd the last cache.

    It loses several times over on short runs that end inside both a vector and a cache line.
    """
    tensors = (2 + problem.residual) * (1 if problem.op == "infer" else 2)
    crowded = tensors * problem.nbytes >= CROWDED * processor.last_cache(seats)
    run = tiling.piece if tiling.planar else tiling.group * tiling.inner * tiling.fold
    step = tiling.inner if tiling.planar else tiling.stride
    itemsize = ITEMSIZES[problem.dtype]
    unit = min(job.LANES, 64 // itemsize)
    return crowded and (run % unit == step % unit == 0 or run * itemsize >= 2048)


def _merged(tiling: job.Tiling, seats: int) -> int:
    """Return the channels in one task of a merge, in whole vectors."""
    channels = max(tiling.groups * tiling.group // seats, FEWEST_MERGED // (tiling.parts + 16), 1)
    return -(-channels // job.LANES) * job.LANES


def schedule_of(problem: Problem, tiling: job.Tiling, variant: str) -> job.Schedule:
    itemsize = ITEMSIZES[problem.dtype]
    first, last = _phases(problem)
    rows = problem.ghost_rows if problem.has_batch_options else tiling.outer
    sweep_parts = -(-rows // tiling.sweep_rows) * tiling.pieces
    sum_parts = tiling.strips * tiling.parts if first == job.SUM else 1
    seats = min(_seats(problem, variant), tiling.groups * max(sum_parts, sweep_parts))
    ghost = tiling._replace(groups=tiling.groups // problem.ghosts)
    is_shared = shares_rows(ghost, _threads_for_ghost(problem, variant))

    # Taking a group through every phase finds it still in the cache for the second pass, but
    # there must be groups enough to keep the threads level.
    level = tiling.groups % seats == 0 or tiling.groups >= 8 * seats
    by_group = not is_shared and (tiling.parts == 1 or (level and first == job.SUM))

    stream = {"streaming stores": True, "cached stores": False}.get(
        variant, _streams(problem, tiling, seats)
    )
    near, stride = AHEAD // itemsize, tiling.stride
    if not tiling.planar:
        # Four rows are read at once, so each needs less of a lead.
        has_whole_rows = tiling.groups == problem.ghosts
        sum_ahead = near // 2 if has_whole_rows else stride
        map_ahead = near if stream and has_whole_rows else 2 * stride
    else:
        # Near a plane's end, `near` would fetch the wrong channel. Up to 32 kB a plane, fetching
        # the same place in the next row gains 4 to 30% on a large batch.
        sum_ahead = stride if tiling.inner <= 16 * near and tiling.rows > 1 else 2 * near
        # The next channel's planes are read soon. Fetching those gains 5 to 10% inside a model if
        # two channels of three tensors fit in half of the core's cache, and otherwise loses 10%.
        fits = 12 * tiling.rows * tiling.inner * itemsize <= processor.core_cache()
        if fits and tiling.parts == 1 and tiling.rows > 1 and tiling.inner <= 16 * near:
            sum_ahead = tiling.inner
        map_ahead = near if first == job.MAP else sum_ahead
        # Each thread would hold two groups of two tensors, and may count on half of the cache.
        has_room = 8 * seats * (problem.nbytes // tiling.groups) <= processor.last_cache(seats)
        if stream and by_group and first == job.SUM and has_room:
            # Fetch the next group while this one is written, so memory works in both directions.
            map_ahead = tiling.group * tiling.inner
    is_in_order = tiling.groups == problem.ghosts or (tiling.planar and tiling.outer <= 2)
    if is_in_order and SMALL * processor.last_cache(seats) >= problem.nbytes:
        sum_ahead = map_ahead = 0
    summed, tensors = 4 if problem.saved_as else 2, {"x", "residual"}
    usual = problem.op != "backward" or (
        problem.needs & tensors == (tensors if _reads_residual(problem) else {"x"})
        and not (problem.frozen or problem.accumulate & tensors)
    )
    return job.Schedule(
        is_backward=problem.op == "backward",
        has_batch_options=problem.has_batch_options,
        eps=problem.eps,
        parameter=problem.activation.parameter if problem.activation else 0.0,
        values=problem.count,
        slack=SLACK[problem.saved_as] if problem.saved_as else 0.0,
        ghost_groups=tiling.groups // problem.ghosts,
        ghost_rows=problem.ghost_rows,
        mask_pitch=masks.pitch(tiling),
        pitch=tiling.pitch,
        summed=summed,
        block=tiling.pitch * (job.PARTS + summed * tiling.parts) if first == job.SUM else 0,
        strips=tiling.strips,
        sweep_parts=sweep_parts,
        across=is_shared and problem.ghosts == 1,
        merged=tiling.pitch if by_group else _merged(tiling, seats),
        seats=seats,
        by_group=by_group,
        first_phase=first,
        last_phase=last,
        usual=usual,
        stream=stream and usual,
        sum_ahead=sum_ahead,
        map_ahead=map_ahead,
        frozen=problem.frozen,
        x_format=job.FORMATS[problem.dtype],
        itemsize=itemsize,
        weight_format=job.FORMATS[problem.weight],
        bias_format=job.FORMATS[problem.bias],
        mean_format=job.FORMATS[problem.mean],
        var_format=job.FORMATS[problem.var],
        add_x="x" in problem.accumulate,
        add_weight="weight" in problem.accumulate,
        add_bias="bias" in problem.accumulate,
        add_residual="residual" in problem.accumulate,
    )


def describe(tiling: job.Tiling, schedule: job.Schedule) -> str:
    kind, across = "planes" if tiling.planar else "columns", tiling.groups * tiling.strips
    return (
        f"{kind} in {across} x {tiling.parts} tiles, "
        f"{'group by group' if schedule.by_group else 'stage by stage'}, "
        f"{thread_count(schedule.seats)}, "
        f"{'streaming' if schedule.stream else 'cached'} stores"
    )
