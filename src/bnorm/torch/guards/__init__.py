"""The guards of a folded model: what a fold has changed can be used only by its partner.

`seals` stand in for the changed tensors, and `pairs` puts them into the two modules. `reshapes`
follows the channels from one to the other. `merging` has the arithmetic, and `states` uses it to
load a state dict. A guard never asks why a path was taken, so nothing here predicts one.
"""

import functools
from typing import NoReturn

from torch import nn

from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.guards import seals, states
from bnorm.torch.guards.pairs import LayerGuard, Pair


def refuse_to_save(*args: object, **keywords: object) -> NoReturn:
    raise UnsupportedError(
        "from_pretrained would give this folded model new BatchNorms. Call save_pretrained before "
        "you fold, and fold after loading"
    )


def guard_calls(model: nn.Module) -> None:
    if not internals.has_hook(model, seals.after_call):
        model.register_forward_pre_hook(seals.before_call)
        model.register_forward_hook(seals.after_call)


def guard_states(module: nn.Module) -> bool:
    """Guard the state of each module that holds a part of a pair. Return whether this one does."""
    holds = [*map(guard_states, module.children())]
    if not (any(holds) or vars(module).keys() & {"_bnorm_guard", "_bnorm_pairs"}):
        return False
    vars(module)[internals.LOAD_OWN_STATE] = functools.partial(states.load_folded, module)
    if hasattr(module, "save_pretrained") and any(
        "_bnorm_guard" in vars(m) for m in module.modules()
    ):
        vars(module)["save_pretrained"] = refuse_to_save
    return True


def _become_plain(pair: Pair) -> None:
    """The object itself changes, for the sake of any other model that shares it."""
    norm, left = pair.norm, pair.what_is_left()
    pair.remove()
    plain = (nn.Sequential(*left) if left else nn.Identity()).eval()
    hooks = {name: value for name, value in vars(norm).items() if "hook" in name}
    norm.__class__, norm.__dict__ = type(plain), vars(plain) | hooks


def remove(modules: list[nn.Module]) -> None:
    """Take the guards off, and leave plain modules."""
    pairs = dict[Pair | None, None]()
    for module in modules:
        own = vars(module)
        guard = own.get("_bnorm_guard")
        sides = (guard.takes, guard.gives) if isinstance(guard, LayerGuard) else (guard,)
        pairs |= dict.fromkeys(sides)
        own.pop("_bnorm_pairs", None)
        internals.remove_forward_hooks(module, seals.before_call, seals.after_call)
        for name in internals.LOAD_OWN_STATE, "save_pretrained":
            if getattr(own.get(name), "func", own.get(name)) in (
                states.load_folded,
                refuse_to_save,
            ):
                del own[name]
    lone = {}
    for pair in filter(None, pairs):
        if len(pair.what_is_left()) == 1:
            lone[pair.norm] = pair.plain()
        _become_plain(pair)
    for children in map(internals.children, modules):
        children.update({name: lone[each] for name, each in children.items() if each in lone})
