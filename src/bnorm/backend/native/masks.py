"""A mask as the kernels read it: sixteen bytes for each vector of x, wherever that starts.

Along a plane, the kernels read the mask's own bytes. A row of channels-last data is true or false
as a whole, and reads the matching half of `FLAGS`. Any other tile gets a byte for each value of x.
"""

import numpy as np

from bnorm.backend.native.job import LANES, SAMPLES, Tiling
from bnorm.definition.problem import Problem

FLAGS = np.repeat([False, True], LANES)
_SPREAD = (np.arange(SAMPLES) + 0.5) / SAMPLES


def is_by_row(tiling: Tiling) -> bool:
    return tiling.inner == 1 and tiling.fold == 1


def pitch(tiling: Tiling) -> int:
    return tiling.inner if tiling.planar or is_by_row(tiling) else tiling.channels * tiling.inner


def padded(mask: np.ndarray, problem: Problem, tiling: Tiling) -> np.ndarray:
    room = np.empty(problem.outer * pitch(tiling) + LANES, bool)
    room[:-LANES].reshape(problem.outer, -1, problem.inner)[...] = mask.reshape(
        problem.outer, 1, -1
    )
    return room


def samples(mask: np.ndarray, problem: Problem, counts: np.ndarray) -> np.ndarray:
    """Return the places of some true values of each ghost batch's first channel, or -1 for none."""
    true = mask.nonzero()[0]
    if not len(true):
        return np.full((len(counts), SAMPLES), -1)
    ranks = (counts.cumsum() - counts)[:, None] + counts[:, None] * _SPREAD
    row, column = np.divmod(true.take(ranks.astype(np.int64), mode="clip"), problem.inner)
    places = row % problem.ghost_rows * (problem.channels * problem.inner) + column
    places[counts == 0] = -1
    return places
