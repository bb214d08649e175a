import copy
import io

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import NormAct, network, same

import bnorm
import bnorm.torch as bt
from bnorm.torch.tools import folding

X = torch.linspace(-2, 3, 2 * 4 * 4 * 4).cos().reshape(2, 4, 4, 4)


def trained(model):
    for entry in bt.report(model):
        for values in model.get_submodule(entry.name).state_dict().values():
            if values.is_floating_point():
                values.uniform_(0.5, 1.5)
    return model.eval()


def folded(model, x=X):
    want = trained(model)(x)
    assert bt.fold(model, x) is model
    same(model(x), want)
    return [entry.reason for entry in bt.report(model)]


@pytest.mark.parametrize(
    ("before", "norm", "x"),
    [
        (nn.Conv2d(4, 6, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(6, eps=0.1), X),
        (nn.ConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d(6, affine=False), X),
        (nn.Conv1d(4, 6, 1), nn.SyncBatchNorm(6), X[0]),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), X[0, 0]),
        (nn.Linear(4, 6), bt.BatchNorm1d(6, axis=-1, activation="gelu", fix_gamma=True), X[0]),
        (type("Named", (nn.Conv2d,), {})(4, 6, 1), NormAct(6), X),
        (nn.Conv2d(4, 6, 1), DetrFrozenBatchNorm2d(6), X),
    ],
)
def test_each_kind_of_pair(before, norm, x):
    assert folded(nn.Sequential(before, norm), x) == []


def test_a_subclass_that_stays_keeps_its_options():
    model = bt.fuse(nn.Sequential(NormAct(4), nn.Conv2d(4, 6, 1), NormAct(6)))
    model[0].frozen = model[2].frozen = True
    assert len(folded(model)) == 1
    want = model(X)
    same(model.train()(X), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_types_and_layouts_stay(dtype):
    model = trained(nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)))
    bt.fold(model.to(dtype, memory_format=torch.channels_last), X.to(dtype))
    assert (model[0].weight.dtype, model[0].bias.dtype, type(model[1])) == (
        dtype,
        dtype,
        nn.Identity,
    )
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_fused_model_comes_out_stock():
    model = bt.fuse(nn.Sequential(nn.BatchNorm2d(3), network()), recompute=True)
    assert len(folded(model, X[:, :3])) == 1
    torch.save(model, file := io.BytesIO())
    assert b"bnorm." not in file.getvalue()
    same(torch.export.export(model, (X[:, :3],)).module()(X[:, :3]), model(X[:, :3]))


def test_a_pretrained_resnet():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    want = model(pixel_values=(x := torch.randn(1, 3, 64, 64))).logits
    assert_close(bt.fold(model, pixel_values=x)(x).logits, want, rtol=1e-3, atol=1e-3)
    assert bt.report(model) == []


class Doubled(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * 2


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 1


class Net(nn.Module):
    def __init__(self, path=lambda m, x: m.norm(m.conv(x)), conv=None, norm=None):
        super().__init__()
        self.conv, self.norm, self.path = (
            conv or nn.Conv2d(4, 4, 1),
            norm or nn.BatchNorm2d(4),
            path,
        )

    def forward(self, x):
        return self.path(self, x)


def tied():
    model = Net()
    model.other = nn.Conv2d(4, 4, 1)
    model.other.weight = model.conv.weight
    return model


def hooked():
    (model := Net()).conv.register_forward_hook(lambda *given: None)
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Net(lambda m, x: m.norm(z := m.conv(x)) + z), "second user"),
        (Net(lambda m, x: (m.norm(z := m.conv(x)), z)), "second user"),
        (Net(lambda m, x: m.norm(m.conv(x).relu_())), "second user"),
        (Net(lambda m, x: m.norm(setattr(m, "kept", m.conv(x)) or m.kept)), "second user"),
        (Net(lambda m, x: m.norm(m.conv(m.conv(x)))), "Conv2d before it is called twice"),
        (Net(lambda m, x: m.norm(m.norm(m.conv(x)))), "it is called twice"),
        (Net(lambda m, x: m.norm(m.conv(x) + 1)), "does not come straight"),
        (Net(lambda m, x: m.norm(m.conv(x)) + m.conv.weight.sum()), "used elsewhere"),
        (Net(lambda m, x: m.conv(x)), "not called"),
        (tied(), "tied"),
        (hooked(), "hooks"),
        (Net(conv=parametrizations.weight_norm(nn.Conv2d(4, 4, 1))), "parametrized"),
        (Net(conv=Doubled(4, 4, 1)), "Doubled before it is a subclass"),
        (Net(norm=Shifted(4)), "it is a subclass"),
        (Net(conv=nn.Linear(4, 4)), "not its channel axis"),
        (Net(lambda m, x: m.norm(m.conv(x[0])), norm=nn.BatchNorm1d(4)), "not its channel axis"),
        (Net(lambda m, x: m.norm(m.conv(x), x), norm=bt.BatchNorm2d(4)), "residual"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pairs_that_are_left(model, reason):
    (said,) = folded(model)
    assert reason in said


@pytest.mark.filterwarnings("ignore:bnorm fused nothing")
@pytest.mark.parametrize("fault", ["training", "different", "fails"])
def test_an_error_leaves_the_model_as_it_was(fault, monkeypatch):
    model = bt.fuse(Net(lambda m, x: m.norm(m.conv(x)) * (m.norm.eps if fault == "fails" else 1)))
    before = copy.deepcopy(trained(model).train(fault == "training").state_dict())
    if fault == "different":
        monkeypatch.setattr(folding, "_what_is_left", lambda *given: nn.Tanh())
    with pytest.raises(
        bnorm.Error, match="training mode" if fault == "training" else "left as it was"
    ):
        bt.fold(model, X)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (type(model.norm), model.norm._bnorm_record is None) == (bt.BatchNorm2d, False)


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
def test_a_pair_that_another_path_parts_is_left(kind):
    model = trained(kind())
    want = model(X, True)
    (reason,) = [entry.reason for entry in bt.report(bt.fold(model, X))]
    assert "on another path" in reason
    same(model(X, True), want)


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
def test_a_pair_that_every_path_keeps_together_is_folded(kind):
    model = trained(kind())
    want = model(X, True)
    assert bt.report(bt.fold(model, X)) == []
    same(model(X, True), want)


def test_a_layer_whose_fold_would_not_be_finite_is_left():
    model = trained(nn.Sequential(Net(), Net()))
    model[1].norm.running_var[0] = -1
    (entry,) = bt.report(bt.fold(model, X))
    assert (entry.name, "not be finite" in entry.reason) == ("1.norm", True)
    assert all(each.isfinite().all() for each in model.parameters())


def test_a_model_that_sorts_near_ties():
    model = trained(Net(lambda m, x: m.norm(m.conv(x)).flatten().argsort(stable=True)))
    x = 1 + 1e-6 * torch.randn(8, 4, 8, 8)
    before = model(x)
    assert bt.report(bt.fold(model, x)) == []
    assert (model(x) - before).abs().max() > 10
