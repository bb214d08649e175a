"""Tools that know a BatchNorm by its exact class, and so would pass over ours."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx, nn

from bnorm.errors import UnsupportedError
from bnorm.torch import internals

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def refuse_options(module: Any, tool: str) -> NoReturn:
    names = ", ".join(module._bnorm_options.beyond_pytorch())
    names = names.replace("has_more_inputs", "residual or mask")
    raise UnsupportedError(
        f"{tool} would drop the {names} of {module}. "
        "Write that part of the model with PyTorch's own modules, or leave this layer out"
    )


def as_leaf(module: Any, x: fx.Proxy, residual: object = None, mask: object = None) -> object:
    """To `torch.fx` the layer is one call, as a stock one is, so that it still follows its mode."""
    tracer: Any = x.tracer
    if module is tracer.root or internals.has_forward_hooks(module):
        raise UnsupportedError(
            "torch.fx cannot trace a bnorm layer that has hooks or is the whole model; "
            "call bnorm.torch.revert first"
        )
    if module._bnorm_options.torch_compatible and not module._bnorm_options.uses_aten:
        warnings.warn(
            "torch.fx is tracing a model with bnorm's layers. A pass that looks for PyTorch's "
            "BatchNorm, such as quantization or folding, will leave them in place; call "
            "bnorm.torch.revert first",
            RuntimeWarning,
            stacklevel=1,
        )
    args = (x,) if residual is None else (x, residual)
    return tracer.create_proxy(
        "call_module", tracer.path_of_module(module), args, {} if mask is None else {"mask": mask}
    )


def _as_stock(module: nn.Module, tool: str) -> nn.Module:
    """Return PyTorch's own module on the same tensors."""
    stock: Any = copy.copy(module)
    if hasattr(stock, "_bnorm_revert"):
        stock._bnorm_revert()
    if hasattr(stock, "_bnorm_options") and stock._bnorm_options.beyond_pytorch():
        refuse_options(stock, tool)
    return stock


def introduce_to_opacus(kind: type) -> None:
    """Have Opacus refuse and replace this class as it does PyTorch's.

    Otherwise it trains the layer, whose batch statistics void the privacy bound. It may be imported
    at any time, and walks the model before it looks a class up, so the walk calls this.
    """
    if torch.compiler.is_compiling():
        return
    validator = getattr(sys.modules.get("opacus.validators"), "ModuleValidator", None)
    if validator is not None and kind not in validator.VALIDATORS:
        fix = validator.FIXERS[nn.BatchNorm2d]
        validator.FIXERS[kind] = lambda module, **given: fix(_as_stock(module, "Opacus"), **given)
        validator.VALIDATORS[kind] = validator.VALIDATORS[nn.BatchNorm2d]


def _fuse_as_stock(method: Callable[..., object], is_qat: bool, *modules: nn.Module) -> Any:
    return method(is_qat, *(_as_stock(module, "quantization") for module in modules))


class Quantized(nn.Module):
    """It stands for PyTorch's quantized class in a table, which may hold only classes."""

    @classmethod
    def from_float(cls, module: nn.Module, **options: object) -> nn.Module:
        stock, (_, quantized) = _as_stock(module, "quantization"), internals.quantization_tables()
        return quantized[type(stock)].from_float(stock, **options)


def enter_in_quantization(ours: dict[type, type]) -> None:
    """Wherever its tables have a stock class, add ours beside it."""
    fusers, quantized = internals.quantization_tables()
    for kinds, method in list(fusers.items()):
        if any(kind in _STOCK for kind in kinds):
            ours_kinds = tuple(ours.get(kind, kind) for kind in kinds)
            fusers[ours_kinds] = functools.partial(_fuse_as_stock, method)
    quantized.update({ours[stock]: Quantized for stock in _STOCK if stock in quantized})
