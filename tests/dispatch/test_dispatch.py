import asyncio
import contextvars
import gc
import itertools
import logging
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
from oracle import assert_gradient, assert_y, oracle
from support import noise, python

import bnorm
from bnorm import settings
from bnorm.backend import registry
from bnorm.backend.base import Kernel
from bnorm.backend.native import building
from bnorm.dispatch import cache, choice

X = np.random.default_rng(0).standard_normal((8, 16, 4, 4), np.float32)
STORED = {"mean": np.zeros(16), "var": np.ones(16)}


@pytest.fixture
def ran(fresh, monkeypatch):
    """The back end and operation of each kernel that has run."""
    record, require = [], choice.require

    def spy(call, strict):
        chosen = require(call, strict)

        def noted(function):
            return lambda *a: record.append((chosen.backend, call.problem.op)) or function(*a)

        forward, backward, description, *_ = chosen.kernel
        return chosen._replace(kernel=Kernel(noted(forward), noted(backward), description))

    monkeypatch.setattr(choice, "require", spy)
    return record


@pytest.mark.parametrize(
    ("switches", "options", "expected"),
    [
        ({}, {}, "native native native"),
        ({"prefer": "onednn"}, {}, "onednn onednn onednn"),
        ({"prefer": "onednn"}, {"activation": "silu"}, "native native native"),
        ({"prefer": "onednn"}, {"backend": "reference"}, "reference reference reference"),
        (
            {"prefer": "onednn", "disable": "onednn:backward"},
            {"activation": "relu"},
            "onednn native onednn",
        ),
        ({"disable": ["native:forward"]}, {}, "onednn onednn native"),
        ({"disable": ["native:backward"]}, {}, "native onednn native"),
        ({"disable": ["native:backward"]}, {"activation": "relu"}, "native reference native"),
        ({"disable": ["native", "onednn"]}, {}, "reference reference reference"),
        ({"disable": "onednn:forward,onednn:infer"}, {"backend": "onednn"}, "onednn onednn onednn"),
    ],
)
@pytest.mark.onednn
def test_explain_is_what_runs(ran, switches, options, expected):
    dy = X[::-1].copy()
    with bnorm.config(**switches):
        grads = bnorm.backward(dy, bnorm.forward(X, **options)[1])
        bnorm.infer(X, **STORED, **options)
        decisions = [bnorm.explain(X, op=op, **options) for op in settings.OPERATIONS]
    assert [name for name, _ in ran] == [d.backend for d in decisions] == expected.split()
    assert_gradient(
        grads.x, oracle(X, dy=dy, activation=options.get("activation")).grads["x"], X.dtype
    )
    for decision in decisions:
        assert {decision.backend, *decision.rejected} == set(registry.ORDER)
        assert all(decision.rejected.values())


def test_every_reason_is_given_with_its_value():
    with bnorm.config(disable="onednn:forward"):
        decision = bnorm.explain((4, 3), dtype="f64", activation="silu", residual=True)
    reasons = " ".join(decision.rejected["onednn"])
    for words in "switched off for forward by config", "float64", "silu", "residual":
        assert words in reasons
        assert words in " ".join(str(decision).split())


@pytest.mark.onednn
def test_what_chose_and_what_is_copied():
    assert bnorm.explain(X).chosen_by == "default"
    assert bnorm.explain(X, backend="onednn").chosen_by == "argument"
    with bnorm.config(prefer=["onednn"]):
        decision = bnorm.explain(X[:, :, ::2], np.ones(32)[::2])
    assert decision.chosen_by == "config"
    assert "bnorm" in decision.kernel
    assert [copy.split()[0] for copy in decision.copies] == ["x", "weight"]


def test_a_described_problem_needs_no_memory():
    decision = bnorm.explain((2**20, 512, 56, 56), True, True, dtype="float32", layout="nhwc")
    assert (decision.backend, decision.copies) == ("native", [])
    assert "512 channels x 1," in decision.problem


