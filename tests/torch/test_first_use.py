"""Whatever a forward does with a BatchNorm's output, a fused model does as its unfused twin."""

import copy
import ctypes
import io
import random as dice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import backward_operators, fusions, same

import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing", "ignore::DeprecationWarning")


class Custom(nn.Module):
    """`path` is its forward, given the input of the BatchNorm and a residual."""

    def __init__(self):
        super().__init__()
        self.bn, self.relu, self.log, self.path = nn.BatchNorm2d(3), nn.ReLU(), [], None
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=2)

    def forward(self, x, r):
        return self.path(self, x * 1, r * 1)


def outcome(model, path, seed):
    torch.manual_seed(seed)
    dice.seed(seed)
    x, r = (torch.randn(4, 3, 2, 2, requires_grad=True) for _ in range(2))
    model.path, model.log = path, []
    model.zero_grad()
    y = model(x, r)
    if y.requires_grad:
        y.backward(torch.randn(y.shape, dtype=y.dtype))
    log = [each() if callable(each) else each for each in model.log]
    return y, x.grad, r.grad, [p.grad for p in model.parameters()], model.state_dict(), log


def relu(m, x, r):
    return m.relu(m.bn(x))


def add_relu(m, x, r):
    return F.relu(m.bn(x) + r)


def run_twins(paths, mode, recompute=False):
    stock = Custom().train(mode == "training").requires_grad_(mode != "frozen")
    fused = bt.fuse(copy.deepcopy(stock), recompute)
    with torch.set_grad_enabled(mode != "no_grad"):
        for seed, path in enumerate(paths):
            same(outcome(fused, path, seed), outcome(stock, path, seed))
    return fused


def add_in_place(m, x, r):
    z = m.bn(x)
    z += r
    return z.relu_()


def add_into_the_residual(m, x, r):
    r += m.bn(x)
    return F.relu(r, inplace=True)


def after_a_look_at_the_shape(m, x, r):
    z = m.bn(x)
    return z.relu() if z.shape[-1] in {1, 2} and z.dim() == 4 and z.is_floating_point() else z


def in_place_result_ignored(m, x, r):
    z = m.bn(x)
    z.relu_()
    return z * 2


SPELLINGS = {
    "relu": [
        relu,
        lambda m, x, r: torch.relu(m.bn(x)),
        lambda m, x, r: torch.relu_(m.bn(x)),
        lambda m, x, r: nn.ReLU(inplace=True)(nn.Identity()(m.bn(x))),
        lambda m, x, r: torch.ops.aten.relu.default(m.bn(x)),
        lambda m, x, r: F.dropout(m.bn(x), 0.0).contiguous().float().relu(),
        after_a_look_at_the_shape,
        in_place_result_ignored,
    ],
    "relu6": [lambda m, x, r: nn.ReLU6(True)(m.bn(x)), lambda m, x, r: F.relu6(m.bn(x))],
    "silu": [lambda m, x, r: nn.SiLU(True)(m.bn(x)), lambda m, x, r: F.silu(m.bn(x))],
    "leaky_relu": [
        lambda m, x, r: nn.LeakyReLU(dice.random() - 0.5)(m.bn(x)),
        lambda m, x, r: F.leaky_relu_(m.bn(x), 0.2),
    ],
    "hardswish": [lambda m, x, r: nn.Hardswish(True)(m.bn(x))],
    "gelu": [lambda m, x, r: nn.GELU()(m.bn(x)), lambda m, x, r: F.gelu(m.bn(x))],
}
ADDS = [
    lambda m, x, r: r + m.bn(x),
    lambda m, x, r: m.bn(x).add_(r).tanh(),
    lambda m, x, r: torch.add(r, m.bn(x)).relu(),
    lambda m, x, r: F.silu(m.bn(x).add(r), inplace=True),
    add_relu,
    add_in_place,
    add_into_the_residual,
]
MODES = ["training", "eval", "frozen", "no_grad"]


@pytest.mark.parametrize(
    ("fused", "path", "mode"),
    [
        pytest.param(fused, path, mode, id=f"{fused}-{index}-{mode}", marks=marks)
        for fused, paths in SPELLINGS.items()
        for index, path in enumerate(paths)
        for mode in MODES
        # A frozen layer has kernels of its own for each activation, which take long to compile.
        for marks in [[pytest.mark.sweep] * (mode == "frozen" and fused not in ("relu", "silu"))]
    ],
)
def test_every_spelling_fuses(fused, path, mode):
    model = run_twins([path] * 3, mode)
    if mode != "no_grad":
        assert fusions(model) == [fused]
        assert backward_operators(lambda x: model(x, x), torch.randn(4, 3, 2, 2)) == []


@pytest.mark.parametrize("path", ADDS)
@pytest.mark.parametrize("recompute", [False, True])
def test_an_add_is_left_to_pytorch_and_the_report_says_so(path, recompute):
    (entry,) = bt.report(run_twins([path] * 2, "training", recompute))
    assert (entry.fused, entry.reason) == (None, "its output goes to an add, which PyTorch runs")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, in_place):
        if in_place:
            ctx.mark_dirty(z)
        return z.mul_(2) if in_place else z * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2, None


