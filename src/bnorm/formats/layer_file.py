"""A layer as a file.

The file is an `.npz`. `version` is 1, `options` is JSON with the layer's settings and the dtype of
each array, and every array is stored as float64, which holds each of those types exactly.
"""

import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.errors import BadValueError
from bnorm.host import files

VERSION = 1


def write(
    path: str | os.PathLike[str], options: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    dtypes = {name: array.dtype.name for name, array in arrays.items()}
    text = json.dumps({**options, "dtypes": dtypes}, default=lambda value: value.item())
    contents: dict[str, Any] = {name: array.astype(np.float64) for name, array in arrays.items()}
    buffer = io.BytesIO()
    np.savez(buffer, version=VERSION, options=text, **contents)
    files.write_atomically(Path(path), buffer.getvalue())


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Mapping[str, np.ndarray]]]:
    """The options and the arrays. A fault that the block finds in them is laid to the file."""
    with open(path, "rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole .npz file")
            file.seek(0)
            with np.load(file, allow_pickle=False) as stored:
                if (version := stored["version"].item()) != VERSION:
                    raise ValueError(f"its format is version {version}; upgrade bnorm to read it")
                yield json.loads(stored["options"].item()), stored
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise BadValueError(f"{path} is not a layer that bnorm can load: {error}") from error
