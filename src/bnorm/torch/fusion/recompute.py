"""`recompute=True`: drop what later layers saved of a BatchNorm's result, and rebuild it from x.

The result's storage is given a recipe. After the result's first use, and at each BatchNorm, a
sweep goes back over the new nodes of the graph. Wherever one has saved that storage, the recipe
takes the tensor's place. No hook is in force meanwhile, so any part of a model may be called.
"""

import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from bnorm.arrays.torch_tensors import TORCH
from bnorm.torch import internals
from bnorm.torch.fusion import aliases, tensors
from bnorm.torch.fusion.origins import ByKernels, ByPyTorch, Origin
from bnorm.torch.fusion.saved import Form, Holder, Rebuilt, Recipe
from bnorm.torch.fusion.tensors import Arguments, Function, Keywords
from bnorm.torch.ops import kernels
from bnorm.torch.ops.saving import Kept
from bnorm.torch.request import Request

# A block's result needs its residual, which is the result of the block before. Rebuilding one
# rebuilds all that it depends on, so every so often one is kept.
_LONGEST_CHAIN = 8
# A write through `.data` or NumPy leaves the version alone, so about this many values are compared.
_SAMPLE = 1024
# A residual is looked for among the saved tensors of this many nodes before the BatchNorm.
_ANCESTORS = 64
_DEVICES = ("cpu", "cuda", "mps", "xpu")  # The tensors of some others have no memory to compare.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Result(NamedTuple):
    """A storage whose values a recipe gives. The BatchNorm's node is what keeps the recipe."""

    recipe: weakref.ref[Recipe]
    dtype: torch.dtype
    size: int
    version: int
    sample: Tensor


_results = weakref.WeakKeyDictionary[torch.UntypedStorage, _Result]()


