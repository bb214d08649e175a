"""The ways in which PyTorch code writes an add, an activation, or nothing at all."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition.activations import TABLE, Activation, parse
from bnorm.torch import internals


def _forms(name: str) -> Iterator[tuple[object, bool]]:
    """Yield each function, method and operator of this name, and whether it works in place."""
    for spelt, in_place in ((name, False), (f"{name}_", True)):
        for home in (torch, F, Tensor, internals.NN_FUNCTIONS, torch.ops.aten):
            if (function := getattr(home, spelt, None)) is not None:
                yield function, in_place
                for overload in ("default", "Tensor"):
                    if hasattr(function, overload):
                        yield getattr(function, overload), in_place


class _Alias(NamedTuple):
    usual: Activation  # It has PyTorch's default for any parameter.
    in_place: bool
    accepted: list[Mapping[str, object]]  # Each set of other arguments that makes it ours.


def _activations() -> dict[Any, _Alias]:
    found: dict[object, _Alias] = {}
    for name, row in TABLE.items():
        usual = parse(name)
        assert usual is not None
        for spelt, arguments in row.aliases:
            for function, in_place in _forms(spelt):
                alias = found.setdefault(function, _Alias(usual, in_place, []))
                alias.accepted.append(arguments)
    return found


ACTIVATIONS = _activations()

# The adds, each with whether it works in place. `operator`'s are how `torch.fx` writes them.
ADDS = dict(_forms("add")) | {Tensor.__add__: False, Tensor.__radd__: False, Tensor.__iadd__: True}
ADDS |= {operator.add: False, operator.iadd: True}

# These read the description of a tensor, and neither its values nor its place in the graph.
_METHODS = (
    *("size", "dim", "ndimension", "stride", "numel", "__len__"),
    *("is_contiguous", "is_floating_point", "is_complex", "element_size"),
)
_PROPERTIES = (
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf"),
    *("is_cpu", "is_cuda", "is_nested", "is_sparse", *internals.PRIVATE_METADATA),
)
METADATA = {getattr(Tensor, name) for name in _METHODS}
METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}
METADATA |= {torch.numel, torch.is_floating_point}

# These return the tensor itself if it is as they want it already.
CONVERSIONS = {Tensor.contiguous, Tensor.to, Tensor.float}
DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


class Activating(NamedTuple):
    """One call of an activation."""

    activation: Activation
    in_place: bool
    apply: Callable[[Tensor], Tensor]  # PyTorch's function, without the Python around it.


def _activating(activation: Activation, in_place: bool) -> Activating:
    name, arguments = TABLE[activation.name].aliases[0]
    if parameter := TABLE[activation.name].parameter:
        keyword, _ = parameter
        arguments = {keyword: activation.parameter}
    name = f"{name}_" if in_place else name
    function = getattr(internals.NN_FUNCTIONS, name, None) or getattr(torch, name)
    return Activating(activation, in_place, functools.partial(function, **arguments))


_known: dict[object, Activating] = {}
_MOST_KNOWN = 1024  # An activation's slope may be drawn anew for each call.


def activation(
    function: object, args: Sequence[Any], kwargs: Mapping[str, object]
) -> Activating | None:
    """Return what one of `ACTIVATIONS` computes with these arguments, if bnorm has that."""
    key = function, *args[1:], *kwargs.items()
    try:
        return _known[key]
    except (KeyError, TypeError):  # Those that are kept hold only numbers and strings.
        found = _recognized(function, args, kwargs)
    if found and len(_known) < _MOST_KNOWN:
        _known[key] = found
    return found


def _recognized(
    function: object, args: Sequence[Any], kwargs: Mapping[str, object]
) -> Activating | None:
    found, in_place, accepted = ACTIVATIONS[function]
    parameter, _ = TABLE[found.name].parameter or (None, None)
    names = [*([parameter] if parameter else accepted[-1]), "inplace"]
    if not 1 <= len(args) <= 1 + len(names):
        return None
    given = {**kwargs, **dict(zip(names, args[1:], strict=False))}
    in_place = given.pop("inplace", in_place)
    if not all(type(value) in (int, float, str) for value in given.values()):
        return None
    if not isinstance(in_place, int):
        return None
    if parameter in given:
        value = given.pop(parameter)
        if isinstance(value, str) or not math.isfinite(value):
            return None
        found = Activation(found.name, float(value))
    return _activating(found, bool(in_place)) if given in accepted else None


def is_plain_add(args: Sequence[object], kwargs: Mapping[str, Any]) -> bool:
    if len(args) != 2 or args[0] is args[1]:
        return False
    return not kwargs or (kwargs.keys() == {"alpha"} and kwargs["alpha"] in (1, 1.0))


def drops_nothing(kwargs: Mapping[str, object]) -> bool:
    return kwargs.get("training") is False or (
        type(p := kwargs.get("p")) in (int, float) and p == 0
    )
