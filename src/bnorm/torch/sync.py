"""Statistics across processes: the four stages, with one collective between each pair."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bnorm.call import check, stages
from bnorm.call.run import Tape
from bnorm.definition import activations, statistics
from bnorm.definition.operands import Grads, Inputs, Options, Sums, Wanted
from bnorm.definition.statistics import COUNT, HEAD, INVSTD, MEAN, VAR
from bnorm.errors import UnsupportedError
from bnorm.torch import composite, gpu
from bnorm.torch.batches import Batch
from bnorm.torch.composite import Maybe
from bnorm.torch.groups import Groups, channel_sum

NO_SECOND_DERIVATIVE = "SyncBatchNorm has no second derivative across processes"


def spans_processes(group: Any) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


class Joined(NamedTuple):
    total: Tensor  # values in each channel, over all the processes
    group: Any

    def gradients(self, tape: Tape, x: Tensor, dy: Tensor, gate: Maybe, wanted: Wanted) -> Grads:
        block = stages.gradient_sums(tape, x, dy, gate, wanted.gated)
        # The parameters' gradients stay local: DistributedDataParallel averages them.
        sums, problem = torch.as_tensor(block), tape.call.problem
        dtype = problem.weight if problem.bias in (None, problem.weight) else None
        dbias, dweight = sums.to(getattr(torch, dtype or "float64"), copy=True)
        # Even a process that needs no dx takes part, since the others cannot know that.
        dist.all_reduce(sums, group=self.group)
        joined = Sums(block, self.total.numpy() if sums.is_cpu else self.total)
        grads = stages.input_gradient(tape, x, dy, gate, wanted, joined)
        needs = wanted.needs or ()
        return grads._replace(
            weight=dweight if "weight" in needs else None, bias=dbias if "bias" in needs else None
        )


def _gathered(stats: Tensor, count: Any, group: Any) -> Tensor:
    """Every process's mean, variance and count. The count travels in the place of invstd."""
    stats[INVSTD].fill_(count)
    mine = stats[: INVSTD + 1]
    everyones = mine.new_empty(dist.get_world_size(group), *mine.shape)
    if mine.is_cuda and "nccl" in dist.get_backend(group):  # a list would cost a copy for each
        dist.all_gather_into_tensor(everyones, mine, group)
    else:
        dist.all_gather(list(everyones.unbind()), mine, group)
    return everyones


def _pool(stats: Tensor, everyones: Tensor, eps: float, batch: Batch) -> Tensor:
    """As Triton's `follow_batch`: rewrite the moments, follow them, and return the count."""
    means, variances, counts = everyones.unbind(1)
    total, (mean, var) = counts[:, :1].sum(0), statistics.pooled(means, variances, counts)
    stats[MEAN], stats[VAR], stats[INVSTD] = mean, var, 1 / (var + eps).sqrt()
    batch.update_for((mean, var), int(total.sum()) if total.is_cpu else total.sum())
    return total


def _refuse_misfit(inputs: Inputs, options: Options) -> None:
    """The moments never see the residual, and they move the running statistics."""
    x, residual = inputs.x, inputs.residual
    if residual is not None and not (
        isinstance(residual, Tensor)
        and (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
    ):
        check.forward_call("forward", inputs, options)


def compute(
    inputs: Inputs, options: Options, batch: Batch, stage: str | None
) -> tuple[Any, Tape, Joined]:
    activation = activations.parse(options.activation)
    _refuse_misfit(inputs, options)
    tape = stages.moments(inputs._replace(residual=None), options._replace(activation=None))
    stats, problem = torch.as_tensor(tape.stats), tape.call.problem
    count = stats[COUNT, 0] if problem.masked and problem.channels else problem.count
    everyones = _gathered(stats, count, batch.group)
    follow = gpu.follower(tape, pools=True) if problem.channels else None
    moves = batch.for_kernel() if follow else None
    if follow and (moves is not None or batch.mean is None):
        follow(problem, tape.stats, moves, everyones, total := stats.new_empty(1))
    else:
        total = _pool(stats, everyones, problem.eps, batch)
    if problem.masked:
        stats[HEAD:][: INVSTD + 1] = stats[: INVSTD + 1]

    y = None
    if stage != "moments":
        y = stages.apply(tape, inputs.x, inputs.residual, activation)[0]
        tape = stages.followed_by(tape, activation, inputs.residual is not None)
    return y, tape, Joined(total, batch.group)


class _ByFormulas(torch.autograd.Function):
    """x has its channels last."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, eps: float, batch: Batch, mask: Maybe
    ) -> Tensor:
        wide, ctx.groups = composite.wide(x), Groups(None if mask is None else mask.clone())
        mean, var = ctx.groups.moments(wide)
        stats = torch.stack([mean, var, var])
        everyones = _gathered(
            stats, x.shape[:-1].numel() if mask is None else mask.sum(), batch.group
        )
        ctx.joined = Joined(_pool(stats, everyones, eps, batch), batch.group)
        ctx.save_for_backward(x, weight, stats)
        return composite.affine((wide - stats[MEAN]) * stats[INVSTD], weight, bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(NO_SECOND_DERIVATIVE)
        (x, weight, stats), (total, group) = ctx.saved_tensors, ctx.joined
        xhat, g = (composite.wide(x) - stats[MEAN]) * stats[INVSTD], composite.wide(dy)
        xhat, g = ctx.groups.only(xhat), ctx.groups.only(g)
        dbias, dweight = channel_sum(g), channel_sum(g * xhat)
        dist.all_reduce(sums := torch.stack([dbias, dweight]), group=group)
        centred = ctx.groups.only(g - (sums[0] + xhat * sums[1]) / total)
        grads = (
            composite.affine(centred * stats[INVSTD], weight, None),
            dweight,
            dbias,
            None,
            None,
            None,
        )
        pairs = zip(grads, ctx.needs_input_grad, strict=True)
        return tuple(grad if is_needed else None for grad, is_needed in pairs)


def by_formulas(inputs: Inputs, options: Options, batch: Batch) -> Tensor:
    """Where no back end has the stages: float64 on a GPU, or any type without Triton."""
    x, weight, bias, _, _, residual = inputs
    eps, axis = check.forward_call("forward", inputs, options).problem.eps, options.axis
    batch.count(x, axis)
    mask = None if options.variation is None else options.variation.mask
    z = _ByFormulas.apply(x.movedim(axis, -1), weight, bias, eps, batch, mask).movedim(-1, axis)
    z, residual = (composite.masked(each, options) for each in (z, residual))
    return composite.finish(z, residual, options.activation)
