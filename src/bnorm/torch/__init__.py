"""BatchNorm for PyTorch: kernels behind its own operator, modules, and tools for a whole model."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bnorm.torch needs PyTorch; install bnorm's torch extra", name="torch"
    ) from error

from bnorm.torch import hooks, migration
from bnorm.torch.conversion import configure, convert, fuse, revert
from bnorm.torch.guards import refuse_to_save
from bnorm.torch.guards.pairs import LayerGuard, Pair
from bnorm.torch.guards.seals import Array, after_call, before_call
from bnorm.torch.guards.states import load_folded
from bnorm.torch.layers import base
from bnorm.torch.layers.functional import batch_norm
from bnorm.torch.layers.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    RevertedSyncBatchNorm,
    SyncBatchNorm,
    SyncBatchNorm1d,
    SyncBatchNorm2d,
    SyncBatchNorm3d,
)
from bnorm.torch.layers.patched import new_patched
from bnorm.torch.override import disable, enable, is_enabled
from bnorm.torch.scopes import accumulate, masked, no_update
from bnorm.torch.tools.comparison import compare
from bnorm.torch.tools.diagnosis import diagnose
from bnorm.torch.tools.folding import fold
from bnorm.torch.tools.porting import from_layer
from bnorm.torch.tools.recalibration import recalibrate
from bnorm.torch.tools.reporting import report

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "SyncBatchNorm",
    "accumulate",
    "batch_norm",
    "compare",
    "configure",
    "convert",
    "diagnose",
    "disable",
    "enable",
    "fold",
    "from_layer",
    "fuse",
    "is_enabled",
    "masked",
    "no_update",
    "recalibrate",
    "report",
    "revert",
]

# These are all that a pickled model can name. It finds them here, wherever their code may move.
for _pickled in (
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
    *(SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d),
    *(RevertedSyncBatchNorm, new_patched),
    *(Pair, LayerGuard, Array, before_call, after_call, load_folded, refuse_to_save),
):
    _pickled.__module__ = __name__

migration.install()
base.trackers.append(hooks.track)
