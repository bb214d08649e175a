"""The class of `672f070-states/given_residual.pt`. It must be importable as `residual_net`."""

from torch import nn


class Added(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x, x.cos())
