"""What both kinds of layer have: a record of their options, which they show as attributes.

The names here have a prefix, since the class that they are mixed with may be anyone's.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from bnorm.errors import BadTypeError, BadValueError, Error, UnsupportedError
from bnorm.torch import internals, options
from bnorm.torch.fusion.records import Record
from bnorm.torch.layers import interop
from bnorm.torch.options import OPTIONS, PYTORCH, LayerOptions

_WRAPPERS = ("torch.nn.utils.parametrize", "torch.distributed.")
_STARTING_VALUES = {"running_mean": 0, "running_var": 1}
_VERSION = 1  # of the options in a pickle

# `migration` enters here what brings a module from an older pickle up to date.
upgrades: list[Callable[[nn.Module], None]] = []
# `torch/__init__` enters here what is told of a layer whose options or tensors have changed.
trackers: list[Callable[["WithOptions"], None]] = []


class Layer(nn.Module):
    _bnorm_options = PYTORCH
    _bnorm_record: Record | None = None  # `fuse` sets it.

    def _bnorm_revert(self) -> None:
        """Go back to the layer's own class, or to PyTorch's, as far as no output changes."""
        raise NotImplementedError

    def _bnorm_become(self, kind: type) -> None:
        for name in [name for name in vars(self) if name.startswith("_bnorm_")]:
            if name != "_bnorm_not_folded":
                del vars(self)[name]
        vars(self).pop("cls_to_become", None)
        set_class(self, kind)

    def __getstate__(self) -> Any:
        """The options are stored as a plain dict, so that a pickle names no class for them."""
        state, record = super().__getstate__(), self._bnorm_options._replace(scope=None)._asdict()
        stored = {name: value for name, value in record.items() if value != getattr(PYTORCH, name)}
        is_usual = isinstance(state, dict)
        return state | {"_bnorm_options": stored | {"version": _VERSION}} if is_usual else state

    def __setstate__(self, state: object) -> None:
        super().__setstate__(state)
        if isinstance(stored := vars(self).get("_bnorm_options"), dict):
            fields = dict(stored)
            if fields.pop("version") > _VERSION or not fields.keys() <= {*LayerOptions._fields}:
                raise UnsupportedError("this layer was stored by a newer bnorm; upgrade to open it")
            self._bnorm_set(LayerOptions(**fields))
        for upgrade in upgrades:
            upgrade(self)

    def _bnorm_set(self, record: LayerOptions) -> None:
        """Replace the record by one that has been checked."""
        # A forward knows the usual record by its identity, which is quick.
        vars(self)["_bnorm_options"] = PYTORCH if record == PYTORCH else record

    def __prepare_scriptable__(self) -> None:
        if self._bnorm_options.uses_aten:
            interop.refuse_options(self, "TorchScript")
        raise UnsupportedError(
            "TorchScript cannot compile bnorm's layers; call bnorm.torch.revert first"
        )


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, Layer) and not module._bnorm_options.uses_aten


def options_of(module: object) -> LayerOptions:
    return module._bnorm_options if isinstance(module, Layer) else PYTORCH


def synchronizes(layer: nn.Module) -> bool:
    """Whether the layer takes its statistics across processes, where there are several."""
    return options_of(layer).synchronizes or isinstance(layer, nn.SyncBatchNorm)


def is_own_attribute(layer: nn.Module, name: str) -> bool:
    """Whether the layer has something of the user's under the name of an option."""
    is_on_class = hasattr(kind := type(layer), name) and not isinstance(
        getattr(kind, name), _Attribute
    )
    return is_on_class or name in vars(layer) or internals.is_member(layer, name)


def obstacle_to(layer: Any, name: str, is_patched: bool) -> str | None:
    """Return the reason why a layer cannot have this option switched on, if there is one."""
    row = OPTIONS[name]
    if is_patched and not row.works_when_patched:
        return "it runs its own forward. Use one of bnorm's classes, or set that before fuse"
    if row.needs_running_stats and not (
        layer.track_running_stats and layer.running_mean is not None
    ):
        return "that needs stored statistics, and it has no running ones (track_running_stats)"
    if not row.works_with_sync and synchronizes(layer):
        return "a SyncBatchNorm has neither ghost batches nor renormalization"
    return None


