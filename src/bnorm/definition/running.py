"""The update of the running statistics. The layer, the modules and the native kernel all run this.

It is plain arithmetic, so it takes numbers, arrays or tensors, which should be float64.
"""

from typing import Any

from bnorm.definition.conventions import Convention
from bnorm.errors import BadValueError


def share(rule: Convention, momentum: float | None, updates_so_far: Any) -> Any:
    """The weight of the newest batch. No momentum means a plain average."""
    if momentum is None:
        return 1 / (updates_so_far + 1)
    return momentum if rule.momentum_weights_batch else 1 - momentum


def correction(rule: Convention, count: int) -> float:
    """What the batch's biased variance is multiplied by before it is stored."""
    if not rule.unbiased:
        return 1.0
    if count == 1:
        raise BadValueError(
            f"Expected more than 1 value per channel when training: the {rule.name} convention "
            "stores an unbiased variance. Use a larger batch, or the stored statistics"
        )
    return count / (count - 1)


def moved(
    old_mean: Any, old_var: Any, mean: Any, var: Any, share: Any, correction: Any
) -> tuple[Any, Any]:
    keep = 1 - share
    return old_mean * keep + mean * share, old_var * keep + var * correction * share
