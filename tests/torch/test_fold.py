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
from bnorm.torch.guards import merging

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
    same(bt.revert(model)(x), want)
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
    model[0].train()
    same(model(X), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_types_and_layouts_stay(dtype):
    model = trained(nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)))
    bt.revert(bt.fold(model.to(dtype, memory_format=torch.channels_last), X.to(dtype)))
    assert (model[0].weight.dtype, model[0].bias.dtype, type(model[1])) == (
        dtype,
        dtype,
        nn.Identity,
    )
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_fused_model_comes_out_stock_once_it_is_reverted():
    model = bt.fuse(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), network()), recompute=True)
    assert len(folded(model, X[:, :3])) == 1
    torch.save(bt.revert(model), file := io.BytesIO())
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


class Casts(nn.Conv2d):
    def forward(self, x):
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.conv2d(x, self.weight.type_as(x), bias)


class Crops(nn.Conv2d):
    """As a causal convolution."""

    def forward(self, x):
        return super().forward(x)[:, :, :-2]


class HoldsItsNorm(nn.Conv2d):
    """As detectron2's."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.norm = nn.BatchNorm2d(self.out_channels)

    def forward(self, x):
        return self.norm(F.conv2d(x, self.weight, self.bias)).relu()


class OwnLinear(nn.Module):
    """As PyTorch Geometric's."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), None

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class ByHand(OwnLinear):
    def forward(self, x):
        return x @ self.weight.T + (0 if self.bias is None else self.bias)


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


def require_tensor(x):
    assert isinstance(x, torch.Tensor)
    return x


def tokens(m, x):
    """As LeViT."""
    x = m.conv(x)
    return m.norm(x.flatten(0, 2)).reshape_as(x)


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
        (Net(conv=Standardized(4, 4, 3)), "Standardized before it does arithmetic"),
        (Net(conv=Clamped(4, 4, 1)), "Clamped before it does arithmetic"),
        (Net(conv=Adapted(4, 4, 1)), "Adapted before it does arithmetic"),
        (Net(conv=IgnoresItsBias(4, 4, 1, bias=False)), "in another way"),
        (Net(conv=Doubled(4, 4, 1)), "Doubled before it does arithmetic"),
        (Net(tokens, ByHand(), nn.BatchNorm1d(4)), "ByHand before it does arithmetic"),
        (Net(lambda m, x: m.norm(m.conv(x)) * len(m.norm.running_mean)), "in another way"),
        (Net(lambda m, x: m.norm(require_tensor(m.conv(x)))), "in another way"),
        (Net(lambda m, x: m.norm(m.conv(x)[:, [1, 0, 2, 3]])), "does not come straight"),
        (Net(lambda m, x: m.norm(m.conv(x).view(4, 4, 2, 4))), "does not come straight"),
        (Net(lambda m, x: m.norm(m.conv(x).flatten(1)), norm=nn.BatchNorm1d(64)), "channel axis"),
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


def by_sizes(m, x):
    y = m.conv(x)
    n, c, h, w = y.shape
    rows = y.view(n, c, h * w)
    return m.norm(rows).view(y.shape)


@pytest.mark.parametrize(
    "model",
    [
        Net(conv=Switched(4, 4, 1)),
        Net(conv=Casts(4, 4, 1)),
        Net(conv=Casts(4, 4, 1, bias=False)),
        Net(conv=Crops(4, 4, 3, padding=2)),
        Net(lambda m, x: m.norm(m.conv(x)[..., 1:]).view(len(x), -1)),
        Net(lambda m, x: m.conv(x), HoldsItsNorm(4, 4, 1), nn.Identity()),
        Net(lambda m, x: m.norm(m.conv(x).view(-1, 4)), nn.Conv2d(4, 4, 4), nn.BatchNorm1d(4)),
        nn.Sequential(Clamped(4, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)),
        nn.Sequential(IgnoresItsBias(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)),
        Net(conv=Padded(4, 4, 3, bias=False)),
        Net(tokens, OwnLinear(), nn.BatchNorm1d(4)),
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
    calls = iter([1] if fault == "fails" else [1] * 9)
    model = bt.fuse(Net(lambda m, x: next(calls) * m.norm(m.conv(x))))
    model.norm.running_mean += 1
    before = copy.deepcopy(model.train(fault == "training").state_dict())
    if fault == "different":
        monkeypatch.setattr(merging, "merged", lambda pair, arrays, *old: old)
    with pytest.raises(
        bnorm.Error, match="training mode" if fault == "training" else "left as it was"
    ):
        bt.fold(model, X)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (type(model.norm), model.norm._bnorm_record is None) == (bt.BatchNorm2d, False)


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


@pytest.mark.parametrize(
    "exclude", ["1.*", ["1.norm", "none"], lambda name, layer: name == "1.norm"]
)
def test_exclude(exclude):
    model = trained(nn.Sequential(Net(), Net()))
    want = model[1].conv(X)
    (entry,) = bt.report(bt.fold(model, X, exclude=exclude))
    assert (entry.name, entry.reason) == ("1.norm", "it was not folded, as it is excluded")
    same(model[1].conv(X), want)
    assert bt.report(bt.fold(model, X)).folded == ("0.norm", "1.norm")


def test_an_exclude_that_matches_nothing():
    with pytest.raises(bnorm.Error, match="exclude='conv' matches no BatchNorm"):
        bt.fold(Net().eval(), X, exclude="conv")


def test_denormal_outputs():
    model = Net(conv=nn.Conv2d(4, 4, 1, bias=False)).eval()
    model.norm.running_var.fill_(0.3)
    assert bt.report(bt.fold(model, X * 1e-43)) == []


def test_a_forward_that_counts_its_calls():
    model = trained(Net(lambda m, x: m.norm(m.conv(x)) * m.calls.add_(1)))
    model.register_buffer("calls", torch.tensor(0))
    assert (bt.report(bt.fold(model, X)), model.calls) == ([], 0)


def test_under_inference_mode():
    model = trained(Net())
    with torch.inference_mode():
        bt.fold(model, X)
    model.load_state_dict(model.state_dict())
    assert model(X).requires_grad
