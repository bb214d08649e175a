"""`bnorm tune`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import bnorm
from bnorm.cli import output, problems
from bnorm.definition.operands import Options
from bnorm.dispatch import choice, store, tuning
from bnorm.errors import BadValueError, Error

_OPS = {"train": ["forward"], "forward": ["forward"], "backward": ["forward"], "infer": ["infer"]}
_OPS["both"] = ["forward", "infer"]


def tune(
    sources: Annotated[
        list[str], typer.Argument(metavar="PROBLEM...", help="Shapes or .npy files.")
    ],
    op: Annotated[str, typer.Option(help="train (forward with backward), infer or both.")] = "both",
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
    """Time the back ends on scratch data, and store the winner for later processes."""
    if (ops := _OPS.get(op.strip().lower())) is None:
        raise BadValueError(f"--op is {op!r}; use train, infer or both")
    inputs = [problems.read(source, dtype, layout, axis) for source in sources]
    options, decisions = Options(eps=eps, activation=activation), []
    with bnorm.config(threads=threads, autotune=False):
        calls = [given.call(each, options, residual, frozen) for given in inputs for each in ops]
        for given in inputs:
            given.require_memory()
        # No refreshing thread, which would take a processor from what is being timed.
        with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
            task = progress.add_task("Tuning", total=len(calls) * tuning.ROUNDS)
            for call in calls:
                choice.require(call, None)
                if not tuning.measure(
                    call.problem,
                    call.library,
                    lambda: progress.update(task, advance=1, refresh=True),
                ):
                    raise Error(f"could not write {store.path()}; set BNORM_CACHE_DIR elsewhere")
                decisions.append(choice.describe(call, None, choice.choose(call, None)))
    if json:
        output.print_json(decisions)
    else:
        print(*decisions, f"Stored in {store.path()}", sep="\n\n")
