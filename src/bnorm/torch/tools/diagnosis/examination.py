"""Run the stand-in on the batches, and gather all that the signs are read from."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bnorm.errors import BadValueError
from bnorm.host.progress import bar
from bnorm.layer import BatchNorm
from bnorm.torch import internals, scopes
from bnorm.torch.layers.base import options_of
from bnorm.torch.request import number
from bnorm.torch.tools import comparison, feeding, measuring
from bnorm.torch.tools.diagnosis import distances
from bnorm.torch.tools.diagnosis.observing import Observation, Seen
from bnorm.torch.tools.diagnosis.trials import AsServed
from bnorm.torch.tools.measuring import Measurement
from bnorm.torch.tools.standing_in import StandIn

_FEW = 4  # So many batches are kept, for the signs that need a pass of their own.


class Examined(NamedTuple):
    """One layer."""

    name: str
    module: nn.Module
    stored: BatchNorm
    seen: Seen
    with_dropout: Seen | None
    distance: distances.Distance  # of what it saw from what it stores
    why_still: str | None  # It is the reason why training does not move its statistics, if any.


def stored_in(layer: nn.Module) -> BatchNorm | None:
    """Return a NumPy layer with this one's values, as `bnorm check` would read them."""
    mean, options = layer.running_mean, options_of(layer)
    if not isinstance(mean, Tensor) or layer.running_var is None or not mean.numel():
        return None
    stored = BatchNorm(len(mean), options.convention)
    stored.eps, stored.fix_gamma = number(getattr(layer, "eps", 1e-5)), options.fix_gamma
    stored.momentum = number(getattr(layer, "momentum", None))
    counter = getattr(layer, "num_batches_tracked", None)
    stored.num_batches_tracked = 0 if counter is None else int(counter)
    for name in "weight", "bias", "running_mean", "running_var":
        values = measuring.whole(getattr(layer, name))
        setattr(
            stored, name, None if values is None else values.detach().cpu().double().numpy().copy()
        )
    return stored


def _squares(with_batch: list[Tensor], with_stored: list[Tensor]) -> Tensor:
    """Return the squared distance between the outputs, and the squared size of the first."""
    sums = torch.zeros(2, dtype=torch.float64, device="cpu")
    for first, second in zip(with_batch, with_stored, strict=False):
        if first.shape == second.shape:  # A detector's number of boxes may differ.
            first, second = (each.cpu().double().to_dense() for each in (first, second))
            is_masked = first.isinf() & (first == second)
            sums += torch.stack([(t[~is_masked] ** 2).sum() for t in (first - second, first)])
    return sums


def instance_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Return those that switch to stored statistics in eval mode."""
    named = model.named_modules()
    return {
        n: m
        for n, m in named
        if isinstance(m, internals.InstanceNormBase) and m.track_running_stats
    }


class Examination:
    def __init__(self, stand_in: StandIn, batches: feeding.Batches, call: feeding.Call) -> None:
        self.stand_in, self._call, self._few = stand_in, call, list[object]()
        self.skipped = dict[str, str]()
        for name, module in stand_in.model.named_modules():
            why = (
                measuring.why_not_measurable if name in stand_in.layers else scopes.why_out_of_reach
            )
            if reason := why(module):
                self.skipped[name] = reason
        self._names = [name for name in stand_in.layers if name not in self.skipped]
        plain, with_dropout = self._observation(), self._observation()
        with_dropout.with_dropout = True
        self.gap = self._run(batches, plain, with_dropout)
        self.layers = self._examined(plain, with_dropout)
        self.losses = dict[str, float]()  # The trials fill it.

    def _observation(self) -> Observation:
        return Observation(self.stand_in, self._names, self._call)

    def _outputs(self, way: Measurement, batch: object) -> list[Tensor]:
        """Return what the model gave, or what `call` gave if that ran only a part of the model."""
        given, model = list[object](), self.stand_in.model
        with way.in_force(), model.register_forward_hook(lambda *all: given.append(all[-1])):
            result = way.run(batch)
        return [each for each in comparison.tensors_in(given or result) if each.is_floating_point()]

    def _run(self, batches: feeding.Batches, plain: Observation, dropping: Observation) -> float:
        sums, served = (
            torch.zeros(2, dtype=torch.float64, device="cpu"),
            AsServed(self.stand_in, self._call),
        )
        with bar("Diagnosing", batches.expected) as advance:
            for batch in batches:
                sums += _squares(self._outputs(plain, batch), self._outputs(served, batch))
                self._outputs(dropping, batch)
                self._few += [feeding.copied(batch)] if len(self._few) < _FEW else []
                advance()
        if not batches.count:
            raise BadValueError(
                "batches is empty. If it is a generator, it may have been read already"
            )
        distance, size = sums.sqrt().tolist()
        return distance / size if size else math.nan

    def _examined(self, plain: Observation, dropping: Observation) -> list[Examined]:
        layers = []
        for name in dict.fromkeys([*plain.inputs, *self._names]):  # in the order of the first calls
            module, seen = self.stand_in.layers[name], plain.inputs.get(name)
            if seen is None or (stored := stored_in(module)) is None:
                did_run = module in self.stand_in.called
                self.skipped[name] = (
                    "it never called batch_norm" if did_run else "it was not called"
                )
                continue
            distance, still = (
                distances.from_stored(seen, stored),
                measuring.why_not_updated(name, self.stand_in),
            )
            layers.append(
                Examined(name, module, stored, seen, dropping.inputs.get(name), distance, still)
            )
        return layers

    def _observed(
        self, way: Observation, batches: Iterable[object], with_gradients: bool
    ) -> dict[str, Seen]:
        with way.in_force():
            for batch in batches:
                way.run(batch, with_gradients)
        return way.inputs

    def with_gradients(self) -> dict[str, Seen]:
        with torch.inference_mode(False):
            return self._observed(self._observation(), self._few[:1], True)

    def drifts(self, layers: Sequence[Examined], eps: float | None) -> list[float]:
        """Return how far these layers drift on a few batches, if every layer has this eps."""
        (way := self._observation()).eps = eps
        seen = self._observed(way, self._few, False)
        return [
            distances.from_stored(seen[m.name], m.stored).drift for m in layers if m.name in seen
        ]
