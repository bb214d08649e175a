"""Rewrite a model so that every runtime reads its BatchNormalization nodes as they were meant."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper, numpy_helper

from bnorm.errors import BadValueError
from bnorm.host import files
from bnorm.onnx import importer, limits, loading, operator


def _bodies(body: Any) -> Iterator[Any]:
    """Yield a graph or a function, and each graph in it."""
    yield body
    for node in body.node:
        for _, graph in loading.subgraphs(node):
            yield from _bodies(graph)


class _Gammas:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._graphs = model, list(_bodies(model.graph))
        self._functions = [body for each in model.functions for body in _bodies(each)]
        nodes = list(loading.all_nodes(model))
        self._users = collections.Counter(name for node in nodes for name in node.input)
        self._users.update(value.name for graph in self._graphs for value in graph.output)
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        taken = {*self._users, *(name for node in nodes for name in node.output)}
        taken |= {v.name for graph in self._graphs for v in (*graph.input, *graph.initializer)}
        self._names = (name for n in itertools.count() if (name := f"fixed_gamma_{n}") not in taken)

    def _in_initializer(self, node: onnx.NodeProto) -> None:
        old, graph = self._tensors[node.input[1]], self._model.graph
        ones = np.ones_like(numpy_helper.to_array(old))
        if self._users[old.name] == 1:
            old.CopyFrom(numpy_helper.from_array(ones, old.name))
            return
        self._users[old.name] -= 1
        node.input[1] = name = next(self._names)
        graph.initializer.append(numpy_helper.from_array(ones, name))
        if self._model.ir_version < 4:  # where every initializer is an input too
            graph.input.append(helper.make_tensor_value_info(name, old.data_type, old.dims))

    def _by_nodes(self, body: Any, index: int) -> None:
        """exp(s - s) has the shape and the type of s, wherever that comes from, in any opset."""
        scale, zeros, ones = body.node[index].input[1], next(self._names), next(self._names)
        body.node[index].input[1] = ones
        body.node.insert(index, helper.make_node("Exp", [zeros], [ones]))
        body.node.insert(index, helper.make_node("Sub", [scale, scale], [zeros]))

    def fix(self) -> None:
        for bodies, sees_initializers in (self._graphs, True), (self._functions, False):
            for body in reversed(bodies):
                for index, node in reversed(list(enumerate(body.node))):
                    if operator.has_fixed_gamma(node):
                        operator.unmark(node)
                        if sees_initializers and node.input[1] in self._tensors:
                            self._in_initializer(node)
                        else:
                            self._by_nodes(body, index)


def _mend_spatial(model: onnx.ModelProto) -> None:
    """MXNet wrote `spatial=0` beside one value for each channel, which ONNX Runtime refuses."""
    claims = [
        (node.output[0], attribute)
        for node in filter(operator.is_batch_norm, loading.all_nodes(model))
        for attribute in node.attribute
        if attribute.name == "spatial" and not (attribute.i or attribute.ref_attr_name)
    ]
    found = {node.output: node for node in importer.nodes(model)} if claims else {}
    for output, attribute in claims:
        node = found.get(output)
        if node and node.layer and tuple(node.shape or ())[1:2] == node.layer.running_mean.shape:
            attribute.i = 1


def repair(model: loading.Source, *, fix_gamma: Iterable[str] = ()) -> onnx.ModelProto:
    """Mend the faults that MXNet's exporter leaves in a model.

    Args:
        model: A path or a ModelProto, which is not changed.
        fix_gamma: The names of nodes whose scale becomes ones. It stays as it is for any other
            user.

    Returns:
        A ModelProto that any runtime gets right.

    Raises:
        bnorm.Error: If the model is damaged or past a limit, or `fix_gamma` names no node.
    """
    repaired = loading.load(model)
    with limits.damage_is_an_error():
        _mend_spatial(repaired)
        operator.mark_fixed_gamma(repaired, fix_gamma)
        _Gammas(repaired).fix()
    return repaired


def write(source: str, fix_gamma: Iterable[str], target: str) -> None:
    repaired, path = repair(source, fix_gamma=fix_gamma), Path(target)
    try:
        if path.exists() and any(
            map(path.samefile, {Path(source), *loading.external_files(Path(source))})
        ):
            raise BadValueError(f"{target} is part of the model that is read; name another file")
        files.write_atomically(path, repaired.SerializeToString())
    except OSError as error:
        raise BadValueError(f"cannot write {target}: {error.strerror}") from error
    except EncodeError as error:
        raise BadValueError(
            "the model is larger than the 2 GB of one file; save the result of bnorm.onnx.repair "
            "with onnx.save(..., save_as_external_data=True)"
        ) from error
