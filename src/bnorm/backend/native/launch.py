"""Bind a problem's schedule to its compiled kernel, so that a call has only addresses to add."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from bnorm.arrays import NUMPY, Array, Library
from bnorm.arrays.base import no_memory
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend.base import Kernel, Launch, UpdateKernel
from bnorm.backend.native import compiler, job, masks, scheduling, team
from bnorm.definition.operands import BackwardInputs, Grads, Inputs, RunningStats
from bnorm.definition.problem import Problem
from bnorm.definition.running import correction
from bnorm.definition.statistics import COUNT, SECTION

_NO_UPDATE = job.Update()
_NO_BATCH_OPTIONS = (0, 0, 0, 0)
_LARGEST = {
    "float64": sys.float_info.max,
    "float32": 2.0**128 - 2.0**104,
    "bfloat16": 2.0**128 - 2.0**120,
    "float16": 65504.0,
}

_turns = (ctypes.c_int64 * 2)()
if hasattr(os, "register_at_fork"):  # The thread whose turn it was does not exist in the child.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(_turns, 0, ctypes.sizeof(_turns)))


def _addresses_of(problem: Problem) -> set[str]:
    """Return the fields of the job that `Kernel.by_address` fills."""
    is_backward = problem.op == "backward"
    has = {
        "stats": problem.op != "infer",
        "dy": is_backward,
        "out": "x" in problem.needs or not is_backward,
        "weight": problem.weight,
        "bias": problem.bias,
        "mean": problem.mean,
        "var": problem.var,
    }
    return {"x", *(name for name, is_there in has.items() if is_there)}


def _buffers_of(running: RunningStats) -> set[str]:
    return {"mean", "var"} if running.counter is None else {"mean", "var", "counter"}


def _update_of(running: RunningStats, count: int) -> job.Update:
    dtype = dtype_name(running.mean.dtype)
    return job.Update(
        lock=ctypes.addressof(_turns),
        running_format=job.FORMATS[dtype],
        averages=running.factor is None,
        factor=running.factor or 0.0,
        correction=correction(running.rule, count),
        largest=_LARGEST[dtype] if running.skip_nonfinite else 0.0,
    )


def _functions(specs: Mapping[str, job.Spec]) -> tuple[Any, job.Functions]:
    """Return the core as a C function, and the addresses of the functions that it calls."""
    addresses = compiler.load(specs.values())
    by_name = {name: addresses[spec] for name, spec in specs.items()}
    return team.Function(by_name.pop("core")), job.Functions(team.rest_address(), **by_name)


def prepare(problem: Problem, library: Library, variant: str, copy: bool = False) -> Kernel:
    tiling = scheduling.tiling_of(problem, variant)
    schedule = scheduling.schedule_of(problem, tiling, variant)
    copying = {"sweeps": job.Spec("copy", problem.dtype)} if copy else {}
    core, functions = _functions(scheduling.specs_of(problem) | copying)
    fixed = tiling._asdict() | schedule._asdict() | functions._asdict()
    at, host_at = library.raw_address, NUMPY.address
    flags = host_at(masks.FLAGS) if masks.is_by_row(tiling) and problem.masked else 0
    blocks = schedule.seats if schedule.by_group else tiling.groups
    scratch = job.LINE * (schedule.seats + 1) + blocks * schedule.block
    # OpenMP ends the threads that a smaller team leaves out, so every call asks for the same team.
    threads = 1 if schedule.seats == 1 else problem.threads

    def packer(
        given: Collection[str], update: job.Update, thread_number: int
    ) -> Callable[..., bytes]:
        fields = fixed | update._asdict() | {"thread_number": thread_number}
        return job.packer(fields, given, scratch)

    def bind(given: Collection[str], update: job.Update = _NO_UPDATE) -> Callable[..., None]:
        return team.runner(core, functools.partial(packer, given, update), threads)

    def published(running: RunningStats | None) -> Launch | None:
        update = _NO_UPDATE if running is None else _update_of(running, problem.count)
        return team.launch_of(
            core, functools.partial(packer, (), update), threads, job.LINE + scratch
        )

    launch = bind(job.ADDRESSES)

    # Both are written out, since a loop here would show in the cost of a small call.
    def forward(
        inputs: Inputs, y: Array, stats: Array, batch_options: tuple[int, ...] = _NO_BATCH_OPTIONS
    ) -> None:
        x, weight, bias, mean, var, residual = inputs
        launch(
            0 if stats is None else host_at(stats),
            at(x) or no_memory(),
            0,
            0 if y is None else at(y) or no_memory(),
            0 if weight is None else at(weight) or no_memory(),
            0 if bias is None else at(bias) or no_memory(),
            0 if mean is None else at(mean) or no_memory(),
            0 if var is None else at(var) or no_memory(),
            0,
            0 if residual is None else at(residual) or no_memory(),
            0,
            0,
            *batch_options,
        )

    def backward(given: BackwardInputs, out: Grads) -> None:
        x, dy, residual, stats, _, joined, mask = given
        mask = None if mask is None else masks.padded(mask, problem, tiling)
        means = None if joined is None else joined.means
        dx, dweight, dbias, dresidual = out
        launch(
            host_at(stats),
            at(x) or no_memory(),
            at(dy) or no_memory(),
            0 if dx is None else at(dx) or no_memory(),
            0 if dweight is None else at(dweight) or no_memory(),
            0 if dbias is None else at(dbias) or no_memory(),
            *(0, 0, 0),
            0 if residual is None else at(residual) or no_memory(),
            0 if dresidual is None else at(dresidual) or no_memory(),
            0 if means is None else host_at(means),
            *(_NO_BATCH_OPTIONS if mask is None else (host_at(mask), flags, 0, 0)),
        )

    def with_batch_options(
        inputs: Inputs, y: Array, sections: Array, mask: Array, renorm: Array
    ) -> None:
        samples = None
        if mask is not None and not problem.frozen:
            samples = masks.samples(mask, problem, sections[COUNT::SECTION, 0])
        mask = None if mask is None else masks.padded(mask, problem, tiling)
        mask_at, *others = (
            0 if each is None else host_at(each) for each in (mask, samples, renorm)
        )
        forward(inputs, y, sections, (mask_at, flags, *others))

    def with_update(running: RunningStats) -> Callable[..., None]:
        given = _addresses_of(problem) | _buffers_of(running)
        return bind(given, _update_of(running, problem.count))

    return Kernel(
        forward,
        backward,
        scheduling.describe(tiling, schedule),
        job.RECORD.itemsize,
        with_batch_options=with_batch_options,
        by_address=bind(_addresses_of(problem)),
        with_update=with_update,
        published=published,
    )


def prepare_update(problem: Problem, library: Library, running: RunningStats) -> UpdateKernel:
    core, functions = _functions({"core": job.Spec("core", problem.dtype).core})
    fixed = _update_of(running, 0)._asdict() | functions._asdict() | {"channels": problem.channels}
    pack = job.packer(fixed, {"factor", "stats", *_buffers_of(running)}, 0)

    def update(stats: Array, running: RunningStats, correction: float) -> None:
        buffers = running.mean, running.var, running.counter
        addresses = [library.address(buffer) for buffer in buffers if buffer is not None]
        core(pack(running.factor or 0.0, correction, NUMPY.address(stats), *addresses))

    return update
