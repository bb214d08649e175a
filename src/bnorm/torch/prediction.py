"""What will fuse in a model that has not run yet, by `torch.fx` on a copy. For `report` alone."""

import contextlib
import copy
import inspect
import io
import random
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnorm.torch import conversion, internals
from bnorm.torch.fusion import habits, spellings
from bnorm.torch.modules import Base

Outcome = tuple[str | None, str | None]  # what is fused, or why nothing is
NOT_CALLED = "it has not been called yet"


class _Tracer(fx.Tracer):
    """Notes which layer each BatchNorm's node belongs to."""

    def __init__(self, opaque: tuple[Any, ...]) -> None:
        super().__init__(autowrap_functions=opaque)
        self.layers: dict[fx.Node, str] = {}

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        if conversion.is_layer(module):
            return isinstance(module, Base) or not isinstance(module, internals.BatchNormBase)
        if any(map(conversion.is_layer, module.modules())):
            return False
        # One with no parameters may be an activation, whose function is what counts.
        has_parameters = next(module.parameters(), None) is not None
        return has_parameters or type(module).__module__.endswith(("pooling", "upsampling"))

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_module(module, forward, args, kwargs)
        if isinstance(result, fx.Proxy) and result.node.op == "call_module":
            path = str(result.node.target)
            if conversion.is_layer(self.root.get_submodule(path)):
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
        if function in spellings.DROPOUTS and spellings.drops_nothing(user.kwargs):
            return _first_use(user)
        if function is not getattr and function not in spellings.METADATA:
            return user
    return None


def _outcomes(tracer: _Tracer) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    for node, path in tracer.layers.items():
        user, added, activation = _first_use(node), False, None
        if user and _function(user) in spellings.ADDS and len(user.all_input_nodes) == 2:
            first: Any = user.args[0]
            if first is not node and first in tracer.layers and _first_use(first) is user:
                found.setdefault(path, (None, f"its output goes to {habits.ANOTHER_LAYER}"))
                continue
            if spellings.is_plain_add(user.args, user.kwargs):
                user, added = _first_use(user), True
        if user and _function(user) in spellings.ACTIVATIONS:
            activation = spellings.activation(_function(user), user.args, user.kwargs)
        if fused := habits.describe(added, activation[0].name if activation else None):
            found[path] = fused, None
        elif user is not None and user.op != "output":
            found.setdefault(path, (None, f"its output goes to {user.name}"))
    return found


def _helpers(module: nn.Module) -> tuple[Any, ...]:
    """The global functions that the forwards name."""
    forwards = {inspect.unwrap(type(each).forward) for each in module.modules()}
    named = (each.__globals__.get(name) for each in forwards for name in each.__code__.co_names)
    return tuple(filter(inspect.isfunction, named))


def _visit(module: nn.Module, prefix: str, found: dict[str, Outcome]) -> None:
    """Trace the whole; failing that, without entering helpers; failing that, each child."""
    if not any(map(conversion.is_layer, module.modules())):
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
    """By the name of each layer that the trace could follow."""
    found: dict[str, Outcome] = {}
    dice = random.getstate(), np.random.get_state()
    with (
        contextlib.suppress(Exception),  # a model that cannot be copied gets no prediction
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
    ):
        double = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        for module in double.modules():
            internals.drop_hooks(module)
        _visit(double, "", found)
    random.setstate(dice[0])
    np.random.set_state(dice[1])
    return found
