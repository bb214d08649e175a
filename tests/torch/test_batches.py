"""The running statistics of modules, and PyTorch's own samples for the operator."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from twins import same, step

import bnorm
import bnorm.torch as bt


def test_a_lazily_negated_running_mean():
    mean = torch._neg_view(-torch.ones(1))
    bt.batch_norm(torch.tensor([[1.0], [3.0]]), mean, torch.ones(1), training=True)
    assert mean.item() == pytest.approx(1.1)


@pytest.mark.parametrize("momentum", [1.5, -0.1, float("nan")])
def test_a_momentum_out_of_range(momentum):
    module = bt.BatchNorm1d(1, momentum=momentum)
    with pytest.raises(bnorm.Error, match="momentum"):
        module(torch.tensor([[1.0], [3.0]]))
    assert (module.running_var.item(), module.num_batches_tracked.item()) == (1, 0)


@pytest.mark.parametrize(
    ("dtype", "momentum", "warns"),
    [
        (torch.bfloat16, 0.01, True),
        (torch.float16, 0.001, True),
        (torch.bfloat16, 0.1, False),
        (torch.float16, 0.02, False),
    ],
)
def test_buffers_too_coarse_for_their_momentum(dtype, momentum, warns):
    module = bt.convert(torch.nn.BatchNorm1d(1, momentum=momentum, dtype=dtype))
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(1500):
            module(torch.tensor([[9], [11]], dtype=dtype))
    assert ["too coarse" in str(each.message) for each in caught] == [True] * warns
    assert (module.running_mean.item() == pytest.approx(10, rel=0.04)) != warns


def pytorchs_operator():
    """The import takes seconds, which only the process that runs these tests should spend."""
    from torch.testing._internal.common_methods_invocations import op_db

    name = "nn.functional.batch_norm"
    (operator,) = (op for op in op_db if op.name == name and not op.variant_test_name)
    return operator


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dense", [True, False])
def test_pytorchs_samples(dtype, dense):
    samples = list(pytorchs_operator().sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 8
    for sample in samples if dense else [each.noncontiguous() for each in samples]:
        results = []
        for function, kind in (bt.batch_norm, dtype), (F.batch_norm, torch.float64):
            given = sample.transform(
                lambda t, k=kind: (
                    t.detach().to(k).clone().requires_grad_(t.requires_grad)
                    if isinstance(t, torch.Tensor)
                    else t
                )
            )
            tensors = [
                t for t in (given.input, *given.args, *given.kwargs.values()) if torch.is_tensor(t)
            ]
            y = function(given.input, *given.args, **given.kwargs)
            y.backward(torch.arange(y.numel()).remainder(3).reshape(y.shape).to(kind))
            grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in tensors]
            results.append([t.double() for t in (y, *tensors, *grads)])
        limit = max(4 * torch.finfo(dtype).eps, 1e-4 * (dtype == torch.float32), 1e-9)
        torch.testing.assert_close(*results, rtol=limit, atol=limit)


@pytest.mark.parametrize("kind", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_module_samples(kind, training):
    from torch.testing._internal.common_modules import module_db

    (info,) = (each for each in module_db if each.module_cls is getattr(torch.nn, kind))
    samples = info.module_inputs_func(info, "cpu", torch.float32, False, training)
    assert len(samples) > 5
    for sample in samples:
        given, (x,) = sample.constructor_input, sample.forward_input.args
        layers = [getattr(home, kind)(*given.args, **given.kwargs) for home in (bt, torch.nn)]
        got, want = (step(layer.train(training), layer, x) for layer in layers)
        if not x.numel():  # the docs name this difference
            want[2]["num_batches_tracked"] = got[2]["num_batches_tracked"]
        same(got, want)


CHANGES = {
    "momentum": lambda m: setattr(m, "momentum", 0.5),
    "eps": lambda m: setattr(m, "eps", 0.5),
    "a new buffer": lambda m: setattr(m, "running_mean", torch.ones(6)[::2]),
    "a negated buffer": lambda m: setattr(m, "running_var", torch._neg_view(-torch.ones(3))),
    "no tracking": lambda m: setattr(m, "track_running_stats", False),
    "no bias": lambda m: setattr(m, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_call_notices_changes(change):
    ours, fresh = bt.BatchNorm1d(3), bt.BatchNorm1d(3)
    for x in torch.randn(3, 5, 3):
        step(ours, ours, x)
    fresh.load_state_dict(ours.state_dict())
    CHANGES[change](ours), CHANGES[change](fresh)
    got = step(ours, ours, x)
    with bnorm.config(prefer="reference"):
        same(got, step(fresh, fresh, x))


@pytest.mark.parametrize("name", ["x", "weight", "running_var"])
@pytest.mark.parametrize("function", ["module", "infer"])
def test_a_repeated_call_notices_a_storage_that_shrank(name, function):
    m, x = bt.BatchNorm1d(3), torch.randn(5, 3)

    def call():
        if function == "module":
            return m(x)
        return bnorm.infer(x, m.weight, m.bias, mean=m.running_mean, var=m.running_var)

    for _ in range(3):
        call()
    (x if name == "x" else getattr(m, name)).untyped_storage().resize_(4)
    with pytest.raises(bnorm.Error, match="no memory"):
        call()
