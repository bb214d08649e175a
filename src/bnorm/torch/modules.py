"""The modules. Each is a subclass of PyTorch's, so initialisers and optimisers recognise it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from bnorm.call.run import record
from bnorm.definition import activations, conventions, variations
from bnorm.definition.conventions import CONVENTIONS, FROM_CONVENTION, flag
from bnorm.definition.operands import Inputs, Options
from bnorm.definition.variations import Variation
from bnorm.errors import BadValueError, UnsupportedError
from bnorm.torch import internals, routes, sync, tools
from bnorm.torch.batches import Batch
from bnorm.torch.composite import Maybe
from bnorm.torch.functional import number
from bnorm.torch.fusion.habits import Habit

OPTIONS = (
    "activation",
    "axis",
    "convention",
    "frozen",
    "fix_gamma",
    "skip_nonfinite",
    "update_once",
    "ghost",
    "renorm",
)


def _is_recomputation() -> bool:
    """Activation checkpointing runs a forward again from inside the backward pass."""
    return not torch.compiler.is_compiling() and internals.backward_pass() != -1


class Base(internals.BatchNormBase):
    """PyTorch's arguments, and these:

    - `activation`: a name such as "relu", applied after the `residual` that forward may take.
    - `axis`: the channel axis.
    - `convention`: whose defaults and whose rule for running statistics to follow.
    - `frozen`: use the stored statistics, in training mode too.
    - `fix_gamma`: the weight acts as 1. On for the "mxnet" convention.
    - `skip_nonfinite`: leave out an update that would store NaN or infinity.
    - `update_once`: do not update again when activation checkpointing repeats the forward.
    - `ghost`: in training, each run of so many samples has its own statistics.
    - `renorm`: (rmax, dmax), for batch renormalization. It may be changed between steps.

    Forward also takes a boolean `mask` of the positions that count.
    """

    # A converted module has only these, the class's values.
    activation: activations.Spelled = None
    axis = 1
    convention = "torch"
    frozen = fix_gamma = skip_nonfinite = update_once = False
    ghost: int | None = None
    _limits: tuple[float, float] | None = None
    _limits_tensor: Any = None
    process_group: Any = None
    _may_synchronize = _was_given_residual = False
    _bnorm_habit: Habit | None = None  # set by `fuse`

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
        skip_nonfinite: bool = False,
        update_once: bool = False,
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
        self.activation, self.axis = activation, axis
        self.ghost, self.renorm = variations.check_ghost(ghost), renorm
        if renorm is not None and not track_running_stats:
            raise BadValueError("renorm needs stored statistics; leave track_running_stats on")
        self.convention, self.frozen = rule.name, frozen
        self.fix_gamma = rule.name == "mxnet" if fix_gamma is None else fix_gamma
        self.skip_nonfinite, self.update_once = (
            flag(skip_nonfinite, "skip_nonfinite"),
            flag(update_once, "update_once"),
        )

    @property
    def renorm(self) -> tuple[float, float] | None:
        return self._limits

    @renorm.setter
    def renorm(self, limits: tuple[float, float] | None) -> None:
        self._limits = variations.check_limits(limits)
        # A compiler takes a tensor as an input, and compiles in any number that it sees.
        self._limits_tensor = None
        if self._limits is not None:
            self._limits_tensor = torch.tensor(self._limits, dtype=torch.float64, device="cpu")

    def _variation(self, mask: Maybe, batch: Batch | None, x: Tensor) -> Variation | None:
        if batch is None or self._limits_tensor is None:
            return variations.of(mask, None if batch is None else self.ghost)
        if _is_recomputation():
            raise UnsupportedError(
                "renorm cannot run inside activation checkpointing, whose second forward would "
                "find other running statistics than the first"
            )
        if batch.mean is None:
            raise BadValueError("renorm needs stored statistics; leave track_running_stats on")
        batch.count(x, self.axis)
        is_seen = torch.compiler.is_compiling() or internals.is_intercepted()
        limits: Any = self._limits_tensor.to(x.device).unbind() if is_seen else self._limits
        return variations.of(mask, self.ghost, (batch.mean, batch.var, *limits))

    def forward(self, input: Tensor, residual: Maybe = None, *, mask: Maybe = None) -> Tensor:
        if type(input) is not Tensor and isinstance(input, fx.Proxy):
            return tools.as_leaf(self, input, residual, mask)
        internals.check_rank(self, input)
        try:
            parameters, buffers = internals.members(self)
            weight, bias = parameters["weight"], parameters["bias"]
            mean, var = buffers["running_mean"], buffers["running_var"]
            counter = buffers["num_batches_tracked"]
        except KeyError:  # pruned, parametrized, or a replica
            weight, bias, counter = self.weight, self.bias, self.num_batches_tracked
            mean, var = self.running_mean, self.running_var
        if self.fix_gamma and weight is not None:
            weight = weight.masked_fill(weight.new_ones((), dtype=torch.bool), 1)
        if "axis" not in self.__dict__:  # converted, so the model may rely on stock's strides
            input = routes.in_stock_order(input)
        if residual is not None and not torch.compiler.is_compiling():
            self.__dict__["_was_given_residual"] = True

        batch, eps = None, self.eps
        if (mean is None and var is None) or (self.training and not self.frozen):
            batch, mean, var = self._batch(mean, var, counter), None, None
        inputs = record(Inputs, (input, weight, bias, mean, var, residual))
        eps = eps if type(eps) is float else number(eps)
        variation = None
        if mask is not None or self.ghost is not None or self._limits_tensor is not None:
            variation = self._variation(mask, batch, input)
        options = record(Options, (self.axis, eps, self.activation, None, variation))
        return routes.normalize(inputs, options, batch, self._bnorm_habit)

    def _batch(self, mean: Maybe, var: Maybe, counter: Maybe) -> Batch:
        tracks = self.track_running_stats and not (self.update_once and _is_recomputation())
        if not tracks or (mean is None and var is None):
            mean = var = counter = None
        rule, group, momentum = CONVENTIONS[self.convention], self.process_group, self.momentum
        if mean is not None and not (type(momentum) is float and 0 <= momentum <= 1):
            momentum = conventions.check_momentum(number(momentum))
        joins = self._may_synchronize and self.training and sync.spans_processes(group)
        return record(
            Batch, (rule, mean, var, counter, momentum, self.skip_nonfinite, joins, group, None)
        )

    def reset_running_stats(self) -> None:
        """Frozen statistics stay. A tool that resets them does so to measure them again."""
        if not self.frozen:
            super().reset_running_stats()

    def reset_parameters(self) -> None:
        super().reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def named_modules(self, *args: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        tools.introduce(type(self))
        return super().named_modules(*args, **keywords)

    def __prepare_scriptable__(self) -> None:
        tools.refuse_script()

    def extra_repr(self) -> str:
        usual = {name: getattr(Base, name) for name in OPTIONS} | {"renorm": None}
        changed = (name for name in OPTIONS if getattr(self, name) != usual[name])
        return super().extra_repr() + "".join(f", {n}={getattr(self, n)!r}" for n in changed)


class BatchNorm1d(Base, nn.BatchNorm1d):
    __doc__ = Base.__doc__


class BatchNorm2d(Base, nn.BatchNorm2d):
    __doc__ = Base.__doc__


class BatchNorm3d(Base, nn.BatchNorm3d):
    __doc__ = Base.__doc__


class SyncBatchNorm(Base):
    """Training statistics over all the processes of `process_group`, on CPUs or GPUs.

    It is no subclass of PyTorch's, which DistributedDataParallel refuses on a CPU.
    """

    _may_synchronize = True

    def __init__(
        self,
        num_features: int,
        eps: float = FROM_CONVENTION,
        momentum: float | None = FROM_CONVENTION,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise BadValueError(f"expected at least 2D input (got {input.dim()}D input)")

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Make every BatchNorm of the model take its statistics so, in place."""
        from bnorm.torch import conversion

        return conversion.synchronize(module, process_group)


# A converted layer keeps its class as a base, so that code which looks for that still finds it.
class SyncBatchNorm1d(SyncBatchNorm, nn.BatchNorm1d):
    pass


class SyncBatchNorm2d(SyncBatchNorm, nn.BatchNorm2d):
    pass


class SyncBatchNorm3d(SyncBatchNorm, nn.BatchNorm3d):
    pass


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
STOCK = {ours: stock for stock, ours in OURS.items()}
STOCK |= dict.fromkeys(SYNCHRONIZED.values(), nn.SyncBatchNorm)
