"""Layers that keep their own class and forward, and still get bnorm's kernels.

Such a layer is given a subclass of its class, made here, whose forward wraps the layer's own and
intercepts its call of `batch_norm`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.distributed import ProcessGroup

from bnorm.errors import Error, UnsupportedError
from bnorm.torch import internals, routes
from bnorm.torch.fusion import records
from bnorm.torch.layers import frozen_layers, interop
from bnorm.torch.layers.base import Layer, WithOptions
from bnorm.torch.options import OPTIONS, PYTORCH
from bnorm.torch.request import Arguments, Signature, build_request, spanning
from bnorm.torch.routes.fallback import leaves_to_its_own_forward


class Patched(Layer):
    _bnorm_is_patched = True
    _bnorm_original: type[nn.Module]

    def _bnorm_group(self) -> ProcessGroup | None:
        is_synchronized = self._bnorm_options.synchronizes and self.training
        return spanning(self.process_group) if is_synchronized else None  # type: ignore[arg-type]

    def _bnorm_changes_call(self) -> bool:
        """Whether this call may differ from what the layer's own class would compute."""
        record = self._bnorm_options
        has_options = self.training and bool(record.assigned)
        return has_options or record.scope is not None or self._bnorm_group() is not None

    def _bnorm_revert(self) -> None:
        record = self._bnorm_options
        vars(self).pop("_bnorm_record", None)
        is_synchronized = record.synchronizes and not isinstance(self, nn.SyncBatchNorm)
        if not (is_synchronized or record.beyond_pytorch()):
            self._bnorm_become(self._bnorm_original)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        state = self.__getstate__()
        if not self._bnorm_options.uses_aten:
            return new_patched, (self._bnorm_original,), state
        del state["_bnorm_options"]  # It is patched only for as long as a block lasts.
        return object.__new__, (self._bnorm_original,), state


