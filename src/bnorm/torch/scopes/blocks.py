"""A block, and the scope by which a layer hands its calls to the blocks that are open on it.

The state lies on the layer. A context variable or a function mode would not reach a checkpoint's
second forward, nor the threads of autograd and DataParallel.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bnorm.definition import batching
from bnorm.definition.operands import RunningStats
from bnorm.errors import BadShapeError, BadTypeError, UnsupportedError
from bnorm.host import process
from bnorm.torch import checkpointing, internals
from bnorm.torch.layers.base import Layer, class_of, options_of, set_class
from bnorm.torch.layers.patched import Patched, patched_class
from bnorm.torch.request import Maybe, Request, channels_of

Compute = Callable[[Request], Tensor]


class Block:
    """Of those that are open on a layer, the innermost of the highest rank runs its call."""

    title = ""
    rank = 0
    holds_statistics = False  # No buffer of the layer may move.
    needs_the_call = False  # It cannot serve a training layer that does not call `batch_norm`.
    mask: Callable[[str, Tensor], object] | None = None

    def __init__(self) -> None:
        self.outer_checkpoints = [place for place, _ in internals.open_checkpoints()]
        self.repeating_thread = threading.get_ident() if internals.is_recomputation() else None

    def normalize(self, layer: nn.Module, request: Request, compute: Compute) -> Tensor:
        return compute(request)


def with_scratch(request: Request) -> Request:
    """Return a call that leaves the batch's statistics in new tensors, and updates nothing else.

    It saves the same tensors for backward as the layer's own, which a checkpoint insists on.
    """
    if (running := request.running) is None or running.mean is None or running.var is None:
        return request
    mean, var = torch.zeros_like(running.mean), torch.zeros_like(running.var)
    momentum = 1.0 if running.rule.momentum_weights_batch else 0.0
    return request._replace(running=RunningStats(running.rule, mean, var, None, momentum))


class NoUpdate(Block):
    title, rank, holds_statistics = "no_update", 2, True

    def normalize(self, layer: nn.Module, request: Request, compute: Compute) -> Tensor:
        return compute(with_scratch(request))


class Masked(Block):
    title, needs_the_call = "masked", True

    def __init__(self, mask: Callable[[str, Tensor], object]) -> None:
        super().__init__()
        self.mask = mask


class _Entry(NamedTuple):
    block: Block
    name: str  # The layer has this name in the model that the block was given.


_open = weakref.WeakKeyDictionary[nn.Module, tuple[_Entry, ...]]()
_lock = process.Lock()


def blocks_on(layer: nn.Module) -> list[Block]:
    return [entry.block for entry in _open.get(layer, ())]


class _Replay(checkpointing.Wrapper):
    """It runs a checkpoint's forward again as it first ran, whichever blocks are open by then."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self.held = dict[nn.Module, str]()
        self.masks: dict[nn.Module, list[Maybe]] = {}

    def __call__(self, *args: object, **keywords: object) -> object:
        names = {layer: str(at) for at, layer in enumerate(self.masks)}
        masks = {name: iter(self.masks[layer]) for layer, name in names.items()}
        holding, masking = NoUpdate(), Masked(lambda name, x: next(masks[name]))
        holding.repeating_thread = masking.repeating_thread = threading.get_ident()
        with entered(holding, self.held), entered(masking, names):
            return self.function(*args, **keywords)


def _replays(block: Block) -> Iterator[_Replay]:
    """Yield one for each checkpoint that has begun inside the block."""
    for place, attribute in internals.open_checkpoints():
        if not any(place is outer for outer in block.outer_checkpoints):
            if not hasattr(place, attribute):
                raise UnsupportedError(
                    f"{block.title} cannot follow this kind of checkpoint into its second forward. "
                    "Use torch.utils.checkpoint.checkpoint, or open the block inside the checkpoint"
                )
            yield checkpointing.wrapped(place, attribute, _Replay)


