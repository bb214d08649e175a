"""Statistics across processes: the four stages, with one collective between each pair."""

import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bnorm import settings
from bnorm.arrays.torch_tensors import TORCH
from bnorm.call import check, prepared, stages, update
from bnorm.call.context import Context
from bnorm.definition import activations, batching, statistics
from bnorm.definition import running as formulas
from bnorm.definition.activations import Activation
from bnorm.definition.operands import GradientMask, Grads, Inputs, Options, RunningStats, Sums
from bnorm.definition.statistics import BIAS, COUNT, HEAD, INVSTD, MEAN, VAR, WEIGHT
from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.ops import decomposition
from bnorm.torch.request import Maybe, Request

Group = dist.ProcessGroup


class _InOperations:
    """The functions of `call/stages` in PyTorch's operations, for where no back end has them."""

    @staticmethod
    def _described(context: Context, x: Tensor, residual: Maybe) -> tuple[Inputs, Options]:
        stats, call = context.stats, context.call
        axis, problem = call.layout.axes[0], call.problem
        inputs = Inputs(x, stats[WEIGHT], stats[BIAS], stats[MEAN], stats[VAR], residual)
        return inputs, Options(
            axis, problem.eps, problem.activation, None, batching.of(context.mask)
        )

    def moments(self, inputs: Inputs, options: Options) -> Context:
        call, mask = check.forward_call("forward", inputs, options), None
        x = decomposition.wide(inputs.x).movedim(call.layout.axes[0], -1)
        stats = x.new_zeros(call.problem.block_rows, call.problem.channels)
        if options.batch_options is not None:
            stats[COUNT] = (mask := options.batch_options.mask.clone()).sum()
        moments = decomposition.Groups(mask).moments(x)
        statistics.fill(stats, *moments, call.problem.eps, inputs.weight, inputs.bias)
        return Context(call, None, stats, mask=mask)

    def apply(
        self, context: Context, x: Tensor, residual: Maybe, activation: Activation | None
    ) -> Tensor:
        inputs, options = self._described(context, x, residual)
        return decomposition.forward(inputs, options._replace(activation=activation))[0]

    def gradient_sums(
        self, context: Context, x: Tensor, dy: Tensor, other: Maybe, gated: bool
    ) -> Tensor:
        gate = other if gated else None
        grads = decomposition.backward(dy, *self._described(context, x, other), gate)
        return torch.stack([grads.bias, grads.weight])

    def input_gradient(
        self,
        context: Context,
        x: Tensor,
        dy: Tensor,
        other: Maybe,
        wanted: GradientMask,
        joined: Sums,
    ) -> Grads:
        gate = other if wanted.gated else None
        return decomposition.backward(dy, *self._described(context, x, other), gate, joined.means)


def has_kernels(request: Request) -> bool:
    """Whether a back end can compute the statistics and apply them in separate calls."""
    if request.inputs.x.is_cpu:
        return True
    try:
        prepared.prepare("forward", request.inputs, request.options, stage="moments")
    except UnsupportedError:
        return False
    return all(switch.backend != "triton" for switch in settings.current().disable)


