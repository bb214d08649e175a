"""On any path, a folded model gives the stock model's result or one of bnorm's errors."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from test_fold import Net, X, trained
from torch import nn
from twins import NormAct, same

import bnorm
import bnorm.torch as bt


class Paths(nn.Module):
    """Each subclass has a second path, which `flag` chooses."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)


class SkipsTheNorm(Paths):
    def forward(self, x, flag=False):
        x = self.conv(x)
        return x if flag else self.norm(x)


class CallsTheLayerApart(Paths):
    def forward(self, x, flag=False):
        if flag:
            return self.conv(x)
        return self.norm(self.conv(x))


class CallsTheNormApart(Paths):
    def forward(self, x, flag=False):
        if not flag:
            x = self.conv(x)
        return self.norm(x)


class ComesBetween(Paths):
    def forward(self, x, flag=False):
        x = self.conv(x)
        if flag:
            x = x.relu()
        return self.norm(x)


class AlsoReturnsIt(Paths):
    def forward(self, x, flag=False):
        z = self.conv(x)
        y = self.norm(z)
        return y + z if flag else y


class ReadsTheBuffers(Paths):
    def forward(self, x, flag=False):
        return self.norm.running_mean if flag else self.norm(self.conv(x))


class ReadsTheWeight(Paths):
    def forward(self, x, flag=False):
        return nn.functional.conv2d(x, self.conv.weight) if flag else self.norm(self.conv(x))


class KeepsTheReshape(Paths):
    def forward(self, x, flag=False):
        z = self.conv(x).view(2, 4, 2, 8)
        y = self.norm(z)
        return y + z if flag else y


class KeepsWhatItReshaped(Paths):
    def forward(self, x, flag=False):
        z = self.conv(x)
        y = self.norm(z.view(2, 4, 2, 8)).view_as(z)
        return y + z if flag else y


class ReshapesOtherwise(Paths):
    def forward(self, x, flag=False):
        if flag:
            return self.norm(self.conv(x).view(4, 4, 2, 4))
        return self.norm(self.conv(x).view(2, 4, 2, 8))


class TurnsIt(Paths):
    def forward(self, x, flag=False):
        if flag:
            z = self.conv(x)
            return self.norm(z.mT)
        return self.norm(self.conv(x))


class HasItsOwnFlatten(Paths):
    def flatten(self, x, flag):
        return x.relu() if flag else x

    def forward(self, x, flag=False):
        return self.norm(self.flatten(self.conv(x), flag))


class SkipsTheNormBefore(Paths):
    def forward(self, x, flag=False):
        return self.conv(x if flag else self.norm(x))


class ReturnsTheNormBefore(Paths):
    def forward(self, x, flag=False):
        x = self.norm(x)
        return x if flag else self.conv(x)


def applied(x, layer):
    return layer(x)


class PassesItOn(Paths):
    def forward(self, x, flag=False):
        return applied(x, self.conv) if flag else self.norm(self.conv(x))


class HasAHelper(Paths):
    def features(self, x):
        return self.conv(x)

    def forward(self, x, flag=False):
        return self.features(x) if flag else self.norm(self.features(x))


class Wrapper(nn.Module):
    """As PyTorch Geometric's BatchNorm."""

    def __init__(self):
        super().__init__()
        self.module = nn.BatchNorm2d(4)

    def forward(self, x, flag):
        if flag:
            return nn.functional.batch_norm(x, self.module.running_mean, self.module.running_var)
        return self.module(x)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), Wrapper()

    def forward(self, x, flag=False):
        return self.norm(self.conv(x), flag)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))


class Indexes(Listed):
    def forward(self, x, flag=False):
        return self.body[0](x) if flag else self.body(x)


class Slices(Listed):
    def forward(self, x, flag=False):
        return self.body[:1](x) if flag else self.body(x)


class StopsEarly(Listed):
    def forward(self, x, flag=False):
        for layer in self.body:
            x = layer(x)
            if flag:
                break
        return x


@pytest.mark.parametrize("kind", [*Paths.__subclasses__(), Wrapped, *Listed.__subclasses__()])
def test_a_path_that_parts_a_pair(kind):
    model = trained(kind())
    want, (entry,) = model(X, True), bt.report(model)
    same(bt.fold(copy.deepcopy(model), X, exclude=entry.name)(X, True), want)
    bt.fold(model, X)
    with pytest.raises(bnorm.Error, match=f"exclude='{entry.name}'"):
        model(X, True)


class Optional(Paths):
    def forward(self, x, flag=False):
        x = self.conv(x.to(self.conv.weight.dtype))
        if self.norm is not None:
            x = self.norm(x)
        return x.relu() if flag else x

    def reset_parameters(self):
        nn.init.zeros_(self.norm.weight)


def padded(x, layer):
    return nn.functional.pad(x, [layer.stride[0]] * 4)


class Pads(Paths):
    """As the MobileNets of transformers."""

    def forward(self, x, flag=False):
        return self.norm(self.conv(padded(x, self.conv)))


class Twice(Paths):
    def forward(self, x, flag=False):
        if flag:
            return self.norm(self.conv(x * 2))
        return self.norm(self.conv(x if x.dim() == 4 else x[None]))


