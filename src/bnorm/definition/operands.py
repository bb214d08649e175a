"""The records in which a call travels. A new option is a field here, not an argument everywhere."""

from typing import NamedTuple

from bnorm.arrays.base import Array
from bnorm.definition.activations import Spelled
from bnorm.definition.layout import Axis
from bnorm.definition.variations import Variation


class Inputs(NamedTuple):
    """The arrays of a forward. Without `mean` and `var` it uses the batch's."""

    x: Array
    weight: Array = None
    bias: Array = None
    mean: Array = None
    var: Array = None
    residual: Array = None


class Options(NamedTuple):
    """The rest of a forward's arguments, as the caller wrote them."""

    axis: Axis = 1
    eps: float = 1e-5
    activation: Spelled = None
    backend: str | None = None
    variation: Variation | None = None


class Upstream(NamedTuple):
    """The arrays that a backward kernel reads."""

    x: Array
    dy: Array
    residual: Array  # only with an activation. If the problem is `gated`, this is the gate
    stats: Array
    workspace: Array = None  # what the same back end's forward returned
    joined: "Sums | None" = None  # for the stage "input"
    mask: Array = None


class Sums(NamedTuple):
    """Over the batches of all processes. Both are blocks, since a GPU is not asked for a count."""

    sums: Array  # of g and of g * xhat
    values: Array  # their count, as one number

    @property
    def means(self) -> Array:
        return self.sums / self.values


class Running(NamedTuple):
    """Dense running statistics, for a kernel that moves them itself."""

    mean: Array
    var: Array
    counter: Array  # int64, or None
    dtype: str
    share: float | None  # None for a plain average, by the counter
    unbiased: bool
    skip_nonfinite: bool = False


class Wanted(NamedTuple):
    """What a backward is asked for."""

    needs: frozenset[str] | None = None
    accumulate: frozenset[str] | bool = False
    gated: bool = False
    stage: str | None = None


class Grads(NamedTuple):
    """Gradients, or the arrays that are to receive them."""

    x: Array = None
    weight: Array = None
    bias: Array = None
    residual: Array = None
