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
from bnorm.call.run import Tape
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.description import Call
from bnorm.definition.operands import Grads, Inputs, Options, Sums, Upstream, Wanted
from bnorm.definition.variations import Variation

_PARAMETERS = frozenset(("weight", "bias"))


def moments(inputs: Inputs, options: Options) -> Tape:
    """Fill the block of statistics, from x or from the mean and variance that are given."""
    return run.forward(inputs, options, stage="moments")[1]


def apply(
    tape: Tape, x: Array, residual: Array, activation: Activation | None, out: Array = None
) -> Array:
    """Return y, from the statistics on the tape."""
    call = tape.call
    rows = call.library.rows(tape.stats)
    mean, var = rows[statistics.MEAN], rows[statistics.VAR]
    inputs = Inputs(x, rows[statistics.WEIGHT], rows[statistics.BIAS], mean, var, residual)
    variation = None if tape.mask is None else Variation(tape.mask)
    options = Options(call.layout.axes[0], call.problem.eps, activation, None, variation)
    with run.as_in_forward(tape):
        plan = run.plan_forward("infer", inputs, options, out)
    y, _ = run.write(plan, inputs, out, None, variation)
    return y


@functools.lru_cache(maxsize=1024)
def _followed_by(call: Call, activation: Activation | None, residual: bool) -> Call:
    problem = call.problem._replace(activation=activation, residual=residual, stage=None)
    slots = Inputs(*call.inputs)
    inputs = slots._replace(residual=slots.x if residual else None)
    return dataclasses.replace(call, problem=problem, inputs=tuple(inputs))


def followed_by(tape: Tape, activation: Activation | None, residual: bool = False) -> Tape:
    """Return the tape that its forward would have left with this activation and residual added."""
    if activation is None and not residual:
        return tape
    call = _followed_by(tape.call, activation, residual)
    return tape._replace(call=call, backend=None, workspace=None)


def gradient_sums(tape: Tape, x: Array, dy: Array, residual: Array, gated: bool) -> Array:
    """Return a block with the sums of g and of g * xhat: the gradients of bias and weight."""
    library, problem = tape.call.library, tape.call.problem
    block = library.block(2, problem.channels, problem.device)
    of_g, of_product = library.rows(block)
    given = Upstream(x, dy, residual, tape.stats, tape.workspace, None, tape.mask)
    with run.as_in_forward(tape):
        plan = run.plan_backward(tape, given, Wanted(_PARAMETERS, gated=gated, stage="sums"))
    if plan.direct:  # The kernel can write into the block, which saves a GPU two launches.
        plan.kernel.backward(given, Grads(weight=of_product, bias=of_g))
    else:
        sums = run.write_gradients(plan, given)
        library.copy(of_g, sums.bias)
        library.copy(of_product, sums.weight)
    return block


def input_gradient(
    tape: Tape, x: Array, dy: Array, residual: Array, wanted: Wanted, joined: Sums
) -> Grads:
    """Return the gradients of x and the residual."""
    needs = (wanted.needs or frozenset()) - _PARAMETERS
    wanted = wanted._replace(needs=needs, stage="input")
    return run.backward(tape, x, dy, residual, wanted, joined=joined)
