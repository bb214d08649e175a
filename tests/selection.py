"""Which cases join the sweep, and which cannot run on this system."""

import collections
import platform
import sys
import zlib

import pytest
import torch
from rigs import SLOW_RIGS

# These follow the conditions in pyproject.toml, and not what happens to be installed, so that a
# missing package fails its tests. Triton's wheels are for Linux alone.
HAS = {"linux": sys.platform == "linux"}
HAS["onednn"] = HAS["linux"] and platform.machine() == "x86_64"
HAS["recent_torch"] = torch.__version__ >= (2, 13)

collect_ignore = [] if HAS["linux"] else ["backend/test_triton.py"]

# A case takes about a second on Triton's interpreter.
INTERPRETED_ONE_IN = 4


def parameter(item, name):
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def needs_triton(item):
    rig = parameter(item, "rig")
    fixtures = *item.fixturenames, *(rig.fixtures if rig else ())
    return "interpreter" in fixtures or "cudnn" in fixtures


def mark_needs(item):
    rig = parameter(item, "rig")
    if needs_triton(item):
        item.add_marker("linux")
    if rig and rig.backend == "onednn":
        item.add_marker("onednn")


def exists(item):
    """The hard cases are for the types that a back end has. `test_ordinary` checks the refusals."""
    if not all(has for need, has in HAS.items() if item.get_closest_marker(need)):
        return False
    dtype = parameter(item, "dtype") if item.path.name == "test_numerics.py" else None
    return dtype is None or not parameter(item, "rig").declines(dtype)


def one_in(item):
    marker, rig = item.get_closest_marker("one_in"), parameter(item, "rig")
    is_slow = rig is not None and "interpreter" in rig.fixtures
    return (marker.args[0] if marker else 1) * (INTERPRETED_ONE_IN if is_slow else 1)


def mark_sweep(items):
    """Thinning keeps the first case of each test on each rig, so that no kind of check is lost.

    It goes by a case's place, which no renaming changes. The checksum keeps it out of step with the
    grids of parameters, where every fourth case could have the same type.
    """
    seen = collections.Counter()
    for item in items:
        rig = parameter(item, "rig")
        if rig in SLOW_RIGS and item.get_closest_marker("large"):
            item.add_marker("sweep")
        if item.get_closest_marker("gpu") or item.get_closest_marker("sweep"):
            continue
        test = item.path, item.originalname, rig
        if seen[test] and zlib.crc32(b"%d" % seen[test]) // 16 % one_in(item):
            item.add_marker("sweep")
        seen[test] += 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        mark_needs(item)
    config.hook.pytest_deselected(items=[item for item in items if not exists(item)])
    items[:] = filter(exists, items)
    mark_sweep(items)
