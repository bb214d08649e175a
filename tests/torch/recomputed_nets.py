"""Networks for the tests of `recompute=True`, on the kernels and on PyTorch's operator."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Block, NormAct

import bnorm.torch as bt


class Varied(nn.Module):
    """Long residual chains, subclasses, views, and consumers of several kinds."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            nn.Conv2d(3, 8, 1), NormAct(8), *(Block(8, 8) for _ in range(11))
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3))
        self.own, self.linear = bt.BatchNorm2d(8, activation="silu"), nn.Linear(6, 6)

    def forward(self, x):
        x = self.blocks(x)
        y = F.silu(self.norms[0](x) + x)
        z = self.norms[2](self.norms[1](y * y[:, :1]))
        return self.linear(self.own(z.sin())[1:].mT)


SETTINGS = {
    "plain": lambda model, x: model(x),
    "autocast": torch.autocast("cpu", torch.bfloat16)(lambda model, x: model(x)),
    "a checkpoint around it": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "channels last": lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
}


class Edited(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.bn, self.linear, self.edit = nn.BatchNorm1d(3), nn.Linear(3, 3), edit

    def forward(self, x):
        y = F.silu(self.bn(x := x * 1))
        if self.edit in ("y", "y.data"):
            (y if self.edit == "y" else y.data).mul_(2)
        out = self.linear(y).exp()
        {"x": x, "y later": y, "out": out}.get(self.edit, torch.ones(1)).mul_(2)
        return out
