"""What cuDNN can be given, and in which shape. None of it needs the library or a GPU."""

from typing import NamedTuple

import numpy as np

from bnorm.backend.cudnn import api
from bnorm.definition.problem import Problem

# Past these, cuDNN has answered NOT_SUPPORTED to PyTorch's and Paddle's users.
_MOST_BATCH_TRAINING, _MOST_BATCH_INFERENCE = 880_801, 65_535
_MOST_VALUES = 2**31 - 2
# From this batch size on, PaddlePaddle stops using cuDNN.
_MOST_BATCH_PER_ACTIVATION = 10_240


class Shape(NamedTuple):
    order: int
    dims: tuple[int, int, int, int]
    mode: int


def shape(problem: Problem) -> Shape:
    """Choose the mode and dimensions. SPATIAL_PERSISTENT can overflow silently, and is not used."""
    outer, channels, inner = problem.shape
    if inner > 1:
        return Shape(api.NCHW, (outer, channels, inner, 1), api.SPATIAL)
    # Channels-last keeps its own batch. With the planes folded in, it would pass the limit.
    batch = problem.batch or outer
    if batch < outer:
        return Shape(api.NHWC, (batch, channels, outer // batch, 1), api.SPATIAL)
    mode = api.PER_ACTIVATION if outer < _MOST_BATCH_PER_ACTIVATION else api.SPATIAL
    return Shape(api.NCHW, (outer, channels, 1, 1), mode)


def min_epsilon(version: api.Version) -> float:
    """Return `CUDNN_BN_MIN_EPSILON`, which is a macro and so cannot be read from the library."""
    return 1e-5 if version < (7, 5, 0) else 0.0


def unsupported_reasons(problem: Problem, version: api.Version) -> list[str]:
    found = []
    # Compared as float32, because that is how ONNX writes 1e-5, and it falls just short.
    if np.float32(min(problem.eps, 1.0)) < np.float32(minimum := min_epsilon(version)):
        found.append(
            f"eps is {problem.eps:g}; "
            f"cuDNN {'.'.join(map(str, version))} needs at least {minimum:g}"
        )
    most = _MOST_BATCH_INFERENCE if problem.frozen else _MOST_BATCH_TRAINING
    if (batch := shape(problem).dims[0]) > most:
        found.append(
            f"the batch is {batch}; it takes up to {most} "
            f"with {'stored' if problem.frozen else 'batch'} statistics"
        )
    trains_a_matrix = shape(problem).dims[2] == 1 and not problem.frozen
    if trains_a_matrix and batch >= _MOST_BATCH_PER_ACTIVATION and problem.dtype != "float64":
        found.append(
            f"x is a matrix of {batch} rows; it trains on fewer than "
            f"{_MOST_BATCH_PER_ACTIVATION}, except in float64, which nothing else serves"
        )
    if problem.size > _MOST_VALUES:
        found.append(f"x has {problem.size} values; it takes fewer than {_MOST_VALUES + 1}")
    if problem.count == 1 and not problem.frozen:
        found.append("each channel has 1 value; it divides by one less than that")
    if problem.op == "backward" and "x" not in problem.needs:
        found.append("the gradient of x is not needed; it always writes one")
    return found
