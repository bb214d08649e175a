"""`recalibrate`, which gives each BatchNorm the statistics of what it sees in eval mode.

One pass with batch statistics comes close if each batch is a fair sample of the data. Otherwise
there is a pass for each layer, which stops at that layer. Repeating whole passes in eval mode would
be no cheaper, and diverges before it settles.
"""

import collections
import contextlib
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bnorm.definition import batching, conventions, running
from bnorm.errors import BadTypeError, BadValueError, Error
from bnorm.host.progress import bar
from bnorm.torch import conversion, scopes
from bnorm.torch.layers.base import modules_of, options_of, synchronizes
from bnorm.torch.request import Maybe, Request, spanning
from bnorm.torch.scopes.accumulation import pooled
from bnorm.torch.tools import feeding, measuring
from bnorm.torch.tools.measuring import Channels, Measurement, Statistics
from bnorm.torch.tools.standing_in import StandIn

Value = TypeVar("Value")

# Batches are fair if their moments lie as near to the pooled ones as so many samples' would.
_FAIR = 25
# A layer that is called several times feeds itself, so its statistics are found by iteration.
_MOST_SWEEPS, _SETTLED = 8, 0.005


class _Seen(NamedTuple):
    """Both tensors have the rows that `pooled` takes."""

    values: Tensor
    deviations: Tensor  # These are of the calls' own deviations, weighted by their counts.
    calls: int
    samples: int  # It is the most in one call.
    is_shared: bool  # Some forward has called the layer more than once.

    def joined(self, other: "_Seen | None") -> "_Seen":
        if other is None:
            return self
        values = pooled([other.values, self.values])
        deviations = pooled([other.deviations, self.deviations])
        calls, samples = self.calls + other.calls, max(self.samples, other.samples)
        return _Seen(values, deviations, calls, samples, self.is_shared or other.is_shared)

    def is_fair(self) -> bool:
        """The mean of n normal samples has 1 / n of the variance, and their deviation half that."""
        (_, var, count), (deviation, of_deviations, _) = self.values, self.deviations
        if not (is_live := var > 0).any():
            return True
        of_means = var - deviation**2 - of_deviations
        share = max(float((each / var)[is_live].mean()) for each in (of_means, of_deviations))
        share *= self.calls / max(self.calls - 1, 1)
        # An image's many positions dilute the share. In a ResNet, batches of 8 had only 0.03.
        share *= 4 if self.samples < _FAIR else 1
        return max(share, self.calls / float(count.max())) <= 1 / _FAIR


class NotFiniteError(BadValueError):
    """A statistic that was measured cannot be stored."""


class _Enough(BaseException):
    """It ends a forward at the layer that is being measured. A model's handler lets it through."""


class _Pass(Measurement):
    """Every layer is measured, and uses the statistics of its plain batch."""

    def __init__(self, stand_in: StandIn, names: Sequence[str], call: feeding.Call) -> None:
        super().__init__(stand_in, names, call)
        self.seen: dict[str, _Seen] = {}

    def add(self, name: str, found: Tensor, x: Maybe) -> None:
        _, var, count = found
        deviations = torch.stack([var.sqrt(), torch.zeros_like(var), count])
        samples = int(count.max()) if x is None else len(x)
        seen = _Seen(found, deviations, int(count.any()), samples, self.calls[name] > 1)
        self.seen[name] = seen.joined(self.seen.get(name))

    def rewritten(self, channels: Channels, request: Request, found: Maybe) -> Request:
        plain = request.options._replace(batch_options=batching.of(request.mask))
        request, seen = request._replace(options=plain), self.seen[channels.layer]
        assert found is not None
        if found[2].max() >= _FAIR or seen.calls == 1 or request.group is not None:
            return super().rewritten(channels, request, found)
        # A short last batch then counts like any other.
        mean, var, _ = seen.values[:, ... if channels.positions is None else channels.positions]
        like = request.running.mean if request.running else request.inputs.mean
        inputs = request.inputs._replace(mean=mean.to(like), var=var.to(like))
        return request._replace(inputs=inputs, running=None)


