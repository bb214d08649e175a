"""A fused model in the corners of autograd, where it has differed from the stock model."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import COMPILERS, same

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing")


def block(activation=None):
    return nn.Sequential(
        nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), activation or nn.ReLU(), nn.Conv2d(4, 4, 1)
    )


def both(stock, work, recompute=False):
    """Run the work on a fused copy and on the model. It returns what to compare."""
    x, fused = torch.randn(4, 4, 5, 5), bt.fuse(copy.deepcopy(stock), recompute)
    return [work(model, x.clone().requires_grad_()) for model in (fused, stock)]


def gradients(model, x, y):
    y.sin().sum().backward()
    return x.grad, [p.grad for p in model.parameters()]


@pytest.mark.recent_torch
def test_a_function_that_clears_its_saved_tensors():
    class Square(torch.autograd.Function):
        clear_saved_tensors_on_access = True

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy * ctx.saved_tensors[0]

    def work(model, x):
        return gradients(model, x, model[1](Square.apply(model[0](x))))

    same(*both(nn.Sequential(block()[:3], block()), work, recompute=True))


@pytest.mark.parametrize(
    ("activation", "corner"), [(nn.ReLU6, 6), (nn.Hardswish, 3), (nn.Hardswish, -3)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.one_in(2)
def test_a_half_type_that_rounds_onto_a_corner(activation, corner, dtype, backend):
    stock = nn.Sequential(nn.BatchNorm2d(4, eps=0.0), activation()).eval()
    stock[0].bias.data = (
        corner * (1 - torch.finfo(dtype).eps * torch.tensor([0.1, -0.1, 2, -2]))
    ) - 1

    def work(model, x):
        x = torch.ones_like(x, dtype=dtype).requires_grad_()
        with bnorm.config(prefer=backend):
            return torch.autograd.grad(model(x).sum(), x)

    assert_close(*both(stock, work))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
def test_float16_that_rounds_to_zero(activation):
    stock = nn.Sequential(nn.BatchNorm2d(4), activation()).eval()
    stock[0].bias.data.fill_(1e-9)

    def work(model, x):
        x = torch.zeros_like(x, dtype=torch.float16).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)

    assert_close(*both(stock, work))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("at_first", [True, False])
def test_a_weight_is_switched_between_the_forwards_of_a_checkpoint(training, at_first):
    def work(model, x):
        model[1].requires_grad_(at_first)
        y = checkpoint(model, x, use_reentrant=False)
        model[1].requires_grad_(not at_first)
        return gradients(model, x, y)

    same(*both(block().train(training), work))


@pytest.mark.parametrize("backend", COMPILERS)
def test_an_activation_in_place_after_a_layer_that_is_not_compiled(backend):
    def work(model, x):
        model[1] = torch.compiler.disable(model[1])
        return gradients(model, x, torch.compile(model, backend=backend)(x))

    same(*both(block(nn.SiLU(inplace=True)), work))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["weight", "running_mean", "running_var"])
def test_a_change_where_mutation_is_allowed(training, name):
    def work(model, x):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            y = model(x)
            with torch.no_grad():
                getattr(model[1], name).add_(1)
            return gradients(model, x, y)

    same(*both(block().train(training), work))


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Tanh])
def test_a_graph_of_the_gradient_does_not_change_it(activation):
    model, x = bt.fuse(block(activation())), torch.randn(4, 4, 5, 5, requires_grad=True)
    loss = model(x).sin().sum()
    model[1].weight.data.mul_(2)
    same(
        *(
            torch.autograd.grad(loss, x, retain_graph=True, create_graph=flag)
            for flag in (False, True)
        )
    )
