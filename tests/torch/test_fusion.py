import collections
import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from twins import Block, backward_operators, fusions, kept_bytes, network, same, step

import bnorm.torch as bt


def test_a_residual_network_trains_as_stock_does():
    stock = network()
    fused = bt.fuse(copy.deepcopy(stock))
    assert fusions(fused) == ["silu", "relu", None, "relu", None, None]
    assert "4.downsample.1  converted, not fused: its output goes to an add" in str(
        bt.report(fused)
    )
    # Only the two ReLUs that follow an add are left to PyTorch.
    x = torch.randn(2, 3, 8, 8)
    assert [len(backward_operators(m.eval(), x)) for m in (stock, fused)] == [11, 2]

    x, labels, losses = torch.randn(20, 16, 3, 12, 12), torch.randint(4, (16,)), []
    for model in stock.train(), fused.train():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        for batch in x:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch + labels[:, None, None, None]), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[19] < 0.7 * losses[0]
    np.testing.assert_allclose(losses[20:], losses[:20], rtol=1e-3)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-2, atol=1e-3)


def test_convert_keeps_objects_hooks_and_flags():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    shared, calls = nn.BatchNorm2d(3).eval(), []
    shared.register_forward_hook(lambda *arguments: calls.append(arguments))
    model = nn.Sequential(shared, WithActivation(3), nn.ReLU(), shared)
    parameters = list(model.parameters())
    assert bt.convert(model) is model
    model(torch.randn(2, 3, 2, 2))
    assert (type(model[0]), type(model[1]), model[0].training, len(calls)) == (
        bt.BatchNorm2d,
        WithActivation,
        False,
        2,
    )
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert "WithActivation is a subclass" in bt.report(model)[1].reason
    assert type(bt.convert(nn.BatchNorm1d(3))) is bt.BatchNorm1d


