"""BatchNorm for PyTorch: modules, and functions that put them into an existing model."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bnorm.torch needs PyTorch; install bnorm's torch extra", name="torch"
    ) from error

from bnorm.torch.comparison import compare
from bnorm.torch.conversion import convert, fuse, revert
from bnorm.torch.folding import fold
from bnorm.torch.functional import batch_norm
from bnorm.torch.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from bnorm.torch.porting import from_layer
from bnorm.torch.recalibration import recalibrate
from bnorm.torch.reporting import report

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "compare",
    "convert",
    "fold",
    "from_layer",
    "fuse",
    "recalibrate",
    "report",
    "revert",
]
