"""`bnorm explain`."""

from typing import Annotated

import typer

import bnorm
from bnorm import settings
from bnorm.cli import output, problems
from bnorm.dispatch.decision import Decision
from bnorm.errors import BadValueError


def explain(
    problem: problems.Source,
    op: Annotated[
        str, typer.Option(help="forward, backward, train (both of those) or infer.")
    ] = "forward",
    dtype: problems.Dtype = None,
    layout: problems.LayoutName = None,
    axis: problems.AxisText = None,
    eps: problems.Eps = 1e-5,
    activation: problems.Activation = None,
    residual: problems.Residual = False,
    frozen: problems.Frozen = False,
    threads: problems.Threads = None,
    device: problems.Device = "cpu",
    backend: Annotated[str | None, typer.Option(help="Ask about this back end alone.")] = None,
    cudnn_version: Annotated[
        str | None, typer.Option(help="With --device cuda, such as 7.3.0.")
    ] = None,
    json: output.Json = False,
) -> None:
    """Show which back end would run a problem, and why no other. Exits with 1 if none would."""
    given = problems.read(problem, dtype, layout, axis, device)
    op = op.strip().lower()
    if op not in (*settings.OPERATIONS, "train"):
        raise BadValueError(f"--op is {op!r}; use forward, backward, train or infer")

    def decide(op: str) -> Decision:
        return bnorm.explain(
            given.info,
            True,
            True,
            op=op,
            mean=frozen or None,
            var=frozen or None,
            axis=given.axis,
            eps=eps,
            activation=problems.activation_named(activation),
            residual=residual or None,
            backend=backend,
            cudnn_version=cudnn_version,
        )

    with bnorm.config(threads=threads):
        first, *then = decisions = [
            *map(decide, ("forward", "backward") if op == "train" else [op])
        ]
    if json:
        output.print_json(vars(first) | ({"backward": then[0]} if then else {}))
    else:
        print(*(each.as_text(min(output.width(), 100)) for each in decisions), sep="\n\n")
    if any(each.backend is None for each in decisions):
        raise typer.Exit(1)
