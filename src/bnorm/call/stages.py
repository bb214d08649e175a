"""The four stages of training, one at a time, for callers that have work to do between them.

    forward:   moments        ->  apply
    backward:  gradient_sums  ->  input_gradient

SyncBatchNorm exchanges their results with other processes. Fusion takes the moments before it knows
what is to be applied.
"""

import dataclasses
import functools

from bnorm.arrays import Array
from bnorm.call import run
from bnorm.call.run import Tape
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.description import Call
from bnorm.definition.operands import Grads, Inputs, Options, Sums, Wanted
from bnorm.definition.variations import Variation

_PARAMETERS = frozenset(("weight", "bias"))


def moments(inputs: Inputs, options: Options) -> Tape:
    """Fill the block of statistics, from x or from the mean and variance that are given."""
    return run.forward(inputs, options, stage="moments")[1]


def apply(
    tape: Tape,
    x: Array,
    residual: Array,
    activation: Activation | None,
    keep_z: bool = False,
    out: Array = None,
) -> tuple[Array, Array]:
    """y from the tape's statistics, and on request z, which is y before the activation."""
    call = tape.call
    rows = call.library.rows(tape.stats)
    mean, var = rows[statistics.MEAN], rows[statistics.VAR]
    inputs = Inputs(x, rows[statistics.WEIGHT], rows[statistics.BIAS], mean, var, residual)
    variation = None if tape.mask is None else Variation(tape.mask)
    options = Options(call.layout.axes[0], call.problem.eps, activation, None, variation)
    with run.as_in_forward(tape):
        plan = run.plan_forward("infer", inputs, options, out, "apply" if keep_z else None)
    return run.write(plan, inputs, out, None, variation)[:2]


@functools.lru_cache(maxsize=1024)
def _followed_by(call: Call, activation: Activation | None, residual: bool) -> Call:
    problem = call.problem._replace(activation=activation, residual=residual, stage=None)
    added = call.inputs[0] if residual else None
    return dataclasses.replace(call, problem=problem, inputs=(*call.inputs[:-1], added))


def followed_by(tape: Tape, activation: Activation | None, residual: bool) -> Tape:
    """The tape that a whole forward with this activation and residual would have left."""
    problem = tape.call.problem
    if problem.activation == activation and problem.residual == residual:
        return tape
    return Tape(_followed_by(tape.call, activation, residual), None, tape.stats, None, *tape[4:])


def gradient_sums(tape: Tape, x: Array, dy: Array, residual: Array, gated: bool) -> Array:
    """A block with the sums of g and of g * xhat, which are the gradients of bias and weight."""
    library, problem = tape.call.library, tape.call.problem
    block = library.block(2, problem.channels, problem.device)
    rows = library.rows(block)
    wanted, room = Wanted(_PARAMETERS, gated=gated, stage="sums"), Grads(None, rows[1], rows[0])
    sums = run.backward(tape, x, dy, residual, wanted, room=room)
    if sums.bias is not rows[0]:
        library.copy(rows[0], sums.bias)
        library.copy(rows[1], sums.weight)
    return block


def input_gradient(
    tape: Tape, x: Array, dy: Array, residual: Array, wanted: Wanted, joined: Sums
) -> Grads:
    """The gradients of x and the residual."""
    needs = (wanted.needs or frozenset()) - _PARAMETERS
    wanted = wanted._replace(needs=needs, stage="input")
    return run.backward(tape, x, dy, residual, wanted, joined=joined)
