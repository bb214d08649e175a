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
    versions, features, backends = (
        _versions(),
        processor.target().notable_features,
        bnorm.backends(),
    )
    threads = settings.current().threads or process.default_threads()
    if json:
        facts = {"versions": versions, "cpu": process.processor(), "features": features}
        more = {"threads": threads, "cache_dir": str(settings.cache_dir()), "backends": backends}
        output.print_json(facts | more)
        return
    print("Versions ", ", ".join(f"{name} {version}" for name, version in versions.items()))
    print("CPU      ", process.processor())
    print("Features ", " ".join(features) or "none beyond the baseline")
    print("Threads  ", f"{threads}, on {team.kind()}")
    print("Cache    ", settings.cache_dir(), end="\n\n")
    output.print_table(
        ("back end", "available", "version", "notes"),
        (
            (b.name, "yes" if b.available else "no", b.version, "; ".join(b.reasons))
            for b in backends
        ),
    )
