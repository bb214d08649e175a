"""Statistics across processes: the four stages, with one collective between each pair."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bnorm.call import stages
from bnorm.call.run import Tape
from bnorm.definition import statistics
from bnorm.definition.operands import Grads, Inputs, Options, Wanted
from bnorm.torch.composite import Maybe


def spans_processes(group: Any) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


class Joined(NamedTuple):
    """The batches of all the processes as one. These are float64, and the same everywhere."""

    mean: Tensor
    var: Tensor  # biased
    total: Tensor  # values in each channel
    group: Any

    def gradients(self, tape: Tape, x: Tensor, dy: Tensor, gate: Maybe, wanted: Wanted) -> Grads:
        dbias, dweight = stages.gradient_sums(tape, x, dy, gate, wanted.gated)
        # Even a process that needs no dx takes part, since the others cannot know that.
        means = torch.stack([dbias, dweight])
        dist.all_reduce(means, group=self.group)
        means /= self.total.clamp(min=1)
        given = means.numpy() if means.is_cpu else means
        grads = stages.input_gradient(tape, x, dy, gate, wanted, given)
        # The parameters' gradients stay local: DistributedDataParallel averages them.
        needs = wanted.needs or ()
        return grads._replace(
            weight=dweight if "weight" in needs else None, bias=dbias if "bias" in needs else None
        )


def join(x: Tensor, options: Options, group: Any) -> Joined:
    tape = stages.moments(Inputs(x), Options(options.axis, options.eps))
    stats = torch.as_tensor(tape.stats)
    count = torch.full_like(stats[0], tape.call.problem.count)
    mine = torch.stack([stats[statistics.MEAN], stats[statistics.VAR], count])
    everyones = mine.new_empty(dist.get_world_size(group), *mine.shape)
    dist.all_gather(list(everyones.unbind()), mine, group)

    means, variances, counts = everyones.unbind(1)
    total = counts.sum(0)
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    mean += (shares * (means - mean)).sum(0)
    return Joined(mean, (shares * (variances + (means - mean) ** 2)).sum(0), total[0], group)
