import copy
import pickle

import pytest
import torch
from oracle import varied_oracle
from torch import nn
from torch.autograd import gradgradcheck
from torch.utils.checkpoint import checkpoint
from twins import COMPILERS, same

import bnorm
import bnorm.torch as bt

MASK = torch.arange(6) < torch.tensor([6, 2, 4, 5, 3])[:, None]
OPTIONS = [
    ({}, MASK),
    ({"ghost": 2, "activation": "silu"}, None),
    ({"renorm": (1.5, 0.5), "activation": "silu"}, None),
    ({"ghost": 2, "renorm": (1.5, 0.5), "activation": "silu"}, MASK),
]


def layer(**options):
    module = bt.BatchNorm1d(3, **options)
    for values in *module.parameters(), module.running_mean:
        nn.init.normal_(values)
    return module


def padded(mask):
    values = torch.randn(5, 3, 6) * 2
    return values if mask is None else values.masked_fill(~mask[:, None], torch.nan)


def step(call, module, x, residual, dy, mask, **options):
    leaves = [each.clone().requires_grad_() for each in (x, residual)]
    y = call(*leaves, mask=mask)
    grads = torch.autograd.grad(
        y, [leaves[0], module.weight, module.bias, leaves[1]], dy, **options
    )
    return y, *grads, copy.deepcopy(module.state_dict())


@pytest.mark.parametrize(("options", "mask"), OPTIONS)
@pytest.mark.one_in(2)
def test_every_route(options, mask):
    module, tensors = layer(**options), [padded(mask) for _ in range(3)]
    x, residual, dy, weight, bias = (t.detach().numpy() for t in (*tensors, *module.parameters()))
    given = {"dy": dy, "residual": residual, "mask": None if mask is None else mask.numpy()}
    stored = [each.numpy().copy() for each in (module.running_mean, module.running_var)]
    renorm = module.renorm and (*stored, *module.renorm)
    want = varied_oracle(x, weight, bias, **given, **options | {"renorm": renorm})
    twins = [pickle.loads(pickle.dumps(module)) for _ in range(3)]

    eager = step(module, module, *tensors, mask)
    same(eager[:5], [torch.tensor(a).float() for a in (want.y, *want.grads.values())])
    same(module.running_mean, torch.tensor(0.9 * stored[0] + 0.1 * want.mean).float())
    compiled = torch.compile(twins[0], backend="aot_eager", fullgraph=True)
    same(step(compiled, twins[0], *tensors, mask), eager)
    same(step(twins[1], twins[1], *tensors, mask, create_graph=True), eager)
    with torch.autograd.forward_ad.dual_level():  # which goes by PyTorch's operations
        same(step(twins[2], twins[2], *tensors, mask), eager)


@pytest.mark.parametrize("mask", [None, MASK])
def test_second_derivatives(mask):
    module = layer(ghost=3, activation="silu", dtype=torch.float64)
    x = padded(None).double().requires_grad_()
    with bnorm.config(prefer="reference"):
        assert gradgradcheck(lambda x: module(x, x, mask=mask), x, fast_mode=True)


@pytest.mark.parametrize("backend", COMPILERS)
def test_new_limits_and_masks_compile_nothing(backend):
    module, x = layer(renorm=(1, 0)), padded(None)
    twin, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True, backend=backend)
    for turn, limits in enumerate([(1, 0), (1.5, 0.2), (3, 5)]):
        module.renorm = twin.renorm = limits
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = [
                step(c, m, x, x, x, MASK.roll(turn, 0))
                for c, m in ((compiled, module), (twin, twin))
            ]
        same(*results)


def test_eval_mode_and_the_function():
    module, x = layer(ghost=2, renorm=(2, 1)).eval(), padded(MASK)
    stored = module.running_mean, module.running_var, module.weight, module.bias
    same(module(x, mask=MASK), nn.functional.batch_norm(x, *stored).nan_to_num())
    y = bt.batch_norm(
        torch.tensor([[0.0], [2], [10], [14], [7]]), None, None, training=True, ghost=2
    )
    same(y.flatten(), torch.tensor([-1.0, 1, -1, 1, 0]))


def test_an_all_false_mask_leaves_the_statistics():
    module = layer()
    before = copy.deepcopy(module.state_dict())
    for call in module, torch.compile(module, backend="aot_eager"):
        assert not call(padded(MASK), mask=MASK & False).any()
    same(module.state_dict(), before)


def test_in_a_fused_model():
    stock = nn.Sequential(layer(ghost=2), nn.ReLU(), nn.BatchNorm1d(3), nn.ReLU())
    fused, x = bt.fuse(copy.deepcopy(stock), recompute=True), padded(None).requires_grad_()
    for _ in range(2):
        same(*(torch.autograd.grad(model(x).sin().sum(), x) for model in (fused, stock)))
    assert [entry.fused for entry in bt.report(fused)] == [None, "relu"]
    assert "ghost" in bt.report(fused)[0].reason


def test_what_is_refused():
    x = padded(None).requires_grad_()
    for mask in MASK.float(), MASK[:1], MASK[:, None], MASK.numpy():
        with pytest.raises(bnorm.Error, match="mask"):
            layer()(x, mask=mask)
    with pytest.raises(ValueError, match="needs stored statistics"):
        bt.BatchNorm1d(3, track_running_stats=False, renorm=(2, 1))
    with pytest.raises(bnorm.UnsupportedError, match="checkpointing"):
        checkpoint(layer(renorm=(2, 1)), x, use_reentrant=False).sum().backward()
