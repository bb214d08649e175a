"""What became of each BatchNorm in a model."""

from typing import NamedTuple

from torch import nn

from bnorm.definition import activations
from bnorm.torch import conversion, fusion, prediction
from bnorm.torch.modules import OURS, Base


class Entry(NamedTuple):
    name: str
    converted: bool
    fused: str | None  # what was merged with it, such as "add + relu"
    reason: str | None  # why it was not converted, or not fused


class Report(list[Entry]):
    _is_prediction = False

    def __str__(self) -> str:
        width = max((len(entry.name) for entry in self), default=0)
        lines = []
        for name, converted, fused, reason in self:
            outcome = "converted, not fused" if converted else "left alone"
            lines.append(
                f"{name:<{width}}  {f'fused with {fused}' if fused else f'{outcome}: {reason}'}"
            )
        counts = (
            f"{sum(e.converted for e in self)} converted, {sum(bool(e.fused) for e in self)} fused"
        )
        lines.append(f"{len(self)} BatchNorm modules: {counts}")
        if self._is_prediction:
            lines.append("This is a prediction. Call the model, uncompiled, to see what runs.")
        return "\n".join(lines)


def _why_not_converted(module: nn.Module) -> str:
    if reason := vars(module).get("_bnorm_not_folded"):
        return f"it was not folded, as {reason}"
    if type(module) in OURS:
        return conversion.obstacle(module) or "convert has not been called"
    taken_by_fuse = f"{type(module).__name__} is a subclass or a frozen layer, which fuse takes"
    return conversion.obstacle(module) or taken_by_fuse


def report(model: nn.Module) -> Report:
    """One entry for each BatchNorm, with what its last call did. Print it for a table.

    Until the model has run, the entries are a prediction.
    """
    fusion.renew(model)
    layers = {name: each for name, each in model.named_modules() if conversion.is_layer(each)}
    habits = {name: vars(layer).get("_bnorm_habit") for name, layer in layers.items()}
    waiting = [not habit.has_run for habit in habits.values() if habit is not None]
    entries = Report()
    entries._is_prediction = bool(waiting) and all(waiting)
    predicted = prediction.predict(model) if entries._is_prediction else {}
    for name, layer in layers.items():
        habit = habits[name]
        own = activations.parse(layer.activation) if isinstance(layer, Base) else None
        outcome: prediction.Outcome
        if not conversion.is_ours(layer):
            outcome = None, _why_not_converted(layer)
        elif habit is not None and habit.has_run:
            outcome = habit.fused, None if habit.fused else habit.reason
        elif own is not None:
            outcome = own.name, None
        elif habit is None:
            outcome = None, "fuse has not been called since it joined the model"
        else:
            outcome = predicted.get(name, (None, prediction.NOT_CALLED))
        entries.append(Entry(name, conversion.is_ours(layer), *outcome))
    return entries
