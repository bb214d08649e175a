import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import NormAct, network, same

import bnorm
import bnorm.torch as bt

BATCHES = [torch.tensor([[0.0], [2]]), torch.tensor([[4.0], [6], [8], [10]])]


def statistics(layer):
    return layer.running_mean.item(), layer.running_var.item()


@pytest.mark.parametrize(
    "prepare", [lambda model: model, bt.convert, nn.Module.eval, torch.compile]
)
@pytest.mark.parametrize(
    ("wrap", "call"),
    [
        (lambda x: x, None),
        (lambda x: (x, "target"), None),
        (lambda x: {"input": x}, None),
        (lambda x: ("name", x), lambda model, batch: model(batch[1])),
    ],
)
def test_the_pooled_statistics(prepare, wrap, call):
    inner = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(1, momentum=0.3))
    model = prepare(inner)
    modes = [each.training for each in model.modules()]
    assert bt.recalibrate(model, map(wrap, BATCHES), call) is model
    assert statistics(inner[1]) == pytest.approx((5, 14))
    assert ([each.training for each in model.modules()], inner[1].momentum) == (modes, 0.3)


def test_options_masks_and_a_far_mean():
    layer = bt.BatchNorm1d(
        1, convention="keras", axis=-1, ghost=2, renorm=(2, 1), dtype=torch.float64
    )
    batches = [{"input": x.double() + 1e9, "mask": x[:, 0] < 9} for x in BATCHES]
    assert statistics(bt.recalibrate(layer, batches)) == pytest.approx((1e9 + 4, 8), rel=1e-12)
    assert (layer.ghost, layer.renorm) == (2, (2, 1))


def test_frozen_and_uncalled_layers_are_left():
    model = nn.Sequential(
        bt.BatchNorm1d(1, frozen=True), nn.BatchNorm1d(1).eval(), nn.BatchNorm1d(1)
    )
    model[0].unused = nn.BatchNorm1d(1)
    bt.recalibrate(model, BATCHES)
    assert [statistics(each) for each in (model[0], model[0].unused, model[1])] == [(0, 1)] * 3
    assert statistics(model[2]) == pytest.approx((5, 14), rel=1e-4)


def test_a_fused_network_gets_what_one_batch_would_give():
    stock, x = nn.Sequential(network()[:5], NormAct(16)), torch.randn(6, 3, 8, 8)
    fused = bt.recalibrate(bt.fuse(copy.deepcopy(stock)), [x])
    for module in stock.modules():
        module.momentum = 1.0
    stock(x)
    same(*([v for k, v in m.state_dict().items() if "running" in k] for m in (fused, stock)))


@pytest.mark.parametrize(
    ("batches", "kind"),
    [
        ([BATCHES[0], torch.ones(2, 5)], RuntimeError),
        ([BATCHES[0], BATCHES[1] / 0], bnorm.Error),
        ([], bnorm.Error),
        (BATCHES[1], TypeError),
    ],
)
def test_after_an_error_the_model_is_as_it_was(batches, kind):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(), nn.Linear(1, 1)).eval()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(kind):
        bt.recalibrate(model, batches)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(each.training or each._forward_pre_hooks for each in model.modules())


class Split(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(1)
        self.other = nn.BatchNorm1d(1)

    def forward(self, x):
        first, second = x.chunk(2)
        return torch.cat([super().forward(first), self.other(second)])


class Transposed(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class OursTransposed(bt.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Narrowed(nn.BatchNorm1d):
    def forward(self, x):
        stored = self.running_mean[self.chosen], self.running_var[self.chosen]
        return nn.functional.batch_norm(x, *stored, training=self.training)


class OwnMoments(nn.BatchNorm1d):
    def forward(self, x):
        self.running_mean.lerp_((x * self.gain).mean(0), self.momentum)
        return x


TAKEN = pytest.mark.parametrize("take", [lambda model: model, bt.fuse])


@TAKEN
def test_a_subclass_that_splits_its_batch(take):
    layer = bt.recalibrate(take(Split()), [torch.tensor([[0.0], [2], [10], [12]])])
    assert (statistics(layer), statistics(layer.other)) == ((1, 2), (11, 2))


@TAKEN
@pytest.mark.parametrize("kind", [Transposed, OursTransposed])
def test_a_subclass_that_transposes(take, kind):
    x = torch.randn(5, 3, 3) + torch.arange(3)
    same(bt.recalibrate(take(kind(3)), [x]).running_mean, x.mean((0, 1)))


@TAKEN
@pytest.mark.parametrize("chosen", [slice(1, 3), torch.tensor([False, True, True])])
def test_a_subclass_that_runs_some_channels(take, chosen):
    layer, x = take(Narrowed(3)), torch.tensor([[0.0, 4], [2, 8]])
    layer.chosen = chosen
    bt.recalibrate(layer, [x])
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 1, 6], [1, 2, 8])


def test_a_subclass_that_takes_its_own_moments():
    (layer := OwnMoments(1)).gain = 1
    assert statistics(bt.recalibrate(layer, BATCHES)) == pytest.approx((5, 14))
    layer.gain = 2
    with pytest.raises(bnorm.Error, match="something other than its argument"):
        bt.recalibrate(layer, BATCHES)
    assert statistics(layer) == pytest.approx((5, 14))


def test_buffers_that_are_none_and_a_loader_without_a_length():
    class Loader(list):
        def __len__(self):
            raise NotImplementedError

    model = nn.Sequential(nn.SyncBatchNorm(1), nn.BatchNorm1d(1))
    model[1].running_mean = model[1].running_var = None
    assert statistics(bt.recalibrate(model, Loader(BATCHES))[0]) == pytest.approx((5, 14))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_no_other_buffer_changes():
    quantizer = torch.ao.quantization.default_per_channel_weight_fake_quant(ch_axis=1)
    model = nn.Sequential(quantizer, nn.BatchNorm1d(1))
    before = copy.deepcopy(quantizer.state_dict())
    with pytest.raises(RuntimeError):
        bt.recalibrate(model, [BATCHES[0], torch.ones(2, 5)])
    bt.recalibrate(model, BATCHES)
    assert_close(quantizer.state_dict(), before, rtol=0, atol=0)
