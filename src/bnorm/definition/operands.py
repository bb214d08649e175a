"""The records in which a call travels. A new option is a field here, not an argument everywhere."""

from typing import NamedTuple

from bnorm.arrays.base import Array
from bnorm.definition import running
from bnorm.definition.activations import Spelled
from bnorm.definition.batching import BatchOptions
from bnorm.definition.conventions import Convention
from bnorm.definition.layout import Axis


class Inputs(NamedTuple):
    """The arrays of a forward. Without `mean` and `var` it uses the batch's."""

    x: Array
    weight: Array = None
    bias: Array = None
    mean: Array = None
    var: Array = None
    residual: Array = None

    @property
    def per_channel(self) -> tuple[Array, Array, Array, Array]:
        return self.weight, self.bias, self.mean, self.var


class Options(NamedTuple):
    """The rest of a forward's arguments, as the caller wrote them."""

    axis: Axis = 1
    eps: float = 1e-5
    activation: Spelled = None
    backend: str | None = None
    batch_options: BatchOptions | None = None


class BackwardInputs(NamedTuple):
    """The arrays that a backward kernel reads."""

    x: Array
    dy: Array
    residual: Array  # Only an activation needs it. If the problem is `gated`, this is the gate.
    stats: Array
    workspace: Array = None  # what the same back end's forward returned
    joined: "Sums | None" = None  # for the stage "input"
    mask: Array = None


class Sums(NamedTuple):
    """The sums over all processes' batches. The count is an array, so that it can stay on a GPU."""

    sums: Array  # of g and of g * xhat
    values: Array  # their count, as one number

    @property
    def means(self) -> Array:
        return self.sums / self.values


class RunningStats(NamedTuple):
    """The running statistics of a call that uses its batch's own, and the rule for their update."""

    rule: Convention
    mean: Array = None  # None if there is nothing to update
    var: Array = None
    counter: Array = None
    momentum: float | None = 0.0
    skip_nonfinite: bool = False

    @property
    def factor(self) -> float | None:
        """Return the weight of the newest batch, or None for a plain average by the counter."""
        if self.momentum is None:
            return 0.0 if self.counter is None else None  # PyTorch's rule without a counter is 0.
        return running.factor(self.rule, self.momentum, None)


class GradientMask(NamedTuple):
    """What a backward is asked for."""

    needs: frozenset[str] | None = None
    accumulate: frozenset[str] | bool = False
    gated: bool = False
    stage: str | None = None
    saved_as: str | None = None  # See `Problem`.


class Grads(NamedTuple):
    """Gradients, or the arrays that are to receive them."""

    x: Array = None
    weight: Array = None
    bias: Array = None
    residual: Array = None