class Unread(torch.autograd.Function):
    """Gives its input a gradient, and never looks at it."""

    @staticmethod
    def forward(ctx, z):
        return torch.ones(z.shape)

    @staticmethod
    def backward(ctx, dy):
        return dy * 3


SCRIPTED = torch.jit.CompilationUnit("def f(z):\n    return z.tanh() * 2\n").f
SCRIPTED_VIEW = torch.jit.CompilationUnit("def f(z):\n    return z.detach()[1:]\n").f


def saved_and_loaded(z):
    file = io.BytesIO()
    torch.save(z, file)
    return torch.load(io.BytesIO(file.getvalue())).detach() * z


def without_gradients(z):
    with torch.no_grad():
        constant = z.relu()
    return constant * z


def viewed_before_an_in_place_relu(z):
    view = z[1:]
    z.relu_()
    return view


def viewed_unseen_before_an_in_place_relu(z):
    view = SCRIPTED_VIEW(z)
    return z.relu_()[1:] * view


def changed_in_place(z):
    z[0] = 1
    return z.mul_(2).relu()


def assigned_to_data(z):
    other = torch.empty(0)
    other.data = z
    return other * z


def first_value(z):
    with torch._C.DisableTorchFunctionSubclass():
        return ctypes.c_float.from_address(z.data_ptr()).value


