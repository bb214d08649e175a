"""Read and change a module's class, whether or not the module is parametrized."""

from torch import nn
from torch.nn.utils import parametrize


def class_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, kind: type) -> None:
    """The module stays the same object, with its parameters, hooks and mode."""
    if parametrize.is_parametrized(module):
        # Its properties are on a class of its own, which its copies share.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind
