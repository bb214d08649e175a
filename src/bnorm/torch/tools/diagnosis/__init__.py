"""`diagnose`, which finds why a model is good in training mode and bad in eval mode.

`examination` runs a stand-in, and `observing` gathers what each layer sees. `signs` reads the
sicknesses from that, with the help of `distances`. `trials` scores the cures by the user's loss.
This file decides what to prescribe.
"""

import math
from collections.abc import Iterable, Iterator

from torch import nn

from bnorm.checkpoints import health
from bnorm.errors import BadTypeError, BadValueError
from bnorm.torch import internals, scopes
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import modules_of, options_of
from bnorm.torch.tools import feeding
from bnorm.torch.tools.diagnosis import distances, examination, signs, trials
from bnorm.torch.tools.diagnosis.examination import Examination, Examined
from bnorm.torch.tools.diagnosis.result import Diagnosis, Finding, Row
from bnorm.torch.tools.diagnosis.signs import Sign
from bnorm.torch.tools.standing_in import StandIn

# These say that the stored statistics differ from the data, which is not always a fault.
_DRIFTS = ("unsettled", "dropout", "mismatch", "channels")
_RECALIBRATE = "bnorm.torch.recalibrate(model, batches)"


def _finding(kind: str, sign: Sign, cure: str | None = None) -> Finding:
    return Finding(sign.level, kind, sign.what, sign.advice, sign.layer, cure)


def _in_values(found: Examination) -> Iterator[Finding]:
    """These are what `bnorm check` finds, but for settling, which is measured here."""
    examined = {layer.name: layer.stored for layer in found.layers}
    for name in dict.fromkeys([*examined, *found.stand_in.layers]):
        module = found.stand_in.layers[name]
        stored = examined[name] if name in examined else examination.stored_in(module)
        own = [] if stored is None else health.findings(stored)
        own = [each for each in own if each.level != health.NOTE and each.kind != "unsettled"]
        if name in examined or any(each.kind != "never_updated" for each in own):
            yield from (Finding(*each, name) for each in own)


def _how_to_recalibrate(layer: Examined, losses: dict[str, float]) -> str:
    first = ""
    if options_of(layer.module).frozen:
        first = "bnorm.torch.configure(model, frozen=False), and then "
    elif layer.why_still:
        first = "model.eval(), so that this layer is not left alone, and then "
    change = f"{losses['stored']:.3g} to {losses['recalibrated']:.3g}"
    return f"Call {first}{_RECALIBRATE}, which took the loss from {change}"


def _prescribed(kind: str, sign: Sign, layer: Examined, losses: dict[str, float]) -> Finding:
    """Only the user's loss can tell whether new statistics would help."""
    can_measure, advice, level = swap.is_batch_norm(layer.module), sign.advice, sign.level
    is_off = kind in (*_DRIFTS, "momentum") or (kind == "small_batch" and layer.distance.drift > 1)
    if is_off and can_measure and trials.wins(losses, "recalibrated"):
        advice = f"{_how_to_recalibrate(layer, losses)}. {advice}"
        return _finding(kind, sign._replace(advice=advice), "recalibrate")
    if kind in _DRIFTS and can_measure and losses:
        advice, level = "Do not recalibrate, since that did not clearly lower the loss", health.NOTE
    elif kind in _DRIFTS:
        if layer.why_still:
            advice += f". The weights may have learnt to suit these statistics: {layer.why_still}"
            level = health.NOTE
        if can_measure:
            advice += f". Before you overwrite anything, pass loss= to see if {_RECALIBRATE} helps"
    return _finding(kind, sign._replace(advice=advice, level=level))


def _of_layer(layer: Examined, losses: dict[str, float]) -> Finding | None:
    if not layer.seen.whole.isfinite().all():
        advice = "Look for NaN or infinity in the batches, and in the weights before this layer"
        return Finding(health.ERROR, "not_finite", "its input is not finite", advice, layer.name)
    found = [(each.__name__, sign) for each in signs.OF_A_LAYER if (sign := each(layer))]
    kind, sign = min(found, key=lambda pair: pair[1].level == health.NOTE, default=("", None))
    return sign and _prescribed(kind, sign._replace(layer=layer.name), layer, losses)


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


