"""Compare what one BatchNorm saw with what it stores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bnorm.checkpoints import health
from bnorm.layer import BatchNorm
from bnorm.torch.tools.diagnosis.observing import Seen

# The median channel may be this far away: its mean in deviations, and its variance as a ratio.
MOST_SHIFT, MOST_RATIO = 0.3, 1.5
# Photographs differ in contrast, and a model has learnt to bear that. So the limit on the ratio
# grows to what single samples differ by, up to this. On a few photographs a ResNet's first layer
# had 0.63x its stored variance, and with inputs from -1 to 1 in place of normalized ones, 0.18x.
_MOST_RATIO_OF_PHOTOGRAPHS = 3
_FEWEST_FOR_A_CHANNEL = 32
# The means of batches are correlated if they vary this many times as much as sampling explains,
# and make up this share of the variance.
_LEAST_EXCESS, _LEAST_SHARE = 4, 0.05


class Distance(NamedTuple):
    """How far the median channel lies from the statistics that it is compared with."""

    shift: float  # of the mean, in deviations
    ratio: float  # of the variances, which is below 1 if most channels vary less
    drift: float  # The larger of the two, beyond chance, as a share of its limit.

    def __str__(self) -> str:
        return f"its mean is {self.shift:.2g} deviations away, and its variance {self.ratio:.2g}x"


def _median(values: Tensor) -> float:
    return float(values.quantile(0.5)) if values.numel() else 0.0


def _samples(seen: Seen) -> tuple[Tensor, Tensor]:
    """Return the variance of the samples' means, and their number."""
    _, var, count = seen.calls[0] if seen.sample_means is None else seen.sample_means
    return var, count.clamp(min=1)


def _log_limit(seen: Seen, channels: Tensor) -> float:
    spread = 0.0
    if seen.log_variances is not None:
        _, var, _ = seen.log_variances
        spread = _median(var[channels].sqrt())
    return min(max(math.log(MOST_RATIO), spread), math.log(_MOST_RATIO_OF_PHOTOGRAPHS))


def _distance(
    seen: Seen, moments: Tensor, least_var: Tensor, other: Tensor, eps: float
) -> Distance:
    """Any variance from `least_var` up to that of `moments` counts as having been seen."""
    (mean, var, count), (other_mean, other_var, other_count) = moments, other
    ran = (count > 0) & (other_count > 0)
    is_live = ran & ~((var < eps) & (other_var < eps))
    channels = is_live if is_live.any() else ran
    eps = max(eps, torch.finfo(torch.float32).tiny)
    nearest = torch.maximum(torch.minimum(other_var, var), least_var)
    log_ratios = ((nearest + eps) / (other_var.clamp(min=0) + eps)).log()[channels]
    deviation = (other_var.clamp(min=0) + eps).sqrt()
    shift = _median(((mean - other_mean).abs() / deviation)[channels])
    log_ratio = _median(log_ratios.abs())
    # With few samples some distance is chance. These are the standard errors of the two.
    sample_var, samples = _samples(seen)
    by_chance = _median(((sample_var / samples).sqrt() / deviation)[channels])
    ratio_by_chance = _median((2 / count.clamp(min=1)).sqrt()[channels])
    drift = max(
        (shift - by_chance) / MOST_SHIFT, (log_ratio - ratio_by_chance) / _log_limit(seen, channels)
    )
    ratio = math.exp(min(math.copysign(log_ratio, _median(log_ratios)), 700))
    return Distance(shift, ratio, max(drift, 0.0) if drift == drift else math.nan)


def _from(seen: Seen, mean: Tensor, var: Tensor, eps: float) -> Distance:
    """Training stores the variance within a batch, and `recalibrate` that of all the batches."""
    whole_mean, whole_var, count = seen.whole
    within = seen.squares_within / count.clamp(min=1)
    whole = torch.stack([whole_mean, whole_var * count / (count - 1).clamp(min=1), count])
    return _distance(seen, whole, within, torch.stack([mean, var, count]), eps)


def from_stored(seen: Seen, stored: BatchNorm) -> Distance:
    mean, var = map(torch.from_numpy, (stored.running_mean, stored.running_var))
    return _from(seen, mean, var, stored.eps)


def values_in_a_call(seen: Seen) -> float:
    _, _, count = seen.whole
    return float(count.max()) / seen.total_calls


def between_calls(seen: Seen, eps: float) -> Distance | None:
    first, *later = seen.calls
    distances = (_distance(seen, each, each[1], first, eps) for each in later)
    return max(distances, key=lambda each: each.drift, default=None)


def correlation(seen: Seen) -> float | None:
    """Return how many times as much the batches' means vary as sampling explains, if it matters."""
    (var, samples), batches = _samples(seen), seen.batches
    if batches < 2 or samples.max() <= batches:
        return None
    between = var * samples - seen.sample_squares_within
    _, whole_var, _ = seen.calls[0]
    is_live = whole_var > 0
    within = seen.sample_squares_within / (samples - batches).clamp(min=1)
    excess = _median((between / (batches - 1) / within.clamp(min=1e-300))[is_live])
    share = _median((between / samples / whole_var)[is_live])
    # Chance gives more than this once in 4,000 trials, by Wilson and Hilferty's cube.
    noise = 2 / (9 * (batches - 1)) + 2 / (9 * (float(samples.max()) - batches))
    by_chance = (1 + 3.5 * math.sqrt(noise)) ** 3
    return excess if excess > max(_LEAST_EXCESS, by_chance) and share > _LEAST_SHARE else None


def is_unsettled(seen: Seen, stored: BatchNorm) -> bool:
    """Whether the starting values weigh much, or are all that keeps the statistics away."""
    mean, var = map(torch.from_numpy, (stored.running_mean, stored.running_var))
    share = health.share_of_start(stored)
    if share > health.MOST_OF_START or not (mean.any() or (var != 1).any()):
        return True
    return _from(seen, mean / (1 - share), (var - share) / (1 - share), stored.eps).drift < 1


def of_each_channel(seen: Seen, stored: BatchNorm) -> Tensor:
    """Return the error of the mean in deviations, or that of the log deviation if it is more."""
    mean, var, count = seen.whole
    own_mean, own_var = map(torch.from_numpy, (stored.running_mean, stored.running_var))
    eps = max(stored.eps, torch.finfo(torch.float32).tiny)
    deviation, own = (var + eps).sqrt(), (own_var.clamp(min=0) + eps).sqrt()
    errors = torch.maximum(
        (mean - own_mean).abs() / deviation.maximum(own), (deviation / own).log().abs()
    )
    is_live = (var > eps) & (count >= _FEWEST_FOR_A_CHANNEL)
    if stored.weight is not None and not stored.fix_gamma:
        is_live &= torch.from_numpy(stored.weight) != 0
    return errors * is_live


def has_single_samples(seen: Seen) -> bool:
    """Whether each batch had one sample, with many positions."""
    return seen.log_variances is not None and bool(_samples(seen)[1].max() == seen.batches)


def usual_variance(stored: BatchNorm) -> float:
    return _median(torch.from_numpy(stored.running_var))
