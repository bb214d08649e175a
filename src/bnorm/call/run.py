"""The path of every call: find its plan by the signatures of its arguments, then run it.

Two calls with one key differ only in the addresses and values of their arrays, so the checks that
made the plan hold for both. The code is flat because a small call takes a few microseconds.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bnorm import settings
from bnorm.arrays import SIGNERS, Array
from bnorm.arrays.base import Allocator
from bnorm.backend import sections
from bnorm.call import check, copies, masks
from bnorm.definition import statistics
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
from bnorm.errors import Error, UnsupportedError
from bnorm.host import stacks

NO_GRADIENTS = Grads()
_stack = stacks.this


class _Refusal(NamedTuple):
    """Why no back end serves a call, which holds while `ask()` still gives `answer`."""

    ask: Callable[[], Hashable]
    answer: Hashable
    message: str


_refusals = cache.Table[_Refusal]()


class Plan:
    """It holds while `ask()`, for the array library's own settings, still gives `answer`."""

    __slots__ = (
        "allocators",
        "answer",
        "ask",
        "backend",
        "call",
        "chosen_by",
        "copies",
        "direct",
        "kernel",
        "lasts",
        "used",
    )

    def __init__(self, call: Call, strict: str | None) -> None:
        if _stack.is_small:  # even loading a back end would overflow it
            stacks.refuse()
        self.call = call
        self.backend, self.chosen_by, self.kernel = choice.require(call, strict)
        self.copies = copies.Copies(call)
        self.direct = self.copies.is_direct
        self.allocators = [copies.allocator(call, slot) if slot else None for slot in call.outputs]
        self.ask = call.library.conditions(call.problem.device)
        self.answer = self.ask()
        # During a capture the back end's check and any tuning were put off.
        self.lasts = not call.library.is_capturing(call.problem.device)
        self.used = False

    def guard(self, arrays: Sequence[Array]) -> Callable[..., bool] | None:
        """Return a quick test that the plan holds for other arrays, if their library has one."""
        return self.call.library.guard(arrays, self.ask, self.answer)

    @property
    def new_y(self) -> Allocator:
        (new_y,) = self.allocators
        assert new_y is not None
        return new_y


class Origin(NamedTuple):
    """The `config` that was in force for a forward, and the thread that it belonged to."""

    settings: settings.Settings
    thread: int


class Context(NamedTuple):
    """What a forward leaves for its backward, apart from tensors of x's size."""

    call: Call
    backend: str | None  # None if no back end may count on its own workspace
    stats: Array
    stats_at: int = 0  # The block's address, if forward has looked it up.
    workspace: Array = None
    origin: Origin | None = None  # None outside any `config`
    mask: Array = None


def origin() -> Origin | None:
    now = settings.current()
    return None if now is settings.AT_START else Origin(now, threading.get_ident())


def as_in_forward(context: Context) -> contextlib.AbstractContextManager[None]:
    """PyTorch runs a GPU's backward on a thread of its own, which no `config` reaches."""
    if context.origin is None or not has_moved(context.origin):
        return contextlib.nullcontext()
    return settings.changed(**context.origin.settings._asdict())


def has_moved(origin: Origin) -> bool:
    return settings.current() is settings.AT_START and origin.thread != threading.get_ident()


def _new_plan(key: Hashable, describe: Callable[..., Call], *given: Any, strict: object) -> Plan:
    """Refusals are kept too, since a module then runs PyTorch's operator on every call."""
    refusal = _refusals.get(key)
    if refusal is not None and refusal.ask() == refusal.answer:
        raise UnsupportedError(refusal.message)
    call = describe(*given)
    try:
        plan = Plan(call, strict_backend(strict))
    except UnsupportedError as error:
        # A small stack is one thread's trouble, and a named back end may only have failed once.
        is_lasting = not _stack.is_small and (strict is None or call.problem.device != "cpu")
        if key is not None and is_lasting:
            ask = call.library.conditions(call.problem.device)
            _refusals.keep(key, _Refusal(ask, ask(), str(error)))
        raise
    if key is not None and plan.lasts:
        cache.keep(key, plan)
    return plan


def strict_backend(backend: object) -> str | None:
    return None if backend is None else settings.backend_name(backend, "backend")


def are_plain(options: Options) -> bool:
    """Whether equal options mean the same. True and 1.0 equal 1, but are no axis."""
    axis, eps, activation, backend, batch_options = options
    is_named = activation is None or type(activation) in (str, Activation)
    return (
        type(axis) is int
        and type(eps) is float
        and is_named
        and batch_options is None
        and (backend is None or type(backend) is str)
    )


