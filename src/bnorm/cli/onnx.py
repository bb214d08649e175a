"""`bnorm onnx`."""

import collections
import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import typer

import bnorm
from bnorm.cli import output, problems
from bnorm.dispatch.decision import CHOSEN_BY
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
    chosen_by: str | None
    rejected: dict[str, list[str]]
    notes: list[str]


def _row(node: "Node", device: str) -> Row:
    layer, meaning = node.layer, node.meaning
    notes = [node.unresolved] if node.unresolved else []
    if layer is not None:
        var = layer.running_var
        for fault, bad in (("negative", var < 0), ("non-finite", ~np.isfinite(var))):
            if bad.any():
                notes.append(
                    f"the stored variance is {fault} in {bad.sum()} of {bad.size} channels"
                )
    if node.shape is None or node.dtype is None:
        notes.append("the input is not described; judged as one float32 sample")
    try:
        given, op = problems.of_node(node, device), "forward" if meaning.training else "infer"
        decision = bnorm.explain(given.info, True, True, op=op, axis=given.axis, eps=meaning.eps)
        verdict = decision.backend, decision.chosen_by, decision.rejected
    except Error as error:
        notes.append(str(error))
        verdict = None, None, {}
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


def _count(rows: list[Row]) -> str:
    return "1 node" if len(rows) == 1 else f"{len(rows)} nodes"


def _print_nodes(rows: list[Row]) -> None:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.backend, row.chosen_by, row.dtype, row.eps, row.training].append(row)
    for (backend, chosen_by, dtype, eps, training), members in groups.items():
        kind = f"{dtype or 'unknown type'}, eps {eps:g}, {'training' if training else 'inference'}"
        verdict = f"{backend}, {CHOSEN_BY[chosen_by]}" if chosen_by else "no back end"
        output.say(f"{_count(members)} ({kind}): {verdict}.", later="  ")
        shapes = ["x".join(map(output.as_text, row.shape or "?")) for row in members]
        room = max(map(len, shapes))
        for shape, row in zip(shapes, members, strict=True):
            print(f"  {shape:<{room}}  {output.as_text(row.name)}")
            for note in row.notes:
                output.say(f"{note}.", "    note: ", "      ")
        print()


def _print_reasons(rows: list[Row]) -> None:
    """Each reason stands once, with the back ends and the number of nodes that it holds for."""
    nodes = collections.defaultdict[str, dict[int, Row]](dict)
    backends = collections.defaultdict[str, dict[str, None]](dict)
    for row in rows:
        for backend, reasons in row.rejected.items():
            for reason in reasons:
                nodes[reason][id(row)], backends[reason][backend] = row, None
    if nodes:
        print("Why no other back end:")
    for reason, members in nodes.items():
        scope = "" if len(members) == len(rows) else f", for {_count([*members.values()])}"
        output.say(f"not {' or '.join(backends[reason])}{scope}: {reason}", "  ", "    ")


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
    """Show the back end of each BatchNormalization node in a model."""
    if fix_gamma and target is None:
        raise Error("--fix-gamma writes a new model; name its file with --output")
    with bnorm.config(autotune=False):
        is_prediction = bnorm.explain((0, 1), device=device).prediction
        rows = [_row(node, device) for node in problems.onnx_nodes(model)]
    if target is not None:
        from bnorm.onnx import repairs

        repairs.write(model, fix_gamma or (), target)
        print(f"Wrote {output.as_text(target)}", file=sys.stderr)
    if json:
        output.print_json({"prediction": is_prediction, "nodes": rows})
        return
    if not rows:
        output.say(f"{model} has no BatchNormalization node.")
        return
    if is_prediction:
        print("This is a prediction: it assumes that cuDNN and Triton are installed.\n")
    _print_nodes(rows)
    _print_reasons(rows)
    print()
    output.say(
        "The choice applies where bnorm runs the node, as in bnorm.onnx.Evaluator. Other runtimes "
        "use their own code."
    )
