"""Run a model with batch statistics, and pool what reaches each BatchNorm. Nothing is updated.

What counts is the tensor that is given to `batch_norm`, and not the module's argument: a subclass
may reshape its input, pass on only a part of it, or run only some of its channels.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bnorm.call import stages
from bnorm.definition import batching, statistics
from bnorm.definition.conventions import CONVENTIONS
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import UnsupportedError
from bnorm.torch import internals, routes
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import options_of
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.layers.patched import recognize
from bnorm.torch.ops import decomposition
from bnorm.torch.ops.decomposition import Groups
from bnorm.torch.options import PYTORCH
from bnorm.torch.request import Request, build_request, spanning

# These give the same channels of a running mean, and those give some of them.
_COPIES = {"__get__", "clone", "contiguous", "detach", "double", "float", "to", "type_as"}
_SELECTIONS = {"__getitem__", "narrow", "index_select", "masked_select", "split", "chunk"}


class Channels(NamedTuple):
    layer: str
    positions: Tensor | None = None  # None stands for all of them.


def pooled(parts: list[Tensor]) -> Tensor:
    """Each part, like the result, has three rows: the mean, the biased variance and the count."""
    means, variances, counts = torch.stack(parts).unbind(1)
    return torch.stack([*statistics.pooled(means, variances, counts), counts.sum(0)])


def is_distributed(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _moments(x: Any, axis: Any, mask: Tensor | None) -> Tensor:
    copies = 1
    if is_distributed(x):  # Every process of its mesh then measures all of it.
        x, copies = x.full_tensor(), x.device_mesh.size()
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


class Measurement(torch.overrides.TorchFunctionMode):
    keeps_batch_options = False  # Whether ghost batches and renormalization stay in force.

    def __init__(self, layers: dict[str, Any]) -> None:
        super().__init__()
        self.seen: dict[str, Tensor] = {}
        self.synchronizes = False  # Whether every process is running a batch now.
        self.layers, self._calls = layers, dict.fromkeys(layers, 0)
        self._channels = WeakIdKeyDictionary()
        for name, layer in layers.items():
            self._channels[layer.running_mean] = Channels(name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = recognize(func, args, kwargs)
        if call is not None and call.running_mean is not None:
            request = build_request(PYTORCH, call)
            if self._measured_in(request) is not None:
                return self.normalize(request)
        result = func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and (channels := self._channels.get(args[0])):
            self._follow(channels, func, args, kwargs, result)
        return result

    def _follow(self, channels: Channels, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Note which channels a copy or a part of a running mean stands for."""
        mean, *rest = args
        if nn.parameter.is_lazy(mean):
            return
        if func.__name__ in _COPIES and isinstance(result, Tensor) and result.shape == mean.shape:
            self._channels[result] = channels
        elif func.__name__ in _SELECTIONS:
            every = torch.arange(len(mean)) if channels.positions is None else channels.positions
            chosen = func(every.to(mean.device), *rest, **kwargs)
            for part, positions in zip(*map(internals.leaves, (result, chosen)), strict=True):
                if positions.dim() == 1 and len(positions.unique()) == len(positions):
                    self._channels[part] = Channels(channels.layer, positions.cpu())

    def _measured_in(self, request: Request) -> Channels | None:
        mean = request.inputs.mean if request.running is None else request.running.mean
        channels: Channels | None = None if mean is None else self._channels.get(mean)
        if channels is None or request.running is not None:
            return channels
        return channels if _communicates_by_itself(self.layers[channels.layer]) else None

    def spread(self, channels: Channels, values: Tensor) -> Tensor:
        """Return rows with a place for each of the layer's channels, and 0 where none ran."""
        if channels.positions is None:
            return values
        whole = values.new_zeros(len(values), len(self.layers[channels.layer].running_mean))
        whole[:, channels.positions] = values
        return whole

    def add(self, channels: Channels, found: Tensor, x: Tensor | None) -> None:
        """Count one call. x has its channels on axis 1, and is None unless all of it counts."""
        name, found = channels.layer, self.spread(channels, found)
        self.seen[name] = pooled([self.seen[name], found]) if name in self.seen else found

    def normalize(self, request: Request) -> Tensor:
        """Measure the request's input, and normalize it by the statistics of the plain batch."""
        channels, peers = self._measured_in(request), request.group
        if channels is not None:
            layer = self.layers[channels.layer]
            peers = spanning(layer.process_group) if _communicates_by_itself(layer) else peers
            options = request.options
            plain = options._replace(batch_options=batching.of(request.mask))
            request = request._replace(
                inputs=request.inputs._replace(mean=None, var=None),
                options=options if self.keeps_batch_options else plain,
                running=RunningStats(
                    request.running.rule if request.running else CONVENTIONS["torch"]
                ),
            )
        token = routes.measurement.set(None)
        try:
            y = routes.normalize(
                request._replace(group=peers if self.synchronizes else None, signature=None)
            )
        finally:
            routes.measurement.reset(token)
        if channels is not None:
            x, axis, mask = request.inputs.x, request.options.axis, request.mask
            is_whole = mask is None and type(x) is Tensor and x.layout == torch.strided
            self._calls[channels.layer] += 1
            self.add(channels, _moments(x, axis, mask), x.movedim(axis, 1) if is_whole else None)
        return y

    def watch(self, stack: contextlib.ExitStack, name: str) -> None:
        """Also measure a subclass that takes its own moments, if its update shows of what."""
        layer, before = self.layers[name], list[tuple[int, Tensor]]()

        def enter(layer: Any, args: Any) -> None:
            before[:] = [(self._calls[name], layer.running_mean.clone())]

        def leave(layer: Any, args: Any, result: object) -> None:
            ((calls, old),) = before
            if calls == self._calls[name] and not torch.equal(old, layer.running_mean):
                self.add(Channels(name), _own_moments(name, layer, args, old), args[0])

        stack.enter_context(layer.register_forward_pre_hook(enter))
        stack.enter_context(layer.register_forward_hook(leave))


