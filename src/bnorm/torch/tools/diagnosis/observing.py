"""What `diagnose` gathers about the input of each BatchNorm, in a fixed amount of memory."""

import collections
import dataclasses
from typing import Any

import torch
from torch import Tensor

from bnorm.definition.conventions import CONVENTIONS
from bnorm.torch.fusion import aliases
from bnorm.torch.request import Request
from bnorm.torch.tools import measuring
from bnorm.torch.tools.measuring import Channels

# A recurrent layer has many calls in one forward. Those after so many count as the last.
_MOST_CALLS = 32
# With so many values, chance alone moves a sample's variance by less than the usual limit.
_FEWEST_FOR_A_VARIANCE = 16
_DROPOUTS = {*aliases.DROPOUTS, torch.nn.functional.alpha_dropout}


def _joined(earlier: Tensor | None, found: Tensor) -> Tensor:
    return found if earlier is None else measuring.pooled([earlier, found])


@dataclasses.dataclass
class Seen:
    """Each tensor has the rows that `measuring.pooled` takes: mean, variance and count."""

    calls: list[Tensor] = dataclasses.field(default_factory=list)  # By their order in a forward.
    total_calls: int = 0
    squares_within: Any = 0.0  # This is the sum of squared distances from each call's own mean.

    # These are for the first call of each forward. Values in one image depend on each other, so
    # the unit of sampling is a sample's mean.
    sample_means: Tensor | None = None
    sample_squares_within: Any = 0.0
    batches: int = 0
    log_variances: Tensor | None = None  # of each sample, if it has many values for a channel

    @property
    def whole(self) -> Tensor:
        return measuring.pooled(self.calls)


class Observation(measuring.Measurement):
    keeps_batch_options = True

    def __init__(self, layers: dict[str, Any], with_dropout: bool = False) -> None:
        super().__init__(layers)
        self.with_dropout = with_dropout
        self.inputs = collections.defaultdict[str, Seen](Seen)  # In the order of their first calls.
        self._in_this_forward = collections.Counter[str]()

    def begin_forward(self) -> None:
        self._in_this_forward.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The module that calls it stays in eval mode, since in training it might want targets.
        if self.with_dropout and func in _DROPOUTS and "training" in (kwargs or {}):
            kwargs = kwargs | {"training": True}
        return super().__torch_function__(func, types, args, kwargs)

    def normalize(self, request: Request) -> Tensor:
        if request.running is not None:  # With a biased rule, a last batch of one is no error.
            request = request._replace(running=request.running._replace(rule=CONVENTIONS["onnx"]))
        return super().normalize(request)

    def add(self, channels: Channels, found: Tensor, x: Tensor | None) -> None:
        _, var, counts = found = self.spread(channels, found)
        if not counts.any():
            return
        seen, call = self.inputs[channels.layer], self._in_this_forward[channels.layer]
        self._in_this_forward[channels.layer] += 1
        seen.total_calls += 1
        seen.squares_within = seen.squares_within + var * counts
        if (place := min(call, _MOST_CALLS - 1)) == len(seen.calls):
            seen.calls.append(found)
        else:
            seen.calls[place] = _joined(seen.calls[place], found)
        if call == 0 and x is not None:
            self._add_samples(seen, channels, x)

    def _add_samples(self, seen: Seen, channels: Channels, x: Tensor) -> None:
        def moments(values: Tensor) -> Tensor:
            var, mean = torch.var_mean(values.cpu().double(), 0, correction=0)
            return self.spread(channels, torch.stack([mean, var, torch.full_like(var, len(x))]))

        x = x.to(torch.promote_types(x.dtype, torch.float32))[..., None]
        variances, means = torch.var_mean(x, list(range(2, x.dim())), correction=0)
        _, var, count = of_batch = moments(means)
        seen.sample_means = _joined(seen.sample_means, of_batch)
        seen.sample_squares_within = seen.sample_squares_within + var * count
        seen.batches += 1
        if x.shape[2:].numel() >= _FEWEST_FOR_A_VARIANCE:
            logs = (variances + 1e-3 * variances.mean(0) + 1e-30).log()
            seen.log_variances = _joined(seen.log_variances, moments(logs))
