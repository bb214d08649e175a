"""Open a model, with its external data."""

import collections
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from bnorm.errors import BadTypeError, BadValueError
from bnorm.host import placeholders
from bnorm.onnx import skimming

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
    """Yield each node as it is written: in the graph, in subgraphs and in functions."""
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


def _location(tensor: onnx.TensorProto) -> onnx.StringStringEntryProto | None:
    return next((entry for entry in tensor.external_data if entry.key == "location"), None)


def external_files(path: Path) -> set[Path]:
    with path.open("rb") as file:
        entries = map(_location, _tensors(skimming.skim(file)[0]))
        return {path.parent / entry.value for entry in entries if entry}


def _read_external(tensor: onnx.TensorProto, source: Path | None) -> None:
    entry = _location(tensor)
    about = f"the data of {tensor.name!r} is in {entry.value if entry else None!r}"
    if source is None or entry is None:
        raise BadValueError(f"{about} and was not loaded; pass the model's path instead")
    try:
        # onnx refuses every link. One that stays inside the folder is harmless. In Hugging Face's
        # cache the model is a link too, and both lead into one other folder.
        folder, real_folder = source.parent.resolve(), source.resolve().parent
        named = Path(os.path.normpath(folder / entry.value))
        path = named.resolve()
        home = next((each for each in (folder, real_folder) if path.is_relative_to(each)), None)
        if home is None or not named.is_relative_to(folder):
            raise ValueError("that is outside the model's folder")
        if not path.is_file():
            raise ValueError(f"there is no such file in {folder}")
        if path.stat().st_nlink > 1:
            raise ValueError(
                "it has several hard links, which onnx refuses. Use a copy of the folder"
            )
        if path.stat().st_size < 1 << 20 and (cause := placeholders.named(path)):
            raise ValueError(cause)
        entry.value = str(path.relative_to(home))
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise BadValueError(f"{about}, which cannot be read: {error}") from error
    try:
        load_external_data_for_tensor(tensor, str(home))
    except (OSError, RuntimeError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise BadValueError(f"{about}, which is truncated or cannot be read: {error}") from error
    tensor.ClearField("data_location")  # onnx does this itself only from 1.23.1 on.
    tensor.ClearField("external_data")


def _behind_parameters(model: onnx.ModelProto) -> set[str]:
    """Return the names that a BatchNormalization's parameters may be computed from."""
    functions = {each.name for each in model.functions}
    makers, waiting, found = collections.defaultdict(list), list[str](), set[str]()
    for node in all_nodes(model):
        for name in node.output:
            makers[name].append(node)
        if node.op_type == "BatchNormalization" or node.op_type in functions:
            waiting += node.input if node.op_type in functions else node.input[1:]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += (each for node in makers[name] for each in node.input)
    return found


def _parsed(path: Path, only_norms: bool) -> onnx.ModelProto:
    if not only_norms:
        return onnx.load(path, "protobuf", load_external_data=False)
    with path.open("rb") as file:
        model, left = skimming.skim(file)
        needed = _behind_parameters(model)
        for tensor in model.graph.initializer:
            if tensor.name in needed and tensor.name in left:
                tensor.raw_data = skimming.read(file, left[tensor.name])
            elif tensor.name not in needed and math.prod(tensor.dims[:64]) * 4 >= skimming.LARGE:
                tensor.ClearField("data_location")
    return model


def _use_default_domain(model: onnx.ModelProto) -> None:
    """It has a second name, which ONNX's own evaluator does not know."""
    imports = (opset for body in (model, *model.functions) for opset in body.opset_import)
    for each in (*all_nodes(model), *imports):
        if each.domain == "ai.onnx":
            each.domain = ""


def load(source: Source, only_norms: bool = False) -> onnx.ModelProto:
    """Return a copy of the model with all its data, or with only that which its BatchNorms need."""
    model, path, name = onnx.ModelProto(), None, "the model"
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        name, path = os.fspath(source), Path(source)
        try:
            if cause := placeholders.named(path):
                raise BadValueError(f"cannot read {name}: {cause}")
            model = _parsed(path, only_norms)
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
    _use_default_domain(model)
    for tensor in _tensors(model):
        if uses_external_data(tensor):
            _read_external(tensor, path)
    return model
