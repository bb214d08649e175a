"""The update of the running statistics. The layer and the modules share these formulas.

It is plain arithmetic, so it takes numbers, arrays or tensors, which should be float64.
"""

from typing import Any

from bnorm.definition.conventions import Convention
from bnorm.errors import BadValueError


def factor(rule: Convention, momentum: float | None, updates_so_far: Any) -> Any:
    """Return the weight that the newest batch gets. No momentum means a plain average."""
    if momentum is None:
        return 1 / (updates_so_far + 1)
    return momentum if rule.momentum_weights_batch else 1 - momentum


def correction(rule: Convention, count: int) -> float:
    """Return the factor that turns the batch's biased variance into the one that is stored."""
    if not rule.unbiased:
        return 1.0
    if count == 1:
        raise BadValueError(
            f"Expected more than 1 value per channel when training: the {rule.name} convention "
            "stores an unbiased variance. Use a larger batch, or the stored statistics"
        )
    return count / (count - 1)


def updated(
    old_mean: Any, old_var: Any, mean: Any, var: Any, factor: Any, correction: Any
) -> tuple[Any, Any]:
    keep = 1 - factor
    return old_mean * keep + mean * factor, old_var * keep + var * correction * factor
