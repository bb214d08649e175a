"""What is known of a model's values before it runs: their types, and which are constant."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from bnorm.errors import BadValueError
from bnorm.onnx import constants, limits, loading, operator
from bnorm.onnx.constants import RunTimeValueError

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")

Place = tuple["Scope", str]


def _opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {opset.domain: opset.version for opset in proto.opset_import}


@dataclass(eq=False)
class Scope:
    """A graph, a subgraph, or the body of one call of a function."""

    functions: Mapping[limits.Key, onnx.FunctionProto]
    budget: limits.Budget
    body: onnx.GraphProto | onnx.FunctionProto
    opsets: dict[str, int]
    path: str = ""
    parent: "Scope | None" = None
    call: onnx.NodeProto | None = None
    linked: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        body, call = self.body, self.call
        self._nodes = list(body.node)
        self._sources: dict[str, Any] = {name: n for n in self._nodes for name in n.output}
        described = list(body.value_info)
        if isinstance(body, onnx.GraphProto):
            described += [*body.input, *body.output]
            self._sources |= dict.fromkeys(value.name for value in body.input)
            self._sources |= {tensor.name: tensor for tensor in body.initializer}
            self._sources |= {tensor.values.name: tensor for tensor in body.sparse_initializer}
        self._types = {value.name: value.type.tensor_type for value in described}
        # What the caller calls a function's inputs and outputs.
        self._inputs = dict(zip(body.input, call.input, strict=False)) if call else {}
        self._outputs = dict(zip(body.output, call.output, strict=False)) if call else {}
        self._known: dict[str, np.ndarray | str] = {}  # a value, or why there is none
        self._bodies: dict[int, Scope] = {}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Scope":
        return cls(limits.functions(model), limits.Budget(model), model.graph, _opsets(model))

    def _outside(self, name: str) -> str | None:
        if name in self._sources or self.parent is None:
            return None
        return self._inputs.get(name) if self.call else name

    def public_name(self, output: str) -> str:
        if self.call is None or self.parent is None:
            return output
        outer = self._outputs.get(output)
        return self.parent.public_name(outer) if outer else self.path + output

    def tensor_type(self, name: str) -> onnx.TypeProto.Tensor | None:
        if self.parent and (outer := self._outside(name)):
            return self.parent.tensor_type(outer)
        return self._types.get(name)

    def _needs(self, name: str) -> list[Place]:
        """Return the values that this one is made from."""
        if self.parent and (outer := self._outside(name)):
            return [(self.parent, outer)]
        node = self._sources.get(name)
        if not isinstance(node, onnx.NodeProto):
            return []
        if body := self._called(node):
            return [(body, str(body.body.output[list(node.output).index(name)]))]
        return [(self, each) for each in node.input if each]

    def _make(self, name: str, needs: list[Place]) -> Mapping[str, np.ndarray | str]:
        source, given = self._sources.get(name), [scope._known[each] for scope, each in needs]
        if needs and needs[0][0] is not self:
            return {name: given[0]}
        if source is None:
            return {name: f"it depends on the input {name!r}"}
        if not isinstance(source, onnx.NodeProto):
            return {name: constants.array(source, self.budget)}
        if source.op_type.startswith(_RANDOM) or any(loading.subgraphs(source)):
            return {name: f"it depends on a {source.op_type} node"}
        feeds = {}
        for (_, each), value in zip(needs, given, strict=True):
            if isinstance(value, str):
                return {name: value}
            feeds[each] = value
        attributes = operator.attributes(source, self.linked)
        try:
            return constants.evaluate(source, attributes, feeds, self.opsets, self.budget)
        except RunTimeValueError as error:
            return {name: str(error)}

    def constant(self, name: str) -> np.ndarray:
        """Return an initializer, or the result of nodes with constant inputs. Each is made once."""
        waiting, begun = [(self, name)], set[Place]()
        while waiting:
            place = scope, each = waiting[-1]
            if each in scope._known:
                waiting.pop()
                continue
            needs = scope._needs(each)
            missing = [(other, need) for other, need in needs if need not in other._known]
            if not missing:
                scope._known.update(scope._make(each, needs))
            elif place in begun:
                raise BadValueError(f"the value {each!r} depends on itself")
            begun.add(place)
            waiting += missing
        if isinstance(value := self._known[name], str):
            raise RunTimeValueError(value)
        return value

    def _within(self, body: Any, name: str, **changes: Any) -> "Scope":
        path = f"{self.path}{name}/"
        # Each call of a function gets its own tables and its own path, so those count as values.
        self.budget.spend(len(path) + 8 * (len(body.input) + len(body.value_info)), name)
        return replace(self, body=body, path=path, parent=self, **changes)

    def _called(self, node: onnx.NodeProto) -> "Scope | None":
        function = self.functions.get(limits.called(node))
        if function is not None and id(node) not in self._bodies:
            defaults = {
                a.name: onnx.helper.get_attribute_value(a) for a in function.attribute_proto
            }
            self._bodies[id(node)] = self._within(
                function,
                operator.name_of(node),
                opsets=self.opsets | _opsets(function),
                call=node,
                linked=defaults | operator.attributes(node, self.linked),
            )
        return self._bodies.get(id(node))

    def walk(self) -> Iterator[tuple["Scope", onnx.NodeProto]]:
        """Yield every node, with the nodes of a function once for each call."""
        for node in self._nodes:
            yield self, node
            for attribute, graph in loading.subgraphs(node):
                name = f"{operator.name_of(node)}/{attribute}"
                yield from self._within(graph, name, call=None).walk()
            if body := self._called(node):
                yield from body.walk()
