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


# How far a value that PyTorch saved in each type may lie from the true one, relative to its size.
# That is one spacing of a half type, and 128 of the others, in which PyTorch's own forward adds up.
SLACK = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-16, "float64": 2.0**-45}


def restore(block: Any, mean: Any, invstd: Any, eps: float, weight: Any, slack: float) -> None:
    """Fill the block for a backward from what PyTorch saves, which gives the variance roughly."""
    block[MEAN], block[INVSTD], block[BIAS] = mean, invstd, 0.0
    var = block[INVSTD] ** -2 - eps
    block[VAR] = var * (var > 4 * slack * eps)
    block[WEIGHT] = 1.0 if weight is None else weight


def refine(block: Any, mean: Any, var: Any, eps: float, slack: float) -> None:
    """Put the batch's true moments in the place of saved ones that are roundings of them.

    At an offset of 1e4, a mean in float32 would put dx off by 1e-3. Values that lie further from
    the batch's were given on purpose, and stay. PyTorch takes its variance about its rounded mean,
    so its invstd can also be off by the square of that rounding.
    """
    invstd = (var + eps) ** -0.5
    lost = abs(mean - block[MEAN])
    is_rounded = lost <= slack * abs(mean)
    block[MEAN, is_rounded] = mean[is_rounded]
    is_rounded = abs(invstd - block[INVSTD]) <= (slack + is_rounded * (lost * invstd) ** 2) * invstd
    block[INVSTD, is_rounded] = invstd[is_rounded]
