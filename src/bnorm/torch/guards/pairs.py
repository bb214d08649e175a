"""The guards of a folded pair's two modules, which keep their class and their place.

A guard puts seals, and a few methods, among its module's own attributes, where they hide those of
the class. The first module seals its result, and the second opens it.
"""

import dataclasses
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bnorm.errors import BadValueError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.guards.seals import Array, Result, fail, opened, refuse
from bnorm.torch.layers.base import options_of
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.layers.patched import recognize

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
FUNCTIONS: dict[Callable[..., Tensor], str] = {F.linear: "linear"} | {
    getattr(F, name): name
    for name in (f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123")
}

_VERSION = 1  # of a guard in a pickle
_SIMPLE = (bool, int, float, str, type(None))
# With these, a forward can learn nothing of its input but the rank.
_HARMLESS = {
    *("F", "torch", "nn", "functional", "batch_norm", "super", "__class__", "forward"),
    *("_assert", "ndim", "dim", "float", "add_"),
}
_REPLACED = "comes after one of their parameters, buffers or settings was replaced"


def is_stock(layer: nn.Module) -> bool:
    """Whether it runs the code of PyTorch's Linear, or of a convolution that is not transposed."""
    base = next((kind for kind in (*CONVOLUTIONS, nn.Linear) if isinstance(layer, kind)), None)
    return base is not None and all(
        name not in vars(layer) and getattr(type(layer), name, None) == getattr(base, name, None)
        for name in ("forward", "_conv_forward", "__call__")
    )


def pads_with_zeros(layer: nn.Module) -> bool:
    """The zeros would not get the BatchNorm's shift, which a folded bias gives every position."""
    if not isinstance(layer, CONVOLUTIONS) or layer.padding_mode != "zeros":
        return False
    if isinstance(layer.padding, str):
        return layer.padding == "same" and max(layer.kernel_size) > 1
    return any(layer.padding)


def _names_in_forward(norm: nn.Module) -> set[str]:
    """Return all that a subclass's forward names. A forward that can reach more has the name ""."""
    names = set()
    for kind in type(norm).__mro__:
        if "forward" in vars(kind) and not kind.__module__.startswith("torch.nn."):
            code = getattr(vars(kind)["forward"], "__code__", None)
            if code is None or code.co_argcount != 2 or types.CodeType in map(type, code.co_consts):
                names.add("")
            else:
                names.update(code.co_names, code.co_freevars)
    return names


def _layer_arguments(
    input: Tensor, weight: object, bias: object = None, *rest: object, **keywords: object
) -> tuple[Tensor, object, object, Sequence[object], Mapping[str, object]]:
    return input, weight, bias, rest, keywords


class LayerGuard:
    """A convolution or a Linear, with a BatchNorm folded into either side or into both."""

    def __init__(self, layer: nn.Module, hides_bias: bool) -> None:
        self.layer, self.hides_bias = layer, hides_bias  # The fold gave the layer its bias.
        self.takes: Pair | None = None
        self.gives: Pair | None = None
        self.axis = 1 - internals.parameters(layer)["weight"].dim()  # It counts from the end.
        vars(layer).update(
            _bnorm_guard=self, **{"forward": self.forward} if is_stock(layer) else {}
        )
        self.seal(shows_bias=True)

    @property
    def name(self) -> str:
        return next(pair.name for pair in (self.gives, self.takes) if pair is not None)

    def seal(self, shows_bias: bool = False) -> None:
        bias = Array(self, "bias") if shows_bias or not self.hides_bias else None
        vars(self.layer).update(weight=Array(self, "weight"), bias=bias)

    def remove(self, pair: "Pair") -> None:
        self.takes, self.gives = (None if p is pair else p for p in (self.takes, self.gives))
        if self.takes is None and self.gives is None:
            for name in "_bnorm_guard", "weight", "bias":
                vars(self.layer).pop(name, None)
            if getattr(vars(self.layer).get("forward"), "__self__", None) is self:
                del vars(self.layer)["forward"]

    def array(self, name: str) -> Tensor:
        """Assigning a parameter takes its seal away."""
        if name not in self.layer.__dict__ or (found := self.layer._parameters[name]) is None:
            refuse(self.name, _REPLACED)
        return found

    def forward(self, input: Tensor) -> object:
        """This is PyTorch's forward, less its way through `intercept`."""
        if self.takes is not None:
            input = opened(input, self.takes, self.axis, can_repeat=True)
            if pads_with_zeros(self.layer):
                refuse(self.takes.name, _REPLACED)
        own, arrays = self.layer.__dict__, self.layer._parameters
        if "weight" not in own or "bias" not in own or (bias := arrays["bias"]) is None:
            refuse(self.name, _REPLACED)
        compute: Any = F.linear if self.axis == -1 else self.layer._conv_forward
        y = compute(input, arrays["weight"], bias)
        return y if self.gives is None else Result(self.gives, y, self.axis)

    def intercept(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Result:
        pair = self.gives
        if pair is not None and self.takes is None and FUNCTIONS.get(function) == pair.function:
            x, weight, bias, rest, keywords = _layer_arguments(*args, **kwargs)
            has_bias = self._is_own(bias, "bias") or (bias is None and self.layer.bias is None)
            if has_bias and self._is_own(weight, "weight"):
                values = weight._tensor()  # type: ignore[attr-defined]
                shift = self.array("bias").to(values) if bias is None else bias._tensor()  # type: ignore[attr-defined]
                y = function(x, values, shift, *rest, **keywords)
                return Result(pair, y, self.axis)
        refuse(self.name, "computes with that layer's weight or bias in another way")

    def _is_own(self, seal: object, name: str) -> bool:
        return type(seal) is Array and seal._guard is self and seal._name == name


@dataclasses.dataclass(eq=False)
class Pair:
    """A BatchNorm and a layer that it could fold into. Once installed, it guards the BatchNorm."""

    name: str
    norm: Any
    layer: Any
    function: str | None  # The layer before computes with this one. It is None for a layer after.
    eps: float
    children: tuple[str, ...]  # The BatchNorm applies these to its result,
    activation: nn.Module | None  # and one of bnorm's then applies this.
    rank: int
    version: int = _VERSION

    def __setstate__(self, state: dict[str, object]) -> None:
        if state["version"] != _VERSION:
            raise UnsupportedError("this model was folded by a newer bnorm; upgrade to open it")
        vars(self).update(state)

    def install(self, guard: LayerGuard) -> None:
        norm, own, record = self.norm, vars(self.norm), options_of(self.norm)
        self.options = record.activation, record.axis, record.fix_gamma
        self.channels, self.partner = len(norm.running_mean), guard
        guard.takes, guard.gives = (guard.takes, self) if self.function else (self, guard.gives)
        self.tables = internals.swap_tables(norm, ({}, {}))
        arrays = self.tables[0] | self.tables[1]
        self.seals = {n: None if a is None else Array(self, n) for n, a in arrays.items()}
        # While the rank and these are as in the example, the forward takes the example's path.
        names = _names_in_forward(norm) | {"training", "eps"}
        self.settings = {n: own[n] for n in names if isinstance(own.get(n, ...), _SIMPLE)}
        fixed = self.settings | self.seals
        self.fixed_in, self.fixed = operator.itemgetter(*fixed), tuple(fixed.values())
        names -= {*_HARMLESS, "eps", *fixed, *internals.children(norm)}
        # A frozen layer's own arithmetic cannot run on seals.
        self.has_one_path = not (names and isinstance(norm, internals.BatchNormBase))
        self.is_ours = isinstance(norm, BatchNorm)
        is_direct = self.function is not None and self.rank + guard.axis == 1
        self.quick_rank = self.rank if is_direct and self.has_one_path and not self.is_ours else 0
        own.update(self.seals, _bnorm_guard=self, **{n: getattr(self, n) for n in self._METHODS})

    _METHODS = ("forward", "extra_repr", "state_dict", "__prepare_scriptable__")

    def remove(self) -> None:
        """The BatchNorm has the arrays again that it had when it was folded."""
        self.partner.remove(self)
        for name in "_bnorm_guard", *self._METHODS, *self.seals:
            vars(self.norm).pop(name, None)
        internals.swap_tables(self.norm, self.tables)

    def what_is_left(self) -> list[nn.Module]:
        modules = *map(internals.children(self.norm).get, self.children), self.activation
        return [each for each in modules if each is not None and type(each) is not nn.Identity]

    def plain(self) -> nn.Module:
        """Return the module that `revert` puts in the BatchNorm's place."""
        left = self.what_is_left()
        return left[0] if len(left) == 1 else nn.Sequential(*left) if left else nn.Identity()

    def state_dict(self, *args: Any, **keywords: Any) -> Mapping[str, object]:
        return self.plain().state_dict(*args, **keywords)

    def extra_repr(self) -> str:
        return "folded"

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("TorchScript cannot compile guards; call bnorm.torch.revert first")

    def array(self, name: str) -> NoReturn:
        refuse(self.name, f"reads its {name}")

    def _check(self) -> None:
        if self.norm.training:
            fail(BadValueError(f"{self.name!r} is folded, and cannot train; call model.eval()"))
        for name, seal in self.seals.items():
            if self.norm.__dict__.get(name, ...) is not seal:
                refuse(self.name, _REPLACED)

    def _normalized(self, x: Any) -> Any:
        """Do what is left of the normalization itself, which is to open a seal or to make one."""
        axis = self.options[1]
        if self.function is not None:
            return opened(x, self, axis)
        if x.shape[axis] != self.channels:
            refuse(self.name, "gives it another number of channels")
        # The caller may write over x before the layer reads it.
        return Result(self, x.clone(memory_format=internals.result_format(x)), axis)

    def _needs_own_forward(self, args: Sequence[Any], keywords: Mapping[str, object]) -> bool:
        self._check()
        is_same = all(self.norm.__dict__.get(n, ...) == v for n, v in self.settings.items())
        if not self.is_ours:
            is_usual = self.has_one_path and is_same and len(args) == 1 and not keywords
            return not (is_usual and args[0].ndim == self.rank)
        record = options_of(self.norm)
        if not is_same or (record.activation, record.axis, record.fix_gamma) != self.options:
            refuse(self.name, _REPLACED)
        if not args or any(each is not None for each in (*args[1:], *keywords.values())):
            refuse(self.name, "gives it a residual, a mask or a keyword")
        internals.check_rank(self.norm, args[0])
        return False

    def forward(self, *args: Any, **keywords: object) -> object:
        """Between convolutions Python runs with cold caches, so the usual call comes first."""
        own = self.norm.__dict__
        try:
            (seal,) = args
            is_usual = (
                seal._guard is self
                and seal._is_fresh
                and (x := seal._value).ndim == self.quick_rank
                and not (keywords or is_dynamo_compiling())
                and self.fixed_in(own) == self.fixed
            )
        except (ValueError, AttributeError, KeyError):
            is_usual = False
        if is_usual:
            seal._is_fresh = False
        elif self._needs_own_forward(args, keywords):
            return type(self.norm).forward(self.norm, *args, **keywords)
        else:
            x = self._normalized(args[0])
        for name in self.children:
            child = own["_modules"][name]
            if type(child) is not nn.Identity or internals.has_forward_hooks(child):
                x = child(x)
        return x if self.activation is None else self.activation(x)

    def intercept(
        self, function: object, args: Sequence[Any], kwargs: Mapping[str, object]
    ) -> object:
        given = recognize(function, args, kwargs)
        if given is None or given.training or given.eps != self.eps or self.options[1] != 1:
            refuse(self.name, "computes with its parameters or buffers in another way")
        for name in "running_mean", "running_var", "weight", "bias":
            if getattr(given, name) is not self.seals.get(name):
                refuse(self.name, f"normalizes with another {name}")
        self._check()
        return self._normalized(given[0])
