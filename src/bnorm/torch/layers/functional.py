"""The function `batch_norm`."""

import torch
from torch import Tensor

from bnorm.call import update
from bnorm.definition import batching, conventions
from bnorm.definition.activations import Spelled
from bnorm.definition.conventions import FROM_CONVENTION
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import BadTypeError, BadValueError
from bnorm.torch import routes
from bnorm.torch.layers.options import is_second_forward
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Key, Request, number


def _require_fine_enough(running: RunningStats) -> None:
    if reason := update.why_too_coarse(running):
        raise BadValueError(reason)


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
    skip_nonfinite: bool = True,
    update_once: bool = True,
    mask: Maybe = None,
    ghost: int | None = None,
) -> Tensor:
    """Do as `torch.nn.functional.batch_norm` does, then add the residual and apply the activation.

    Args:
        input, running_mean, running_var, weight, bias, training: As in PyTorch.
        momentum, eps: They default to the convention's, which are 0.1 and 1e-5 for "torch".
        activation, residual, axis, convention, skip_nonfinite, update_once, mask, ghost: As in
            `BatchNorm2d` and its forward.

    Returns:
        The result, in the input's dtype.

    Raises:
        bnorm.Error: If an argument is bad, or statistics in a half type would round the momentum
            away. Nothing has then been written.
    """
    if not isinstance(input, Tensor):
        raise BadTypeError(f"input is of type {type(input).__name__}; pass a tensor")
    if input.dim() == 1 and axis == 1 and input.numel() == 0:  # PyTorch lets this one through
        return input.clone()
    key, is_repeated = None, training and update_once and is_second_forward()
    is_simple = type(input) is Tensor and residual is None and mask is None
    if is_simple and not torch.compiler.is_dynamo_compiling():
        arrays = input, weight, bias, running_mean, running_var, None
        rules = convention, skip_nonfinite, is_repeated
        conditions = training, momentum, eps, activation, axis, ghost, rules
        if (y := routes.repeat(arrays, conditions, None)) is not None:
            return y
        if not (isinstance(eps, Tensor) or isinstance(momentum, Tensor)):
            key = Key(arrays, conditions)

    rule, ghost = conventions.named(convention), batching.check_ghost(ghost)
    eps = rule.eps if eps is FROM_CONVENTION else number(eps)
    options = Options(axis, eps, activation, None, batching.of(mask, ghost if training else None))
    if not training:
        inputs = Inputs(input, weight, bias, running_mean, running_var, residual)
        return routes.normalize(Request(inputs, options, key=key))
    running = RunningStats(rule)
    if not is_repeated and (running_mean is not None or running_var is not None):
        momentum = rule.momentum if momentum is FROM_CONVENTION else number(momentum)
        if momentum is None:
            raise BadTypeError("momentum is None; a plain average needs a module's counter")
        running = RunningStats(rule, running_mean, running_var, None, momentum, skip_nonfinite)
        if isinstance(running_mean, Tensor) and running_mean.itemsize < 4:
            _require_fine_enough(running)
    inputs = Inputs(input, weight, bias, residual=residual)
    return routes.normalize(Request(inputs, options, running, key=key, updates_once=update_once))
