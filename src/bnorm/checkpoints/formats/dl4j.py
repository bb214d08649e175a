"""A Deeplearning4j zip. All parameters lie in one vector, so the layers' sizes must be known."""

import graphlib
import math
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from bnorm.checkpoints.formats.stored import (
    Budget,
    FileError,
    Stored,
    json_member,
    member,
)

CONFIGURATION, COEFFICIENTS = "configuration.json", "coefficients.bin"
_TYPES = {"LONG": ">i8", "INT": ">i4", "FLOAT": ">f4", "DOUBLE": ">f8", "HALF": ">f2"}
_SHORT_COUNTS = ("DIRECT", "HEAP", "JAVACPP")
_WRAPPERS = ("frozen", "frozenlayerwithbackprop", "lasttimestep", "timedistributed", "maskzero")
_WITHOUT_PARAMETERS = re.compile(
    r"activation|dropout|globalpooling|localresponsenormalization|mask|repeatvector|yolo2output"
    r"|spaceto(depth|batch)|(cnn|cnn3d|rnn)?loss|(subsampling|pooling|upsampling|zeropadding|cropping)(\dd)?"
)
_VERTICES_WITHOUT_PARAMETERS = re.compile(
    r"(merge|elementwise|subset|(un)?stack|l2(normalize)?|scale|shift|reshape|preprocessor"
    r"|poolhelper|lasttimestep|(duplicateto|reverse)timeseries)vertex"
)
_HAS_PARAMETERS = re.compile(r"prelu|autoencoder|capsule|attention|locallyconnected|ocnn")


class _Layer(NamedTuple):
    name: str
    kind: str  # its class in lower case, less "layer"
    settings: dict[str, Any]  # by keys in lower case, since "nIn" became "nin"
    is_old: bool  # written by 1.0.0-alpha or before
    is_frozen: bool


