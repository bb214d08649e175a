"""`enable`, which puts bnorm's CPU kernels behind PyTorch's own BatchNorm operator.

The model, the autograd graph and the saved tensors stay PyTorch's. `general` serves any call in
Python, and `calls` has PyTorch's rules for what a call returns. In front of those stands machine
code for repeated calls, which `registration` sets up where it can. `tally` counts what each did.

Changing PyTorch's table while another thread computes can crash the process. So the kernels are
registered once and for good, and from then on a flag is the switch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from bnorm.torch.override import general, registration

Result = TypeVar("Result")


class _Switch(AbstractContextManager[None]):
    """It has switched already. As a `with` block, it switches back at the end."""

    def __init__(self, is_on: bool) -> None:
        self._before, general.is_on.value = general.is_on.value, is_on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        general.is_on.value = self._before


def enable() -> AbstractContextManager[None]:
    """Run PyTorch's BatchNorm and InstanceNorm on bnorm's CPU kernels, in the whole process.

    No model changes, and results differ from PyTorch's only in speed and accuracy. Make the first
    call before other threads compute. `BNORM_ENABLE=1` makes it at `import torch`.

    Returns:
        A context manager, which restores the earlier state if it is used as a `with` block.
    """
    registration.register()
    return _Switch(True)


def disable() -> AbstractContextManager[None]:
    """Give BatchNorm back to PyTorch's kernels, in the whole process.

    Returns:
        A context manager, which restores the earlier state if it is used as a `with` block.
    """
    return _Switch(False)


def is_enabled() -> bool:
    """Return whether `enable` is in force."""
    return bool(general.is_on.value)


def without_it(function: Callable[..., Result], *arguments: object) -> Result:
    """Call the stock side of a measurement."""
    with disable():
        return function(*arguments)
