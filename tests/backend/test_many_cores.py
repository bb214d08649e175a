"""What a large team is given to do. A few cores cannot time that, so it is counted."""

import ctypes
import functools
import re
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import assert_matches, oracle
from rigs import Rig
from support import noise, python

import bnorm
from bnorm.backend.native import job, launch, processor, scheduling, team
from bnorm.definition.problem import Problem
from bnorm.host import openmp, process


def tasks_of(problem):
    """Return the seats, and the fewest tasks in a phase that goes over the tensor."""
    tiling = scheduling.tiling_of(problem, "default")
    schedule = scheduling.schedule_of(problem, tiling, "default")
    in_group = [1] if schedule.by_group else [schedule.sweep_parts, tiling.strips * tiling.parts]
    return schedule.seats, tiling.groups * min(in_group[:1] if problem.frozen else in_group)


@pytest.mark.parametrize("op", ["forward", "infer"])
@pytest.mark.parametrize(
    ("shape", "threads"),
    [
        *(((25_690_112 // 4 // c, c, 1), 64) for c in (16, 64, 256, 512, 1024, 2048)),
        *(((2**18 // c, c, 1), 8) for c in (16, 64, 256, 1024, 2048, 4096)),
        ((32, 512, 49), 16),
        ((1, 256, 3136), 16),
    ],
    ids=str,
)
def test_every_thread_gets_work(shape, threads, op):
    problem = Problem(op, *shape, "float32", threads=threads, frozen=op == "infer")
    seats, tasks = tasks_of(problem)
    assert seats == threads <= tasks


def test_no_thread_gets_twice_the_others_work_for_want_of_a_seat():
    for channels in range(40, 400, 7):
        seats, tasks = tasks_of(Problem("forward", 1, channels, 3136, "float32", threads=128))
        assert -(-tasks // seats) * seats <= 1.25 * tasks, channels


def test_the_merge_of_many_parts_is_shared():
    problem = Problem("forward", 100_352, 256, 1, "float32", threads=64)
    tiling = scheduling.tiling_of(problem, "default")
    assert scheduling.schedule_of(problem, tiling, "default").merged == job.LANES


@pytest.mark.linux
def test_no_thread_starts_in_a_steady_step():
    code = """
        import os, torch, bnorm.torch
        from torch import nn
        torch.set_num_threads(16)
        sizes = (16, 4), (4, 64), (64, 8), (8, 160)
        blocks = [(nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in sizes]
        model = bnorm.torch.fuse(nn.Sequential(*sum(blocks, ())))
        x, seen = torch.randn(1, 16, 64, 64), []
        for module in model:
            module.register_forward_hook(lambda *_: seen.append(set(os.listdir("/proc/self/task"))))
        for _ in range(4):
            model(x).sum().backward()
        steady = seen[2 * len(model):]
        print(len(steady[0]) >= 16, len(set.union(*steady) - steady[0]))
    """
    assert python(code).stdout == "True 0"


def test_a_waiting_thread_sleeps(random, monkeypatch):
    """The first tile takes long, so the thread that has the other must wait for it."""
    rests, is_first, functions = [], threading.Lock(), launch._functions
    rest = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda us: rests.append(us) or time.sleep(1e-3))
    kind, kept = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7), []

    def slowly(sums, *arguments):
        deadline = time.monotonic() + 20 * is_first.acquire(blocking=False)
        while not rests and time.monotonic() < deadline:
            time.sleep(1e-3)
        sums(*arguments)

    def watched(specs):
        core, found = functions(specs)
        kept.append(kind(functools.partial(slowly, kind(found.sums))))
        rest_at, sums_at = (ctypes.cast(f, ctypes.c_void_p).value for f in (rest, kept[-1]))
        return core, found._replace(rest=rest_at, sums=sums_at)

    monkeypatch.setattr(launch, "_functions", watched)
    x = noise(random, (4099, 16))
    with bnorm.config(threads=2):
        y, _ = bnorm.forward(x, eps=1.25e-5, backend="native")
    np.testing.assert_allclose(y, oracle(x, eps=1.25e-5).y, atol=1e-5)
    assert rests


@pytest.mark.linux
def test_openmp_binding_this_thread_does_not_leave_arrays_one_processor():
    code = "import {}, bnorm.host.process as process; print(process.default_threads())"
    unbound = python(code.format("sys")).stdout
    assert python(code.format("torch"), OMP_PROC_BIND="true").stdout == unbound


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}),
        ("0::/pod/job", {"cpu.max": "800000 100000", "pod/job/cpu.max": "300000 100000"}),
        (
            "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "50000"},
        ),
    ],
)
def test_the_quota_of_the_processs_own_group(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(process, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(process, "_GROUPS", tmp_path)
    monkeypatch.setattr(process, "_processors", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert process.default_threads.__wrapped__() == 3


def test_a_team_across_several_last_caches_counts_them_all(tmp_path, monkeypatch):
    (index := tmp_path / "index3").mkdir()
    for name, text in {"level": "3", "size": "32768K", "shared_cpu_map": "00ff,000000ff"}.items():
        (index / name).write_text(f"{text}\n")
    monkeypatch.setattr(processor, "_CACHES", tmp_path)
    monkeypatch.setattr(processor, "caches", processor.caches.__wrapped__)
    monkeypatch.setattr(processor, "last_cache", processor.last_cache.__wrapped__)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    assert [processor.last_cache(threads) >> 20 for threads in (2, 16, 64)] == [32, 32, 128]


class Microsoft:
    """The entry points that Microsoft's compiler calls, on Python's threads."""

    def __init__(self):
        self.teams = []
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 2)
        self._vcomp_fork = prototype(self.fork)
        self._vcomp_set_num_threads = self.teams.append
        number = ctypes.CFUNCTYPE(ctypes.c_int)
        self.omp_get_thread_num = number(lambda: int(threading.current_thread().name))

    def __getitem__(self, name):
        return getattr(self, name)

    def fork(self, is_parallel, count, address, argument):
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(address)
        size = self.teams[-1] if is_parallel else 1
        threads = [threading.Thread(None, function, str(n), [argument]) for n in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def test_windows_runtime_is_used_once_it_has_been_loaded(fresh, random, monkeypatch):
    x, dy = noise(random, (2, 8, 32, 32, 32))
    modules, runtime = {}, Microsoft()
    monkeypatch.setattr(team, "_runtime", functools.cache(team._runtime.__wrapped__))
    monkeypatch.setattr(team, "sys", SimpleNamespace(modules=modules, platform="linux"))
    monkeypatch.setattr(openmp, "SYSTEM", "no such library")
    monkeypatch.setattr(openmp, "loaded", lambda: modules.get("torch._C"))
    with bnorm.config(threads=3):
        before = Rig("native").train(x, dy=dy)
        assert team.kind() == "Python threads"
        modules["torch._C"] = runtime
        after = Rig("native").train(x, dy=dy)
    assert (team.kind(), runtime.teams) == ("OpenMP", [3, 3])
    assert_matches(after, oracle(x, dy=dy))
    assert before.grads.x.tobytes() == after.grads.x.tobytes()


@pytest.mark.parametrize("number", [0, 1])
def test_a_thread_starts_on_the_share_that_has_its_number(fresh, monkeypatch, number):
    """Only one thread of the team comes, so it also has to take the other's share."""
    firsts, functions = [], launch._functions
    thread_number = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: number)
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
    sweeps = kind(lambda job, table, first, channels, part: firsts.append(first))
    runtime = team._Runtime(lambda function, job, *_: function(job), team.address_of(thread_number))

    def watched(specs):
        core, found = functions(specs)
        return core, found._replace(sweeps=team.address_of(sweeps))

    monkeypatch.setattr(launch, "_functions", watched)
    monkeypatch.setattr(team, "_openmp", lambda: runtime)
    x, ones = np.zeros((1, 8, 2**15), np.float32), np.ones(8)
    with bnorm.config(threads=2):
        bnorm.infer(x, mean=ones, var=ones, backend="native")
    assert firsts == [[0, 2, 4, 6], [4, 6, 0, 2]][number]


@pytest.mark.parametrize(
    ("platform", "advice"), [("darwin", "no CUDA"), ("win32", "triton-windows")]
)
def test_advice_names_what_can_be_installed_on_the_platform(platform, advice):
    code = f"""
        import sys, bnorm
        from bnorm.backend import triton
        from bnorm.backend.onednn import api
        sys.platform, sys.modules["triton"], api._candidates = "{platform}", None, list
        for load in api.load, triton.BACKEND.load:
            try:
                load()
            except Exception as error:
                print(error)
    """
    assert re.search(f"conda-forge.*\n.*{advice}", python(code).stdout)
