"""A file of safetensors."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats.states import Group, in_natural_order
from bnorm.checkpoints.formats.stored import Budget, FileError, parsed

# The library has no way to give these to NumPy, so their bytes are read from where it found them.
_BEYOND_NUMPY = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_BEYOND_NUMPY |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_BEYOND_NUMPY |= {"F8_E8M0": "float8_e8m0fnu"}


def opened(stack: contextlib.ExitStack, path: Path) -> dict[str, Group]:
    try:
        file = stack.enter_context(safetensors.safe_open(path, "numpy"))
    except safetensors.SafetensorError as error:
        if "unknown variant" not in str(error) and "InvalidHeaderDeserialization" not in str(error):
            raise
        raise FileError(
            f"it is damaged, or has a type that safetensors {safetensors.__version__} does not "
            "know. Upgrade safetensors"
        ) from error

    @functools.cache
    def header() -> tuple[Any, int]:
        with path.open("rb") as raw:
            return parsed(raw.read(int.from_bytes(raw.read(8), "little")), "its header"), raw.tell()

    def get(name: str, budget: Budget) -> np.ndarray:
        part = file.get_slice(name)
        budget.spend(count := math.prod(part.get_shape()), name)
        if (kind := _BEYOND_NUMPY.get(part.get_dtype())) is None:
            return np.array(file.get_tensor(name))
        places, start = header()
        offset, _ = places[name]["data_offsets"]
        values = np.fromfile(path, dtype_named(kind), count, offset=start + offset)
        return values.reshape(part.get_shape())

    return {"": Group(dict.fromkeys(in_natural_order(file.keys()), get), {})}
