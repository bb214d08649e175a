"""`explain` says which back end would run a call, and `backends` lists those that exist."""

import ctypes
import numbers
import re
import sys
from typing import Any, NamedTuple

from bnorm import arrays, settings
from bnorm.arrays import NUMPY, Array, Info
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend import registry
from bnorm.call import check, prepared
from bnorm.definition import batching
from bnorm.definition.activations import Spelled
from bnorm.definition.description import Call
from bnorm.definition.layout import Axis, dense_strides
from bnorm.definition.operands import BackwardInputs, GradientMask, Grads, Inputs, Options
from bnorm.dispatch import choice, eligibility, health
from bnorm.dispatch.decision import Decision
from bnorm.errors import BadValueError

_MOST_DIMENSIONS = 64  # NumPy's limit
_LAYOUTS = {"nchw": False, "channels_first": False, "nhwc": True, "channels_last": True}


class BackendInfo(NamedTuple):
    name: str
    available: bool
    version: str | None
    reasons: list[str]  # why it is not available, and any switch that is off for one operation


def _has_driver() -> bool:
    """Look for NVIDIA's driver without starting it, which would rule out a later fork."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def cudnn_min_epsilon() -> float | None:
    """Return the least eps that the installed cuDNN accepts, or None if there is no cuDNN."""
    from bnorm.backend.cudnn import BACKEND, rules

    return rules.min_epsilon(BACKEND.binding.version) if health.loaded("cudnn").version else None


def backends() -> list[BackendInfo]:
    """List the back ends, in the default order.

    Returns:
        For each, its `name`, whether it is `available` here and now, its `version`, and the
        `reasons` why it is not, or is switched off for one operation.
    """
    found = []
    for name in registry.ORDER:
        version, fault = None, None
        if not (is_off := bool(eligibility.switches(name, None))):
            if "cpu" in registry.get(name).support.devices:
                version, fault = health.checked(name, NUMPY, "cpu")
            else:
                version, fault = health.loaded(name)
                fault = fault or (None if _has_driver() else "there is no NVIDIA driver")
        reasons = [r for op in settings.OPERATIONS for r in eligibility.switches(name, op)]
        reasons = list(dict.fromkeys(reasons)) + ([fault] if fault else [])
        found.append(BackendInfo(name, not (is_off or fault), version, reasons))
    return found


def is_channels_last(layout: str | None) -> bool:
    answer = _LAYOUTS.get(str(layout or "nchw").strip().lower())
    if answer is None:
        raise BadValueError(f"layout is {layout!r}; use one of {', '.join(_LAYOUTS)}")
    return answer


def described(
    shape: Any, dtype: object = None, layout: str | None = None, device: str | None = None
) -> Info:
    """Describe an array that does not exist. The shape is (N, C, ...) in both layouts."""
    if not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in shape):
        raise BadValueError(f"x is {shape!r}; a shape is whole numbers that are not negative")
    if len(shape) > _MOST_DIMENSIONS:
        raise BadValueError(f"x has {len(shape)} dimensions; an array has up to {_MOST_DIMENSIONS}")
    device = str(device or "cpu").strip().lower()
    if not re.fullmatch(r"cpu|meta|(cuda|mps)(:\d+)?", device):
        raise BadValueError(f"device is {device!r}; use cpu, cuda, mps or meta")
    order = list(range(len(shape)))
    if is_channels_last(layout):
        order = order[:1] + order[2:] + order[1:2]
    shape = tuple(map(int, shape))
    name = dtype_name("float32" if dtype is None else dtype)
    return Info(shape, dense_strides(shape, order), name, device, NUMPY)


def _stand_in(x: Info, axis: Axis) -> Info:
    """Return a per-channel array for a call that is described without one."""
    layout = check.forward_call("forward", Inputs(x), Options(axis)).layout
    dtype = "float64" if x.dtype == "float64" else "float32"
    return Info(layout.channel_shape, layout.channel_strides, dtype, x.device, x.library)


def describe_call(op: str, inputs: Inputs, options: Options, out: Array = None) -> Call:
    """Describe a forward or an inference. x is an `Info`, and True stands for a usual array."""
    if op == "infer" and inputs.mean is None and inputs.var is None:
        inputs = inputs._replace(mean=True, var=True)
    x, *per_channel, residual = inputs
    per_channel = [_stand_in(x, options.axis) if array is True else array for array in per_channel]
    inputs = Inputs._make(
        [x, *per_channel, x._replace(sparse=False) if residual is True else residual]
    )
    return check.forward_call(op, inputs, options, out)


def explain(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    op: str = "forward",
    mean: Array = None,
    var: Array = None,
    axis: Axis = 1,
    eps: float = 1e-5,
    activation: Spelled = None,
    residual: Array = None,
    mask: Array = None,
    ghost: int | None = None,
    out: Array = None,
    backend: str | None = None,
    dtype: object = None,
    layout: str | None = None,
    device: str | None = None,
    cudnn_version: str | None = None,
) -> Decision:
    """Say which back end a call would get, what chose it, and why no other.

    It takes the steps that the call would, so it may compile a kernel.

    Args:
        x: The call's x, or only its shape.
        weight, bias, mean, var, axis, eps, activation, residual, mask, ghost, out, backend: As for
            `forward`. With a shape, pass True for each array that the call would have.
        op: "forward", "infer", or "backward" after a forward with these arguments.
        dtype, layout, device: These describe a shape. The layout is "nchw" or "nhwc". For "cuda"
            the answer is a prediction.
        cudnn_version: The version that a prediction assumes, such as "7.3.0".

    Returns:
        A `Decision`, whose `backend` is None if none could serve.

    Raises:
        bnorm.Error: If an argument is bad.
    """
    if op not in settings.OPERATIONS:
        raise BadValueError(f"op is {op!r}; use one of {', '.join(settings.OPERATIONS)}")
    if isinstance(x, tuple | list) and not isinstance(x, Info):
        info = described(x, dtype, layout, device)
    elif (dtype, layout, device) != (None, None, None):
        raise BadValueError("dtype, layout and device describe a shape; x is an array with its own")
    else:
        info = arrays.describe(x, "x")

    first = "infer" if op == "infer" else "forward"
    inputs = Inputs(info, weight, bias, mean, var, residual)
    options = Options(axis, eps, activation, None, batching.of(mask, ghost))
    call = describe_call(first, inputs, options, out)
    strict = prepared.strict_backend(backend)
    is_prediction = info.library is NUMPY and call.problem.device_type == "cuda"
    if cudnn_version is not None and not is_prediction:
        raise BadValueError("cudnn_version is for a prediction; give a shape, and the device cuda")

    def decide(call: Call, strict: str | None) -> Decision:
        if is_prediction:
            from bnorm.dispatch import prediction

            return prediction.predict(call, strict, cudnn_version)
        return choice.describe(call, strict, choice.choose(call, strict))

    decision = decide(call, strict)
    if op != "backward" or decision.backend is None:
        return decision
    *_, residual_slot = call.inputs
    added = residual_slot.given if residual_slot and activation else None
    dy = Info(info.shape, call.layout.strides, info.dtype, info.device, info.library)
    given = BackwardInputs(info, dy, added, None)
    return decide(check.backward_call(call, decision.backend, given, GradientMask(), Grads()), None)
