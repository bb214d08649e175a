"""Data and child processes for the tests."""

import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parent / "data"
LAYOUTS = ["nchw", "nhwc"]


def in_layout(array, layout):
    if layout == "nchw":
        return np.ascontiguousarray(array)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def noise(random, shape, dtype=np.float32, layout="nchw"):
    return in_layout(random.standard_normal(shape).astype(dtype), layout)


def parameters(random, channels, dtype=np.float32):
    """A weight of either sign, and a bias."""
    kind = np.float64 if dtype == np.float64 else np.float32
    weight = random.uniform(0.5, 1.5, channels) * random.choice([-1, 1], channels)
    return weight.astype(kind), random.standard_normal(channels).astype(kind)


def start(*arguments, **variables):
    path = os.pathsep.join(filter(None, [str(DATA.parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, status, stdout.strip(), stderr.strip())


def python(code, status=0, **variables):
    return finish(start("-c", textwrap.dedent(code), **variables), status)


def command(*arguments, status=0, **variables):
    """On Windows the command is a launcher, which Python runs as a zip."""
    script = Path(sysconfig.get_path("scripts"), "bnorm.exe" if os.name == "nt" else "bnorm")
    return finish(start(script, *arguments, **variables), status)


def damaged(contents, count, seed=0):
    """Copies of a file, each with a few bytes changed, dropped or repeated."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        copy = bytearray(contents)
        for _ in range(random.choice([1, 1, 1, 3])):
            at, length = random.integers(len(copy)), random.integers(1, 9)
            kind = random.integers(8)
            if kind == 0:
                del copy[at : at + length]
            elif kind == 1:
                copy[at:at] = copy[at : at + length]
            else:
                copy[at] = (
                    random.integers(256) if kind % 2 else copy[at] ^ (1 << random.integers(8))
                )
        yield bytes(copy)


# Each reader meets these many damaged files. `make test-sweep` runs the longer count.
FUZZED = [600, pytest.param(20_000, marks=pytest.mark.sweep)]
