"""Run a function in a process of its own, where a hang or a crash cannot take the caller along."""

import contextlib
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from subprocess import PIPE, CalledProcessError, Popen
from typing import Any

# The outcome follows this, since anything may have printed before, as a `sitecustomize` can.
_MARK = b"\0bnorm's outcome\0"
_CHILD = f"""
import importlib, pickle, sys
sys.path[:], module, name, arguments, room = pickle.load(sys.stdin.buffer)
try:
    function = getattr(importlib.import_module(module), name)
    if room is not None and sys.platform == "linux":
        import resource
        with open("/proc/self/statm") as file:
            most = int(file.read().split()[0]) * resource.getpagesize() + room
        if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[1] < most:
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
    outcome = function(*arguments)
except Exception as error:
    outcome = error
sys.stdout.flush()
sys.stdout.buffer.write({_MARK!r} + pickle.dumps(outcome))
"""
_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "NUMBA_DISABLE_JIT": "0"}


class NoPythonError(OSError):
    """In a frozen or an embedding application, `sys.executable` is that application, or None."""


def has_python() -> bool:
    name = os.path.basename(sys.executable or "")
    return not getattr(sys, "frozen", False) and bool(re.match(r"(platform-)?python", name, re.I))


@contextlib.contextmanager
def started(
    module: str, name: str, *arguments: object, room: int | None = None
) -> Iterator[Callable[[float], Any]]:
    """Start the call, and yield a function that waits for its outcome, for so many seconds.

    The process ends with the block. The function that it calls has `room` bytes to work in.
    """
    if not has_python():
        raise NoPythonError(f"sys.executable is {sys.executable!r}, which is not Python")
    command = [sys.executable, "-P", "-c", _CHILD]
    with tempfile.TemporaryFile() as given:  # Writing to a pipe would wait without a limit.
        pickle.dump((sys.path, module, name, arguments, room), given)
        given.seek(0)
        child = Popen(command, stdin=given, stdout=PIPE, stderr=PIPE, env=os.environ | _VARIABLES)

    def outcome(seconds: float) -> Any:
        printed, errors = child.communicate(timeout=seconds)
        if child.returncode or _MARK not in printed:
            raise CalledProcessError(child.returncode, command, printed, errors)
        if isinstance(result := pickle.loads(printed.partition(_MARK)[2]), Exception):
            raise result
        return result

    with child:
        try:
            yield outcome
        finally:
            child.kill()


def call(
    module: str, name: str, *arguments: object, seconds: float, room: int | None = None
) -> Any:
    """Return or raise as the function does.

    A crash or the end of its time is a `subprocess.SubprocessError`.
    """
    with started(module, name, *arguments, room=room) as outcome:
        return outcome(seconds)
