"""The base of bnorm's modules: their options, their forward, and their way back to PyTorch's."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed import ProcessGroup

from bnorm.definition import activations, conventions, variations
from bnorm.definition.conventions import CONVENTIONS, FROM_CONVENTION, flag
from bnorm.definition.operands import Inputs, Options, Running
from bnorm.definition.variations import Variation
from bnorm.errors import BadValueError, UnsupportedError
from bnorm.torch import internals, routes
from bnorm.torch.layers import classes, interop
from bnorm.torch.layers.common import Ours
from bnorm.torch.ops import composite, sync
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Key, Peers, Request, check_running, number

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

# `modules` fills these tables as it defines the classes.
OURS: dict[type, type] = {}  # bnorm's class for each of PyTorch's.
SYNCHRONIZED: dict[type, type] = {}  # The synchronized class for each of bnorm's.
STOCK: dict[type, type] = {}  # PyTorch's class for each of bnorm's.

# All that a call depends on, beside its tensors. `renorm` is read where its property keeps it.
_conditions_of = operator.attrgetter(
    *("__class__", "training", "eps", "momentum", "track_running_stats", "_limits"),
    *("_bnorm_is_twin", "_may_synchronize", *(name for name in OPTIONS if name != "renorm")),
)
_affine_in: Callable[[object], tuple[Maybe, Maybe]] = operator.itemgetter("weight", "bias")
_statistics_in: Callable[[object], tuple[Maybe, Maybe, Maybe]] = operator.itemgetter(
    "running_mean", "running_var", "num_batches_tracked"
)
_parameters, _buffers = internals.parameters, internals.buffers
_is_traced = torch.compiler.is_dynamo_compiling


def _is_recomputation() -> bool:
    """Activation checkpointing runs a forward again from inside the backward pass."""
    return not torch.compiler.is_compiling() and internals.backward_pass() != -1


def _is_idle(running: Running, peers: Peers | None, x: Tensor) -> bool:
    """Whether there is nothing to update, or no value to update it with."""
    if running.mean is None and running.var is None:
        return True
    return peers is None and not torch.compiler.is_compiling() and x.numel() == 0


def forward_with_options(
    module: internals.BatchNormBase,
    axis: int,
    activation: activations.Spelled,
    frozen: bool,
    input: Tensor,
    residual: Maybe = None,
) -> Tensor:
    """The forward of a reverted module, which keeps the options that change its outputs."""
    x = input if axis == 1 else input.movedim(axis, 1)
    if frozen:
        z = nn.functional.batch_norm(
            x, module.running_mean, module.running_var, module.weight, module.bias, eps=module.eps
        )
    else:
        z = type(module).forward(module, x)
    return composite.finish(z if axis == 1 else z.movedim(1, axis), residual, activation)


class Base(Ours, internals.BatchNormBase):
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
    _limits_tensor: Maybe = None
    process_group: ProcessGroup | None = None
    _may_synchronize = _was_given_residual = False
    _bnorm_is_twin = False  # The layer was PyTorch's, and keeps PyTorch's rules.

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
        self.activation, self.axis, self._bnorm_is_twin = activation, axis, False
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

    def forward(self, input: Tensor, residual: Maybe = None, *, mask: Maybe = None) -> Tensor:
        if type(input) is not Tensor or residual is not None or mask is not None or _is_traced():
            return self._normalize(input, residual, mask, None)
        try:
            arrays = input, *_affine_in(_parameters(self)), *_statistics_in(_buffers(self))
        except KeyError:  # The module is pruned, parametrized, or a replica.
            return self._normalize(input, None, None, None)
        conditions = _conditions_of(self)
        if self.update_once and _is_recomputation():
            conditions = conditions, "the second forward"
        y = routes.repeat(arrays, conditions, self._bnorm_record)
        return self._normalize(input, None, None, Key(arrays, conditions)) if y is None else y

    def _normalize(self, x: Tensor, residual: Maybe, mask: Maybe, key: Key | None) -> Tensor:
        if isinstance(x, fx.Proxy):
            return interop.as_leaf(self, x, residual, mask)
        internals.check_rank(self, x)
        weight: Maybe = self.weight
        mean, var = self.running_mean, self.running_var
        if self.fix_gamma and weight is not None:
            weight = weight.masked_fill(weight.new_ones((), dtype=torch.bool), 1)
        if residual is not None and not torch.compiler.is_compiling():
            vars(self)["_was_given_residual"] = True

        running = peers = None
        if (mean is None and var is None) or (self.training and not self.frozen):
            running, mean, var = self._running(mean, var), None, None
            if self._may_synchronize and self.training:
                peers, key = sync.peers(self.process_group), None
        if running is not None and running.counter is not None and _is_idle(running, peers, x):
            if self._bnorm_is_twin:  # PyTorch counts such a call all the same.
                running.counter.add_(1)
            running, key = running._replace(counter=None), None
        if isinstance(self.eps, Tensor) or isinstance(self.momentum, Tensor):
            key = None  # Its value can change while it stays the same object.

        inputs = Inputs(x, weight, self.bias, mean, var, residual)
        variation = self._variation(mask, running, x)
        options = Options(self.axis, number(self.eps), self.activation, None, variation)
        request = Request(inputs, options, running, peers, self._bnorm_is_twin, key)
        return routes.normalize(request, self._bnorm_record)

    def _running(self, mean: Maybe, var: Maybe) -> Running:
        rule = CONVENTIONS[self.convention]
        is_repeated = self.update_once and _is_recomputation()
        if is_repeated or not (self.training and self.track_running_stats):
            return Running(rule)
        momentum = number(self.momentum)
        if not (type(momentum) is float and (self._bnorm_is_twin or 0 <= momentum <= 1)):
            momentum = conventions.check_momentum(momentum)
        return Running(rule, mean, var, self.num_batches_tracked, momentum, self.skip_nonfinite)

    def _variation(self, mask: Maybe, running: Running | None, x: Tensor) -> Variation | None:
        if running is None or self._limits_tensor is None:
            return variations.of(mask, None if running is None else self.ghost)
        if _is_recomputation():
            raise UnsupportedError(
                "renorm cannot run inside activation checkpointing, whose second forward would "
                "find other running statistics than the first"
            )
        if running.mean is None:
            raise BadValueError("renorm needs stored statistics; leave track_running_stats on")
        check_running(running, x, self.axis)
        is_seen = torch.compiler.is_compiling() or internals.is_intercepted()
        limits: Any = self._limits_tensor.to(x.device).unbind() if is_seen else self._limits
        return variations.of(mask, self.ghost, (running.mean, running.var, *limits))

    def _bnorm_revert(self) -> None:
        if (stock := STOCK.get(classes.class_of(self))) is None:  # It is a user's own subclass.
            vars(self).pop("_bnorm_record", None)
            return
        if self.fix_gamma and self.weight is not None:
            nn.init.ones_(self.weight)
        rule = conventions.named(self.convention)
        self.momentum = CONVENTIONS["torch"].translate(self.momentum, rule)
        kept = self.axis, self.activation, self.frozen
        if kept != (1, None, False) or self._was_given_residual:
            vars(self)["forward"] = functools.partial(forward_with_options, self, *kept)
        for name in (*OPTIONS, "_was_given_residual", "_limits", "_limits_tensor"):
            vars(self).pop(name, None)
        if stock is nn.SyncBatchNorm:
            vars(self).setdefault("process_group", None)
        super()._bnorm_revert()
        classes.set_class(self, stock)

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

    def extra_repr(self) -> str:
        usual = {name: getattr(Base, name) for name in OPTIONS} | {"renorm": None}
        changed = (name for name in OPTIONS if getattr(self, name) != usual[name])
        return super().extra_repr() + "".join(f", {n}={getattr(self, n)!r}" for n in changed)
