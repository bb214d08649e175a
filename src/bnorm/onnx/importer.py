"""Find a model's BatchNormalization nodes, and make a layer of each."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import onnx

from bnorm.errors import BadValueError
from bnorm.layer import BatchNorm
from bnorm.onnx import limits, loading, operator, shapes
from bnorm.onnx.constants import RunTimeValueError
from bnorm.onnx.scopes import Scope


class Node(NamedTuple):
    name: str
    output: str
    shape: list[int | str] | None  # of X, with the names of dimensions that are not fixed
    dtype: str | None
    meaning: operator.Meaning
    layer: BatchNorm | None
    unresolved: str | None  # why there is no layer


class Layers(dict[str, BatchNorm]):
    """Layers by their node's first output. `unresolved` says why any other node has none."""

    unresolved: dict[str, str]


def _describe(scope: Scope, name: str) -> tuple[list[int | str] | None, str | None]:
    kind = scope.tensor_type(name)
    if kind is None or not kind.elem_type:
        return None, None
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
        for d in kind.shape.dim
    ]
    if kind.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise BadValueError(f"{name!r} has the element type {kind.elem_type}, which is unknown")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return dims if kind.HasField("shape") else None, dtype


def _node(scope: Scope, node: onnx.NodeProto, taken: set[str]) -> Node:
    meaning = operator.Meaning.of(node, scope.opsets.get("", 1), scope.linked)
    name, output = scope.path + operator.name_of(node), scope.public_name(node.output[0])
    if output in taken:  # two branches may use one name
        output = scope.path + node.output[0]
    shape, dtype = _describe(scope, node.input[0])
    values, described = [], (name, output, shape, dtype, meaning)
    for role, source in zip(operator.INPUTS, node.input[1:], strict=True):
        try:
            values.append(scope.constant(source))
        except RunTimeValueError as error:
            return Node(*described, None, f"its {role} is known only at run time: {error}")
        scope.budget.spend(values[-1].size, source)
    return Node(*described, operator.build_layer(name, meaning, values, shape), None)


def _lacks_shapes(model: onnx.ModelProto) -> bool:
    declared = {value.name for value in model.graph.input}
    norms = filter(operator.is_batch_norm, loading.all_nodes(model))
    return any(not declared.issuperset(node.input[:1]) for node in norms)


def nodes(
    source: loading.Source, fix_gamma: Iterable[str] = (), only_norms: bool = False
) -> list[Node]:
    model = loading.load(source, only_norms)
    with limits.damage_is_an_error():
        limits.check_expansion(model)
        # A layer depends on its input's shape only where it may be flat and per-activation.
        is_old = any(not each.domain and each.version < 9 for each in model.opset_import)
        if (is_old or not only_norms) and _lacks_shapes(model):
            model = shapes.inferred(model)
        operator.mark_fixed_gamma(model, fix_gamma)
        found, taken = [], set[str]()
        for scope, node in Scope.of(model).walk():
            if operator.is_batch_norm(node):
                found.append(_node(scope, node, taken))
                taken.add(found[-1].output)
        return found


def layers(model: loading.Source, *, fix_gamma: Iterable[str] = ()) -> Layers:
    """Make a layer of each BatchNormalization node in a model.

    Args:
        model: A path or a ModelProto.
        fix_gamma: The names of nodes whose scale is to act as 1, which MXNet's exporter fails to
            record.

    Returns:
        A dict from each node's first output to a `bnorm.BatchNorm` in the node's mode. A node whose
        parameters are known only at run time is in its `unresolved`, with a warning.

    Raises:
        bnorm.Error: If the model is damaged or past a limit, or `fix_gamma` names no node.
    """
    result = as_layers(nodes(model, fix_gamma))
    if result.unresolved:
        reasons = "; ".join(f"{output!r}: {why}" for output, why in result.unresolved.items())
        warnings.warn(f"no layer could be made for {reasons}", RuntimeWarning, stacklevel=2)
    return result


def as_layers(found: list[Node]) -> Layers:
    result = Layers({node.output: node.layer for node in found if node.layer is not None})
    result.unresolved = {node.output: node.unresolved for node in found if node.unresolved}
    return result