class Bottleneck(Paths):
    """As torchvision's DenseNet."""

    def narrow(self, x):
        y = self.conv(x)
        return y

    def narrow_in_less_memory(self, x):
        def closure(x):
            return self.narrow(x)

        return torch.utils.checkpoint.checkpoint(closure, x, use_reentrant=False)

    def forward(self, x, flag=False):
        if flag:  # noqa: SIM108
            y = self.narrow_in_less_memory(x)
        else:
            y = self.narrow(x)
        return self.norm(y).relu()


class Loops(Listed):
    def forward(self, x, flag=False):
        for layer in self.body:
            x = layer(x)
        return x


class Nested(Paths):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.ReLU(), self.conv)

    def forward(self, x, flag=False):
        return self.norm(self.conv(x))


@pytest.mark.parametrize("kind", [Optional, Pads, Twice, Bottleneck, Loops, Nested])
def test_a_pair_that_every_path_keeps_together_works_on_each(kind):
    model = trained(kind())
    want = model(X, True)
    assert bt.report(bt.fold(model, X)) == []
    same(model(X, True), want)


def parted(call, match="exclude="):
    with pytest.raises(bnorm.Error, match=match):
        torch.as_tensor(1) * call()


def test_a_part_that_another_model_shares():
    model = trained(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()))
    want = model(X)
    part = bt.fold(nn.Sequential(*list(model.children())[:-1]).eval(), X)
    same(model(X), want)
    parted(lambda: model[:1](X))
    bt.revert(part)
    same(model(X), want)


class PerDomain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norms = nn.Conv2d(4, 4, 1), nn.ModuleList(nn.BatchNorm2d(4) for _ in "ab")

    def forward(self, x, domain):
        return self.norms[domain](self.conv(x))


def test_a_computed_index():
    model = bt.fold(trained(PerDomain()), X, 0)
    parted(lambda: model(X, 1))


class SkipsOneSample(nn.BatchNorm2d):
    def forward(self, x):
        return x if x.shape[0] == 1 else super().forward(x)


class DropsItsBias(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, None if x.shape[0] == 1 else self.bias)


class Transposes(nn.Conv2d):
    def forward(self, x):
        return (F.conv_transpose2d if len(x) == 1 else F.conv2d)(x, self.weight, self.bias)


class HasAnotherEps(nn.BatchNorm2d):
    def forward(self, x):
        arrays = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *arrays, eps=1.0 if len(x) == 1 else self.eps)


@pytest.mark.parametrize("kind", [SkipsOneSample, DropsItsBias, Transposes, HasAnotherEps])
def test_a_subclass_that_branches(kind):
    part = {"norm": kind(4)} if issubclass(kind, nn.BatchNorm2d) else {"conv": kind(4, 4, 1)}
    model = bt.fold(trained(Net(**part)), X)
    assert bt.report(model) == []
    parted(lambda: model(X[:1]))


class HasASwitch(nn.BatchNorm2d):
    def __init__(self, features):
        super().__init__(features)
        self.negates = False

    def forward(self, x):
        return -super().forward(x) if self.negates else super().forward(x)


def test_a_subclass_whose_attribute_changes():
    model = trained(Net(norm=HasASwitch(4)))
    want = -model(X)
    bt.fold(model, X).norm.negates = True
    same(model(X), want)


def swallowing(m, x):
    try:
        return m.norm(m.conv(x).relu() if len(x) == 1 else m.conv(x))
    except Exception:
        return x


@pytest.mark.parametrize("how", ["eager", "compiled", "nested"])
def test_a_handler_that_swallows_the_error(how):
    model = trained(Net(swallowing))
    if how == "nested":
        model = nn.Sequential(model, bt.fold(trained(Net()), X)).eval()
    want = model(X)
    bt.fold(model, X)
    run = torch.compile(model, backend="eager") if how == "compiled" else model
    parted(lambda: run(X[:1]))
    same(run(X), want)


def test_a_handler_for_the_stock_error_still_gets_it():
    model = bt.fold(trained(Net(lambda m, x: swallowing(m, x))), X)
    same(model(X[0]), X[0])


def test_another_rank():
    model = bt.fold(trained(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), X[0, 0])
    parted(lambda: model(X[0]))
    parted(lambda: model(torch.ones(2, 5, 4)))
    model = trained(nn.Sequential(nn.Linear(4, 4), bt.BatchNorm1d(4, axis=-1)))
    want = model(X[0])
    same(bt.fold(model, X[0, 0])(X[0]), want)


def test_other_channels_before_a_flatten():
    model = bt.fold(trained(nn.Sequential(nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 2))), X)
    parted(lambda: model(X.view(2, 8, 2, 4)))