USES = {
    "a function": lambda z: Doubled.apply(z, False),
    "a function in place": lambda z: Doubled.apply(z, True),
    "a function that does not read": lambda z: Unread.apply(z) * z.relu(),
    "TorchScript": SCRIPTED,
    "a checkpoint": lambda z: checkpoint(F.silu, z, use_reentrant=False),
    "a reentrant checkpoint": lambda z: checkpoint(F.relu, z, use_reentrant=True),
    "vmap": torch.vmap(F.relu),
    "grad": torch.func.grad(lambda z: z.relu().sin().sum()),
    "no_grad": without_gradients,
    "numpy": lambda z: torch.tensor(z.numpy(force=True)) * z,
    "a list": lambda z: torch.tensor(z.tolist()) * z,
    "text": lambda z: z * ("Watched" in repr(z)),
    "torch.save": saved_and_loaded,
    "a view": viewed_before_an_in_place_relu,
    "an unseen view": viewed_unseen_before_an_in_place_relu,
    "a write": changed_in_place,
    "a property": lambda z: z * hasattr(z, "__cuda_array_interface__") + z.mT,
    "cat": lambda z: torch.cat([z, z]),
    "itself": lambda z: z + z,
    "a number": lambda z: F.relu(z + 1),
    "a broadcast": lambda z: F.relu(z + torch.ones(3, 1, 1)),
    "alpha": lambda z: torch.add(z, torch.ones(z.shape), alpha=2).relu(),
    "a wider type": lambda z: F.relu(z + torch.ones(z.shape, dtype=torch.float64)),
    "other limits": lambda z: F.hardtanh(z, 0, 1),
    "the tanh form": lambda z: F.gelu(z, approximate="tanh"),
    "dropout": lambda z: F.dropout(z, 0.5).relu(),
    "another BatchNorm": lambda z: bt.batch_norm(z, None, None, training=True),
    "DLPack": lambda z: torch.from_dlpack(z.detach()) * z,
    "a parameter": lambda z: nn.Parameter(z) * z,
    "another's data": assigned_to_data,
    "its address": lambda z: z * first_value(z),
    "sgn": lambda z: z.relu().sgn() + z.sgn(),
    "the caller": lambda z: z,
    "none": lambda z: torch.ones(2),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", ["training", "no_grad"])
@pytest.mark.parametrize("after", ["relu", "add"])
@pytest.mark.parametrize("is_second", [False, True])
@pytest.mark.one_in(3)
def test_any_use(use, mode, after, is_second):
    def path(m, x, r):
        z = m.bn(x) + r if after == "add" else m.bn(x)
        if not is_second:
            return USES[use](z)
        return z.relu().mean() + USES[use](z)

    run_twins([relu, path, path, relu], mode, recompute=after == "add")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function_as_the_first_use(backend):
    function = torch.compile(lambda z: F.relu(z) * 2, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):  # One is for the twin's plain tensors.
        run_twins([relu, *[lambda m, x, r: function(m.bn(x))] * 4, relu], "training")


def observer(how, when, adds):
    def path(m, x, r):
        z = m.bn(x)
        s = z + r if adds else z
        y = F.silu(s) if when == "after" else None
        for each in {id(z): z, id(s): s}.values():
            if how == "hook":
                each.register_hook(lambda g: m.log.append(g.clone()) or g * 2)
            elif how == "retain_grad":
                each.retain_grad()
                m.log.append(lambda each=each: each.grad)
        y = F.silu(s) if y is None else y
        if how == "inputs":
            y.sum().backward(inputs=[z], retain_graph=True)
            m.log.append(z.grad.clone())
        elif how in ("grad", "second"):
            (g,) = torch.autograd.grad(
                y.sin().sum(), z, create_graph=how == "second", retain_graph=True
            )
            m.log.append(g)
            y = y + g
        return y

    return path


@pytest.mark.parametrize("how", ["hook", "retain_grad", "grad", "second", "inputs"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("mode", ["training", "frozen"])
def test_the_gradient_at_the_batch_norms_output(how, when, adds, mode):
    def usual(m, x, r):
        return F.silu(m.bn(x) + r if adds else m.bn(x))

    path = observer(how, when, adds)
    run_twins([path, usual, usual, path, path], mode)


def penalized(m, x, r):
    y = F.silu(m.bn(x)) + F.silu(m.bn(r).add_(x), inplace=True) + add_relu(m, x, r)
    return y + torch.autograd.grad(y, x, torch.randn(y.shape), create_graph=True)[0]


def two_backward_passes(m, x, r):
    y = relu(m, x, r) * add_relu(m, r, x)
    m.log.append(torch.autograd.grad(y.sum(), r, retain_graph=True))
    return y


def batched_gradients(m, x, r):
    y = relu(m, x, r) * add_relu(m, r, x)
    many = torch.randn(2, *y.shape)
    m.log.append(torch.autograd.grad(y, x, many, retain_graph=True, is_grads_batched=True))
    return y


def with_full_backward_hooks(m, x, r):
    with (
        m.bn.register_full_backward_hook(lambda _, *gradients: m.log.append(gradients)),
        m.relu.register_full_backward_hook(lambda _, *gradients: m.log.append(gradients)),
    ):
        return relu(m, x, r)


def residual_changed_after_silu(m, x, r):
    y = F.silu(m.bn(x) + r)
    return y * r.mul_(2)


def residual_changed_before_the_activation(m, x, r):
    s = m.bn(x) + r
    r.mul_(2)
    return F.silu(s) * r


def residual_changed_through_data(m, x, r):
    s = m.bn(x) + r
    r.data.mul_(2)
    return s.relu()


def added_into_an_alias(m, x, r):
    alias = r.view_as(r)
    r += m.bn(x)
    return r.relu() * alias


def state_used_before_the_first_use(m, x, r):
    z = m.bn(x)
    m.log.append(m.bn.running_mean.clone())
    m.bn.weight.data.neg_()
    y = z.relu()
    m.bn.weight.data.neg_()
    with torch.no_grad():
        m.bn.bias.add_(1)
    return y


def two_layers_meet(m, x, r):
    return F.relu(m.bn(x) + m.bn(r))


def kept_on_the_module(m, x, r):
    m.log.append(z := m.bn(x))
    return z.relu()


def checkpointed(reentrant, inside):
    def path(m, x, r):
        if inside == "all":
            return checkpoint(add_relu, m, relu(m, x, r), r, use_reentrant=reentrant).tanh()
        if inside == "an activation":
            return checkpoint(relu, m, x, r, use_reentrant=reentrant).tanh()
        return F.silu(checkpoint(m.bn, x, use_reentrant=reentrant) + r)

    path.__name__ = f"checkpoint of {inside}, {reentrant}"
    return path


@pytest.mark.parametrize(
    "path",
    [
        penalized,
        two_backward_passes,
        batched_gradients,
        with_full_backward_hooks,
        residual_changed_after_silu,
        residual_changed_before_the_activation,
        residual_changed_through_data,
        added_into_an_alias,
        state_used_before_the_first_use,
        two_layers_meet,
        kept_on_the_module,
        *(checkpointed(r, i) for r in (False, True) for i in ("all", "an activation", "the layer")),
    ],
    ids=lambda path: path.__name__,
)
@pytest.mark.parametrize("mode", ["training", "eval", "frozen"])
def test_awkward_forwards(path, mode):
    run_twins([path] * 3 + [relu] * 2, mode)


@pytest.mark.parametrize("write", [torch.Tensor.mul_, lambda x, n: np.multiply(x, n, x.numpy())])
@pytest.mark.parametrize("mode", ["no_grad", "frozen"])
def test_the_input_changes_before_the_add(write, mode):
    def path(m, x, r):
        z = m.bn(x := x.detach())
        write(x, 2)
        return F.relu(z + r)

    run_twins([path] * 3, mode)


def test_python_state_is_never_stale(capsys):
    def path(m, x, r):
        m.calls = getattr(m, "calls", 0) + 1
        print(tuple(x.shape))
        scale = {torch.float32: np.float64(2)}[x.dtype] * (-1) ** m.calls * dice.random()
        return relu(m, x, r) * (scale if m.bn.weight.grad is None else 0)

    assert fusions(run_twins([path] * 3, "training")) == ["relu"]
    assert capsys.readouterr().out == "(4, 3, 2, 2)\n" * 6


def test_a_frozen_layer_does_not_keep_its_input():
    model, kept = bt.fuse(Custom().eval().requires_grad_(False)), []
    model.path = lambda m, x, r: kept.append(x) or relu(m, x, r)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = model(*[torch.randn(4, 3, 2, 2, requires_grad=True)] * 2)
    assert {t.data_ptr() for t in saved if t.dim() == 4} == {y.data_ptr()} != {kept[0].data_ptr()}
