"""The function `batch_norm`."""

import torch
from torch import Tensor

from bnorm.call import update
from bnorm.definition import conventions
from bnorm.definition.activations import Spelled
from bnorm.definition.conventions import FROM_CONVENTION
from bnorm.errors import BadTypeError, BadValueError
from bnorm.torch import options, routes
from bnorm.torch.options import LayerOptions
from bnorm.torch.request import Arguments, Maybe, Signature, build_request, is_recomputation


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
    signature = None
    if type(input) is Tensor and not torch.compiler.is_dynamo_compiling():
        arrays = input, weight, bias, running_mean, running_var, None, residual, mask
        rules = convention, skip_nonfinite, training and update_once and is_recomputation()
        settings = training, momentum, eps, activation, axis, type(axis), ghost, rules
        if (y := routes.repeat(arrays, settings, None)) is not None:
            return y
        if not (isinstance(eps, Tensor) or isinstance(momentum, Tensor)):
            signature = Signature(arrays, settings)

    given = {"activation": activation, "axis": axis, "convention": convention, "ghost": ghost}
    given |= {"skip_nonfinite": skip_nonfinite, "update_once": update_once}
    layer = LayerOptions(**options.checked(given), torch_compatible=False)
    rule = conventions.CONVENTIONS[layer.convention]
    eps = rule.eps if eps is FROM_CONVENTION else eps
    momentum = rule.momentum if momentum is FROM_CONVENTION else momentum
    arguments = Arguments(input, running_mean, running_var, weight, bias, training, momentum, eps)
    request = build_request(layer, arguments, residual, mask)
    if (running := request.running) is not None and isinstance(running.mean, Tensor):
        if momentum is None:
            raise BadTypeError("momentum is None; a plain average needs a module's counter")
        if running.mean.itemsize < 4 and (reason := update.why_too_coarse(running)):
            raise BadValueError(reason)
    return routes.normalize(request._replace(signature=signature))
