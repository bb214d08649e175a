"""Statistics across processes: the four stages, with one collective between each pair."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bnorm import settings
from bnorm.arrays.torch_tensors import TORCH
from bnorm.call import check, run, stages, update
from bnorm.call.run import Context
from bnorm.definition import activations, statistics
from bnorm.definition import running as formulas
from bnorm.definition.activations import Activation
from bnorm.definition.operands import GradientMask, Grads, Inputs, Options, RunningStats, Sums
from bnorm.definition.statistics import COUNT, HEAD, INVSTD, MEAN, VAR
from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.ops import composite
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.groups import Groups, channel_sum
from bnorm.torch.ops.request import Peers, Request

Group = dist.ProcessGroup | None

_NO_SECOND_DERIVATIVE = "SyncBatchNorm has no second or batched derivative across processes"


def spans_processes(group: Group) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def peers(group: Group) -> Peers | None:
    return Peers(group) if spans_processes(group) else None


def can_stage(request: Request) -> bool:
    """Whether a back end can compute the statistics and apply them in separate calls."""
    if request.inputs.x.is_cpu:
        return True
    try:
        run.plan_forward("forward", request.inputs, request.options, stage="moments")
    except UnsupportedError:
        return False
    return all(switch.backend != "triton" for switch in settings.current().disable)


class Joined(NamedTuple):
    """The backward of a batch that spans processes."""

    total: Tensor  # The count of values in each channel, over all the processes.
    group: Group
    can_take_activation: bool = False
    stream: Callable[[], int] = int
    is_local: bool = False

    def backward(
        self,
        context: Context,
        x: Maybe,
        dy: Tensor,
        gate: Maybe,
        wanted: GradientMask,
        activation: Activation | None = None,
    ) -> Grads:
        """As `Step.backward`."""
        if torch.is_grad_enabled() or internals.transforms_active():
            raise UnsupportedError(_NO_SECOND_DERIVATIVE)
        context = stages.followed_by(context, activation)
        dy = dy if internals.has_memory(dy) else dy.clone()
        block = stages.gradient_sums(context, x, dy, gate, wanted.gated)
        # The parameters' gradients stay local: DistributedDataParallel averages them.
        sums, problem = torch.as_tensor(block), context.call.problem
        dtype = problem.weight if problem.bias in (None, problem.weight) else None
        dbias, dweight = sums.to(getattr(torch, dtype or "float64"), copy=True)
        # Even a process that needs no dx takes part, since the others cannot know that.
        dist.all_reduce(sums, group=self.group)
        joined = Sums(block, self.total.numpy() if sums.is_cpu else self.total)
        grads = stages.input_gradient(context, x, dy, gate, wanted, joined)
        needs = wanted.needs or ()
        return grads._replace(
            weight=dweight if "weight" in needs else None, bias=dbias if "bias" in needs else None
        )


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


def _check_residual(inputs: Inputs, options: Options) -> None:
    """Refuse a bad residual early. The moments do not look at it, and they update the buffers."""
    x, residual = inputs.x, inputs.residual
    if residual is not None and not (
        isinstance(residual, Tensor)
        and (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
    ):
        check.forward_call("forward", inputs, options)


def compute(request: Request) -> tuple[Tensor, Context, Joined]:
    inputs, options, running = request.inputs, request.options, request.running
    assert running is not None
    assert request.peers is not None
    activation, group = activations.parse(options.activation), request.peers.group
    _check_residual(inputs, options)
    suits_a_kernel = running.mean is None or update.suits_a_kernel(running)
    if running.mean is not None:
        update.warn_if_too_coarse(running)

    context = stages.moments(inputs._replace(residual=None), options._replace(activation=None))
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

    y = stages.apply(context, inputs.x, inputs.residual, activation)
    context = stages.followed_by(context, activation, residual=inputs.residual is not None)
    can_take_activation = not (activation or problem.sparse)
    return (
        y,
        context,
        Joined(total, group, can_take_activation, TORCH.stream_getter(problem.device)),
    )


class _ByFormulas(torch.autograd.Function):
    """x has its channels last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, request: Request) -> Tensor:
        assert request.running is not None
        assert request.peers is not None
        mask, group = request.mask, request.peers.group
        wide, ctx.groups = composite.wide(x), Groups(None if mask is None else mask.clone())
        mean, var = ctx.groups.moments(wide)
        stats = torch.stack([mean, var, var])
        everyones = _gathered(stats, x.shape[:-1].numel() if mask is None else mask.sum(), group)
        ctx.joined = Joined(_pool(stats, everyones, request.options.eps, request.running), group)
        ctx.save_for_backward(x, weight, stats)
        return composite.affine((wide - stats[MEAN]) * stats[INVSTD], weight, bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(_NO_SECOND_DERIVATIVE)
        (x, weight, stats), total, group = ctx.saved_tensors, ctx.joined.total, ctx.joined.group
        xhat, g = (composite.wide(x) - stats[MEAN]) * stats[INVSTD], composite.wide(dy)
        xhat, g = ctx.groups.only(xhat), ctx.groups.only(g)
        dbias, dweight = channel_sum(g), channel_sum(g * xhat)
        dist.all_reduce(sums := torch.stack([dbias, dweight]), group=group)
        centred = ctx.groups.only(g - (sums[0] + xhat * sums[1]) / total)
        grads = composite.affine(centred * stats[INVSTD], weight, None), dweight, dbias, None
        pairs = zip(grads, ctx.needs_input_grad, strict=True)
        return tuple(grad if is_needed else None for grad, is_needed in pairs)


def by_formulas(request: Request) -> Tensor:
    """Serve where no back end has the stages: float64 on a GPU, or any type without Triton."""
    inputs, options = request.inputs, request.options
    (axis,) = check.forward_call("forward", inputs, options).layout.axes
    z = _ByFormulas.apply(inputs.x.movedim(axis, -1), inputs.weight, inputs.bias, request)
    z = composite.masked(z.movedim(-1, axis), options)
    return composite.finish_masked(z, inputs.residual, options)
