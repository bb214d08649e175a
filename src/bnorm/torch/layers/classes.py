"""Read and change a module's class, beneath any that parametrization or FSDP has put around it."""

from torch import nn

_WRAPPERS = ("torch.nn.utils.parametrize", "torch.distributed.")


def _wrapped_by(kind: type) -> type | None:
    """Such a class is made for one module, and its name ends in that of its last base."""
    inner = kind.__bases__[-1]
    is_wrapper = kind.__module__.startswith(_WRAPPERS) and kind.__name__.endswith(inner.__name__)
    return inner if is_wrapper and inner is not nn.Module and issubclass(inner, nn.Module) else None


def class_of(module: nn.Module) -> type:
    kind: type = type(module)
    while inner := _wrapped_by(kind):
        kind = inner
    return kind


def _rewrapped(old: type, new: type) -> type:
    if (inner := _wrapped_by(old)) is None:
        return new
    # Copies of the module share the old wrapper, so it is left as it is.
    name = old.__name__.removesuffix(inner.__name__) + (new := _rewrapped(inner, new)).__name__
    return type(name, (*old.__bases__[:-1], new), dict(vars(old)))


def set_class(module: nn.Module, kind: type) -> None:
    """The module stays the same object, with its parameters, hooks and mode."""
    module.__class__ = _rewrapped(type(module), kind)
