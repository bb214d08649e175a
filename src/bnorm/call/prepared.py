"""The prepared call: it is checked once, and then found by its signature and run again.

Two calls with one signature differ only in the addresses and values of their arrays, so the checks
of the first hold for both. Between a model's convolutions Python runs with cold caches, where those
checks would take longer than a small kernel. For the same reason the code here is flat.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

from bnorm import arrays as libraries
from bnorm import settings
from bnorm.arrays import Array, Guard
from bnorm.arrays.numpy_arrays import address
from bnorm.backend import sections
from bnorm.call import check, copies, update
from bnorm.call.context import Context, scope
from bnorm.definition.activations import Activation
from bnorm.definition.batching import BatchOptions
from bnorm.definition.description import Call
from bnorm.definition.operands import (
    BackwardInputs,
    GradientMask,
    Grads,
    Inputs,
    Options,
    RunningStats,
    Sums,
)
from bnorm.dispatch import cache, choice
from bnorm.dispatch.cache import find
from bnorm.errors import UnsupportedError
from bnorm.host import stacks

NO_GRADIENTS = Grads()
_NO_BATCH_OPTIONS = tuple(BatchOptions())  # A plain tuple is quicker to unpack.
_MOST_BACKWARDS = 8  # An activation's slope may be drawn anew for each call.
_UNKNOWN: Any = lambda x, dy: False, None
_stack, _settings = stacks.this, settings.current


class Operands(NamedTuple):
    """The arrays of a forward. In training, `mean` and `var` are the running statistics."""

    x: Array
    weight: Array
    bias: Array
    mean: Array
    var: Array
    counter: Array
    residual: Array
    mask: Array
    out: Array = None
    renorm: Any = None  # See `BatchOptions`. Only its presence is part of the signature.


# It is a plain tuple in the order of `Operands`, which is quicker to make.
Arrays = tuple[Array, ...]


class _Refusal(NamedTuple):
    """No back end serves the call. It is kept too, as a module then falls back on every call."""

    message: str


class Bound:
    """A checked call with its kernel, its copies and its allocators. It holds no array."""

    def __init__(self, call: Call, strict: str | None) -> None:
        if stacks.this.is_small:  # Even loading a back end would overflow it.
            stacks.refuse()
        problem, library = call.problem, call.library
        self.call = call
        self.backend, self.chosen_by, self.kernel = choice.require(call, strict)
        self.copies, self.nbytes = copies.Copies(call), self.kernel.nbytes
        self._allocators = [copies.allocator(call, slot) for slot in call.outputs]
        is_plain = not (problem.residual or problem.has_batch_options or problem.stage)
        # Where the kernel takes bare addresses, nothing else need happen in a call.
        self._launch = self.kernel.by_address if self.copies.is_direct and is_plain else None
        self._at = library.raw_address
        # `native` has its statistics in NumPy, whatever x is.
        self._stats_at: Callable[[Array], int] = address if self.backend == "native" else self._at


class PreparedBackward(Bound):
    def __init__(self, call: Call, strict: None) -> None:
        super().__init__(call, strict)
        self._is_written = [slot is not None for slot in call.outputs]

    def by_address(self, context: Context, x: Array, dy: Array) -> list[Array]:
        grads = [*map(operator.call, self._allocators, repeat(x))]
        addresses = map(self._at, (x, dy, *compress(grads, self._is_written)))
        self._launch(context.stats_at or self._stats_at(context.stats), *addresses)  # type: ignore[misc]
        return grads

    def write(self, given: BackwardInputs, out: Grads = NO_GRADIENTS) -> Grads:
        if self.copies.is_direct:
            grads = Grads._make(map(operator.call, self._allocators, repeat(given.x)))
            self.kernel.backward(given, grads)
            return grads
        (x, dy, residual), written = self.copies.enter((given.x, given.dy, given.residual), out)
        self.kernel.backward(given._replace(x=x, dy=dy, residual=residual), Grads(*written))
        return Grads(*self.copies.leave(out, written))


def prepare_backward(
    context: Context,
    arrays: Arrays,
    wanted: GradientMask,
    activation: Activation | None = None,
) -> PreparedBackward:
    """The arrays are x, dy and the residual, and then those that the gradients are written into."""
    signature = context.call, context.backend, wanted, activation
    if (found := find(arrays, signature)) is None:
        (x, dy, residual, *out), whole = arrays, context.activated(activation)
        given = BackwardInputs(x, dy, residual, None)
        call = check.backward_call(whole.call, whole.backend, given, wanted, Grads(*out))
        return _new(PreparedBackward, call, arrays, signature, None)
    if type(found) is _Refusal:
        raise UnsupportedError(found.message)
    return found


def backward(
    context: Context,
    x: Array,
    dy: Array,
    residual: Array,
    wanted: GradientMask,
    activation: Activation | None = None,
    out: Sequence[Array] = (),
    joined: Sums | None = None,
) -> Sequence[Array]:
    """Return the gradients in the order of `Grads`. Someone else may have applied `activation`."""
    if context.scope and context.scope.is_out_of_reach():
        with context.as_in_forward():
            return backward(context, x, dy, residual, wanted, activation, out, joined)
    known = prepare_backward(context, (x, dy, residual, *out), wanted, activation)
    if known._launch:
        return known.by_address(context, x, dy)
    given = BackwardInputs(x, dy, residual, context.stats, context.workspace, joined, context.mask)
    return known.write(given, Grads(*out))


class Prepared(Bound):
    """A forward or an inference, with the running update that follows it."""

    is_local = True  # No other process takes part.
    _update: update.Update | None = None

    def __init__(self, call: Call, strict: str | None, operands: Operands) -> None:
        self.copy_mask = copies.mask_copier(call, operands.mask)
        super().__init__(call, strict)
        problem, library = call.problem, call.library
        self._take(operands)
        self._backwards: dict[Hashable, tuple[Guard, Callable[..., list[Array]]]] = {}
        self.stream = library.stream_getter(problem.device)
        # Whether `backward` can be given an activation that someone else applied to y.
        self.can_take_activation = self.backend != "cudnn" and not (
            problem.activation or problem.residual or problem.has_batch_options or problem.sparse
        )
        self._is_inference, (self._new_y,) = problem.op == "infer", self._allocators
        self._inference_launch = self._launch if self._is_inference else None
        self._new_stats = library.block_maker(problem.block_rows, problem.channels, problem.device)
        self._new_context: Callable[..., Context] = functools.partial(Context, call, self.backend)
        if scope() is not None:
            new: Any = self._new_context
            self._new_context = lambda *fields, **named: new(*fields, **named, scope=scope())

    def _take(self, operands: Operands) -> None:
        self.taken = [array is not None for array in operands[:-1]]
        self._per_channel = False, *self.taken[1:]

    def with_update(self, operands: Operands, running: RunningStats) -> "Prepared":
        """Return this call, followed by the update of running statistics like these."""
        updating = copy.copy(self)
        updating._take(operands)
        updating._update = update.Update(self.call, self.backend, self.kernel, running)
        if self._launch and running.mean is not None:
            updating._launch = updating._update.by_address(running)
        return updating

    def infer(self, arrays: Arrays) -> Array:
        """Return y alone."""
        if not self._inference_launch:
            return self.forward(arrays)[0]
        y = self._new_y(x := arrays[0])
        self._inference_launch(*map(self._at, (x, y, *compress(arrays, self._per_channel))))
        return y

    def forward(self, arrays: Arrays) -> tuple[Array, Context]:
        """Return y and its context. Of the arrays, only those that are `taken` are read."""
        if not self._launch:
            return self._on_arrays(Operands(*arrays))
        y, stats_at = self._new_y(x := arrays[0]), self._stats_at(stats := self._new_stats())
        self._launch(stats_at, *map(self._at, (x, y, *compress(arrays, self._per_channel))))
        return y, self._new_context(stats, stats_at)

    def backward(
        self,
        context: Context,
        x: Array,
        dy: Array,
        residual: Array,
        wanted: GradientMask,
        activation: Activation | None = None,
    ) -> Sequence[Array]:
        """As the function `backward`. The usual ones are held here, which saves hashing a shape."""
        if residual is not None or context.scope:
            return backward(context, x, dy, residual, wanted, activation)
        key = wanted, activation, _settings(), _stack.is_small
        guard, run = self._backwards.get(key, _UNKNOWN)
        if guard(x, dy):
            return run(context, x, dy)
        known = prepare_backward(context, (x, dy, None), wanted, activation)
        can_hold = (
            known._launch and key not in self._backwards and len(self._backwards) < _MOST_BACKWARDS
        )
        if can_hold and (found := libraries.guard([x, dy])):
            self._backwards[key] = found, known.by_address
        return backward(context, x, dy, None, wanted, activation)

    def _on_arrays(self, operands: Operands) -> tuple[Array, Context]:
        x, weight, bias, mean, var, counter, residual, mask, out = [
            array if is_taken else None
            for array, is_taken in zip(operands, self.taken, strict=False)
        ]
        running = self._update and self._update.running(mean, var, counter)
        inputs = Inputs(x, weight, bias, *((None, None) if running else (mean, var)), residual)
        mask = None if mask is None else self.copy_mask(mask)
        if self.copies.is_direct:
            y = self._new_y(x)
        else:
            dense, (y,) = self.copies.enter(inputs, (out,))
            inputs = Inputs(*dense)
        stats, workspace = None if self._is_inference else self._new_stats(), None
        if self.call.problem.has_batch_options:
            sections.forward(self.call, self.kernel, inputs, y, stats, mask, operands.renorm)
        elif running and self._update and self._update.with_forward:
            workspace = self._update.with_forward(inputs, y, stats, running)
        else:
            workspace = self.kernel.forward(inputs, y, stats)
        if running and self._update:
            self._update.after_forward(stats, running)
        if not self.copies.is_direct:
            (y,) = self.copies.leave((out,), (y,))
        return y, self._new_context(stats, workspace=workspace, mask=mask)


def strict_backend(backend: object) -> str | None:
    return None if backend is None else settings.backend_name(backend, "backend")


def _new(
    kind: Callable[..., Any], call: Call, arrays: Arrays, signature: Hashable, strict: str | None
) -> Any:
    """Prepare a call, and keep the outcome under its signature."""
    try:
        prepared = kind(call, strict)
    except UnsupportedError as error:
        # A named back end may only have failed once, and a small stack's size is in the message.
        if (strict is None or call.problem.device != "cpu") and not _stack.is_small:
            cache.keep(arrays, signature, _Refusal(str(error)))
        raise
    cache.keep(arrays, signature, prepared)
    return prepared


def prepare(
    op: str,
    inputs: Arrays,
    options: tuple[Any, ...],
    running: RunningStats | None = None,
    out: Array = None,
    stage: str | None = None,
) -> tuple[Prepared, Arrays]:
    """Return the prepared call, and the arrays to run it on.

    `inputs` and `options` have the fields of `Inputs` and `Options`.
    """
    (x, weight, bias, mean, var, residual), counter, rule = inputs, None, None
    axis, eps, activation, backend, batch_options = options
    mask, ghost, renorm = batch_options or _NO_BATCH_OPTIONS
    if running is not None:
        convention, mean, var, counter, *rest = running
        rule = convention, *rest
    arrays = x, weight, bias, mean, var, counter, residual, mask, out
    signature: Hashable = op, stage, axis, eps, activation, backend, ghost, renorm is None, rule
    # True and 1.0 equal 1, but are no axis.
    if not (type(axis) is int and type(eps) is float and type(activation) is not tuple):
        signature = repr(signature)
    if (found := find(arrays, signature)) is None and running is not None:
        # A schedule of momenta then prepares no kernel anew, nor any backward.
        bare, _ = prepare(op, inputs, options, None, out, stage)
        cache.keep(arrays, signature, found := bare.with_update(Operands(*arrays), running))
    elif found is None:
        call = check.forward_call(op, Inputs(*inputs), Options(*options), out, stage)
        kind = functools.partial(Prepared, operands=Operands(*arrays))
        found = _new(kind, call, arrays, signature, strict_backend(backend))
    elif type(found) is _Refusal:
        raise UnsupportedError(found.message)
    return found, arrays if renorm is None else (*arrays, renorm)


def forward(
    inputs: Inputs, options: Options, out: Array = None, stage: str | None = None
) -> tuple[Array, Context]:
    prepared, arrays = prepare("forward", inputs, options, None, out, stage)
    return prepared.forward(arrays)


def infer(inputs: Inputs, options: Options, out: Array = None) -> Array:
    prepared, arrays = prepare("infer", inputs, options, None, out)
    return prepared.infer(arrays)
