"""Try each cure on the stand-in. It is fitted on the even batches, and scored on the odd ones."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from bnorm.errors import BadTypeError, BadValueError
from bnorm.host.progress import bar
from bnorm.torch import internals
from bnorm.torch.tools import feeding
from bnorm.torch.tools.diagnosis.observing import Observation
from bnorm.torch.tools.measuring import Measurement, Statistics
from bnorm.torch.tools.recalibration import NotFiniteError, Recalibration
from bnorm.torch.tools.standing_in import StandIn

Loss = Callable[[Any, Any], object]

# On a healthy model, recalibrating won 13 of 20 draws by up to 13%. Real faults gained over 50%.
_LEAST_GAIN = 0.2


def wins(losses: Mapping[str, float], name: str) -> bool:
    stored, tried = losses.get("stored", math.nan), losses.get(name, math.nan)
    if not math.isfinite(stored):
        return math.isfinite(tried)
    return stored - tried > _LEAST_GAIN * abs(stored)


@dataclasses.dataclass
class _Alternate:
    batches: Iterable[object]
    start: int

    def __iter__(self) -> Iterator[object]:
        """With the same random numbers, a loader that shuffles gives the same two halves."""
        with internals.same_random_state():
            yield from itertools.islice(self.batches, self.start, None, 2)


class AsServed(Measurement):
    """The model runs in eval mode, but for the modules that are `in_training`."""

    def __init__(
        self, stand_in: StandIn, call: feeding.Call, in_training: Iterable[nn.Module] = ()
    ) -> None:
        super().__init__(stand_in, (), call)
        self._in_training = dict.fromkeys(in_training, True)

    def modes(self) -> dict[nn.Module, bool]:
        return self._in_training


class Trials:
    def __init__(
        self, stand_in: StandIn, batches: feeding.Batches, call: feeding.Call, loss: Loss
    ) -> None:
        if batches.count < 2:
            raise BadValueError(
                "loss= needs at least two batches: one to fit a cure, one to score it"
            )
        self._stand_in, self._batches, self._call, self._loss = stand_in, batches, call, loss
        self.losses: dict[str, float] = {}

    def _of_batch(self, way: Measurement, batch: object) -> float:
        target = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else batch
        target = feeding.on_its_device(self._stand_in.model, feeding.copied(target))
        with torch.no_grad():
            loss: Any = self._loss(way.run(batch), target)
        if not isinstance(loss, int | float) and math.prod(getattr(loss, "shape", [0])) != 1:
            raise BadTypeError(f"loss gave a {type(loss).__name__} that is not one number")
        return float(loss)

    def _score(self, name: str, way: Measurement, statistics: Statistics | None = None) -> None:
        with way.in_force(statistics), bar(f"Trying: {name}", self._batches.count // 2) as advance:
            losses = []
            for batch in _Alternate(self._batches, 1):
                losses.append(self._of_batch(way, batch))
                advance()
        self.losses[name] = sum(losses) / len(losses)

    def try_statistics(self, names: Sequence[str]) -> None:
        stand_in, call = self._stand_in, self._call
        self._score("stored", AsServed(stand_in, call))
        if not names:
            return
        self._score("batch", Observation(stand_in, names, call))
        work = Recalibration(stand_in, _Alternate(self._batches, 0), call, is_alone=True)
        work.counts_stored_calls = True
        try:
            found = work.run(names, None, (self._batches.count + 1) // 2)
        except NotFiniteError:
            self.losses["recalibrated"] = math.nan
        else:
            self._score("recalibrated", AsServed(stand_in, call), found)

    def try_eps(self, names: Sequence[str], eps: float) -> None:
        layers = [self._stand_in.layers[name] for name in names]
        own = [layer.eps for layer in layers]
        try:
            for layer in layers:
                vars(layer)["eps"] = eps
            self._score("eps", AsServed(self._stand_in, self._call))
        finally:
            for layer, value in zip(layers, own, strict=True):
                vars(layer)["eps"] = value

    def try_instances(self, norms: Iterable[nn.Module]) -> None:
        self._score("instance", AsServed(self._stand_in, self._call, norms))
