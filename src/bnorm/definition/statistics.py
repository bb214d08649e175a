"""The block of per-channel values that forward leaves for backward, on every back end alike.

It is float64, with one row for each name below. Weight and bias are copied in, so gradients use
the values at forward time even if an optimiser has moved on.

With batch options, a head comes first: those rows and `COUNT` for the whole batch, and then the
four of `RENORM`. A section for each ghost batch follows, with the weight and bias that took effect.
"""

from typing import Any

MEAN, VAR, INVSTD, WEIGHT, BIAS = range(5)
ROWS = 5
COUNT, SECTION, HEAD = 5, 6, 10
RENORM = slice(SECTION, HEAD)


def fill(block: Any, mean: Any, var: Any, eps: float, weight: Any, bias: Any) -> None:
    block[MEAN], block[VAR] = mean, var
    block[INVSTD] = 1 / (block[VAR] + eps) ** 0.5
    block[WEIGHT] = 1.0 if weight is None else weight
    block[BIAS] = 0.0 if bias is None else bias


def pooled(means: Any, variances: Any, counts: Any) -> tuple[Any, Any]:
    """Return the mean and the biased variance of several batches as one. Each is a row."""
    shares = counts / counts.sum(0).clip(1)
    mean = (shares * means).sum(0)
    # Taking out what the first sum rounded makes a constant channel's variance exactly 0.
    mean += (shares * (means - mean)).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0)
