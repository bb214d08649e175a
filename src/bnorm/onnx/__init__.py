"""ONNX's BatchNormalization nodes as bnorm layers, and whole models run with them."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bnorm.onnx needs the onnx package; install bnorm's onnx extra", name="onnx"
    ) from error

from bnorm.onnx.evaluator import Evaluator
from bnorm.onnx.importer import layers
from bnorm.onnx.repairs import repair

__all__ = ["Evaluator", "layers", "repair"]
