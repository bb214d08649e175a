"""`no_update`, `masked` and `accumulate`, which work on any model and leave no trace.

`blocks` says how a block reaches the layers, and `accumulation` pools their moments.
"""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from bnorm.errors import BadTypeError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import modules_of
from bnorm.torch.scopes import blocks
from bnorm.torch.scopes.accumulation import Accumulate


def why_out_of_reach(module: nn.Module) -> str | None:
    """Return why no block can take this module's calls, if it has a BatchNorm's statistics."""
    if swap.is_batch_norm(module):
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        return "it is lazy, and not built yet" if any(map(nn.parameter.is_lazy, tensors)) else None
    if isinstance(module, internals.InstanceNormBase) or swap.is_layer(module):
        return None
    if internals.is_scripted(module):
        kind = str(getattr(module, "original_name", None) or internals.traced_name(module))
        has_statistics = hasattr(module, "running_mean") and "InstanceNorm" not in kind
        return "it is scripted" if has_statistics or "BatchNorm" in kind else None
    has_statistics = {"running_mean", "num_batches_tracked"} <= internals.buffers(module).keys()
    return "it is not one of PyTorch's BatchNorms, nor a subclass" if has_statistics else None


@contextlib.contextmanager
def _on(model: nn.Module, block: blocks.Block) -> Iterator[None]:
    modules_of(model, may_be_in_a_block=True)
    for name, module in model.named_modules():
        reason = why_out_of_reach(module)
        if swap.is_batch_norm(module):
            reason = reason or swap.obstacle(module)
        elif isinstance(module, internals.BatchNormBase) and block.mask is not None:
            reason = "it is folded"
        if reason:
            raise UnsupportedError(f"{block.title} cannot reach {name or 'the model'!r}: {reason}")
    names = {each: name for name, each in model.named_modules() if swap.is_batch_norm(each)}
    with blocks.entered(block, names):
        yield


@contextlib.contextmanager
def no_update(model: nn.Module) -> Iterator[None]:
    """In this block, BatchNorms in training mode use their batch and store nothing.

    Args:
        model: Any module, converted or not.

    Raises:
        bnorm.Error: On entry, if a layer is out of reach, as a scripted one is.
    """
    with _on(model, blocks.NoUpdate()):
        yield


@contextlib.contextmanager
def masked(
    model: nn.Module, mask: Tensor | Callable[[str, Tensor], Tensor | None]
) -> Iterator[None]:
    """In this block, every BatchNorm counts only the true positions, and gives 0 at the others.

    Args:
        model: Any module, converted or not.
        mask: Booleans in the shape of the layers' input without its channel axis, or a function
            of a layer's name and its input that returns such a mask or None.

    Raises:
        bnorm.Error: On entry, if a layer is out of reach. In a forward, if a mask does not fit.
    """
    if not (isinstance(mask, Tensor) or callable(mask)):
        raise BadTypeError(
            f"mask is of type {type(mask).__name__}; pass a tensor of booleans, or a function of a "
            "layer's name and its input"
        )
    with _on(model, blocks.Masked(mask if callable(mask) else lambda name, x: mask)):
        yield


@contextlib.contextmanager
def accumulate(model: nn.Module) -> Iterator[None]:
    """All the training forwards in this block move the running statistics once, at its end.

    Each forward still normalizes by its own batch. The update is by their pooled moments. If the
    block raises, nothing is stored.

    Args:
        model: Any module, converted or not.

    Raises:
        bnorm.Error: On entry, if a layer is out of reach, as a scripted one is.
    """
    with _on(model, block := Accumulate()):
        yield
    block.finish()
