"""The layers that run bnorm's forward.

Each is a subclass of PyTorch's, so that initialisers and optimisers recognise it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.distributed import ProcessGroup
from torch.types import Device

from bnorm.definition import activations, conventions
from bnorm.definition.conventions import CONVENTIONS, FROM_CONVENTION
from bnorm.errors import BadValueError
from bnorm.torch import internals, routes
from bnorm.torch.fusion.tensors import note_use
from bnorm.torch.layers import interop
from bnorm.torch.layers.base import WithOptions, class_of, set_class
from bnorm.torch.options import OWN, PYTORCH, LayerOptions
from bnorm.torch.request import Arguments, Maybe, Signature, build_request, spanning

_HALVES = (torch.float16, torch.bfloat16)
# All that a call depends on, beside its tensors.
_options_of = operator.attrgetter(
    "__class__", "training", "eps", "momentum", "track_running_stats", "_bnorm_options"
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


class BatchNorm(WithOptions, internals.BatchNormBase):
    """PyTorch's arguments, and these:

    - `activation`: a name such as "relu", applied after the `residual` that forward may take.
    - `axis`: the channel axis.
    - `convention`: whose defaults and whose rule for running statistics to follow.
    - `frozen`: use the stored statistics, in training mode too.
    - `fix_gamma`: the weight acts as 1. On for the "mxnet" convention.
    - `ghost`: in training, each ghost batch of so many samples has its own statistics.
    - `renorm`: (rmax, dmax), for batch renormalization. It may be changed between steps.
    - `skip_nonfinite`: leave out an update that would store NaN or infinity.
    - `update_once`: do not update again when activation checkpointing repeats the forward.

    The last two are on by default, and the statistics stay in float32 when the layer is cast to a
    half type. Forward also takes a boolean `mask` of the positions that count.
    """

    _bnorm_starts_as = OWN
    process_group: ProcessGroup | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = FROM_CONVENTION,
        momentum: float | None = FROM_CONVENTION,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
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
        eps = rule.eps if eps is FROM_CONVENTION else eps
        momentum = rule.momentum if momentum is FROM_CONVENTION else momentum
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        _widen(_in_half_types(self.running_mean, self.running_var))
        self._bnorm_set(self._bnorm_starts_as)
        self._bnorm_assign(
            {
                "activation": activation,
                "axis": axis,
                "convention": convention,
                "frozen": frozen,
                "fix_gamma": rule.name == "mxnet" if fix_gamma is None else fix_gamma,
                "skip_nonfinite": skip_nonfinite,
                "update_once": update_once,
                "ghost": ghost,
                "renorm": renorm,
            }
        )

    def forward(self, input: Tensor, residual: Maybe = None, *, mask: Maybe = None) -> Tensor:
        if type(input) is not Tensor or _is_traced():
            return self._normalize(input, residual, mask, None)
        try:
            vectors = _affine_in(_parameters(self)) + _statistics_in(_buffers(self))
        except KeyError:  # The module is pruned, parametrized, or a replica.
            return self._normalize(input, residual, mask, None)
        # Adding tuples takes fewer bytecodes than unpacking them.
        arrays = (input,) + vectors + (residual, mask)  # noqa: RUF005
        if residual is not mask or self._bnorm_options is not PYTORCH:  # Usually both are None.
            options = self._in_its_situation(residual, mask)
        else:
            options = _options_of(self)
        y = routes.repeat(arrays, options, self._bnorm_record)
        if y is None:
            return self._normalize(input, residual, mask, Signature(arrays, options))
        return y

    def _in_its_situation(self, residual: Maybe, mask: Maybe) -> tuple[object, ...]:
        """Return the signature's options, with what some of them must ask anew on each call."""
        if residual is not None or mask is not None:
            self._note_more_inputs()
            note_use(residual, "batch_norm")
        record = self._bnorm_options
        if not self.training:
            return _options_of(self)
        is_repeated = record.update_once and internals.is_recomputation()
        return *_options_of(self), is_repeated, record.synchronizes and self._group()

    def _note_more_inputs(self) -> None:
        if not self._bnorm_options.has_more_inputs:
            self._bnorm_set(self._bnorm_options._replace(has_more_inputs=True))

    def _group(self) -> ProcessGroup | None:
        is_synchronized = self._bnorm_options.synchronizes and self.training
        return spanning(self.process_group) if is_synchronized else None

    def _normalize(
        self, x: Tensor, residual: Maybe, mask: Maybe, signature: Signature | None
    ) -> Tensor:
        if isinstance(x, fx.Proxy):
            return interop.as_leaf(self, x, residual, mask)
        internals.check_rank(self, x)
        if (residual is not None or mask is not None) and not torch.compiler.is_compiling():
            self._note_more_inputs()
        record, mean, var = self._bnorm_options, self.running_mean, self.running_var
        # FSDP and some loaders cast the buffers themselves.
        is_safe = self.training and not (record.torch_compatible or internals.is_exporting())
        if is_safe and (narrow := _in_half_types(mean, var)):
            (_widen_outside_compiler if _is_traced() else _widen)(narrow)
            self._bnorm_track()
        if is_safe and type(self.momentum) is float and not 0 <= self.momentum <= 1:
            conventions.check_momentum(self.momentum)

        counter, by_batch = (
            self.num_batches_tracked,
            self.training or (mean is None and var is None),
        )
        # A tensor's value can change while it stays the same object.
        has_numbers = not (isinstance(self.eps, Tensor) or isinstance(self.momentum, Tensor))
        if not has_numbers or (mean is None and counter is not None):
            signature = None
        if not (self.training and self.track_running_stats):
            counter = None
        if self.training and not (self.track_running_stats or record.frozen):
            mean = var = None
        given = Arguments(x, mean, var, self.weight, self.bias, by_batch, self.momentum, self.eps)
        request = build_request(
            record, given, residual, mask, counter, self._group(), self._bnorm_limits
        )
        if signature is not None and request.group is None:
            request = request._replace(signature=signature)
        return routes.normalize(request, self._bnorm_record)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast to a half type leaves the statistics in float32, where they do not stall."""
        statistics = (
            () if self._bnorm_options.torch_compatible else (self.running_mean, self.running_var)
        )

        def keeping_statistics(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype in _HALVES and any(tensor is each for each in statistics):
                return result.float() if tensor.is_meta else tensor.to(result.device, torch.float32)
            return result

        return super()._apply(keeping_statistics, recurse)

    def reset_parameters(self) -> None:
        internals.BatchNormBase.reset_running_stats(self)
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        changed = self._bnorm_options.changed().items()
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value in changed)

    def _bnorm_set(self, record: LayerOptions) -> None:
        enter_in_quantization()
        super()._bnorm_set(record)

    def _bnorm_revert(self) -> None:
        vars(self).pop("_bnorm_record", None)
        if (stock := STOCK.get(class_of(self))) is None:  # It is a user's own subclass.
            return
        kept = self._bnorm_options.beyond_pytorch()
        if kept.pop("fix_gamma", False) and self.weight is not None:
            nn.init.ones_(self.weight).requires_grad_(False).grad = None
        if convention := kept.pop("convention", None):
            self.momentum = CONVENTIONS["torch"].translate(self.momentum, CONVENTIONS[convention])
        if self.running_mean is not None and self.running_mean.dtype == torch.float32:
            _widen(_in_half_types(self.weight, self.bias))  # PyTorch takes no mixture.
        if stock is nn.SyncBatchNorm:
            vars(self).setdefault("process_group", None)
        self._bnorm_become(stock)
        keep_options(self, kept)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    __doc__ = BatchNorm.__doc__


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    __doc__ = BatchNorm.__doc__


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    __doc__ = BatchNorm.__doc__


class SyncBatchNorm(BatchNorm):
    """Training statistics over all the processes of `process_group`, on CPUs or GPUs.

    It is no subclass of PyTorch's, which DistributedDataParallel refuses on a CPU.
    """

    _bnorm_starts_as = OWN._replace(synchronizes=True)

    def __init__(
        self,
        num_features: int,
        eps: float = FROM_CONVENTION,
        momentum: float | None = FROM_CONVENTION,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise BadValueError(f"expected at least 2D input (got {input.dim()}D input)")

    # `swap` sets this class method, since it needs both kinds of layer.
    convert_sync_batchnorm: Callable[..., nn.Module]


# A converted layer keeps its class as a base, so that code which looks for that still finds it.
class SyncBatchNorm1d(SyncBatchNorm, nn.BatchNorm1d):
    pass


class SyncBatchNorm2d(SyncBatchNorm, nn.BatchNorm2d):
    pass


class SyncBatchNorm3d(SyncBatchNorm, nn.BatchNorm3d):
    pass


class RevertedSyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    """What `revert` gives for a synchronized layer with an option, which must be PyTorch's kind."""


# This has bnorm's class for each of PyTorch's.
OURS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
SYNCHRONIZED: dict[type, type] = {
    BatchNorm1d: SyncBatchNorm1d,
    BatchNorm2d: SyncBatchNorm2d,
    BatchNorm3d: SyncBatchNorm3d,
}
STOCK: dict[type, type] = {ours: stock for stock, ours in OURS.items()}
STOCK |= dict.fromkeys((*SYNCHRONIZED.values(), RevertedSyncBatchNorm), nn.SyncBatchNorm)

enter_in_quantization = functools.cache(functools.partial(interop.enter_in_quantization, OURS))


def keep_options(stock: Any, kept: dict[str, Any]) -> None:
    """If there are any, give one of PyTorch's own modules these options.

    It still runs PyTorch's operators, by PyTorch's rules. Its class changes, so that no tool takes
    it for the stock module and drops what it adds.
    """
    if kept:
        is_synchronized = (kind := class_of(stock)) is nn.SyncBatchNorm
        set_class(stock, RevertedSyncBatchNorm if is_synchronized else OURS[kind])
        stock._bnorm_set(LayerOptions(**kept, uses_aten=True, synchronizes=is_synchronized))
