"""Which file in a folder is its model. No order is safe between two, so both are then named."""

from pathlib import Path

from bnorm.checkpoints import others
from bnorm.checkpoints.formats import beside
from bnorm.checkpoints.formats.stored import FileError

# Published models have their weights in several formats, and `from_pretrained` prefers the first.
_LOADED = ("model.safetensors", "pytorch_model.bin")
_INDEXES = ("*.index*.json", "*.weights.json")
_OTHERS = (
    *("*.safetensors", "pytorch_model*.bin", "*.msgpack", "*.keras", "*.h5", "*.params", "*.onnx"),
    *("*.pt", "*.pth", "*.ckpt", "*.pt2", "*.pdparams"),
)
_NO_MODELS = ("adapter_model.", "optimizer.", "scheduler.", "scaler.", "rng_state")


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """macOS leaves a file named ._NAME beside each one on a foreign disk."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path for path in paths if not path.name.startswith("."))


def adapter_in(folder: Path) -> Path | None:
    return next(iter(_matching(folder, ("adapter_model.safetensors", "adapter_model.bin"))), None)


def model_in(folder: Path) -> Path:
    indexes = {p: beside.listed_shards(beside.json_if_any(p)) for p in _matching(folder, _INDEXES)}
    shards = {name for names in indexes.values() for name in names}
    whole = [p for p in _matching(folder, _OTHERS) if p.name not in shards]
    whole = [path for path in whole if not path.name.startswith(_NO_MODELS)]
    # A later save may have removed the shards, and left their index.
    stale = [p for p, names in indexes.items() if not any((folder / n).exists() for n in names)]
    found = [*whole, *(path for path in indexes if path not in stale)]
    tiers = [[p for p in found if p.name in (name, f"{name}.index.json")] for name in _LOADED]
    paths = next(filter(None, [*tiers, found, stale]), [])
    if len(paths) > 1:
        names = ", ".join(repr(path.name) for path in paths[:4])
        raise FileError(f"it is a folder with several checkpoints, such as {names}. Pass one")
    if paths:
        return paths[0]
    if adapter := adapter_in(folder):
        raise FileError(
            f"it has only the adapter {adapter.name!r}. Pass the base model, or that file itself"
        )
    cause = next(filter(None, map(others.by_name, sorted(folder.iterdir()))), None)
    raise FileError(
        cause or "it is a folder with no checkpoint that is known by its name. Pass the file"
    )
