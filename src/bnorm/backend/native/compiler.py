"""Compile a kernel once, keep its machine code on disk, and load it.

Numba's own disk cache misses edits to the modules that a kernel imports, can race between
processes, and needs Numba to be imported. Object files named by a hash of all their source have
none of these faults.
"""

import contextlib
import gc
import hashlib
import os
import threading
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from bnorm import settings
from bnorm.backend.native import processor, team
from bnorm.backend.native.job import ENTRY, Spec
from bnorm.host import children, files, sources, stacks

_DIGEST = hashlib.sha256().digest_size
_STACK_TO_COMPILE = 1 << 20

_was_interrupted = False
_loaded: dict[Spec, tuple[Any, llvm.ExecutionEngine]] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would find Numba's locks held for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


# The folders that hold all the code which goes into a kernel.
PACKAGES = "bnorm.backend.native", "bnorm.definition"
SOURCE = sources.digest(*PACKAGES)


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = processor.target()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def _compile_here(spec: Spec, source: str) -> bytes:
    # Numba makes millions of small objects, and collecting among them takes a sixth of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from bnorm.backend.native.kernels import entry

        if sources.digest(*PACKAGES) != source:
            raise RuntimeError("bnorm's source changed after it was imported; restart Python")
        return entry.build(spec, _machine())
    finally:
        if was_collecting:
            gc.enable()


def _compile(spec: Spec) -> bytes:
    """Numba does not recover from an interrupted import, so after one a new process does it."""
    global _was_interrupted
    settings.log.info("compiling %s", spec)
    if not _was_interrupted and stacks.this.size >= _STACK_TO_COMPILE:
        _was_interrupted = True
        # An interrupt can come out of an import as an error of any kind.
        with contextlib.suppress(Exception):
            code = _compile_here(spec, SOURCE)
            _was_interrupted = False
            return code
    return children.call(__name__, "_compile_here", spec, SOURCE)


def _object_code(spec: Spec) -> bytes:
    identity = repr((SOURCE, llvmlite.__version__, processor.target(), spec)).encode()
    name = f"{spec.kernel}-{spec.dtype}-{hashlib.sha256(identity).hexdigest()[:24]}.bin"
    path = settings.cache_dir() / "kernels" / name
    with contextlib.suppress(OSError):
        stored = files.read_trusted(path)
        if hashlib.sha256(identity + stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]

    code = _compile(spec)
    try:
        files.write_trusted(path, hashlib.sha256(identity + code).digest() + code)
    except OSError as error:
        settings.log.info("the kernel was not stored, so it will be compiled again: %s", error)
    return code


def load(spec: Spec) -> Any:
    """The kernel as a C function. It stays loaded for the life of the process."""
    if spec not in _loaded:
        with _lock:
            if spec not in _loaded:
                code = _object_code(spec)
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                _loaded[spec] = team.Function(engine.get_function_address(ENTRY)), engine
    return _loaded[spec][0]
