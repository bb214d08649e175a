import copy
import gc
import random
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import NormAct, network

import bnorm
import bnorm.torch as bt


def data(count=20, size=64, shift=0.0, scale=1.0):
    return [torch.randn(size, 8) * scale + shift for _ in range(count)]


def mlp(*before_second):
    first = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), *before_second
    return nn.Sequential(*first, nn.Linear(32, 32), nn.BatchNorm1d(32))


@torch.no_grad()
def settled(model, batches, epochs=4):
    for x in batches * epochs:
        model.train()(x)
    return model


def found(diagnosis):
    return [(finding.kind, finding.layer) for finding in diagnosis.findings]


@pytest.mark.parametrize("change", [lambda m: m, bt.convert, bt.fuse, nn.Module.eval])
@pytest.mark.parametrize(("count", "size"), [(20, 64), (1, 64), (2, 16), (40, 16)])
def test_a_healthy_model_gets_no_finding(change, count, size):
    diagnosis = bt.diagnose(change(settled(mlp(), data())), data(count, size))
    assert found(diagnosis) == []
    assert [row.name for row in diagnosis.layers] == ["1", "4"]
    assert "No fault was found" in str(diagnosis)


def test_the_gap_is_the_distance_between_the_modes():
    model, batches = settled(mlp(nn.Dropout()), data()), data(3, shift=1)
    twin = copy.deepcopy(model).eval()
    stored = torch.cat([twin(x) for x in batches])
    twin[1].train(), twin[5].train()
    batch = torch.cat([twin(x) for x in batches])
    gap = ((stored - batch).norm() / batch.norm()).item()
    assert bt.diagnose(model, batches).gap == pytest.approx(gap, rel=1e-4)


@pytest.mark.parametrize("other", [{"shift": 2}, {"scale": 2}, {"scale": 0.5}])
def test_other_data_blames_the_first_layer(other):
    model, batches = settled(mlp(), data()), data(**other)
    diagnosis = bt.diagnose(model, iter(batches))
    assert found(diagnosis) == [("mismatch", "1")]
    assert "pass loss=" in diagnosis.findings[0].advice
    assert (diagnosis.findings[0].cure, diagnosis.trials) == (None, {})
    assert found(bt.diagnose(bt.recalibrate(model, batches), batches)) == []


def test_statistics_that_have_not_settled():
    model, batches = settled(mlp(), data(2, scale=0.1), epochs=1), data(scale=0.1)
    assert found(bt.diagnose(model, batches)) == [("unsettled", "1")]
    assert found(bt.diagnose(bt.recalibrate(model, batches), batches)) == []
    assert found(bt.diagnose(mlp(), batches)) == [("never_updated", "1"), ("unsettled", "1")]


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return F.dropout(x, 0.6, self.training)


@pytest.mark.parametrize("dropout", [nn.Dropout(0.6), Drops()])
def test_dropout_before_a_layer(dropout):
    model = settled(mlp(dropout), data())
    assert found(bt.diagnose(model, data())) == [("dropout", "5")]


def test_small_batches():
    model = settled(mlp(), data(100, 2))
    assert found(bt.diagnose(model, data(20, 2))) == [("small_batch", "1")]
    settled(bt.configure(model, renorm=(3, 5)), data(100, 2))
    assert "small_batch" not in dict(found(bt.diagnose(model, data(20, 2))))


def test_correlated_batches():
    batches = [x + torch.randn(8) for x in data()]
    assert found(bt.diagnose(settled(mlp(), batches), batches))[0] == ("correlated", "1")


@pytest.mark.parametrize(("spread", "expected"), [(0, [("mismatch", "")]), (0.5, [])])
def test_images_that_differ_in_contrast_get_a_wider_limit(spread, expected):
    batches = list(torch.randn(20, 32, 4, 8, 8) * (spread * torch.randn(20, 32, 1, 1, 1)).exp())
    layer = settled(nn.BatchNorm2d(4), batches)
    assert found(bt.diagnose(layer, [0.72 * x for x in batches])) == expected
    assert found(bt.diagnose(layer, [0.5 * x for x in batches])) == [("mismatch", "")]


