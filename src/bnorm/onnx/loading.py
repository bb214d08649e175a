"""Open a model, with its external data."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from bnorm.errors import BadTypeError, BadValueError

Source = str | os.PathLike[str] | onnx.ModelProto


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for attribute in node.attribute:
        graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
        yield from ((attribute.name, graph) for graph in graphs)


def _within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for _, graph in subgraphs(node):
            yield from _within(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Each node as it is written: in the graph, in subgraphs and in functions."""
    for body in (model.graph, *model.functions):
        yield from _within(body.node)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [model.graph]
    for node in all_nodes(model):
        graphs += (graph for _, graph in subgraphs(node))
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)


def _read_external(tensor: onnx.TensorProto, folder: Path | None) -> None:
    entry = next((entry for entry in tensor.external_data if entry.key == "location"), None)
    about = f"the data of {tensor.name!r} is in {entry.value if entry else None!r}"
    if folder is None or entry is None:
        raise BadValueError(f"{about} and was not loaded; pass the model's path instead")
    try:
        # onnx refuses every link. One that stays inside the folder is harmless.
        path = (folder / entry.value).resolve()
        if not path.is_relative_to(folder):
            raise ValueError("that is outside the model's folder")
        if not path.is_file():
            raise ValueError(f"there is no such file in {folder}")
        entry.value = str(path.relative_to(folder))
        load_external_data_for_tensor(tensor, str(folder))
    except (OSError, RuntimeError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise BadValueError(f"{about}, which is truncated or cannot be read: {error}") from error


def load(source: Source) -> onnx.ModelProto:
    """A copy of the model that holds all its data."""
    model, folder, name = onnx.ModelProto(), None, "the model"
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        name, folder = os.fspath(source), Path(source).parent.resolve()
        try:
            model = onnx.load(source, "protobuf", load_external_data=False)
        except OSError as error:
            raise BadValueError(f"cannot read {name}: {error.strerror}") from error
        except (DecodeError, UnicodeDecodeError) as error:
            raise BadValueError(f"{name} is truncated, or is not an ONNX model") from error
    else:
        raise BadTypeError(f"model is of type {type(source).__name__}; pass a path or a ModelProto")

    if not model.opset_import and model.ir_version in (1, 2):  # from before opsets were named
        model.opset_import.add(domain="", version=1)
    if not model.HasField("graph") or not model.opset_import:
        raise BadValueError(
            f"{name} has no graph or no opset: it is truncated, or is not an ONNX model"
        )
    for tensor in _tensors(model):
        if uses_external_data(tensor):
            _read_external(tensor, folder)
    return model
