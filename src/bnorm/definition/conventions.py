"""How each framework keeps its running statistics. The NumPy layer and the modules share this."""

import numbers
from typing import Any, NamedTuple

from bnorm.errors import BadTypeError, BadValueError


class Convention(NamedTuple):
    name: str
    eps: float
    momentum: float
    momentum_weights_batch: bool  # otherwise it weights the old value
    unbiased: bool
    axis: int
    names: tuple[str, str, str, str]  # of the weight, bias, running mean and running variance

    def translate(self, momentum: float | None, source: "Convention") -> float | None:
        if momentum is None or self.momentum_weights_batch == source.momentum_weights_batch:
            return momentum
        return round(1 - momentum, 15)


_MOVING = ("gamma", "beta", "moving_mean", "moving_var")
_RUNNING = ("gamma", "beta", "running_mean", "running_var")
CONVENTIONS = {
    convention.name: convention
    for convention in (
        Convention("torch", 1e-5, 0.1, True, True, 1, ("weight", "bias", *_RUNNING[2:])),
        Convention("mxnet", 1e-3, 0.9, False, False, 1, _MOVING),
        Convention("gluon", 1e-5, 0.9, False, False, 1, _RUNNING),
        Convention("dl4j", 1e-5, 0.9, False, False, 1, ("gamma", "beta", "mean", "var")),
        Convention("keras", 1e-3, 0.99, False, False, -1, (*_MOVING[:3], "moving_variance")),
        Convention("flax", 1e-5, 0.99, False, False, -1, ("scale", "bias", "mean", "var")),
        Convention("onnx", 1e-5, 0.9, False, False, 1, ("scale", "B", "input_mean", "input_var")),
    )
}


class _FromConvention:
    def __repr__(self) -> str:
        return "<the convention's>"


# The default of an argument for which None has a meaning of its own.
FROM_CONVENTION: Any = _FromConvention()


def named(name: object) -> Convention:
    convention = CONVENTIONS.get(name.strip().lower()) if isinstance(name, str) else None
    if convention is None:
        raise BadValueError(f"convention is {name!r}; use one of {', '.join(CONVENTIONS)}")
    return convention


def flag(value: Any, name: str) -> Any:
    """MXNet writes its settings as strings, and Python would take "False" for true."""
    if not isinstance(value, str):
        return value
    if (word := value.strip().lower()) not in ("true", "1", "false", "0", ""):
        raise BadValueError(f"{name} is {value!r}; use True or False")
    return word in ("true", "1")


def check_momentum(momentum: object) -> float | None:
    advice = f"momentum is {momentum!r}; use a number from 0 to 1, or None for a plain average"
    if momentum is None:
        return None
    if isinstance(momentum, bool) or not isinstance(momentum, numbers.Real):
        raise BadTypeError(advice)
    if not 0 <= float(momentum) <= 1:
        raise BadValueError(advice)
    return float(momentum)