def _own_moments(name: str, layer: Any, args: Any, old: Tensor) -> Tensor:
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
        "batch_norm. To leave it as it is, put it in eval mode while the model is in training mode"
    )


def _is_measured(module: nn.Module) -> bool:
    if not (swap.is_batch_norm(module) and module.training):
        return False
    is_frozen = options_of(module).frozen
    has_statistics = module.running_mean is not None and module.running_var is not None
    return bool(module.track_running_stats) and has_statistics and not is_frozen


def _put_back(buffers: dict[str, Tensor], name: str, tensor: Tensor, values: Tensor) -> None:
    buffers[name] = tensor
    if tensor.shape != values.shape:  # An observer for quantization resizes its buffers.
        tensor.data = values
    elif not torch.equal(tensor, values):
        tensor.copy_(values)


def state_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes, with its own copies of the containers among them."""
    containers = dict, set, list
    return {k: copy.copy(v) if isinstance(v, containers) else v for k, v in vars(module).items()}


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Run a model eagerly and without gradients. Afterwards every mode and buffer is as it was."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            for name, tensor in (buffers := internals.buffers(module)).items():
                if tensor is None or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                    continue
                stack.callback(_put_back, buffers, name, tensor, tensor.clone())
        yield


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Return the BatchNorms that update their statistics when the model trains."""
    with preserved(model):
        if not model.training:
            model.train()  # A model's own `train` may keep some layers frozen.
        return {name: module for name, module in model.named_modules() if _is_measured(module)}


@contextlib.contextmanager
def batch_statistics(model: nn.Module, measurement: Measurement) -> Iterator[None]:
    """Put only the measured layers in training mode, for calls within `with measurement`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved(model))
        for name, module in model.named_modules():
            module.training = name in measurement.layers and not _communicates_by_itself(module)
        for name in measurement.layers:
            measurement.watch(stack, name)
        stack.callback(routes.measurement.reset, routes.measurement.set(measurement.normalize))
        yield
