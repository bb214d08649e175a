"""The four stages of training, one at a time, for callers that have work to do between them.

    forward:   moments        ->  apply
    backward:  gradient_sums  ->  input_gradient

SyncBatchNorm exchanges their results with other processes, and `recompute=True` applies the
statistics a second time.
"""

import dataclasses
import functools

from bnorm.arrays import Array
from bnorm.call import run
from bnorm.call.run import Context
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.batching import BatchOptions
from bnorm.definition.description import Call
from bnorm.definition.operands import BackwardInputs, GradientMask, Grads, Inputs, Options, Sums

_PARAMETERS = frozenset(("weight", "bias"))


def moments(inputs: Inputs, options: Options) -> Context:
    """Fill the block of statistics, from x or from the mean and variance that are given."""
    return run.forward(inputs, options, stage="moments")[1]


def apply(
    context: Context, x: Array, residual: Array, activation: Activation | None, out: Array = None
) -> Array:
    """Return y, from the statistics in the context."""
    call = context.call
    rows = call.library.rows(context.stats)
    mean, var = rows[statistics.MEAN], rows[statistics.VAR]
    inputs = Inputs(x, rows[statistics.WEIGHT], rows[statistics.BIAS], mean, var, residual)
    batch_options = None if context.mask is None else BatchOptions(context.mask)
    options = Options(call.layout.axes[0], call.problem.eps, activation, None, batch_options)
    with run.as_in_forward(context):
        plan = run.plan_forward("infer", inputs, options, out)
    y, _ = run.write(plan, inputs, out, None, batch_options)
    return y


@functools.lru_cache(maxsize=1024)
def _followed_by(call: Call, activation: Activation | None, residual: bool) -> Call:
    problem = call.problem._replace(activation=activation, residual=residual, stage=None)
    slots = Inputs(*call.inputs)
    inputs = slots._replace(residual=slots.x if residual else None)
    return dataclasses.replace(call, problem=problem, inputs=tuple(inputs))


def followed_by(context: Context, activation: Activation | None, residual: bool = False) -> Context:
    """Return the context that forward would have left with this activation and residual added."""
    if activation is None and not residual:
        return context
    call = _followed_by(context.call, activation, residual)
    return context._replace(call=call, backend=None, workspace=None)


def gradient_sums(context: Context, x: Array, dy: Array, residual: Array, gated: bool) -> Array:
    """Return a block with the sums of g and of g * xhat: the gradients of bias and weight."""
    library, problem = context.call.library, context.call.problem
    block = library.block(2, problem.channels, problem.device)
    of_g, of_product = library.rows(block)
    given = BackwardInputs(x, dy, residual, context.stats, context.workspace, None, context.mask)
    with run.as_in_forward(context):
        plan = run.plan_backward(
            context, given, GradientMask(_PARAMETERS, gated=gated, stage="sums")
        )
    if plan.direct:  # The kernel can write into the block, which saves a GPU two launches.
        plan.kernel.backward(given, Grads(weight=of_product, bias=of_g))
    else:
        sums = run.write_gradients(plan, given)
        library.copy(of_g, sums.bias)
        library.copy(of_product, sums.weight)
    return block


def input_gradient(
    context: Context, x: Array, dy: Array, residual: Array, wanted: GradientMask, joined: Sums
) -> Grads:
    """Return the gradients of x and the residual."""
    needs = (wanted.needs or frozenset()) - _PARAMETERS
    wanted = wanted._replace(needs=needs, stage="input")
    return run.backward(context, x, dy, residual, wanted, joined=joined)
