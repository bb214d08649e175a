"""The calls that oneDNN gets wrong, which are then done again by the reference."""

import numpy as np

from bnorm.definition.problem import Problem

# Its error in y grows with the mean in deviations: it is 0.015 at 1e4, and 5.4 at 1e6.
_MOST_OFFSET, _MOST_STORED_OFFSET = 4, 32
# Outside these variances, its sums and products leave float32's range.
_SMALLEST_SPREAD, _LARGEST_SPREAD = 1e-20, 1e20
# It adds a channel's values one by one in float32. On two-valued data, y is off by 3e-5 with 4,096
# of them, by 2e-4 with 16,384, and by 6e-3 with a million.
_MOST_UNCHECKED = 4096


def may_give_nan(problem: Problem, x: np.ndarray, vectors: np.ndarray) -> bool:
    """Its ReLU turns NaN into 0. A batch's statistics show a bad value, and stored ones do not."""
    if not (np.isfinite(vectors).all() and (vectors[1] + np.float32(problem.eps) > 0).all()):
        return True
    return problem.frozen and not np.isfinite([float(x.min()), float(x.max())]).all()


def is_in_range(problem: Problem, mean: np.ndarray, var: np.ndarray) -> bool:
    """Whether float32 arithmetic on such channels keeps y within 1e-4."""
    most = _MOST_STORED_OFFSET if problem.frozen else _MOST_OFFSET
    spread = var.astype(np.float64) + problem.eps
    is_in_range = (spread > _SMALLEST_SPREAD) & (spread < _LARGEST_SPREAD)
    return bool((is_in_range & (np.square(mean, dtype=np.float64) <= most**2 * spread)).all())


def has_right_moments(problem: Problem, x: np.ndarray, mean: np.ndarray, var: np.ndarray) -> bool:
    """Compare its moments of a long channel with float64's. They must be `is_in_range` already."""
    if problem.count <= _MOST_UNCHECKED:
        return True
    x = x.reshape(problem.shape)
    exact_mean = x.sum((0, 2), np.float64) / problem.count
    squares = np.einsum("ijk,ijk->j", x, x, dtype=np.float64, casting="unsafe")
    spread = squares / problem.count - exact_mean**2 + problem.eps
    errors = (
        np.abs(mean - exact_mean) / np.sqrt(spread) + np.abs((var + problem.eps) / spread - 1) / 2
    )
    return bool((errors < 8e-5).all())