class _Attribute:
    """An option as an attribute. One of the user's own under that name takes precedence."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, layer: "WithOptions | None", kind: type | None = None) -> object:
        if layer is None:
            return self
        name, record = self.name, layer._bnorm_options
        if name in layer.__dict__:
            return layer.__dict__[name]
        # A patched class may test for an attribute of its own, which bnorm must not seem to set.
        is_hidden = layer._bnorm_is_patched and name not in record.assigned
        if is_hidden or internals.is_member(layer, name):
            raise AttributeError(name)  # PyTorch then looks in the module's tables.
        return getattr(record, name)

    def _is_for_the_user(self, layer: "WithOptions", value: object) -> bool:
        if self.name in vars(layer):
            return True
        if not layer._bnorm_options.torch_compatible:
            return False
        if isinstance(value, list):  # The limits of `renorm` may be one.
            try:
                options.checked({self.name: value})
            except Error:
                return True
        return isinstance(value, Tensor | np.ndarray | dict) or callable(value)

    def __set__(self, layer: "WithOptions", value: object) -> None:
        if self._is_for_the_user(layer, value):
            vars(layer)[self.name] = value
        else:
            layer._bnorm_assign({self.name: value})

    def __delete__(self, layer: "WithOptions") -> None:
        if vars(layer).pop(self.name, self) is self:
            layer._bnorm_assign({self.name: getattr(PYTORCH, self.name)})


class _Replaced(NamedTuple):
    """A statistic that the last assignment to a frozen layer set to its starting value."""

    layer: weakref.ref[nn.Module]
    name: str
    values: Tensor


class _ThisThread(threading.local):
    replaced: _Replaced | None = None
    is_loading = False


_this = _ThisThread()


def _is_starting_value(name: str, values: Tensor | None) -> bool:
    if name not in _STARTING_VALUES or values is None or values.is_meta:
        return False
    return not nn.parameter.is_lazy(values) and bool((values == _STARTING_VALUES[name]).all())


class WithOptions(Layer):
    """A layer that is one of PyTorch's BatchNorms. A frozen layer written by hand is not."""

    _bnorm_is_patched = False
    _bnorm_limits: Tensor | None = None  # See `build_request`.

    def _bnorm_assign(self, given: Mapping[str, object]) -> None:
        """Set these options, or raise before any is set."""
        values, record = options.checked(given), self._bnorm_options
        for name in options.switched_on(values):
            if reason := obstacle_to(self, name, self._bnorm_is_patched):
                raise BadValueError(
                    f"{type(self).__name__} cannot take the option {name}: {reason}"
                )
        if self._bnorm_is_patched:
            values["assigned"] = tuple(dict.fromkeys((*record.assigned, *values)))
        self._bnorm_set(record._replace(**values))
        if self._bnorm_options.fix_gamma != record.fix_gamma:
            self._bnorm_train_gamma()

    def _bnorm_train_gamma(self) -> None:
        """A fixed gamma gets no gradient, and DistributedDataParallel must not wait for one."""
        if (weight := internals.parameters(self).get("weight")) is not None:
            weight.requires_grad, weight.grad = not self._bnorm_options.fix_gamma, None

    def _bnorm_set(self, record: LayerOptions) -> None:
        limits = record.renorm and torch.tensor(record.renorm, dtype=torch.float64, device="cpu")
        vars(self)["_bnorm_limits"] = limits
        super()._bnorm_set(record)
        self._bnorm_track()

    def _bnorm_track(self) -> None:
        if not torch.compiler.is_compiling():
            for track in trackers:
                track(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **keywords: Any) -> Self:
        result = super()._apply(fn, *args, **keywords)
        self._bnorm_track()
        return result

    def named_modules(self, *args: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        interop.introduce_to_opacus(type(self))
        return super().named_modules(*args, **keywords)

    # A frozen layer keeps its statistics when a tool resets them to measure them anew.

    def reset_running_stats(self) -> None:
        if not self._bnorm_options.frozen:
            super().reset_running_stats()  # type: ignore[misc]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Lightning's weight averaging resets a layer by assigning zeros, and then ones."""
        buffers = internals.buffers(self)
        if self._bnorm_options.frozen and buffers.get(name) is not None and not _this.is_loading:
            earlier, _this.replaced = _this.replaced, None
            if _is_starting_value(name, tensor):
                if earlier and earlier.layer() is self and earlier.name != name:
                    buffers[earlier.name] = earlier.values
                    return
                _this.replaced = _Replaced(weakref.ref(self), name, buffers[name])
        super().register_buffer(name, tensor, persistent)
        self._bnorm_track()

    def _load_from_state_dict(self, *args: object, **keywords: object) -> None:
        _this.is_loading = True
        try:
            super()._load_from_state_dict(*args, **keywords)
        finally:
            _this.is_loading = False


for _name in OPTIONS:
    setattr(WithOptions, _name, _Attribute(_name))


def _wrapped_by(kind: type) -> type | None:
    """Such a class is made for one module, and its name ends in that of its last base."""
    inner = kind.__bases__[-1]
    is_wrapper = kind.__module__.startswith(_WRAPPERS) and kind.__name__.endswith(inner.__name__)
    return inner if is_wrapper and inner is not nn.Module and issubclass(inner, nn.Module) else None


def class_of(module: nn.Module) -> type:
    """Return the class beneath any that parametrization or FSDP has put around it."""
    kind: type = type(module)
    while inner := _wrapped_by(kind):
        kind = inner
    return kind


def _rewrapped(old: type, new: type) -> type:
    if (inner := _wrapped_by(old)) is None:
        return new
    # Copies of the module share the old wrapper, so it is left as it is.
    name = old.__name__.removesuffix(inner.__name__) + (new := _rewrapped(inner, new)).__name__
    return type(name, (*old.__bases__[:-1], new), dict(vars(old)))


def set_class(module: nn.Module, kind: type) -> None:
    """The module stays the same object, with its parameters, hooks and mode."""
    module.__class__ = _rewrapped(type(module), kind)


def modules_of(model: nn.Module, may_be_in_a_block: bool = False) -> list[nn.Module]:
    """Return the modules of a model that a user passed, each brought up to date."""
    if not isinstance(model, nn.Module):
        raise BadTypeError(f"model is of type {type(model).__name__}; pass a torch.nn.Module")
    modules = list(model.modules())
    for module in modules:
        if options_of(module).scope is not None and not may_be_in_a_block:
            raise UnsupportedError("do this outside the block of no_update, masked or accumulate")
        for upgrade in upgrades:
            upgrade(module)
    return modules
