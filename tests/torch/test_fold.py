import copy
import io

import pytest
import torch
import torch.nn.functional as F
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
    model = bt.fuse(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), network()), recompute=True)
    assert len(folded(model, X[:, :3])) == 1
    torch.save(model, file := io.BytesIO())
    assert b"bnorm." not in file.getvalue()
    same(torch.export.export(model, (X[:, :3],)).module()(X[:, :3]), model(X[:, :3]))


@pytest.mark.pretrained
def test_a_pretrained_resnet():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    want = model(pixel_values=(x := torch.randn(1, 3, 64, 64))).logits
    assert_close(bt.fold(model, pixel_values=x)(x).logits, want, rtol=1e-3, atol=1e-3)
    assert bt.report(model) == []


class Doubled(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * 2


class Standardized(nn.Conv2d):
    def forward(self, x):
        weight = self.weight - self.weight.mean((1, 2, 3), True)
        return F.conv2d(x, weight / (weight.std((1, 2, 3), keepdim=True) + 1e-6), self.bias)


class Clamped(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(-300, 300)


class Adapted(nn.Conv2d):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.change = nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x):
        return super().forward(x) + F.conv2d(x, self.change)


class IgnoresItsBias(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


class Switched(nn.Conv2d):
    activates = False

    def forward(self, x):
        y = super().forward(x)
        return y.relu() if self.activates else y


class Padded(nn.Conv2d):
    """As timm's Conv2dSame."""

    def forward(self, x):
        if (margin := self.weight.shape[-1] // 2) > 0:
            x = F.pad(x, [margin] * 4)
        return F.conv2d(x, self.weight, self.bias)


class ByHand(nn.Module):
    """As PyTorch Geometric's Linear, or with `flipped` as GPT-2's."""

    def __init__(self, flipped):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), None
        self.order = (0, 1) if flipped else (1, 0)

    def forward(self, x):
        y = x @ self.weight.permute(self.order)
        return y if self.bias is None else y + self.bias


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
        (Net(conv=Standardized(4, 4, 3)), "Standardized before it adds behaviour"),
        (Net(conv=Clamped(4, 4, 1)), "Clamped before it adds behaviour"),
        (Net(conv=Adapted(4, 4, 1)), "Adapted before it adds behaviour"),
        (Net(conv=IgnoresItsBias(4, 4, 1, bias=False)), "adds behaviour"),
        (Net(conv=Switched(4, 4, 1)), "has a branch"),
        (Net(lambda m, x: m.norm(m.conv(x).view(4, 4, 2, 4))), "does not come straight"),
        (Net(lambda m, x: m.norm(m.conv(x).flatten(1)), norm=nn.BatchNorm1d(64)), "channel axis"),
        (
            Net(lambda m, x: m.norm(m.conv(x).view(-1, 4)), nn.Conv2d(4, 4, 4), nn.BatchNorm1d(4)),
            "does not come straight",
        ),
        (Net(lambda m, x: m.conv(m.norm(x)), nn.Conv2d(4, 4, 3, padding=1)), "pads with zeros"),
        (Net(lambda m, x: m.conv(m.norm(x)), nn.Conv2d(4, 4, 3, padding="same")), "with zeros"),
        (Net(lambda m, x: m.conv(m.norm(x)), nn.ConvTranspose2d(4, 4, 3)), "not come straight"),
        (Net(lambda m, x: m.conv(m.norm(x)), Padded(4, 4, 3)), "after it is a subclass"),
        (Net(lambda m, x: m.conv(z := m.norm(x)) + z), "its own output has a second user"),
        (Net(lambda m, x: m.conv(m.norm(x)), nn.Linear(4, 4)), "input features"),
        (Net(lambda m, x: m.conv(m.norm(x)), norm=NormAct(4)), "does not come straight"),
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


def tokens(m, x):
    """As LeViT."""
    x = m.conv(x)
    return m.norm(x.flatten(0, 2)).reshape_as(x)


def by_sizes(m, x):
    y = m.conv(x)
    n, c, h, w = y.shape
    rows = y.view(n, c, h * w)
    return m.norm(rows).view(y.shape)


@pytest.mark.parametrize(
    "model",
    [
        Net(conv=Doubled(4, 4, 1)),
        Net(conv=Padded(4, 4, 3, bias=False)),
        Net(tokens, ByHand(flipped=False), nn.BatchNorm1d(4)),
        Net(tokens, ByHand(flipped=True), nn.BatchNorm1d(4)),
        Net(tokens, nn.Linear(4, 4), nn.BatchNorm1d(4)),
        Net(lambda m, x: m.norm(m.conv(x).view(-1, 4)), nn.Linear(4, 4), nn.BatchNorm1d(4)),
        Net(by_sizes, norm=nn.BatchNorm1d(4)),
        nn.Sequential(nn.Conv2d(4, 6, 4), nn.Flatten(), nn.BatchNorm1d(6)),
        nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 6, 3, groups=2, bias=False)),
        nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect")),
        nn.Sequential(nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(0), nn.Linear(64, 3)),
        nn.Sequential(bt.BatchNorm2d(4, axis=-1, fix_gamma=True), nn.Linear(4, 3)),
        nn.Sequential(DetrFrozenBatchNorm2d(4), nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6)),
    ],
    ids=range(13),
)
def test_through_reshapes_and_into_other_layers(model):
    want = trained(model)(other := torch.randn(3, 4, 4, 4))
    assert bt.report(bt.fold(model, X)) == []
    same(model(other), want)


def test_a_reshape_that_relies_on_the_order_of_memory():
    model = Net(lambda m, x: m.conv(m.norm(x.mT).view(2, -1)), nn.Linear(64, 3))
    (reason,) = folded(model)
    assert "order of memory" in reason


def test_a_far_mean_stays_out_of_the_next_layer():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    model[0].running_mean += 1e4
    assert "lose digits" in str(bt.report(bt.fold(model, torch.randn(2, 4) + 1e4)))


def test_the_report_counts_and_a_state_dict_reloads():
    def build():
        return nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), network()).eval()

    x = X[:, :3]
    served = bt.fold(trained(build()), x)
    assert str(bt.report(served)).endswith("\n6 folded, 1 left")
    assert bt.report(served).folded[0] == "2.1"
    again = bt.fold(build(), x)
    again.load_state_dict(served.state_dict())
    assert_close(again(x), served(x), rtol=0, atol=0)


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
