import json
import shutil
import warnings

import numpy as np
import pytest
from support import DATA, FUZZED, command, damaged, finish, python, start

import bnorm
from bnorm.backend import registry
from bnorm.dispatch import cache, store, tuning
from bnorm.host import process

X = np.random.default_rng(0).standard_normal((8, 16, 4, 4), np.float32)


@pytest.fixture
def measurements(fresh, monkeypatch):
    """Makes oneDNN the fastest, and records the sides of each measurement."""
    record = []

    def medians(sides, *rest):
        record.append(list(sides))
        return {side: 1.0 if side[0] == "onednn" else 2.0 for side in sides}

    monkeypatch.setattr(tuning, "interleaved_medians", medians)
    return record


def tune(x=X):
    with bnorm.config(autotune=True):
        return bnorm.forward(x)[1].backend


@pytest.mark.onednn
def test_it_is_opt_in_and_measures_once(measurements):
    assert (bnorm.forward(X)[1].backend, measurements, store.path().exists()) == (
        "native",
        [],
        False,
    )
    assert [tune(), tune(), bnorm.forward(X)[1].backend] == ["onednn"] * 3
    (sides,) = measurements
    assert {("native", "default"), ("native", "streaming stores"), ("reference", "default")} <= set(
        sides
    )
    decision = bnorm.explain(X)
    assert (decision.chosen_by, len(decision.timings)) == ("tuning", len(sides))
    assert "default: 1000.000 ms" in str(decision)


def test_an_explicit_choice_beats_a_tuning(measurements):
    tune()
    for switch in {"prefer": "native"}, {"disable": "onednn"}, {"disable": "onednn:forward"}:
        with bnorm.config(**switch):
            assert bnorm.forward(X)[1].backend == "native"


def test_the_winning_launch_setting_is_used(fresh, monkeypatch):
    monkeypatch.setattr(
        tuning,
        "interleaved_medians",
        lambda sides, *rest: {s: 2.0 - ("stream" in s[1]) for s in sides},
    )
    tune()
    assert all("streaming" in bnorm.explain(X, op=op).kernel for op in ("forward", "backward"))


def test_a_tuning_holds_only_where_it_was_made(measurements, monkeypatch):
    tune()
    assert bnorm.explain(X[:4]).chosen_by == bnorm.explain(X, op="infer").chosen_by == "default"
    with bnorm.config(threads=11):
        assert bnorm.explain(X).chosen_by == "default"
    with monkeypatch.context() as patch:
        patch.setattr(process, "processor", lambda: "another")
        assert bnorm.explain(X).chosen_by == "default"
    assert bnorm.explain(X).chosen_by == "tuning"
    monkeypatch.setitem(tuning.health._known, "onednn", tuning.health.Health("oneDNN 3.99"))
    assert bnorm.explain(X).chosen_by == "default"


@pytest.mark.onednn
def test_a_fast_wrong_back_end_is_rejected(measurements, monkeypatch):
    bnorm.backends()
    onednn = registry.get("onednn")
    prepare = onednn.prepare
    monkeypatch.setattr(
        onednn, "prepare", lambda problem, *rest: prepare(problem._replace(eps=0.1), *rest)
    )
    assert tune() == "native"
    assert "y is off by" in bnorm.explain(X).timings[-1].rejected


def test_the_callers_arrays_are_not_tuned_on(fresh):
    x = X.copy()
    with bnorm.config(autotune=True):
        bnorm.infer(x, mean=np.ones(16), var=np.full(16, 4.0), eps=0, out=x)
    np.testing.assert_allclose(x, (X - 1) / 2, atol=1e-6)


@pytest.mark.parametrize(
    "contents",
    [
        "",
        '{"version": 1, "tun',
        "[]",
        '{"version": 7, "tunings": {}}',
        '{"version": 1, "tunings": {"k": [{"backend": 1}]}}',
        "\udcff",
    ],
)
@pytest.mark.onednn
def test_a_damaged_store_costs_one_warning(measurements, contents):
    store.path().write_text(contents, errors="surrogateescape")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [bnorm.forward(X)[1].backend, tune(), tune(X[:4])] == ["native", "onednn", "onednn"]
    assert ["cannot be read" in str(warning.message) for warning in caught] == [True]
    assert len(json.loads(store.path().read_text())["tunings"]) == 2
    assert store.path().with_suffix(".damaged").read_text(errors="surrogateescape") == contents


@pytest.mark.filterwarnings("ignore:bnorm's tunings")
@pytest.mark.parametrize("count", FUZZED)
@pytest.mark.onednn
def test_any_damage_to_the_store_is_harmless(measurements, monkeypatch, count):
    tune()
    chosen = set()
    for contents in damaged(store.path().read_bytes(), count):
        store.path().write_bytes(contents)
        monkeypatch.setattr(store, "_known", None)
        decision = bnorm.explain(X)
        assert str(decision).replace("\n", "").isprintable()
        chosen.add(decision.backend)
    assert chosen == {"native", "onednn"}


@pytest.mark.onednn
def test_a_store_that_cannot_be_written(measurements, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(store, "path", lambda: tmp_path / "file" / "tunings.json")
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        assert tune() == "onednn"
    cache.clear()
    assert (tune(), len(measurements)) == ("onednn", 1)


def test_format_version_1_opens_and_is_kept(measurements):
    shutil.copy(DATA / "tunings-v1.json", store.path())
    old = json.loads(store.path().read_text())["tunings"]
    assert {key: [t._asdict() for t in entry] for key, entry in store.known().items()} == old != {}
    tune(X[:3])
    assert json.loads(store.path().read_text())["tunings"].items() > old.items()


def test_concurrent_writers_lose_nothing(own_cache, tmp_path):
    code = """
import sys
from bnorm.dispatch import store
for n in range(25):
    assert store.add(f"{sys.argv[1]} {n}", (store.Timing("native", "default", 1.0),))
"""
    for child in [start("-c", code, name, **own_cache) for name in "abcd"]:
        finish(child)
    assert len(json.loads((tmp_path / "tunings-v1.json").read_text())["tunings"]) == 100


@pytest.mark.onednn
def test_a_later_process_measures_nothing(own_cache):
    assert "wins" in command("tune", "8x16x4x4", "--op", "train", **own_cache).stdout
    code = """
        import bnorm, bnorm.dispatch.tuning, numpy as np
        bnorm.dispatch.tuning.measure = None
        x = np.ones((8, 16, 4, 4), "f4")
        bnorm.forward(x)
        print(bnorm.explain(x).chosen_by)
    """
    assert python(code, BNORM_AUTOTUNE="1", **own_cache).stdout == "tuning"
    assert " ms" in command("explain", "8x16x4x4", **own_cache).stdout


def test_the_variable_turns_it_on(own_cache):
    code = "import bnorm; print(bnorm.explain((8, 4)).chosen_by)"
    assert python(code, BNORM_AUTOTUNE=" True", **own_cache).stdout == "tuning"
