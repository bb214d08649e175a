"""Whether a gradient that reaches a node is held by nothing else, and so may be written over.

A hook that keeps it adds only a Python reference, and the references that the engine itself holds
vary with the versions of Python and PyTorch. So they are counted once, on a spare gradient.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import internals

# A smaller gradient's new lines cost less than counting its holders.
_FROM_BYTES = 1 << 17
_when_spare: tuple[int, int] | None = None


def is_spare(gradient: Any, is_probe: bool = False) -> bool:
    """Call this first thing in `backward`, on its argument."""
    global _when_spare
    if not is_probe and (
        type(gradient) is not Tensor
        or gradient.layout != torch.strided
        or gradient.nbytes < _FROM_BYTES
        or not gradient.is_cpu  # another stream may still be reading it
    ):
        return False
    if sys.gettrace() or sys.getprofile():  # a debugger holds references of its own
        return False
    holders = sys.getrefcount(gradient), internals.holders(gradient)
    if is_probe:
        _when_spare = holders
    elif _when_spare is None:
        _count_holders()
    return holders == _when_spare and internals.owns_its_memory(gradient)


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        is_spare(dy, is_probe=True)


def _count_holders() -> None:
    with internals.unobserved():
        y = internals.direct_apply(_Probe)(torch.ones(2, device="cpu", requires_grad=True))
        y.neg().backward(torch.ones_like(y))  # `neg` saves nothing, and makes a new gradient
