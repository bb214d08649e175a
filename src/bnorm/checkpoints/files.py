"""Know a checkpoint by its content, and give it to its reader."""

import subprocess
import zipfile
from pathlib import Path

import numpy as np

from bnorm.checkpoints.formats import beside, dl4j, mxnet, states
from bnorm.checkpoints.formats.stored import FileError, Stored
from bnorm.errors import BadValueError, Error
from bnorm.host import children
from bnorm.layer import BatchNorm

_HDF5, _ZIP = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04"
_OLD_PYTORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # its magic number, pickled
_ONNX = (b"\x08", b"\x12", b"\x3a", b"\x42")  # the tags of the fields that a model may start with
_EXTRAS = {"h5py": "checkpoints", "safetensors": "checkpoints", "torch": "torch", "onnx": "onnx"}
_KNOWN = "MXNet, Deeplearning4j, Keras, ONNX, safetensors or PyTorch"

# ONNX's reader and bnorm's own make their layers themselves.
Found = list[Stored] | dict[str, BatchNorm]


def _keras(path: Path, is_zip: bool) -> list[Stored]:
    """HDF5 can loop for ever on a damaged file."""
    seconds = 10 + path.stat().st_size / 1e7
    try:
        return children.call(
            "bnorm.checkpoints.formats.keras", "read", path, is_zip, seconds=seconds, room=2 << 30
        )
    except (subprocess.SubprocessError, MemoryError) as error:
        raise FileError("it is damaged: HDF5 crashed, hung or ran out of memory on it") from error


def _pytorch(path: Path, is_zip: bool) -> list[Stored]:
    from bnorm.checkpoints.formats import pytorch

    return beside.with_settings(path, pytorch.read(path, is_zip))


def _onnx(path: Path) -> dict[str, BatchNorm]:
    from bnorm.onnx import importer

    layers = importer.as_layers(importer.nodes(path, is_lean=True))
    for layer in layers.values():
        layer.training = False
    return layers


def _in_zip(path: Path, symbol: Path | None) -> Found:
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        if dl4j.CONFIGURATION in names or dl4j.COEFFICIENTS in names:
            return list(dl4j.read(archive))
        if "config.json" in names or "model.weights.h5" in names:
            return _keras(path, is_zip=True)
        if any(name.endswith("/constants.pkl") for name in names):
            raise FileError("it is TorchScript, which holds code. Save model.state_dict() alone")
        if any(name.endswith("/data.pkl") for name in names):
            return _pytorch(path, is_zip=True)
        if names >= {"version.npy", "options.npy"}:
            return {path.stem: BatchNorm.load(path)}
        if all(name.endswith(".npy") for name in names):  # as MXNet 2 writes
            with np.load(path, allow_pickle=False) as arrays:
                return mxnet.read(path, *states.in_npz(arrays), symbol)
    raise FileError(f"it is a zip, and not a checkpoint of {_KNOWN}. If it holds one, unpack it")


def _by_content(path: Path, symbol: Path | None) -> Found:
    with path.open("rb") as file:
        head = file.read(64)
        if head.startswith(mxnet.MAGIC):
            params = mxnet.Params(file)
            return mxnet.read(path, params.places, params.get, symbol)
    if head.startswith(_ZIP):
        return _in_zip(path, symbol)
    if head.startswith(_HDF5):
        return _keras(path, is_zip=False)
    if head.startswith(b"\x80") and _OLD_PYTORCH in head:
        return _pytorch(path, is_zip=False)
    if head[4:9] == b"\0\0\0\0{":  # the end of the header's length, and its start
        return beside.with_settings(path, states.in_safetensors(path))
    if head.startswith(_ONNX):
        return _onnx(path)
    if path.name.endswith("-symbol.json"):
        return _by_content(mxnet.params_beside(path), path)
    if head.startswith(b"version https://git-lfs"):
        raise FileError("it is a Git LFS pointer. Fetch the file itself, with git lfs pull")
    raise FileError(f"it is not a checkpoint of {_KNOWN}" if head else "it is empty")


def found_in(path: Path, symbol: Path | None) -> Found:
    try:
        if path.exists() and not path.is_file():
            raise FileError("it is not a file. Pass the one that has the weights")
        return _by_content(path, symbol)
    except ModuleNotFoundError as error:
        name = str(error.name).partition(".")[0]
        raise Error(f"{path} needs {name}; install bnorm's {_EXTRAS.get(name)} extra") from error
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib, HDF5 and PyTorch each have several kinds
        if isinstance(error, FileError | Error):
            cause = str(error)
        elif isinstance(error, FileNotFoundError | PermissionError):
            cause = str(error.strerror)
        elif isinstance(error, KeyError):
            cause = f"it is damaged: it has no {error}"
        else:
            cause = f"it is truncated or damaged: {str(error).partition(chr(10))[0][:200]}"
        raise BadValueError(f"cannot read {path}: {cause}") from error
