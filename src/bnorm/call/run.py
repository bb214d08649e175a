"""The path of every call: find its plan by the signatures of its arguments, then run it.

Two calls with one key differ only in the addresses and values of their arrays, so the checks that
made the plan hold for both. The code is flat because a small call takes a few microseconds.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from bnorm import settings
from bnorm.arrays import GUARDED, SIGNERS, Array
from bnorm.backend import sections
from bnorm.call import check, copies, masks
from bnorm.definition import statistics
from bnorm.definition.activations import Activation
from bnorm.definition.description import Call
from bnorm.definition.operands import Grads, Inputs, Options, Running, Sums, Upstream, Wanted
from bnorm.definition.variations import Variation
from bnorm.dispatch import cache, choice
from bnorm.errors import Error, UnsupportedError
from bnorm.host import stacks

NO_GRADIENTS = Grads()
_stack, _shortcuts = stacks.this, cache.shortcuts
# Makes a record from all its fields, in 0.1 us where a NamedTuple's constructor takes 0.3.
record = tuple.__new__


class Plan:
    """It holds while `ask()`, for the array library's own settings, still gives `answer`."""

    __slots__ = (
        "allocators",
        "answer",
        "ask",
        "backend",
        "call",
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
        self.backend, _, self.kernel = choice.require(call, strict)
        self.copies = copies.Copies(call)
        self.direct = self.copies.is_direct
        self.allocators = [copies.allocator(call, slot) if slot else None for slot in call.outputs]
        self.ask = call.library.conditions(call.problem.device)
        self.answer = self.ask()
        # During a capture the back end's check and any tuning were put off.
        self.lasts = not call.library.is_capturing(call.problem.device)
        self.used = False


class Tape(NamedTuple):
    """What a forward leaves for its backward, apart from tensors of x's size."""

    call: Call
    backend: str | None  # None if no back end may count on its own workspace
    stats: Array
    workspace: Array = None
    origin: tuple[settings.Settings, int] | None = None  # any `config` in force, and its thread
    mask: Array = None


def origin() -> tuple[settings.Settings, int] | None:
    now = settings.current()
    return None if now is settings.AT_START else (now, threading.get_ident())


def as_in_forward(tape: Tape) -> contextlib.AbstractContextManager[None]:
    """PyTorch runs a GPU's backward on a thread of its own, which no `config` reaches."""
    if tape.origin is None or not _has_moved(tape.origin):
        return contextlib.nullcontext()
    return settings.changed(**tape.origin[0]._asdict())


def _has_moved(origin: tuple[settings.Settings, int]) -> bool:
    return settings.current() is settings.AT_START and origin[1] != threading.get_ident()


def _new_plan(key: Hashable, describe: Callable[..., Call], *given: Any, strict: object) -> Plan:
    """A GPU's refusals are kept too: a module then runs PyTorch's operator, on every call."""
    for ask, answer, message in _shortcuts.get(("refusal", key), ()):
        if ask() == answer:
            raise UnsupportedError(message)
    call = describe(*given)
    try:
        plan = Plan(call, strict_backend(strict))
    except UnsupportedError as error:
        if key is not None and call.problem.device != "cpu":
            ask = call.library.conditions(call.problem.device)
            cache.keep_shortcut(("refusal", key), (ask, ask(), str(error)))
        raise
    if key is not None and plan.lasts:
        cache.keep(key, plan)
    return plan


def strict_backend(backend: object) -> str | None:
    return None if backend is None else settings.backend_name(backend, "backend")


def are_plain(options: Options) -> bool:
    """Whether equal options mean the same. True and 1.0 equal 1, but are no axis."""
    axis, eps, activation, backend, variation = options
    is_named = activation is None or type(activation) in (str, Activation)
    return (
        type(axis) is int
        and type(eps) is float
        and is_named
        and variation is None
        and (backend is None or type(backend) is str)
    )


def plan_forward(
    op: str, inputs: Inputs, options: Options, out: Array = None, stage: str | None = None
) -> Plan:
    signers = SIGNERS
    (x, weight, bias, mean, var, residual), (axis, eps, activation, _, variation) = inputs, options
    if variation is not None:
        options = options._replace(variation=variation.kind)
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
    plan: Plan, inputs: Inputs, out: Array, stats: Array, extra: Running | Variation | None = None
) -> tuple[Array, Array, Array]:
    """Run a forward kernel. Returns y, z if the plan has it, and the kernel's workspace."""
    if _stack.is_small:
        stacks.refuse()
    if plan.direct:
        new_y, new_z = plan.allocators
        y, z = new_y(inputs[0]) if new_y else None, new_z(inputs[0]) if new_z else None
    else:
        dense, (y, z) = plan.copies.enter(inputs, (out, None))
        inputs = Inputs(*dense)
    if extra is None:
        workspace = plan.kernel.forward(inputs, y, z, stats)
    elif isinstance(extra, Running):
        assert plan.kernel.updating is not None
        workspace = plan.kernel.updating(inputs, y, z, stats, extra)
    else:
        workspace = sections.forward(plan.call, plan.kernel, inputs, y, z, stats, extra)
    if not plan.direct:
        y, z = plan.copies.leave((out, None), (y, z))
    return y, z, workspace


