"""Run a function in a process of its own, where a hang or a crash cannot take the caller along."""

import os
import pickle
import subprocess
import sys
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


def call(
    module: str,
    name: str,
    *arguments: object,
    seconds: float | None = None,
    room: int | None = None,
) -> Any:
    """Returns or raises as the function does, which has `room` bytes to work in.

    A crash or the end of its time is a `subprocess.SubprocessError`.
    """
    child = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD],
        input=pickle.dumps((sys.path, module, name, arguments, room)),
        capture_output=True,
        timeout=seconds,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        check=True,
    )
    outcome = pickle.loads(child.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
