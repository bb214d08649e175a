"""The modules. Each is a subclass of PyTorch's, so initialisers and optimisers recognise it."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from bnorm.definition.conventions import FROM_CONVENTION
from bnorm.errors import BadValueError
from bnorm.torch.layers import interop, takeover
from bnorm.torch.layers.base import OURS, STOCK, SYNCHRONIZED, Base
from bnorm.torch.layers.reverted import REVERTED


class BatchNorm1d(Base, nn.BatchNorm1d):
    __doc__ = Base.__doc__


class BatchNorm2d(Base, nn.BatchNorm2d):
    __doc__ = Base.__doc__


class BatchNorm3d(Base, nn.BatchNorm3d):
    __doc__ = Base.__doc__


class SyncBatchNorm(Base):
    """Training statistics over all the processes of `process_group`, on CPUs or GPUs.

    It is no subclass of PyTorch's, which DistributedDataParallel refuses on a CPU.
    """

    _may_synchronize = True

    def __init__(
        self,
        num_features: int,
        eps: float = FROM_CONVENTION,
        momentum: float | None = FROM_CONVENTION,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise BadValueError(f"expected at least 2D input (got {input.dim()}D input)")

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: ProcessGroup | None = None
    ) -> nn.Module:
        """Make every BatchNorm of a model take its statistics across processes, in place.

        Args:
            module: Any module.
            process_group: The processes whose batches count as one. By default they are all.

        Returns:
            The module.

        Raises:
            bnorm.Error: If a layer's forward has been replaced. Nothing has then been changed.
        """
        return takeover.synchronize(module, process_group)


# A converted layer keeps its class as a base, so that code which looks for that still finds it.
class SyncBatchNorm1d(SyncBatchNorm, nn.BatchNorm1d):
    pass


class SyncBatchNorm2d(SyncBatchNorm, nn.BatchNorm2d):
    pass


class SyncBatchNorm3d(SyncBatchNorm, nn.BatchNorm3d):
    pass


OURS[nn.BatchNorm1d], SYNCHRONIZED[BatchNorm1d] = BatchNorm1d, SyncBatchNorm1d
OURS[nn.BatchNorm2d], SYNCHRONIZED[BatchNorm2d] = BatchNorm2d, SyncBatchNorm2d
OURS[nn.BatchNorm3d], SYNCHRONIZED[BatchNorm3d] = BatchNorm3d, SyncBatchNorm3d
OURS[nn.SyncBatchNorm] = SyncBatchNorm
STOCK.update({ours: stock for stock, ours in OURS.items()})
STOCK.update(dict.fromkeys(SYNCHRONIZED.values(), nn.SyncBatchNorm))

interop.enter_in_quantization(OURS)
interop.enter_in_quantization(REVERTED)
