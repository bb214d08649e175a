import copy
import pickle

import pytest
import torch
from recomputed_nets import SETTINGS, Edited, Varied
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Block, kept_bytes, network, step

import bnorm
import bnorm.torch as bt
from bnorm.backend import registry
from bnorm.torch import routes


def pair(model):
    return bt.fuse(copy.deepcopy(model)), bt.fuse(model, recompute=True)


def assert_identical(a, b):
    assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.one_in(2)
def test_the_same_bits_as_plain_fuse(setting, training):
    models = pair(Varied().train(training))
    for x in torch.randn(3, 4, 3, 6, 6):
        results = [step(lambda x, m=m: SETTINGS[setting](m, x), m, x) for m in models]
        assert_identical(*results)


def test_it_keeps_about_half():
    plain, recomputing = pair(Varied())
    x = torch.randn(16, 3, 6, 6)
    assert kept_bytes(recomputing, x) < 0.6 * kept_bytes(plain, x)
    loaded = pickle.loads(pickle.dumps(recomputing))
    assert kept_bytes(loaded, x) < 0.6 * kept_bytes(bt.fuse(recomputing), x)


def test_it_works_whichever_part_is_called():
    plain, recomputing = pair(nn.ModuleDict({"net": Varied()}))
    x = torch.randn(16, 3, 6, 6)
    assert kept_bytes(recomputing.net.blocks, x) < 0.6 * kept_bytes(plain.net.blocks, x)


@pytest.mark.parametrize("disabled", [(), registry.ORDER], ids=["kernels", "operator"])
def test_results_that_outlive_their_backward_hold_nothing_else(disabled):
    model, x = bt.fuse(Varied(), recompute=True), torch.randn(16, 3, 6, 6)

    def finished(x):
        y = model.blocks(x)
        torch.autograd.grad(y.sum(), model.blocks[0].weight)
        return y

    with bnorm.config(disable=disabled):
        assert kept_bytes(finished, x) < 1.5 * model.blocks(x).nbytes


def test_a_steady_step_is_prepared_once(monkeypatch):
    model, x = bt.fuse(network(), recompute=True), torch.randn(4, 3, 8, 8)
    first = step(model, model, x)
    monkeypatch.delattr(routes, "normalize")
    assert_close(step(model, model, x)[0], first[0], rtol=0, atol=0)


def test_a_users_own_hooks_still_see_what_is_saved():
    results, x = [], torch.randn(4, 3, 8, 8)
    for model in pair(network()):
        seen = []
        with saved_tensors_hooks(lambda t, s=seen: s.append(t.shape) or -t.detach(), torch.neg):
            results.append(step(model, model, x))
        assert x.shape in seen
    assert_identical(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    models, x = pair(Checkpointed(*(Block(4, 4) for _ in range(3)))), torch.randn(4, 4, 3, 3)
    for model in models * 2:
        model(x).square().sum().backward()
    assert_identical(*(([p.grad for p in m.parameters()], m.state_dict()) for m in models))


def test_two_backward_passes_and_a_second_derivative():
    results, x = [], torch.randn(4, 3, 6, 6, requires_grad=True)
    for model in pair(Varied()):
        loss = model(x).square().mean()
        first = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append((first, again, torch.autograd.grad(again.square().sum(), x)))
    assert_identical(*results)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_forward_that_raises(error):
    def fail(*arguments):
        raise error

    models, x = pair(network().eval()), torch.randn(4, 3, 8, 8)
    with models[1][4].register_forward_hook(fail), pytest.raises(error):
        models[1](x)
    assert_identical(*(step(model, model, x) for model in models))
    torch.func.grad(torch.sum)(x)  # this refuses to run while any hooks are in place


@pytest.mark.parametrize("edit", ["y", "y.data", "y later", "x", "out"])
def test_a_tensor_that_is_changed_in_place(edit):
    (plain, model), x = pair(Edited(edit)), torch.randn(4, 3)
    plain.edit = None if edit == "y later" else edit  # the values that were used are made again
    for _ in range(2):
        if edit in ("x", "out"):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                step(model, model, x)
        else:
            assert_identical(step(model, model, x), step(plain, plain, x))


@pytest.mark.parametrize(
    "write", [lambda y: y.data[:, 2].zero_(), lambda y: y.detach().numpy()[3].fill(1)]
)
def test_a_write_behind_autograds_back_on_a_later_call(write):
    def forward(model, x, writes):
        y = model[1](model[0](x))
        if writes:
            write(y)
        return model[2](y)

    models = pair(nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 2, 1)))
    for x, writes in zip(torch.randn(4, 8, 8, 32, 32), [False, False, True, False], strict=True):
        assert_identical(*(step(lambda x, m=m, w=writes: forward(m, x, w), m, x) for m in models))


def test_compare_shows_the_saving():
    model, x = nn.Sequential(*(Block(4, 4) for _ in range(6))), torch.randn(16, 4, 8, 8)
    assert bt.compare(model, x, recompute=True).memory < 0.85 * bt.compare(model, x).memory


def test_under_the_compiler_it_does_nothing():
    (plain, model), x = pair(network()), torch.randn(4, 3, 8, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(step(compiled, model, x), step(plain, plain, x), rtol=1e-4, atol=1e-4)
