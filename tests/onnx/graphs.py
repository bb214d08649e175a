"""Small ONNX models."""

import numpy as np
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 3, 2, 5), np.float32)
NAMES = ["scale", "B", "mean", "var"]


def stored(shape=(3,), dtype=np.float32):
    return dict(
        zip(NAMES, np.random.default_rng(1).uniform(0.5, 2, (4, *shape)).astype(dtype), strict=True)
    )


def value(name, like=X, shaped=True):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape if shaped else None
    )


def bn(outputs=("y",), x="x", **attributes):
    return helper.make_node("BatchNormalization", [x, *NAMES], outputs, **attributes)


def model(nodes, opset=15, values=None, x=X, inputs=(), functions=()):
    tensors = [
        numpy_helper.from_array(a, name)
        for name, a in (stored() if values is None else values).items()
    ]
    outputs = [value(name, x, shaped=False) for name in nodes[-1].output]
    graph = helper.make_graph(nodes, "g", [value("x", x), *inputs], outputs, tensors)
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid("local", 1)] * bool(functions)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)
