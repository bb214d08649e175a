"""`bnorm tune`."""

from typing import Annotated, NamedTuple

import typer

import bnorm
from bnorm.cli import output, problems
from bnorm.definition.description import Call
from bnorm.definition.operands import Options
from bnorm.dispatch import choice, store, tuning
from bnorm.dispatch.decision import Decision
from bnorm.errors import BadValueError, Error
from bnorm.host import progress

_OPS = {"train": ["forward"], "forward": ["forward"], "backward": ["forward"], "infer": ["infer"]}
_OPS["both"] = ["forward", "infer"]
_WORK = {"forward": "training", "infer": "inference"}


class _Job(NamedTuple):
    given: problems.Input
    call: Call


def _of_model(path: str, ops: list[str] | None) -> list[_Job]:
    """Return a job for each distinct node, in its own mode unless `ops` says otherwise."""
    jobs = {}
    for node in problems.onnx_nodes(path):
        try:
            given = problems.of_node(node)
            for op in ops or ["forward" if node.meaning.training else "infer"]:
                call = given.call(op, Options(eps=node.meaning.eps), False, False)
                if call.problem.size:
                    jobs[tuning.key(call.problem, call.library)] = _Job(given, call)
        except Error as error:
            raise BadValueError(f"cannot tune the node {node.name!r} of {path}: {error}") from error
    if not jobs:
        raise BadValueError(f"{path} has no BatchNormalization node to tune")
    return list(jobs.values())


def _print(job: _Job, decision: Decision) -> None:
    # Each back end is shown by its best variant. The reference is never chosen for its time.
    best = {t.backend: t for t in reversed(decision.timings) if t.seconds is not None}
    seconds = {name: t.seconds or 0.0 for name, t in reversed(best.items())}
    seconds = {name: each for name, each in seconds.items() if name != "reference"} or seconds
    problem = job.call.problem
    title = f"{job.given.typed}, {problem.dtype}, {_WORK[problem.op]}"
    output.say(f"{title}: {output.verdict(seconds or {str(decision.backend): 0.0})}.", later="  ")
    for name, bar in output.bars(seconds).items() if seconds else ():
        variant = "" if best[name].variant == "default" else f"  ({best[name].variant})"
        print(f"  {name:<9} {seconds[name] * 1e3:>9.3f} ms  {bar}{variant}")
    for timing in decision.timings:
        if timing.rejected:
            output.say(f"{timing.backend} was rejected: {timing.rejected}.", "  ", "    ")
    if decision.chosen_by in ("config", "variable"):
        output.say(f"{decision.backend} runs all the same, since it is preferred.", "  ", "    ")


def tune(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="PROBLEM", help="Shapes, .npy files, sparse .npz files or .onnx models."
        ),
    ],
    op: Annotated[
        str | None,
        typer.Option(help="train, infer or both. Default: both, or an ONNX node's own mode."),
    ] = None,
    dtype: problems.Dtype = None,
    layout: problems.LayoutName = None,
    axis: problems.AxisText = None,
    eps: problems.Eps = 1e-5,
    activation: problems.Activation = None,
    residual: problems.Residual = False,
    frozen: problems.Frozen = False,
    threads: problems.Threads = None,
    json: output.Json = False,
) -> None:
    """Time the back ends, and store the winner for later processes."""
    if (ops := _OPS.get((op or "both").strip().lower())) is None:
        raise BadValueError(f"--op is {op!r}; use train, infer or both")
    options = Options(eps=eps, activation=problems.activation_named(activation))
    jobs, decisions = list[_Job](), list[Decision]()
    with bnorm.config(threads=threads, autotune=False):
        for source in sources:
            if not source.lower().endswith(".onnx"):
                given = problems.read(source, dtype, layout, axis)
                jobs += (_Job(given, given.call(each, options, residual, frozen)) for each in ops)
            elif dtype or layout or axis or activation or residual or frozen:
                raise BadValueError(
                    f"{source} describes its nodes itself; give only --op or --threads"
                )
            else:
                jobs += _of_model(source, ops if op else None)
        for job in jobs:
            job.given.require_memory()
        with progress.bar("Tuning", len(jobs) * tuning.ROUNDS) as advance:
            for _, call in jobs:
                choice.require(call, None)
                if tuning.is_tunable(call.problem) and not tuning.measure(
                    call.problem, call.library, advance
                ):
                    raise Error(f"could not write {store.path()}; set BNORM_CACHE_DIR elsewhere")
                decisions.append(choice.describe(call, None, choice.choose(call, None)))
    if json:
        output.print_json(decisions)
        return
    for job, decision in zip(jobs, decisions, strict=True):
        _print(job, decision)
    if any(decision.timings for decision in decisions):
        print()
        output.say(f"Stored in {store.path()}")
