"""`diagnose` and `recalibrate` on small models that were trained into each sickness."""

import collections
import copy
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from test_diagnose import found
from torch import nn
from torch.testing import assert_close

import bnorm
import bnorm.torch as bt
from bnorm.torch.tools import feeding

SHAPES = F.interpolate(
    torch.randn(10, 1, 3, 3, generator=torch.Generator().manual_seed(0)), 8, mode="bilinear"
)
LOSS = F.cross_entropy


def draw(size, labels=None, change=lambda x: x):
    labels = torch.randint(10, (size,)) if labels is None else labels
    return change(SHAPES[labels] + torch.randn(size, 1, 8, 8)), labels


def batches(count=12, size=32, **options):
    return [draw(size, **options) for _ in range(count)]


def mlp(**options):
    layers = [nn.Flatten()]
    for inputs in 64, 32, 32:
        layers += nn.Linear(inputs, 32), nn.BatchNorm1d(32, **options), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(32, 10))


def convnet(first=nn.BatchNorm2d):
    layers = nn.Conv2d(1, 16, 3), first(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))


def train(model, data, loss=LOSS, rate=3e-3):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for done, (x, target) in enumerate(data):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 - 2 * done / len(data))
        optimizer.zero_grad()
        loss(model(x), target).backward()
        optimizer.step()
    return model


@functools.cache
def _healthy(build):
    torch.manual_seed(0)
    return train(build(), batches(200))


def healthy(build=mlp):
    model = copy.deepcopy(_healthy(build))
    torch.manual_seed(1)
    return model


def warnings_of(diagnosis):
    return [(f.kind, f.layer) for f in diagnosis.findings if f.level != "note"]


def other_domain(x):
    return x.flip(2, 3) * 0.5 + 1


@pytest.mark.parametrize("build", [mlp, convnet])
@pytest.mark.parametrize("loss", [None, LOSS])
def test_a_healthy_model(build, loss):
    diagnosis = bt.diagnose(healthy(build), iter(batches()), loss=loss)
    assert (diagnosis.findings, diagnosis.skipped) == ([], {})
    assert "No fault was found" in str(diagnosis)
    assert [*diagnosis.trials] == (["stored", "batch", "recalibrated"] if loss else [])


def test_the_trials_are_scored_on_the_batches_that_no_cure_saw():
    model, data = healthy(), batches(5, change=lambda x: 2 * x + 1)
    diagnosis = bt.diagnose(model, data, loss=LOSS)
    twins = (
        model.eval(),
        copy.deepcopy(model).train(),
        bt.recalibrate(copy.deepcopy(model), data[::2]),
    )
    want = [sum(LOSS(m(x), y).item() for x, y in data[1::2]) / 2 for m in twins]
    assert [*diagnosis.trials.values()] == pytest.approx(want, rel=1e-3)
    assert [(f.kind, f.cure) for f in diagnosis.findings] == [("mismatch", "recalibrate")]
    assert "recalibrated" in str(diagnosis)
    assert "<td>recalibrated" in diagnosis._repr_html_()


def test_a_model_that_was_tuned_on_frozen_statistics():
    model = train(healthy().eval(), batches(200, change=other_domain))
    diagnosis = bt.diagnose(model, batches(change=other_domain), loss=LOSS)
    assert [(f.level, f.cure) for f in diagnosis.findings] == [("note", None)]
    assert diagnosis.findings[0].advice.startswith("Do not recalibrate")
    assert "No fault" not in str(diagnosis)


