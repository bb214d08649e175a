"""`batch_norm`."""

from typing import Any

from torch import Tensor

from bnorm.definition import conventions, variations
from bnorm.definition.activations import Spelled
from bnorm.definition.conventions import FROM_CONVENTION
from bnorm.definition.operands import Inputs, Options
from bnorm.errors import BadTypeError
from bnorm.torch import routes
from bnorm.torch.batches import Batch
from bnorm.torch.composite import Maybe


def number(value: Any) -> Any:
    """PyTorch takes a tensor of one value wherever it takes a number."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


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
    rule = conventions.named(convention)
    options = Options(axis, rule.eps if eps is FROM_CONVENTION else number(eps), activation)
    ghost = variations.check_ghost(ghost)
    options = options._replace(variation=variations.of(mask, ghost if training else None))
    if not training:
        inputs = Inputs(input, weight, bias, running_mean, running_var, residual)
        return routes.normalize(inputs, options, None)
    batch = Batch(rule)
    if running_mean is not None or running_var is not None:
        momentum = rule.momentum if momentum is FROM_CONVENTION else number(momentum)
        if momentum is None:
            raise BadTypeError("momentum is None; a plain average needs a module's counter")
        batch = Batch(rule, running_mean, running_var, None, momentum, skip_nonfinite)
    return routes.normalize(Inputs(input, weight, bias, residual=residual), options, batch)
