"""The containers of a pickle, and the values of a tensor or of a NumPy array in one."""

import contextlib
import io
import math
import mmap
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats import pickles, zips
from bnorm.checkpoints.formats.pickles import Object, Reference
from bnorm.checkpoints.formats.stored import Budget, FileError

_TYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Bool": "bool"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "QInt32": "int32"},
}
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
# The first argument of these is the tensor.
_WRAPPERS = {"_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"}
_WRAPPERS |= {"_rebuild_device_tensor_from_cpu_tensor"}
OLD_PYTORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # its magic number, pickled
PLAIN_PICKLE = (
    "it is a plain pickle, and holds no dict of NumPy arrays. Load it, if you trust it, and save "
    "its state dict with torch.save"
)
JOIN_THE_SHARDS = "Save a full state dict, from get_model_state_dict with full_state_dict=True"


class Container(NamedTuple):
    root: Any
    read: Callable[[str, int, int], bytes]  # It takes a storage's key, an offset and a size.
    is_little_endian: bool = True
    source_of: Callable[[str], str] = lambda module: ""  # It gives the text of some TorchScript.
    is_plain_pickle: bool = False


class Place(NamedTuple):
    key: str
    offset: int  # It counts values, as the strides do.
    shape: Sequence[int]
    strides: Sequence[int]


def _storage_type(name: pickles.Name) -> str:
    """Any other kind holds bytes."""
    return _TYPES.get(name.name.removesuffix("Storage"), "uint8")


def _in_zip(stack: contextlib.ExitStack, path: Path) -> Container:
    members = zips.Members(
        stack.enter_context(path.open("rb")), stack.enter_context(zipfile.ZipFile(path))
    )
    folder = next(name for name in members.names if name.endswith("/data.pkl")).removesuffix(
        "data.pkl"
    )
    order = members.read(f"{folder}byteorder") if f"{folder}byteorder" in members.names else b""
    root = pickles.Reader(io.BytesIO(members.to_parse(f"{folder}data.pkl"))).load()

    def source_of(module: str) -> str:
        name = f"{folder}code/{module.replace('.', '/')}.py"
        return members.to_parse(name).decode(errors="replace") if name in members.names else ""

    def read(key: str, offset: int, size: int) -> bytes:
        return members.read(f"{folder}data/{key}", offset, size)

    return Container(root, read, order != b"big", source_of)


def _in_stream(mapped: mmap.mmap) -> Container:
    """Before PyTorch 1.6 five pickles came first, and then each storage after its length."""
    reader = pickles.Reader(mapped)
    _magic, _version, _system, root, keys = (reader.load() for _ in range(5))
    types = {
        key: kind
        for tag, kind, key, *_ in reader.references
        if tag == "storage" and type(key) is str
    }
    places, end = {}, mapped.tell()
    for key in keys:
        if type(key) is not str:
            raise FileError("it is damaged: the name of a storage is not text")
        count = int.from_bytes(mapped[end : end + 8], "little")
        places[key] = end + 8, (size := count * dtype_named(_storage_type(types[key])).itemsize)
        end += 8 + size
    if end > len(mapped):
        raise FileError("it is truncated")

    def read(key: str, offset: int, size: int) -> bytes:
        start, length = places[key]
        return mapped[start + offset : start + min(offset + size, length)]

    return Container(root, read)


def opened(stack: contextlib.ExitStack, path: Path) -> Container:
    if zips.is_zip(path):
        return _in_zip(stack, path)
    file = stack.enter_context(path.open("rb"))
    mapped = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if OLD_PYTORCH in mapped[:64]:
        return _in_stream(mapped)
    return Container(pickles.Reader(mapped).load(), lambda *place: b"", is_plain_pickle=True)


def _is_numpy(value: Object) -> bool:
    return value.name.startswith("numpy.") and value.name.endswith(
        ("._reconstruct", "._frombuffer")
    )


