"""What every layer of bnorm's has, whether its class is bnorm's or a subclass of someone else's."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from bnorm.errors import BadTypeError
from bnorm.torch import internals
from bnorm.torch.fusion.records import Record
from bnorm.torch.layers import interop

# `migration` enters here what brings a module from an older pickle up to date.
upgrades: list[Callable[[nn.Module], None]] = []


class Ours(nn.Module):
    """Its names have a prefix, since the class that it is mixed with may be anyone's."""

    _bnorm_record: Record | None = None  # `fuse` sets it.

    def _bnorm_can_revert(self) -> bool:
        """Whether the layer's own class could still compute what the layer does."""
        return True

    def _bnorm_revert(self) -> None:
        """Take back the class that the layer had before, or PyTorch's if it had none."""
        for name in [name for name in vars(self) if name.startswith("_bnorm_")]:
            if name != "_bnorm_not_folded":
                del vars(self)[name]
        vars(self).pop("cls_to_become", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for upgrade in upgrades:
            upgrade(self)

    def named_modules(self, *args: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(self, internals.BatchNormBase):
            interop.introduce_to_opacus(type(self))
        return super().named_modules(*args, **keywords)

    def __prepare_scriptable__(self) -> None:
        interop.refuse_script()


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Return the modules of a model that a user passed, each brought up to date."""
    if not isinstance(model, nn.Module):
        raise BadTypeError(f"model is of type {type(model).__name__}; pass a torch.nn.Module")
    modules = list(model.modules())
    for module in modules:
        for upgrade in upgrades:
            upgrade(module)
    return modules