def _sample(tensor: Tensor, size: int) -> Tensor:
    """Return a view of values spread over the storage, by a step that meets every channel."""
    step = max(size // _SAMPLE, 1)
    while math.gcd(step, size) > 1:
        step += 1
    return tensor.detach().as_strided((size // step,), (step,), 0).view(_BITS[tensor.itemsize])


def _is_ordinary(value: object) -> bool:
    if type(value) not in (Tensor, tensors.Watched):
        return False
    assert isinstance(value, Tensor)
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_neg())
    return is_dense and internals.has_memory(value)


def recipe_of(tensor: Tensor) -> Recipe | None:
    """Return the recipe of the tensor's storage, if that still has the values which it gives."""
    if not _is_ordinary(tensor) or (result := _results.get(tensor.untyped_storage())) is None:
        return None
    if (tensor.dtype, internals.version(tensor)) != (result.dtype, result.version):
        return None
    is_whole = tensor.untyped_storage().nbytes() >= result.size * tensor.itemsize
    if not is_whole or TORCH.is_capturing(str(tensor.device)):  # A capture can compare nothing.
        return None
    return result.recipe() if torch.equal(_sample(tensor, result.size), result.sample) else None


def _note(result: Tensor, recipe: Recipe) -> bool:
    """Give a new result its recipe, unless it is to be kept."""
    holder = recipe.holder()
    if holder is None or recipe.depth > _LONGEST_CHAIN or not _is_ordinary(result):
        return False
    if not (size := result.numel()) or result.storage_offset() or not recipe.form.fits(result):
        return False
    holder.held = (*holder.held, recipe)
    version, sample = internals.version(result), _sample(result, size).clone()
    _results[result.untyped_storage()] = _Result(
        weakref.ref(recipe), result.dtype, size, version, sample
    )
    return True


def _edges(node: Node) -> list[Node]:
    is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    edges = internals.all_edges(node) if is_function else node.next_functions
    return [before for before, _ in edges if before is not None]


def _saved_by(node: Node) -> Iterator[tuple[str, internals.SavedTensor, Tensor]]:
    """Yield each tensor that the node holds as it is, with its name and autograd's record."""
    for name in internals.saved_names(type(node)):
        for record in internals.saved_under(node, name):
            if record.unpack_hook is None and _is_ordinary(tensor := record.data):
                assert isinstance(tensor, Tensor)
                yield name, record, tensor


def _replace_saved(node: Node) -> None:
    replacements = []
    for name, record, tensor in _saved_by(node):
        # A detached tensor is kept, since then nothing obliges the user to leave x unchanged.
        is_attached = name == "result" or tensor.grad_fn is not None
        if is_attached and (recipe := recipe_of(tensor)) and internals.can_unpack(node, name):
            replacements.append((record, Rebuilt.in_place_of(tensor, recipe)))
    for record, rebuilt in replacements:
        record.register_hooks(lambda _, rebuilt=rebuilt: rebuilt, Rebuilt.get)  # type: ignore[misc]


def _sweep(newest: Node) -> None:
    """Visit each node that leads to this one, and that no sweep has visited."""
    waiting = [newest]
    while waiting:
        node = waiting.pop()
        if (before := _edges(node)) and not node.metadata.get("bnorm"):  # type: ignore[attr-defined]
            node.metadata["bnorm"] = True  # type: ignore[index]
            _replace_saved(node)
            waiting += before


def _as_rebuilt(tensor: Tensor) -> Rebuilt | None:
    recipe = None if tensor.grad_fn is None else recipe_of(tensor)
    return None if recipe is None else Rebuilt.in_place_of(tensor, recipe)


def _is_saved_before(tensor: Tensor, norm: Node) -> bool:
    """Whether a node that leads to the BatchNorm saved the tensor, so that holding it is free."""
    nodes = [norm]
    for node in nodes:
        for name, _, saved in _saved_by(node):
            is_same = saved.untyped_storage() is tensor.untyped_storage()
            if is_same and internals.can_unpack(node, name):
                return True
        nodes += [each for each in _edges(node) if each not in nodes][: _ANCESTORS - len(nodes)]
    return False


def _begin(z: Tensor, x: Tensor, origin: Origin | None, holder: Holder) -> bool:
    has_recipe = False
    if origin is not None and _is_ordinary(x) and (form := Form.of(z)).fits(x):
        recipe = Recipe(origin, form, weakref.ref(holder), _as_rebuilt(x) or Kept(x))
        has_recipe = _note(z, recipe)
    _sweep(z.grad_fn)  # type: ignore[arg-type]
    return has_recipe


def begin(z: Tensor, x: Tensor, norm: kernels.Node) -> bool:
    """Give a result of bnorm's kernels its recipe, and say whether it has one."""
    with internals.without_subclasses():
        return _begin(z, x, ByKernels(norm.context) if norm.keeps_x else None, norm)


class _UntilBackward:
    """The holder for one of PyTorch's own nodes, which takes no attribute."""

    held: tuple[object, ...] = ()

    def release(self, gradients: object) -> None:
        self.held = ()


def after_stock(z: Tensor, request: Request) -> Tensor:
    """Give the result of PyTorch's operator its recipe, if one call of that was all that ran."""
    node, x = z.grad_fn, request.inputs.x
    if node is None or "BatchNormBackward" not in node.name() or x.device.type not in _DEVICES:
        return z
    holder = _UntilBackward()
    if not _begin(z, x, ByPyTorch(request, z), holder):
        return z
    node.register_prehook(holder.release)
    return tensors.watch(z, FOLLOWER)


def follow(result: Tensor, recipe: Recipe | None) -> Tensor:
    """Sweep from a new result. If it has a recipe, do the same again after its first use."""
    with internals.without_subclasses():
        node = result.grad_fn
        if node is None:
            return result
        has_recipe = recipe is not None and _note(result, recipe)
        if not has_recipe:
            _sweep(node)
    return tensors.watch(result, FOLLOWER) if has_recipe else result


def _whole_recipe(tensor: Tensor) -> Recipe | None:
    """As `recipe_of`, but None for a view that is not the whole result."""
    rebuilt = _as_rebuilt(tensor)
    if rebuilt is None or rebuilt.offset or not rebuilt.recipe.form.fits(tensor):
        return None
    return rebuilt.recipe


def _recipe_of_sum(first: object, second: object, in_place: bool) -> Recipe | None:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    if not (_is_ordinary(first) and _is_ordinary(second)):
        return None
    if first.device != second.device or not Form.of(first).fits(second):
        return None
    for z, residual in (first, second), (second, first):
        if (recipe := _whole_recipe(z)) is None or not recipe.can_add:
            continue
        if rebuilt := _as_rebuilt(residual):
            return recipe.plus(rebuilt)
        is_overwritten = in_place and residual is first
        if not is_overwritten and _is_saved_before(residual, z.grad_fn):  # type: ignore[arg-type]
            return recipe.plus(Kept(residual))
    return None


class _Follower(tensors.Watcher):
    """It passes a recipe on through an add and an activation, both of which PyTorch runs."""

    def run(self, function: Function, args: Arguments, kwargs: Keywords) -> object:
        if internals.saved_tensor_hooks() or internals.is_intercepted():
            return function(*args, **kwargs)
        before = after = None
        with internals.without_subclasses():
            if function in aliases.ADDS and aliases.is_plain_add(args, kwargs):
                after = _recipe_of_sum(args[0], args[1], in_place=aliases.ADDS[function])
            elif function in aliases.ACTIVATIONS and args and _is_ordinary(args[0]):
                found, before = aliases.activation(function, args, kwargs), _whole_recipe(args[0])
                if found and before and before.can_activate:
                    after = before.activated(found.activation)
        result = function(*args, **kwargs)
        if type(result) is not Tensor or not torch.is_grad_enabled():
            return result
        if before and after and result is args[0] and result.grad_fn is not None:
            # An activation in place may have saved a copy of its input.
            for name, _, copy in _saved_by(result.grad_fn):
                if name == "self":
                    _note(copy, before)
        return follow(result, after)


FOLLOWER = _Follower()