@pytest.mark.parametrize("loss", [None, LOSS])
@pytest.mark.parametrize("frozen", [False, True])
def test_sorted_batches_get_no_advice_to_recalibrate(loss, frozen):
    data = [draw(32, torch.full((32,), label // 2)) for label in range(10)]
    diagnosis = bt.diagnose(bt.configure(healthy(), frozen=frozen), data, loss=loss)
    assert [kind for kind, _ in found(diagnosis)] == ["correlated"]
    assert "recalibrate(" not in str(diagnosis)


@pytest.mark.parametrize(
    ("hold", "step"),
    [
        (lambda model: bt.configure(model, frozen=True), "frozen=False"),
        (lambda model: nn.Sequential(model.eval()), "model.eval()"),
    ],
)
def test_layers_that_are_held_still_are_examined(hold, step):
    model, data = hold(healthy()), batches(change=lambda x: 3 * x + 2)
    diagnosis = bt.diagnose(model, data)
    assert ([f.kind for f in diagnosis.findings], diagnosis.gap > 0.5) == (["mismatch"], True)
    assert "3 of 3 layers were examined" in str(diagnosis)
    assert step in bt.diagnose(model, data, loss=LOSS).findings[0].advice
    with pytest.raises(bnorm.Error, match=r"frozen|Call model.eval"):
        bt.recalibrate(model, data)


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        return (x - self.running_mean) / self.running_var.sqrt()


def test_what_was_skipped():
    model = nn.Sequential(
        nn.Flatten(), OwnArithmetic(64), nn.BatchNorm1d(64, track_running_stats=False)
    )
    model[0].idle = nn.BatchNorm1d(2)
    diagnosis = bt.diagnose(model, batches(2))
    assert diagnosis.skipped == {
        "1": "it never called batch_norm",
        "2": "it keeps no running statistics",
        "0.idle": "it was not called",
    }
    assert "0 of 3 layers were examined" in str(diagnosis)
    assert "No fault" not in str(diagnosis)


def test_frozen_weights_under_moving_statistics():
    model = healthy(convnet)
    model[:-1].requires_grad_(False)
    (finding,) = bt.diagnose(model, batches(), loss=LOSS).findings
    assert (finding.kind, finding.layer, "trade" in finding.advice) == ("frozen_weights", "1", True)
    model[0].requires_grad_()
    assert found(bt.diagnose(model, batches())) == []
    assert (
        found(bt.diagnose(bt.configure(model.requires_grad_(False)[:-1], frozen=True), batches()))
        == []
    )


def with_own_light(x):
    return x * torch.randn(len(x), 1, 1, 1).exp() + 3 * torch.randn(len(x), 1, 1, 1)


@pytest.mark.parametrize("loss", [None, LOSS])
def test_training_on_single_images(loss):
    model = train(convnet(), batches(300, 1, change=with_own_light), rate=1e-3)
    diagnosis = bt.diagnose(model, batches(24, 1, change=with_own_light), loss=loss)
    assert found(diagnosis) == [("single_sample", "1")]
    assert "recalibrate(" not in str(diagnosis)


def test_a_healthy_model_on_single_images():
    assert warnings_of(bt.diagnose(healthy(convnet), batches(24, 1), loss=LOSS)) == []


def test_another_frameworks_momentum():
    model = train(bt.configure(healthy(), momentum=0.99), batches(5, 8), rate=1e-9)
    (finding,) = bt.diagnose(model, batches(), loss=LOSS).findings
    assert (finding.kind, finding.cure) == ("momentum", "recalibrate")
    assert "momentum=0.01)" in finding.advice
    assert warnings_of(bt.diagnose(bt.configure(healthy(), momentum=1.0), batches())) == []
    keras = bt.configure(healthy(), convention="keras", momentum=0.99)
    assert found(bt.diagnose(keras, batches())) == []


def test_a_few_bad_channels():
    model = healthy(convnet)
    model[4].running_var[[1, 5, 6, 20, 21, 30]] /= 1000
    (finding,) = bt.diagnose(model, batches(), loss=LOSS).findings
    assert (finding.kind, finding.layer, finding.cure) == ("channels", "4", "recalibrate")
    assert finding.what.endswith("1, 5, 6, 20, 21, 30")


@pytest.mark.parametrize("loss", [None, LOSS])
def test_an_eps_that_was_lost(loss):
    data = functools.partial(batches, change=lambda x: 0.02 * x)
    source = train(mlp(eps=1e-3), data(200))
    (ported := mlp()).load_state_dict(source.state_dict())
    (finding,) = bt.diagnose(ported, data(), loss=loss).findings
    assert (finding.kind, finding.layer, finding.cure) == ("eps", "2", loss and "eps")
    assert "eps=0.001" in finding.advice
    assert found(bt.diagnose(source, data(), loss=loss)) == []


SHARED = nn.BatchNorm1d(10)


class Hides(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.body, self.extra, self.where = healthy(), [nn.BatchNorm1d(10)], where

    def forward(self, x):
        norms = {"a list": self.extra[0], "forward": nn.BatchNorm1d(10), "a global": SHARED}
        return norms[self.where](self.body(x))


@pytest.mark.parametrize("where", ["a list", "forward", "a global"])
def test_a_layer_that_eval_does_not_reach(where):
    model = Hides(where).eval()
    (finding,) = bt.diagnose(model, batches()).findings
    assert (finding.kind, "nn.ModuleList" in finding.advice) == ("not_in_eval", True)
    bt.recalibrate(model, batches())
    assert model.extra[0].num_batches_tracked == SHARED.num_batches_tracked == 0


def test_a_teacher_that_is_hidden_in_eval_mode():
    (model := Hides("a list")).extra[0].eval()
    assert found(bt.diagnose(model, batches())) == []


def test_a_train_method_that_does_not_pass_the_mode_on():
    class Stubborn(nn.Sequential):
        def train(self, mode=True):
            return self

    assert found(bt.diagnose(Stubborn(healthy()), batches())) == [("not_in_eval", "0.2")]


def test_padding():
    def padded(width):
        mask = torch.arange(width) < torch.randint(4, 9, (32, 1))
        return (torch.randn(32, 2, width) + 1) * mask[:, None], mask

    def call(model, batch):
        with bt.masked(model, batch[1]):
            return model(batch[0])

    model = nn.Sequential(nn.Conv1d(2, 8, 3, padding=1), nn.BatchNorm1d(8))
    data = [padded(width) for width in (16, 32, 64) * 4]
    first = bt.diagnose(bt.recalibrate(model, data), data).findings[0]
    assert (first.kind, "masked" in first.advice) == ("padding", True)
    assert 40 < int(first.what[:2]) < 65 < 80 < int(first.what[6:8]) < 92
    assert found(bt.diagnose(bt.recalibrate(model, data, call), data, call)) == []
    letters = [F.one_hot(torch.randint(2, (32, 64))).mT.float() for _ in range(9)]
    assert found(bt.diagnose(bt.recalibrate(nn.BatchNorm1d(2), letters), letters)) == []


@pytest.mark.parametrize("tracks", [True, False])
def test_an_instance_norm_with_stored_statistics(tracks):
    first = functools.partial(nn.InstanceNorm2d, affine=True, track_running_stats=tracks)
    model = train(convnet(first), batches(150, 16, change=with_own_light))
    diagnosis = bt.diagnose(model, batches(change=with_own_light), loss=LOSS)
    assert warnings_of(diagnosis)[:1] == [("instance_norm", "1")] * tracks
    assert ("instance" in diagnosis.trials) == tracks


class Awkward(nn.Linear):
    """It merges an adapter and makes a table in `eval`, and its forward keeps records."""

    def __init__(self):
        super().__init__(10, 10)
        self.is_merged, self.lock = False, threading.Lock()
        self.total, self.recent, self.log = torch.zeros(()), collections.deque(), {"sizes": []}
        self.guarded = {"lock": threading.Lock(), "calls": []}

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -0.25 if mode else 0.25
            self.is_merged = not mode
            delattr(self, "table") if mode else setattr(self, "table", torch.ones(10))
        return super().train(mode)

    def forward(self, x):
        with self.lock:
            self.total += 1
        self.last = x
        for record in self.recent, self.log["sizes"], self.guarded["calls"]:
            record.append(len(x))
        return super().forward(x) * (1 if self.training else self.table)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("tool", [functools.partial(bt.diagnose, loss=LOSS), bt.recalibrate])
@pytest.mark.parametrize("by", ["the model", "a closure", "a call"])
def test_only_statistics_change(tool, training, by, capfd):
    model = nn.Sequential(healthy(), awkward := Awkward(), nn.utils.weight_norm(nn.Linear(10, 10)))
    model.train(training)
    if by == "a closure":
        forward = model.forward
        model.forward = lambda x: forward(x)
    before, names = copy.deepcopy(model.state_dict()), set(vars(awkward))
    result = tool(model, batches(4), (lambda _, batch: model(batch[0])) if by == "a call" else None)
    changed = [key for key, value in model.state_dict().items() if not value.equal(before[key])]
    assert changed == [key for key in before if "running" in key and tool is bt.recalibrate]
    assert result is model or result.skipped == {}
    assert (set(vars(awkward)), awkward.is_merged, model.training) == (
        names,
        not training,
        training,
    )
    assert not any([awkward.total, awkward.recent, awkward.log["sizes"], awkward.guarded["calls"]])
    assert capfd.readouterr() == ("", "")


@torch.no_grad()
def error_of(model, data):
    """That of the worst channel, against what its layer sees in eval mode."""
    inputs, errors = collections.defaultdict(list), []
    for layer in (model := copy.deepcopy(model).eval()).modules():
        if hasattr(layer, "running_var"):
            layer.register_forward_pre_hook(lambda layer, args: inputs[layer].append(args[0]))
    model(torch.cat([x for x, _ in data]))
    for layer, seen in inputs.items():
        var, mean = torch.var_mean(torch.cat(seen).transpose(0, 1).flatten(1), 1)
        errors += (mean - layer.running_mean) / var.sqrt(), (var / layer.running_var).log() / 2
    return torch.cat(errors).abs().max()


def samples(count, size, is_sorted=False):
    x, labels = draw(count, torch.arange(count) * 10 // count if is_sorted else None)
    return [*zip(x.split(size), labels.split(size), strict=True)]


@pytest.mark.parametrize("build", [mlp, convnet])
@pytest.mark.parametrize("given", [(200, 2), (200, 20, True), (200, 1)])
@pytest.mark.parametrize("source", [list, iter])
@pytest.mark.one_in(3)
def test_small_or_sorted_batches(build, given, source):
    model, data = healthy(build), samples(*given)
    assert error_of(bt.recalibrate(model, source(data)), data) < 1e-4
    assert error_of(bt.recalibrate(model, source(data), exact=False), data) > 0.02


@pytest.mark.parametrize("build", [mlp, convnet])
def test_fair_batches_take_one_pass_and_a_last_sample_counts(build):
    calls, data = [], samples(385, 64)
    model = bt.recalibrate(healthy(build), data, lambda m, batch: calls.append(m(batch[0])))
    assert (len(calls), error_of(model, data) < 0.1) == (7, True)
    first = model[: 2 if build is mlp else 1](torch.cat([x for x, _ in data]))
    same_as = first.transpose(0, 1).flatten(1).mean(1)
    assert_close(model[2 if build is mlp else 1].running_mean, same_as)
    assert error_of(bt.recalibrate(model, data, exact=True), data) < 1e-4


def test_layers_that_are_called_twice():
    block = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8)
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), *block * 2), samples(40, 4)
    assert error_of(bt.recalibrate(model, data), data) < 0.02


def test_where():
    model, data = healthy(), batches(4, 4, change=other_domain)
    before = copy.deepcopy(model.state_dict())
    bt.recalibrate(model, data, where="[58]")
    changed = {key[0] for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert changed == {"5", "8"}
    assert error_of(model[3:], [(model.eval()[:3](x), None) for x, _ in data]) < 1e-4


def test_a_plain_average_gets_its_counter():
    model = bt.configure(healthy(), "2", momentum=None)
    bt.recalibrate(model, batches(12, 4))
    assert (model[2].num_batches_tracked, model[5].num_batches_tracked) == (12, 200)


def test_a_generator_runs_in_the_callers_modes_and_is_not_measured():
    model, kept = healthy(), []

    def adversarial():
        buffer = torch.empty(4, 1, 8, 8)
        for x, labels in batches(5, 4):
            assert model.training
            (gradient,) = torch.autograd.grad(LOSS(model(x.requires_grad_() * 9), labels), x)
            kept.append((x.detach() + 0.1 * gradient.sign(), None))
            yield buffer.copy_(kept[-1][0])

    assert error_of(bt.recalibrate(model, adversarial()), kept) < 1e-4


def test_batches_that_cannot_be_read_again(monkeypatch):
    class Once:
        stream = iter(batches(4, 4))

        def __iter__(self):
            return self.stream

    model = healthy()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(bnorm.Error, match="4 batches at first, and 0"):
        bt.recalibrate(model, Once())
    monkeypatch.setattr(feeding, "_MOST_KEPT", 5000)
    with pytest.raises(bnorm.Error, match="loader, or exact=False"):
        bt.recalibrate(model, iter(batches(9, 4)))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    bt.recalibrate(model, iter(batches(9, 64)))


@pytest.mark.parametrize(
    ("tool", "options", "said"),
    [
        (bt.recalibrate, {"batches": [(*draw(4), None)]}, "call="),
        (bt.diagnose, {"batches": [(*draw(4), None)]}, "call="),
        (bt.recalibrate, {"batches": batches(), "where": "head.*"}, "matches no BatchNorm"),
        (bt.recalibrate, {"batches": batches(), "exact": "yes"}, "True, False or None"),
        (bt.diagnose, {"batches": batches(1), "loss": LOSS}, "two batches"),
        (bt.diagnose, {"batches": batches(2), "loss": lambda y, t: y}, "not one number"),
    ],
)
def test_mistakes(tool, options, said):
    with pytest.raises(bnorm.Error, match=said):
        tool(mlp(), **options)
