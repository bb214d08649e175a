"""The sign of each sickness. Each function gives what was seen, or None.

The layers' signs are tried in order, and a layer gets the first that applies. The model's signs
each name a layer by themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

from bnorm.checkpoints import health
from bnorm.definition import conventions, running
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import options_of, synchronizes
from bnorm.torch.request import spanning
from bnorm.torch.tools.diagnosis import distances, examination, trials
from bnorm.torch.tools.diagnosis.examination import Examination, Examined

# Healthy models had gaps of 0.16 to 0.20 with batches of 32, and sick ones 0.31 and more.
LARGE_GAP = 0.3
_FEWEST_VALUES = 8
# Healthy models had up to 0.09 on their own data, and pretrained ones up to 1.8 on 32 photographs.
_MOST_OF_A_CHANNEL = 2.3
_LEAST_PADDING = 0.25
_USUAL_EPS = (1e-3, 1e-5, 1e-4)  # These are those of Keras, of PyTorch and of some detectors.

_CONFIGURE = "bnorm.torch.configure"
_RENORM = f"{_CONFIGURE}(model, renorm=(3, 5))"


class Sign(NamedTuple):
    what: str
    advice: str
    layer: str = ""
    level: str = health.WARNING
    eps: float | None = None  # It is the one that fits.


def _follows_its_batch(layer: Examined) -> bool:
    is_synchronized = synchronizes(layer.module) and spanning(None)
    return not (is_synchronized or options_of(layer.module).renorm or layer.why_still)


def small_batch(layer: Examined) -> Sign | None:
    if (
        values := distances.values_in_a_call(layer.seen)
    ) >= _FEWEST_VALUES or not _follows_its_batch(layer):
        return None
    return Sign(
        f"a batch gives it only {values:.2g} values for each channel",
        f"Once the statistics fit, train on after {_CONFIGURE}(model, frozen=True). With at least "
        f"3 values for each channel, you can instead train on after {_RENORM}. Across processes, "
        "use SyncBatchNorm",
    )


def shared(layer: Examined) -> Sign | None:
    calls = distances.between_calls(layer.seen, layer.stored.eps)
    if layer.why_still or not (calls and calls.drift > 1):
        return None
    return Sign(
        f"it is called on unlike data in one forward: in a later call {calls}",
        "Give each call a BatchNorm of its own, as with copy.deepcopy(layer), and train on",
    )


def correlated(layer: Examined) -> Sign | None:
    """Even where that does a layer no harm, no cure can be judged on such batches."""
    if not (excess := distances.correlation(layer.seen)):
        return None
    return Sign(
        f"the means of its batches vary {min(excess, 1e6):,.0f} times as much as those of shuffled "
        "batches would",
        "Shuffle the data, as with DataLoader(data, shuffle=True), and train on. If you cannot, "
        f"train on after {_RENORM}. These batches cannot show whether the statistics fit",
        level=health.WARNING if _follows_its_batch(layer) else health.NOTE,
    )


def momentum(layer: Examined) -> Sign | None:
    given = layer.stored.momentum
    if layer.why_still or given is None:
        return None
    factor = float(running.factor(conventions.named(layer.stored.convention), given, None))
    if not 0.5 < factor <= 1:
        return None
    meant = f"{1 - given:.6g}" if factor < 1 else "0.1"
    return Sign(
        f"at momentum {given:g}, the last batch alone makes {factor:.0%} of its statistics",
        f"TensorFlow and PyTorch count momentum in opposite ways, so {meant} was probably meant. "
        f"Call {_CONFIGURE}(model, momentum={meant})",
        level=health.WARNING if factor < 1 else health.NOTE,  # A tool may set 1 for a moment.
    )


def unsettled(layer: Examined) -> Sign | None:
    if not (layer.distance.drift > 1 and distances.is_unsettled(layer.seen, layer.stored)):
        return None
    count = layer.stored.num_batches_tracked
    return Sign(
        f"its statistics have not settled in {count} batches: {layer.distance}",
        "Train for longer, or with more momentum",
    )


def dropout(layer: Examined) -> Sign | None:
    if not (layer.distance.drift > 1 and layer.with_dropout):
        return None
    if distances.from_stored(layer.with_dropout, layer.stored).drift >= min(
        1, 0.7 * layer.distance.drift
    ):
        return None
    return Sign(
        f"its statistics fit its input only with dropout on; without, {layer.distance}",
        "In a new model, put dropout after the last BatchNorm",
    )


def mismatch(layer: Examined) -> Sign | None:
    if not layer.distance.drift > 1:
        return None
    return Sign(
        f"its input does not fit its statistics: {layer.distance}",
        "Check that the data is prepared as it was in training",
    )


def channels(layer: Examined) -> Sign | None:
    each = distances.of_each_channel(layer.seen, layer.stored)
    if not (far := (each > _MOST_OF_A_CHANNEL).nonzero().flatten().tolist()):
        return None
    listed = ", ".join(map(str, far[:8])) + ", ..." * (len(far) > 8)
    return Sign(
        f"{len(far)} of its {len(each)} channels do not fit their statistics: {listed}",
        "Look for a step that changed these channels or their statistics, such as pruning",
    )


OF_A_LAYER: list[Callable[[Examined], Sign | None]] = [
    *(small_batch, shared, correlated, momentum, unsettled, dropout, mismatch, channels)
]


def not_in_eval(found: Examination) -> Sign | None:
    if found.stand_in.strays:
        return Sign(
            f"{found.stand_in.strays[0]} is not registered, and uses its batch in eval mode",
            "Make it in __init__, and keep it in an nn.ModuleList or an nn.ModuleDict, not in a "
            "plain list. Then eval(), the optimizer and the state dict reach it",
        )
    for layer in found.layers:
        if found.stand_in.trains_in_eval_mode(layer.module) and not layer.why_still:
            what = "it still uses its batch after model.eval()"
            return Sign(
                what, "Have each train method of your own call super().train(mode)", layer.name
            )
    return None


def single_sample(found: Examination) -> Sign | None:
    """The loader may not be the one that trained the model, so the outputs must show harm too."""
    layer = next(filter(_follows_its_batch, found.layers), None)
    if layer is None or not distances.has_single_samples(layer.seen):
        return None
    if not (trials.wins(found.losses, "batch") if found.losses else found.gap > LARGE_GAP):
        return None
    return Sign(
        "each batch has one sample. If it was trained so, the model has learnt to rely on each "
        "sample's own statistics, which no stored ones can replace",
        "Serve it with those, as InstanceNorm does. Or train on with larger batches, or with "
        "GroupNorm in its place",
        layer.name,
    )


def padding(found: Examination) -> Sign | None:
    layer = next(iter(found.layers), None)
    if layer is None or layer.why_still or layer.seen.padding[1] < _LEAST_PADDING:
        return None
    least, most = (f"{100 * share:.0f}" for share in layer.seen.padding)
    return Sign(
        f"{most if least == most else f'{least} to {most}'}% of its positions look like padding, "
        "so its statistics depend on the width of each batch",
        "Train inside a block of bnorm.torch.masked(model, mask)",
        layer.name,
    )


def frozen_weights(found: Examination) -> Sign | None:
    """The trials cannot see it: the statistics do fit the new data."""
    frozen, is_any_frozen = set(), False
    for module in found.stand_in.model.modules():
        own = [not each.requires_grad for each in module.parameters(recurse=False)]
        is_any_frozen |= bool(own) and all(own)
        frozen |= {module} if is_any_frozen and all(own) else set()
    moving = [each for each in found.layers if each.module in frozen and not each.why_still]
    moving = [each for each in moving if each.stored.momentum != 0]
    if not (moving and any(each.requires_grad for each in found.stand_in.model.parameters())):
        return None
    seen = found.with_gradients()
    names = [each.name for each in moving if each.name in seen and not seen[each.name].has_gradient]
    if not names:
        return None
    return Sign(
        f"the weights up to it are frozen, but training still moves the statistics of {len(names)} "
        "such layers, and so changes what they compute",
        f"To keep that part as it is, call {_CONFIGURE}(part, frozen=True) before you train. "
        "That is a trade: frozen statistics keep the old task, and moving ones may serve new data "
        "better",
        names[0],
    )


def instance_norm(found: Examination) -> Sign | None:
    if not (norms := examination.instance_norms(found.stand_in.model)):
        return None
    is_harmless = found.losses and not trials.wins(found.losses, "instance")
    return Sign(
        "this InstanceNorm uses each sample's statistics in training, and switches to stored ones "
        "in eval mode",
        "That does no harm on these batches"
        if is_harmless
        else "Build it with track_running_stats=False",
        next(iter(norms)),
        health.NOTE if is_harmless else health.WARNING,
    )


OF_THE_MODEL: list[Callable[[Examination], Sign | None]] = [
    *(not_in_eval, single_sample, padding, frozen_weights, instance_norm)
]


def eps(found: Examination) -> Sign | None:
    """A state dict does not carry eps. It shows where variances are small, in the layers after."""
    at = next((at for at, each in enumerate(found.layers) if each.distance.drift > 1), 0)
    before = [each for each in found.layers[:at] if swap.is_batch_norm(each.module)]
    layer = min(before, key=lambda each: distances.usual_variance(each.stored), default=None)
    if layer is None or (variance := distances.usual_variance(layer.stored)) > 10 * max(_USUAL_EPS):
        return None
    drifting = [each for each in found.layers if each.distance.drift > 1]
    own = max(found.drifts(drifting, None), default=0)
    tried = {
        e: max(found.drifts(drifting, e), default=0) for e in _USUAL_EPS if e != layer.stored.eps
    }
    if tried[best := min(tried, key=lambda each: tried[each])] >= min(1, 0.5 * own):
        return None
    return Sign(
        f"its variances are near {variance:.0e}, and the later layers' statistics fit if eps is "
        f"{best:g} in place of {layer.stored.eps:g}",
        f"A state dict does not carry eps, so build the BatchNorms with eps={best:g}",
        layer.name,
        eps=best,
    )
