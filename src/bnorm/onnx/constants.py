"""The value of a tensor, or of one node on constant inputs, within a budget."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from bnorm.errors import BadValueError
from bnorm.onnx.limits import Budget

# The work of these operators is bounded by the sizes of their inputs and outputs. That of a
# convolution is not, so it is never evaluated.
_EVALUATED = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitShift Cast CastLike Ceil Celu
    Clip Concat Constant ConstantOfShape Cos Cosh CumSum DequantizeLinear Div Elu Equal Erf Exp
    Expand EyeLike Flatten Floor Gather GatherElements Gelu Gemm Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax MatMul
    Max Mean Min Mish Mod Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Round ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh
    Size Slice Softmax Softplus Softsign Split Sqrt Squeeze Sub Sum Tan Tanh Tile Transpose Trilu
    Unsqueeze Where Xor""".split()  # noqa: SIM905
)
# Shape inference reads the values of inputs that hold a shape, and those are at most this long.
_SHORT = 64


class RunTimeValueError(Exception):
    """A value is not known until the model runs."""


def array(tensor: onnx.TensorProto | onnx.SparseTensorProto, budget: Budget) -> np.ndarray:
    if isinstance(tensor, onnx.SparseTensorProto):
        budget.spend(math.prod(tensor.dims), tensor.values.name)
        values, indices = array(tensor.values, budget), array(tensor.indices, budget)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise BadValueError(f"the data of {tensor.name!r} is damaged: {error}") from error


def _size(graph: onnx.GraphProto, feeds: Mapping[str, np.ndarray], opset: int) -> int | None:
    """Count the values that the graph's one node would make, without making them."""
    described = onnx.GraphProto(name="constant", node=graph.node)
    for name, value in feeds.items():
        if value.size <= _SHORT:
            described.initializer.append(onnx.numpy_helper.from_array(value, name))
        kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        described.input.append(onnx.helper.make_tensor_value_info(name, kind, value.shape))
    model = onnx.helper.make_model(described, opset_imports=[onnx.helper.make_opsetid("", opset)])
    types = [v.type.tensor_type for v in onnx.shape_inference.infer_shapes(model).graph.value_info]
    sizes = [[d.dim_value if d.HasField("dim_value") else -1 for d in t.shape.dim] for t in types]
    if not (types and all(t.HasField("shape") for t in types)) or any(-1 in s for s in sizes):
        return None
    return sum(map(math.prod, sizes))


def evaluate(
    node: onnx.NodeProto,
    attributes: Mapping[str, Any],
    feeds: Mapping[str, np.ndarray],
    opsets: dict[str, int],
    budget: Budget,
) -> dict[str, np.ndarray]:
    """Return each output, by its name."""
    names, operator = [name for name in node.output if name], node.op_type
    refusal = RunTimeValueError(f"its {operator} node cannot be evaluated")
    if operator not in _EVALUATED or node.domain:
        raise refusal
    if operator == "Constant":
        tensor = attributes.get("value", attributes.get("sparse_value"))
        if isinstance(tensor, onnx.TensorProto | onnx.SparseTensorProto):
            value = array(tensor, budget)
            budget.spend(value.size, names[0])
            return {names[0]: value}
    if operator == "Identity":
        return {names[0]: feeds[node.input[0]]}
    # A long input in the place of a shape would ask for an array with that many dimensions.
    if operator in ("ConstantOfShape", "Expand", "Reshape") and feeds[node.input[-1]].size > _SHORT:
        raise refusal
    try:
        alone = onnx.helper.make_node(operator, node.input, node.output, **attributes)
        inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in each] for each in (feeds, names))
        graph = onnx.helper.make_graph([alone], "constant", inputs, outputs)
        # Before opset 7 little is inferred, and the rules for sizes were those of 7.
        size = _size(graph, feeds, max(opsets.get("", 1), 7))
        if size is None:
            raise refusal
        budget.spend(size, names[0])
        budget.spend(sum(feeds[name].size for name in node.input if name) // 16, names[0])
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(graph, opsets=opsets).run(None, dict(feeds))
        return dict(zip(names, map(np.asarray, values), strict=True))
    except BadValueError:
        raise
    except (RuntimeError, TypeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise refusal from error
