"""Check the arguments of a call, and work out its `Problem` and the form of each array in it.

This is the one gate in front of the kernels. It reads descriptions of arrays, never their values.
"""

import math
import numbers
import sys
from collections.abc import Iterable

from bnorm import arrays, settings
from bnorm.arrays.base import ITEMSIZES, Array, Form, Info, Library
from bnorm.definition import activations
from bnorm.definition.batching import BatchOptions
from bnorm.definition.description import Call, Slot
from bnorm.definition.layout import Layout, channel_axes, collapse
from bnorm.definition.operands import BackwardInputs, GradientMask, Grads, Inputs, Options
from bnorm.definition.problem import GRADIENTS, Problem
from bnorm.errors import BadShapeError, BadTypeError, BadValueError

_PER_CHANNEL = ("weight", "bias", "mean", "var")
_MOST_VALUES = 2**59  # so that every offset in bytes fits a signed 64-bit integer


def check_eps(eps: object, frozen: bool) -> float:
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise BadTypeError(f"eps is {eps!r}; use a number such as 1e-5")
    value = float(eps)
    if not 0 <= value < math.inf:
        raise BadValueError(f"eps is {eps!r}; use a finite number that is not negative")
    if value == 0 and not frozen:
        raise BadValueError(
            "eps is 0, which would divide a constant channel by zero; "
            "use a positive eps, or give mean and var"
        )
    return value


def refuse_gradients(x: Array, weight: Array, bias: Array, residual: Array) -> None:
    """Raise if autograd expects to go back through this call, which records no graph.

    A weight or a bias may be a parameter, since `backward` returns their gradients.
    """
    is_attached = (
        getattr(x, "requires_grad", False)
        or getattr(residual, "requires_grad", False)
        or getattr(weight, "grad_fn", None)
        or getattr(bias, "grad_fn", None)
    )
    if is_attached and (torch := sys.modules.get("torch")) and torch.is_grad_enabled():
        raise BadValueError(
            "an input requires a gradient, and this call would be left out of autograd's graph. "
            "Use bnorm.torch.batch_norm, or detach the input and call bnorm.backward yourself"
        )


def gradient_names(value: object, argument: str) -> frozenset[str]:
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    for name in names:
        if not isinstance(name, str) or name not in GRADIENTS:
            kind = BadValueError if isinstance(name, str) else BadTypeError
            raise kind(f"{argument} holds {name!r}; use some of {', '.join(map(repr, GRADIENTS))}")
    return frozenset(map(str, names))


def mask(
    shape: tuple[int, ...],
    dtype: str,
    device: str,
    x_shape: tuple[int, ...],
    axes: tuple[int, ...],
    x_device: str,
) -> None:
    """Raise unless a mask of this shape, type and device fits x."""
    wanted = tuple(size for axis, size in enumerate(x_shape) if axis not in axes)
    if dtype != "bool":
        raise BadTypeError(f"mask has dtype {dtype}; use booleans, True where a position counts")
    if shape != wanted:
        raise BadShapeError(
            f"mask has shape {shape}; it must be {wanted}, which is x's without the channel axis"
        )
    if device != x_device:
        raise BadValueError(f"mask is on {device}; it must be on {x_device}, like x")


def ghost_axis(axis: object, axes: tuple[int, ...]) -> None:
    if 0 in axes:
        raise BadValueError(f"ghost cuts axis 0 into batches, and axis {axis} puts channels there")


def _describe(name: str, array: Array, device: str, shape: tuple[int, ...], why: str) -> Info:
    info = arrays.describe(array, name)
    if info.shape != shape:
        raise BadShapeError(f"{name} has shape {info.shape}; it must be {shape}, {why}")
    if info.device != device:
        raise BadValueError(f"{name} is on {info.device}; it must be on {device}, like x")
    return info


def _tensor(name: str, array: Array, layout: Layout, x: Info | Problem) -> Slot:
    info = _describe(name, array, x.device, layout.shape, "like x")
    if info.dtype != x.dtype:
        raise BadTypeError(f"{name} has dtype {info.dtype}; it must be {x.dtype}, like x")
    return Slot(name, Form(layout.shape, layout.strides, x.dtype), info)


def _per_channel(name: str, array: Array, layout: Layout, device: str) -> Slot:
    axes = layout.axes[0] if len(layout.axes) == 1 else layout.axes
    why = f"one value for each channel of x (shape {layout.shape}, axis {axes})"
    info = _describe(name, array, device, layout.channel_shape, why)
    if not info.dtype.startswith(("float", "bfloat")):
        raise BadTypeError(f"{name} has dtype {info.dtype}; use a floating-point type")
    dtype = info.dtype if info.dtype in ITEMSIZES else "float64"
    return Slot(name, Form(info.shape, layout.channel_strides, dtype), info)


def _new_tensor(name: str, layout: Layout, dtype: str) -> Slot:
    form = Form(layout.shape, layout.strides, dtype)
    return Slot(name, form, None, form._replace(strides=layout.result_strides))


