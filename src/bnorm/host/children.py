"""Run a function in a process of its own, where a hang or a crash cannot take the caller along."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from subprocess import PIPE, CalledProcessError, Popen
from typing import Any

_CHILD = """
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
pickle.dump(outcome, sys.stdout.buffer)
"""


@contextlib.contextmanager
def started(
    module: str, name: str, *arguments: object, room: int | None = None
) -> Iterator[Callable[..., Any]]:
    """Start the call, and yield a function that waits for its outcome, for so many seconds.

    The process ends with the block. The function that it calls has `room` bytes to work in.
    """
    command, variables = [sys.executable, "-P", "-c", _CHILD], {"OPENBLAS_NUM_THREADS": "1"}
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=os.environ | variables) as child:

        def outcome(seconds: float | None = None) -> Any:
            printed, errors = child.communicate(timeout=seconds)
            if child.returncode:
                raise CalledProcessError(child.returncode, command, printed, errors)
            if isinstance(result := pickle.loads(printed), Exception):
                raise result
            return result

        try:
            assert child.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # `outcome` says how it died.
                child.stdin.write(pickle.dumps((sys.path, module, name, arguments, room)))
                child.stdin.flush()
            yield outcome
        finally:
            child.kill()


def call(
    module: str,
    name: str,
    *arguments: object,
    seconds: float | None = None,
    room: int | None = None,
) -> Any:
    """Return or raise as the function does.

    A crash or the end of its time is a `subprocess.SubprocessError`.
    """
    with started(module, name, *arguments, room=room) as outcome:
        return outcome(seconds)
