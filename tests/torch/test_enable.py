"""`enable` and `BNORM_ENABLE`, each in a process of its own, since registering cannot be undone."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support import DATA, command, finish, python, start

from bnorm.backend.native import front

HAS_FRONT = front.why_unavailable(torch.__version__) is None
PATHS = [
    pytest.param("front", marks=[pytest.mark.linux, pytest.mark.recent_torch]),
    # With the front too, the first call of each shape takes the path through Python.
    pytest.param("python", marks=[pytest.mark.sweep] * HAS_FRONT),
]


def run_cases(path, *arguments):
    cases = Path(__file__).with_name("enabled_cases.py")
    child = start(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", cases, *arguments, PATH_UNDER_TEST=path
    )
    printed, _ = child.communicate(timeout=3000)
    assert child.returncode == 0, printed[-8000:]
    return int(re.search(r"(\d+) passed", printed)[1])


@pytest.mark.parametrize("path", PATHS)
def test_against_stock(path):
    assert run_cases(path) > 100


@pytest.mark.sweep
@pytest.mark.parametrize("path", PATHS)
def test_against_stock_at_length(path):
    assert run_cases(path, "-m", "sweep") == 3


SCRIPT = """
import random, sys
random.seed(0)
state = random.getstate()
{first}
import torch
torch.nn.BatchNorm1d(3)(torch.randn(4, 3, requires_grad=True)).sin().sum().backward()
loaded = [name for name in ("bnorm", "numba", "torch._dynamo", "sympy") if name in sys.modules]
import bnorm.torch
print(loaded, random.getstate() == state, [entry.backend for entry in bnorm.torch.report()])
"""


@pytest.mark.parametrize(
    ("value", "first"),
    [(" True ", ""), pytest.param("1", "import bnorm.torch", marks=pytest.mark.sweep)],
)
def test_the_variable_switches_it_on_in_silence(value, first):
    python(SCRIPT.format(first=first), BNORM_ENABLE=value)  # This one may compile.
    ran = python(SCRIPT.format(first=first), BNORM_ENABLE=value, PYTHONWARNINGS="error")
    assert (ran.stdout, ran.stderr) == ("['bnorm'] True ['native', 'native']", "")


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({}, ""),
        ({"BNORM_ENABLE": "ye"}, "BNORM_ENABLE is 'ye'; use one of 1, true"),
        pytest.param({"BNORM_ENABLE": "0"}, "", marks=pytest.mark.sweep),
    ],
)
def test_otherwise_nothing_of_bnorm_is_imported(variables, said):
    ran = python(SCRIPT.format(first=""), PYTHONWARNINGS="error", **variables)
    assert ran.stdout == "[] True []"
    assert said in ran.stderr if said else not ran.stderr


def test_a_mistake_in_another_variable_does_not_stop_pytorch():
    ran = python("import torch; print('on')", BNORM_ENABLE="1", BNORM_PREFER="fast")
    assert (ran.stdout, "not enabled: BNORM_PREFER names 'fast'" in ran.stderr) == ("on", True)


@pytest.mark.linux
@pytest.mark.sweep
def test_it_reaches_workers_and_outlives_the_interpreter(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import atexit, os, threading
def norm(x):
    return torch.nn.functional.instance_norm(x)
atexit.register(lambda: print(bool(norm(torch.ones(3, 2, 9)).isfinite().all())))
import torch

def served(_):
    norm(torch.randn(2, 3, 4))
    import bnorm.torch
    return sum(entry.calls for entry in bnorm.torch.report() if entry.backend)

if __name__ == "__main__":
    threads = len(os.listdir("/proc/self/task"))
    for kind in "fork", "spawn":
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=served, multiprocessing_context=kind
        )
        print(*loader)
    with open("/proc/self/maps") as maps:
        print(threads, "libllvmlite" in maps.read())
""")
    on, off = (finish(start(script, BNORM_ENABLE=value)).stdout.split() for value in "10")
    assert ([w for w in on[:-3] if w.isdigit()], "1" in off[:-3]) == (["1", "1"], False)
    assert on[-3:] == [off[-3], "True", "True"]  # Switching it on starts no thread.


def test_without_the_native_kernels_there_is_no_front():
    code = "import bnorm.torch as bt; bt.enable(); print(bt.report())"
    said = " ".join(python(code, BNORM_DISABLE="native").stdout.split())
    assert "front in machine code is not available" in said
    assert json.loads(command("info", "--json", BNORM_DISABLE="native").stdout)["without_front"]
    assert (json.loads(command("info", "--json").stdout)["without_front"] is None) == HAS_FRONT


@pytest.mark.parametrize(("platform", "version"), [("darwin", "2.13.0"), ("linux", "2.12.1+cpu")])
def test_where_there_is_no_front(monkeypatch, platform, version):
    monkeypatch.setattr(sys, "platform", platform)
    assert front.why_unavailable(version)
    monkeypatch.setattr(sys, "platform", "linux")
    assert front.why_unavailable("2.100.0a0+git1234") is None


def test_the_example_never_mentions_bnorm():
    assert "bnorm" not in (DATA.parents[1] / "examples/train.py").read_text().lower()
