"""What a layer does when it is called, and when it is asked for gradients."""

import copy
import math
from collections.abc import Iterable
from threading import get_ident
from typing import NamedTuple

import numpy as np

from bnorm import arrays, functional
from bnorm.arrays import NUMPY, Array, changes
from bnorm.arrays.base import Form
from bnorm.call import check, prepared
from bnorm.definition import batching, conventions, running
from bnorm.definition.batching import BatchOptions
from bnorm.definition.description import Call
from bnorm.definition.operands import Grads, Inputs, Options
from bnorm.definition.problem import GRADIENTS
from bnorm.errors import BadValueError
from bnorm.functional import Saved
from bnorm.host import process
from bnorm.layer.fields import LastCall, Layer

_lock = process.Lock()  # Threads that call one layer take turns to change it.


class Step(NamedTuple):
    y: Array
    mean: Array
    var: Array
    last: LastCall


def _check_statistics(layer: Layer, call: Call) -> None:
    shape = call.layout.channel_shape
    for name in ("running_mean", "running_var"):
        array = getattr(layer, name)
        is_float = isinstance(array, np.ndarray) and array.dtype.kind in "fV"
        if not (is_float and array.flags.writeable and call.problem.device == "cpu"):
            raise BadValueError(
                f"{name} cannot be updated; it must be a writable NumPy array of floats, "
                "and x on the CPU"
            )
        if array.shape != shape:
            raise BadValueError(
                f"{name} has shape {array.shape}; it must be {shape}, one value for each "
                f"channel of x (shape {call.layout.shape}, axis {layer.axis})"
            )


def _in_kernel_order(call: Call, values: np.ndarray) -> Array:
    form = Form(call.layout.channel_shape, call.layout.channel_strides, "float64")
    ordered = NUMPY.allocator(form, "cpu")(None)
    ordered[...] = values
    return call.library.adopt(ordered)


def train(layer: Layer, inputs: Inputs, options: Options, out: Array) -> Step:
    # Whatever could stop the update is found before y is written.
    mask, limits = (
        (options.batch_options or BatchOptions()).mask,
        batching.check_limits(layer.renorm),
    )
    options = options._replace(batch_options=batching.of(mask, layer.ghost, limits))
    known, given = prepared.prepare("forward", inputs, options, None, out)
    call, operands = known.call, prepared.Operands(*given)
    _check_statistics(layer, call)
    if limits:
        stored = (_in_kernel_order(call, each) for each in (layer.running_mean, layer.running_var))
        operands = operands._replace(renorm=(*stored, *limits))
    rule = conventions.named(layer.convention)
    count = call.problem.count if mask is None else int(arrays.borrow(mask).sum())
    correction = running.correction(rule, count)
    momentum = conventions.check_momentum(layer.momentum)

    y, context = known.forward(operands)
    saved = Saved(context, inputs.x, inputs.residual)
    mean, var = saved.mean, saved.var
    if saved.count:
        with _lock:
            factor = running.factor(rule, momentum, layer.num_batches_tracked)
            _update(layer, np.asarray(mean), np.asarray(var), factor, correction)
    kept = {
        "stats": context.stats,
        "mask": context.workspace,
        "x": inputs.x,
        "residual": saved._residual,
    }
    kept["positions"] = context.mask
    return Step(y, mean, var, LastCall(get_ident(), lambda: saved, kept))


def _update(layer: Layer, mean: Array, var: Array, factor: float, correction: float) -> None:
    if min(layer.running_mean.itemsize, layer.running_var.itemsize) < 4:  # They would stall.
        layer.running_mean, layer.running_var = (
            each.astype(np.float64) for each in (layer.running_mean, layer.running_var)
        )
    old_mean, old_var = layer._newest
    with np.errstate(all="ignore"):
        mean, var = running.updated(
            np.float64(old_mean), np.float64(old_var), mean, var, factor, correction
        )
        mean, var = np.asarray(mean, old_mean.dtype), np.asarray(var, old_var.dtype)
        # One product is the quickest test that all are finite, but it can also overflow.
        is_in_doubt = layer.skip_nonfinite and not math.isfinite(np.vdot(mean, var))
        if is_in_doubt and not (np.isfinite(mean).all() and np.isfinite(var).all()):
            return
    if layer.deferred:
        layer._pending = mean, var
    else:
        layer.running_mean[...], layer.running_var[...] = mean, var
    layer.num_batches_tracked += 1


