"""Watch one call of a model, and note where the result of each layer and each BatchNorm goes."""

import collections
import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.torch import internals
from bnorm.torch.fusion import aliases
from bnorm.torch.guards import reshapes, seals
from bnorm.torch.guards.pairs import FUNCTIONS
from bnorm.torch.guards.reshapes import Channels
from bnorm.torch.internals import Keywords
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import options_of

_CASTS = {getattr(Tensor, name) for name in seals.CASTS}


@dataclasses.dataclass
class Output:
    """One module's result, together with its reshapes."""

    maker: nn.Module
    function: str | None  # It names the convolution or the product that gave a layer's result.
    dtype: torch.dtype
    keeps_strides: bool  # Whatever can view the result could also view the module's input.
    users: set[nn.Module] = dataclasses.field(default_factory=set)
    tensors: list[weakref.ref[Tensor]] = dataclasses.field(default_factory=list)

    def goes_only_to(self, user: nn.Module) -> bool:
        """A tensor that outlived the model's call has been kept by something."""
        return self.users <= {user} and all(tensor() is None for tensor in self.tensors)


class Source(NamedTuple):
    output: Output
    channels: Channels


class Given(NamedTuple):
    """What a module was called with."""

    arguments: int = 0
    rank: int = 0  # This and the rest describe the first argument.
    strides: tuple[int, ...] | None = None  # It is None if the tensor is contiguous.
    source: Source | None = None


def feature_axis(layer: nn.Module) -> int | None:
    """Return the axis, from the end, on which a layer's features would lie."""
    weight = internals.parameters(layer).get("weight", None)
    if weight is None and torch.nn.utils.parametrize.is_parametrized(layer, "weight"):
        return -1
    return None if weight is None or weight.dim() < 2 else 1 - weight.dim()


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _storage(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not internals.is_wrapper_subclass(tensor)
    is_built = not nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage().data_ptr() if is_built and is_plain else 0


def _own_tensors(module: nn.Module) -> tuple[Tensor, ...]:
    return *module.parameters(recurse=False), *module.buffers(recurse=False)


class Watch(torch.overrides.TorchFunctionMode):
    """It notes which module was running when a result, or a module's own tensor, was used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._running = model, [model]
        self.calls = collections.Counter[nn.Module]()
        self.given = collections.defaultdict[nn.Module, Given](Given)
        self.outputs: dict[nn.Module, Output] = {}
        # These are the functions and the children that each module called, in order.
        self.steps = collections.defaultdict[nn.Module, list[object]](list)
        self._computes = set[nn.Module]()  # These do arithmetic on their own parameters.
        self._sources: dict[int, tuple[weakref.ref[Tensor], Source]] = {}
        self._owners = collections.defaultdict[int, set[nn.Module]](set)  # by storage
        for module in model.modules():
            for tensor in _own_tensors(module):
                self._owners[_storage(tensor)].add(module)
        self._owners.pop(0, None)

    def _source(self, value: object) -> Source | None:
        tensor, source = self._sources.get(id(value), (lambda: None, None))
        return source if tensor() is value else None

    def _follow(self, tensor: Tensor, source: Source) -> None:
        source.output.tensors.append(reference := weakref.ref(tensor))
        self._sources[id(tensor)] = reference, source

    def _start(self, module: nn.Module, result: Tensor, axis: int, function: str | None) -> None:
        keeps_strides = self.given[module].strides in (None, result.stride())
        output = self.outputs[module] = Output(module, function, result.dtype, keeps_strides)
        self._follow(result, Source(output, Channels(axis)))

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Keywords = None
    ) -> object:
        result = func(*args, **(kwargs := kwargs or {}))
        if func in aliases.METADATA or func is internals.ASSERT:
            return result
        user = self._running[-1]
        self.steps[user].append(func)
        if args and (source := self._source(args[0])):
            if reshapes.drops_nothing(func, kwargs) and result is args[0]:
                return result
            if func in reshapes.FUNCTIONS and (
                moved := reshapes.after(source.channels, func, args[0], args[1:], result)
            ):
                self._follow(result, Source(source.output, moved))
                return result
        for value in (
            args[:1] if func in reshapes.LIKE_ANOTHER else internals.leaves((args, kwargs))
        ):
            if source := self._source(value):
                source.output.users.add(user)
            elif isinstance(value, Tensor) and _storage(value) in self._owners:
                self._owners[_storage(value)].add(user)
                self._computes.update(() if func in FUNCTIONS or func in _CASTS else (user,))
        is_layer = func in FUNCTIONS and user not in self._computes and _is_dense(result)
        if is_layer and (axis := feature_axis(user)) is not None:
            self._start(user, result, axis, FUNCTIONS[func])
        return result

    def _enter(self, module: nn.Module, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.steps[self._running[-1]].append(module)
        self._running.append(module)
        self.calls[module] += 1
        given = [each for each in (*args, *keywords.values()) if each is not None]
        if given and _is_dense(x := given[0]):
            strides = None if x.is_contiguous() else x.stride()
            self.given[module] = Given(len(given), x.dim(), strides, self._source(x))

    def _leave(self, module: nn.Module, args: object, result: Tensor) -> None:
        self._running.pop()
        if not _is_dense(result) or result.dim() == 0:
            return
        source, axis = self._source(result), feature_axis(module)
        if swap.is_layer(module):
            self._start(module, result, options_of(module).axis, None)
        elif axis is not None and source is None:
            self._start(module, result, axis, None)

    def run(self, call: Callable[[], list[Tensor]]) -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if not internals.is_scripted(module):
                    stack.enter_context(
                        module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(self)
            results = call()
        if any(tensor() is not None for tensor, _ in self._sources.values()):
            gc.collect()  # A result that only a cycle holds has no user.
        return results

    def coarsest(self) -> float:
        """Return the spacing of the least exact type that a layer gave."""
        kinds = {each.dtype for each in self.outputs.values() if each.dtype.is_floating_point}
        return max((torch.finfo(kind).eps for kind in kinds), default=0.0)

    def is_shared(self, module: nn.Module) -> bool:
        """Whether another module has, or has used, one of this one's tensors."""
        return any(self._owners.get(_storage(t), set()) - {module} for t in _own_tensors(module))
