"""`fold`, which merges each BatchNorm into the layer before it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.definition import activations
from bnorm.errors import BadValueError, Error, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers.base import Base
from bnorm.torch.layers.common import Ours, modules_of
from bnorm.torch.layers.options import WithOptions
from bnorm.torch.tools import comparison, measuring, pairs, porting

_NOT_FINITE = "the folded weights would not be finite, as with a negative variance"


def _state_of(module: nn.Module) -> dict[str, Any]:
    return {k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()}


def _with_own_tables(module: nn.Module) -> nn.Module:
    other = object.__new__(type(module))
    vars(other).update(_state_of(module))
    return other


class _Snapshot(NamedTuple):
    kind: type[nn.Module]
    state: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> "_Snapshot":
        return cls(type(module), _state_of(module))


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


def _folded(layer: Any, norm: Any, eps: float) -> tuple[nn.Parameter, nn.Parameter]:
    """Return the weight and the bias with which the layer alone does the work of both."""

    def wide(tensor: Tensor | None, absent: float = 0.0) -> Any:
        # It moves first, since Apple's GPUs have no float64.
        return absent if tensor is None else tensor.detach().cpu().double()

    gamma = None if isinstance(norm, WithOptions) and norm.fix_gamma else norm.weight
    scale, old = wide(gamma, 1.0) / (wide(norm.running_var) + eps).sqrt(), layer.weight
    if isinstance(layer, pairs.TRANSPOSED):  # its weight is (inputs, outputs of a group, ...)
        factors = scale.reshape(layer.groups, -1).repeat_interleave(len(old) // layer.groups, 0)
    else:
        factors = scale
    weight = wide(old) * factors.reshape(*factors.shape, *[1] * (old.dim() - factors.dim()))
    bias = (wide(layer.bias) - wide(norm.running_mean)) * scale + wide(norm.bias)
    like = old if layer.bias is None else layer.bias
    return (
        nn.Parameter(torch.empty_like(old).copy_(weight.to(old.dtype)), old.requires_grad),
        nn.Parameter(bias.to(like.dtype).to(like.device), like.requires_grad),
    )


def _unfolded(layer: nn.Module, norm: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return a function that computes the pair as it is now, without what follows the BatchNorm."""
    layer, norm = _with_own_tables(layer), _with_own_tables(norm)
    children = internals.children(norm)
    children.update(dict.fromkeys(children, nn.Identity()))
    if isinstance(norm, WithOptions):
        norm.activation = None
    return lambda x: norm.forward(layer.forward(x))


def _what_is_left(norm: nn.Module, children: list[nn.Module]) -> nn.Module:
    left = [child for child in children if type(child) is not nn.Identity]
    if isinstance(norm, WithOptions) and (activation := activations.parse(norm.activation)):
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
    unfolded: dict[nn.Module, Callable[[Tensor], Tensor]],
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


def fold(model: nn.Module, *inputs: Any, **keywords: Any) -> nn.Module:
    """Fold each BatchNorm into the convolution or Linear before it, for inference. In place.

    It watches `model(*inputs, **keywords)` to find the pairs, leaves any that another path through
    the model's code could part, and checks the outputs afterwards. `report` says why a BatchNorm is
    left. What remains needs bnorm only if such a layer has one of bnorm's options.
    """
    modules = modules_of(model)
    _require_foldable(modules)

    def call() -> list[Tensor]:
        return comparison.outputs_of(model, inputs, keywords)

    # These are watched as their own classes, and get bnorm's back if they stay.
    with_options: dict[nn.Module, _Snapshot] = {
        module: _Snapshot.of(module)
        for module in modules
        if isinstance(module, Ours) and not module._bnorm_can_revert()
    }
    with _undone_on_error(modules), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in modules:
            if isinstance(module, Base):
                vars(module).pop("_bnorm_record", None)
            elif isinstance(module, Ours):
                module._bnorm_revert()
        want = (watch := pairs.Watch(model)).run(call)
        if not want:
            raise BadValueError("the model returned no tensor, so folding cannot be checked")
        left, unfolded = {}, {}
        for norm, pair in watch.pairs().items():
            if isinstance(pair, str):
                vars(norm)["_bnorm_not_folded"] = pair
                continue
            weight, bias = _folded(pair.before, norm, pair.eps)
            if not (weight.isfinite().all() and bias.isfinite().all()):
                vars(norm)["_bnorm_not_folded"] = _NOT_FINITE
                continue
            unfolded[pair.before] = _unfolded(pair.before, norm)
            pair.before.weight, pair.before.bias = weight, bias
            left[norm] = _what_is_left(norm, pair.children)
        for children in map(internals.children, modules):
            children.update({name: left[each] for name, each in children.items() if each in left})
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
        elif isinstance(module, Ours):
            module._bnorm_revert()
    return model
