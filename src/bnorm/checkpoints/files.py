"""Know a checkpoint by its content, and give it to its reader."""

import importlib
import re
import subprocess
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bnorm.checkpoints import folders, others
from bnorm.checkpoints.formats import beside, dl4j, exports, mxnet, states, zips
from bnorm.checkpoints.formats.stored import FileError, Stored, json_file
from bnorm.errors import BadValueError, Error
from bnorm.host import children, placeholders
from bnorm.layer import BatchNorm

_HDF5 = b"\x89HDF\r\n\x1a\n"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]", re.DOTALL)  # a map and a key
_ONNX = (b"\x08", b"\x12", b"\x3a", b"\x42")  # the tags of the fields that a model may start with
_EXTRAS = dict.fromkeys(("h5py", "safetensors", "msgpack"), "checkpoints") | {"onnx": "onnx"}

# ONNX's reader and bnorm's own make their layers themselves.
Found = list[Stored] | dict[str, BatchNorm]


def _keras(paths: Sequence[Path], config: Path | None = None) -> list[Stored]:
    """HDF5 can loop for ever on a damaged file."""
    seconds = 10 + sum(path.stat().st_size for path in paths) / 1e7
    try:
        return children.call(
            "bnorm.checkpoints.formats.keras", "read", paths, config, seconds=seconds, room=2 << 30
        )
    except children.NoPythonError:
        return importlib.import_module("bnorm.checkpoints.formats.keras").read(paths, config)
    except subprocess.TimeoutExpired as error:
        raise FileError(
            f"HDF5 ran out of time on it, after {seconds:.0f} s. If the disk is slow or the "
            "machine busy, try again from a local copy"
        ) from error
    except (subprocess.SubprocessError, MemoryError) as error:
        raise FileError("HDF5 crashed on it, or needed more than 2 GB") from error


def _onnx(path: Path) -> dict[str, BatchNorm]:
    from bnorm.onnx import importer

    layers = importer.as_layers(importer.nodes(path, only_norms=True))
    for layer in layers.values():
        layer.training = False
    return layers


def _head(path: Path) -> bytes:
    if cause := placeholders.named(path):
        raise FileError(cause)
    with path.open("rb") as file:
        return file.read(512)


def _of_named_arrays(paths: Sequence[Path], head: bytes) -> list[Stored] | None:
    """Read one file or all of a model's shards, if they are in a format that can have shards."""
    if head.startswith(_HDF5):
        return _keras(paths)
    if head[4:9] == b"\0\0\0\0{":  # This is the end of the header's length, and its start.
        module = "safetensor_files"
    elif head.startswith(zips.MAGIC) or _PICKLE.match(head):
        module = "pytorch"
    elif _MSGPACK.match(head):
        module = "flax"
    else:
        return None
    return states.read(importlib.import_module(f"bnorm.checkpoints.formats.{module}").opened, paths)


def _in_zip(path: Path, symbol: Path | None) -> Found | None:
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        if dl4j.CONFIGURATION in names or dl4j.COEFFICIENTS in names:
            return list(dl4j.read(archive))
        if "config.json" in names or "model.weights.h5" in names:
            return _keras([path])
        if any(
            name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names
        ):
            return states.read(exports.opened, [path])
        if any(name.endswith("/data.pkl") for name in names):
            return _of_named_arrays([path], zips.MAGIC)
        if names >= {"version.npy", "options.npy"}:
            return {path.stem: BatchNorm.load(path)}
        if all(name.endswith(".npy") for name in names):  # MXNet 2 writes these too.
            with np.load(path, allow_pickle=False) as arrays:
                return mxnet.read(path, *states.in_npz(arrays), symbol)
    raise FileError(
        f"it is a zip, and not a checkpoint of {others.KNOWN}. If it holds one, unpack it"
    )


def _shards_in(index: Path) -> list[Path]:
    names = sorted(beside.listed_shards(json_file(index, index.name)))
    if not names:
        raise FileError("it is JSON, and no index of shards. Pass the weights, or their folder")
    for name in names:
        if not (index.parent / name).is_file():
            raise FileError(
                f"its shard {name!r} is missing. Put all of the shards beside the index"
            )
        if cause := placeholders.named(index.parent / name):
            raise FileError(f"its shard {name!r} cannot be read: {cause}")
    return [index.parent / name for name in names]


def _in_file(path: Path, symbol: Path | None) -> Found:
    head = _head(path)
    if path.suffix == ".distcp":  # It is several zips, one after the other.
        raise FileError(others.by_name(path))
    if head.startswith(mxnet.MAGIC):
        with path.open("rb") as file:
            params = mxnet.Params(file)
            return mxnet.read(path, params.places, params.get, symbol)
    found = _in_zip(path, symbol) if head.startswith(zips.MAGIC) else _of_named_arrays([path], head)
    if found is None and path.name.endswith("-symbol.json"):
        found = _in_file(mxnet.params_beside(path), path)
    elif found is None and path.suffix.lower() == ".json":
        shards = _shards_in(path)
        found = _of_named_arrays(shards, _head(shards[0]))
    if found is not None:
        return found
    cause = others.by_name(path) or others.by_content(head)
    if cause is None and head.startswith(_ONNX):
        return _onnx(path)
    raise FileError(
        cause or (f"it is not a checkpoint of {others.KNOWN}" if head else "it is empty")
    )


def _in_folder(folder: Path, symbol: Path | None) -> Found:
    path, config = folders.model_in(folder), folder / "config.json"
    if (adapter := folders.adapter_in(folder)) and found_in(adapter, None):
        raise FileError(
            f"its adapter {adapter.name!r} has BatchNorms that replace those of {path.name!r}. "
            "Pass one of the two files"
        )
    if path.name.startswith("model.weights.") and "class_name" in beside.json_if_any(config):
        return _keras(_shards_in(path) if path.suffix == ".json" else [path], config)
    return found_in(path, symbol)


def found_in(path: Path, symbol: Path | None) -> Found:
    """Read a file or a folder. Whatever goes wrong is a `bnorm.Error` that names it."""
    try:
        if path.is_dir():
            return _in_folder(path, symbol)
        if path.exists() and not path.is_file():
            raise FileError("it is not a file. Pass the one that has the weights")
        return _in_file(path, symbol)
    except ModuleNotFoundError as error:
        name = str(error.name).partition(".")[0]
        raise Error(f"{path} needs {name}; install bnorm's {_EXTRAS.get(name)} extra") from error
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib, HDF5 and msgpack each have several kinds
        if isinstance(error, Error) and str(error).startswith("cannot read "):
            raise
        if isinstance(error, FileError | Error):
            cause = str(error)
        elif isinstance(error, FileNotFoundError | PermissionError):
            cause = str(error.strerror)
        elif isinstance(error, KeyError):
            cause = f"it is damaged: it has no {error}"
        else:
            cause = f"it is truncated or damaged: {str(error).partition(chr(10))[0][:200]}"
        raise BadValueError(f"cannot read {path}: {cause}") from error
