"""The four stages of training, one at a time, for callers that have work to do between them.

    forward:   moments        ->  apply
    backward:  gradient_sums  ->  input_gradient

SyncBatchNorm exchanges their results with other processes, and `recompute=True` applies the
statistics a second time.
"""

from collections.abc import Sequence

from bnorm.arrays import Array
from bnorm.call import prepared
from bnorm.call.context import Context
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.batching import BatchOptions
from bnorm.definition.operands import BackwardInputs, GradientMask, Grads, Inputs, Options, Sums

_PARAMETERS = frozenset(("weight", "bias"))


def moments(inputs: Inputs, options: Options) -> Context:
    """Fill in the statistics, from x or from the mean and variance that are given."""
    return prepared.forward(inputs, options, stage="moments")[1]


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
    with context.as_in_forward():
        return prepared.infer(inputs, options, out)


def gradient_sums(context: Context, x: Array, dy: Array, residual: Array, gated: bool) -> Array:
    """Return a block with the sums of g and of g * xhat: the gradients of bias and weight."""
    library, problem = context.call.library, context.call.problem
    block = library.block(2, problem.channels, problem.device)
    of_g, of_product = library.rows(block)
    given = BackwardInputs(x, dy, residual, context.stats, context.workspace, None, context.mask)
    wanted = GradientMask(_PARAMETERS, gated=gated, stage="sums")
    with context.as_in_forward():
        known = prepared.prepare_backward(context, (x, dy, residual), wanted)
    if known.copies.is_direct:  # The kernel can write into the block, which saves two launches.
        known.kernel.backward(given, Grads(weight=of_product, bias=of_g))
    else:
        sums = known.write(given)
        library.copy(of_g, sums.bias)
        library.copy(of_product, sums.weight)
    return block


def input_gradient(
    context: Context, x: Array, dy: Array, residual: Array, wanted: GradientMask, joined: Sums
) -> Sequence[Array]:
    """Return the gradients of x and the residual."""
    needs = (wanted.needs or frozenset()) - _PARAMETERS
    wanted = wanted._replace(needs=needs, stage="input")
    return prepared.backward(context, x, dy, residual, wanted, joined=joined)
