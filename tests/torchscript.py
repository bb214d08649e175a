"""TorchScript's two entry points, which PyTorch 2.16 has only under private names."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
