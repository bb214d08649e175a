"""`fold`, which merges each BatchNorm into the layer before it, or else into the one after it.

`watching` follows one call of the model, and `pairs` decides from it what can fold. For that,
`linearity` tries any layer that is not PyTorch's own, `reshapes` follows the channels, and `paths`
reads the model's `bytecode` for the paths that the call did not take. `merging` has the arithmetic.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.definition import activations
from bnorm.errors import BadValueError, Error, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers import swap
from bnorm.torch.layers.base import Layer, modules_of, options_of
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.layers.patched import Patched
from bnorm.torch.options import PYTORCH
from bnorm.torch.tools import comparison, measuring, porting
from bnorm.torch.tools.folding import merging
from bnorm.torch.tools.folding.pairs import Pairing
from bnorm.torch.tools.folding.watching import Watch


class _Snapshot(NamedTuple):
    kind: type[nn.Module]
    state: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> "_Snapshot":
        return cls(type(module), measuring.state_of(module))


@contextlib.contextmanager
def _undone_on_error(modules: list[nn.Module]) -> Iterator[None]:
    """No tensor is written in the block, so each module's class and tables are all its state."""
    snapshots = list(map(_Snapshot.of, modules))
    try:
        yield
    except BaseException:
        for module, (kind, state) in zip(modules, snapshots, strict=True):
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(state)
        raise


def _what_is_left(norm: nn.Module, children: list[nn.Module]) -> nn.Module:
    left = [child for child in children if type(child) is not nn.Identity]
    if activation := activations.parse(options_of(norm).activation):
        left.append(porting.as_module(activation))
    if len(left) == 1:
        return left[0].eval()
    return (nn.Sequential(*left) if left else nn.Identity()).eval()


def _agree(want: list[Tensor], got: list[Tensor], spacing: float) -> bool:
    """Rounding builds up over a deep network, to some tens of spacings."""
    limit = min(4000 * spacing, 0.08)
    is_same = [each.shape for each in want] == [each.shape for each in got]
    for before, after in zip(want, got, strict=True) if is_same else ():
        before, after = before.cpu().double(), after.cpu().double()
        sizes = before[before.isfinite()].abs()
        size = float(sizes.max()) if sizes.numel() else 0.0
        is_same &= torch.allclose(after, before, rtol=0, atol=limit * size, equal_nan=True)
    return is_same


def _differs_by_rounding(
    call: Callable[[], list[Tensor]],
    want: list[Tensor],
    unfolded: dict[nn.Module, merging.Forward],
    spacing: float,
) -> bool:
    """Check each folded layer by itself, and give the rest of the model that pair's old result.

    Rounding alone can change a model's outputs by much, as when it swaps two scores in a sort.
    """
    agreed = []

    def check(layer: nn.Module, args: Any, keywords: Any, result: Tensor) -> Tensor:
        old = unfolded[layer](*args, *keywords.values())
        agreed.append(_agree([old], [result], spacing))
        return old

    with contextlib.ExitStack() as stack:
        for layer in unfolded:
            stack.enter_context(layer.register_forward_hook(check, with_kwargs=True))
        return _agree(want, call(), spacing) and all(agreed)


def _require_foldable(modules: list[nn.Module]) -> None:
    model, *_ = modules
    if model.training or any(
        isinstance(m, internals.BatchNormBase) and m.training for m in modules
    ):
        raise BadValueError("the model is in training mode; call model.eval() first")
    is_sharded = any(map(internals.is_sharded, modules))
    if is_sharded or any(map(measuring.is_distributed, model.parameters())):
        raise UnsupportedError(
            "the model's parameters are sharded, and folded ones would not replace them. Load its "
            "full state dict into a copy that is not sharded, and fold that"
        )


def _fold_pairs(watch: Watch) -> dict[nn.Module, merging.Forward]:
    """Fold what can be folded, and return how each changed layer computed its pair before."""
    pairing, modules = Pairing(watch), dict(watch.model.named_modules())
    pairs = {name: pairing.pair(each) for name, each in modules.items() if swap.is_layer(each)}
    left, unfolded = {}, dict[nn.Module, merging.Forward]()
    for name, pair in pairs.items():
        norm = modules[name]
        result = pair if isinstance(pair, str) else merging.merged(norm, pair)
        if isinstance(pair, str) or isinstance(result, str):
            vars(norm)["_bnorm_not_folded"] = result
            continue
        layer = pair.layer
        unfolded[layer] = merging.unfolded(norm, pair, unfolded.get(layer))
        layer.weight, layer.bias = result
        vars(layer)["_bnorm_folded"] = (*vars(layer).get("_bnorm_folded", ()), name)
        left[norm] = _what_is_left(norm, pair.children)
    for children in map(internals.children, modules.values()):
        children.update({name: left[each] for name, each in children.items() if each in left})
    return unfolded


def fold(model: nn.Module, *inputs: Any, **keywords: Any) -> nn.Module:
    """Fold each BatchNorm into the convolution or Linear beside it, for inference, in place.

    It watches one call to find the pairs, leaves any that another path through the model's code
    could part, and checks the outputs afterwards. `report` says why a BatchNorm is left. What
    remains needs bnorm only if such a layer has one of bnorm's options.

    Args:
        model: A module in eval mode that is not sharded.
        *inputs, **keywords: An example of the model's arguments.

    Returns:
        The model.

    Raises:
        bnorm.Error: If the model is in training mode or sharded, returns no tensor, or would give
            other outputs. Whatever is raised, the model is left exactly as it was.
    """
    modules = modules_of(model)
    _require_foldable(modules)

    def call() -> list[Tensor]:
        return comparison.outputs_of(model, inputs, keywords)

    # These are watched as their own classes, and get bnorm's back if they stay.
    with_options: dict[nn.Module, _Snapshot] = {
        module: _Snapshot.of(module)
        for module in modules
        if isinstance(module, Patched) and module._bnorm_options is not PYTORCH
    }
    with _undone_on_error(modules), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in modules:
            if isinstance(module, BatchNorm):
                vars(module).pop("_bnorm_record", None)
            elif isinstance(module, Patched):
                module._bnorm_become(module._bnorm_original)
        want = (watch := Watch(model)).run(call)
        if not want:
            raise BadValueError("the model returned no tensor, so folding cannot be checked")
        unfolded = _fold_pairs(watch)
        try:
            spacing = watch.coarsest()
            is_same = _agree(want, call(), spacing)
            is_same = is_same or _differs_by_rounding(call, want, unfolded, spacing)
        except Exception as error:
            raise Error(f"the folded model fails ({error}), so it is left as it was") from error
        if not is_same:
            raise Error("folding would change this model's outputs, so it is left as it was")
    for module in list(model.modules()):
        if module in with_options:
            module.__class__, state = with_options[module]
            vars(module).update(state | vars(module), _bnorm_record=None)
        elif isinstance(module, Layer):
            module._bnorm_revert()
    return model