class SyncBackward(NamedTuple):
    """The backward of a batch that spans processes."""

    stages: ModuleType | _InOperations
    total: Tensor  # The count of values in each channel, over all the processes.
    group: Group
    can_take_activation: bool
    stream: Callable[[], int]
    is_local: bool = False

    def backward(
        self,
        context: Context,
        x: Any,
        dy: Tensor,
        gate: Maybe,
        wanted: GradientMask,
        activation: Activation | None = None,
    ) -> Sequence[Maybe]:
        """As `prepared.backward`."""
        if torch.is_grad_enabled() or internals.transforms_active():
            raise UnsupportedError(
                "SyncBatchNorm has no second or batched derivative across processes"
            )
        context = context.activated(activation)
        dy = dy if internals.has_memory(dy) else dy.clone()
        block = self.stages.gradient_sums(context, x, dy, gate, wanted.gated)
        # The parameters' gradients stay local: DistributedDataParallel averages them.
        sums, problem = torch.as_tensor(block), context.call.problem
        dtype = problem.weight if problem.bias in (None, problem.weight) else None
        dbias, dweight = sums.to(getattr(torch, dtype) if dtype else sums.dtype, copy=True)
        # Even a process that needs no dx takes part, since the others cannot know that.
        dist.all_reduce(sums, group=self.group)
        joined = Sums(block, self.total if block is sums else self.total.numpy())
        dx, _, _, dresidual = self.stages.input_gradient(context, x, dy, gate, wanted, joined)
        pairs = zip(Grads._fields, (dx, dweight, dbias, dresidual), strict=True)
        return [grad if name in (wanted.needs or ()) else None for name, grad in pairs]


def _gathered(stats: Tensor, count: Tensor | int, group: Group) -> Tensor:
    """Return every process's mean, variance and count. The count travels in the place of invstd."""
    stats[INVSTD].fill_(count)
    mine = stats[: INVSTD + 1]
    everyones = mine.new_empty(dist.get_world_size(group), *mine.shape)
    if re.search("nccl|gloo", dist.get_backend(group)):  # A list would cost a copy for each.
        # PyTorch 2.14 deprecates the older name.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(everyones.flatten(0, 1), mine, group)
    else:
        dist.all_gather(list(everyones.unbind()), mine, group)
    return everyones


def _pool(stats: Tensor, everyones: Tensor, eps: float, running: RunningStats) -> Tensor:
    """Write the joined batch's moments into `stats`, update from them, and return its count."""
    means, variances, counts = everyones.unbind(1)
    total, (mean, var) = counts[:, :1].sum(0), statistics.pooled(means, variances, counts)
    stats[MEAN], stats[VAR], stats[INVSTD] = mean, var, 1 / (var + eps).sqrt()
    if not total.is_cpu:
        if running.mean is not None:
            update.with_measured_count(TORCH, running, mean, var, total.sum())
    elif count := int(total.sum()):
        correction = formulas.correction(running.rule, count)
        if running.mean is not None:
            update.by_formulas(TORCH, running, mean, var, correction)
    return total


@torch.no_grad()
def compute(request: Request, by_kernels: bool) -> tuple[SyncBackward, Tensor, Context]:
    (inputs, options, running, group, *_), x = request, request.inputs.x
    assert running is not None
    assert group is not None
    steps = stages if by_kernels else _InOperations()
    activation, residual = activations.parse(options.activation), inputs.residual
    if residual is not None:  # The moments do not look at it, and they update the buffers.
        check.forward_call("forward", inputs, options)
    suits_a_kernel = running.mean is None or update.suits_a_kernel(running)
    if running.mean is not None:
        update.warn_if_too_coarse(running)

    bare = request.bare()
    context = steps.moments(bare.inputs, bare.options)
    stats, problem = torch.as_tensor(context.stats), context.call.problem
    count = stats[COUNT, 0] if problem.masked and problem.channels else problem.count
    everyones = _gathered(stats, count, group)
    if problem.channels and suits_a_kernel and (pool := update.pooler(context)):
        total = stats.new_empty(1)
        pool(problem, context.stats, None if running.mean is None else running, everyones, total)
    else:
        total = _pool(stats, everyones, problem.eps, running)
    if problem.masked:
        stats[HEAD:][: INVSTD + 1] = stats[: INVSTD + 1]

    y = steps.apply(context, x, residual, activation)
    can_take_activation = (
        by_kernels and residual is None and not (activation or problem.sparse or problem.masked)
    )
    stream = TORCH.stream_getter(problem.device)
    backward = SyncBackward(steps, total, group, can_take_activation, stream)
    return backward, y, context.followed_by(activation, residual is not None)
