"""What a BatchNormalization node means, by the rules of its own opset."""

import collections
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import onnx

from bnorm.arrays import Array
from bnorm.errors import BadTypeError, BadValueError
from bnorm.functional import Grads
from bnorm.layer import BatchNorm
from bnorm.onnx import loading

_FIX_GAMMA = "bnorm_fix_gamma"
INPUTS = ("scale", "B", "input_mean", "input_var")


def is_batch_norm(node: onnx.NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and not node.domain


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def named_nodes(model: onnx.ModelProto, names: Iterable[str]) -> Iterator[onnx.NodeProto]:
    """A node may be named by its own name or by its first output."""
    if not isinstance(names, Iterable):
        raise BadTypeError(f"fix_gamma is {names!r}; pass a list of node names")
    nodes = [node for node in loading.all_nodes(model) if is_batch_norm(node)]
    by_name, by_output = collections.defaultdict(list), collections.defaultdict(list)
    for node in nodes:
        by_name[node.name].append(node)
        by_output[next(iter(node.output), None)].append(node)
    for name in dict.fromkeys([names] if isinstance(names, str) else names):
        named = by_name.get(name) or by_output.get(name)
        if not named:
            known = ", ".join(map(name_of, nodes)) or "none"
            raise BadValueError(
                f"fix_gamma names {name!r}; the BatchNormalization nodes are {known}"
            )
        yield from named


def mark_fixed_gamma(model: onnx.ModelProto, names: Iterable[str]) -> None:
    for node in named_nodes(model, names):
        node.attribute.append(onnx.helper.make_attribute(_FIX_GAMMA, 1))


def has_fixed_gamma(node: onnx.NodeProto) -> bool:
    return any(attribute.name == _FIX_GAMMA for attribute in node.attribute)


def unmark(node: onnx.NodeProto) -> None:
    for attribute in [each for each in node.attribute if each.name == _FIX_GAMMA]:
        node.attribute.remove(attribute)


def attributes(node: onnx.NodeProto, linked: Mapping[str, Any]) -> dict[str, Any]:
    """Return a node's attributes. `linked` has those of the function call that it is inside."""
    found = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = onnx.helper.get_attribute_value(attribute)
        elif linked.get(attribute.ref_attr_name) is not None:
            found[attribute.name] = linked[attribute.ref_attr_name]
    return found


def _as_typed(value: float) -> float:
    """Return the number that was meant: the shortest decimal that gives this float32."""
    return float(str(np.float32(value)))


class Meaning(NamedTuple):
    eps: float
    momentum: float
    training: bool
    fix_gamma: bool

    @classmethod
    def of(cls, node: onnx.NodeProto, opset: int, linked: Mapping[str, Any]) -> Self:
        if len(node.input) != 5 or not all(node.input) or not any(node.output[:1]):
            raise BadValueError(f"node {name_of(node)!r} must have five inputs and an output")
        given = attributes(node, linked)
        if opset < 7:
            training = not given.get("is_test", 0)
        elif opset < 14:
            training = any(node.output[1:])
        else:
            training = bool(given.get("training_mode", 0))
        eps, momentum = given.get("epsilon", 1e-5), given.get("momentum", 0.9)
        for name, value in ("epsilon", eps), ("momentum", momentum):
            if not isinstance(value, numbers.Real | np.ndarray):
                raise BadValueError(f"node {name_of(node)!r} has {name} {value!r}, not a number")
        return cls(_as_typed(eps), _as_typed(momentum), training, _FIX_GAMMA in given)


def channel_shape(stored: tuple[int, ...], x: Sequence[int | str] | None) -> tuple[int, ...]:
    """Choose per-channel or per-activation by the parameters' shape. `spatial` can be wrong."""
    size, sample = math.prod(stored), tuple(x or ())[1:]
    if sample and all(isinstance(n, int) for n in sample):
        sizes = tuple(map(int, sample))
        if size in (sizes[0], math.prod(sizes)):
            return sizes[:1] if size == sizes[0] else sizes
    return (size,) if size == max(stored, default=1) else stored


def _fits(shape: tuple[int, ...], sample: Sequence[int | str]) -> bool:
    if not all(isinstance(n, int) for n in sample[1:]) and len(shape) == 1:
        # Flat parameters may be one for each activation.
        return not isinstance(sample[0], int) or (sample[0] > 0 and shape[0] % sample[0] == 0)
    pairs = zip(shape, sample, strict=False)
    return len(shape) <= len(sample) and all(n == m or isinstance(m, str) for n, m in pairs)


class _SingleChannel(BatchNorm):
    """From opset 9, an X of rank 1 is a batch of one channel."""

    def __call__(self, x: Array, training: bool | None = None, **options: Any) -> Array:
        if getattr(x, "ndim", None) != 1:
            return super().__call__(x, training, **options)
        columns = {
            k: v[:, None] if k in ("out", "residual") and v is not None else v
            for k, v in options.items()
        }
        result = super().__call__(x[:, None], training, **columns)
        return (result[0][:, 0], *result[1:]) if isinstance(result, tuple) else result[:, 0]

    def backward(self, dy: Array, **options: Any) -> Grads:
        if getattr(dy, "ndim", None) != 1:
            return super().backward(dy, **options)
        grads = super().backward(dy[:, None], **options)
        return Grads._make(g[:, 0] if g is not None and g.ndim == 2 else g for g in grads)


def build_layer(
    name: str, meaning: Meaning, values: Sequence[np.ndarray], x: Sequence[int | str] | None
) -> BatchNorm:
    if len({value.shape for value in values}) > 1:
        shapes = ", ".join(f"{k} {v.shape}" for k, v in zip(INPUTS, values, strict=True))
        raise BadValueError(f"node {name!r} has parameters of different shapes: {shapes}")
    if not all(value.dtype.name.startswith(("float", "bfloat")) for value in values):
        types = ", ".join(f"{k} {v.dtype}" for k, v in zip(INPUTS, values, strict=True))
        raise BadValueError(f"node {name!r} has parameters that are not floats: {types}")
    shape = channel_shape(values[0].shape, x)
    # An X of rank 1 has one channel. Dimensions that are not fixed fit any size.
    sample = None if x is None else (tuple(x[1:]) or (1,))
    if sample is not None and not _fits(shape, sample):
        raise BadValueError(
            f"node {name!r} has parameters of shape {values[0].shape} for an input of shape {x}"
        )
    try:
        layer = (_SingleChannel if shape == (1,) else BatchNorm)(
            shape, "onnx", eps=meaning.eps, momentum=meaning.momentum, fix_gamma=meaning.fix_gamma
        )
    except BadValueError as error:
        raise BadValueError(f"node {name!r}: {error}") from error
    weight, bias, mean, var = (value.reshape(shape) for value in values)
    layer.weight = np.ones_like(weight) if meaning.fix_gamma else weight.copy()
    layer.bias, layer.training = bias.copy(), meaning.training
    layer.running_mean[...], layer.running_var[...] = mean, var
    return layer