def remember(layer: Layer, last: LastCall) -> None:
    if last.thread not in layer._threads:
        with _lock:
            layer._threads |= {last.thread}
    layer._last = last


def _share_memory(a: Array, b: Array) -> bool:
    if b is None or (second := arrays.describe(b, "x")).sparse:
        return False
    first = arrays.describe(a, "out").library.footprint(arrays.borrow(a))
    return np.shares_memory(first, second.library.footprint(arrays.borrow(b)))


def use_stored(layer: Layer, inputs: Inputs, options: Options, out: Array) -> Step:
    # Copies, so that a backward after this call sees the values of now.
    x, residual = inputs.x, inputs.residual
    weight, bias, mean, var = per_channel = copy.deepcopy(
        [inputs.weight, inputs.bias, *layer._newest]
    )
    inputs = Inputs(x, weight, bias, mean, var, residual)
    y = prepared.infer(inputs, options, out)
    if out is not None and (_share_memory(out, x) or _share_memory(out, residual)):
        return Step(y, mean, var, LastCall(get_ident(), None, {}))

    mask = None
    if options.batch_options is not None:  # which `infer` has checked
        mask = copy.deepcopy(arrays.borrow(options.batch_options.mask))
        options = options._replace(batch_options=BatchOptions(mask))
    stamps = changes.stamp(x), changes.stamp(residual if options.activation else None)

    def saved() -> Saved:
        late = Saved(prepared.forward(inputs, options)[1], x, residual)
        late._stamps = stamps
        return late

    kept = {"stats": per_channel, "x": x, "residual": residual, "positions": mask}
    return Step(y, mean.copy(), var.copy(), LastCall(get_ident(), saved, kept))


def backward(
    layer: Layer,
    dy: Array,
    needs: Iterable[str] | None,
    out: Grads | None,
    accumulate: bool | Iterable[str],
) -> Grads:
    last = layer._last
    if last is None or last.saved is None:
        raise BadValueError(
            "there is no call to go back through; call the layer first, and not in place"
        )
    if last.thread != get_ident() and get_ident() in layer._threads:
        raise BadValueError(
            "another thread has called this layer since this thread did, and a layer keeps only "
            "its last call. Give each thread a copy, or use bnorm.forward and bnorm.backward"
        )
    wanted = frozenset(GRADIENTS) if needs is None else check.gradient_names(needs, "needs")
    if layer.lock_gamma_beta:
        wanted -= {"weight", "bias"}
    saved = last.saved()
    if not (layer.fix_gamma and layer.weight is not None and "weight" in wanted):
        return functional.backward(dy, saved, needs=wanted, out=out, accumulate=accumulate)

    zero = np.zeros_like(layer.weight)
    target = out.weight if isinstance(out, Grads) else None
    if target is not None and not (
        isinstance(target, np.ndarray) and target.shape == zero.shape and target.flags.writeable
    ):
        raise BadValueError(f"out.weight must be a writable NumPy array of shape {zero.shape}")
    adds = (
        accumulate
        if isinstance(accumulate, bool)
        else check.gradient_names(accumulate, "accumulate")
    )
    grads = functional.backward(dy, saved, needs=wanted - {"weight"}, out=out, accumulate=adds)
    if target is not None and not (adds if isinstance(adds, bool) else "weight" in adds):
        target[...] = 0
    return grads._replace(weight=zero if target is None else target)
