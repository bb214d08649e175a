"""The tensors that a fused BatchNorm returns, and how each turns into a plain one."""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import gpu, internals
from bnorm.torch.fusion import nodes
from bnorm.torch.fusion.habits import VALUES
from bnorm.torch.fusion.recipes import Recipe


class Open(Tensor):
    """Its next use may be merged with its BatchNorm. `pending` supplies `__torch_function__`."""

    recipe: Recipe


class Watched(Open):
    """It has its values, so code that bypasses `__torch_function__` reads it like any tensor."""


class Pending(Open):
    """It has a shape and a place in the graph, and no memory."""

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached by what bypasses `__torch_function__`: TorchScript, `vmap`, autograd itself."""
        internals.map_only(Pending, lambda z: _fill(z, _give_up(z, str(func))), (args, kwargs))
        with internals.without_dispatch():
            return func(*args, **(kwargs or {}))


def _on_alias(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **keywords: Any) -> Any:
        return getattr(self.view_as(self), name)(*args, **keywords)

    return method


class Filled(Tensor):
    """A `Pending` that got its values while others referred to it, so it could not be exchanged."""

    __torch_function__ = internals.NOT_ASKED  # type: ignore[assignment]
    __torch_dispatch__ = vars(Pending)["__torch_dispatch__"]


# These refuse any subclass, or would name it.
READERS = ("numpy", "tolist", "__array__", "__repr__", "__reduce_ex__", "__deepcopy__")
for _name in READERS:
    setattr(Filled, _name, _on_alias(_name))


class _Opened(threading.local):
    def __init__(self) -> None:
        # Bounded, since no call of the model ends while only its parts are called.
        self.tensors: collections.deque[weakref.ref[Tensor]] = collections.deque(maxlen=4096)


opened = _Opened()


def open_up(z: Any, recipe: Recipe) -> Tensor:
    if type(z) is Tensor:
        if recipe.source is not None:
            recipe.source.made(z, None)
        z.__class__ = Watched
    z.recipe = recipe
    recipe.link.z = reference = weakref.ref(z)
    opened.tensors.append(reference)
    return z


def become(z: Any, other: Tensor) -> None:
    """The Python object z takes the other's place, and the other z's."""
    internals.exchange(z, other)
    z.__class__, other.__class__ = type(other), type(z)


def _give_up(z: Any, user: str) -> Recipe:
    recipe: Recipe = z.recipe
    recipe.guess.saw(VALUES)
    recipe.link.is_observed = True
    if not recipe.is_used:
        recipe.habit.reason = f"its output goes to {user}"
    return recipe


def _values(recipe: Recipe) -> Tensor:
    if recipe.has_left_its_stream():
        recipe.habit.inputs_change = True  # so it computes at once from now on
        with gpu.back_on(recipe.stream, recipe.x):
            return recipe.make()[0]
    values = recipe.make()[0]
    if recipe.source is not None:
        recipe.source.made(values, None)
    return values


def _fill(z: Any, recipe: Recipe) -> None:
    with internals.unobserved(), internals.without_dispatch():
        Tensor.data.__set__(z, _values(recipe))  # type: ignore[attr-defined]
    z.__class__ = Filled
    del z.recipe


def settle(z: Any, user: str) -> None:
    """Give z its own values, and end its part in fusion."""
    if not isinstance(z, Open):  # it stood twice among the arguments
        return
    recipe = _give_up(z, user)
    if type(z) is Watched:
        z.__class__ = Tensor  # type: ignore[assignment]
        del z.recipe
        return
    with internals.unobserved():
        if recipe.is_used or internals.holders(z) > 1:
            _fill(z, recipe)
        else:
            become(z, nodes.pass_on((_values(recipe),), z))
            del z.recipe
