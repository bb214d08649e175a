"""`fold`, which merges each BatchNorm into the layer before it, or else into the one after it.

`watching` follows one call of the model, and `pairing` decides from it what could fold. Each pair
is then put under `guards`, and is left as it was if its seal breaks on the example.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from bnorm.errors import BadValueError, Error, UnsupportedError
from bnorm.torch import conversion, guards, internals
from bnorm.torch.guards import merging
from bnorm.torch.guards.pairs import LayerGuard, Pair
from bnorm.torch.guards.seals import PartedError
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import Layer, modules_of
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.layers.patched import Patched
from bnorm.torch.options import PYTORCH
from bnorm.torch.tools import comparison, standing_in
from bnorm.torch.tools.folding.pairing import Candidate, Pairing
from bnorm.torch.tools.folding.watching import Watch


def _tables_of(module: nn.Module) -> dict[str, dict[object, object]]:
    return {name: dict(each) for name, each in vars(module).items() if isinstance(each, dict)}


def _restorer(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """No tensor is written here, so each module's class and tables are all its state."""
    saved = [(each, type(each), dict(vars(each)), _tables_of(each)) for each in modules]

    def restore() -> None:
        for module, kind, attributes, contents in saved:
            module.__class__, module.__dict__ = kind, dict(attributes)
            for name, entries in contents.items():  # A hook's handle refers to the very table.
                attributes[name].clear()
                attributes[name].update(entries)

    return restore


def _agree(want: list[Tensor], got: list[Tensor], spacing: float) -> bool:
    """Rounding builds up over a deep network, to some tens of spacings."""
    limit = min(4000 * spacing, 0.08)
    is_same = [each.shape for each in want] == [each.shape for each in got]
    for before, after in zip(want, got, strict=True) if is_same else ():
        # Denormal numbers have fewer digits.
        least = torch.finfo(before.dtype).tiny if before.is_floating_point() else 0.0
        before, after = before.cpu().double(), after.cpu().double()
        sizes = before[before.isfinite()].abs()
        size = max(float(sizes.max()) if sizes.numel() else 0.0, least)
        is_same &= torch.allclose(after, before, rtol=0, atol=limit * size, equal_nan=True)
    return is_same


def _require_foldable(modules: list[nn.Module]) -> None:
    model, *_ = modules
    if model.training or any(swap.is_layer(each) and each.training for each in modules):
        raise BadValueError("the model is in training mode; call model.eval() first")
    if standing_in.is_sharded(model):
        raise UnsupportedError(
            "the model's parameters are sharded, and folded ones would not replace them. Load its "
            "full state dict into a copy that is not sharded, and fold that"
        )


@torch.inference_mode(False)
def _install(pair: Pair) -> str | None:
    """Fold a pair and guard it, or return the reason why its values cannot be folded."""
    layer, norm = pair.layer, pair.norm
    weight, bias = map(internals.parameters(layer).get, ("weight", "bias"))
    assert weight is not None
    arrays = internals.parameters(norm) | internals.buffers(norm)
    with torch.no_grad():
        if isinstance(result := merging.merged(pair, arrays, weight, bias), str):
            return result
    for name, values, like in zip(("weight", "bias"), result, (weight, bias), strict=True):
        needs_gradient = (weight if like is None else like).requires_grad
        internals.parameters(layer)[name] = nn.Parameter(values, needs_gradient)
    pair.install(vars(layer).get("_bnorm_guard") or LayerGuard(layer, hides_bias=bias is None))
    vars(layer)["_bnorm_folded"] = (*vars(layer).get("_bnorm_folded", ()), pair.name)
    return None


