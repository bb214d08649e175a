"""The prepared step: a call that has been checked once, and is then repeated behind one guard.

Between a model's convolutions Python runs with cold caches, and the checks of a small call take
longer than its kernels. A step's arrays travel as one tuple: x, weight, bias, mean, var and the
counter of updates, with None for those that are absent. In training, the mean and the variance are
the running statistics.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from bnorm import settings
from bnorm.arrays import Array, numpy_arrays
from bnorm.call import run, stages, update
from bnorm.call.run import Plan, Tape
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Grads, Inputs, Options, Running, Upstream, Wanted
from bnorm.definition.variations import Variation
from bnorm.dispatch import cache
from bnorm.host import stacks

Arrays = tuple[Array, Array, Array, Array, Array, Array]
Guard = Callable[..., bool]

# Steps under one key differ in what only the guard sees, such as strides or autocast.
_MOST_UNDER_A_KEY = 8
# An activation's slope may be drawn anew for each call.
_MOST_BACKWARDS = 8

_steps = cache.Table[tuple["Step", ...]]()
_stack, _settings = stacks.this, settings.current


class _Backward(NamedTuple):
    guard: Guard  # of x and dy
    plan: Plan


class Step:
    """The forward, the running update and the backward of one plan. It holds no array."""

    def __init__(self, plan: Plan, running: Running | None = None) -> None:
        self.plan, self.is_inference = plan, plan.call.problem.op == "infer"
        self._update = None if running is None else update.prepare(plan, running)
        self._rule = running and running._replace(mean=None, var=None, counter=None)
        self._backwards: dict[Hashable, _Backward] | None = None

    def compute(
        self, inputs: Inputs, running: Running | None = None, variation: Variation | None = None
    ) -> tuple[Array, Tape]:
        """Run the forward and the update on any call that has this plan."""
        if self.is_inference:
            y, _ = run.write(self.plan, inputs, None, None, variation)
            return y, Tape(self.plan.call, self.plan.backend, None)
        if self._update is None or running is None:
            return run.taped(self.plan, inputs, None, variation)
        return self._update.forward(inputs, running, variation)

    def keep(
        self, arrays: Arrays, conditions: Hashable, inputs: Inputs, running: Running | None
    ) -> None:
        """Let `find` give this step, if the call that just ran took these arrays as they are.

        `conditions` must hold every other thing from which the caller derived that call.
        """
        plan, library = self.plan, self.plan.call.library
        taken = inputs.x, inputs.weight, inputs.bias, inputs.mean, inputs.var, None
        if running is not None:
            taken = inputs.x, inputs.weight, inputs.bias, running.mean, running.var, running.counter
        is_the_call = all(a is None or a is b for a, b in zip(taken, arrays, strict=True))
        is_simple = inputs.residual is None and not plan.call.problem.is_varied
        if not (
            is_the_call and is_simple and plan.direct and plan.lasts and plan.call.problem.size
        ):
            return
        self._guarded = [array is not None for array in taken]
        if (guard := library.guard(list(compress(arrays, self._guarded)))) is None:
            return
        self._guard, self._backwards = guard, {}
        self._bind_addresses(inputs, running)
        key = _key(arrays, conditions)
        _steps.keep(key, (self, *_steps.get(key, ()))[:_MOST_UNDER_A_KEY])

    def _bind_addresses(self, inputs: Inputs, running: Running | None) -> None:
        """Where the kernels take bare addresses, note which of the arrays each of them reads."""
        self._launch, self._launch_update = self.plan.kernel.by_address, None
        if running is not None and running.mean is not None and self._update is not None:
            self._launch_update = self._update.kernel and self._update.kernel.by_address
            self._launch = self._launch_update and self._launch
            self._updated = False, False, False, True, True, running.counter is not None
        per_channel = inputs.weight, inputs.bias, inputs.mean, inputs.var
        self._read = False, *(array is not None for array in per_channel)
        self._at = self.plan.call.library.raw_address
        self._new_y = self.plan.new_y
        self._block_shape = statistics.ROWS, self.plan.call.problem.channels

    def _as_records(self, arrays: Arrays) -> tuple[Inputs, Running | None]:
        x, weight, bias, mean, var, counter = (
            array if is_taken else None
            for array, is_taken in zip(arrays, self._guarded, strict=True)
        )
        if self._rule is None:
            return Inputs(x, weight, bias, mean, var), None
        return Inputs(x, weight, bias), self._rule._replace(mean=mean, var=var, counter=counter)

    def infer(self, x: Array, arrays: Arrays) -> Array:
        """Repeat a call that keeps nothing for a backward."""
        if self._launch is None or _stack.is_small:
            y, _ = self.compute(*self._as_records(arrays))
            return y
        y, at = self._new_y(x), self._at
        self._launch(at(x), at(y), *map(at, compress(arrays, self._read)))
        return y

    def forward(self, x: Array, arrays: Arrays) -> tuple[Array, Tape]:
        """Repeat the forward and the update."""
        if self._launch is None or _stack.is_small:
            return self.compute(*self._as_records(arrays))
        y, stats, at = self._new_y(x), np.empty(self._block_shape), self._at
        stats_at = numpy_arrays.address(stats)
        self._launch(at(x), at(y), *map(at, compress(arrays, self._read)), stats_at)
        if self._launch_update is not None:
            self._launch_update(stats_at, *map(at, compress(arrays, self._updated)))
        return y, Tape(self.plan.call, self.plan.backend, stats, None, run.origin())

    def backward(
        self,
        tape: Tape,
        x: Array,
        dy: Array,
        gate: Array,
        wanted: Wanted,
        activation: Activation | None = None,
    ) -> Sequence[Array]:
        """Return the gradients, in the order of `Grads`, with dy taken after `activation`."""
        backwards, key = self._backwards, (wanted, activation, _settings())
        if backwards is None or gate is not None or (tape.origin and run.has_moved(tape.origin)):
            return run.backward(stages.followed_by(tape, activation), x, dy, gate, wanted)
        if key in backwards:
            guard, plan = backwards[key]
            if guard(x, dy) and plan.answer == plan.ask() and not _stack.is_small:
                grads, at = [new and new(x) for new in plan.allocators], self._at
                if (launch := plan.kernel.by_address) is None:
                    given = Upstream(x, dy, None, tape.stats, tape.workspace)
                    plan.kernel.backward(given, Grads(*grads))
                else:
                    written = map(at, compress(grads, plan.allocators))
                    launch(at(x), at(dy), *written, numpy_arrays.address(tape.stats))
                return grads

        tape = stages.followed_by(tape, activation)
        given = Upstream(x, dy, None, tape.stats, tape.workspace)
        plan = run.plan_backward(tape, given, wanted)
        can_keep = plan.direct and plan.lasts and len(backwards) < _MOST_BACKWARDS
        if can_keep and (new_guard := plan.call.library.guard([x, dy])):
            backwards[key] = _Backward(new_guard, plan)
        return run.write_gradients(plan, given)


def _key(arrays: Arrays, conditions: Hashable) -> Hashable:
    return arrays[0].shape, conditions, _settings(), *map(type, arrays)


def find(arrays: Arrays, conditions: Hashable) -> Step | None:
    try:
        steps = _steps.get(_key(arrays, conditions), ())
    except (TypeError, RuntimeError):  # An option cannot be hashed, or x has no shape.
        return None
    for step in steps:
        if step._guard(*compress(arrays, step._guarded)) and step.plan.answer == step.plan.ask():
            cache.count_hit()
            return step
    return None


def infer(inputs: Inputs, options: Options) -> Array:
    """As `run.infer`, for a library with a guard. Describing five tensors is half a small call."""
    arrays = inputs.x, inputs.weight, inputs.bias, inputs.mean, inputs.var, None
    if (step := find(arrays, options)) is not None:
        return step.infer(inputs.x, arrays)
    step = Step(run.plan_forward("infer", inputs, options))
    y, _ = step.compute(inputs)
    step.keep(arrays, options, inputs, None)
    return y
