"""Load kernels, from the machine code on disk or after compiling them.

Numba's own disk cache misses edits to the modules that a kernel imports, can race between
processes, and needs Numba to be imported. Object files named by a hash of all their source have
none of these faults.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from bnorm import settings
from bnorm.backend.native import building, processor
from bnorm.backend.native.job import ENTRY, Spec
from bnorm.host import files

_DIGEST = hashlib.sha256().digest_size

_addresses: dict[Spec, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would find Numba's locks held for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _identity(spec: Spec) -> bytes:
    return repr((building.SOURCE, llvmlite.__version__, processor.target(), spec)).encode()


def _path(spec: Spec) -> Path:
    digest = hashlib.sha256(_identity(spec)).hexdigest()[:24]
    return settings.cache_dir() / "kernels" / f"{spec.kernel}-{spec.dtype}-{digest}.bin"


def stored(spec: Spec) -> bytes | None:
    with contextlib.suppress(OSError):
        content = files.read_trusted(_path(spec))
        digest, code = content[:_DIGEST], content[_DIGEST:]
        if hashlib.sha256(_identity(spec) + code).digest() == digest:
            return code
    return None


def _store(spec: Spec, code: bytes) -> None:
    try:
        files.write_trusted(_path(spec), hashlib.sha256(_identity(spec) + code).digest() + code)
    except OSError as error:
        settings.log.info("the kernel was not stored, so it will be compiled again: %s", error)


def why_not_stored() -> str | None:
    """Return the reason why a kernel that is compiled now would not be found later, if any."""
    probe = settings.cache_dir() / "kernels" / f"probe-{os.getpid()}"
    try:
        files.write_trusted(probe, b"")
        files.read_trusted(probe)
        probe.unlink()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _addresses_in(engine: llvm.ExecutionEngine, *names: str) -> list[int]:
    engine.finalize_object()
    addresses = [engine.get_function_address(name) for name in names]
    engine.detach()  # The code must outlive every thread that may run it, so it is never freed.
    return addresses


def _link(spec: Spec, code: bytes) -> None:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), building.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    (_addresses[spec],) = _addresses_in(engine, ENTRY)


def from_ir(source: str, *names: str) -> list[int]:
    """Compile a few lines of LLVM, which needs no Numba, and return these functions' addresses."""
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), building.machine())
        return _addresses_in(engine, *names)


def load(specs: Iterable[Spec]) -> dict[Spec, int]:
    """Return the address of each kernel. Those that must be compiled are, side by side."""
    wanted = dict.fromkeys(specs)
    if not wanted.keys() <= _addresses.keys():
        with _lock:
            for spec in wanted:
                if spec not in _addresses and (code := stored(spec)):
                    _link(spec, code)
            missing = [spec for spec in wanted if spec not in _addresses]
            with contextlib.closing(building.compile_all(missing)) as compiled:
                for spec, code in compiled:
                    _store(spec, code)
                    _link(spec, code)
    return {spec: _addresses[spec] for spec in wanted}