def plan_forward(
    op: str, inputs: Inputs, options: Options, out: Array = None, stage: str | None = None
) -> Plan:
    signers = SIGNERS
    (x, weight, bias, mean, var, residual), (axis, eps, activation, _, batch_options) = (
        inputs,
        options,
    )
    if batch_options is not None:
        options = options._replace(batch_options=batch_options.kind)
    try:
        key: Any = (
            op,
            signers[type(x)](x),
            None if weight is None else signers[type(weight)](weight),
            None if bias is None else signers[type(bias)](bias),
            None if mean is None else signers[type(mean)](mean),
            None if var is None else signers[type(var)](var),
            None if residual is None else signers[type(residual)](residual),
            None if out is None else signers[type(out)](out),
            # As `are_plain`, but an option that cannot be hashed is caught below.
            options
            if type(axis) is int and type(eps) is float and type(activation) is not tuple
            else repr(options),
            stage,
            settings.current(),
        )
        plan: Plan | None = cache.find(key)
    except (TypeError, RuntimeError, Error):  # the checks below say which argument is at fault
        key = plan = None
    if plan is None or plan.answer != plan.ask():
        given = op, inputs, options, out, stage
        return _new_plan(key, check.forward_call, *given, strict=options.backend)
    return plan


def write(
    plan: Plan,
    inputs: Inputs,
    out: Array,
    stats: Array,
    extra: RunningStats | BatchOptions | None = None,
) -> tuple[Array, Array]:
    """Run a forward kernel. Returns y and the kernel's workspace."""
    if _stack.is_small:
        stacks.refuse()
    if plan.direct:
        (new_y,) = plan.allocators
        y = new_y(inputs.x) if new_y else None
    else:
        dense, (y,) = plan.copies.enter(inputs, (out,))
        inputs = Inputs(*dense)
    if extra is None:
        workspace = plan.kernel.forward(inputs, y, stats)
    elif isinstance(extra, RunningStats):
        assert plan.kernel.updating is not None
        workspace = plan.kernel.updating(inputs, y, stats, extra)
    else:
        workspace = sections.forward(plan.call, plan.kernel, inputs, y, stats, extra)
    if not plan.direct:
        (y,) = plan.copies.leave((out,), (y,))
    return y, workspace


def checked(plan: Plan, batch_options: BatchOptions | None) -> BatchOptions | None:
    """Return the batch_options with its own copy of the mask, or None if it has no effect."""
    if batch_options is None or not plan.call.problem.has_batch_options:
        return None
    return batch_options._replace(mask=masks.own_copy(plan.call, batch_options.mask))


def infer(inputs: Inputs, options: Options, out: Array = None) -> Array:
    plan, batch_options = plan_forward("infer", inputs, options, out), options.batch_options
    y, _ = write(plan, inputs, out, None, batch_options and checked(plan, batch_options))
    return y


def taped(
    plan: Plan, inputs: Inputs, out: Array = None, extra: RunningStats | BatchOptions | None = None
) -> tuple[Array, Context]:
    call, rows, mask = plan.call, statistics.ROWS, None
    if type(extra) is BatchOptions:
        rows, mask = call.problem.block_rows, extra.mask
    stats = call.library.block(rows, call.problem.channels, call.problem.device)
    y, workspace = write(plan, inputs, out, stats, extra)
    return y, Context(call, plan.backend, stats, 0, workspace, origin(), mask)


def forward(
    inputs: Inputs, options: Options, out: Array = None, stage: str | None = None
) -> tuple[Array, Context]:
    plan, batch_options = (
        plan_forward("forward", inputs, options, out, stage),
        options.batch_options,
    )
    return taped(plan, inputs, out, None if batch_options is None else checked(plan, batch_options))


def plan_backward(
    context: Context, given: BackwardInputs, wanted: GradientMask, out: Grads = NO_GRADIENTS
) -> Plan:
    signers, x, dy, residual = SIGNERS, given.x, given.dy, given.residual
    try:
        key: Any = (
            context.call,
            context.backend,
            signers[type(x)](x),
            signers[type(dy)](dy),
            None if residual is None else signers[type(residual)](residual),
            out is NO_GRADIENTS or tuple(signers[type(array)](array) for array in out),
            wanted,
            settings.current(),
        )
        plan: Plan | None = cache.find(key)
    except (TypeError, RuntimeError, Error):
        key = plan = None
    if plan is None or plan.answer != plan.ask():
        arguments = context.call, context.backend, given, wanted, out
        return _new_plan(key, check.backward_call, *arguments, strict=None)
    return plan


def write_gradients(plan: Plan, given: BackwardInputs, out: Grads = NO_GRADIENTS) -> Grads:
    if _stack.is_small:
        stacks.refuse()
    if plan.direct:
        grads = Grads(*[new and new(given.x) for new in plan.allocators])
        plan.kernel.backward(given, grads)
        return grads
    (x, dy, residual), written = plan.copies.enter((given.x, given.dy, given.residual), out)
    plan.kernel.backward(given._replace(x=x, dy=dy, residual=residual), Grads(*written))
    return Grads(*plan.copies.leave(out, written))


def backward(
    context: Context,
    x: Array,
    dy: Array,
    residual: Array,
    wanted: GradientMask,
    out: Grads = NO_GRADIENTS,
    joined: Sums | None = None,
) -> Grads:
    if context.origin is not None and has_moved(context.origin):
        with as_in_forward(context):
            return backward(context, x, dy, residual, wanted, out, joined)
    given = BackwardInputs(x, dy, residual, context.stats, context.workspace, joined, context.mask)
    return write_gradients(plan_backward(context, given, wanted, out), given, out)