def checked(plan: Plan, variation: Variation | None) -> Variation | None:
    """With a mask of its own. None if it has no effect, as ghost batches with stored statistics."""
    if variation is None or not plan.call.problem.is_varied:
        return None
    return variation._replace(mask=masks.own_copy(plan.call, variation.mask))


def _infer_by_shortcut(inputs: Inputs, options: Options) -> Array:
    """For a library with a guard. Describing five tensors would take half of a small call."""
    x, weight, bias, mean, var, _ = inputs
    key = x.is_nested or x.shape, options, settings.current()
    for holds, plan in _shortcuts.get(key, ()):
        if holds(x, weight, bias, mean, var) and plan.answer == plan.ask():
            cache.count_hit()
            plan.kernel.forward(inputs, y := plan.allocators[0](x), None, None)
            return y
    plan = plan_forward("infer", inputs, options)
    if plan.direct and plan.used and len(_shortcuts.get(key, ())) < cache.SHORTCUTS:
        holds = plan.call.library.guard(inputs[:5])
        if holds is not None:
            cache.keep_shortcut(key, (holds, plan))
    return write(plan, inputs, None, None)[0]


def infer(inputs: Inputs, options: Options, out: Array = None) -> Array:
    x = inputs[0]
    if _stack.is_small:
        stacks.refuse()
    if type(x) in GUARDED and out is None and inputs[5] is None and are_plain(options):
        return _infer_by_shortcut(inputs, options)
    plan = plan_forward("infer", inputs, options, out)
    if options[4] is not None:
        return write(plan, inputs, out, None, checked(plan, options[4]))[0]
    if plan.direct and (new_y := plan.allocators[0]):
        plan.kernel.forward(inputs, y := new_y(x), None, None)
        return y
    return write(plan, inputs, out, None)[0]


def taped(
    plan: Plan, inputs: Inputs, out: Array = None, extra: Running | Variation | None = None
) -> tuple[Array, Tape]:
    call, rows, mask = plan.call, statistics.ROWS, None
    if type(extra) is Variation:
        rows, mask = call.problem.block_rows, extra.mask
    stats = call.library.block(rows, call.problem.channels, call.problem.device)
    y, _, workspace = write(plan, inputs, out, stats, extra)
    return y, record(Tape, (call, plan.backend, stats, workspace, origin(), mask))


def forward(
    inputs: Inputs, options: Options, out: Array = None, stage: str | None = None
) -> tuple[Array, Tape]:
    plan, variation = plan_forward("forward", inputs, options, out, stage), options[4]
    return taped(plan, inputs, out, None if variation is None else checked(plan, variation))


def backward(
    tape: Tape,
    x: Array,
    dy: Array,
    residual: Array,
    wanted: Wanted,
    out: Grads = NO_GRADIENTS,
    joined: Sums | None = None,
    room: Grads = NO_GRADIENTS,
) -> Grads:
    """`room` holds arrays of bnorm's own, which may stand in for new ones, and are not checked.

    Between a model's convolutions, with cold caches, the checks of `out` take 300 us.
    """
    signers = SIGNERS
    forward, forward_backend, stats, workspace, began, mask = tape
    if began is not None and _has_moved(began):
        with as_in_forward(tape):
            return backward(tape, x, dy, residual, wanted, out, joined, room)
    given = record(Upstream, (x, dy, residual, stats, workspace, joined, mask))
    try:
        key: Any = (
            forward,
            forward_backend,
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
        arguments = forward, forward_backend, given, wanted, out
        plan = _new_plan(key, check.backward_call, *arguments, strict=None)

    if _stack.is_small:
        stacks.refuse()
    if plan.direct:
        new_x, new_weight, new_bias, new_residual = plan.allocators
        dx, dweight, dbias, dresidual = room
        if new_x and dx is None:
            dx = new_x(x)
        if new_weight and dweight is None:
            dweight = new_weight(x)
        if new_bias and dbias is None:
            dbias = new_bias(x)
        if new_residual and dresidual is None:
            dresidual = new_residual(x)
        grads = record(Grads, (dx, dweight, dbias, dresidual))
        plan.kernel.backward(given, grads)
        return grads
    (x, dy, residual), written = plan.copies.enter(given[:3], out)
    plan.kernel.backward(given._replace(x=x, dy=dy, residual=residual), Grads(*written))
    return Grads(*plan.copies.leave(out, written))
