"""`bnorm onnx`."""

import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import typer

import bnorm
from bnorm.cli import output, problems
from bnorm.errors import Error

if TYPE_CHECKING:
    from bnorm.onnx.importer import Node


class Row(NamedTuple):
    name: str
    output: str
    shape: list[int | str] | None
    dtype: str | None
    eps: float
    training: bool
    backend: str | None
    rejected: dict[str, list[str]]
    notes: list[str]


def _row(node: "Node", device: str) -> Row:
    layer, meaning = node.layer, node.meaning
    notes = [node.unresolved] if node.unresolved else []
    channels = layer.running_var.shape if layer else (1,)
    if layer is not None:
        var = layer.running_var
        for fault, bad in (("negative", var < 0), ("non-finite", ~np.isfinite(var))):
            if bad.any():
                notes.append(
                    f"the stored variance is {fault} in {bad.sum()} of {bad.size} channels"
                )
    if node.shape is None or node.dtype is None:
        notes.append("the input is not described; judged as one float32 sample")
    # A dimension that is not fixed counts as 1.
    shape = [n if isinstance(n, int) else 1 for n in node.shape or (1, *channels)]
    shape = [*shape, 1] if len(shape) == 1 else shape
    try:
        decision = bnorm.explain(
            shape,
            True,
            True,
            op="forward" if meaning.training else "infer",
            axis=tuple(range(1, 1 + len(channels))),
            eps=meaning.eps,
            dtype=node.dtype,
            device=device,
        )
        verdict = decision.backend, decision.rejected
    except Error as error:
        notes.append(str(error))
        verdict = None, {}
    return Row(
        node.name,
        node.output,
        node.shape,
        node.dtype,
        meaning.eps,
        meaning.training,
        *verdict,
        notes,
    )


def onnx(
    model: Annotated[str, typer.Argument(help="An .onnx file.")],
    device: problems.Device = "cpu",
    fix_gamma: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Its scale is to be 1. Repeatable.")
    ] = None,
    target: Annotated[
        str | None, typer.Option("--output", metavar="FILE", help="Write the repaired model.")
    ] = None,
    json: output.Json = False,
) -> None:
    """List a model's BatchNormalization nodes, with the back end that each would get."""
    try:
        from bnorm.onnx import importer, repairs
    except ModuleNotFoundError as error:
        raise Error(str(error)) from error
    if fix_gamma and target is None:
        raise Error("--fix-gamma writes a new model; name its file with --output")
    with bnorm.config(autotune=False):
        is_prediction = bnorm.explain((0, 1), device=device).prediction
        rows = [_row(node, device) for node in importer.nodes(model)]
    if target is not None:
        repairs.write(model, fix_gamma or (), target)
        print(f"Wrote {output.as_text(target)}", file=sys.stderr)
    if json:
        output.print_json({"prediction": is_prediction, "nodes": rows})
        return
    if not rows:
        print(f"{model} has no BatchNormalization node.")
        return
    if is_prediction:
        print("This is a prediction: it assumes that cuDNN and Triton are installed.\n")

    # What is said against a back end for every node is said once, below the table.
    common = {
        name: why
        for name, why in rows[0].rejected.items()
        if all(r.rejected.get(name) == why for r in rows)
    }

    def against(rejected: dict[str, list[str]]) -> list[str]:
        return [f"not {name}: {'; '.join(reasons)}" for name, reasons in rejected.items()]

    output.print_table(
        ("node", "shape", "dtype", "eps", "mode", "back end", "notes"),
        (
            (
                row.name,
                "x".join(map(str, row.shape or "?")),
                row.dtype or "?",
                f"{row.eps:g}",
                "training" if row.training else "inference",
                row.backend or "none",
                ". ".join(
                    row.notes + against({k: v for k, v in row.rejected.items() if k not in common})
                ),
            )
            for row in rows
        ),
    )
    if common:
        print("\nFor every node:", *map(output.as_text, against(common)), sep="\n  ")
