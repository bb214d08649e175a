"""The ways in which PyTorch code writes an add, an activation, or nothing at all."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition.activations import TABLE, Activation
from bnorm.torch import internals


def _forms(name: str) -> Iterator[tuple[Any, bool]]:
    """Each function, method and operator of this name, and whether it works in place."""
    for spelt, in_place in ((name, False), (f"{name}_", True)):
        for home in (torch, F, Tensor, internals.NN_FUNCTIONS, torch.ops.aten):
            if (function := getattr(home, spelt, None)) is not None:
                yield function, in_place
                for overload in ("default", "Tensor"):
                    if hasattr(function, overload):
                        yield getattr(function, overload), in_place


def _activations() -> dict[Any, tuple[str, bool, list[Mapping[str, object]]]]:
    found: dict[Any, tuple[str, bool, list[Mapping[str, object]]]] = {}
    for name, row in TABLE.items():
        for spelling, arguments in row.spellings:
            for function, in_place in _forms(spelling):
                found.setdefault(function, (name, in_place, []))[2].append(arguments)
    return found


ACTIVATIONS = _activations()
_USUAL = {n: Activation(n, row.parameter[1] if row.parameter else 0.0) for n, row in TABLE.items()}

# By whether they work in place. `operator`'s are how `torch.fx` writes them.
ADDS = dict(_forms("add")) | {Tensor.__add__: False, Tensor.__radd__: False, Tensor.__iadd__: True}
ADDS |= {operator.add: False, operator.iadd: True}

# These read the description of a tensor, and neither its values nor its place in the graph.
_METHODS = "size dim ndimension stride numel is_contiguous is_floating_point element_size __len__"
_PROPERTIES = "shape dtype device ndim layout requires_grad is_cpu is_cuda is_nested is_sparse"
METADATA = {getattr(Tensor, name) for name in _METHODS.split()}
METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
METADATA |= {torch.numel, torch.is_floating_point}

# These return the tensor itself if it is as they want it already.
CONVERSIONS = {Tensor.contiguous, Tensor.to, Tensor.float}
DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


def activation(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Activation, bool] | None:
    """What one of `ACTIVATIONS` computes with these arguments, and whether in place."""
    name, in_place, accepted = ACTIVATIONS[func]
    found, parameter = _USUAL[name], TABLE[name].parameter
    if len(args) == 1 and len(kwargs) == ("inplace" in kwargs) and not accepted[0]:  # the usual
        return found, bool(kwargs.get("inplace", in_place))
    given = dict(kwargs)
    if len(args) != 1:
        names = [parameter[0]] if parameter else list(accepted[-1])
        if not 1 < len(args) <= len(names) + 2:
            return None
        given.update(zip([*names, "inplace"], args[1:], strict=False))
    in_place = given.pop("inplace", in_place)
    if parameter and parameter[0] in given:
        value = given.pop(parameter[0])
        if type(value) not in (int, float) or not math.isfinite(value):
            return None
        found = Activation(name, float(value))
    if given and not all(type(value) in (int, float, str) for value in given.values()):
        return None
    return (found, bool(in_place)) if given in accepted else None


def is_plain_add(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if len(args) != 2 or args[0] is args[1]:
        return False
    return not kwargs or (kwargs.keys() == {"alpha"} and kwargs["alpha"] in (1, 1.0))


def drops_nothing(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("training") is False or (
        type(p := kwargs.get("p")) in (int, float) and p == 0
    )
