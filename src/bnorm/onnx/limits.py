"""Bounds on the work that a small file can ask for. Each is far above what real models need."""

import contextlib
from collections.abc import Iterable, Iterator

import onnx

from bnorm.errors import BadValueError, Error
from bnorm.onnx import loading

DEEPEST = 100  # functions and subgraphs within each other
# With every call expanded, a model may have ten times the nodes that it writes, and this many more.
MORE_NODES = 200_000
# A computed constant may have this many values, or as many as the file has bytes.
LARGEST_VALUE = 1 << 22
# All constants and layers together may have this many, and four more for each byte of the file.
ALL_VALUES = 1 << 25

Key = tuple[str, str, str]


def functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in reversed(model.functions)}


def called(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def check_expansion(model: onnx.ModelProto) -> None:
    """Functions that each call the next twice are a few bytes, and any number of nodes."""
    known, measured = functions(model), dict[Key, tuple[int, int]]()

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """Return their number once expanded, and how far they nest."""
        count = height = 0
        for node in nodes:
            if depth > DEEPEST:
                raise BadValueError(
                    f"a function of the model calls itself, or calls nest more than {DEEPEST} deep"
                )
            parts = [measure(graph.node, depth + 1) for _, graph in loading.subgraphs(node)]
            if (key := called(node)) in known:
                if key not in measured:
                    measured[key] = measure(known[key].node, depth + 1)
                parts.append(measured[key])
            count += 1 + sum(size for size, _ in parts)
            height = max([height, *(1 + each for _, each in parts)])
        return count, height

    count, height = measure(model.graph.node, 0)
    most = MORE_NODES + 10 * sum(1 for _ in loading.all_nodes(model))
    if count > most or height > DEEPEST:
        raise BadValueError(
            f"the model's functions expand to {count:,} nodes, {height} deep; "
            f"the limits are {most:,} and {DEEPEST}"
        )


class Budget:
    """The values that may still be made from a model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        size = sum(each.ByteSize() for each in (*model.graph.node, *model.functions))
        size += sum(each.ByteSize() for each in model.graph.initializer)
        self._largest, self._left = max(LARGEST_VALUE, size), ALL_VALUES + 4 * size

    def spend(self, count: int, name: str) -> None:
        self._left -= max(count, 0)
        if count > self._largest:
            raise BadValueError(f"{name!r} has {count:,} values; the limit is {self._largest:,}")
        if self._left < 0:
            raise BadValueError(f"at {name!r}, the model has asked for too many values in all")


@contextlib.contextmanager
def damage_is_an_error() -> Iterator[None]:
    """onnx and NumPy meet a model that breaks the format's rules with errors of any kind."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise BadValueError(f"the model is damaged: {type(error).__name__}: {error}") from error
