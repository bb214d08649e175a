"""The prepared step: a call that has been checked once, and is then repeated behind one guard.

Between a model's convolutions Python runs with cold caches, and the checks of a small call take
longer than its kernels. A step's arrays travel as one tuple: x, weight, bias, mean, var and the
counter of updates, with None for those that are absent. In training, the mean and the variance are
the running statistics.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import call
from typing import NamedTuple

import numpy as np

from bnorm import settings
from bnorm.arrays import Array
from bnorm.arrays.base import Allocator
from bnorm.arrays.numpy_arrays import address
from bnorm.call import run, stages, update
from bnorm.call.run import Context, Plan
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.batching import BatchOptions
from bnorm.definition.operands import (
    BackwardInputs,
    GradientMask,
    Grads,
    Inputs,
    Options,
    RunningStats,
)
from bnorm.dispatch import cache
from bnorm.dispatch.cache import count_hit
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
    allocators: list[Allocator]  # There is one for each of `Grads`, wanted or not.
    launch: Callable[..., None] | None
    plan: Plan


def _no_array(x: Array) -> None:
    return None


class Step:
    """The forward, the running update and the backward of one plan. It holds no array."""

    is_local = True  # No other process takes part.

    def __init__(
        self, plan: Plan, running: RunningStats | None = None, has_backward: bool = False
    ) -> None:
        problem = plan.call.problem
        self.plan, self._is_inference = plan, problem.op == "infer"
        self.has_backward = has_backward
        # Whether `backward` can be given an activation that someone else applied to y.
        self.can_take_activation = not (
            problem.activation or problem.sparse or plan.backend == "cudnn"
        )
        self.stream = plan.call.library.stream_getter(problem.device)
        self._update = None if running is None else update.prepare(plan, running)
        self._rule = running and running._replace(mean=None, var=None, counter=None)
        self._backwards: dict[Hashable, _Backward] = {}
        self._is_kept = False

    def compute(
        self,
        inputs: Inputs,
        running: RunningStats | None = None,
        batch_options: BatchOptions | None = None,
    ) -> tuple[Array, Context]:
        """Run the forward and the update on any call that has this plan."""
        if self._is_inference:
            y, _ = run.write(self.plan, inputs, None, None, batch_options)
            return y, Context(self.plan.call, self.plan.backend, None)
        if self._update is None or running is None:
            return run.taped(self.plan, inputs, None, batch_options)
        return self._update.forward(inputs, running, batch_options)

    def keep(
        self, arrays: Arrays, conditions: Hashable, inputs: Inputs, running: RunningStats | None
    ) -> None:
        """Let `find` give this step, if the call that just ran took these arrays as they are.

        `conditions` must hold every other thing from which the caller derived that call.
        """
        plan = self.plan
        taken = inputs.x, inputs.weight, inputs.bias, inputs.mean, inputs.var, None
        if running is not None:
            taken = inputs.x, inputs.weight, inputs.bias, running.mean, running.var, running.counter
        is_the_call = all(a is None or a is b for a, b in zip(taken, arrays, strict=True))
        is_simple = inputs.residual is None and not plan.call.problem.has_batch_options
        if not (
            is_the_call and is_simple and plan.direct and plan.lasts and plan.call.problem.size
        ):
            return
        self._taken = [array is not None for array in taken]
        if (guard := plan.guard(list(compress(arrays, self._taken)))) is None:
            return
        self._guard, self._is_kept = guard, True
        self._bind_addresses(running)
        key = inputs.x.shape, conditions, _settings(), _stack.is_small, *map(type, arrays)
        _steps.keep(key, (self, *_steps.get(key, ()))[:_MOST_UNDER_A_KEY])

    def _bind_addresses(self, running: RunningStats | None) -> None:
        """Where the kernels take bare addresses, prepare all else that a call needs."""
        plan, kernel = self.plan, self.plan.kernel
        self._launch = kernel.by_address
        if running is not None and running.mean is not None:
            has_kernel = self._update is not None and self._update.is_by_a_kernel
            self._launch = (
                kernel.with_update(running) if kernel.with_update and has_kernel else None
            )
        self._per_channel = False, *self._taken[1:]
        self._at, self._new_y = plan.call.library.raw_address, plan.new_y
        library, problem = plan.call.library, plan.call.problem
        self._new_block = library.block_maker(statistics.ROWS, problem.channels, problem.device)
        is_on_host = type(self._new_block()) is np.ndarray
        self._block_at: Callable[[Array], int] = address if is_on_host else library.raw_address
        new_context = partial(Context, plan.call, plan.backend)
        self._new_context: Callable[[Array, int], Context] = new_context
        if run.origin() is not None:
            self._new_context = lambda stats, at: new_context(stats, at, origin=run.origin())

    def _compute_from(self, arrays: Arrays) -> tuple[Array, Context]:
        x, weight, bias, mean, var, counter = (
            array if is_taken else None for array, is_taken in zip(arrays, self._taken, strict=True)
        )
        if self._rule is None:
            return self.compute(Inputs(x, weight, bias, mean, var))
        running = self._rule._replace(mean=mean, var=var, counter=counter)
        return self.compute(Inputs(x, weight, bias), running)

    def infer(self, x: Array, arrays: Arrays) -> Array:
        """Repeat a call that keeps nothing for a backward."""
        if self._launch is None or not self._is_inference:
            y, _ = self.forward(x, arrays)
            return y
        y = self._new_y(x)
        self._launch(*map(self._at, (x, y, *compress(arrays, self._per_channel))))
        return y

    def forward(self, x: Array, arrays: Arrays) -> tuple[Array, Context]:
        """Repeat the forward and the update."""
        if self._launch is None:
            return self._compute_from(arrays)
        y, stats_at = self._new_y(x), self._block_at(stats := self._new_block())
        self._launch(stats_at, *map(self._at, (x, y, *compress(arrays, self._per_channel))))
        return y, self._new_context(stats, stats_at)

    def backward(
        self,
        context: Context,
        x: Array,
        dy: Array,
        gate: Array,
        wanted: GradientMask,
        activation: Activation | None = None,
    ) -> Sequence[Array]:
        """Return the gradients, in the order of `Grads`, with dy taken after `activation`."""
        if gate is not None or (context.origin and run.has_moved(context.origin)):
            return run.backward(stages.followed_by(context, activation), x, dy, gate, wanted)
        key = wanted, activation, _settings(), _stack.is_small
        if not ((known := self._backwards.get(key)) and known.guard(x, dy)):
            return self._new_backward(key, stages.followed_by(context, activation), x, dy, wanted)
        grads = [*map(call, known.allocators, repeat(x))]
        if known.launch is None:
            given = BackwardInputs(x, dy, None, context.stats, context.workspace)
            known.plan.kernel.backward(given, Grads(*grads))
        else:
            addresses = map(self._at, (x, dy, *compress(grads, known.plan.allocators)))
            known.launch(context.stats_at or self._block_at(context.stats), *addresses)
        return grads

    def _new_backward(
        self, key: Hashable, context: Context, x: Array, dy: Array, wanted: GradientMask
    ) -> Grads:
        given = BackwardInputs(x, dy, None, context.stats, context.workspace, mask=context.mask)
        plan = run.plan_backward(context, given, wanted)
        grads = run.write_gradients(plan, given)
        can_keep = self._is_kept and plan.direct and plan.lasts
        if can_keep and len(self._backwards) < _MOST_BACKWARDS and (guard := plan.guard([x, dy])):
            allocators = [new or _no_array for new in plan.allocators]
            self._backwards[key] = _Backward(guard, allocators, plan.kernel.by_address, plan)
        return grads


def find(x: Array, arrays: Arrays, conditions: Hashable) -> Step | None:
    try:
        steps = _steps[x.shape, conditions, _settings(), _stack.is_small, *map(type, arrays)]
    except (KeyError, TypeError, RuntimeError):  # An option may have no hash, and x no shape.
        return None
    for step in steps:
        if step._guard(*compress(arrays, step._taken)):
            count_hit()
            return step
    return None


def first(
    op: str, inputs: Inputs, options: Options, conditions: Hashable
) -> tuple[Step, Array, Context]:
    """Run a call of the public functions, and keep its step for `find` under these conditions."""
    step = Step(run.plan_forward(op, inputs, options))
    y, context = step.compute(inputs)
    if run.are_plain(options):
        arrays = inputs.x, inputs.weight, inputs.bias, inputs.mean, inputs.var, None
        step.keep(arrays, conditions, inputs, None)
    return step, y, context
