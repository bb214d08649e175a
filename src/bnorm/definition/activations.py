"""The table of activations. To add one, add a row here and a formula to each family of kernels."""

import math
import numbers
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bnorm.errors import BadTypeError, BadValueError

# What a caller may write: None, a name, or a name with its parameter.
Spelled = str | tuple[str, float] | None

# A formula takes its functions from its first argument: this for arrays, or the module `torch`.
NUMPY = SimpleNamespace(
    where=np.where,
    exp=np.exp,
    sigmoid=lambda z: 1 / (1 + np.exp(-z)),
    erfc=np.vectorize(math.erfc, otypes=[float]),
)


class Row(NamedTuple):
    """The definition of one activation. `p` is its parameter, and `value` must keep NaN."""

    value: Callable[[Any, Any, float], Any]  # (functions, z, p) -> y
    gradient: Callable[[Any, Any, Any, float], Any]  # (functions, z, dy, p) -> dz
    # PyTorch's functions for it, each with the arguments that it must be given. The first is the
    # one in `torch.nn.functional` that bnorm calls.
    aliases: tuple[tuple[str, Mapping[str, object]], ...]
    parameter: tuple[str, float] | None = None  # PyTorch's name for it, and the default
    gradient_from_y: bool = False  # y may stand for z in `gradient`, however y was rounded
    is_smooth: bool = False  # Its gradient has no jump.


def _normal_cdf(f: Any, z: Any) -> Any:
    return f.erfc(-z / math.sqrt(2)) / 2


def _normal_density(f: Any, z: Any) -> Any:
    return f.exp(-z * z / 2) / math.sqrt(2 * math.pi)


TABLE = {
    "relu": Row(
        lambda f, z, p: f.where(z <= 0, 0, z),
        lambda f, z, dy, p: f.where(z <= 0, 0, dy),
        (("relu", {}),),
        gradient_from_y=True,
    ),
    "relu6": Row(
        lambda f, z, p: z.clip(0, 6),
        lambda f, z, dy, p: f.where((z <= 0) | (z >= 6), 0, dy),
        (("relu6", {}), ("hardtanh", {"min_val": 0, "max_val": 6})),
    ),
    "silu": Row(
        lambda f, z, p: z * f.sigmoid(z),
        lambda f, z, dy, p: dy * (s := f.sigmoid(z)) * (1 + z * (1 - s)),
        (("silu", {}),),
        is_smooth=True,
    ),
    "leaky_relu": Row(
        lambda f, z, p: f.where(z < 0, z * p, z),
        lambda f, z, dy, p: f.where(z <= 0, dy * p, dy),
        (("leaky_relu", {}),),
        parameter=("negative_slope", 0.01),
    ),
    "hardswish": Row(
        lambda f, z, p: z * (z / 6 + 0.5).clip(0, 1),
        lambda f, z, dy, p: f.where(z <= -3, 0, f.where(z >= 3, dy, dy * (z / 3 + 0.5))),
        (("hardswish", {}),),
    ),
    "gelu": Row(
        lambda f, z, p: z * _normal_cdf(f, z),
        lambda f, z, dy, p: dy * (_normal_cdf(f, z) + z * _normal_density(f, z)),
        (("gelu", {}), ("gelu", {"approximate": "none"})),
        is_smooth=True,
    ),
}


class Activation(NamedTuple):
    """A row of the table, with a value for its parameter."""

    name: str
    parameter: float = 0.0

    def value(self, z: Any, functions: Any = NUMPY) -> Any:
        return TABLE[self.name].value(functions, z, self.parameter)

    def gradient(self, z: Any, dy: Any, functions: Any = NUMPY) -> Any:
        return TABLE[self.name].gradient(functions, z, dy, self.parameter)


def parse(spelled: object) -> Activation | None:
    if spelled is None or isinstance(spelled, Activation):
        return spelled
    name, *given = spelled if isinstance(spelled, tuple) and len(spelled) == 2 else (spelled,)
    if not isinstance(name, str) or name not in TABLE:
        kind = BadValueError if isinstance(name, str) else BadTypeError
        raise kind(f"activation is {spelled!r}; use None, {', '.join(map(repr, TABLE))}")
    parameter = TABLE[name].parameter
    if not given:
        return Activation(name) if parameter is None else Activation(name, parameter[1])
    if parameter is None:
        raise BadValueError(f"activation is {spelled!r}, but {name} has no parameter")
    advice = f"activation is {spelled!r}; use a finite number, as in {(name, parameter[1])}"
    if isinstance(given[0], bool) or not isinstance(given[0], numbers.Real):
        raise BadTypeError(advice)
    if not -math.inf < float(given[0]) < math.inf:
        raise BadValueError(advice)
    return Activation(name, float(given[0]))
