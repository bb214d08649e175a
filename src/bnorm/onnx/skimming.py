"""Parse a model without its large initializers, which protobuf cannot be told to skip."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

LARGE = 1 << 14
# Field numbers: ModelProto.graph, GraphProto.initializer, and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9

Span = tuple[int, int]


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError


def _split(file: BinaryIO, span: Span, wanted: int, least: int) -> tuple[bytes, list[Span]]:
    """Return a message without its large fields of one number, and where their values lie."""
    kept, found, (start, end) = [], [], span
    for number, head, body, stop in list(_fields(file, start, end)):
        if number == wanted and stop - body >= least:
            kept.append(read(file, (start, head)))
            found.append((body, stop))
            start = stop
    return b"".join([*kept, read(file, (start, end))]), found


def _fields(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field that has a length: its number, its tag's start, and its value's span."""
    file.seek(at)
    while (head := file.tell()) < end:
        number, kind = divmod(_varint(file), 8)
        size = _varint(file) if kind in (0, 2) else {1: 8, 5: 4}.get(kind, end)
        body = file.tell()
        if (stop := body + (size if kind else 0)) > end:
            raise DecodeError
        file.seek(stop)
        if kind == 2:
            yield number, head, body, stop


def read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span[0])
    return file.read(span[1] - span[0])


def skim(file: BinaryIO) -> tuple[onnx.ModelProto, dict[str, Span]]:
    """Return the model, and by name, where the data lies that was left out."""
    rest, graphs = _split(file, (0, os.fstat(file.fileno()).st_size), _GRAPH, 0)
    model, left = onnx.ModelProto.FromString(rest), {}
    for graph in graphs:
        rest, tensors = _split(file, graph, _INITIALIZER, LARGE)
        model.graph.MergeFromString(rest)
        for span in tensors:
            rest, data = _split(file, span, _RAW_DATA, 0)
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if data:
                left[tensor.name] = data[-1]
    return model, left