def _findings(found: Examination, lost_eps: Sign | None) -> list[Finding]:
    """Root causes come before the drifts that they cause, and some make a drift mean nothing."""
    is_correlated = any(map(signs.correlated, found.layers))
    losses = {} if is_correlated else found.losses
    in_values = sorted(_in_values(found), key=lambda each: health.LEVELS.index(each.level))
    causes = [_finding(f.__name__, sign) for f in signs.OF_THE_MODEL if (sign := f(found))]
    if lost_eps and (not losses or trials.wins(losses, "eps")):
        causes.append(_finding("eps", lost_eps, "eps" if losses else None))
    of_layers = [*filter(None, (_of_layer(layer, losses) for layer in found.layers))]
    if any(each.kind == "not_finite" for each in in_values):
        of_layers = [each for each in of_layers if each.kind != "not_finite"]
    is_explained = is_correlated or any(each.kind in ("eps", "single_sample") for each in causes)
    drifts = [each for each in of_layers if each.kind in _DRIFTS and not is_explained]
    # A few channels are news only where the layers fit as a whole.
    drifts = [each for each in drifts if each.kind != "channels"] or drifts
    causes += [each for each in of_layers if each.kind not in _DRIFTS]
    everything = in_values + causes + drifts
    return sorted(
        everything, key=lambda each: (each.level != health.ERROR, each.level == health.NOTE)
    )


def _try_cures(found: Examination, tried: trials.Trials, lost_eps: Sign | None) -> None:
    names = [each.name for each in found.layers if swap.is_batch_norm(each.module)]
    tried.try_statistics(names)
    if lost_eps and lost_eps.eps:
        tried.try_eps(names, lost_eps.eps)
    if norms := examination.instance_norms(found.stand_in.model):
        tried.try_instances(norms.values())
    found.losses = tried.losses


def _result(found: Examination, findings: list[Finding]) -> Diagnosis:
    prefix, rows = found.stand_in.prefix, {name: Row(name) for name in found.stand_in.layers}
    kinds = {each.layer: each.kind for each in findings[::-1]}
    for name, _, _, seen, _, distance, _ in found.layers:
        rows[name] = Row(name, *distance, distances.values_in_a_call(seen), kinds.get(name))
    # A batch's own statistics vary by 1 / sqrt(n), which alone gives a gap.
    fewest = min((row.values for row in rows.values() if row.values), default=math.inf)
    is_near = found.gap <= max(signs.LARGE_GAP, 2.5 / math.sqrt(max(fewest, 8)))
    return Diagnosis(
        layers=[row._replace(name=prefix + name) for name, row in rows.items()],
        gap=found.gap,
        findings=[f._replace(layer=prefix + f.layer) for f in _first_of_each_kind(findings)],
        trials=found.losses,
        skipped={prefix + name: reason for name, reason in found.skipped.items()},
        _is_sound=bool(found.layers) and is_near and not findings,
    )


def diagnose(
    model: nn.Module,
    batches: Iterable[object],
    call: feeding.Call | None = None,
    loss: trials.Loss | None = None,
) -> Diagnosis:
    """Find why a model is good in training mode and bad in eval mode.

    It runs a copy of the model, so the model and the random state are left as they were.

    Args:
        model: Any module, converted or not, in either mode.
        batches: Any iterable. Give batches as training sees them, in their size and order; ten or
            twenty are enough. A batch is a tensor, an (input, target) pair or a dict of keywords.
        call: For any other kind of batch, a function `call(model, batch)` that runs the model.
        loss: A function `loss(output, target)` that gives a number, where lower is better. The
            target is the second of a pair, or else the whole batch. With it each cure is tried,
            and is prescribed only if it helps.

    Returns:
        A diagnosis to print. `findings` has, for each cause, the first `layer` at fault, the
        `level`, the `kind`, `what` was seen, `advice`, and the `cure` if one was tried and won.
        `trials` has the mean loss of each trial, `layers` a row for each BatchNorm, and `skipped`
        the reason for each that was not examined. `gap` is the relative L2 distance between the
        outputs with stored and with batch statistics.

    Raises:
        bnorm.Error: If there are no batches, or the model has no BatchNorm or is not yet built.
    """
    modules, call = modules_of(model, may_be_in_a_block=True), call or feeding.usual_call
    if not (loss is None or callable(loss)):
        raise BadTypeError(f"loss is of type {type(loss).__name__}; pass loss(output, target)")
    source = feeding.Batches(batches, loss is not None, way_out="fewer batches")
    with internals.same_random_state():
        found = Examination(stand_in := StandIn(model), source, call)
        has_norms = any(swap.is_layer(m) or scopes.why_out_of_reach(m) for m in modules)
        if not (has_norms or stand_in.strays or examination.instance_norms(model)):
            raise BadValueError(
                "the model has no BatchNorm module, so there is nothing to diagnose"
            )
        lost_eps = signs.eps(found)
        if loss is not None:
            _try_cures(found, trials.Trials(stand_in, source, call, loss), lost_eps)
        return _result(found, _findings(found, lost_eps))
