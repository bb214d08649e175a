"""Masks, ghost batches and renormalization. Each changes which statistics a value is given.

A mask says which positions count. `ghost` cuts the batch into ghost batches, each with its own
statistics. Renormalization turns xhat into xhat * r + d, which is only another weight and bias.
"""

import numbers
from typing import Any, NamedTuple

from bnorm.arrays.base import Array
from bnorm.errors import BadTypeError, BadValueError


class BatchOptions(NamedTuple):
    mask: Array = None
    ghost: int | None = None
    renorm: Any = None  # the stored mean and variance, rmax and dmax


def check_ghost(ghost: object) -> int | None:
    if ghost is None:
        return None
    if isinstance(ghost, bool) or not isinstance(ghost, numbers.Integral):
        raise BadTypeError(f"ghost is {ghost!r}; use a number of samples, such as 32")
    if int(ghost) < 1:
        raise BadValueError(f"ghost is {ghost}; use at least 1 sample")
    return int(ghost)


def check_limits(renorm: object) -> tuple[float, float] | None:
    if renorm is None:
        return None
    advice = f"renorm is {renorm!r}; use (rmax, dmax) with rmax >= 1 and dmax >= 0, such as (3, 5)"
    if not (isinstance(renorm, tuple | list) and len(renorm) == 2):
        raise BadTypeError(advice)
    if not all(isinstance(each, numbers.Real) and not isinstance(each, bool) for each in renorm):
        raise BadTypeError(advice)
    if not (renorm[0] >= 1 and renorm[1] >= 0):
        raise BadValueError(advice)
    return float(renorm[0]), float(renorm[1])


def of(mask: Array, ghost: object = None, renorm: Any = None) -> BatchOptions | None:
    if mask is None and ghost is None and renorm is None:
        return None
    return BatchOptions(mask, check_ghost(ghost), renorm)


def corrections(mean: Any, var: Any, eps: float, renorm: Any) -> tuple[Any, Any]:
    """Return r and d, for arrays or tensors. Backward takes them as constants."""
    stored_mean, stored_var, rmax, dmax = renorm
    sigma = (stored_var + eps) ** 0.5
    r, d = (var + eps) ** 0.5 / sigma, (mean - stored_mean) / sigma
    return r.clip(1 / rmax, rmax), d.clip(-dmax, dmax)
