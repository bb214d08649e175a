"""`fold`, which merges each BatchNorm into the layer before it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.definition import activations
from bnorm.errors import BadValueError, Error
from bnorm.torch import internals
from bnorm.torch.layers.base import Base
from bnorm.torch.layers.common import Ours, modules_of
from bnorm.torch.tools import comparison, pairs, porting


@contextlib.contextmanager
def _undone_on_error(modules: list[nn.Module]) -> Iterator[None]:
    """No tensor is written in the block, so each module's class and tables are all its state."""
    states = [
        {k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()}
        for module in modules
    ]
    kinds = list(map(type, modules))
    try:
        yield
    except BaseException:
        for module, kind, state in zip(modules, kinds, states, strict=True):
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(state)
        raise


def _absorb(layer: Any, norm: Any, eps: float) -> None:
    def wide(tensor: Tensor | None, absent: float = 0.0) -> Any:
        return absent if tensor is None else tensor.detach().to("cpu", torch.float64)

    gamma = None if isinstance(norm, Base) and norm.fix_gamma else norm.weight
    scale, old = wide(gamma, 1.0) / (wide(norm.running_var) + eps).sqrt(), layer.weight
    if isinstance(layer, pairs.TRANSPOSED):  # its weight is (inputs, outputs of a group, ...)
        factors = scale.reshape(layer.groups, -1).repeat_interleave(len(old) // layer.groups, 0)
    else:
        factors = scale
    weight = wide(old) * factors.reshape(*factors.shape, *[1] * (old.dim() - factors.dim()))
    bias = (wide(layer.bias) - wide(norm.running_mean)) * scale + wide(norm.bias)
    like = old if layer.bias is None else layer.bias
    layer.weight = nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad)
    layer.bias = nn.Parameter(bias.to(like.device, like.dtype), like.requires_grad)


def _what_is_left(norm: nn.Module, children: list[nn.Module]) -> nn.Module:
    left = [child for child in children if type(child) is not nn.Identity]
    if isinstance(norm, Base) and (activation := activations.parse(norm.activation)):
        left.append(porting.as_module(activation))
    if len(left) == 1:
        return left[0].eval()
    return (nn.Sequential(*left) if left else nn.Identity()).eval()


def _require_same(want: list[Tensor], got: list[Tensor], spacing: float) -> None:
    """Rounding builds up over a deep network, to some tens of spacings."""
    limit = min(4000 * spacing, 0.08)
    is_same = [each.shape for each in want] == [each.shape for each in got]
    for before, after in zip(want, got, strict=True) if is_same else ():
        before, after = before.cpu().double(), after.cpu().double()
        sizes = before[before.isfinite()].abs()
        size = float(sizes.max()) if sizes.numel() else 0.0
        is_same &= torch.allclose(after, before, rtol=0, atol=limit * size, equal_nan=True)
    if not is_same:
        raise Error("folding would change this model's outputs, so it is left as it was")


def fold(model: nn.Module, *inputs: Any, **keywords: Any) -> nn.Module:
    """Fold each BatchNorm into the convolution or Linear before it, for inference. In place.

    It watches `model(*inputs, **keywords)` to find the pairs, and checks the outputs afterwards.
    `report` says why any BatchNorm is left. What remains needs no bnorm.
    """
    modules = modules_of(model)
    if model.training or any(
        isinstance(m, internals.BatchNormBase) and m.training for m in modules
    ):
        raise BadValueError("the model is in training mode; call model.eval() first")

    def call() -> list[Tensor]:
        return comparison.outputs_of(model, inputs, keywords)

    with _undone_on_error(modules), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in modules:
            if isinstance(module, Base):
                vars(module).pop("_bnorm_record", None)
            elif isinstance(module, Ours):
                module._bnorm_revert()
        want = (watch := pairs.Watch(model)).run(call)
        if not want:
            raise BadValueError("the model returned no tensor, so folding cannot be checked")
        left = {}
        for norm, pair in watch.pairs().items():
            if isinstance(pair, str):
                vars(norm)["_bnorm_not_folded"] = pair
            else:
                _absorb(pair.before, norm, pair.eps)
                left[norm] = _what_is_left(norm, pair.children)
        for children in map(internals.children, modules):
            children.update({name: left[each] for name, each in children.items() if each in left})
        try:
            got = call()
        except Exception as error:
            raise Error(f"the folded model fails ({error}), so it is left as it was") from error
        _require_same(want, got, watch.coarsest())
    # A layer that is given a mask has no stock form.
    for module in list(model.modules()):
        if isinstance(module, Ours) and module not in watch.masked:
            module._bnorm_revert()
    return model
