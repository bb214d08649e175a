"""The two ways to compute a BatchNorm's result again from x, under `recompute=True`."""

from typing import NamedTuple

import torch
from torch import Tensor

from bnorm.arrays import reuse
from bnorm.call import stages
from bnorm.call.context import Context
from bnorm.definition.activations import Activation
from bnorm.torch import internals
from bnorm.torch.ops import decomposition
from bnorm.torch.request import Maybe, Request

# Rounding commutes with these, so the kernel's result has the bits that PyTorch's function gave.
_EXACT = (None, Activation("relu"), Activation("relu6"))
# On these the operator saves the mean and invstd. What it saves elsewhere is not documented.
_SAVES_INVSTD = ("cpu", "cuda")


def _finish(z: Tensor, residual: Maybe, activation: Activation | None) -> Tensor:
    return decomposition.finish(z if residual is None else z.add_(residual), None, activation)


class ByKernels(NamedTuple):
    context: Context

    @property
    def has_activation(self) -> bool:
        return self.context.call.problem.activation is not None

    def rebuild(self, x: Tensor, residual: Maybe, activation: Activation | None) -> Tensor:
        context = self.context
        with reuse.suspended():
            # In a half type, PyTorch's add took a z that had been rounded.
            if activation in _EXACT and (residual is None or x.itemsize >= 4):
                return stages.apply(
                    context, x, residual, activation or context.call.problem.activation
                )
            return _finish(stages.apply(context, x, None, None), residual, activation)


class ByPyTorch:
    """It has copies of the small tensors, since stock lets a bias or a statistic change later."""

    has_activation = False

    def __init__(self, request: Request, z: Tensor) -> None:
        x, *given, _ = request.inputs
        weight, bias, mean, var = (t if t is None else t.detach().clone() for t in given)
        eps, self._measures = request.options.eps, request.running is not None
        if self._measures and x.device.type in _SAVES_INVSTD:
            mean, invstd = internals.saved_statistics(z.grad_fn)
            # The operator multiplies by weight / sqrt(var + eps), which so has the same bits.
            wide = torch.promote_types(x.dtype, torch.float32)
            mean, invstd, bias = (
                mean.to(wide),
                invstd.to(wide),
                bias if bias is None else bias.to(wide),
            )
            weight = invstd if weight is None else invstd * weight
            var, eps, self._measures = torch.zeros_like(invstd), 1.0, False
        self._vectors, self._eps = (weight, bias, mean, var), eps

    def rebuild(self, x: Tensor, residual: Maybe, activation: Activation | None) -> Tensor:
        uses_cudnn = torch.backends.cudnn.enabled
        z = torch.batch_norm(x, *self._vectors, self._measures, 0.0, self._eps, uses_cudnn)
        return _finish(z, residual, activation)


Origin = ByKernels | ByPyTorch
