"""What `diagnose` gathers about the input of each BatchNorm, in a fixed amount of memory."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.fusion import aliases
from bnorm.torch.request import Maybe, Request
from bnorm.torch.scopes.accumulation import pooled
from bnorm.torch.tools import feeding
from bnorm.torch.tools.measuring import Channels, Measurement
from bnorm.torch.tools.standing_in import StandIn

# A recurrent layer has many calls in one forward. Those after so many count as the last.
_MOST_CALLS = 32
# With so many values, chance alone moves a sample's variance by less than the usual limit.
_FEWEST_FOR_A_VARIANCE = 16
_DROPOUTS = {*aliases.DROPOUTS, torch.nn.functional.alpha_dropout}


def _joined(earlier: Maybe, found: Tensor) -> Tensor:
    return found if earlier is None else pooled([earlier, found])


@dataclasses.dataclass
class Seen:
    """Each tensor has the rows that `pooled` takes: mean, variance and count."""

    calls: list[Tensor] = dataclasses.field(default_factory=list)  # By their order in a forward.
    total_calls: int = 0
    squares_within: Tensor | float = 0.0  # It sums the squared distances from each call's mean.
    has_gradient: bool = False  # Its input or its parameters have needed one.

    # These are for the first call of each forward. Values in one image depend on each other, so
    # the unit of sampling is a sample's mean.
    sample_means: Maybe = None
    sample_squares_within: Tensor | float = 0.0
    batches: int = 0
    log_variances: Maybe = None  # of each sample, if it has many values for a channel
    padding: tuple[float, float] = 1.0, 0.0  # These are the least and the most share of a batch.

    @property
    def whole(self) -> Tensor:
        return pooled(self.calls)


def _share_of_padding(x: Tensor) -> float:
    """Return the share of positions in the runs of equal ones at the ends of the sequences."""
    is_same = (x.diff().abs() <= 1e-5 * x.abs().amax((0, 2), keepdim=True)).all(1)
    # A convolution's own padding makes the outermost positions differ.
    margin = min(8, x.shape[-1] // 8)

    def from_start(is_same: Tensor) -> Tensor:
        run = is_same[:, margin:].cumprod(1).bool()
        return torch.cat([is_same[:, :margin], run], 1) & run[:, 1:2]

    return float((from_start(is_same) | from_start(is_same.flip(1)).flip(1)).float().mean())


class Observation(Measurement):
    """Each layer uses its batch, with its ghost batches and its renormalization."""

    counts_stored_calls = True
    with_dropout = False
    eps: float | None = None  # If there is one, every layer has this.

    def __init__(self, stand_in: StandIn, names: Sequence[str], call: feeding.Call) -> None:
        super().__init__(stand_in, names, call)
        self.inputs = collections.defaultdict[str, Seen](Seen)  # In the order of their first calls.

    def modes(self) -> dict[nn.Module, bool]:
        modes = super().modes()
        for module in self.stand_in.model.modules() if self.with_dropout else ():
            # Dropout, stochastic depth and added noise are modules that hold nothing.
            parts = (*module.children(), *module.parameters(False), *module.buffers(False))
            if not (parts or isinstance(module, internals.BatchNormBase)):
                modes[module] = "_bnorm_guard" not in vars(module)
        return modes

    def call_function(
        self, func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        # The module that calls it stays in eval mode, since in training it might want targets.
        if self.with_dropout and func in _DROPOUTS and "training" in kwargs:
            kwargs = kwargs | {"training": True}
        return super().call_function(func, args, kwargs)

    def rewritten(self, channels: Channels, request: Request, found: Maybe) -> Request:
        if request.needs_gradient and channels.layer in self.inputs:
            self.inputs[channels.layer].has_gradient = True
        if self.eps is not None:
            request = request._replace(options=request.options._replace(eps=self.eps))
        return super().rewritten(channels, request, found)

    def took_own_moments(self, name: str, args: Sequence[object], old: Tensor) -> None:
        try:
            super().took_own_moments(name, args, old)
        except UnsupportedError:
            return  # It is then listed as skipped.

    def add(self, name: str, found: Tensor, x: Maybe) -> None:
        _, var, counts = found
        if not counts.any():
            return
        seen, call = self.inputs[name], self.calls[name] - 1
        seen.total_calls += 1
        seen.squares_within = seen.squares_within + var * counts
        if (place := min(call, _MOST_CALLS - 1)) >= len(seen.calls):
            seen.calls.append(found)
        else:
            seen.calls[place] = _joined(seen.calls[place], found)
        if call == 0 and x is not None and not self.with_dropout:
            x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
            _add_samples(seen, x)
            if x.dim() == 3 and x.shape[-1] > 3 and name == next(iter(self.inputs)):
                share, (least, most) = _share_of_padding(x), seen.padding
                seen.padding = min(least, share), max(most, share)


def _add_samples(seen: Seen, x: Tensor) -> None:
    def moments(values: Tensor) -> Tensor:
        var, mean = torch.var_mean(values.cpu().double(), 0, correction=0)
        return torch.stack([mean, var, torch.full_like(var, len(x))])

    variances, means = torch.var_mean(x[..., None], list(range(2, x.dim() + 1)), correction=0)
    _, var, count = of_batch = moments(means)
    seen.sample_means = _joined(seen.sample_means, of_batch)
    seen.sample_squares_within = seen.sample_squares_within + var * count
    seen.batches += 1
    if x.shape[2:].numel() >= _FEWEST_FOR_A_VARIANCE:
        logs = (variances + 1e-3 * variances.mean(0) + 1e-30).log()
        seen.log_variances = _joined(seen.log_variances, moments(logs))
