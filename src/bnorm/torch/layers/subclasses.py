"""Layers that keep their own class and behaviour, and still get bnorm's kernels.

Such a layer is given a subclass of its class, made here, whose forward wraps the layer's own.
"""

import functools
import inspect
from typing import Any

import torch
from torch import fx, nn

from bnorm.torch import internals, routes
from bnorm.torch.layers import catching, frozen, interop
from bnorm.torch.layers.adopted import Adopted, base_for

_is_traced = torch.compiler.is_dynamo_compiling


def _finds_its_base_by_type(member: object) -> bool:
    """Whether a method may say `super(type(self), self)`, or `super(self.__class__, self)`."""
    if not inspect.isfunction(member) or member.__name__ == "__init__":
        return False
    names = set(inspect.unwrap(member).__code__.co_names)
    return "super" in names and not names.isdisjoint({"type", "__class__"})


def _bases_and_methods(original: type) -> tuple[tuple[type, ...], dict[str, object]]:
    """Return what the subclass is made of, so that a `super` by type skips the original still.

    Such a `super` starts at the subclass's first base. That base has the methods which the original
    inherits, and the subclass itself has those with which the original overrides them.
    """
    ours = base_for(original)
    if not any(map(_finds_its_base_by_type, vars(original).values())):
        return (ours, original), {}
    taken = {name for kind in ours.__mro__ if kind not in nn.Module.__mro__ for name in vars(kind)}
    own, inherited = dict[str, object](), dict[str, object]()
    for name, member in vars(original).items():
        if inspect.isfunction(member) and name not in taken:
            owner = next((base for base in original.__mro__[1:] if name in vars(base)), None)
            if owner is not None:
                own[name], inherited[name] = member, vars(owner)[name]
    return (ours, type(original)(original.__name__, (original,), inherited)), own


@functools.cache
def adopted(original: type[nn.Module]) -> type:
    is_frozen = not issubclass(original, internals.BatchNormBase)

    @functools.wraps(original.forward)
    def forward(self: Adopted, *args: Any, **keywords: Any) -> Any:
        if getattr(self, "_bnorm_original", None) is not original:
            # The layer was lazy, and has been built since this method was looked up.
            return self.forward(*args, **keywords)
        is_plain = args and not (self._bnorm_given or self._bnorm_group or _is_traced())
        if is_plain and routes.leaves_to_its_own_forward(args[0], self._bnorm_record):
            return original.forward(self, *args, **keywords)
        if torch.compiler.is_compiling():
            if self._bnorm_changes_training():
                return catching.forward_outside_compiler(self, *args, **keywords)
        elif args and isinstance(args[0], fx.Proxy):
            if self._bnorm_group is not None or self._bnorm_given:
                return interop.as_leaf(self, args[0])
        elif not is_frozen:
            return catching.forward(self, *args, **keywords)
        elif len(args) == 1 and not keywords:
            y = frozen.forward(self, original, args[0], self._bnorm_record)
            if y is not None:
                return y
        return original.forward(self, *args, **keywords)

    def reduce(self: Adopted, protocol: object) -> tuple[object, ...]:
        return new_adopted, (original,), self.__getstate__()

    bases, members = _bases_and_methods(original)
    members |= {"forward": forward, "__reduce_ex__": reduce}
    members |= {"_bnorm_original": original, "__module__": original.__module__}
    return type(original)(original.__name__, bases, members)  # type: ignore[misc]


def new_adopted(original: type) -> nn.Module:
    """Pickles name this function, as they cannot name a class that was made at run time."""
    return object.__new__(adopted(original))
