"""The back ends, in the order in which they are tried. Each is imported when first asked for."""

import importlib

from bnorm.backend.base import Backend

ORDER = ("native", "onednn", "triton", "cudnn", "sparse", "reference")


def get(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"bnorm.backend.{name}").BACKEND
    return backend
