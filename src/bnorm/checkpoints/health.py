"""What is wrong with a layer, and what to do about it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bnorm.definition import conventions, running
from bnorm.layer import BatchNorm

# Worst first. An error cannot give finite results, a warning may cost accuracy, and a note is
# usual in a healthy model.
LEVELS = ERROR, WARNING, NOTE, OK = "error", "warning", "note", "ok"
_MOST_HALF = 65504
_USUAL_EPS = 1e-5  # PyTorch's default, and the least that cuDNN took before 7.5
_LARGEST_EPS = 1e-3  # No framework has a larger default.
_MISPLACED_EPS = 0.0999  # It allows for the rounding of 0.1, which is the usual momentum.
_MEASURE_AGAIN = "measure the statistics again, as bnorm.torch.recalibrate(model, batches) does"
# With more than this share of their starting values in them, statistics have not settled.
MOST_OF_START = 0.1


class Finding(NamedTuple):
    level: str
    kind: str
    what: str
    advice: str


def _share(chosen: np.ndarray) -> str:
    return f"{np.count_nonzero(chosen)} of {chosen.size} channels"


def _broken(layer: BatchNorm, arrays: dict[str, np.ndarray]) -> Iterator[Finding]:
    for name, values in arrays.items():
        if (bad := ~np.isfinite(values)).any():
            cure = _MEASURE_AGAIN if name.startswith("running") else "train again from there"
            advice = f"Take a checkpoint from before the first NaN or overflow, or {cure}"
            yield Finding(ERROR, "not_finite", f"{name} is not finite in {_share(bad)}", advice)
    mean, var = arrays["running_mean"], arrays["running_var"]
    level = ERROR if (var + layer.eps <= 0).any() else WARNING
    if (var < 0).any():
        advice = f"Leave the statistics out of any optimizer or extrapolation, and {_MEASURE_AGAIN}"
        yield Finding(
            level, "negative_variance", f"the variance is negative in {_share(var < 0)}", advice
        )
    elif level == ERROR:
        what = f"eps is 0, and so is the variance in {_share(var == 0)}"
        yield Finding(ERROR, "zero_variance", what, "Use a positive eps")
    if not mean.any() and ((var == 1).all() or not var.any()):
        what = "the statistics have their starting values, so they were never updated"
        advice = f"Unless the layer was folded or is unused, {_MEASURE_AGAIN}"
        yield Finding(WARNING, "never_updated", what, advice)


def _factor(layer: BatchNorm) -> float:
    rule = conventions.named(layer.convention)
    return float(running.factor(rule, layer.momentum, layer.num_batches_tracked))


def share_of_start(layer: BatchNorm) -> float:
    """Return the weight that the starting mean and variance still have, if that is known."""
    count = layer.num_batches_tracked
    if not count or layer.momentum is None:  # Most files hold no count.
        return 0.0
    share = (1 - _factor(layer)) ** count
    # A smaller variance shows that the statistics were loaded or recalibrated.
    return share if (layer.running_var >= 0.99 * share).all() else 0.0


def _unsettled(layer: BatchNorm) -> Iterator[Finding]:
    if layer.use_global_stats:
        return
    count, momentum = layer.num_batches_tracked, layer.momentum
    if _factor(layer) == 0:
        what = f"at momentum {momentum:g} the statistics cannot move"
        advice = f"Unless they are meant to stay, change the momentum and {_MEASURE_AGAIN}"
        yield Finding(WARNING, "unsettled", what, advice)
    elif (share := share_of_start(layer)) > MOST_OF_START:
        what = (
            f"after {count} batches at momentum {momentum:g}, the starting values weigh {share:.0%}"
        )
        yield Finding(WARNING, "unsettled", what, f"Train for longer, or {_MEASURE_AGAIN}")


def _dead(layer: BatchNorm, weight: np.ndarray, var: np.ndarray) -> Iterator[Finding]:
    """Weight decay kills some channels of most trained networks, so a few are only a note."""
    flat, off = (var >= 0) & (var < min(layer.eps, _LARGEST_EPS) / 100), weight == 0
    what = f"the variance is far below eps in {_share(flat)}"
    # A live channel beside them shows that the input's scale is sound.
    if flat.mean() > 0.5 and not (var > layer.eps).any():
        advice = f"eps outweighs this layer's input. Check the input's scale, or {_MEASURE_AGAIN}"
        yield Finding(WARNING, "small_variance", what, advice)
    elif flat.any():
        advice = "Their input was constant, so they can be pruned. Keep this eps when you port them"
        yield Finding(NOTE, "small_variance", what, advice)
    if off.all():
        advice = "That is right only at the start of training. Check that the weights were loaded"
        yield Finding(WARNING, "zero_weight", "the weight is 0 in every channel", advice)
    elif off.any():
        what = f"the weight is 0 in {_share(off)}"
        yield Finding(NOTE, "zero_weight", what, "They give only their bias, and can be pruned")


def _beyond_half(layer: BatchNorm, arrays: dict[str, np.ndarray]) -> Iterator[Finding]:
    advice = "Keep this layer in float32 when you convert the model to float16"
    for name, values in arrays.items():
        if (large := np.isfinite(values) & (np.abs(values) > _MOST_HALF)).any():
            what = f"{name} reaches {np.abs(values[large]).max():.3g}, which float16 cannot hold"
            yield Finding(WARNING, "beyond_float16", what, advice)
    var = arrays["running_var"]
    lost = np.abs(var.astype(np.float16) - var) > 0.01 * np.abs(var + layer.eps)
    if (lost := lost & (np.abs(var) < 1)).any():
        what = f"the variance is too small for float16 in {_share(lost)}, and eps does not cover it"
        yield Finding(WARNING, "beyond_float16", what, advice)


def _settings(layer: BatchNorm) -> Iterator[Finding]:
    if layer.fix_gamma and layer.weight is not None and (hidden := layer.weight != 1).any():
        what = f"fix_gamma hides a stored gamma that is not 1 in {_share(hidden)}"
        advice = (
            "Most converters apply it. Port the layer with bnorm.torch.from_layer, "
            "or mend an ONNX export with bnorm onnx --fix-gamma"
        )
        yield Finding(WARNING, "hidden_gamma", what, advice)
    if np.float32(layer.eps) < np.float32(_USUAL_EPS):
        what = f"eps is {layer.eps:g}, which cuDNN before 7.5 refuses"
        yield Finding(NOTE, "eps_below_cudnn", what, "Use a later cuDNN, and do not raise eps")
    if layer.eps >= _MISPLACED_EPS:
        what = f"an eps of {layer.eps:g} is probably a misplaced argument"
        advice = (
            "The second argument of PyTorch's BatchNorm is eps, not a size or the momentum. Keep "
            "it for these weights, and correct it before you train again"
        )
        yield Finding(WARNING, "misplaced_eps", what, advice)
    elif np.float32(layer.eps) != np.float32(_USUAL_EPS):
        what = f"eps is {layer.eps:g}, and PyTorch's default is {_USUAL_EPS:g}"
        advice = "A state dict does not carry it, so pass it to the module"
        yield Finding(NOTE, "eps_not_pytorchs", what, advice)


@np.errstate(all="ignore")
def findings(layer: BatchNorm) -> list[Finding]:
    """Return what is wrong with the layer, the worst first."""
    held = {"weight": None if layer.fix_gamma else layer.weight, "bias": layer.bias}
    held |= {"running_mean": layer.running_mean, "running_var": layer.running_var}
    arrays = {name: a.astype(np.float64) for name, a in held.items() if a is not None}
    var = arrays["running_var"]
    found = [
        *_broken(layer, arrays),
        *_unsettled(layer),
        *_dead(layer, arrays.get("weight", np.ones_like(var)), var),
        *_beyond_half(layer, arrays),
        *_settings(layer),
    ]
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))
