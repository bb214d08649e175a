"""Run a model on a stand-in, and pool what reaches each BatchNorm. Nothing is updated.

What counts is the tensor that is given to `batch_norm`, and not the module's argument: a subclass
may reshape its input, pass on only a part of it, or run only some of its channels.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bnorm.call import stages
from bnorm.definition import batching, statistics
from bnorm.definition.conventions import CONVENTIONS
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import UnsupportedError
from bnorm.torch import internals, routes, scopes
from bnorm.torch.internals import Keywords
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import options_of
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.layers.patched import recognize
from bnorm.torch.ops import decomposition
from bnorm.torch.ops.decomposition import Groups
from bnorm.torch.options import PYTORCH
from bnorm.torch.request import Maybe, Request, build_request, spanning
from bnorm.torch.scopes import blocks
from bnorm.torch.tools import feeding
from bnorm.torch.tools.standing_in import StandIn, is_distributed

# These give the same channels of a running mean, and those give some of them.
_COPIES = {"__get__", "clone", "contiguous", "detach", "double", "float", "to", "type_as"}
_SELECTIONS = {"__getitem__", "narrow", "index_select", "masked_select", "split", "chunk"}

Statistics = Mapping[str, tuple[Tensor, Tensor]]  # It has a mean and a variance for some layers.


class Channels(NamedTuple):
    layer: str
    positions: Maybe = None  # None stands for all of them.


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def write(buffer: Any, values: Tensor) -> None:
    values = values.to(buffer.device, buffer.dtype)
    if is_distributed(buffer):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, buffer.device_mesh, buffer.placements)
    buffer.detach().copy_(values)


def _moments(x: Any, axis: int, mask: Maybe) -> Tensor:
    # Every process of a tensor's mesh measures all of it.
    x, copies = whole(x).detach(), x.device_mesh.size() if is_distributed(x) else 1
    try:
        options = Options(axis, batch_options=batching.of(mask))
        stats = torch.as_tensor(stages.moments(Inputs(x), options).stats)
        mean, var = stats[statistics.MEAN], stats[statistics.VAR]
    except UnsupportedError:
        mean, var = Groups(mask).moments(decomposition.wide(x).movedim(axis, -1))
    count = x.numel() // max(len(mean), 1) if mask is None else int(mask.sum())
    mean, var = mean.cpu().double(), var.cpu().double()
    return torch.stack([mean, var, torch.full_like(mean, count / copies)])


def _communicates_by_itself(layer: nn.Module) -> bool:
    """PyTorch's SyncBatchNorm calls `batch_norm` only in eval mode, so it is measured in that."""
    return isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, BatchNorm)


def why_not_measurable(layer: nn.Module) -> str | None:
    has_statistics = layer.running_mean is not None and layer.running_var is not None
    if not (has_statistics and getattr(layer, "track_running_stats", True)):
        return "it keeps no running statistics"
    return scopes.why_out_of_reach(layer)


def why_not_updated(name: str, stand_in: StandIn) -> str | None:
    """Return the reason why training does not move this layer's statistics, if there is one."""
    layer = stand_in.layers[name]
    if options_of(layer).frozen or not swap.is_batch_norm(layer):
        return "it is frozen"
    if name not in stand_in.in_training:
        return "it is in eval mode while the model trains"
    return None


class _InParents(torch.overrides.TorchFunctionMode):
    """It sees the parts of a running mean that are taken, and a parent's own `batch_norm`."""

    def __init__(self, measurement: "Measurement") -> None:
        super().__init__()
        self._measurement = measurement

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Keywords = None
    ) -> object:
        return self._measurement.call_function(func, args, kwargs or {})