def is_array(value: Object) -> bool:
    return _is_numpy(value) or value.name.startswith(("torch._utils.", "torch._tensor."))


def _of_numpy(value: Object, name: str, budget: Budget) -> np.ndarray:
    if value.name.endswith("._frombuffer"):  # as in protocol 5
        contents, kind, shape, order, *_ = value.arguments
    else:
        _, shape, kind, is_fortran, contents = value.state
        order = "F" if is_fortran else "C"
    if isinstance(contents, Object):  # Protocol 2 has no bytes, and encodes text.
        contents = contents.arguments[0] if contents.arguments else b""
    code, byte_order = kind.arguments[0], kind.state[1]
    if code not in ("f2", "f4", "f8", "i4", "i8") or byte_order not in ("<", ">"):
        raise FileError(f"{name!r} does not hold real numbers")
    budget.spend(len(contents) // 2, name)
    contents = contents.encode("latin1") if isinstance(contents, str) else contents
    return np.frombuffer(contents, byte_order + code).reshape(shape, order=order)


def _plain_tensor(value: Object) -> Object | None:
    """Return the call that makes the tensor from its storage, beneath a Parameter or a subclass."""
    for _ in range(4):
        if not (isinstance(value, Object) and value.name.startswith("torch.")):
            return None
        if value.maker.name in _PLAIN:
            return value
        if value.maker.name == "_rebuild_from_type_v2":
            function, _, arguments, _ = value.arguments
            value = Object(function, arguments)
        elif value.maker.name in _WRAPPERS:
            value, *_ = value.arguments
    return None


def values(container: Container, value: Object, name: str, budget: Budget) -> np.ndarray:
    if _is_numpy(value):
        return _of_numpy(value, name, budget)
    if container.is_plain_pickle:
        raise FileError(PLAIN_PICKLE)
    if (tensor := _plain_tensor(value)) is None:
        kinds = [
            each for each in (value.maker, *value.arguments[:2]) if isinstance(each, pickles.Name)
        ]
        if any(each.module.startswith("torch.distributed") for each in kinds):
            raise FileError(f"it is one process's shard, as FSDP writes. {JOIN_THE_SHARDS}")
        raise FileError(f"{name!r} is no dense tensor, but {value.name}. Save it as a tensor")
    storage, offset, shape, strides, *rest = tensor.arguments
    if not isinstance(storage, Reference):
        raise FileError(f"it is damaged: {name!r} has no storage")
    _, kind, key, _, _, *views = storage.key
    if views and views[0] is not None:  # PyTorch 0.3 could save a part of a storage.
        _, start, _ = views[0]
        offset += int(start)
    is_typed = tensor.maker.name == "_rebuild_tensor_v3"
    dtype = dtype_named(rest[2].name if is_typed else _storage_type(kind))
    if dtype.kind not in "fiubV" or dtype.itemsize > 8 or type(key) is not str:
        raise FileError(f"{name!r} does not hold real numbers")
    array = strided(container, Place(key, offset, shape, strides), dtype, name, budget)
    is_negated = bool(rest) and isinstance(rest[-1], dict) and rest[-1].get("neg") is True
    return -array if is_negated else array


def strided(
    container: Container, place: Place, dtype: np.dtype, name: str, budget: Budget
) -> np.ndarray:
    key, offset, shape, strides = place
    if not len(shape) == len(strides) <= 64:
        raise FileError(f"it is damaged: {name!r} has no shape")
    if not all(type(n) is int and 0 <= n < 1 << 60 for n in (offset, *shape, *strides)):
        raise FileError(f"it is damaged: {name!r} has a size that is no whole number")
    span = all(shape) * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    budget.spend(max(math.prod(shape), span), name)
    contents = container.read(key, offset * dtype.itemsize, span * dtype.itemsize)
    steps = [step * dtype.itemsize for step in strides]
    array = np.ndarray(tuple(shape), dtype, contents, strides=steps).copy()
    return array if container.is_little_endian else array.byteswap()
