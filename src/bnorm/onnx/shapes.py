"""ONNX's shape inference, in a process of its own.

A few nodes can make it double a shape again and again, and it has no bound on time or memory.
"""

import contextlib

import onnx

from bnorm.host import children


def infer(model: bytes) -> bytes:
    return onnx.shape_inference.infer_shapes(model, data_prop=True).SerializeToString()


def inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    """Shapes only refine the result. A model above 2 GB, or an inconsistent one, has none."""
    with contextlib.suppress(Exception):
        given = model.SerializeToString()
        limits = {"seconds": 20 + len(given) // 10**6, "room": (256 << 20) + 100 * len(given)}
        result = onnx.load_model_from_string(children.call(__name__, "infer", given, **limits))
        return result if result.HasField("graph") else model
    return model