class Measurement(blocks.Block):
    """One pass over the batches. The named layers stay in training mode, and use their batch."""

    title, rank = "a measurement", 3
    counts_stored_calls = False  # Whether a layer that uses its stored statistics is measured too.

    def __init__(self, stand_in: StandIn, names: Sequence[str], call: feeding.Call) -> None:
        super().__init__()
        self.stand_in, self._call = stand_in, call
        self.layers: dict[str, Any] = {name: stand_in.layers[name] for name in names}
        self.synchronizes = False  # Whether every process is running a batch now.
        self.calls = collections.Counter[str]()  # They are those in the present forward.
        # These never called `batch_norm`, and their argument was measured.
        self.with_own_moments = {n for n, m in self.layers.items() if not swap.is_batch_norm(m)}
        self._channels, self._is_watching = WeakIdKeyDictionary(), False

    def add(self, name: str, found: Tensor, x: Maybe) -> None:
        """Count one call. x has its channels on axis 1, and is None unless all of it counts."""

    def measures(self, name: str) -> bool:
        return True

    def rewritten(self, channels: Channels, request: Request, found: Maybe) -> Request:
        """Return the call that takes the place of a measured layer's own."""
        rule = request.running.rule if request.running else CONVENTIONS["torch"]
        if found is not None and found[2].max() < 2:  # With a biased rule, one value is no error.
            rule = CONVENTIONS["onnx"]
        inputs = request.inputs._replace(mean=None, var=None)
        return request._replace(inputs=inputs, running=RunningStats(rule))

    def modes(self) -> dict[nn.Module, bool]:
        return {layer: not _communicates_by_itself(layer) for layer in self.layers.values()}

    def _follow(
        self, channels: Channels, func: Any, args: Any, kwargs: dict[str, object], result: object
    ) -> None:
        """Note which channels a copy or a part of a running mean stands for."""
        mean, *rest = args
        if func.__name__ in _COPIES and isinstance(result, Tensor) and result.shape == mean.shape:
            self._channels[result] = channels
        elif func.__name__ in _SELECTIONS:
            every = torch.arange(len(mean)) if channels.positions is None else channels.positions
            chosen = func(every.to(mean.device), *rest, **kwargs)
            for part, positions in zip(*map(internals.leaves, (result, chosen)), strict=True):
                if positions.dim() == 1 and len(positions.unique()) == len(positions):
                    self._channels[part] = Channels(channels.layer, positions.cpu())

    def call_function(
        self, func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        if self._is_watching and (given := recognize(func, args, kwargs)) is not None:
            request = build_request(PYTORCH._replace(uses_aten=True), given)
            if self._channels_of(request) is not None:
                return self.normalize(self.stand_in.model, request, routes.normalize)
        result = func(*args, **kwargs)
        is_tensor = self._is_watching and args and isinstance(args[0], Tensor)
        if is_tensor and (channels := self._channels.get(args[0])):
            self._follow(channels, func, args, kwargs, result)
        return result

    def _channels_of(self, request: Request) -> Channels | None:
        mean = request.inputs.mean if request.running is None else request.running.mean
        channels: Channels | None = None if mean is None else self._channels.get(mean)
        if channels is None or request.running is not None or self.counts_stored_calls:
            return channels
        return channels if _communicates_by_itself(self.layers[channels.layer]) else None

    def _spread(self, channels: Channels, values: Tensor) -> Tensor:
        """Return rows with a place for each of the layer's channels, and 0 where none ran."""
        if channels.positions is None:
            return values
        rows = values.new_zeros(len(values), len(self.layers[channels.layer].running_mean))
        rows[:, channels.positions] = values
        return rows

    def _count(self, channels: Channels, found: Tensor, x: Maybe) -> None:
        self.calls[channels.layer] += 1
        is_whole = channels.positions is None and type(x) is Tensor and x.layout == torch.strided
        self.add(channels.layer, self._spread(channels, found), x if is_whole else None)

    def normalize(self, layer: nn.Module, request: Request, compute: blocks.Compute) -> Tensor:
        if not self._is_watching or (channels := self._channels_of(request)) is None:
            return compute(request if self.synchronizes else request._replace(group=None))
        x, axis, mask, found = request.inputs.x, request.axis, request.mask, None
        own = self.layers[channels.layer]
        peers = spanning(own.process_group) if _communicates_by_itself(own) else request.group
        request = request._replace(group=peers if self.synchronizes else None)
        self._is_watching = False
        try:
            if x.shape[axis] != len(
                request.running.mean if request.running else request.inputs.mean
            ):
                return compute(request)  # It raises the layer's own error.
            if self.measures(channels.layer):
                found = _moments(x, axis, mask)
                self._count(channels, found, x.movedim(axis, 1) if mask is None else None)
            return compute(self.rewritten(channels, request, found))
        finally:
            self._is_watching = True

    def _watch(self, stack: contextlib.ExitStack, name: str) -> None:
        """Also measure a subclass that takes its own moments, if its update shows of what."""
        layer, before = self.layers[name], list[tuple[int, Tensor]]()

        def enter(layer: Any, args: Sequence[Tensor]) -> None:
            is_wanted = self._is_watching and name in self.with_own_moments and self.measures(name)
            if is_wanted and args and args[0].shape[1:2] == layer.running_mean.shape:
                self._count(Channels(name), _moments(args[0], 1, None), args[0])
            before[:] = [(self.calls[name], layer.running_mean.clone())]

        def leave(layer: Any, args: Sequence[object], result: object) -> None:
            ((calls, old),) = before
            is_unseen = calls == self.calls[name] and name not in self.with_own_moments
            if self._is_watching and is_unseen and not torch.equal(old, layer.running_mean):
                self.took_own_moments(name, args, old)

        stack.enter_context(layer.register_forward_pre_hook(enter))
        stack.enter_context(layer.register_forward_hook(leave))

    def took_own_moments(self, name: str, args: Sequence[Any], old: Tensor) -> None:
        self._count(Channels(name), _own_moments(name, self.layers[name], args, old), args[0])
        self.with_own_moments.add(name)

    @contextlib.contextmanager
    def in_force(self, statistics: Statistics | None = None) -> Iterator[None]:
        """Give the stand-in its modes, and these statistics in place of its own, for `run`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stand_in.with_modes(self.modes()))
            for name, values in (statistics or {}).items():
                layer = self.stand_in.layers[name]
                for buffer, each in zip(
                    (layer.running_mean, layer.running_var), values, strict=True
                ):
                    write(buffer, each)
            names = {m: name for name, m in self.layers.items() if swap.is_batch_norm(m)}
            for name, layer in self.layers.items():
                self._channels[layer.running_mean] = Channels(name)
                if not type(layer).forward.__module__.startswith("torch.nn."):
                    self._watch(stack, name)
            stack.enter_context(blocks.entered(self, names))
            yield

    def run(self, batch: object, with_gradients: bool = False) -> object:
        self.calls.clear()
        batch, self._is_watching = feeding.copied(batch), True
        try:
            with self.stand_in.running(), torch.set_grad_enabled(with_gradients), _InParents(self):
                return self._call(self.stand_in.model, batch)
        finally:
            self._is_watching = False


def _own_moments(name: str, layer: Any, args: Sequence[object], old: Tensor) -> Tensor:
    """Return the moments of the layer's argument, if it has just moved its mean towards theirs."""
    x = args[0] if args else None
    if isinstance(x, Tensor) and x.shape[1:2] == old.shape:
        found, old, new = (
            _moments(x, 1, None),
            old.cpu().double(),
            layer.running_mean.cpu().double(),
        )
        (mean, var, _), momentum = found, layer.momentum
        factors = (momentum, 1 - momentum) if momentum else (1 / max(layer.num_batches_tracked, 1),)
        slack = 1e-4 * (old.abs() + mean.abs() + var.sqrt())
        if any(((old.lerp(mean, float(each)) - new).abs() <= slack).all() for each in factors):
            return found
    raise UnsupportedError(
        f"{name!r} takes its statistics of something other than its argument, and not through "
        "batch_norm. Leave it out with where="
    )
