"""The function `batch_norm`."""

import torch
from torch import Tensor

from bnorm.definition import conventions, variations
from bnorm.definition.activations import Spelled
from bnorm.definition.conventions import FROM_CONVENTION
from bnorm.definition.operands import Inputs, Options, Running
from bnorm.errors import BadTypeError
from bnorm.torch import routes
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Key, Request, number


def batch_norm(
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = FROM_CONVENTION,
    eps: float = FROM_CONVENTION,
    *,
    activation: Spelled = None,
    residual: Maybe = None,
    axis: int = 1,
    convention: str = "torch",
    skip_nonfinite: bool = False,
    mask: Maybe = None,
    ghost: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`, then the residual is added and the activation applied.

    `momentum` and `eps` default to the convention's: 0.1 and 1e-5 for "torch".
    """
    if not isinstance(input, Tensor):
        raise BadTypeError(f"input is of type {type(input).__name__}; pass a tensor")
    if input.dim() == 1 and axis == 1 and input.numel() == 0:  # PyTorch lets this one through
        return input.clone()
    key = None
    is_simple = type(input) is Tensor and residual is None and mask is None
    if is_simple and not torch.compiler.is_dynamo_compiling():
        arrays = input, weight, bias, running_mean, running_var, None
        conditions = training, momentum, eps, activation, axis, convention, skip_nonfinite, ghost
        if (y := routes.repeat(arrays, conditions, None)) is not None:
            return y
        if not (isinstance(eps, Tensor) or isinstance(momentum, Tensor)):
            key = Key(arrays, conditions)

    rule, ghost = conventions.named(convention), variations.check_ghost(ghost)
    eps = rule.eps if eps is FROM_CONVENTION else number(eps)
    options = Options(axis, eps, activation, None, variations.of(mask, ghost if training else None))
    if not training:
        inputs = Inputs(input, weight, bias, running_mean, running_var, residual)
        return routes.normalize(Request(inputs, options, key=key))
    running = Running(rule)
    if running_mean is not None or running_var is not None:
        momentum = rule.momentum if momentum is FROM_CONVENTION else number(momentum)
        if momentum is None:
            raise BadTypeError("momentum is None; a plain average needs a module's counter")
        running = Running(rule, running_mean, running_var, None, momentum, skip_nonfinite)
    inputs = Inputs(input, weight, bias, residual=residual)
    return routes.normalize(Request(inputs, options, running, key=key))