class _LayerPass(_Pass):
    """Every layer uses the statistics that it has been given. At most one is measured."""

    target: str | None = None
    stops = False

    def modes(self) -> dict[nn.Module, bool]:
        return super().modes() | {self.layers[name]: False for name in self.with_own_moments}

    def measures(self, name: str) -> bool:
        return name == self.target

    def add(self, name: str, found: Tensor, x: Maybe) -> None:
        super().add(name, found, x)
        if self.stops:
            raise _Enough

    def rewritten(self, channels: Channels, request: Request, found: Maybe) -> Request:
        given = request.running or request.inputs
        inputs = request.inputs._replace(mean=given.mean, var=given.var)
        options = request.options._replace(batch_options=batching.of(request.mask))
        return request._replace(inputs=inputs, options=options, running=None, group=None)


def _from_all(mine: Value) -> list[Value]:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


def _in_step(
    stand_in: StandIn, batches: Iterable[Value]
) -> Generator[tuple[Value, bool], None, None]:
    """Yield each batch, and whether every process has one, so that the layers may communicate."""
    communicates = stand_in.is_sharded or any(map(synchronizes, stand_in.layers.values()))
    together = bool(spanning(None)) and communicates
    try:
        for batch in batches:
            together = together and all(_from_all(True))
            if not together and spanning(None) and stand_in.is_sharded:
                raise BadValueError("under FSDP every process needs the same number of batches")
            yield batch, together
    finally:
        if together:
            _from_all(False)


