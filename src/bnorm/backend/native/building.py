"""Compile kernels, in this process and in helpers beside it."""

import contextlib
import gc
import sys
import time
from collections.abc import Generator, Sequence

import llvmlite.binding as llvm

from bnorm import settings
from bnorm.backend.native import processor
from bnorm.backend.native.job import Spec
from bnorm.host import children, process, progress, sources, stacks

# The folders that hold all the code which goes into a kernel.
PACKAGES = "bnorm.backend.native", "bnorm.definition"
SOURCE = sources.digest(*PACKAGES)

_STACK_TO_COMPILE = 1 << 20
# Seconds on one Zen 4 core, of which only the ratios matter. A process must first start Numba.
_SECONDS = {"core": 2.8, "sums": 1.2, "sweeps": 0.75, "copy": 0.5, "front": 2.0}
_SECONDS_TO_START = 1.5
_MOST_SECONDS = 300  # A kernel takes a few, and many more under emulation.
_MOST_PROCESSES = 8  # Each takes about 200 MB.

_was_interrupted = False


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = processor.target()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def _compile_here(specs: Sequence[Spec], source: str) -> list[bytes]:
    # Numba makes millions of small objects, and collecting among them takes a sixth of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        import numba

        if numba.config.DISABLE_JIT:  # A helper is started without it.
            raise RuntimeError("NUMBA_DISABLE_JIT is set, so Numba cannot compile the kernels")
        from bnorm.backend.native.kernels import entry

        if sources.digest(*PACKAGES) != source:
            raise RuntimeError("bnorm's source changed after it was imported; restart Python")
        return [entry.build(spec, machine()) for spec in specs]
    finally:
        if was_collecting:
            gc.enable()


def _compile(spec: Spec) -> bytes:
    """Numba does not recover from an interrupted import, so after one a new process does it."""
    global _was_interrupted
    can_try = not (_was_interrupted and children.has_python())
    if can_try and stacks.this.size >= _STACK_TO_COMPILE:
        _was_interrupted = True
        # An interrupt can come out of an import as an error of any kind.
        try:
            (code,) = _compile_here([spec], SOURCE)
        except Exception:
            if not children.has_python():
                raise
        else:
            _was_interrupted = False
            return code
    (code,) = children.call(__name__, "_compile_here", [spec], SOURCE, seconds=_MOST_SECONDS)
    return code


def shares(specs: Sequence[Spec], processes: int, has_started: bool) -> list[list[Spec]]:
    """Give each kernel to the process that would finish it first. The first is this process."""
    dealt: list[list[Spec]] = [[] for _ in range(processes)]
    busy = [0.0 if has_started else _SECONDS_TO_START] + [_SECONDS_TO_START] * (processes - 1)
    for spec in sorted(specs, key=lambda spec: -_SECONDS[spec.kernel]):
        # A helper is not started to save less time than its start takes from other work.
        waits = [own + (i > 0 and not dealt[i]) * _SECONDS_TO_START for i, own in enumerate(busy)]
        first = waits.index(min(waits))
        dealt[first].append(spec)
        busy[first] += _SECONDS[spec.kernel]
    return dealt


def compile_all(specs: Sequence[Spec]) -> Generator[tuple[Spec, bytes], None, None]:
    """Yield each kernel with its object code. What a helper fails to compile is compiled here."""
    if not specs:
        return
    for spec in specs:
        settings.log.info("compiling %s", spec)
    processes = min(settings.current().threads or _MOST_PROCESSES, process.default_threads())
    own, *others = shares(specs, min(processes, _MOST_PROCESSES), "numba" in sys.modules)
    with contextlib.ExitStack() as stack:
        helpers = []
        for share in filter(None, others):
            with contextlib.suppress(OSError):
                helper = children.started(__name__, "_compile_here", share, SOURCE)
                helpers.append((share, stack.enter_context(helper)))
        done, start = {}, time.monotonic()
        # The shares take about as long as each other, so this one's progress stands for all.
        title = "bnorm: compiling kernels, once for this machine"
        advance = stack.enter_context(progress.bar(title, len(own)))
        for spec in own:
            done[spec] = _compile(spec)
            advance()
            yield spec, done[spec]
        for share, outcome in helpers:
            with contextlib.suppress(Exception):
                done.update(zip(share, outcome(20 + 3 * (time.monotonic() - start)), strict=True))
        for spec in specs:
            if spec not in own:
                yield spec, done.get(spec) or _compile(spec)
