"""`no_update`, `masked` and `accumulate`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchscript
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as conformer
from twins import NormAct, same

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing")

X = torch.linspace(-2, 9, 6 * 3 * 4 * 5).sin().reshape(6, 3, 4, 5) + torch.arange(6.0).view(
    6, 1, 1, 1
)
MASK = torch.arange(6 * 4 * 5).reshape(6, 4, 5) % 7 > 1
KINDS = pytest.mark.parametrize("take", [lambda model: model, bt.convert, bt.fuse])


def build(momentum=0.1):
    torch.manual_seed(0)
    first = nn.BatchNorm2d(3, momentum=momentum)
    return nn.Sequential(first, nn.ReLU(), nn.Conv2d(3, 4, 1, bias=False), NormAct(4))


def step(model, run=None, x=X):
    x = x.clone().requires_grad_()
    y = (run or model)(x)
    return [y, *torch.autograd.grad((y * y.detach().cos()).sum(), [x, *model.parameters()])]


def buffers(model):
    return [each.clone() for each in model.buffers()]


def packed(model, x, mask=MASK):
    """Only the true positions go through the model, whose layers all work on each by itself."""
    rows = model(x.movedim(1, -1)[mask][..., None, None])[..., 0, 0]
    return rows.new_zeros(*mask.shape, rows.shape[1]).index_put((mask,), rows).movedim(-1, 1)


@KINDS
def test_no_update(take):
    model, stock = take(build()), build()
    before = buffers(model)
    with bt.no_update(model):
        same(step(model), step(stock))
    assert_close(buffers(model), before, rtol=0, atol=0)
    model(X)
    same(buffers(model), buffers(stock))


@KINDS
@pytest.mark.parametrize("training", [True, False])
def test_masked(take, training):
    model, stock = take(build()).train(training), build().train(training)
    with bt.masked(model, MASK):
        got = step(model, x=X.masked_fill(~MASK[:, None], torch.nan))
    same(got, step(stock, lambda x: packed(stock, x)))
    same(buffers(model), buffers(stock))


@KINDS
@pytest.mark.parametrize("momentum", [0.3, None])
def test_accumulate(take, momentum):
    model, stock, parts = take(build(momentum)), build(momentum), X.split([1, 2, 3])
    model(X * 2), stock(X * 2)
    before, inputs = buffers(model), []
    with (
        model[3].register_forward_pre_hook(lambda m, args: inputs.append(args[0] + 0)),
        bt.accumulate(model),
    ):
        for part in parts:
            same(step(model, x=part), step(copy.deepcopy(stock), x=part))
        assert_close(buffers(model), before, rtol=0, atol=0)
    stock[0](X), stock[3](torch.cat(inputs))
    same(buffers(model), buffers(stock))


def test_accumulate_follows_a_layers_own_rules():
    options = {"convention": "keras", "axis": -1, "ghost": 2, "dtype": torch.float64}
    layer, twin = (bt.BatchNorm2d(5, **options) for _ in "ab")
    with bt.accumulate(layer):
        layer(X[:2].double() + 1e9), layer(X[2:].double() + 1e9)
    twin(X.double() + 1e9)
    assert_close(buffers(layer), buffers(twin), rtol=1e-6, atol=0)
    with bt.accumulate(layer):
        layer(X.double()), layer(X.double() / 0)
    assert_close(buffers(layer), buffers(twin), rtol=1e-6, atol=0)


def test_a_block_that_raises_stores_nothing():
    before = buffers(model := build())
    with pytest.raises(ValueError, match="4D"), bt.accumulate(model):
        model(model(X)[0])
    assert_close(buffers(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("order", [(bt.no_update, bt.accumulate), (bt.accumulate, bt.no_update)])
def test_no_update_wins_in_either_order(order):
    before = buffers(model := build())
    with order[0](model), order[1](model), bt.masked(model, MASK):
        model(X)
    assert_close(buffers(model), before, rtol=0, atol=0)


def test_they_nest():
    model, stock = build(), build()
    with bt.accumulate(model):
        with bt.accumulate(model[0]), bt.masked(model, ~MASK[:3]), bt.masked(model, MASK[:3]):
            model(X[:3])
        with contextlib.suppress(KeyError), bt.accumulate(model):
            raise KeyError(model(X * 9))
        with bt.no_update(model):
            model(X * 5)
        with bt.masked(model, lambda name, x: MASK[3:] if name == "0" else None):
            model(X[3:])
    packed(stock, X)
    same(buffers(model[0]), buffers(stock[0]))


BLOCKS = {
    "no_update": bt.no_update,
    "masked": lambda model: bt.masked(model, MASK),
    "accumulate": bt.accumulate,
}
EACH = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


@EACH
@KINDS
def test_no_trace_is_left(block, take):
    model = take(build())
    parametrizations.weight_norm(model[0], dim=None)
    before = [(type(each), dict(vars(each))) for each in model.modules()]
    with block(model):
        model(X)
        copies = copy.deepcopy(model[3]), pickle.loads(pickle.dumps(model[3]))
        with pytest.raises(bnorm.Error, match="outside the block"):
            bt.fuse(model)
    for module, (kind, attributes) in zip(model.modules(), before, strict=True):
        assert type(module) is kind
        assert vars(module).keys() == attributes.keys()
        assert all(
            vars(module)[name] == value for name, value in attributes.items() if "bnorm" in name
        )
    for other in copies:
        count = int(other.num_batches_tracked)
        other(torch.ones(2, 4, 1, 1))
        assert (type(other), other.num_batches_tracked) == (type(model[3]), count + 1)


def test_blocks_that_end_in_another_order():
    first, second = bt.no_update(model := build()), bt.masked(model, MASK)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not model(X)[~MASK[:, None].expand(-1, 4, -1, -1)].any()
    second.__exit__(None, None, None)
    assert (type(model[0]), type(model[3]), model[0].num_batches_tracked) == (
        nn.BatchNorm2d,
        NormAct,
        1,
    )


def backward_through(model, y):
    (y * y.detach().cos()).sum().backward()
    return [each.grad for each in model.parameters()]


@EACH
@pytest.mark.parametrize("take", [lambda model: model, bt.fuse])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("when", ["inside", "after", "nested", "before"])
def test_with_checkpointing(block, take, reentrant, when):
    model, plain, x = take(build()), build(), X.clone().requires_grad_()

    def run(x, inner=model):
        return checkpoint(inner, x, use_reentrant=reentrant)

    if when == "before":
        y, want = run(x), backward_through(plain, plain(x))
        with block(model):
            same(backward_through(model, y), want)
        return
    with block(plain):
        want = backward_through(plain, plain(x))
    with block(model):
        y = run(x, run) if when == "nested" else run(x)
        if when == "inside":
            got = backward_through(model, y)
    same(got if when == "inside" else backward_through(model, y), want)
    assert type(model[3]).__mro__[1:] == type(take(build())[3]).__mro__[1:]
    if block is not BLOCKS["masked"]:  # PyTorch's layers update in each forward of a checkpoint.
        same(buffers(model), buffers(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_forward_gets_the_first_ones_masks(reentrant):
    model, plain, masks, x = build(), build(), [MASK], X.clone().requires_grad_()
    with bt.masked(model, lambda name, x: masks[-1]):
        first = checkpoint(model, x, use_reentrant=reentrant)
        masks.append(~MASK)
        second = checkpoint(model, x, use_reentrant=reentrant)
        with torch.no_grad():
            checkpoint(model, x, use_reentrant=reentrant)
    want = backward_through(plain, packed(plain, x) + packed(plain, x, ~MASK))
    same(backward_through(model, first + second), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint(reentrant):
    def twice(model, x):
        with bt.masked(model, MASK):
            y = model(x)
        return y + model(x)

    model, plain, x = build(), build(), X.clone().requires_grad_()
    got = backward_through(model, checkpoint(twice, model, x, use_reentrant=reentrant))
    same(got, backward_through(plain, twice(plain, x)))


def test_a_checkpoint_of_an_unknown_kind_is_refused():
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return model(x)

    with (
        pytest.raises(bnorm.Error, match="this kind of checkpoint"),
        bt.no_update(model := build()),
    ):
        Reversible.apply(X.clone().requires_grad_())


@pytest.mark.parametrize("take", [lambda model: model, bt.convert])
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_model_that_was_compiled_before(take):
    torch.compiler.reset()
    model, plain = take(build()), build()
    compiled = torch.compile(model, backend="eager")
    for block in contextlib.nullcontext, *BLOCKS.values(), contextlib.nullcontext:
        with block(model), block(plain):
            same(compiled(X), plain(X))
        same(buffers(model), buffers(plain))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["script", "trace", "export", "lazy", "replaced"])
@EACH
def test_a_layer_out_of_reach_is_an_error_on_entry(block, how):
    layer = nn.LazyBatchNorm2d() if how == "lazy" else nn.BatchNorm2d(3)
    if how == "replaced":
        layer.forward = layer.forward
    elif how == "export":
        layer = torch.export.export(layer, (X,)).module()
    elif how != "lazy":
        layer = torchscript.script(layer) if how == "script" else torchscript.trace(layer, X)
    model = nn.Sequential(nn.BatchNorm2d(3), layer)
    with pytest.raises(bnorm.Error, match="cannot reach '1'"):
        block(model).__enter__()
    assert type(model[0]) is nn.BatchNorm2d


class OwnMoments(nn.BatchNorm2d):
    def forward(self, x):
        self.running_mean.lerp_(x.mean((0, 2, 3)), 0.1)
        return x - x.mean((0, 2, 3), keepdim=True)


class Repeats(nn.BatchNorm2d):
    def forward(self, x):
        mean, var = self.running_mean.repeat(2), self.running_var.repeat(2)
        y = F.batch_norm(x.view(-1, 6, *x.shape[2:]), mean, var, training=True)
        self.running_mean.copy_(mean.view(2, 3).mean(0))
        return y.view_as(x)


@pytest.mark.parametrize("kind", [OwnMoments, Repeats])
def test_a_subclass_that_a_block_cannot_serve(kind):
    with bt.no_update(layer := kind(3)):
        layer(X)
    for name in "masked", "accumulate":
        with pytest.raises(bnorm.Error, match=r"mask|accumulate"), BLOCKS[name](layer):
            layer(X)
    assert not layer.running_mean.any()


@pytest.mark.parametrize(
    ("mask", "said"),
    [(MASK[:, 1:], "lambda name, x"), (MASK.long(), "booleans"), (MASK.numpy(), "pass a tensor")],
)
def test_a_bad_mask(mask, said):
    before = buffers(model := build())
    with pytest.raises(bnorm.Error, match=said), bt.masked(model, mask):
        model(X)
    assert_close(buffers(model), before, rtol=0, atol=0)


def test_masked_in_the_call_of_a_tool():
    def call(model, x):
        with bt.masked(model, MASK):
            return model(x)

    model, x = build(), X.masked_fill(~MASK[:, None], 1e3)
    bt.recalibrate(model, [x], call, exact=True)
    want = bt.recalibrate(build(), [X.movedim(1, -1)[MASK][..., None, None]], exact=True)
    same(buffers(model), buffers(want))
    assert bt.diagnose(model, [x, x], call).findings == []
    with bt.masked(other := build(), MASK):
        same(buffers(bt.recalibrate(other, [x], exact=True)), buffers(want))


def test_a_speech_models_convolution_module_against_packing():
    config = hf.Wav2Vec2ConformerConfig(
        hidden_size=8, conformer_conv_dropout=0.0, conv_depthwise_kernel_size=5
    )
    model = conformer.Wav2Vec2ConformerConvolutionModule(config).double()
    twin, x = copy.deepcopy(model), torch.randn(3, 12, 8, dtype=torch.float64)
    mask = torch.arange(12) < torch.tensor([12, 7, 3])[:, None]
    norm = twin.batch_norm

    def by_packing(z):
        rows = nn.BatchNorm1d.forward(norm, z.mT[mask])
        return torch.zeros_like(z.mT).index_put((mask,), rows).mT

    norm.forward = by_packing
    with bt.masked(model, mask):
        assert_close(step(model, x=x), step(twin, x=x))
    assert_close(buffers(model), buffers(twin))
