"""Layers that keep their own class and behaviour, and still get bnorm's kernels.

Such a layer is given a subclass of its class, made here, whose forward wraps the layer's own.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnorm.definition.conventions import CONVENTIONS, check_momentum
from bnorm.definition.operands import Inputs, Options
from bnorm.torch import frozen, internals, routes, sync, tools
from bnorm.torch.batches import Batch
from bnorm.torch.functional import number
from bnorm.torch.fusion.habits import Habit


class Adopted(nn.Module):
    """Its names have a prefix, since the class that it is mixed with is someone else's."""

    _bnorm_original: type
    _bnorm_habit: Habit | None = None
    _bnorm_group: tuple[Any] | None = None  # holds the process group, if the layer synchronizes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._bnorm_original,), self.__getstate__()

    def named_modules(self, *args: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(self, internals.BatchNormBase):
            tools.introduce(type(self))
        return super().named_modules(*args, **keywords)

    def __prepare_scriptable__(self) -> None:
        tools.refuse_script()


def _joins(layer: Adopted) -> bool:
    group = layer._bnorm_group
    return group is not None and layer.training and sync.spans_processes(group[0])


class _Catch(torch.overrides.TorchFunctionMode):
    """Takes over `batch_norm`, for the length of one layer's forward and on its thread alone."""

    def __init__(self, layer: Adopted) -> None:
        super().__init__()
        self.layer, self.caught = layer, False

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
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        layer, self.caught = self.layer, True
        inputs, batch = Inputs(routes.in_stock_order(input), weight, bias), None
        if training:
            share = None if running_mean is None else check_momentum(number(momentum))
            batch = Batch(CONVENTIONS["torch"], running_mean, running_var, None, share)
            if layer._bnorm_group is not None and _joins(layer):
                batch = batch._replace(synchronized=True, group=layer._bnorm_group[0])
        else:
            inputs = inputs._replace(mean=running_mean, var=running_var)
        return routes.normalize(inputs, Options(1, number(eps)), batch, layer._bnorm_habit)


def _catching(layer: Adopted, own: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    with _Catch(layer) as catch:
        result = own(*args, **keywords)
    if not catch.caught:
        if layer._bnorm_habit is not None:
            layer._bnorm_habit.begin("its own forward did not call batch_norm")
        if _joins(layer) and not isinstance(layer, nn.SyncBatchNorm):
            warnings.warn(
                f"{type(layer).__name__} is not synchronized: its forward did not call batch_norm",
                RuntimeWarning,
                stacklevel=2,
            )
    return result


_outside_compiler = torch.compiler.disable(_catching)


@functools.cache
def adopted(original: type) -> type:
    is_frozen = not issubclass(original, internals.BatchNormBase)

    @functools.wraps(original.forward)  # type: ignore[attr-defined]
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if (
            kind not in type(self).__mro__
        ):  # it was lazy, and has been built since this was looked up
            return self.forward(*args, **keywords)
        own = super(kind, self).forward  # type: ignore[arg-type]
        if torch.compiler.is_compiling():
            if _joins(self):
                return _outside_compiler(self, own, *args, **keywords)
        elif args and isinstance(args[0], fx.Proxy):
            if self._bnorm_group is not None:
                return tools.as_leaf(self, args[0], None)
        elif not is_frozen:
            return _catching(self, own, *args, **keywords)
        elif len(args) == 1 and not keywords:
            y = frozen.forward(self, original, args[0], self._bnorm_habit)
            if y is not None:
                return y
        return own(*args, **keywords)

    members = {"forward": forward, "_bnorm_original": original, "__module__": original.__module__}
    kind: type = type(original)(original.__name__, (Adopted, original), members)
    return kind


def _blank(original: type) -> Any:
    """Pickles name this function, as they cannot name a class that was made at run time."""
    return object.__new__(adopted(original))
