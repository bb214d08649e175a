"""The block of per-channel values that forward leaves for backward, on every back end alike.

It is float64, with one row for each name below. Weight and bias are copied in, so gradients use
the values at forward time even if an optimiser has moved on.
"""

from typing import Any

MEAN, VAR, INVSTD, WEIGHT, BIAS = range(5)
ROWS = 5


def fill(block: Any, mean: Any, var: Any, eps: float, weight: Any, bias: Any) -> None:
    block[MEAN], block[VAR] = mean, var
    block[INVSTD] = 1 / (block[VAR] + eps) ** 0.5
    block[WEIGHT] = 1.0 if weight is None else weight
    block[BIAS] = 0.0 if bias is None else bias
