"""Predict for `report` what will fuse in a model that has not run, by tracing a copy with fx."""

import contextlib
import copy
import inspect
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnorm.torch import internals
from bnorm.torch.fusion import aliases, records
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.layers.patched import Patched
from bnorm.torch.layers.swap import is_layer


class Outcome(NamedTuple):
    fused: str | None = None
    reason: str | None = None  # Why nothing is fused.


class _Tracer(fx.Tracer):
    """A tracer that notes which layer each BatchNorm's node belongs to."""

    def __init__(self, opaque: tuple[Callable[..., object], ...]) -> None:
        super().__init__(autowrap_functions=opaque)
        self.layers: dict[fx.Node, str] = {}

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        if is_layer(module):
            return isinstance(module, BatchNorm) or not isinstance(module, internals.BatchNormBase)
        if any(map(is_layer, module.modules())):
            return False
        # One with no parameters may be an activation, whose function is what counts.
        has_parameters = next(module.parameters(), None) is not None
        return has_parameters or type(module).__module__.endswith(("pooling", "upsampling"))

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_module(module, forward, args, kwargs)
        if isinstance(result, fx.Proxy) and result.node.op == "call_module":
            path = str(result.node.target)
            if is_layer(self.root.get_submodule(path)):
                self.layers[result.node] = path
        return result

    def create_node(self, kind: str, target: Any, *rest: Any, **keywords: Any) -> fx.Node:
        node = super().create_node(kind, target, *rest, **keywords)
        if target is F.batch_norm:
            self.layers[node] = self.scope.module_path
        return node


def _function(node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def _first_use(value: fx.Node) -> fx.Node | None:
    for user in sorted(value.users):
        function = _function(user)
        if function in aliases.DROPOUTS and aliases.drops_nothing(user.kwargs):
            return _first_use(user)
        if function is not getattr and function not in aliases.METADATA:
            return user
    return None


def _outcomes(tracer: _Tracer) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    for node, path in tracer.layers.items():
        if (user := _first_use(node)) is None or user.op == "output":
            continue
        function, spelled = _function(user), None
        if function in aliases.ACTIVATIONS:
            spelled = aliases.activation(function, user.args, user.kwargs)
        if spelled is not None:
            found[path] = Outcome(fused=spelled.activation.name)
        else:
            name = getattr(function, "__name__", user.name)
            found.setdefault(path, Outcome(reason=records.reason_for_use(name)))
    return found


def _helpers(module: nn.Module) -> tuple[Callable[..., object], ...]:
    """Return the global functions that the forwards name."""
    forwards = {inspect.unwrap(type(each).forward) for each in module.modules()}
    named = (each.__globals__.get(name) for each in forwards for name in each.__code__.co_names)
    return tuple(filter(inspect.isfunction, named))


def _visit(module: nn.Module, prefix: str, found: dict[str, Outcome]) -> None:
    """Trace the whole module. If that fails, try without entering helpers, and then each child."""
    if not any(map(is_layer, module.modules())):
        return
    for is_retry in False, True:
        with contextlib.suppress(Exception):  # the user's code, given stand-ins for tensors
            tracer = _Tracer(_helpers(module) if is_retry else ())
            tracer.trace(module)
            for path, outcome in _outcomes(tracer).items():
                found[f"{prefix}{path}".rstrip(".")] = outcome
            return
    for name, child in module.named_children():
        _visit(child, f"{prefix}{name}.", found)


def predict(model: nn.Module) -> dict[str, Outcome]:
    """Return the outcome of each layer that the trace could follow, by the layer's name."""
    found: dict[str, Outcome] = {}
    with (
        contextlib.suppress(Exception),  # a model that cannot be copied gets no prediction
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        internals.same_random_state(),
    ):
        stand_in = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        for module in stand_in.modules():
            internals.remove_forward_hooks(module)
            if isinstance(module, internals.BatchNormBase):  # The trace knows no shapes.
                internals.accept_any_rank(module)
            if isinstance(module, Patched):  # Its own forward is traced, whatever its options.
                vars(module).pop("_bnorm_options", None)
        _visit(stand_in, "", found)
    return found
