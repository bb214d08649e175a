"""Batch normalization with one definition on every back end."""

from bnorm.checkpoints.reading import read
from bnorm.dispatch.cache import cache_info
from bnorm.dispatch.decision import Decision
from bnorm.errors import Error, UnsupportedError
from bnorm.functional import Grads, Saved, backward, forward, infer
from bnorm.host.release import VERSION
from bnorm.inspection import backends, cudnn_min_epsilon, explain
from bnorm.layer import BatchNorm
from bnorm.settings import config

__version__ = VERSION
__all__ = [
    "BatchNorm",
    "Decision",
    "Error",
    "Grads",
    "Saved",
    "UnsupportedError",
    "backends",
    "backward",
    "cache_info",
    "config",
    "cudnn_min_epsilon",
    "explain",
    "forward",
    "infer",
    "read",
]
