"""What `revert` and `from_layer` give where PyTorch's own class would lose an option.

These run PyTorch's operators and follow its rules. They have classes of their own, so that no tool
takes one for the stock module and drops what it adds.
"""

import torch
from torch import Tensor, fx, nn

from bnorm.torch import routes
from bnorm.torch.layers import classes, interop, options
from bnorm.torch.layers.options import WithOptions
from bnorm.torch.ops import indirect, sync
from bnorm.torch.ops.composite import Maybe


class Reverted(WithOptions):
    _bnorm_is_twin = True

    def forward(self, input: Tensor, residual: Maybe = None, *, mask: Maybe = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return interop.as_leaf(self, input, residual, mask)
        request = self._request(input, residual, mask)
        if not torch.compiler.is_compiling() and (measure := routes.measurement.get()):
            return measure(request)
        indirect.check_request(request)
        return indirect.by_stock(request) if request.peers is None else sync.by_formulas(request)

    def __prepare_scriptable__(self) -> None:
        interop.refuse_options(self, "TorchScript")


class RevertedBatchNorm1d(Reverted, nn.BatchNorm1d):
    pass


class RevertedBatchNorm2d(Reverted, nn.BatchNorm2d):
    pass


class RevertedBatchNorm3d(Reverted, nn.BatchNorm3d):
    pass


class RevertedSyncBatchNorm(Reverted, nn.SyncBatchNorm):
    _may_synchronize = True


REVERTED: dict[type, type] = {
    nn.BatchNorm1d: RevertedBatchNorm1d,
    nn.BatchNorm2d: RevertedBatchNorm2d,
    nn.BatchNorm3d: RevertedBatchNorm3d,
    nn.SyncBatchNorm: RevertedSyncBatchNorm,
}


def give_options(stock: nn.Module, given: dict[str, object]) -> None:
    """Give one of PyTorch's own modules the class that has these options, if there are any."""
    if given:
        classes.set_class(stock, REVERTED[classes.class_of(stock)])
        options.living.add(stock)
        for name, value in given.items():
            setattr(stock, name, value)
