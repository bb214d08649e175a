"""Layers that keep their own class and behaviour, and still get bnorm's kernels.

Such a layer is given a subclass of its class, made here, whose forward wraps the layer's own.
"""

import functools
import inspect
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.distributed import ProcessGroup

from bnorm.definition.conventions import CONVENTIONS, check_momentum
from bnorm.definition.operands import Inputs, Options, Running
from bnorm.torch import internals, routes
from bnorm.torch.fusion import records
from bnorm.torch.layers import classes, frozen, interop
from bnorm.torch.layers.common import Ours
from bnorm.torch.ops import sync
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Key, Peers, Request, number


class Adopted(Ours):
    _bnorm_original: type[nn.Module]
    # It holds the process group if the layer synchronizes. None is a group too: that of all.
    _bnorm_group: tuple[ProcessGroup | None] | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_adopted, (self._bnorm_original,), self.__getstate__()

    def _bnorm_revert(self) -> None:
        super()._bnorm_revert()
        classes.set_class(self, self._bnorm_original)


def _peers(layer: Adopted) -> Peers | None:
    group = layer._bnorm_group
    return sync.peers(*group) if group is not None and layer.training else None


class _Catch(internals.OwnMode):
    """Takes over `batch_norm`, for the length of one layer's forward and on its thread alone."""

    def __init__(self, layer: Adopted) -> None:
        super().__init__()
        self.layer, self.has_caught = layer, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self._batch_norm(*args, **(kwargs or {}))
        if func is torch.batch_norm and len(args) == 9:
            x, weight, bias, mean, var, training, momentum, eps, _ = args
            return self._batch_norm(x, mean, var, weight, bias, training, momentum, eps)
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Maybe,
        running_var: Maybe,
        weight: Maybe = None,
        bias: Maybe = None,
        training: bool = False,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        self.has_caught, record = True, self.layer._bnorm_record
        key, peers = None, _peers(self.layer) if training else None
        if type(input) is Tensor and peers is None and type(eps) is type(momentum) is float:
            arrays = input, weight, bias, running_mean, running_var, None
            conditions = Adopted, training, momentum, eps
            if (z := routes.repeat(arrays, conditions, record)) is not None:
                return z
            key = Key(arrays, conditions)

        inputs, running = Inputs(input, weight, bias), None
        if not training:
            inputs = inputs._replace(mean=running_mean, var=running_var)
        elif running_mean is None and running_var is None:
            running = Running(CONVENTIONS["torch"])
        else:
            momentum = number(momentum)
            momentum = momentum if type(momentum) is float else check_momentum(momentum)
            running = Running(CONVENTIONS["torch"], running_mean, running_var, None, momentum)
        request = Request(inputs, Options(1, number(eps)), running, peers, is_twin=True, key=key)
        return routes.normalize(request, record)


def _catching(layer: Adopted, *args: Any, **keywords: Any) -> Any:
    with _Catch(layer) as catch:
        result = layer._bnorm_original.forward(layer, *args, **keywords)
    if not catch.has_caught:
        if layer._bnorm_record is not None and torch.is_grad_enabled():
            records.note_unfused(layer._bnorm_record, "its own forward did not call batch_norm")
        if _peers(layer) and not isinstance(layer, nn.SyncBatchNorm):
            warnings.warn(
                f"{type(layer).__name__} is not synchronized: its forward did not call batch_norm",
                RuntimeWarning,
                stacklevel=2,
            )
    return result


_catching_outside_compiler = internals.outside_compiler(_catching)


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
    if not any(map(_finds_its_base_by_type, vars(original).values())):
        return (Adopted, original), {}
    own, inherited = dict[str, object](), dict[str, object]()
    for name, member in vars(original).items():
        if inspect.isfunction(member) and name not in {*vars(Adopted), *vars(Ours)}:
            owner = next((base for base in original.__mro__[1:] if name in vars(base)), None)
            if owner is not None:
                own[name], inherited[name] = member, vars(owner)[name]
    return (Adopted, type(original)(original.__name__, (original,), inherited)), own


@functools.cache
def adopted(original: type[nn.Module]) -> type:
    is_frozen = not issubclass(original, internals.BatchNormBase)

    @functools.wraps(original.forward)
    def forward(self: Adopted, *args: Any, **keywords: Any) -> Any:
        if getattr(self, "_bnorm_original", None) is not original:
            # The layer was lazy, and has been built since this method was looked up.
            return self.forward(*args, **keywords)
        if torch.compiler.is_compiling():
            if _peers(self):
                return _catching_outside_compiler(self, *args, **keywords)
        elif args and isinstance(args[0], fx.Proxy):
            if self._bnorm_group is not None:
                return interop.as_leaf(self, args[0])
        elif not is_frozen:
            return _catching(self, *args, **keywords)
        elif len(args) == 1 and not keywords:
            y = frozen.forward(self, original, args[0], self._bnorm_record)
            if y is not None:
                return y
        return original.forward(self, *args, **keywords)

    bases, members = _bases_and_methods(original)
    members |= {"forward": forward, "_bnorm_original": original, "__module__": original.__module__}
    return type(original)(original.__name__, bases, members)  # type: ignore[misc]


def new_adopted(original: type) -> nn.Module:
    """Pickles name this function, as they cannot name a class that was made at run time."""
    return object.__new__(adopted(original))