def _unwrapped(value: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class is under "@class", or was the only key of an object around the rest."""
    if "@class" not in value:
        ((kind, value),) = value.items()
        return kind, value
    return value["@class"].rpartition(".")[2], value


def _layer(value: dict[str, Any], name: str | None, index: int) -> _Layer:
    is_frozen = False
    while True:
        kind, settings = _unwrapped(value)
        kind, name = kind.lower().removesuffix("layer"), name or settings.get("layerName")
        if kind not in _WRAPPERS:
            lowered = {key.lower(): each for key, each in settings.items()}
            return _Layer(name or f"layer{index}", kind, lowered, "@class" not in value, is_frozen)
        is_frozen |= kind.startswith("frozen")
        value = settings.get("layer") or settings["underlying"]


def _size(layer: _Layer) -> int | None:
    """Return the number of its parameters, or None for a kind whose formula is not known."""
    name, kind, settings, _, _ = layer
    if _WITHOUT_PARAMETERS.fullmatch(kind) or _VERTICES_WITHOUT_PARAMETERS.fullmatch(kind):
        return 0
    if kind == "bidirectional":
        one_way = _size(_layer(settings["fwd"], name, 0))
        return one_way and 2 * one_way
    i, o, m = settings.get("nin", 0), settings.get("nout", 0), settings.get("depthmultiplier", 1)
    kernel = settings.get("kernelsize") or ()
    sizes = [i, o, m, *(kernel if isinstance(kernel, list | tuple) else [kernel])]
    if len(sizes) > 8 or not all(type(n) is int and n >= 0 for n in sizes):
        raise FileError(f"the sizes of the layer {name!r} are damaged")
    k, bias = math.prod(sizes[3:]), o if settings.get("hasbias", True) else 0
    if re.fullmatch(r"dense|(rnn)?output|embedding(sequence)?", kind):
        return i * o + bias + (o if settings.get("haslayernorm") else 0)
    if re.fullmatch(r"(de)?convolution(\dd)?", kind):
        return i * o * k + bias
    known = {
        "batchnormalization": (2 if settings.get("lockgammabeta") else 4) * o,
        "separableconvolution2d": i * m * k + i * m * o + bias,
        "depthwiseconvolution2d": i * m * k + bias,
        "lstm": 4 * o * (i + o + 1),
        "graveslstm": 4 * o * (i + o + 1) + 3 * o,
        "gravesbidirectionallstm": 2 * (4 * o * (i + o + 1) + 3 * o),
        "simplernn": o * (i + o + 1) + (2 * o if settings.get("haslayernorm") else 0),
        "centerlossoutput": 2 * i * o + o,
        "elementwisemultiplication": 2 * i,
    }
    return known.get(kind)


def _offsets(layers: list[_Layer], count: int) -> Iterator[tuple[_Layer, int, int]]:
    """Yield each BatchNorm with its place and size. The place may be counted from either end."""
    sizes = list(map(_size, layers))
    unknown = [index for index, size in enumerate(sizes) if size is None]
    spare = count - sum(size or 0 for size in sizes)
    if spare < 0 or (spare and not unknown):
        raise FileError(f"its layers have {count - spare:,} parameters, and its vector {count:,}")
    needs_spare = any(_HAS_PARAMETERS.search(layers[index].kind) for index in unknown)
    offset = 0
    for index, (layer, size) in enumerate(zip(layers, sizes, strict=True)):
        if layer.kind == "batchnormalization" and size is not None:
            follows_one = bool(unknown) and unknown[0] < index
            if follows_one and (unknown[-1] > index if spare else needs_spare):
                name, kind, settings, _, _ = layers[unknown[0]]
                raise FileError(
                    f"the size of the layer {name!r} ({settings.get('@class', kind)}) is unknown, "
                    f"so the values of {layer.name!r} cannot be found in the parameter vector. "
                    "Write them out from Deeplearning4j, with the layer's paramTable()"
                )
            yield layer, offset + spare * follows_one, size
        offset += size or 0


def _only_order(inputs: dict[str, list[str]], layers: dict[str, _Layer]) -> list[str]:
    """Where the file stores none, the graph must leave no choice up to its last BatchNorm."""
    sorter, order, waiting = graphlib.TopologicalSorter(inputs), [], []
    sorter.prepare()
    norms_left = sum(layer.kind == "batchnormalization" for layer in layers.values())
    while norms_left and sorter.is_active():
        ready = sorter.get_ready()
        for name in ready:
            if name in layers and _size(layers[name]) != 0:
                waiting.append(name)
            else:
                sorter.done(name)
        if len(waiting) > 1:
            raise FileError(
                f"it does not store whether the parameters of {waiting[0]!r} or {waiting[1]!r} "
                "come first. Load and save it with Deeplearning4j 1.0.0-beta or later"
            )
        if not ready:
            order.append(waiting.pop())
            sorter.done(order[-1])
            norms_left -= layers[order[-1]].kind == "batchnormalization"
    return [*dict.fromkeys([*order, *layers])]


def _layers(configuration: dict[str, Any]) -> list[_Layer]:
    if "confs" in configuration:
        return [_layer(each["layer"], None, n) for n, each in enumerate(configuration["confs"])]
    layers = {}
    for name, vertex in configuration["vertices"].items():
        kind, vertex = _unwrapped(vertex)
        kind, vertex = (
            _unwrapped(vertex["underlying"]) if "underlying" in vertex else (kind, vertex)
        )
        if vertex.get("layerConf"):
            layers[name] = _layer(vertex["layerConf"]["layer"], name, 0)
        else:
            layers[name] = _Layer(name, kind.lower(), {}, False, False)
    order = configuration.get("topologicalOrderStr")
    order = order or _only_order(configuration["vertexInputs"], layers)
    return [layers[name] for name in order if name in layers]


def _bytes(file: IO[bytes], size: int) -> bytes:
    if len(contents := file.read(size)) < size:
        raise FileError(f"{COEFFICIENTS} is truncated")
    return contents


def _buffer(file: IO[bytes]) -> tuple[int, np.dtype[Any]]:
    """Return the count and the type of the values that follow."""

    def text() -> str:
        return _bytes(file, *struct.unpack(">H", _bytes(file, 2))).decode()

    code = ">I" if text() in _SHORT_COUNTS else ">Q"
    (count,) = struct.unpack(code, _bytes(file, struct.calcsize(code)))
    if (kind := text()) not in _TYPES:
        raise FileError(f"{COEFFICIENTS} holds values of the unknown type {kind[:20]!r}")
    return count, np.dtype(_TYPES[kind])


def _stored(layer: _Layer, values: np.ndarray) -> Stored:
    given, channels = layer.settings, layer.settings["nout"]
    *parameters, mean, var = values.reshape(-1, channels)
    if is_locked := not parameters:
        gamma, beta = given.get("gamma", 1.0), given.get("beta", 0.0)
        # Its own code on a CPU applies the two constants only if both differ from their defaults.
        constants = (gamma, beta) if gamma != 1 and beta != 0 else (1.0, 0.0)
        parameters = [np.full(channels, value, values.dtype) for value in constants]
    if uses_log := bool(given.get("uselogstd")):
        var = 10 ** (2 * var.astype(np.float64))
    settings = {"eps": given.get("eps", 1e-5), "momentum": given.get("decay", 0.9)}
    settings |= {"axis": -1 if given.get("cnn2dformat") == "NHWC" else 1}
    settings |= {"use_log_std": uses_log, "lock_gamma_beta": is_locked}
    settings |= {"use_global_stats": layer.is_frozen, "var_includes_eps": layer.is_old}
    assumed = () if "uselogstd" in given else ("var_includes_eps",)
    return Stored(layer.name, "dl4j", (parameters[0], parameters[1], mean, var), settings, assumed)


def _norms(archive: zipfile.ZipFile) -> Iterator[Stored]:
    layers, budget = _layers(json_member(archive, CONFIGURATION)), Budget()
    info = member(archive, COEFFICIENTS)
    if not any(layer.kind == "batchnormalization" for layer in layers):
        return
    with archive.open(info) as file:
        count, dtype = _buffer(file)  # of the vector's shape
        file.seek(min(count, 256) * dtype.itemsize, 1)
        count, dtype = _buffer(file)
        places = list(_offsets(layers, count))
        if (start := file.tell()) + count * dtype.itemsize > info.file_size:
            raise FileError(f"{COEFFICIENTS} is truncated")
        for layer, offset, size in places:
            budget.spend(size, layer.name)
            file.seek(start + offset * dtype.itemsize)
            values = np.frombuffer(_bytes(file, size * dtype.itemsize), dtype)
            yield _stored(layer, values.astype(dtype.newbyteorder("=")))
        while file.read(1 << 20):  # The checksum is compared at the end.
            pass


def read(archive: zipfile.ZipFile) -> list[Stored]:
    """Up to 1.0.0-beta a stored variance has eps in it, which only the values can show.

    With eps in them, none is below eps, and that of a dead channel is eps itself.
    """
    layers = list(_norms(archive))
    ratios = []
    for layer in layers:
        *_, var = layer.arrays
        if "var_includes_eps" in layer.assumed and var.size:
            ratios.append(float(var.min() / np.float64(layer.settings["eps"])))
    if not ratios or not min(ratios) < 1 + 1e-3:
        return layers
    known = {"var_includes_eps": min(ratios) > 1 - 1e-5}
    return [
        layer._replace(settings={**layer.settings, **known}, assumed=()) if layer.assumed else layer
        for layer in layers
    ]
