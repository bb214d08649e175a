"""Each option of a layer, defined once, and the record in which a layer holds their values.

A new option is a row of `LayerOptions`, its meaning in `request.build_request`, and a keyword in
the public signatures. The constructors, assignment, `configure`, `repr`, `revert` and the hooks all
read the rows.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np

from bnorm.definition import activations, batching, conventions
from bnorm.errors import BadTypeError, BadValueError

_WORDS = {"true": True, "1": True, "false": False, "0": False}


def _flag(value: object, name: str) -> bool:
    """MXNet writes its settings as strings, and Python would take "False" for true."""
    if value is None or (isinstance(value, int | np.bool_) and value in (0, 1)):
        return bool(value)
    if isinstance(value, str) and (word := value.strip().lower()) in _WORDS:
        return _WORDS[word]
    kind = BadValueError if isinstance(value, str | int) else BadTypeError
    raise kind(f"{name} is {value!r}; use True or False")


def _activation(value: object, name: str) -> object:
    activations.parse(value)
    return value


def _axis(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise BadTypeError(f"axis is {value!r}; use one integer")
    return int(value)


class Option(NamedTuple):
    """How an option is checked, and which layers can have it."""

    check: Callable[[Any, str], object]  # It takes a value and the name, and gives what is kept.
    is_safe_rule: bool = False  # It is on by default in a layer that the user makes.
    needs_running_stats: bool = False
    works_with_sync: bool = True
    works_when_patched: bool = True  # It needs no say in what a forward does around `batch_norm`.


class LayerOptions(NamedTuple):
    """It is immutable, and is part of the signature of a layer's call."""

    # The rows. The default of each is the value that gives PyTorch's behaviour.
    activation: Annotated[activations.Spelled, Option(_activation, works_when_patched=False)] = None
    axis: Annotated[int, Option(_axis, works_when_patched=False)] = 1
    convention: Annotated[
        str, Option(lambda value, _: conventions.named(value).name, works_when_patched=False)
    ] = "torch"
    frozen: Annotated[bool, Option(_flag, needs_running_stats=True)] = False
    fix_gamma: Annotated[bool, Option(_flag, works_when_patched=False)] = False
    skip_nonfinite: Annotated[bool, Option(_flag, is_safe_rule=True)] = False
    update_once: Annotated[bool, Option(_flag, is_safe_rule=True)] = False
    ghost: Annotated[
        int | None, Option(lambda value, _: batching.check_ghost(value), works_with_sync=False)
    ] = None
    renorm: Annotated[
        tuple[float, float] | None,
        Option(
            lambda value, _: batching.check_limits(value),
            needs_running_stats=True,
            works_with_sync=False,
        ),
    ] = None

    # What else a call depends on.
    torch_compatible: bool = True  # The layer was PyTorch's, and keeps PyTorch's rules.
    uses_aten: bool = False  # It has been reverted, and runs PyTorch's operators.
    synchronizes: bool = False  # It takes its statistics across its `process_group`.
    has_more_inputs: bool = False  # It has been given a residual or a mask.
    assigned: tuple[str, ...] = ()  # A patched layer shows only these options as attributes.
    scope: Any = None  # It takes the layer's calls while a block of `scopes` is open.

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from the defaults of this kind of layer."""
        usual = PYTORCH if self.torch_compatible else OWN
        return {n: getattr(self, n) for n in OPTIONS if getattr(self, n) != getattr(usual, n)}

    def beyond_pytorch(self) -> dict[str, Any]:
        """Return what was asked for and PyTorch's module lacks, which no tool may drop."""
        asked = {n: value for n, value in self.changed().items() if value != getattr(PYTORCH, n)}
        return asked | {"has_more_inputs": True} if self.has_more_inputs else asked


OPTIONS: dict[str, Option] = {
    name: kind.__metadata__[0]
    for name, kind in LayerOptions.__annotations__.items()
    if hasattr(kind, "__metadata__")
}
PYTORCH = LayerOptions()
_SAFE_RULES: dict[str, Any] = {name: True for name, row in OPTIONS.items() if row.is_safe_rule}
OWN = LayerOptions(torch_compatible=False, **_SAFE_RULES)


def checked(given: Mapping[str, object]) -> dict[str, Any]:
    """Return the values to keep for these options, or raise if one is bad."""
    return {name: OPTIONS[name].check(value, name) for name, value in given.items()}


def switched_on(values: Mapping[str, object]) -> list[str]:
    return [name for name, value in values.items() if value != getattr(PYTORCH, name)]
