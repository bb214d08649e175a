"""MXNet's `.params`, and the symbol's JSON that holds the settings."""

import glob
import math
import os
import re
import struct
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats import states
from bnorm.checkpoints.formats.stored import (
    MOST_ARRAYS,
    Budget,
    FileError,
    Stored,
    json_file,
)
from bnorm.definition.conventions import flag

MAGIC = struct.pack("<QQ", 0x112, 0)
# What an array starts with. Up to MXNet 0.9 it started with its rank.
_WIDE_SHAPE, _WITH_STORAGE, _NUMPY_MODE = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_TYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)
_INDEX_ARRAYS = {0: 0, 1: 1, 2: 2}  # dense, row-sparse and CSR
_WITH_RELU = "_contrib_BatchNormWithReLU"
_OPERATORS = ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm", _WITH_RELU)
_PASSES_ON = ("amp_cast", "Cast", "cast", "BlockGrad", "identity", "_copy")


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Params:
    """An index of the file, made by stepping over each array's data."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        file.seek(len(MAGIC))
        places = [self._place() for _ in range(self._count())]
        names = [self._bytes(self._number("Q")).decode() for _ in range(self._count())]
        if len(names) != len(places):
            raise FileError(f"it has {len(places)} arrays and {len(names)} names")
        self.places = dict(zip(names, places, strict=True))

    def _require(self, size: int) -> int:
        if not 0 <= size <= self._size - self._file.tell():
            raise FileError(f"it is truncated or damaged near byte {self._file.tell():,}")
        return size

    def _bytes(self, size: int) -> bytes:
        return self._file.read(self._require(size))

    def _number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _count(self) -> int:
        if (count := self._number("Q")) > MOST_ARRAYS:
            raise FileError(f"it claims {count:,} arrays; the limit is {MOST_ARRAYS:,}")
        return count

    def _shape(self, rank: int, code: str = "q") -> tuple[int, ...]:
        if rank > 64:
            raise FileError(f"it is damaged: an array has {rank} dimensions")
        return tuple(self._number(code) for _ in range(rank))

    def _type(self) -> np.dtype[Any]:
        if not 0 <= (code := self._number("i")) < len(_TYPES):
            raise FileError(f"it is damaged: an array has the unknown type {code}")
        return dtype_named(_TYPES[code])

    def _place(self) -> _Place | None:
        """Step over the next array, and return its place unless it is absent or sparse."""
        start, indexes, stored = self._number("I"), 0, None
        if start in (_WITH_STORAGE, _NUMPY_MODE):
            indexes = _INDEX_ARRAYS.get(self._number("i"), 0)
            stored = self._shape(self._number("i")) if indexes else None
        is_wide = start in (_WIDE_SHAPE, _WITH_STORAGE, _NUMPY_MODE)
        rank = self._number("i") if is_wide else start
        if rank < 0 or (rank == 0 and start != _NUMPY_MODE):
            return None
        shape = self._shape(rank, "q" if is_wide else "I")
        self._bytes(8)  # the device
        dtype = self._type()
        parts = [(dtype, shape if stored is None else stored)]
        parts += [(self._type(), self._shape(self._number("i"))) for _ in range(indexes)]
        place = _Place(self._file.tell(), shape, dtype)
        size = sum(kind.itemsize * math.prod(sizes) for kind, sizes in parts)
        self._file.seek(self._require(size), os.SEEK_CUR)
        return None if indexes else place

    def get(self, name: str, budget: Budget) -> np.ndarray:
        if (place := self.places[name]) is None:
            raise FileError(f"{name!r} is empty or sparse")
        budget.spend(count := math.prod(place.shape), name)
        self._file.seek(place.offset)
        values = np.frombuffer(self._bytes(count * place.dtype.itemsize), place.dtype)
        return values.reshape(place.shape)


def params_beside(symbol: Path) -> Path:
    prefix = symbol.name.removesuffix("-symbol.json")
    found = sorted(symbol.parent.glob(f"{glob.escape(prefix)}-[0-9]*.params"))
    if len(found) != 1:
        raise FileError(
            f"it is JSON, which holds no arrays, and {len(found)} files beside it are named like "
            f"{prefix}-0000.params. Pass the file that has the weights"
        )
    return found[0]


def _graph(symbol: Path) -> Any:
    try:
        graph = json_file(symbol, f"its symbol file {symbol}")
    except OSError as error:
        raise FileError(
            f"its settings are in a symbol file, and {symbol} cannot be read: {error.strerror}. "
            "Put it there, or pass its path as the symbol"
        ) from error
    if not (isinstance(graph, dict) and isinstance(graph.get("nodes"), list)):
        raise FileError(f"{symbol} is not an MXNet symbol: it has no list of nodes")
    return graph


def _variable(nodes: list[Any], index: int, outer: dict[int, str]) -> str:
    for _ in range(8):
        if nodes[index]["op"] not in _PASSES_ON:
            break
        index = nodes[index]["inputs"][0][0]
    return outer.get(index, nodes[index]["name"])


def _settings(node: dict[str, Any]) -> dict[str, Any]:
    """Return a node's settings. MXNet 0.8 has them in `param`, and uses `attr` for other things."""
    given: Any = next((node[key] for key in ("attrs", "param", "attr") if key in node), {})
    defaults = {"eps": 1e-3, "momentum": 0.9, "axis": 1}
    settings: dict[str, Any] = {"activation": "relu" if node["op"] == _WITH_RELU else None}
    for name, default in defaults.items():
        try:
            settings[name] = type(default)(given.get(name, default))
        except ValueError:
            raise FileError(f"{node['name']!r} has the {name} {given[name]!r}") from None
    for name, default in ("fix_gamma", True), ("use_global_stats", False):
        settings[name] = flag(given.get(name, default), f"the {name} of {node['name']!r}")
    return settings


