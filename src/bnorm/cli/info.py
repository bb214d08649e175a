"""`bnorm info`."""

import platform
from importlib import metadata

import bnorm
from bnorm import settings
from bnorm.backend.native import processor, team
from bnorm.cli import output
from bnorm.host import process

_PACKAGES = ("numpy", "numba", "llvmlite", "ml_dtypes", "scipy", "torch", "triton", "onnx")


def _versions() -> dict[str, str]:
    found = {"bnorm": bnorm.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def info(json: output.Json = False) -> None:
    """Show versions, CPU features, threads and back ends."""
    versions, backends = _versions(), bnorm.backends()
    features = processor.target().notable_features
    threads = settings.current().threads or process.default_threads()
    if json:
        basic = {"versions": versions, "cpu": process.processor(), "features": features}
        more = {"threads": threads, "cache_dir": str(settings.cache_dir()), "backends": backends}
        output.print_json(basic | more)
        return
    facts = {
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "CPU": process.processor(),
        "Features": " ".join(features) or "none beyond the baseline",
        "Threads": f"{threads}, on {team.kind()}",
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
