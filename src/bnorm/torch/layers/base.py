"""The base of bnorm's modules: their arguments, their forward, and their way back to PyTorch's."""

import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from bnorm.definition import activations, batching, conventions
from bnorm.definition.conventions import CONVENTIONS, FROM_CONVENTION, flag
from bnorm.errors import BadValueError
from bnorm.torch import internals, routes
from bnorm.torch.internals import is_second_forward
from bnorm.torch.layers import classes, interop, options, reverted
from bnorm.torch.layers.common import Ours
from bnorm.torch.layers.options import PLAIN, WithOptions
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Key

# `modules` fills these tables as it defines the classes.
OURS: dict[type, type] = {}  # bnorm's class for each of PyTorch's.
SYNCHRONIZED: dict[type, type] = {}  # The synchronized class for each of bnorm's.
STOCK: dict[type, type] = {}  # PyTorch's class for each of bnorm's.

_HALVES = (torch.float16, torch.bfloat16)
# All that a call depends on, beside its tensors. `renorm` is read where its property keeps it.
_conditions_of = operator.attrgetter(
    *("__class__", "training", "eps", "momentum", "track_running_stats", "_limits"),
    *("_bnorm_is_twin", "_may_synchronize", *(name for name in PLAIN if name != "renorm")),
)
_affine_in: Callable[[Any], tuple[Maybe, Maybe]] = operator.itemgetter("weight", "bias")
_statistics_in: Callable[[Any], tuple[Maybe, Maybe, Maybe]] = operator.itemgetter(
    "running_mean", "running_var", "num_batches_tracked"
)
_parameters, _buffers = internals.parameters, internals.buffers
_is_traced = torch.compiler.is_dynamo_compiling


def _in_half_types(*tensors: Maybe) -> list[Tensor]:
    return [each for each in tensors if each is not None and each.dtype in _HALVES]


def _widen(tensors: list[Tensor]) -> None:
    """Turn the tensors into float32. Each stays the same object."""
    for tensor in tensors:
        tensor.data = tensor.data.float()
        if tensor.grad is not None:
            tensor.grad = tensor.grad.float()


_widen_outside_compiler = internals.outside_compiler(_widen)


class Base(Ours, WithOptions):
    """PyTorch's arguments, and these:

    - `activation`: a name such as "relu", applied after the `residual` that forward may take.
    - `axis`: the channel axis.
    - `convention`: whose defaults and whose rule for running statistics to follow.
    - `frozen`: use the stored statistics, in training mode too.
    - `fix_gamma`: the weight acts as 1. On for the "mxnet" convention.
    - `ghost`: in training, each run of so many samples has its own statistics.
    - `renorm`: (rmax, dmax), for batch renormalization. It may be changed between steps.
    - `skip_nonfinite`: leave out an update that would store NaN or infinity.
    - `update_once`: do not update again when activation checkpointing repeats the forward.

    The last two are on by default, and the statistics stay in float32 when the layer is cast to a
    half type. Forward also takes a boolean `mask` of the positions that count.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = FROM_CONVENTION,
        momentum: float | None = FROM_CONVENTION,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: activations.Spelled = None,
        axis: int = 1,
        convention: str = "torch",
        frozen: bool = False,
        fix_gamma: bool | None = None,
        skip_nonfinite: bool = True,
        update_once: bool = True,
        ghost: int | None = None,
        renorm: tuple[float, float] | None = None,
    ) -> None:
        rule = conventions.named(convention)
        activations.parse(activation)
        frozen, fix_gamma = flag(frozen, "frozen"), flag(fix_gamma, "fix_gamma")
        if frozen and not track_running_stats:
            raise BadValueError("frozen=True needs stored statistics; leave track_running_stats on")
        eps = rule.eps if eps is FROM_CONVENTION else eps
        momentum = rule.momentum if momentum is FROM_CONVENTION else momentum
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation, self.axis, self._bnorm_is_twin = activation, axis, False
        self.ghost, self.renorm = batching.check_ghost(ghost), renorm
        if renorm is not None and not track_running_stats:
            raise BadValueError("renorm needs stored statistics; leave track_running_stats on")
        self.convention, self.frozen = rule.name, frozen
        self.fix_gamma = rule.name == "mxnet" if fix_gamma is None else fix_gamma
        self.skip_nonfinite, self.update_once = (
            flag(skip_nonfinite, "skip_nonfinite"),
            flag(update_once, "update_once"),
        )
        _widen(_in_half_types(self.running_mean, self.running_var))
        options.living.add(self)

    def forward(self, input: Tensor, residual: Maybe = None, *, mask: Maybe = None) -> Tensor:
        if type(input) is not Tensor or residual is not None or mask is not None or _is_traced():
            return self._normalize(input, residual, mask, None)
        try:
            arrays = input, *_affine_in(_parameters(self)), *_statistics_in(_buffers(self))
        except KeyError:  # The module is pruned, parametrized, or a replica.
            return self._normalize(input, None, None, None)
        conditions = _conditions_of(self)
        if self.update_once and self.training and is_second_forward():
            conditions = conditions, "the second forward"
        y = routes.repeat(arrays, conditions, self._bnorm_record)
        return self._normalize(input, None, None, Key(arrays, conditions)) if y is None else y

    def _normalize(self, x: Tensor, residual: Maybe, mask: Maybe, key: Key | None) -> Tensor:
        if isinstance(x, fx.Proxy):
            return interop.as_leaf(self, x, residual, mask)
        # FSDP and some loaders cast the buffers themselves.
        is_safe = self.training and not (self._bnorm_is_twin or internals.is_exporting())
        if is_safe and (narrow := _in_half_types(self.running_mean, self.running_var)):
            (_widen_outside_compiler if _is_traced() else _widen)(narrow)
        request = self._request(x, residual, mask)
        # A tensor's value can change while it stays the same object.
        has_numbers = not (isinstance(self.eps, Tensor) or isinstance(self.momentum, Tensor))
        counts_alone = self.running_mean is None and self.num_batches_tracked is not None
        if key is not None and has_numbers and request.peers is None and not counts_alone:
            request = request._replace(key=key)
        return routes.normalize(request, self._bnorm_record)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast to a half type leaves the statistics in float32, where they do not stall."""
        statistics = () if self._bnorm_is_twin else (self.running_mean, self.running_var)

        def keeping_statistics(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype in _HALVES and any(tensor is each for each in statistics):
                return result.float() if tensor.is_meta else tensor.to(result.device, torch.float32)
            return result

        return super()._apply(keeping_statistics, recurse)

    def _bnorm_revert(self) -> None:
        if (stock := STOCK.get(classes.class_of(self))) is None:  # It is a user's own subclass.
            vars(self).pop("_bnorm_record", None)
            return
        kept = self._bnorm_options()
        if kept.pop("fix_gamma", False) and self.weight is not None:
            nn.init.ones_(self.weight).requires_grad_(False).grad = None
        if kept.pop("convention", None):
            rule = conventions.named(self.convention)
            self.momentum = CONVENTIONS["torch"].translate(self.momentum, rule)
        if self.running_mean is not None and self.running_mean.dtype == torch.float32:
            _widen(_in_half_types(self.weight, self.bias))  # PyTorch takes no mixture.
        for name in (*PLAIN, "_was_given_residual", "_limits", "_limits_tensor"):
            vars(self).pop(name, None)
        if stock is nn.SyncBatchNorm:
            vars(self).setdefault("process_group", None)
        super()._bnorm_revert()
        classes.set_class(self, stock)
        reverted.give_options(self, kept)