def _norms(
    graph: Any, given: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    """Yield each node's name and settings, with the names of its four arrays.

    A subgraph that was fused for MKLDNN renames its variables. They are `given`, in their order.
    """
    nodes = graph["nodes"]
    variables = [index for index, node in enumerate(nodes) if node["op"] == "null"]
    outer = dict(zip(variables, given, strict=True)) if len(variables) == len(given) else {}
    for node in nodes:
        for inner in node.get("subgraphs", ()):
            inputs = node["inputs"] if node["op"].startswith(("_sg_", "_CachedOp")) else ()
            yield from _norms(inner, [_variable(nodes, index, outer) for index, *_ in inputs])
        if node["op"] in _OPERATORS:
            names = [_variable(nodes, index, outer) for index, *_ in node["inputs"][1:5]]
            if len(names) == 2:  # before 0.9
                names += f"{node['name']}_moving_mean", f"{node['name']}_moving_var"
            yield node["name"], _settings(node), [str(name) for name in names]


def read(
    path: Path, names: Collection[str], get: states.Getter, symbol: Path | None
) -> list[Stored]:
    budget = Budget()
    if symbol is None:
        if not any(name.startswith(("arg:", "aux:")) for name in names):
            return list(states.layers(names, get, budget))
        symbol = path.with_name(re.sub(r"-\d+$", "", path.stem) + "-symbol.json")
    keys = {re.sub("^(arg|aux):", "", name): name for name in names}
    found = {}
    try:
        norms = list(_norms(_graph(symbol)))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FileError(
            f"its symbol file {symbol} has a faulty node ({type(error).__name__}: {error}). Export "
            "the symbol again"
        ) from error
    for node, settings, wanted in norms:
        if missing := [name for name in wanted if name not in keys]:
            raise FileError(f"it lacks {missing[0]!r}, which {node!r} of {symbol} needs")
        weight, bias, mean, var = (get(keys[name], budget) for name in wanted)
        convention = "gluon" if wanted[2].endswith("running_mean") else "mxnet"
        layer = Stored(str(node), convention, (weight, bias, mean, var), settings)
        found[layer.name, *wanted] = layer  # a block that is called twice is one layer
    used = {key[-1] for key in found}
    if left := [n for n in keys if n.endswith(("moving_var", "running_var")) and n not in used]:
        message = f"no BatchNorm of {symbol} uses {left[0]!r}, so {len(left)} in all are left out"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return list(found.values())
