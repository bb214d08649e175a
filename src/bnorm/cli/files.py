"""The files that can stand for a problem: a NumPy array, and a sparse matrix saved by SciPy."""

import os
from typing import Any

import numpy as np

from bnorm.errors import BadValueError, Error
from bnorm.host import npz, placeholders, process

_ZIP = b"PK\x03\x04"


def _sparse(path: str) -> Any:
    with np.load(path, allow_pickle=False) as archive:
        if not {"format", "shape", "data"} <= set(archive.files):
            raise BadValueError(
                f"{path} is a zip, and no sparse matrix. Save one array with numpy.save, or a "
                "matrix with scipy.sparse.save_npz"
            )
        size = sum(npz.expanded_size(archive, name) for name in archive.files)
    if (free := process.free_memory()) is not None and size > free / 2:
        raise BadValueError(f"{path} expands to {size:,} bytes, and {free:,} are free")
    try:
        import scipy.sparse
    except ModuleNotFoundError as error:
        raise Error(f"{path} needs SciPy; install bnorm's sparse extra") from error
    matrix = scipy.sparse.load_npz(path)
    if hasattr(matrix, "check_format"):  # SciPy's compiled code trusts the indices.
        matrix.check_format(full_check=True)
    return matrix


def load(path: str) -> Any:
    """Return the array or the sparse matrix in a file. Nothing in it is unpickled."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise BadValueError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            head = file.read(6)
        if head.startswith(_ZIP):
            return _sparse(path)
        if head != np.lib.format.MAGIC_PREFIX:
            if cause := placeholders.named(path):
                raise BadValueError(f"cannot read {path}: {cause}")
            is_model = path.lower().endswith(".onnx")
            advice = "use bnorm onnx or bnorm tune" if is_model else "write one with numpy.save"
            raise BadValueError(f"{path} is not a .npy file; {advice}")
        # It is mapped, so that its size is known before it is read.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except FileNotFoundError:
        raise BadValueError(f"{path} is neither a file nor a shape such as 32x64x56x56") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # NumPy, SciPy and zipfile each let several kinds through.
        if isinstance(error, OSError) and error.strerror:
            raise BadValueError(f"cannot read {path}: {error.strerror}") from error
        if "Python objects" in str(error):
            raise BadValueError(
                f"{path} holds pickled objects; save a plain float array"
            ) from error
        cause = str(error).partition("\n")[0]
        raise BadValueError(f"{path} is truncated or damaged: {cause}") from error
