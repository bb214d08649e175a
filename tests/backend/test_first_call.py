"""Compiling ahead, side by side, and with progress."""

import contextlib
import io
import re
import sys

import pytest
import torch
from support import command, python
from torch import nn

import bnorm
import bnorm.torch
from bnorm.backend.native import building, compiler
from bnorm.backend.native.job import Spec
from bnorm.call import ahead
from bnorm.host import children, process

LOOPS = [Spec(kernel, "float32", back) for kernel in ("sums", "sweeps") for back in (False, True)]

STEP = """
import hashlib, sys, torch, bnorm.torch
from torch import nn
torch.manual_seed(0)
model = bnorm.torch.fuse(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.{activation}()))
model(torch.randn(4, 3, 9, 9)).square().sum().backward()
results = [*(p.grad for p in model.parameters()), *model.buffers()]
print(hashlib.sha256(b"".join(t.numpy().tobytes() for t in results)).hexdigest())
print("numba" in sys.modules)
"""


def test_a_models_first_layer_asks_for_every_kernel_of_its_step(fresh, monkeypatch):
    asked, load = [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda specs: load(asked.append([*specs]) or asked[-1]))
    ahead.for_training.cache_clear()
    layers = nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU()
    model = bnorm.torch.fuse(nn.Sequential(*layers, nn.BatchNorm1d(4)))
    model(torch.randn(8, 4, requires_grad=True)).sum().backward()
    first, *later = map(set, asked)
    assert first == set.union(*later)


def test_helpers_start_only_where_they_save_time():
    def counts(specs, processes, has_started):
        return [len(share) for share in building.shares(specs, processes, has_started) if share]

    assert counts(LOOPS[:2], 8, has_started=True) == [2]
    assert counts([Spec("core", "float32"), *LOOPS], 2, has_started=False) == [2, 3]
    assert len(counts(LOOPS * 8, 8, has_started=False)) == 8


@pytest.mark.parametrize("fault", [OSError, RuntimeError])
def test_what_a_helper_fails_at_is_compiled_here(monkeypatch, fault):
    @contextlib.contextmanager
    def started(*arguments):
        if fault is OSError:
            raise OSError("no more processes")
        yield lambda: 1 / 0

    monkeypatch.setattr(children, "started", started)
    monkeypatch.setattr(process, "default_threads", lambda: 4)
    monkeypatch.setattr(building, "_SECONDS_TO_START", 0)
    monkeypatch.setattr(building, "_compile", lambda spec: repr(spec).encode())
    assert dict(building.compile_all(LOOPS)) == {spec: repr(spec).encode() for spec in LOOPS}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_and_is_then_erased(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(building, "_compile", lambda spec: b"code")
    with bnorm.config(threads=1):
        assert len(list(building.compile_all(LOOPS))) == 4
    shown = stream.getvalue()
    assert sorted({*map(int, re.findall(r"(\d+)%", shown))}) == [0, 25, 50, 75, 100] * is_terminal
    assert shown.endswith("\x1b[2K") if is_terminal else not shown


@pytest.mark.sweep
def test_after_warm_a_step_compiles_nothing(own_cache):
    assert "float32" in command("warm", **own_cache).stdout
    assert python(STEP.format(activation="Hardswish"), **own_cache).stdout.endswith("False")


@pytest.mark.sweep
def test_a_step_gives_the_same_bits_whatever_was_cached(tmp_path):
    step, cache = STEP.format(activation="ReLU"), {"BNORM_CACHE_DIR": str(tmp_path)}
    first, second = (python(step, **cache).stdout.split() for _ in range(2))
    assert (first, second) == ([first[0], "True"], [first[0], "False"])


def test_warm_refuses_a_bad_type_or_cache(tmp_path):
    assert "--dtype is 'int8'" in command("warm", "--dtype", "int8", status=1).stderr
    (tmp_path / "file").touch()
    cache = str(tmp_path / "file" / "cache")
    assert "cannot be kept" in command("warm", status=1, BNORM_CACHE_DIR=cache).stderr