def test_strict_never_falls_back():
    out = np.full(X.shape, 7.0)
    with pytest.raises(bnorm.UnsupportedError, match=r"float64.*; activation is silu"):
        bnorm.forward(np.float64(X), activation="silu", out=out, backend=" MKLDNN")
    assert (out == 7).all()


def test_nothing_can_serve():
    with bnorm.config(disable="sparse"), pytest.raises(bnorm.UnsupportedError, match="x is sparse"):
        bnorm.forward(scipy.sparse.eye_array(3))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"BNORM_PREFER": " MKLDNN , native"}, "onednn onednn variable"),
        (
            {"BNORM_PREFER": "onednn", "BNORM_DISABLE": "OneDNN : Backward,cudnn"},
            "onednn native variable",
        ),
        ({"BNORM_PREFER": "onednn", "MXNET_MKLDNN_ENABLED": "0"}, "native native default"),
        ({"BNORM_DISABLE": "native", "BNORM_PREFER": ""}, "onednn onednn default"),
    ],
)
@pytest.mark.onednn
def test_variables(variables, expected):
    code = """
        import os, bnorm
        os.environ["BNORM_DISABLE"] = "native,onednn"  # too late
        first, second = (bnorm.explain((8, 4), op=op) for op in ("forward", "backward"))
        print(first.backend, second.backend, first.chosen_by)
        with bnorm.config(prefer="native", disable=[]):
            assert bnorm.explain((8, 4)).backend == "native"
    """
    assert python(code, **variables).stdout == expected


def test_verbose_logs_each_new_decision_once():
    code = "import bnorm, numpy; [bnorm.forward(numpy.ones((4, 3), 'f4')) for _ in range(3)]"
    assert (
        python(code, BNORM_VERBOSE="1", BNORM_NUM_THREADS="7").stderr.count("eps 1e-05, 7 threads")
        == 1
    )
    assert python(code).stderr == ""


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("BNORM_PREFER", "onedn", "native, onednn, triton, cudnn, sparse, reference"),
        ("BNORM_DISABLE", "onednn:back", "forward, backward, infer"),
        ("BNORM_AUTOTUNE", "maybe", "1, true"),
        ("BNORM_NUM_THREADS", "0", "from 1"),
        ("BNORM_NUM_THREADS", "two", "from 1"),
    ],
)
def test_a_misspelt_variable_lists_the_valid_values(name, value, advice):
    error = python("import bnorm", status=1, **{name: value}).stderr.splitlines()[-1]
    assert all(words in error for words in (name, value, advice))


@pytest.mark.parametrize(
    "bad", [{"prefer": ["fast"]}, {"disable": [1]}, {"threads": 0}, {"autotune": "yes"}]
)
def test_config_checks_at_once(bad):
    with pytest.raises(bnorm.Error, match=next(iter(bad))):
        bnorm.config(**bad)


@pytest.mark.onednn
def test_a_setting_ends_with_its_block_in_a_thread_that_copied_it():
    """A free-threaded Python gives each new thread such a copy."""

    def winner():
        return bnorm.forward(X)[1].backend

    with bnorm.config(prefer="onednn"):
        with bnorm.config(prefer="reference"):
            worker = contextvars.copy_context()
            seen = [worker.run(winner)]
        seen.append(worker.run(winner))
    assert [*seen, worker.run(winner)] == ["reference", "onednn", "native"]


@pytest.mark.onednn
def test_config_nests_and_stays_in_its_thread_or_task():
    def winner():
        return bnorm.forward(X)[1].backend

    async def task(name):
        with bnorm.config(prefer=name):
            await asyncio.sleep(0.01)
            return winner()

    async def both():
        return await asyncio.gather(task("onednn"), task("reference"))

    seen = []
    with bnorm.config(prefer=["onednn", "reference"]):
        with pytest.raises(ZeroDivisionError), bnorm.config(disable="onednn"):  # noqa: PT012
            seen.append(winner())
            raise ZeroDivisionError
        thread = threading.Thread(target=lambda: seen.append(winner()))
        thread.start()
        thread.join()
        seen.append(winner())
    assert [*seen, winner()] == ["reference", "native", "onednn", "native"]
    assert asyncio.run(both()) == ["onednn", "reference"]


