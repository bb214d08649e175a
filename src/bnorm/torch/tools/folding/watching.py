"""Watch one call of a model, and note where the result of each layer and each BatchNorm goes."""

import collections
import contextlib
import dataclasses
import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.torch import internals
from bnorm.torch.fusion import aliases
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import options_of
from bnorm.torch.tools.folding import bytecode, linearity, reshapes
from bnorm.torch.tools.folding.paths import Method, Site
from bnorm.torch.tools.folding.reshapes import Channels

_LIKE_ANOTHER = {getattr(Tensor, name) for name in reshapes.LIKE_ANOTHER}


@dataclasses.dataclass
class Output:
    """One module's result, together with its reshapes."""

    maker: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int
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
    shape: tuple[int, ...] = ()  # This and the rest describe the first argument.
    strides: tuple[int, ...] | None = None  # It is None if the tensor is contiguous.
    source: Source | None = None


def channel_axis(norm: nn.Module, rank: int) -> int:
    return options_of(norm).axis % rank


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _storage(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not internals.is_wrapper_subclass(tensor)
    is_built = not nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage().data_ptr() if is_built and is_plain else 0


class Watch(torch.overrides.TorchFunctionMode):
    """It notes which module was running when a result, or a module's own tensor, was used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._running = model, [model]
        self.sites = collections.defaultdict[nn.Module, set[Site]](set)
        self.calls = collections.Counter[nn.Module]()
        self.given = collections.defaultdict[nn.Module, Given](Given)
        self.outputs: dict[nn.Module, Output] = {}
        # These are the functions and the children that each module called, in order.
        self.steps = collections.defaultdict[nn.Module, list[Any]](list)
        self._sources: dict[int, tuple[weakref.ref[Tensor], Source]] = {}
        self._owners = collections.defaultdict[int, set[nn.Module]](set)  # by storage
        for module in model.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._owners[_storage(tensor)].add(module)
        self._owners.pop(0, None)

    def _source(self, value: object) -> Source | None:
        tensor, source = self._sources.get(id(value), (lambda: None, None))
        return source if tensor() is value else None

    def _follow(self, tensor: Tensor, source: Source) -> None:
        source.output.tensors.append(reference := weakref.ref(tensor))
        self._sources[id(tensor)] = reference, source

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func in aliases.METADATA or func is internals.ASSERT:
            return result
        user = self._running[-1]
        self.steps[user].append(func)
        if args and (source := self._source(args[0])):
            # Someone may switch a dropout back on, so only one that can never drop is passed over.
            if func in aliases.DROPOUTS and kwargs.get("p") == 0 and result is args[0]:
                return result
            is_reshape = func in reshapes.FUNCTIONS
            if is_reshape and (
                moved := reshapes.after(source.channels, func, args, kwargs, result)
            ):
                self._follow(result, Source(source.output, moved))
                return result
        for value in args[:1] if func in _LIKE_ANOTHER else internals.leaves((args, kwargs)):
            if source := self._source(value):
                source.output.users.add(user)
            elif isinstance(value, Tensor) and _storage(value) in self._owners:
                self._owners[_storage(value)].add(user)
        return result

    def _caller(self) -> Site:
        """Return the instruction that called the module whose hook is running."""
        frame: Any = inspect.currentframe()
        while frame.f_globals.get("__name__") in (__name__, nn.Module.__module__):
            frame = frame.f_back
        code = bytecode.code_of(frame.f_code)
        owner = frame.f_locals.get(bytecode.name_of_self(frame.f_code))
        method = Method(owner if isinstance(owner, nn.Module) else self._running[-1], code)
        return Site(method, code.call_at(frame.f_lasti))

    def _enter(self, module: nn.Module, args: Any, keywords: Any) -> None:
        self.steps[self._running[-1]].append(module)
        if module is not self.model:
            self.sites[module].add(self._caller())
        self._running.append(module)
        self.calls[module] += 1
        given = [each for each in (*args, *keywords.values()) if each is not None]
        if given and _is_dense(x := given[0]):
            strides = None if x.is_contiguous() else x.stride()
            self.given[module] = Given(len(given), x.shape, strides, self._source(x))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._running.pop()
        if not _is_dense(result) or result.dim() == 0:
            return
        if swap.is_layer(module):
            axis = channel_axis(module, result.dim())
        elif (axis := linearity.feature_axis(module, result.dim())) < 0:
            return
        keeps_strides = self.given[module].strides in (None, result.stride())
        output = self.outputs[module] = Output(
            module, result.shape, result.dtype, axis, keeps_strides
        )
        self._follow(result, Source(output, Channels(axis)))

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
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        return any(self._owners.get(_storage(each), set()) - {module} for each in own)
