"""`diagnose`, which finds why a model is good in training mode and bad in eval mode."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.checkpoints import health
from bnorm.errors import BadValueError
from bnorm.layer import BatchNorm
from bnorm.torch import internals
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import modules_of, options_of
from bnorm.torch.request import number
from bnorm.torch.tools import comparison, feeding, measuring
from bnorm.torch.tools.diagnosis import causes
from bnorm.torch.tools.diagnosis.observing import Observation
from bnorm.torch.tools.diagnosis.result import Diagnosis, Finding, Row

# These make the statistics miss, so their findings come before those about the statistics.
_ROOT_CAUSES = ("small_batch", "shared", "correlated")


@contextlib.contextmanager
def _attributes_preserved(model: nn.Module) -> Iterator[None]:
    """A forward may count its calls, or keep its last result."""
    states = {
        module: (dict(vars(module)), measuring.state_of(module)) for module in model.modules()
    }
    try:
        yield
    finally:
        for module, (attributes, contents) in states.items():
            vars(module).clear()
            vars(module).update(attributes)
            for name, container in attributes.items():
                if isinstance(container, list):
                    container[:] = contents[name]
                elif isinstance(container, dict | set):
                    container.clear()
                    container.update(contents[name])


def _outputs(model: nn.Module, batch: Any, call: feeding.Call) -> list[Tensor]:
    """Return what the model gave, or what `call` gave if that ran only a part of the model."""
    given: list[object] = []
    batch = internals.map_only(Tensor, Tensor.clone, batch)  # The model may write to its input.
    with model.register_forward_hook(lambda module, args, result: given.append(result)):
        result = call(model, batch)
    return [each for each in comparison.tensors_in(given or result) if each.is_floating_point()]


def _observed(model: nn.Module, batch: Any, call: feeding.Call, by: Observation) -> list[Tensor]:
    with measuring.batch_statistics(model, by):
        for module in model.modules() if by.with_dropout else ():
            # Dropout, stochastic depth and added noise are modules that hold nothing.
            parts = (*module.children(), *module.parameters(False), *module.buffers(False))
            module.training |= not (
                parts or swap.is_layer(module) or "_bnorm_guard" in vars(module)
            )
        by.begin_forward()
        with by:
            return _outputs(model, batch, call)


def _squares(with_batch: list[Tensor], with_stored: list[Tensor]) -> Tensor:
    """Return the squared distance between the outputs, and the squared size of the first."""
    sums = torch.zeros(2, dtype=torch.float64, device="cpu")
    for first, second in zip(with_batch, with_stored, strict=False):
        if first.shape == second.shape:  # A detector's number of boxes may differ.
            first, second = (each.cpu().double().to_dense() for each in (first, second))
            is_masked = first.isinf() & (first == second)
            sums += torch.stack([(t[~is_masked] ** 2).sum() for t in (first - second, first)])
    return sums


def _stored(layer: Any) -> BatchNorm | None:
    """Return a NumPy layer with this one's values, as `bnorm check` would read them."""
    if layer.running_mean is None or layer.running_var is None or not layer.running_mean.numel():
        return None

    def values(tensor: Any) -> Any:
        tensor = tensor.full_tensor() if measuring.is_distributed(tensor) else tensor
        return None if tensor is None else tensor.detach().cpu().double().numpy().copy()

    options = options_of(layer)
    stored = BatchNorm(len(layer.running_mean), options.convention)
    stored.eps, stored.fix_gamma = number(getattr(layer, "eps", 1e-5)), options.fix_gamma
    stored.momentum = number(getattr(layer, "momentum", None))
    counter = getattr(layer, "num_batches_tracked", None)
    stored.num_batches_tracked = 0 if counter is None else int(counter)
    for name in "weight", "bias", "running_mean", "running_var":
        setattr(stored, name, values(getattr(layer, name)))
    return stored


def _first_of_each_kind(findings: list[Finding]) -> list[Finding]:
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.level, finding.kind), []).append(finding)
    firsts = []
    for first, *later in kinds.values():
        others = len({each.layer for each in later} - {first.layer})
        more = f". The same holds for {others} later layer{'s' * (others > 1)}" if others else ""
        firsts.append(first._replace(what=first.what + more))
    return firsts