def _checked(mask: object, name: str, x: Tensor, axis: int) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise BadTypeError(f"the mask for {name!r} is of type {kind}; pass a tensor of booleans")
    channels_of(x, axis)
    if mask.shape != (wanted := x.movedim(axis, -1).shape[:-1]):
        raise BadShapeError(
            f"{name!r} needs a mask of shape {tuple(wanted)}, and this has {tuple(mask.shape)}. If "
            "the layers' inputs differ, pass a function that gives each its mask or None, as in "
            "masked(model, lambda name, x: mask[:, ::2] if name == 'second' else mask)"
        )
    return mask.to(x.device)


class Scope:
    """A layer's record holds one while a block is open. A replica shares that of its original."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def _entries(self) -> Sequence[_Entry]:
        entries = _open.get(self.layer, ())
        if internals.is_recomputation():  # The blocks of the first forward have been opened anew.
            entries = tuple(e for e in entries if e.block.repeating_thread == threading.get_ident())
        for block, name in entries:
            for replay in _replays(block) if block.holds_statistics else ():
                replay.held[self.layer] = name
        return entries

    def holds_statistics(self) -> bool:
        return any(block.holds_statistics for block, _ in self._entries())

    def unserved(self, training: bool) -> list[str]:
        """Return the blocks that cannot do without the layer's call of `batch_norm`."""
        blocks = [block for block, _ in self._entries() if block.needs_the_call]
        return [block.title for block in blocks if training or block.mask is not None]

    def _with_mask(self, request: Request, block: Block, name: str) -> Request:
        assert block.mask is not None
        x, options = request.inputs.x, request.options
        mask = block.mask(name, x)
        mask = None if mask is None else _checked(mask, name, x, request.axis)
        for replay in _replays(block):
            replay.masks.setdefault(self.layer, []).append(None if mask is None else mask.clone())
        if mask is None:
            return request
        own, ghost, renorm = options.batch_options or batching.BatchOptions()
        mask = mask if own is None else mask & own
        # PyTorch has no operator for a mask, so a layer that was patched for the block leaves it.
        layer = request.layer._replace(uses_aten=False)
        options = options._replace(batch_options=batching.of(mask, ghost, renorm))
        return request._replace(options=options, layer=layer)

    def normalize(self, request: Request, compute: Compute) -> Tensor:
        request = request._replace(layer=request.layer._replace(scope=None), signature=None)
        inward = self._entries()[::-1]
        if masking := next((entry for entry in inward if entry.block.mask is not None), None):
            request = self._with_mask(request, *masking)
        block = max((entry.block for entry in inward), key=lambda each: each.rank, default=None)
        return block.normalize(self.layer, request, compute) if block else compute(request)


def _enter(layer: nn.Module, entry: _Entry) -> None:
    record = options_of(layer)
    if not isinstance(layer, Layer):  # Its own forward runs, and PyTorch's operator.
        set_class(layer, patched_class(class_of(layer)))
        record = record._replace(uses_aten=True)
    outer = _open.get(record.scope.layer, ()) if record.scope else ()
    _open[layer] = *outer, entry
    vars(layer)["_bnorm_options"] = record._replace(scope=Scope(layer))


def _leave(layer: Layer, entry: _Entry, kind: type) -> None:
    _open[layer] = tuple(each for each in _open[layer] if each is not entry)
    if _open[layer]:
        return
    del _open[layer]
    record = layer._bnorm_options._replace(scope=None)
    if record.uses_aten and isinstance(layer, Patched):
        del vars(layer)["_bnorm_options"]
        set_class(layer, layer._bnorm_original)
        # A wrapper, such as FSDP's, has been made anew.
        is_wrapper = class_of(layer) in kind.__bases__ and not issubclass(kind, Patched)
        layer.__class__ = kind if is_wrapper else type(layer)
    else:
        Layer._bnorm_set(layer, record)


@contextlib.contextmanager
def entered(block: Block, names: Mapping[nn.Module, str]) -> Iterator[None]:
    def locked(step: Callable[..., None], *arguments: object) -> None:
        with _lock:
            step(*arguments)

    with contextlib.ExitStack() as stack:
        for layer, name in names.items():
            leave = functools.partial(
                locked, _leave, layer, entry := _Entry(block, name), type(layer)
            )
            locked(_enter, layer, entry)
            stack.callback(leave)
        yield