CHANGES = {
    "a hook": lambda m: m.conv.register_forward_hook(lambda layer, x, y: y.sum() and None),
    "a weight": lambda m: setattr(m.conv, "weight", nn.Parameter(torch.ones(4, 4, 1, 1))),
    "no bias": lambda m: setattr(m.conv, "bias", None),
    "a write": lambda m: setattr(m.conv.weight, "data", torch.ones(4, 4, 1, 1)),
    "an initializer": lambda m: nn.init.ones_(m.norm.weight),
    "a mean": lambda m: setattr(m.norm, "running_mean", torch.ones(4)),
    "a gamma": lambda m: setattr(m.norm, "weight", nn.Parameter(torch.ones(4))),
    "an eps": lambda m: setattr(m.norm, "eps", 1.0),
    "a norm": lambda m: setattr(m, "norm", nn.Identity()),
    "a layer": lambda m: setattr(m, "conv", nn.Conv2d(4, 4, 1)),
    "a fusion": lambda m: nn.utils.fuse_conv_bn_eval(m.conv, m.norm),
}


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, NormAct, bt.BatchNorm2d])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change(change, norm):
    model = bt.fold(trained(Net(norm=norm(4))), X)
    parted(lambda: (CHANGES[change](model), model(X))[1])


def test_padding_that_is_added_later():
    model = bt.fold(trained(nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3))), X)
    model[1].padding = 1, 1
    parted(lambda: model(X))


def test_training_mode():
    model = bt.fold(trained(Net()), X).train()
    parted(lambda: model(X), match="cannot train")
    assert model.eval()(X).shape == X.shape


# Each step takes the model and the values so far, and gives one more value.
STEPS = [
    *[lambda m, v: m.first(v[-1]), lambda m, v: m.norm(v[-1]), lambda m, v: m.last(v[-1])] * 2,
    lambda m, v: m.before(v[-1]),
    lambda m, v: v[-1].relu_(),
    lambda m, v: v[-1] + v[0],
    lambda m, v: 2 - v[-1],
    lambda m, v: v[max(len(v) - 2, 0)],
    lambda m, v: v[max(len(v) - 3, 0)],
    lambda m, v: v[-1].flatten(2).view(v[-1].shape),
    lambda m, v: v[-1].reshape(-1, 4, 2, v[-1].shape[-1]),
    lambda m, v: v[-1].reshape(4, 2, 4, 4).reshape(2, 4, 4, 4),
    lambda m, v: v[-1].transpose(1, 2),
    lambda m, v: v[-1][:, :, 1:],
    lambda m, v: v[-1][:, [3, 2, 1, 0]],
    lambda m, v: v[-1][0],
    lambda m, v: v[-1].contiguous(memory_format=torch.channels_last),
    lambda m, v: torch.cat([v[-1], v[-1]]),
    lambda m, v: F.dropout(v[-1], 0.0),
    lambda m, v: F.dropout(v[-1], 1.0),
    lambda m, v: v[0].view_as(v[-1]),
    lambda m, v: v[0].mul_(2),
    lambda m, v: (v[0].mul_(2), v[-1])[1],
    lambda m, v: v[-1] if v[-1].mean() > 0 else v[0],
    lambda m, v: F.conv2d(v[-1], m.first.weight, m.first.bias, padding=1),
    lambda m, v: F.conv2d(v[-1], m.last.weight, m.last.bias, padding=1),
    lambda m, v: F.conv2d(v[-1], m.first.weight),
    lambda m, v: F.batch_norm(v[-1], m.norm.running_mean, m.norm.running_var),
    lambda m, v: F.batch_norm(
        v[-1], m.norm.running_mean, m.norm.running_var, m.norm.weight, m.norm.bias
    ),
    lambda m, v: v[-1] * m.norm.weight,
    lambda m, v: m.first.forward(v[-1]),
    lambda m, v: m.norm(input=v[-1]) if type(m.norm) is nn.BatchNorm2d else v[-1],
]
USUAL = [6, 2, 0, 1]


class Program(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.before, self.last = nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
        kind = chance.choice([nn.Conv2d, nn.ConvTranspose2d, DropsItsBias])
        self.first = kind(4, 4, 1, bias=chance.random() < 0.5)
        self.norm = chance.choice([nn.BatchNorm2d, NormAct, SkipsOneSample, bt.BatchNorm2d])(4)

    def forward(self, x, steps):
        values = [x.clone()]
        for step in steps:
            values.append(STEPS[step](self, values))
        return values[-1]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(8, 200))]
)
@torch.no_grad()
def test_random_programs(seed):
    chance, outcomes = random.Random(seed), set()
    torch.manual_seed(seed)
    stock = trained(Program(chance))
    model = bt.fold(copy.deepcopy(stock), X, USUAL)
    assert bt.report(model) == []
    for _ in range(150):
        steps = list(USUAL)
        for _ in range(chance.randint(1, 3)):
            at = chance.randint(0, len(steps))
            steps[at : at + chance.randint(0, 1)] = chance.choices(
                range(len(STEPS)), k=chance.randint(0, 2)
            )
        x = chance.choice([X, X, X[:1], X.mT])
        try:
            want = stock(x, steps)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            with pytest.raises((bnorm.Error, RuntimeError, ValueError, IndexError, AssertionError)):
                model(x, steps)
            continue
        try:
            got = model(x, steps)
        except bnorm.Error:
            outcomes.add("raised")
        else:
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, msg=str(steps))
            outcomes.add("agreed")
    assert outcomes == {"raised", "agreed"}