def _judged(
    layers: dict[str, Any], plain: Observation, with_dropout: Observation, prefix: str
) -> tuple[list[Row], list[Finding]]:
    rows, in_values, in_data = {}, list[Finding](), list[Finding]()
    for key in dict.fromkeys([*plain.inputs, *layers]):  # The order is that of the first calls.
        name, layer, seen = prefix + key, layers[key], plain.inputs.get(key)
        rows[key] = Row(name)
        if (stored := _stored(layer)) is None:
            continue
        # Whether statistics have settled is measured here, where `check` can only reckon.
        found = [
            f for f in health.findings(stored) if f.level != health.NOTE and f.kind != "unsettled"
        ]
        is_idle = seen is None and all(each.kind == "never_updated" for each in found)
        in_values += [Finding(*each, name) for each in found if not is_idle]
        if seen is None:
            continue
        kind, what = causes.cause(layer, stored, seen, with_dropout.inputs.get(key)) or (None, "")
        rows[key] = Row(
            name, *causes.from_stored(seen, stored), causes.values_in_a_call(seen), kind
        )
        if not (seen.whole.isfinite().all() or any(f.kind == "not_finite" for f in in_values)):
            advice = "Look for NaN or infinity in the batches, and in the weights before this layer"
            in_values.append(
                Finding(health.ERROR, "not_finite", "its input is not finite", advice, name)
            )
        elif kind is not None:
            in_data.append(Finding(health.WARNING, kind, what, causes.ADVICE[kind], name))
    in_values.sort(key=lambda finding: health.LEVELS.index(finding.level))
    in_data.sort(key=lambda f: _ROOT_CAUSES.index(f.kind) if f.kind in _ROOT_CAUSES else math.inf)
    return [rows[key] for key in layers], _first_of_each_kind(in_values + in_data)


def diagnose(
    model: nn.Module, batches: Iterable[Any], call: feeding.Call | None = None
) -> Diagnosis:
    """Find why a model is good in training mode and bad in eval mode.

    Each batch runs three times: with batch statistics, the same with dropout on, and in eval mode.
    The model, its modes and the random state are left as they were.

    Args:
        model: Any module, converted or not, in either mode.
        batches: Any iterable, which is read once. Give batches as training sees them, in their
            size and order; ten or twenty are enough. A batch is a tensor, an (input, target) pair
            or a dict of keywords.
        call: For any other kind of batch, a function `call(model, batch)` that runs the model.

    Returns:
        A diagnosis to print. Its `gap` is the relative L2 distance between the outputs with stored
        and with batch statistics. `layers` has a row for each BatchNorm. `findings` has, for each
        cause, the first `layer` at fault, the `level`, the `kind`, `what` was seen and `advice`.

    Raises:
        bnorm.Error: If there are no batches, or the model has no BatchNorm or is not yet built.
    """
    modules_of(model)
    feeding.check(batches)
    inner, call = feeding.unwrapped(model), call or feeding.usual_call
    layers = {name: each for name, each in inner.named_modules() if swap.is_layer(each)}
    if not layers:
        raise BadValueError("the model has no BatchNorm module, so there is nothing to diagnose")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise BadValueError("the model has lazy layers, so it has not been trained; call it first")

    sums, count = torch.zeros(2, dtype=torch.float64, device="cpu"), 0
    with (
        internals.same_random_state(),
        _attributes_preserved(inner),
        feeding.progress("Diagnosing", batches) as advance,
    ):
        measured = measuring.layers_of(inner)
        plain, with_dropout = Observation(measured), Observation(measured, with_dropout=True)
        for batch in batches:
            with_batch = _observed(inner, batch, call, plain)
            with measuring.preserved(inner):
                inner.eval()
                sums += _squares(with_batch, _outputs(inner, batch, call))
            _observed(inner, batch, call, with_dropout)
            count += 1
            advance()
    if not count:
        raise BadValueError("batches is empty. If it is a generator, it may have been read already")
    distance, size = sums.sqrt().tolist()
    rows, findings = _judged(layers, plain, with_dropout, "" if inner is model else "module.")
    return Diagnosis(rows, distance / size if size else math.nan, findings)
