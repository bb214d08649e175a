"""Which way a call goes. `repeat` serves a call like an earlier one, and `normalize` any call."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar

import torch
from torch import Tensor, is_grad_enabled

from bnorm import settings
from bnorm.arrays import reuse
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.call import ahead
from bnorm.call.step import Arrays, find
from bnorm.definition import activations
from bnorm.errors import BadShapeError, BadTypeError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.fusion import recompute, records, tensors
from bnorm.torch.fusion.first_use import watch
from bnorm.torch.fusion.records import Record
from bnorm.torch.internals import is_observed
from bnorm.torch.ops import (
    compiled,
    composite,
    eager,
    indirect,
    leaving,
    library,
    saving,
    stock,
    sync,
)
from bnorm.torch.ops.eager import attach
from bnorm.torch.ops.request import Key, Request

_PLAIN = (Tensor, torch.nn.Parameter)
_WATCHED = "a transform, a tracer, a mode or a subclass needs PyTorch's own operations"

# While this is set, it is given each request in place of `normalize`. Whoever sets it must also
# have a function mode in force, which keeps `repeat` from serving the call.
measurement = ContextVar[Callable[[Request], Tensor] | None]("bnorm.measurement", default=None)


class Route(enum.Enum):
    KERNELS = enum.auto()
    OPERATOR = enum.auto()  # The kernels, as `torch.ops.bnorm.batch_norm`.
    COMPILED = enum.auto()
    FORMULAS = enum.auto()
    STOCK = enum.auto()  # PyTorch's operator, for something that must see it.
    LEFT = enum.auto()  # PyTorch's operator, for one of the reasons in `leaving`.
    SYNC_FORMULAS = enum.auto()


def repeat(arrays: Arrays, conditions: Hashable, record: Record | None) -> Tensor | None:
    """Return the result if `normalize` has kept a step for a request with this key, else None."""
    x, weight, bias, _, _, _ = arrays
    if is_observed():
        return None
    if not x.is_cpu and (z := _repeat_on_stock(arrays, conditions, record)) is not None:
        return z
    if not (step := find(x, arrays, (conditions, is_grad_enabled(), not record))):
        return _repeat_on_stock(arrays, conditions, record) if x.is_cpu else None
    if not step.has_backward:
        return step.infer(x, arrays)
    if record and record["recompute"]:
        with reuse.suspended():
            done = step, *step.forward(x, arrays)
    else:
        done = step, *step.forward(x, arrays)
    z = attach(x, weight, bias, None, done)
    return watch(z, (x, weight, bias), record) if record else z


def _repeat_on_stock(arrays: Arrays, conditions: Hashable, record: Record | None) -> Tensor | None:
    x, *_ = arrays
    settled = leaving.find(x, (conditions, not record))
    if settled is None or settled.call is None or internals.saved_tensor_hooks():
        return None
    if record and is_grad_enabled():
        if record["recompute"]:
            return None
        records.note_left(record, settled.reason)
    return settled.call(arrays)


def leaves_to_its_own_forward(x: object, record: Record | None) -> bool:
    """Whether a fused layer that has a forward of its own can simply run that, as on a GPU."""
    if record is None or type(x) is not Tensor or not leaving.is_on_a_gpu(x):
        return False
    if not leaving.leaves_every_gpu_call() or internals.saved_tensor_hooks():
        return False
    if is_grad_enabled():
        if record["recompute"]:
            return False
        records.note_left(record, leaving.ON_A_GPU)
    return True


def is_foreign(value: object) -> bool:
    """Whether it is a tensor that the kernels cannot read, or that asks to see each operation."""
    if not isinstance(value, Tensor):
        return False
    if type(value) not in _PLAIN and (
        internals.is_wrapper_subclass(value) or torch.overrides.has_torch_function_unary(value)
    ):
        return True
    return value.is_mkldnn or (value.layout == torch.strided and not internals.has_memory(value))


def _settled(request: Request, is_fused: bool) -> str | None:
    key, x = request.key, request.inputs.x
    settled = key and leaving.find(x, (key.conditions, not is_fused))
    return settled.reason if settled else leaving.reason(request, is_fused)


def _choose(request: Request, is_fused: bool) -> tuple[Route, str]:
    """Return the route, and what `report` says if it is not the kernels."""
    x, options = request.inputs.x, request.options
    if request.peers is not None:
        if leaving.reason(request, is_fused) is leaving.ON_A_GPU:
            return Route.LEFT, leaving.ON_A_GPU
        return Route.KERNELS if sync.can_stage(request) else Route.SYNC_FORMULAS, leaving.UNSERVED
    # Whatever looks into a fused model finds the stock model. The compiler also merges PyTorch's
    # operator with what follows, which it cannot do with ours.
    passes_for_stock = is_fused and options.activation is None and options.batch_options is None
    if internals.transforms_active() or internals.in_forward_mode():
        is_stock = passes_for_stock and stock.can_call(request)
        return Route.STOCK if is_stock else Route.FORMULAS, _WATCHED
    has_kernels = x.is_cpu or (x.is_cuda and x.dtype != torch.float64)
    if torch.compiler.is_compiling():
        # An export must load and run where there is no bnorm.
        is_stock = passes_for_stock or internals.is_exporting() or not has_kernels
        return Route.STOCK if is_stock else Route.COMPILED, _WATCHED
    if internals.is_jit_tracing() or any(map(is_foreign, request.inputs)):
        return Route.STOCK, _WATCHED
    if internals.dispatch_modes():
        return Route.STOCK if passes_for_stock or not has_kernels else Route.OPERATOR, _WATCHED
    if passes_for_stock and internals.has_foreign_function_mode():
        return Route.STOCK, _WATCHED
    reason = _settled(request, is_fused)
    return (Route.KERNELS, "") if reason is None else (Route.LEFT, reason)


def _in_stock_order(request: Request) -> Request:
    if not request.torch_compatible:
        return request
    return request._replace(inputs=request.inputs._replace(x=stock.in_its_order(request.inputs.x)))


def _on_kernels(request: Request, record: Record | None) -> Tensor:
    request = _in_stock_order(request)
    if request.key is not None:  # As in `repeat`.
        conditions = request.key.conditions, is_grad_enabled(), not record
        request = request._replace(key=Key(request.key.arrays, conditions))
    x, weight, bias, _, _, residual = request.inputs
    is_plain = residual is None and request.options.batch_options is None
    if is_plain and x.is_cpu and request.needs_gradient and request.options.activation is None:
        likely = () if record is None else record["likely"]
        ahead.for_training(dtype_name(x.dtype), likely, settings.current())
    with contextlib.ExitStack() as stack:
        if internals.is_profiling():
            stack.enter_context(torch.profiler.record_function("bnorm::batch_norm"))
        if record is not None and record["recompute"] and request.needs_gradient:
            stack.enter_context(reuse.suspended())
        z = eager.forward(request)
    if record is None or not request.needs_gradient:
        return z
    return watch(z, (x, weight, bias), record, is_plain)


def _in_operations(route: Route, request: Request) -> Tensor:
    match route:
        case Route.STOCK:
            return indirect.by_stock(request)
        case Route.LEFT:
            return indirect.by_stock(
                stock.with_stock_factor(request) if request.torch_compatible else request
            )
        case Route.OPERATOR:
            return indirect.run(library.forward, _in_stock_order(request))
        case Route.COMPILED:
            return indirect.run(compiled.forward, _in_stock_order(request))
        case Route.FORMULAS:
            return indirect.run(composite.forward, request)
        case _:
            return sync.by_formulas(request)


def _on_stock(request: Request, record: Record | None, reason: str) -> Tensor:
    """Take the route `LEFT`, and let the next call like this one come straight to the operator."""
    inputs, options = request.inputs, request.options
    recomputes = record is not None and record["recompute"] and options.batch_options is None
    if recomputes and request.needs_gradient and inputs.x.numel():
        bare = request._replace(
            inputs=inputs._replace(residual=None), options=options._replace(activation=None)
        )
        activations.parse(options.activation)
        z = recompute.after_stock(_in_operations(Route.LEFT, bare), stock.in_one_type(bare))
        y = composite.finish(z, inputs.residual, options.activation)
    else:
        y = _in_operations(Route.LEFT, request)
    if request.key is not None:
        key = Key(request.key.arrays, (request.key.conditions, not record))
        leaving.settle(request._replace(key=key), reason)
    return y


def _dispatch(request: Request, record: Record | None) -> Tensor:
    x = request.inputs.x
    try:
        indirect.check_request(request)
        route, reason = _choose(request, is_fused=record is not None)
        if route is Route.KERNELS:
            return _on_kernels(request, record)
    except UnsupportedError:
        # On the CPU some back end serves every dense tensor, unless all are switched off.
        is_refused = x.is_cpu and not (settings.current().disable and x.layout == torch.strided)
        if is_refused or request.peers is not None:
            raise
        route, reason = Route.LEFT, leaving.UNSERVED
    except (BadShapeError, BadTypeError) as error:
        # PyTorch may take what bnorm refuses, and otherwise raises what the model's code expects.
        if (
            record is None
            or request.peers
            or not (request.torch_compatible and stock.can_call(request))
        ):
            raise
        route, reason = Route.STOCK, f"bnorm does not take its arguments: {error}"

    if torch.compiler.is_compiling():
        return _in_operations(route, request)
    has_hooks = request.needs_gradient and internals.saved_tensor_hooks() is not None
    # A checkpoint's second forward may run on a thread that lacks the first one's settings.
    if record and request.needs_gradient and not (has_hooks and internals.is_second_forward()):
        (records.note_left if route is Route.LEFT else records.note_unfused)(record, reason)
    compute = functools.partial(_in_operations, route, request)
    if has_hooks and not internals.transforms_active():
        return saving.as_the_kernels_would(compute, request)
    return _on_stock(request, record, reason) if route is Route.LEFT else compute()


# A compiler cannot follow the waits of a collective.
_dispatch_outside_compiler = internals.outside_compiler(_dispatch)


def normalize(request: Request, record: Record | None = None) -> Tensor:
    """Compute one BatchNorm. Given a fused layer's `record`, the result's first use may fuse."""
    inputs, options, dispatch = request.inputs, request.options, _dispatch
    if not torch.compiler.is_compiling():
        for value in inputs:
            tensors.note_use(value, "batch_norm")
        if (measure := measurement.get()) is not None:
            return measure(request)
    elif request.peers is not None:
        dispatch, record = _dispatch_outside_compiler, None
    if not composite.adds_apart(inputs.x, inputs.residual):
        return dispatch(request, record)
    alone = request._replace(
        inputs=inputs._replace(residual=None), options=options._replace(activation=None)
    )
    return composite.finish_masked(dispatch(alone, None), inputs.residual, options)
