"""The true names of files and folders that bnorm does not read, each with a way forward."""

import re
from pathlib import Path

KNOWN = "PyTorch, safetensors, ONNX, Keras, Flax, Paddle, MXNet or Deeplearning4j"

_DISTRIBUTED = (
    "it is a distributed checkpoint of PyTorch, as FSDP writes. Join its shards with: python -m "
    "torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER whole.pt"
)
_SAVED_MODEL = "it is TensorFlow's own format. Load it with Keras, and call model.save('model.h5')"
_BY_NAME = {
    r".*\.distcp|\.metadata": _DISTRIBUTED,
    r"saved_model\.pb|.*\.data-\d+-of-\d+|.*\.index": _SAVED_MODEL,
    r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt": "it is a checkpoint of Orbax. Restore it, "
    "and write flax.serialization.to_bytes(variables) to a file",
}
_BY_CONTENT = {
    rb"\./\./@PaxHeader|sys_info\x00": "it is in the tar format of PyTorch 0.1. Load it with "
    "torch.load(path, weights_only=False), if you trust it, and save it again",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc|.{257}ustar": "it is an archive. Unpack it",
    rb"\x93NUMPY": "it is a single NumPy array. Save all of a model's arrays with numpy.savez",
    rb"GGUF": "it is a GGUF file. Pass the checkpoint that it was converted from",
    rb".{4}TFL3": "it is a TensorFlow Lite model, whose BatchNorms have been folded. Pass the "
    "checkpoint that it was converted from",
}


def by_name(path: Path) -> str | None:
    return next((said for name, said in _BY_NAME.items() if re.fullmatch(name, path.name)), None)


def by_content(head: bytes) -> str | None:
    """`head` is the file's first 512 bytes."""
    return next((said for start, said in _BY_CONTENT.items() if re.match(start, head, re.S)), None)
