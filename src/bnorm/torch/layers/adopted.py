"""What bnorm adds to a layer that keeps its own class: synchronization, and some options."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers import classes, options
from bnorm.torch.layers.common import Ours
from bnorm.torch.layers.freezing import KeepsFrozenStatistics
from bnorm.torch.ops import sync
from bnorm.torch.ops.request import Peers

# The others would need a say in what the layer's own forward does around `batch_norm`.
OPTIONS = ("frozen", "ghost", "renorm", *options.SAFE_RULES)


class Adopted(Ours):
    _bnorm_original: type[nn.Module]
    # It holds the process group if the layer synchronizes. None is a group too: that of all.
    _bnorm_group: tuple[ProcessGroup | None] | None = None
    # The layer had attributes of these names before it was taken over, so they are no options.
    _bnorm_tags: tuple[str, ...] = ()
    _bnorm_given: tuple[str, ...] = ()  # These options have been set since.

    def _bnorm_options(self) -> dict[str, Any]:
        state = vars(self)
        return {name: state[name] for name in self._bnorm_given if state.get(name)}

    def _bnorm_peers(self) -> Peers | None:
        group = self._bnorm_group
        return sync.peers(*group) if group is not None and self.training else None

    def _bnorm_changes_training(self) -> bool:
        """Whether this call differs from what the layer's own class would compute."""
        return bool(self.training and self._bnorm_given) or self._bnorm_peers() is not None

    def _bnorm_can_revert(self) -> bool:
        is_synchronized = self._bnorm_group is not None and not isinstance(self, nn.SyncBatchNorm)
        return not is_synchronized and self._bnorm_options().keys() <= set(options.SAFE_RULES)

    def _bnorm_revert(self) -> None:
        for name in self._bnorm_given:
            vars(self).pop(name, None)
        super()._bnorm_revert()
        classes.set_class(self, self._bnorm_original)


class AdoptedBatchNorm(Adopted, KeepsFrozenStatistics):
    """The layer's class is a subclass of PyTorch's, and not a frozen layer written by hand."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        options.living.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        is_option = name in options.PLAIN and name not in (*self._bnorm_tags, *self._bnorm_given)
        if is_option and not (value is None or callable(value) or isinstance(value, Tensor)):
            if name in OPTIONS:
                vars(self)["_bnorm_given"] = (*self._bnorm_given, name)
            elif value != options.PLAIN[name]:
                raise UnsupportedError(
                    f"{type(self).__name__} runs its own forward, so it cannot take the option "
                    f"{name}. Use one of bnorm's classes, or set the attribute before fuse"
                )
        if name == "renorm" and name in self._bnorm_given and getattr(self, "cls_to_become", None):
            # The layer is lazy, and the class that it becomes keeps the limits under other names.
            options.WithOptions.renorm.fset(self, value)  # type: ignore[attr-defined]
        super().__setattr__(name, value)

    def _bnorm_is_frozen(self) -> bool:
        return "frozen" in self._bnorm_options()


def base_for(original: type) -> type[Adopted]:
    return AdoptedBatchNorm if issubclass(original, internals.BatchNormBase) else Adopted
