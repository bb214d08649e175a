"""A layer as a file.

The file is an `.npz`. `options` is JSON with the layer's settings and the dtype of each array, and
every array is stored as float64, which holds each of those types exactly. `version` is 3. The
settings of version 2 lack `skip_nonfinite`, and those of version 1 also `ghost` and `renorm`.
"""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from bnorm.errors import BadValueError
from bnorm.host import npz, placeholders

VERSION = 3
_READABLE = (1, 2, 3)
# What a compressed file may expand to. bnorm's own are not compressed, and have no limit.
MOST_EXPANDED = 256 << 20
_MOST_OPTIONS = 1 << 20


def packed(options: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    dtypes = {name: array.dtype.name for name, array in arrays.items()}
    text = json.dumps({**options, "dtypes": dtypes}, default=lambda value: value.item())
    contents: dict[str, Any] = {name: array.astype(np.float64) for name, array in arrays.items()}
    buffer = io.BytesIO()
    np.savez(buffer, version=VERSION, options=text, **contents)
    return buffer.getvalue()


def _arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is not a whole .npz file")
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    with np.load(file, allow_pickle=False) as archive:
        sizes = {name: npz.expanded_size(archive, name) for name in archive}
        if sum(sizes.values()) > max(MOST_EXPANDED, size):
            raise ValueError(f"it expands to more than {MOST_EXPANDED >> 20} MB")
        # NumPy stops at the end of an array's values, which a damaged header can put before the
        # end of the member, where zipfile would check the CRC.
        if (damaged := archive.zip.testzip()) is not None:
            raise ValueError(f"{damaged} does not match its checksum")
        return dict(archive)


def unpacked(file: BinaryIO) -> tuple[dict[str, Any], Mapping[str, np.ndarray]]:
    stored = _arrays(file)
    if (version := stored["version"].item()) not in _READABLE:
        raise ValueError(f"its format is version {version!r}; upgrade bnorm to read it")
    if stored["options"].nbytes > _MOST_OPTIONS:
        raise ValueError("its options take more than 1 MB")
    options = json.loads(stored["options"].item())
    if not isinstance(options, dict):
        raise ValueError("its options are not a JSON object")
    return options, stored


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Mapping[str, np.ndarray]]]:
    """Yield the options and the arrays. A fault that the block finds is blamed on the file."""
    with open(path, "rb") as file:
        try:
            yield unpacked(file)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have several kinds
            cause = f"it has no {error}" if type(error) is KeyError else error
            cause = placeholders.named(path) or cause
            raise BadValueError(f"{path} is not a layer that bnorm can load: {cause}") from error
