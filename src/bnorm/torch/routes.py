"""Which way a call goes. `repeat` serves a call like an earlier one, and `normalize` any call."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar

import torch
from torch import Tensor, is_grad_enabled

from bnorm import settings
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.call import ahead
from bnorm.call.step import Arrays, find
from bnorm.errors import BadShapeError, BadTypeError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.fusion import records, tensors
from bnorm.torch.fusion.first_use import watch
from bnorm.torch.fusion.records import Record
from bnorm.torch.internals import is_observed
from bnorm.torch.ops import (
    compiled,
    composite,
    contest,
    eager,
    indirect,
    library,
    saving,
    stock,
    sync,
)
from bnorm.torch.ops.eager import attach
from bnorm.torch.ops.request import Key, Request

_PLAIN = (Tensor, torch.nn.Parameter)
_WATCHED = "a transform, a tracer, a mode, a subclass or the device needs PyTorch's own operations"
_SLOWER = "PyTorch's own operator was faster when autotuning timed it"
_UNSERVED = "no back end serves its device and type"

# While this is set, it is given each request in place of `normalize`. Whoever sets it must also
# have a function mode in force, which keeps `repeat` from serving the call.
measurement = ContextVar[Callable[[Request], Tensor] | None]("bnorm.measurement", default=None)


class Route(enum.Enum):
    KERNELS = enum.auto()
    OPERATOR = enum.auto()  # The kernels, as `torch.ops.bnorm.batch_norm`.
    COMPILED = enum.auto()
    FORMULAS = enum.auto()
    STOCK = enum.auto()
    SYNC_FORMULAS = enum.auto()


def repeat(arrays: Arrays, conditions: Hashable, record: Record | None) -> Tensor | None:
    """Return the result if `normalize` has kept a step for a request with this key, else None."""
    x, weight, bias, _, _, _ = arrays
    if is_observed() or not (step := find(x, arrays, (conditions, is_grad_enabled()))):
        return None
    if not step.has_backward:
        return step.infer(x, arrays)
    if record and record["recompute"]:
        return None
    z = attach(x, weight, bias, None, (step, *step.forward(x, arrays)))
    return watch(z, (x, weight, bias), record) if record else z


def is_foreign(value: object) -> bool:
    """Whether it is a tensor that the kernels cannot read, or that asks to see each operation."""
    if not isinstance(value, Tensor):
        return False
    if type(value) not in _PLAIN and (
        internals.is_wrapper_subclass(value) or torch.overrides.has_torch_function_unary(value)
    ):
        return True
    return value.is_mkldnn or (value.layout == torch.strided and not internals.has_memory(value))


def _is_slower_than_stock(request: Request, is_fused: bool) -> bool:
    """Whether autotuning prefers PyTorch's operator. A layer that may fuse is timed with ReLU."""
    options = request.options
    if options.variation is not None or request.inputs.x.layout != torch.strided:
        return False
    if is_fused and options.activation is None:
        request = request._replace(options=options._replace(activation="relu"))
    return contest.is_won_by_stock(request)


def _choose(request: Request, is_fused: bool) -> tuple[Route, str]:
    """Return the route, and what `report` says if it is not the kernels."""
    x, options = request.inputs.x, request.options
    if request.peers is not None:
        return Route.KERNELS if sync.can_stage(request) else Route.SYNC_FORMULAS, _UNSERVED
    # Whatever looks into a fused model finds the stock model. The compiler also merges PyTorch's
    # operator with what follows, which it cannot do with ours.
    passes_for_stock = is_fused and options.activation is None and options.variation is None
    if internals.transforms_active() or internals.in_forward_mode():
        is_stock = passes_for_stock and stock.can_call(request)
        return Route.STOCK if is_stock else Route.FORMULAS, _WATCHED
    if not (x.is_cpu or x.is_cuda):
        return Route.STOCK, _WATCHED
    if torch.compiler.is_compiling():
        # An export must load and run where there is no bnorm.
        is_stock = passes_for_stock or torch.compiler.is_exporting()
        return Route.STOCK if is_stock else Route.COMPILED, _WATCHED
    if internals.is_jit_tracing() or any(map(is_foreign, request.inputs)):
        return Route.STOCK, _WATCHED
    if internals.dispatch_modes():
        return Route.STOCK if passes_for_stock else Route.OPERATOR, _WATCHED
    if passes_for_stock and internals.has_foreign_function_mode():
        return Route.STOCK, _WATCHED
    if settings.current().autotune and _is_slower_than_stock(request, is_fused):
        return Route.STOCK, _SLOWER
    return Route.KERNELS, ""


def _in_stock_order(request: Request) -> Request:
    if not request.is_twin:
        return request
    return request._replace(inputs=request.inputs._replace(x=stock.in_its_order(request.inputs.x)))


def _on_kernels(request: Request, record: Record | None) -> Tensor:
    request = _in_stock_order(request)
    if request.key is not None:  # As in `repeat`.
        conditions = request.key.conditions, is_grad_enabled()
        request = request._replace(key=Key(request.key.arrays, conditions))
    x, weight, bias, _, _, residual = request.inputs
    is_plain = residual is None and request.options.variation is None
    if is_plain and x.is_cpu and request.needs_gradient and request.options.activation is None:
        likely = () if record is None else record["likely"]
        ahead.for_training(dtype_name(x.dtype), likely, settings.current())
    with contextlib.ExitStack() as stack:
        if internals.is_profiling():
            stack.enter_context(torch.profiler.record_function("bnorm::batch_norm"))
        if record is not None and record["recompute"] and request.needs_gradient:
            # A buffer that waits to be reused is memory too.
            stack.enter_context(settings.changed(reuse_mb=0))
        z = eager.forward(request)
    if record is None or not request.needs_gradient:
        return z
    return watch(z, (x, weight, bias), record, is_plain)


def _in_operations(route: Route, request: Request) -> Tensor:
    match route:
        case Route.STOCK:
            return indirect.by_stock(request)
        case Route.OPERATOR:
            return indirect.run(library.forward, _in_stock_order(request))
        case Route.COMPILED:
            return indirect.run(compiled.forward, _in_stock_order(request))
        case Route.FORMULAS:
            return indirect.run(composite.forward, request)
        case _:
            return sync.by_formulas(request)


def _dispatch(request: Request, record: Record | None) -> Tensor:
    route, reason = _choose(request, is_fused=record is not None)
    try:
        indirect.check_request(request)
        if route is Route.KERNELS:
            return _on_kernels(request, record)
    except UnsupportedError:
        if request.inputs.x.is_cpu or request.peers is not None:
            raise
        route, reason = Route.STOCK, _UNSERVED
    except (BadShapeError, BadTypeError) as error:
        # PyTorch may take what bnorm refuses, and otherwise raises what the model's code expects.
        if record is None or request.peers or not (request.is_twin and stock.can_call(request)):
            raise
        route, reason = Route.STOCK, f"bnorm does not take its arguments: {error}"

    if torch.compiler.is_compiling() or not request.needs_gradient:
        return _in_operations(route, request)
    if record is not None:
        records.note_unfused(record, reason)
    if internals.saved_tensor_hooks() is None or internals.transforms_active():
        return _in_operations(route, request)
    return saving.as_the_kernels_would(functools.partial(_in_operations, route, request), request)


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