def _as_output(slot: Slot) -> Slot:
    info = slot.given
    assert info is not None
    if info.sparse:
        raise BadTypeError(f"{slot.name} is sparse; results are dense, so pass a dense array")
    reach = 1
    for stride, size in sorted(zip(map(abs, info.strides), info.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in info.shape:
            raise BadValueError(
                f"{slot.name} has strides {info.strides}, so its values may share memory; "
                "pass an array that is not broadcast"
            )
        reach += stride * max(size - 1, 0)
    return slot


def _threads(library: Library, device: str) -> int:
    return (settings.current().threads or library.threads()) if device == "cpu" else 1


def forward_call(
    op: str, inputs: Inputs, options: Options, out: Array = None, stage: str | None = None
) -> Call:
    x, *per_channel, residual = inputs
    info = arrays.describe(x, "x")
    if info.dtype not in ITEMSIZES:
        raise BadTypeError(f"x has dtype {info.dtype}; use one of {', '.join(ITEMSIZES)}")
    if math.prod(max(size, 1) for size in info.shape) > _MOST_VALUES:
        raise BadValueError(f"x has shape {info.shape}; no array has more than 2^59 values")
    axes = channel_axes(options.axis, len(info.shape))
    positions, ghost, renorm = options.batch_options or BatchOptions()
    ghost = ghost if inputs.mean is None else None
    if ghost is not None:
        ghost_axis(options.axis, axes)
    layout = collapse(info.shape, info.strides, axes, by_sample=ghost is not None)
    slots = {
        name: None if array is None else _per_channel(name, array, layout, info.device)
        for name, array in zip(_PER_CHANNEL, per_channel, strict=True)
    }
    missing = [name for name in ("mean", "var") if slots[name] is None]
    if len(missing) == 1 or (missing and op == "infer"):
        advice = "give both mean and var" if op == "infer" else "give both mean and var, or neither"
        raise BadValueError(f"{missing[0]} is None; {advice}")
    weight, bias, mean, var = (slot.form.dtype if slot else None for slot in slots.values())
    problem = Problem(
        op,
        layout.outer,
        layout.channels,
        layout.inner,
        info.dtype,
        device=info.device,
        threads=_threads(info.library, info.device),
        batch=layout.batch,
        eps=check_eps(options.eps, frozen=not missing),
        activation=activations.parse(options.activation),
        residual=residual is not None,
        sparse=info.sparse,
        frozen=not missing,
        masked=positions is not None,
        ghost=ghost,
        renorm=renorm is not None,
        weight=weight,
        bias=bias,
        mean=mean,
        var=var,
        stage=stage,
    )
    added = None if residual is None else _tensor("residual", residual, layout, info)
    y: Slot | None = None
    if out is not None:
        y = _as_output(_tensor("out", out, layout, info))
    elif stage != "moments":
        y = _new_tensor("y", layout, info.dtype)
    given = (_tensor("x", info, layout, info), *slots.values(), added)
    return Call(problem, layout, info.library, given, (y,))


def _gradient(name: str, given: Array, forward: Call, stage: str | None) -> Slot | None:
    """Describe one gradient, or return None if forward had no such input."""
    layout, problem = forward.layout, forward.problem
    source = forward.inputs[Inputs._fields.index(name)]
    if stage == "sums":
        form = Form(layout.channel_shape, layout.channel_strides, "float64")
        return Slot(name, form, None, form)
    if source is None or source.given is None:
        if given is not None:
            raise BadValueError(f"out.{name} is given, but forward had no {name}; leave it None")
        return None
    if name in _PER_CHANNEL:
        if given is not None:
            return _as_output(_per_channel(f"out.{name}", given, layout, problem.device))
        same_library = source.given.library is forward.library
        result = source.form._replace(dtype=source.given.dtype) if same_library else source.form
        return Slot(f"grads.{name}", source.form, None, result)
    if given is not None:
        return _as_output(_tensor(f"out.{name}", given, layout, problem))
    return _new_tensor(f"grads.{name}", layout, problem.dtype)


def backward_call(
    forward: Call,
    forward_backend: str | None,
    given: BackwardInputs,
    wanted: GradientMask,
    targets: Grads,
) -> Call:
    layout, problem = forward.layout, forward.problem
    accumulate, stage = wanted.accumulate, wanted.stage
    needs = frozenset(GRADIENTS) if wanted.needs is None else wanted.needs
    out = {name: array for name, array in targets._asdict().items() if array is not None}
    if isinstance(accumulate, bool):
        added = frozenset(out if accumulate else ())
        if accumulate and not out:
            raise BadValueError("accumulate is True, but out holds no array to add into")
    else:
        added = accumulate
        if lacking := sorted(added & needs - set(out)):
            raise BadValueError(f"accumulate names {lacking[0]!r}, but out.{lacking[0]} is None")
    outputs = {
        name: _gradient(name, out.get(name), forward, stage) if name in needs else None
        for name in GRADIENTS
    }
    inputs = (
        _tensor("x", given.x, layout, problem),
        _tensor("dy", given.dy, layout, problem),
        None if given.residual is None else _tensor("residual", given.residual, layout, problem),
    )
    weight, bias = (
        slot.form.dtype if (slot := outputs[name]) else None for name in ("weight", "bias")
    )
    computed = frozenset(name for name, slot in outputs.items() if slot)
    problem = problem.backward(forward_backend)._replace(
        threads=_threads(forward.library, problem.device),
        weight=weight,
        bias=bias,
        needs=computed,
        accumulate=added & computed,
        stage="input" if stage == "input" else None,
        frozen=problem.frozen and stage != "input",
        gated=wanted.gated,
        saved_as=wanted.saved_as,
    )
    return Call(problem, layout, forward.library, inputs, tuple(outputs.values()))