def _statistics(name: str, layer: Any, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance to store. A channel that saw nothing keeps its own."""
    mean, var, counts = seen
    rule = conventions.named(options_of(layer).convention)
    var = var * var.new_tensor([running.correction(rule, round(n)) for n in counts.tolist()])
    found = []
    for buffer, values in (layer.running_mean, mean), (layer.running_var, var):
        if not values.to(buffer.dtype).isfinite().all():
            raise NotFiniteError(f"the statistics of {name!r} are not finite in {buffer.dtype}")
        found.append(torch.where(counts > 0, values, measuring.whole(buffer).cpu().double()))
    return found[0], found[1]


def _has_moved(old: Statistics, new: Statistics) -> bool:
    for name, (mean, var) in new.items():
        moves = mean - old[name][0], var.sqrt() - old[name][1].sqrt()
        if any((each.abs() > _SETTLED * var.sqrt() + 1e-12).any() for each in moves):
            return True
    return False


class Recalibration:
    """It finds the statistics on a stand-in. All processes that take part decide alike."""

    def __init__(
        self, stand_in: StandIn, batches: Iterable[object], call: feeding.Call, is_alone: bool
    ) -> None:
        self._stand_in, self._batches, self._call = stand_in, batches, call
        self._is_alone = is_alone or not spanning(None)
        self.found: dict[str, tuple[Tensor, Tensor]] = {}
        self.calls = collections.Counter[str]()
        self.counts_stored_calls = False  # See `Measurement`.
        self._with_own_moments = set[str]()

    def _here(self, one: _Pass, advance: Callable[[], None]) -> dict[str, _Seen]:
        one.with_own_moments |= self._with_own_moments
        one.counts_stored_calls = self.counts_stored_calls
        alone = ((batch, False) for batch in self._batches)
        stream = alone if self._is_alone else _in_step(self._stand_in, self._batches)
        with one.in_force(self.found), contextlib.closing(stream):
            for batch, one.synchronizes in stream:
                with contextlib.suppress(_Enough):
                    one.run(batch)
                advance()
        self._with_own_moments |= one.with_own_moments
        return one.seen

    def _everywhere(self, one: _Pass, advance: Callable[[], None]) -> dict[str, _Seen]:
        """A process that fails takes part too, so that the others do not wait for it."""
        mine, joined = None, dict[str, _Seen]()
        try:
            mine = self._here(one, advance)
        finally:
            everyones = [mine] if self._is_alone else _from_all(mine)
        for rank, theirs in enumerate(everyones):
            if theirs is None:
                raise Error(f"recalibration failed in the process of rank {rank}")
            for name, seen in theirs.items():
                joined[name] = seen.joined(joined.get(name))
                self.calls[name] = max(self.calls[name], seen.calls)
        joined = {name: seen for name, seen in joined.items() if seen.calls}
        layers = self._stand_in.layers
        self.found |= {n: _statistics(n, layers[n], seen.values) for n, seen in joined.items()}
        return joined

    def _layer_by_layer(self, seen: dict[str, _Seen], title: str) -> None:
        names, is_shared = [*seen], any(each.is_shared for each in seen.values())
        # Nothing that is measured comes before the first layer, so that has its statistics.
        targets = names if is_shared else names[1:]
        for _ in range(_MOST_SWEEPS if is_shared else 1):
            before = dict(self.found)
            with bar(title, len(targets)) as advance:
                for name in targets:
                    one = _LayerPass(self._stand_in, names, self._call)
                    # FSDP must finish a forward that it has begun.
                    one.target, one.stops = (
                        name,
                        not (seen[name].is_shared or self._stand_in.is_sharded),
                    )
                    self._everywhere(one, lambda: None)
                    advance()
            if not _has_moved(before, self.found):
                return

    def run(self, names: Sequence[str], exact: bool | None, expected: int | None) -> Statistics:
        with bar("Recalibrating", expected) as advance:
            seen = self._everywhere(_Pass(self._stand_in, names, self._call), advance)
        if exact or (exact is None and not all(each.is_fair() for each in seen.values())):
            why = "" if exact else ", as the batches are small or sorted"
            self._layer_by_layer(seen, f"Going layer by layer{why}")
        return self.found


def _chosen(model: nn.Module, stand_in: StandIn, where: conversion.Where) -> list[str]:
    matches, chosen, left = conversion.matcher(where), [], set[str]()
    for name, module in stand_in.original.named_modules():
        if matches(stand_in.prefix + name, module) and (why := scopes.why_out_of_reach(module)):
            raise BadTypeError(f"{name!r} cannot be measured: {why}. Leave it out with where=")
    layers = conversion.chosen_layers(model, where)
    for name in (n for n in stand_in.layers if stand_in.original.get_submodule(n) in layers):
        reason = measuring.why_not_measurable(stand_in.layers[name])
        if reason := reason or measuring.why_not_updated(name, stand_in):
            left.add(reason)
        else:
            chosen.append(name)
    if not chosen:
        cure = " Call model.eval() first if that is not meant." * any("eval" in why for why in left)
        raise BadValueError(f"every layer is left alone, as {' or '.join(sorted(left))}.{cure}")
    return chosen


def recalibrate(
    model: nn.Module,
    batches: Iterable[object],
    call: feeding.Call | None = None,
    where: conversion.Where = None,
    exact: bool | None = None,
) -> nn.Module:
    """Give each BatchNorm the mean and variance of what it sees in eval mode, in place.

    It measures on a copy of the model, with dropout off, and writes only the statistics back.
    Layers that are frozen, never called, or in eval mode while the model trains are left alone.
    Under `torch.distributed` every process must call this, and each gets the statistics of all.

    Args:
        model: Any module, converted or not, in either mode.
        batches: Any iterable. A batch is a tensor, an (input, target) pair or a dict of keywords.
        call: For any other kind of batch, a function `call(model, batch)` that runs the model.
        where: The layers to measure, as in `configure`. The others use their stored statistics.
        exact: Whether to add a pass for each layer to the first. By default that is done if the
            batches are too small or too sorted for one pass to come close.

    Returns:
        The model.

    Raises:
        bnorm.Error: If no layer saw data, a statistic would not be finite, or the batches cannot
            be read again. Whatever is raised, the model is left exactly as it was.
    """
    modules_of(model, may_be_in_a_block=True)
    if not (exact is None or isinstance(exact, bool)):
        raise BadTypeError(f"exact is {exact!r}; use True, False or None")
    source = feeding.Batches(batches, exact is not False, way_out="exact=False for a single pass")
    names = _chosen(model, stand_in := StandIn(model), where)
    work = Recalibration(stand_in, source, call or feeding.usual_call, is_alone=False)
    if not (found := work.run(names, exact, source.expected)):
        raise BadValueError("no BatchNorm saw any data: the batches are empty, or none is called")
    for name, (mean, var) in found.items():
        layer = stand_in.original.get_submodule(name)
        measuring.write(layer.running_mean, mean)
        measuring.write(layer.running_var, var)
        if layer.momentum is None and isinstance(layer.num_batches_tracked, Tensor):
            # A plain average then gives the next batch its due weight.
            layer.num_batches_tracked.fill_(work.calls[name])
    return model
