"""The check that comes before NumPy reads an array from an `.npz` that anyone could have made."""

import math
import zipfile

import numpy as np


def expanded_size(archive: np.lib.npyio.NpzFile, name: str) -> int:
    """Return the bytes that reading this array takes, or raise `ValueError` if none can say."""
    assert archive.zip is not None
    member = archive.zip.getinfo(f"{name}.npy")
    # NumPy writes only these two, and the other methods expand without a bound on each step.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name!r} is compressed in a way that NumPy does not write")
    with archive.zip.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(f"{name!r} claims more values than it holds")
    return member.file_size
