"""A stock module beside bnorm's, and the comparison of what they do."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from bnorm.definition.activations import TABLE

# Inductor is slow, and needs a C++ compiler.
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
# On the CPU, Triton's interpreter runs the kernels.
ON_TRITON = [
    pytest.param("cpu", marks=pytest.mark.linux),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def twins(kind="BatchNorm2d", channels=4, ours=None, **options):
    stock = getattr(nn, kind)(channels, **options)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=2)
    module = getattr(bt, kind)(channels, **options, **(ours or {}))
    module.load_state_dict(stock.state_dict())
    return stock, module


def step(function, module, *inputs):
    """The output, every gradient, and the state afterwards."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    y = function(*inputs)
    dy = torch.linspace(-1, 2, y.numel()).sin().reshape(y.shape).to(y.device, y.dtype)
    return (
        y,
        torch.autograd.grad(y, [*inputs, *(p for p in module.parameters() if p.requires_grad)], dy),
        copy.deepcopy(module.state_dict()),
    )


def same(a, b):
    assert_close(a, b, rtol=1e-4, atol=1e-4)


class Block(nn.Module):
    """In torchvision's style: one in-place ReLU used twice, and `+=`."""

    def __init__(self, channels, width, stride=1):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(channels, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)
            )

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def network():
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU()
    return nn.Sequential(
        *stem, Block(8, 8), Block(8, 16, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    )


def fusions(model):
    return [entry.fused for entry in bt.report(model)]


def backward_operators(model, x):
    """The backward operators of activations and BatchNorms that PyTorch still runs."""
    y = model(x.detach().requires_grad_())
    with torch.profiler.profile() as profile:
        y.sum().backward()
    names = (*TABLE, "hardtanh", "threshold", "native_batch_norm")
    return [e.name for e in profile.events() if e.name in {f"aten::{n}_backward" for n in names}]


def kept_bytes(model, x):
    """What the graph of one call keeps alive."""
    model(x)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        y = model(x)
    assert y.requires_grad
    return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")


class NormAct(nn.BatchNorm2d):
    """In timm's style: it calls the function itself, and then its own activation."""

    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        values = self.running_mean, self.running_var, self.weight, self.bias
        return self.act(
            nn.functional.batch_norm(x, *values, self.training, self.momentum, self.eps)
        )