def test_decisions_go_through_logging(fresh, caplog):
    with caplog.at_level(logging.INFO, "bnorm"):
        bnorm.forward(X)
    assert "native     runs" in caplog.text


def fail(error):
    def broken(*arguments):
        raise error

    return broken


@pytest.mark.parametrize(
    ("name", "method", "broken", "reason"),
    [
        ("onednn", "load", fail(OSError("bad ELF")), "failed to load: bad ELF"),
        ("native", "prepare", fail(RuntimeError("no compiler")), "no compiler"),
        (
            "onednn",
            "prepare",
            lambda *a: Kernel(*[lambda *b: None] * 2, "idle"),
            "known-answer check",
        ),
    ],
)
@pytest.mark.onednn
def test_a_broken_back_end_is_dropped_with_one_warning(
    fresh, monkeypatch, name, method, broken, reason
):
    monkeypatch.setattr(registry.get(name), method, broken)
    with warnings.catch_warnings(record=True, action="always") as caught, bnorm.config(prefer=name):
        for x in X, X[:4]:
            y, saved = bnorm.forward(x)
            assert saved.backend != name
            assert_y(y, oracle(x).y)
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert reason in bnorm.explain(X).rejected[name][0]
    assert not next(each.available for each in bnorm.backends() if each.name == name)
    with pytest.raises(bnorm.UnsupportedError, match=reason):
        bnorm.forward(X, backend=name)


@pytest.mark.parametrize("name", ["native", "onednn"])
@pytest.mark.onednn
def test_out_of_memory_is_never_swallowed(fresh, monkeypatch, name):
    with bnorm.config(prefer=name):
        with monkeypatch.context() as patch:
            patch.setattr(registry.get(name), "prepare", fail(MemoryError()))
            with pytest.raises(MemoryError):
                bnorm.forward(X)
        assert bnorm.forward(X)[1].backend == name


@pytest.mark.onednn
def test_saved_owns_only_per_channel_data(random):
    x, residual = noise(random, (64, 8, 32, 32)), noise(random, (64, 8, 32, 32))
    for options in {"residual": residual, "backend": "native"}, {"backend": "onednn"}:
        bnorm.forward(x, activation="relu", **options)
        tracemalloc.start()
        saved = bnorm.forward(x, activation="relu", **options)[1]
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert kept < 10_000 + (x.size if saved.backend == "onednn" else 0)


def test_the_cache_counts_hits_and_misses(fresh):
    before = bnorm.cache_info()
    for _ in range(5):
        bnorm.backward(X, bnorm.forward(X)[1])
    after = bnorm.cache_info()
    assert (after.hits - before.hits, after.misses - before.misses, after.entries) == (8, 2, 2)
    assert after.bytes > before.bytes == 0


@pytest.mark.sweep
def test_ten_thousand_shapes_compile_nothing_and_keep_memory_flat(fresh, monkeypatch):
    bnorm.forward(X)
    monkeypatch.setattr(building, "_compile", fail(AssertionError("compiled")))
    room, sizes = np.ones(200_000, np.float32), []
    # What a cache holds depends on the sizes, so both counts follow new shapes of like sizes.
    for odd, n in itertools.product((1, 3), range(5_000)):
        shape = (n % 10 + 1, n // 10 % 10 + 1, n // 100 * 16 + odd)
        bnorm.forward(room[: np.prod(shape)].reshape(shape), backend="native")
        if n % 100 == 0:
            hits = bnorm.cache_info().hits
            bnorm.forward(X)
            assert bnorm.cache_info().hits == hits + 1  # a plan in use is not the one to go
        if n == 4_999:
            gc.collect()
            sizes.append(len(gc.get_objects()))
    assert bnorm.cache_info().entries == cache.CAPACITY
    assert sizes[1] - sizes[0] < 1000