def recognize(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments | None:
    """Return the arguments, if a function mode has been shown a call of PyTorch's BatchNorm."""
    if function is F.batch_norm:
        return Arguments(*args, **kwargs)
    if function is torch.batch_norm and len(args) == 9:
        x, weight, bias, mean, var, training, momentum, eps, _ = args
        return Arguments(x, mean, var, weight, bias, training, momentum, eps)
    return None


class InterceptMode(internals.OwnMode):
    """It is in force for one layer's forward, and on its thread alone."""

    def __init__(self, layer: Patched) -> None:
        super().__init__()
        self.layer, self.has_intercepted = layer, False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if (given := recognize(func, args, kwargs or {})) is None:
            return func(*args, **(kwargs or {}))
        return self.normalize(given)

    def normalize(self, given: Arguments) -> Tensor:
        x, mean, var, weight, bias, training, momentum, eps = given
        signature, record, self.has_intercepted = None, self.layer._bnorm_record, True
        if type(x) is Tensor and type(eps) is type(momentum) is float:
            signature = (x, weight, bias, mean, var, None, None, None), (training, momentum, eps)
            if (z := routes.repeat(*signature, record)) is not None:
                return z
        request = build_request(PYTORCH, given)
        return routes.normalize(
            request._replace(signature=signature and Signature(*signature)), record
        )


class _InterceptWithOptions(InterceptMode):
    """It is for a layer that is synchronized or has options, or is in a block."""

    def __init__(self, layer: Patched) -> None:
        super().__init__(layer)
        self.before = {
            name: buffer.clone()
            for name, buffer in layer.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        }

    def put_back(self, *names: str) -> None:
        for name in self.before.keys() & names:
            internals.buffers(self.layer)[name].data.copy_(self.before.pop(name))

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        """A checkpoint ends its second forward with an exception, so this must see those too."""
        super().__exit__(kind, error, traceback)
        scope = self.layer._bnorm_options.scope
        if scope and scope.holds_statistics():
            self.put_back(*self.before)
        elif isinstance(error, Error):
            self.put_back("num_batches_tracked")

    def normalize(self, given: Arguments) -> Tensor:
        layer, counter = self.layer, None
        if internals.is_inside(internals.BatchNormBase, layer):  # The call is an inner layer's.
            return F.batch_norm(*given)  # type: ignore[arg-type]
        self.has_intercepted, record = True, layer._bnorm_options
        updates = given.training and given.running_mean is not None
        if updates and record.changed() and "num_batches_tracked" in self.before:
            # The layer's own forward has counted the batch, which the options may yet leave out.
            self.put_back("num_batches_tracked")
            counter = internals.buffers(layer)["num_batches_tracked"]
        limits = vars(layer).get("_bnorm_limits")
        request = build_request(record, given, None, None, counter, layer._bnorm_group(), limits)
        return routes.normalize(request, layer._bnorm_record)


def _intercepting(layer: Patched, *args: object, **keywords: object) -> object:
    has_options = layer._bnorm_options is not PYTORCH and layer._bnorm_changes_call()
    with (_InterceptWithOptions if has_options else InterceptMode)(layer) as mode:
        result = layer._bnorm_original.forward(layer, *args, **keywords)
    if mode.has_intercepted:
        return result
    lost = [*layer._bnorm_options.changed()] if has_options and layer.training else []
    scope = layer._bnorm_options.scope
    lost += scope.unserved(layer.training) if scope else []
    # PyTorch's SyncBatchNorm communicates by itself.
    if layer._bnorm_group() and not isinstance(layer, nn.SyncBatchNorm):
        lost.append("synchronization")
    if lost and isinstance(mode, _InterceptWithOptions):
        mode.put_back(*mode.before)
        raise UnsupportedError(
            f"{type(layer).__name__} cannot have {' or '.join(lost)}, since its forward does not "
            "call batch_norm. Have it call torch.nn.functional.batch_norm, or leave this layer out"
        )
    if layer._bnorm_record is not None and torch.is_grad_enabled():
        records.note_unfused(layer._bnorm_record, "its own forward did not call batch_norm")
    return result


_intercepting_outside_compiler = internals.outside_compiler(_intercepting)


def _finds_its_base_by_type(member: object) -> bool:
    """Whether a method may say `super(type(self), self)`, or `super(self.__class__, self)`."""
    if not inspect.isfunction(member) or member.__name__ == "__init__":
        return False
    names = set(inspect.unwrap(member).__code__.co_names)
    return "super" in names and not names.isdisjoint({"type", "__class__"})


def _bases_and_methods(original: type) -> tuple[tuple[type, ...], dict[str, object]]:
    """Return what the subclass is made of, so that a `super` by type skips the original still.

    Such a `super` starts at the subclass's first base. That base has the methods which the original
    inherits, and the subclass itself has those with which the original overrides them.
    """
    ours = (Patched, WithOptions) if issubclass(original, internals.BatchNormBase) else (Patched,)
    # What the class has under the name of an option stays its own.
    own = {n: inspect.getattr_static(original, n) for n in OPTIONS if hasattr(original, n)}
    if not any(map(_finds_its_base_by_type, vars(original).values())):
        return (*ours, original), own
    taken = {name for kind in (*ours, Layer) for name in vars(kind)}
    inherited = dict[str, object]()
    for name, member in vars(original).items():
        if inspect.isfunction(member) and name not in taken:
            owner = next((base for base in original.__mro__[1:] if name in vars(base)), None)
            if owner is not None:
                own[name], inherited[name] = member, vars(owner)[name]
    return (*ours, type(original)(original.__name__, (original,), inherited)), own


@functools.cache
def patched_class(original: type[nn.Module]) -> type:
    is_frozen = not issubclass(original, internals.BatchNormBase)

    @functools.wraps(original.forward)
    def forward(self: Patched, *args: object, **keywords: object) -> object:
        if getattr(self, "_bnorm_original", None) is not original:
            # The layer was lazy, and has been built since this method was looked up.
            return self.forward(*args, **keywords)
        if torch.compiler.is_compiling():
            if self._bnorm_changes_call():
                return _intercepting_outside_compiler(self, *args, **keywords)
            return original.forward(self, *args, **keywords)
        x, is_plain = args[0] if args else None, self._bnorm_options is PYTORCH
        if isinstance(x, fx.Proxy):
            return (
                original.forward(self, *args, **keywords) if is_plain else interop.as_leaf(self, x)
            )
        if is_plain and leaves_to_its_own_forward(x, self._bnorm_record):
            return original.forward(self, *args, **keywords)
        if not is_frozen:
            return _intercepting(self, *args, **keywords)
        is_usual = len(args) == 1 and not keywords
        y = frozen_layers.forward(self, original, x, self._bnorm_record) if is_usual else None
        return original.forward(self, *args, **keywords) if y is None else y

    bases, members = _bases_and_methods(original)
    members |= {"forward": forward, "_bnorm_original": original, "__module__": original.__module__}
    return type(original)(original.__name__, bases, members)  # type: ignore[misc]


def new_patched(original: type) -> nn.Module:
    """Pickles name this function, as they cannot name a class that was made at run time."""
    return object.__new__(patched_class(original))
