"""Checkpoints in forms that the recorded ones do not show, written from their descriptions."""

import json
import struct
import zipfile

import msgpack
import numpy as np
from support import DATA

FOLDER = DATA / "checkpoints"
FOUR = np.float32([[2, 3], [0.5, -1], [1, -2], [4, 0.25]])  # gamma, beta, mean and variance
X = np.float32([[1, 2], [3, -4], [0, 7]])


def expected(eps, gamma=FOUR[0], beta=FOUR[1]):
    return (X - FOUR[2]) / np.sqrt(np.float64(FOUR[3]) + eps) * gamma + beta


def mx_shape(shape):
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def mx_array(array, magic=0xF993FAC9):
    code = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 12}[array.dtype.name]
    head = struct.pack("<Ii", magic, 0) + mx_shape(array.shape)
    return head + struct.pack("<3i", 1, 0, code) + array.tobytes()


def mx_params(path, records):
    names = b"".join(struct.pack("<Q", len(n.encode())) + n.encode() for n in records)
    count = struct.pack("<Q", len(records))
    path.write_bytes(
        struct.pack("<QQ", 0x112, 0) + count + b"".join(records.values()) + count + names
    )
    return path


def dl4j(path, configuration, values, mode="MIXED_DATA_TYPES", kind="FLOAT"):
    def buffer(kind, array):
        count = struct.pack(">I" if mode == "HEAP" else ">Q", array.size)
        mode_text, kind_text = (struct.pack(">H", len(t)) + t.encode() for t in (mode, kind))
        return mode_text + count + kind_text + array.tobytes()

    vector = np.concatenate([np.ravel(each) for each in values])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("configuration.json", json.dumps(configuration))
        shape = buffer("INT", np.array([2, 1, vector.size, 1, 1, 0, 1, 99], ">i4"))
        typed = vector.astype({"FLOAT": ">f4", "DOUBLE": ">f8", "HALF": ">f2"}[kind])
        archive.writestr("coefficients.bin", shape + buffer(kind, typed))
    return path


def dl4j_layer(kind, **settings):
    return {"@class": f"org.deeplearning4j.nn.conf.layers.{kind}", **settings}


def torch_state(prefix="bn."):
    names = "weight", "bias", "running_mean", "running_var"
    return {prefix + name: values.copy() for name, values in zip(names, FOUR, strict=True)}


def flax_tree(name="bn"):
    scale, bias, mean, var = FOUR
    statistics = {name: {"mean": mean, "var": var}}
    return {"params": {name: {"scale": scale, "bias": bias}}, "batch_stats": statistics}


def flax(path, tree):
    def extension(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    path.write_bytes(msgpack.packb(tree, default=extension))
    return path