def test_pixels_that_depend_on_each_other_are_not_correlated_batches():
    batches = list(torch.randn(20, 16, 4, 1, 1) + 0.1 * torch.randn(20, 16, 4, 8, 8))
    assert found(bt.diagnose(settled(nn.BatchNorm2d(4), batches), batches)) == []


@pytest.mark.parametrize(("shift", "expected"), [(0, []), (3, [("shared", "1")])])
def test_a_layer_that_serves_two_inputs(shift, expected):
    def call(model, x):
        return model(x[:32]), model(x[32:] + shift)

    model = mlp()
    for x in data(80):
        call(model, x)
    assert found(bt.diagnose(model, data(), call))[:1] == expected


def test_faults_in_the_stored_values_come_first():
    model = settled(mlp(), data())
    model[4].running_var[0] = -1
    diagnosis = bt.diagnose(model, data(shift=2))
    assert found(diagnosis)[:2] == [("negative_variance", "4"), ("mismatch", "1")]
    model[1].running_mean[0] = torch.nan
    diagnosis = bt.diagnose(model, data())
    assert found(diagnosis)[0] == ("not_finite", "1")
    assert "not a number" in str(diagnosis)
    assert found(bt.diagnose(settled(mlp(), data()), data(shift=torch.inf))) == [
        ("not_finite", "1")
    ]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls, self.history = nn.Sequential(NormAct(3), network()), 0, []
        self.frozen, self.idle = DetrFrozenBatchNorm2d(3), nn.BatchNorm1d(2)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, pixels):
        self.calls, self.last = self.calls + 1, random.random()
        self.history.append(1)
        self.seen += 1
        return {"scores": F.dropout(self.body(self.frozen(pixels.mul_(2))), 0.5, self.training)}


@pytest.mark.parametrize("training", [True, False])
def test_nothing_is_changed(training):
    model, x = Restless().train(training), torch.randn(8, 3, 8, 8)
    model.body[1][1].eval()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    modes, python, calls = [m.training for m in model.modules()], random.getstate(), []
    model.register_forward_hook(lambda *given: calls.append(1) or None)
    diagnosis = bt.diagnose(model, [{"pixels": x}] * 2)
    assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert ([m.training for m in model.modules()], random.getstate()) == (modes, python)
    assert (model.calls, model.history, hasattr(model, "last"), len(calls)) == (0, [], False, 6)
    assert [row.name for row in diagnosis.layers] == [entry.name for entry in bt.report(model)]
    assert diagnosis.layers[-1].drift is None


def test_memory_does_not_grow_with_the_batches():
    model, held = settled(mlp(), data()), []

    def batches():
        for count in range(61):
            if count in (10, 60):
                gc.collect()  # This also empties Python's free lists, which would count as growth.
                held.append(tracemalloc.get_traced_memory()[0])
            yield torch.randn(16, 8)

    bt.diagnose(model, [torch.randn(16, 8)] * 2)
    tracemalloc.start()
    bt.diagnose(model, batches())
    tracemalloc.stop()
    assert held[1] - held[0] < 50 * 1000


def test_a_last_batch_of_one_sample():
    assert found(bt.diagnose(settled(mlp(), data()), [*data(), torch.randn(1, 8)])) == []


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<script>\x1b[2J[bold]" + "x" * 20, nn.BatchNorm1d(8))
    diagnosis = bt.diagnose(model, data(shift=5))
    printed, page = str(diagnosis), diagnosis._repr_html_()
    assert "<script>\\x1b[2J[bold]" in printed
    assert "###|#" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert "&lt;script&gt;" in page
    assert "<svg" in page
    assert "<script>" not in page
    assert "\x1b" not in page


@pytest.mark.parametrize(
    ("model", "batches", "said"),
    [
        (nn.Linear(8, 8), data(1), "no BatchNorm"),
        (mlp(), [], "batches is empty"),
        (mlp(), torch.zeros(4, 8), "pass an iterable"),
        (nn.LazyBatchNorm1d(), data(1), "lazy"),
        ("model", data(1), "pass a torch.nn.Module"),
    ],
)
def test_mistakes(model, batches, said):
    with pytest.raises(bnorm.Error, match=said):
        bt.diagnose(model, batches)
