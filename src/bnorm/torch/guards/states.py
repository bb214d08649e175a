"""Load a state dict into a folded model, whichever of the pairs are folded in that state."""

import collections
import functools
from collections.abc import Callable, MutableMapping

import torch
from torch import Tensor, nn

from bnorm.errors import BadValueError
from bnorm.torch import internals
from bnorm.torch.guards import merging
from bnorm.torch.guards.pairs import LayerGuard, Pair

State = MutableMapping[str, Tensor]


def _plain_keys(pair: Pair) -> dict[str, str]:
    """Return the keys of the BatchNorm's children, each with its name in a folded state."""
    plain = {id(each): key for key, each in pair.plain().state_dict(keep_vars=True).items()}
    own = nn.Module.state_dict(pair.norm, keep_vars=True)
    return {key: plain[id(each)] for key, each in own.items() if id(each) in plain}


class _Fitting:
    """It rewrites the state for one module and all in it. The model changes only at the end."""

    def __init__(self, module: nn.Module, state: State, prefix: str) -> None:
        self._state, self._given = state, dict(state)
        self._changes: list[Callable[[], object]] = []
        self._places = collections.defaultdict[nn.Module, list[str]](list)
        for name, each in module.named_modules(remove_duplicate=False):
            self._places[each].append(f"{prefix}{name}." if name else prefix)

    def _read(self, state: State, module: nn.Module, name: str) -> Tensor | None:
        return next((state[at + name] for at in self._places[module] if at + name in state), None)

    def _write(self, module: nn.Module, **values: Tensor | None) -> None:
        for at in self._places[module]:
            for name, value in values.items():
                self._state.pop(at + name, None)
                self._state.update({} if value is None else {at + name: value})

    def _fit_bias(self, layer: nn.Module) -> None:
        """Whichever of the layer and the state lacks a bias gets one of zeros."""
        given, own = self._read(self._state, layer, "bias"), internals.parameters(layer)
        if given is None and own.get("bias") is not None:
            self._write(layer, bias=torch.zeros_like(own["bias"]))
        elif given is not None and own.get("bias") is None:
            zeros = nn.Parameter(own["weight"].new_zeros(given.shape), own["weight"].requires_grad)
            self._changes.append(functools.partial(setattr, layer, "bias", zeros))

    def _fold(self, pair: Pair, arrays: dict[str, Tensor | None]) -> None:
        weight, bias = (self._read(self._state, pair.layer, name) for name in ("weight", "bias"))
        own, needed = pair.partner.array("weight"), arrays.keys() & {"weight", "bias"}
        vectors = [arrays[name] for name in ("running_mean", "running_var", *needed)]
        has_bias = bias is not None or pair.partner.hides_bias
        has_vectors = all(each is not None and each.shape == (pair.channels,) for each in vectors)
        if weight is None or weight.shape != own.shape or not (has_bias and has_vectors):
            raise _in_part(pair)
        weight = weight.to(torch.promote_types(weight.dtype, own.dtype))
        if isinstance(result := merging.merged(pair, arrays, weight, bias), str):
            self._changes.append(functools.partial(_unfold, pair, result))
            self._fit_bias(pair.layer)
        else:
            self._write(pair.layer, weight=result[0], bias=result[1])
            self._write(pair.norm, **dict.fromkeys(arrays))

    def _fit(self, norm: nn.Module, pairs: list[Pair]) -> None:
        folded: Pair | None = vars(norm).get("_bnorm_guard")
        keys = _plain_keys(folded or pairs[0])
        tables = folded.tables if folded else (internals.parameters(norm), internals.buffers(norm))
        own = {name: each for table in tables for name, each in table.items() if each is not None}
        arrays = {name: self._read(self._given, norm, name) for name in own}
        if any(each is not None and name not in keys.values() for name, each in arrays.items()):
            if folded:
                self._fold(folded, arrays)
            return
        for key, plain in keys.items():
            if (value := self._read(self._given, norm, plain)) is not None:
                self._write(norm, **{plain: None, key: value})
        layers = [p.layer for p in pairs if self._read(self._given, p.layer, "weight") is not None]
        if all(self._read(self._given, layer, "bias") is None for layer in layers):
            if folded and folded.layer in layers:  # A folded layer would have a bias.
                raise _in_part(folded)
            return
        for layer in layers:
            self._fit_bias(layer)
        if not folded:
            values = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1 - pairs[0].eps}
            same = {n: torch.full_like(a, values[n]) if n in values else a for n, a in own.items()}
            self._write(norm, **same)

    def run(self) -> None:
        for module in [*self._places]:
            if pairs := vars(module).get("_bnorm_pairs"):
                self._fit(module, pairs)
        for change in self._changes:
            change()


def _in_part(pair: Pair) -> BadValueError:
    return BadValueError(
        f"{pair.name!r} is folded into the layer beside it, and the state has only a part of that "
        "pair, or other shapes. Load the state into the whole model, or before you fold"
    )


def _unfold(pair: Pair, reason: str) -> None:
    pair.remove()
    weight, own = internals.parameters(pair.layer)["weight"], vars(pair.layer)
    pair.norm.to(weight.device, None if weight.element_size() < 4 else weight.dtype)
    own["_bnorm_folded"] = tuple(name for name in own["_bnorm_folded"] if name != pair.name)
    vars(pair.norm)["_bnorm_not_folded"] = reason


def load_folded(module: nn.Module, state: State, prefix: str, *rest: object) -> None:
    """It stands in for the method by which a module takes its own part of a state."""
    _Fitting(module, state, prefix).run()
    guard = vars(module).get("_bnorm_guard")
    if isinstance(guard, Pair):  # A folded state lacks the children that the forward does not call.
        called = _plain_keys(guard)
        for key, value in nn.Module.state_dict(module).items():
            state.update({} if key in called else {prefix + key: value})
    kind = nn.Module if isinstance(guard, Pair) else type(module)
    getattr(kind, internals.LOAD_OWN_STATE)(module, state, prefix, *rest)
    if isinstance(guard, LayerGuard):
        guard.seal()  # `assign=True` takes the seals away.
