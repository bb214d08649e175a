"""What became of each BatchNorm in a model, or of each call under `enable`."""

from typing import NamedTuple, overload

from torch import nn

from bnorm.definition import activations
from bnorm.host.text import as_text
from bnorm.torch import override
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import Layer, is_converted, modules_of, options_of
from bnorm.torch.override import registration, tally
from bnorm.torch.routes import fallback
from bnorm.torch.tools import prediction
from bnorm.torch.tools.prediction import Outcome

_NOT_CALLED = Outcome(reason="it has not run with gradients, and only a backward is fused")


class Entry(NamedTuple):
    name: str
    converted: bool
    fused: str | None  # What was merged with it, such as "relu".
    reason: str | None  # Why it was not converted, or not fused.


class Report(list[Entry]):
    _is_prediction = False
    folded: tuple[str, ...] = ()  # These are the names of the BatchNorms that `fold` has removed.
    _was_folded = False

    def __str__(self) -> str:
        width = max((len(as_text(entry.name)) for entry in self), default=0)
        lines = []
        for name, converted, fused, reason in self:
            outcome = "converted, not fused" if converted else "left alone"
            lines.append(
                f"{as_text(name):<{width}}  "
                + as_text(f"fused with {fused}" if fused else f"{outcome}: {reason}")
            )
        counts = (
            f"{sum(e.converted for e in self)} converted, {sum(bool(e.fused) for e in self)} fused"
        )
        if self._was_folded:
            lines.append(f"{len(self.folded)} folded, {len(self)} left")
        if not self._was_folded or any(entry.converted for entry in self):
            lines.append(f"{len(self)} BatchNorm modules: {counts}")
        if self._is_prediction:
            lines.append("This is a prediction. Call the model, uncompiled and with gradients.")
        return "\n".join(lines)


def _why_not_converted(module: nn.Module) -> str:
    if reason := vars(module).get("_bnorm_not_folded"):
        return f"it was not folded, as {reason}"
    if not swap.needs_patching(module):
        return swap.obstacle(module) or "convert has not been called"
    taken_by_fuse = f"{type(module).__name__} is a subclass or a frozen layer, which fuse takes"
    return swap.obstacle(module) or taken_by_fuse


def _recorded(layer: nn.Module) -> Outcome | None:
    """Return what the layer's last call with gradients did, if it has had one since `fuse`."""
    record = layer._bnorm_record if isinstance(layer, Layer) else None
    if record is None or not (record["fused"] or record["reason"]):
        return None
    return Outcome(fused=record["fused"]) if record["fused"] else Outcome(reason=record["reason"])


def _outcome(layer: nn.Module, predicted: Outcome | None) -> Outcome:
    if not is_converted(layer):
        return Outcome(reason=_why_not_converted(layer))
    if recorded := _recorded(layer):
        return recorded
    if own := activations.parse(options_of(layer).activation):
        return Outcome(fused=own.name)
    if layer._bnorm_record is None:
        return Outcome(reason="fuse has not been called since it joined the model")
    tensor = next(layer.buffers(), next(layer.parameters(), None))
    if tensor is not None and fallback.is_on_a_gpu(tensor) and fallback.leaves_every_gpu_call():
        return Outcome(reason=fallback.ON_A_GPU)
    return predicted or _NOT_CALLED


@overload
def report(model: nn.Module) -> Report: ...
@overload
def report() -> tally.Report: ...
def report(model: nn.Module | None = None) -> Report | tally.Report:
    """List each BatchNorm, with what its last call with gradients did. Print it for a table.

    Until the model has had such a call, the entries are a prediction.

    Args:
        model: Any module. Without one, the list says what `enable` has served and left instead:
            each entry has an `operation`, its `backend` or else the `reason` why it was left to
            PyTorch, and the number of `calls`, of which so many ran `in_python`.

    Returns:
        A list with an entry for each BatchNorm: its `name`, whether it is `converted`, what it
        `fused` with, and the `reason` if it did not fuse or fold. The list's `folded` has the
        names of those that `fold` removed.

    Raises:
        bnorm.Error: If `model` is not a module.
    """
    if model is None:
        return tally.Report(override.is_enabled(), registration.without_front)
    modules = modules_of(model)
    layers = {name: each for name, each in model.named_modules() if swap.is_layer(each)}
    fused = [each for each in layers.values() if isinstance(each, Layer) and each._bnorm_record]
    entries = Report()
    entries.folded = tuple(name for each in modules for name in vars(each).get("_bnorm_folded", ()))
    entries._was_folded = bool(entries.folded) or any(
        "_bnorm_not_folded" in vars(m) for m in modules
    )
    entries._is_prediction = bool(fused) and not any(map(_recorded, fused))
    predicted = prediction.predict(model) if entries._is_prediction else {}
    for name, layer in layers.items():
        entries.append(Entry(name, is_converted(layer), *_outcome(layer, predicted.get(name))))
    return entries
