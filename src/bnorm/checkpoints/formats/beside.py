"""What lies beside a state dict: its model's other shards, and Hugging Face's `config.json`."""

import contextlib
import glob
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from bnorm.checkpoints.formats import stored
from bnorm.checkpoints.formats.stored import FileError, Stored

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)", re.DOTALL)
# `from_pretrained` takes files of these names, so the configuration is theirs.
_LOADED = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
# A model's code decides which layers get a setting. Each of these is tested against the real one.
_EPS_KEYS = {"efficientnet": "batch_norm_eps", "patchtst": "norm_eps"}
_EPS_KEYS |= dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), "layer_norm_eps")
_OWN_EPS = re.compile(r"(^|\.)segmentation_head\.")


def json_if_any(path: Path) -> dict[str, Any]:
    """Return the object in a file that need not be there, nor be about these weights."""
    with contextlib.suppress(OSError, FileError):
        if path.is_file():
            found = stored.json_file(path, path.name)
            return found if isinstance(found, dict) else {}
    return {}


def listed_shards(index: object) -> set[str]:
    """Return the names of the files in an index's `weight_map`. Keras gives lists of them."""
    places = index.get("weight_map") if isinstance(index, dict) else None
    lists = (
        (each if isinstance(each, list) else [each] for each in places.values())
        if isinstance(places, dict)
        else ()
    )
    return {
        PureWindowsPath(name).name for names in lists for name in names if isinstance(name, str)
    }


def other_shards(path: Path) -> tuple[list[Path], bool]:
    """Return the other shards of this file's model that are there, and whether that is all."""
    for index in sorted(path.parent.glob(f"*{glob.escape(path.suffix)}.index*.json")):
        names = listed_shards(json_if_any(index))
        if path.name in names:
            others = [path.parent / name for name in sorted(names) if name != path.name]
            return [each for each in others if each.is_file()], all(map(Path.is_file, others))
    if (match := _SHARD.fullmatch(path.name)) is None:
        return [], True
    stem, count, suffix = map(glob.escape, match.groups())
    others = sorted(set(path.parent.glob(f"{stem}-[0-9]*-of-{count}{suffix}")) - {path})
    return [each for each in others if each.is_file()], len(others) + 1 >= int(count)


def with_eps(path: Path, layers: list[Stored]) -> list[Stored]:
    """Give the layers the eps of the `config.json` beside them, if their family is known."""
    beside = path.with_name("config.json")
    if not (_LOADED.fullmatch(path.name) and beside.is_file()):
        return layers
    try:
        config = stored.json_file(beside, beside.name)
        family = config.get("model_type") if isinstance(config, dict) else None
        if (key := _EPS_KEYS.get(str(family))) is None or key not in config:
            return layers
        if type(eps := config[key]) not in (int, float):
            raise FileError(f"the {key} in config.json is {eps!r:.40}, which is no number")
        remark = None
    except (OSError, FileError) as error:
        remark = f"its eps could not be looked up: {error}"

    def completed(layer: Stored) -> Stored:
        if "eps" not in layer.assumed or _OWN_EPS.search(layer.name):
            return layer
        if remark is not None:
            return layer._replace(remark=remark)
        assumed = tuple(name for name in layer.assumed if name != "eps")
        return layer._replace(settings={**layer.settings, "eps": eps}, assumed=assumed)

    return list(map(completed, layers))
