"""What lies beside a state dict: its model's other shards, and Hugging Face's `config.json`."""

import contextlib
import glob
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from bnorm.checkpoints.formats import stored
from bnorm.checkpoints.formats.stored import FileError, Stored

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)", re.DOTALL)
# MobileNet's configuration has LayerNorm's name for the eps of its BatchNorms.
_MISNAMED = ("mobilenet_v1", "mobilenet_v2")
# These parts of a model are built by other code, which is not given the model's eps.
_OWN_EPS = re.compile(r"(^|\.)(backbone|segmentation_head)\.")
_DEEPEST = 4


def json_file(path: Path) -> dict[str, Any]:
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
        names = listed_shards(json_file(index))
        if path.name in names:
            others = [path.parent / name for name in sorted(names) if name != path.name]
            return [each for each in others if each.is_file()], all(map(Path.is_file, others))
    if (match := _SHARD.fullmatch(path.name)) is None:
        return [], True
    stem, count, suffix = map(glob.escape, match.groups())
    others = sorted(set(path.parent.glob(f"{stem}-[0-9]*-of-{count}{suffix}")) - {path})
    return [each for each in others if each.is_file()], len(others) + 1 >= int(count)


def _eps_in(config: dict[str, Any], depth: int = 0) -> Iterator[object]:
    key = "layer_norm_eps" if config.get("model_type") in _MISNAMED else "batch_norm_eps"
    yield from (config[name] for name in (key, "bn_eps") if name in config)
    for inner in config.values():
        if isinstance(inner, dict) and depth < _DEEPEST:
            yield from _eps_in(inner, depth + 1)


def _only_eps(config: object) -> float | None:
    found = list(_eps_in(config)) if isinstance(config, dict) else []
    values = {float(each) for each in found if isinstance(each, float) and 0 < each < 1}
    return values.pop() if len(values) == 1 else None


def with_settings(path: Path, layers: list[Stored]) -> list[Stored]:
    """Give the layers the eps of the `config.json` beside them, where it leaves no doubt."""
    config = json_file(path.with_name("config.json"))
    of_backbone = _only_eps(config.pop("backbone_config", None))
    of_model = _only_eps(config)

    def completed(layer: Stored) -> Stored:
        part = _OWN_EPS.search(layer.name)
        eps = of_model if part is None else of_backbone if part[2] == "backbone" else None
        if eps is None or "eps" not in layer.assumed:
            return layer
        assumed = tuple(name for name in layer.assumed if name != "eps")
        return layer._replace(settings={**layer.settings, "eps": eps}, assumed=assumed)

    return list(map(completed, layers))