class _Folding:
    def __init__(
        self, model: nn.Module, run: Callable[[], list[Tensor]], excluded: set[nn.Module]
    ) -> None:
        self._model, self._run, watch = model, run, Watch(model)
        self._want, self._spacing = self._call(lambda: watch.run(run)), watch.coarsest()
        if not self._want:
            raise BadValueError("the model returned no tensor, so folding cannot be checked")
        pairing, named = Pairing(watch), model.named_modules()
        self.found = {m: pairing.candidates(name, m) for name, m in named if swap.is_layer(m)}
        for norm in excluded:
            self.found[norm] = [Candidate(pair, "it is excluded") for pair, _ in self.found[norm]]
        self._restore = _restorer(model.modules())

    def _call(self, run: Callable[[], list[Tensor]] | None = None) -> list[Tensor]:
        with (
            standing_in.preserved(self._model),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            return (run or self._run)()

    def _leave(self, pair: Pair, reason: str) -> None:
        sides = self.found[pair.norm]
        sides[:] = [Candidate(pair, reason) if each.pair is pair else each for each in sides]

    def _install_all(self) -> list[Pair]:
        self._restore()
        installed = []
        for sides in self.found.values():
            for pair in [pair for pair, obstacle in sides if pair and not obstacle]:
                if (reason := _install(pair)) is None:
                    installed.append(pair)
                    break
                self._leave(pair, reason)
        if installed:
            guards.guard_calls(self._model)
        return installed

    def _try(self, pairs: list[Pair]) -> list[Tensor] | None:
        """Return the outputs. If the example parts a pair, leave that one and return None."""
        begun, by_name = list[Pair](), {pair.name: pair for pair in pairs}
        with contextlib.ExitStack() as stack:
            for pair in pairs:
                first = pair.layer if pair.function else pair.norm
                hook = functools.partial(lambda pair, *given: begun.append(pair), pair)
                stack.enter_context(first.register_forward_pre_hook(hook))
            try:
                return self._call()
            except Exception as error:
                # Code that tests for a tensor fails in its own way, soon after it meets a seal.
                culprit = by_name.get(error.name) if isinstance(error, PartedError) else None
                if not (culprit or begun):
                    raise Error(
                        f"the folded model fails ({error}), so it is left as it was"
                    ) from error
                self._leave(
                    culprit or begun[-1],
                    "the model uses it, or the layer beside it, in another way",
                )
                return None

    def _differs_by_rounding(self, pairs: list[Pair]) -> bool:
        """Check each pair by itself, and give the rest of the model that pair's old result.

        Rounding alone can change a model's outputs by much, as when it swaps two scores in a sort.
        """
        ends = {pair.norm if pair.function else pair.layer for pair in pairs}
        ends -= {pair.layer for pair in pairs if pair.function}
        old, agreed = dict[nn.Module, Tensor](), list[bool]()

        def check(module: nn.Module, args: object, result: Tensor) -> Tensor:
            if module in old:
                agreed.append(_agree([old[module]], [result], self._spacing))
            return old.setdefault(module, result).clone()

        for prepare in self._restore, self._install_all:
            prepare()
            with contextlib.ExitStack() as stack:
                for module in ends:
                    stack.enter_context(module.register_forward_hook(check))
                got = self._call()
        return _agree(self._want, got, self._spacing) and all(agreed)

    def run(self) -> None:
        while (got := self._try(pairs := self._install_all())) is None:
            pass
        if not (_agree(self._want, got, self._spacing) or self._differs_by_rounding(pairs)):
            raise Error(
                "folding would change this model's outputs, so it is left as it was. Pass "
                "exclude= for the layers that it treats in a way of its own"
            )
        # The trial has shown that each layer passes on its new bias, as it must after `revert`.
        for pair in pairs:
            pair.partner.seal()


def fold(
    model: nn.Module, *inputs: object, exclude: conversion.Where = None, **keywords: object
) -> nn.Module:
    """Fold each BatchNorm into the convolution or Linear beside it, for inference, in place.

    It watches one call to find the pairs, and checks the outputs afterwards. Each pair is guarded:
    a later call that would use one half without the other raises. `revert` takes the guards off,
    and `report` says why a BatchNorm is left.

    Args:
        model: A module in eval mode that is not sharded.
        *inputs, **keywords: An example of the model's arguments.
        exclude: The BatchNorms to leave: a shell pattern on a layer's name, a list of those, or a
            function of the name and the layer.

    Returns:
        The model.

    Raises:
        bnorm.Error: If the model is in training mode or sharded, returns no tensor, or would give
            other outputs, or if `exclude` matches nothing. The model is then left as it was.
    """
    modules = modules_of(model)
    _require_foldable(modules)
    excluded = {*conversion.chosen_layers(model, exclude, "exclude")} if exclude else set()
    # These are watched as their own classes, and get bnorm's back if they stay.
    patched = {m: _restorer([m]) for m in modules if isinstance(m, Patched)}
    restore = _restorer(modules)
    try:
        for module in modules:
            if isinstance(module, Patched):
                module._bnorm_become(module._bnorm_original)
            elif isinstance(module, BatchNorm) and "_bnorm_guard" not in vars(module):
                vars(module).pop("_bnorm_record", None)
                if module._bnorm_options is PYTORCH:
                    module._bnorm_revert()
        run = functools.partial(comparison.outputs_of, model, inputs, keywords)
        (folding := _Folding(model, run, excluded)).run()
    except BaseException:
        restore()
        raise
    for norm, sides in folding.found.items():
        if "_bnorm_guard" not in vars(norm):
            patched.get(norm, lambda: None)()
            if isinstance(norm, Layer):
                norm._bnorm_revert()
            reasons = dict.fromkeys(filter(None, (obstacle for _, obstacle in sides)))
            vars(norm)["_bnorm_not_folded"] = ", and ".join(reasons)
        else:
            vars(norm).pop("_bnorm_not_folded", None)
        if pairs := [pair for pair, _ in sides if pair]:
            vars(norm)["_bnorm_pairs"] = pairs
    guards.guard_states(model)
    return model
