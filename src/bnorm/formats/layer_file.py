"""A layer as a file.

The file is an `.npz`. `options` is JSON with the layer's settings and the dtype of each array, and
every array is stored as float64, which holds each of those types exactly. `version` is 2 if the
settings have `ghost` or `renorm`, and otherwise 1, which release 0.1.0 opens too.
"""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bnorm.errors import BadValueError
from bnorm.host import files

VERSIONS = (1, 2)
# What a compressed file may expand to. bnorm's own are not compressed, and have no limit.
MOST_EXPANDED = 256 << 20
_MOST_OPTIONS = 1 << 20


def write(
    path: str | os.PathLike[str],
    options: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    version: int,
) -> None:
    dtypes = {name: array.dtype.name for name, array in arrays.items()}
    text = json.dumps({**options, "dtypes": dtypes}, default=lambda value: value.item())
    contents: dict[str, Any] = {name: array.astype(np.float64) for name, array in arrays.items()}
    buffer = io.BytesIO()
    np.savez(buffer, version=version, options=text, **contents)
    files.write_atomically(Path(path), buffer.getvalue())


def _arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is not a whole .npz file")
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if sum(m.file_size for m in members) > max(MOST_EXPANDED, os.fstat(file.fileno()).st_size):
            raise ValueError(f"it expands to more than {MOST_EXPANDED >> 20} MB")
        # NumPy reads only these two, and the others expand without a bound on each step.
        if {m.compress_type for m in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("it is compressed in a way that NumPy does not write")
        # Each is read whole, which checks its CRC.
        return {m.filename.removesuffix(".npy"): _array(archive.read(m)) for m in members}


def _array(contents: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(contents), allow_pickle=False)
    except MemoryError:
        if len(contents) > MOST_EXPANDED:
            raise
        raise ValueError("an array claims far more values than it holds") from None


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Mapping[str, np.ndarray]]]:
    """The options and the arrays. A fault that the block finds in them is laid to the file."""
    with open(path, "rb") as file:
        try:
            stored = _arrays(file)
            if (version := stored["version"].item()) not in VERSIONS:
                raise ValueError(f"its format is version {version!r}; upgrade bnorm to read it")
            if stored["options"].nbytes > _MOST_OPTIONS:
                raise ValueError("its options take more than 1 MB")
            options = json.loads(stored["options"].item())
            if not isinstance(options, dict):
                raise ValueError("its options are not a JSON object")
            yield options, stored
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have several kinds
            cause = f"it has no {error}" if type(error) is KeyError else error
            raise BadValueError(f"{path} is not a layer that bnorm can load: {cause}") from error
