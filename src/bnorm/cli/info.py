"""`bnorm info`."""

import platform
from importlib import metadata

import bnorm
from bnorm import settings
from bnorm.backend.native import front, processor, team
from bnorm.cli import output
from bnorm.host import process
from bnorm.inspection import BackendInfo

_PACKAGES = ("numpy", "numba", "llvmlite", "ml_dtypes", "scipy", "torch", "triton", "onnx")


def _versions() -> dict[str, str]:
    found = {"bnorm": bnorm.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _without_front(torch_version: str | None, backends: list[BackendInfo]) -> str | None:
    if torch_version is None:
        return "PyTorch is not installed"
    native = next(each for each in backends if each.name == "native")
    unusable = None if native.available else f"native is not available ({native.reasons[0]})"
    return front.why_unavailable(torch_version) or unusable


def info(json: output.Json = False) -> None:
    """Show versions, CPU features, threads and back ends."""
    versions, backends = _versions(), bnorm.backends()
    features = processor.target().notable_features
    threads = settings.current().threads or process.default_threads()
    without_front = _without_front(versions.get("torch"), backends)
    if json:
        basic = {"versions": versions, "cpu": process.processor(), "features": features}
        more = {"threads": threads, "cache_dir": str(settings.cache_dir()), "backends": backends}
        output.print_json(basic | more | {"without_front": without_front})
        return
    facts = {
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "CPU": process.processor(),
        "Features": " ".join(features) or "none beyond the baseline",
        "Threads": f"{threads}, on {team.kind()}",
        "enable()": f"through Python alone, with no front in machine code: {without_front}"
        if without_front
        else "repeated calls run in machine code",
        "Cache": settings.cache_dir(),
    }
    for name, fact in facts.items():
        output.say(fact, f"{name:<10}", " " * 10)
    print()
    output.print_table(
        ("back end", "available", "version", "notes"),
        (
            (b.name, "yes" if b.available else "no", b.version, "; ".join(b.reasons))
            for b in backends
        ),
    )