EDITS = {
    "a hook on the activation": lambda block: block.relu.register_forward_hook(
        lambda m, i, o: o * 2
    ),
    "a hook on the BatchNorm": lambda block: block.bn2.register_forward_hook(lambda m, i, o: o + 1),
    "a global hook": lambda block: nn.modules.module.register_module_forward_hook(
        lambda m, i, o: o * 1.5
    ),
    "another activation": lambda block: setattr(block, "relu", nn.Tanh()),
    "a folded BatchNorm": lambda block: setattr(block, "bn1", nn.Identity()),
    "a new branch": lambda block: setattr(block, "downsample", nn.Tanh()),
    "a patched forward": lambda block: setattr(block.relu, "forward", torch.cos),
    "one BatchNorm in eval mode": lambda block: setattr(block.bn1, "training", False),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_edits_to_a_model_take_effect(edit, when):
    stock, x, results = Block(4, 4), torch.randn(3, 4, 5, 5), []
    for model, fuse in (copy.deepcopy(stock), lambda m: m), (stock, bt.fuse):
        handle = EDITS[edit](fuse(model) if when == "after" else model)
        results.append(step(fuse(model) if when == "before" else model, model, x))
        if handle:
            handle.remove()
    same(*results)


def test_copies_are_fused_and_independent():
    model, x = bt.fuse(bt.fuse(network())), torch.randn(2, 3, 8, 8)
    assert list(inspect.signature(model[3].forward).parameters) == ["x"]
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert fusions(other) == fusions(model)
        other(x)
        assert (other[3].bn1.num_batches_tracked, model[3].bn1.num_batches_tracked) == (1, 0)
    same(model[3](x=torch.ones(2, 8, 2, 2)), model[3](torch.ones(2, 8, 2, 2)))


def test_a_fused_model_compiles_and_exports():
    stock, x = network(), torch.randn(4, 3, 8, 8)
    fused = bt.fuse(copy.deepcopy(stock))
    same(
        step(torch.compile(fused, fullgraph=True, backend="aot_eager"), fused, x),
        step(stock, stock, x),
    )
    exported = torch.export.export(fused.eval(), (x,)).module()
    assert "bnorm" not in exported.code
    same(exported(x), stock.eval()(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_revert_gives_stock_modules_that_export(tmp_path):
    model, x = network(), torch.randn(4, 3, 8, 8)
    model.append(bt.BatchNorm1d(4, activation="relu", convention="keras"))
    bt.fuse(model)(x)
    want, keys = model.eval()(x), list(model.state_dict())
    assert bt.revert(model) is model
    # The last keeps its activation, as a subclass of PyTorch's layer.
    assert [m for m in model.modules() if type(m).__module__.startswith("bnorm")] == [model[-1]]
    assert (list(model.state_dict()), model[-1].momentum, "forward" in vars(model[3])) == (
        keys,
        0.01,
        False,
    )
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    (got,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    same(torch.from_numpy(got), want)


def test_a_deleted_model_is_freed_at_once():
    model = bt.fuse(network())
    for _ in range(2):
        model(torch.randn(2, 3, 8, 8)).sum().backward()
    references = list(map(weakref.ref, model.modules()))
    gc.disable()
    try:
        del model
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_a_shallow_copy_runs_its_own_weights():
    model, x = bt.fuse(Block(4, 4).eval()), torch.randn(2, 4, 3, 3)
    other = copy.deepcopy(model)
    nn.init.normal_(other.bn1.weight)
    replica = copy.copy(model)
    vars(replica)["_modules"] = other._modules
    same(replica(x), bt.revert(copy.deepcopy(other))(x))
    assert not torch.allclose(replica(x), model(x))


def test_blocks_that_are_compiled_one_by_one_share_their_code():
    model, graphs = bt.fuse(nn.Sequential(*(Block(4, 4) for _ in range(10)))), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(backend=backend, fullgraph=True)
    model(torch.randn(2, 4, 3, 3, requires_grad=True))
    assert len(graphs) <= 2  # the first block's input is a leaf


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_under_autocast(layout):
    stock, x = network().to(memory_format=layout), torch.randn(8, 3, 8, 8).to(memory_format=layout)
    fused = bt.fuse(copy.deepcopy(stock))
    with torch.autocast("cpu", torch.bfloat16):
        results = [fused(x) for _ in range(2)]
        torch.testing.assert_close(results[0], stock(x), rtol=3e-2, atol=3e-2)
        assert torch.equal(*results)
        assert backward_operators(fused, x) == ["aten::threshold_backward"] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_is_plain_and_leaves_the_report(mode):
    stock, x = network()[:2], torch.randn(2, 3, 8, 8)
    fused = bt.fuse(copy.deepcopy(stock))
    F.relu(fused.eval()(x))
    with mode():
        for _ in range(2):
            y = fused(x)
            assert type(y) is torch.Tensor
            same(y, stock.eval()(x))
    assert fusions(fused) == ["relu"]
    assert "prediction" not in str(bt.report(fused))


def test_importing_and_training_do_not_load_the_compiler():
    program = """
import sys, torch, bnorm.torch
model = bnorm.torch.fuse(torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU()))
for _ in range(2):
    model(torch.randn(4, 3)).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.pretrained
def test_pretrained_resnet_50(tmp_path):
    stock, x = (
        hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        torch.randn(2, 3, 96, 96),
    )
    fused = bt.fuse(copy.deepcopy(stock))
    assert collections.Counter(fusions(fused)) == {"relu": 33, None: 20}
    fused.save_pretrained(tmp_path)
    reloaded = hf.AutoModelForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    fused.load_state_dict(reloaded.state_dict())
    with torch.no_grad():
        same(fused(pixel_values=x).logits, stock(x).logits)


@pytest.mark.parametrize("tf_padding", [False, True])
def test_mobilenet_v2(tf_padding):
    stock, x = (
        hf.MobileNetV2Model(hf.MobileNetV2Config(tf_padding=tf_padding)),
        torch.randn(4, 3, 96, 96),
    )
    fused = bt.fuse(copy.deepcopy(stock))
    assert collections.Counter(fusions(fused)) == {"relu6": 35, None: 17}
    torch.testing.assert_close(*(m(x).pooler_output for m in (stock, fused)), rtol=1e-3, atol=1e-3)
    kept = [kept_bytes(lambda x, m=m: m(x).pooler_output, x) for m in (stock, fused)]
    assert kept[1] < 0.8 * kept[0]
