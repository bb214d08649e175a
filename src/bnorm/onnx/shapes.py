"""ONNX's shape inference, in a process of its own.

A few nodes can make it double a shape again and again, and it has no bound on time or memory.
"""

import contextlib
import os
import subprocess
import sys

import onnx
from google.protobuf.message import EncodeError

_CHILD = """
import sys
sys.path[:] = {path!r}
import onnx
if sys.platform == "linux":
    import resource
    with open("/proc/self/statm") as file:
        most = int(file.read().split()[0]) * resource.getpagesize() + {room}
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[1] < most:
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
model = onnx.shape_inference.infer_shapes(sys.stdin.buffer.read(), data_prop=True)
sys.stdout.buffer.write(model.SerializeToString())
"""


def inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    """Shapes only refine the result. A model above 2 GB, or an inconsistent one, has none."""
    with contextlib.suppress(EncodeError, ValueError, OSError, subprocess.SubprocessError):
        given = model.SerializeToString()
        child = subprocess.run(
            [
                sys.executable,
                "-c",
                _CHILD.format(path=sys.path, room=(256 << 20) + 100 * len(given)),
            ],
            input=given,
            capture_output=True,
            timeout=20 + len(given) / 1e6,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            check=True,
        )
        result = onnx.load_model_from_string(child.stdout)
        return result if result.HasField("graph") else model
    return model
