"""A BatchNorm module with bnorm's options, and the request that one call of it makes."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from bnorm.definition import activations, batching, conventions
from bnorm.definition.batching import BatchOptions
from bnorm.definition.conventions import CONVENTIONS
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import BadValueError
from bnorm.torch import internals
from bnorm.torch.layers.freezing import KeepsFrozenStatistics
from bnorm.torch.ops import composite, sync
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Peers, Request, check_running, number, refuse_second_renorm

# Each option, with the value that gives PyTorch's behaviour.
PLAIN: dict[str, object] = {
    "activation": None,
    "axis": 1,
    "convention": "torch",
    "frozen": False,
    "fix_gamma": False,
    "skip_nonfinite": False,
    "update_once": False,
    "ghost": None,
    "renorm": None,
}
SAFE_RULES = ("skip_nonfinite", "update_once")

# Every layer that may have an option, so that `rebuilding` can find whose buffers a tool has taken.
living = weakref.WeakSet[nn.Module]()


def is_second_forward() -> bool:
    """Compiled code asks when it runs."""
    return not torch.compiler.is_compiling() and internals.is_second_forward()


def _is_idle(running: RunningStats, peers: Peers | None, x: Tensor) -> bool:
    """Whether there is nothing to update, or no value to update it with."""
    if running.mean is None and running.var is None:
        return True
    return peers is None and not torch.compiler.is_compiling() and x.numel() == 0


def renormalization(running: RunningStats, x: Tensor, axis: int, limits: Any) -> tuple[object, ...]:
    """Return the field `renorm` of a `BatchOptions`."""
    if is_second_forward():
        refuse_second_renorm()
    if running.mean is None:
        raise BadValueError("renorm needs stored statistics; leave track_running_stats on")
    check_running(running, x, axis)
    return running.mean, running.var, *limits


class WithOptions(KeepsFrozenStatistics, internals.BatchNormBase):
    # A converted module has only these, the class's values.
    activation: activations.Spelled = None
    axis = 1
    convention = "torch"
    frozen = fix_gamma = skip_nonfinite = update_once = False
    ghost: int | None = None
    _limits: tuple[float, float] | None = None
    _limits_tensor: Maybe = None
    process_group: ProcessGroup | None = None
    _may_synchronize = False
    _was_given_residual = False  # Or a mask.
    _bnorm_is_twin = False  # The layer was PyTorch's, and keeps PyTorch's rules.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        living.add(self)

    @property
    def renorm(self) -> tuple[float, float] | None:
        return self._limits

    @renorm.setter
    def renorm(self, limits: tuple[float, float] | None) -> None:
        self._limits = batching.check_limits(limits)
        # A compiler takes a tensor as an input, and compiles in any number that it sees.
        self._limits_tensor = None
        if self._limits is not None:
            self._limits_tensor = torch.tensor(self._limits, dtype=torch.float64, device="cpu")

    def _bnorm_is_frozen(self) -> bool:
        return self.frozen

    def _bnorm_options(self) -> dict[str, object]:
        """Return the options that PyTorch's module lacks. The safe rules are not among them."""
        names = (name for name in PLAIN if name not in SAFE_RULES)
        found = {name: getattr(self, name) for name in names if getattr(self, name) != PLAIN[name]}
        return found | {"_was_given_residual": True} if self._was_given_residual else found

    def _request(self, x: Tensor, residual: Maybe, mask: Maybe) -> Request:
        internals.check_rank(self, x)
        weight: Maybe = self.weight
        mean, var = self.running_mean, self.running_var
        if self.fix_gamma and weight is not None:
            weight = weight.masked_fill(weight.new_ones((), dtype=torch.bool), 1)
        if (residual is not None or mask is not None) and not torch.compiler.is_compiling():
            vars(self)["_was_given_residual"] = True

        running = peers = None
        if (mean is None and var is None) or (self.training and not self.frozen):
            running, mean, var = self._running(mean, var), None, None
            if self._may_synchronize and self.training:
                peers = sync.peers(self.process_group)
        if running is not None and running.counter is not None and _is_idle(running, peers, x):
            if self._bnorm_is_twin:  # PyTorch counts such a call all the same.
                running.counter.add_(1)
            running = running._replace(counter=None)

        inputs = Inputs(x, weight, self.bias, mean, var, residual)
        batch_options = self._variation(mask, running, x)
        options = Options(self.axis, number(self.eps), self.activation, None, batch_options)
        return Request(inputs, options, running, peers, self._bnorm_is_twin, None, self.update_once)

    def _running(self, mean: Maybe, var: Maybe) -> RunningStats:
        rule = CONVENTIONS[self.convention]
        is_repeated = self.update_once and is_second_forward()
        if is_repeated or not (self.training and self.track_running_stats):
            return RunningStats(rule)
        momentum = number(self.momentum)
        if not (type(momentum) is float and (self._bnorm_is_twin or 0 <= momentum <= 1)):
            momentum = conventions.check_momentum(momentum)
        return RunningStats(
            rule, mean, var, self.num_batches_tracked, momentum, self.skip_nonfinite
        )

    def _variation(
        self, mask: Maybe, running: RunningStats | None, x: Tensor
    ) -> BatchOptions | None:
        if running is None or self._limits_tensor is None:
            return batching.of(mask, None if running is None else self.ghost)
        limits: Any = self._limits
        if torch.compiler.is_compiling() or internals.is_intercepted():
            limits = self._limits_tensor.to(composite.widest(x)).to(x.device).unbind()
        return batching.of(mask, self.ghost, renormalization(running, x, self.axis, limits))

    def reset_parameters(self) -> None:
        internals.BatchNormBase.reset_running_stats(self)
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        usual = PLAIN | dict.fromkeys(SAFE_RULES, not self._bnorm_is_twin)
        changed = (name for name in PLAIN if getattr(self, name) != usual[name])
        return super().extra_repr() + "".join(f", {n}={getattr(self, n)!r}" for n in changed)
