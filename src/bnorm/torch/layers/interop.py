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


def refuse_script() -> NoReturn:
    raise UnsupportedError(
        "TorchScript cannot compile bnorm's layers; call bnorm.torch.revert first"
    )


def refuse_options(module: Any, tool: str) -> NoReturn:
    names = ", ".join(module._bnorm_options()).replace("_was_given_residual", "residual or mask")
    raise UnsupportedError(
        f"{tool} would drop the {names} of {module}. Write that part of the model with PyTorch's "
        "own modules, or leave this layer out"
    )


def as_leaf(module: nn.Module, x: fx.Proxy, residual: object = None, mask: object = None) -> Any:
    """To `torch.fx` the layer is one call, as a stock one is, so that it still follows its mode."""
    tracer: Any = x.tracer
    if module is tracer.root or internals.has_forward_hooks(module):
        raise UnsupportedError(
            "torch.fx cannot trace a bnorm layer that has hooks or is the whole model; "
            "call bnorm.torch.revert first"
        )
    if vars(module).get("_bnorm_is_twin"):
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
    if hasattr(stock, "_bnorm_options") and stock._bnorm_options():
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


def _fuse_as_stock(method: Callable[..., Any], is_qat: bool, *modules: nn.Module) -> Any:
    return method(is_qat, *(_as_stock(module, "quantization") for module in modules))


class _Quantized:
    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def from_float(self, module: nn.Module, **options: Any) -> nn.Module:
        return self._kind.from_float(_as_stock(module, "quantization"), **options)


def enter_in_quantization(ours: dict[type, type]) -> None:
    """Wherever its tables have a stock class, add ours beside it."""
    from torch.ao.quantization.quantization_mappings import DEFAULT_STATIC_QUANT_MODULE_MAPPINGS

    fusers = internals.quantization_fusers()
    for kinds, method in list(fusers.items()):
        if any(kind in _STOCK for kind in kinds):
            ours_kinds = tuple(ours.get(kind, kind) for kind in kinds)
            fusers[ours_kinds] = functools.partial(_fuse_as_stock, method)
    for stock in _STOCK:
        if quantized := DEFAULT_STATIC_QUANT_MODULE_MAPPINGS.get(stock):
            DEFAULT_STATIC_QUANT_MODULE_MAPPINGS[ours[stock]] = _Quantized(quantized)
