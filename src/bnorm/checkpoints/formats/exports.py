"""A `.pt2` of `torch.export`: raw weights that JSON describes, and a graph with their settings."""

import contextlib
import functools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats import storages, zips
from bnorm.checkpoints.formats.states import Group
from bnorm.checkpoints.formats.stored import Budget, FileError, json_member

_TYPES = {4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64", 13: "bfloat16"}
_WEIGHTS = "_weights_config.json"


def _values(
    container: storages.Container, folder: str, entry: Any, name: str, budget: Budget
) -> np.ndarray:
    meta = entry["tensor_meta"]
    if entry["use_pickle"] or meta["dtype"] not in _TYPES:
        raise FileError(f"{name!r} is no plain tensor of real numbers. Save the state dict")
    shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    place = storages.Place(
        folder + entry["path_name"], meta["storage_offset"]["as_int"], shape, strides
    )
    return storages.strided(container, place, dtype_named(_TYPES[meta["dtype"]]), name, budget)


def _settings(given: dict[str, Any], has_weight: bool) -> dict[str, object]:
    """An export in eval mode may give a momentum of 0, whatever the layer's."""
    numbers = {name: value for name, value in given.items() if type(value) in (int, float)}
    found = {name: value for name, value in numbers.items() if name in ("eps", "momentum", "axis")}
    if not found.get("momentum"):
        found.pop("momentum", None)
    if isinstance(activation := given.get("activation"), str):
        has_parameter = type(given.get("parameter")) is float
        found["activation"] = (activation, given["parameter"]) if has_parameter else activation
    return found | ({"fix_gamma": True} if has_weight and given["weight"] is True else {})


def _add_graph(group: Group, model: Any) -> None:
    specs = (each["buffer"] for each in model["signature"]["input_specs"] if "buffer" in each)
    buffers = {spec["arg"]["name"]: spec["buffer_name"] for spec in specs}
    for node in model["graph"]["nodes"]:
        # An argument is a dict of one entry. For None, that is `{"as_none": True}`.
        given = {each["name"]: next(iter(each["arg"].values())) for each in node["inputs"]}
        mean = given.get("running_mean", given.get("mean"))
        name = buffers.get(mean.get("name")) if isinstance(mean, dict) else None
        if name is not None and "instance_norm" in node["target"]:
            group.getters.pop(name, None)
        elif name is not None and "batch_norm" in node["target"]:
            prefix = name.removesuffix("running_mean")
            group.settings[prefix[:-1]] = _settings(given, f"{prefix}weight" in group.getters)


def opened(stack: contextlib.ExitStack, path: Path) -> dict[str, Group]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    members, groups = zips.Members(stack.enter_context(path.open("rb")), archive), {}
    for config in (name for name in members.names if name.endswith(_WEIGHTS)):
        root, _, model = config.removesuffix(_WEIGHTS).rpartition("data/weights/")
        group = groups[f"{model}."] = Group({}, {})
        is_little_endian = members.read(f"{root}byteorder") != b"big"
        container = storages.Container(None, members.read, is_little_endian)
        for kind in "weights", "constants":  # The second has the buffers that are not persistent.
            folder = f"{root}data/{kind}/"
            for name, entry in json_member(archive, f"{folder}{model}_{kind}_config.json")[
                "config"
            ].items():
                group.getters[name] = functools.partial(_values, container, folder, entry)
        _add_graph(group, json_member(archive, f"{root}models/{model}.json")["graph_module"])
    if not groups:
        raise FileError(
            "it is a .pt2 archive of an older layout, or of compiled code alone. If you trust it, "
            "save its weights with torch.save(torch.export.load(path).state_dict, 'weights.pt')"
        )
    return groups
