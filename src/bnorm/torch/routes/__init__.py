"""Which route a call takes. `repeat` serves a call like an earlier one, and `normalize` any call.

`fallback` says when a call is left to PyTorch although nothing watches it, and `autotune` times
the two sides for that.
"""

import contextlib
import enum
import functools
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from bnorm import settings
from bnorm.arrays import reuse
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.call import ahead
from bnorm.call.prepared import Arrays, Prepared
from bnorm.dispatch import cache
from bnorm.dispatch.cache import find
from bnorm.errors import BadShapeError, BadTypeError, UnsupportedError
from bnorm.torch import checkpointing, internals
from bnorm.torch.fusion import recompute, records, tensors
from bnorm.torch.fusion.first_use import watch
from bnorm.torch.fusion.records import Record
from bnorm.torch.internals import is_observed
from bnorm.torch.ops import aten, custom_op, decomposition, kernels, saving, sync, updating
from bnorm.torch.ops.kernels import attach
from bnorm.torch.request import Maybe, Request, Signature, check_request
from bnorm.torch.routes import fallback

_PLAIN = (Tensor, torch.nn.Parameter)
_WATCHED = "a transform, a tracer, a mode or a subclass needs PyTorch's own operations"


class Route(enum.Enum):
    """There is one for each module of `ops`."""

    KERNELS = enum.auto()
    CUSTOM_OP = enum.auto()
    DECOMPOSITION = enum.auto()
    ATEN = enum.auto()
    SYNC = enum.auto()


class _Choice(NamedTuple):
    route: Route
    reason: str = _WATCHED  # It is what `report` says, if the kernels do not run.
    is_fallback: bool = False  # The reason is one of `fallback`'s, and holds for the next call too.


def repeat(arrays: Arrays, options: object, record: Record | None) -> Maybe:
    """Return the result if `normalize` has served a request with this signature, or else None."""
    if is_observed() or not (known := find(arrays, (options, is_grad_enabled(), not record))):
        return None
    prepared, has_graph, falls_back = known
    if not has_graph:
        return prepared.infer(arrays)
    if falls_back:
        return prepared.with_graph(arrays, record)
    x, weight, bias, _, _, _, residual, _ = arrays
    if not record:
        return attach(x, weight, bias, residual, (prepared, prepared.forward(arrays)))
    if not record["recompute"]:
        return watch(
            attach(x, weight, bias, residual, (prepared, prepared.forward(arrays))),
            (x, weight, bias),
            record,
        )
    with reuse.suspended():
        done = prepared, prepared.forward(arrays)
    return watch(attach(x, weight, bias, residual, done), (x, weight, bias), record)


class _InConfig(NamedTuple):
    """Inside `config`, `repeat` finds this first, so that a checkpoint can learn the settings."""

    options: object

    def with_graph(self, arrays: Arrays, record: Record | None) -> Maybe:
        with checkpointing.as_in_first_forward():
            return repeat(arrays, self.options, record)


def _keep(signature: Signature, record: Record | None, value: object, guarded: list[bool]) -> None:
    kept = [(signature.options, value)]
    if settings.current() != settings.AT_START:
        inner = signature.options, _InConfig
        kept = [(inner, value), (signature.options, (_InConfig(inner), True, True))]
    for options, each in kept:
        if find(signature.arrays, key := (options, is_grad_enabled(), not record)) is None:
            cache.keep(signature.arrays, key, each, guarded)


def is_foreign(value: object) -> bool:
    """Whether it is a tensor that the kernels cannot read, or that asks to see each operation."""
    if not isinstance(value, Tensor):
        return False
    if type(value) not in _PLAIN and (
        internals.is_wrapper_subclass(value) or torch.overrides.has_torch_function_unary(value)
    ):
        return True
    return value.is_mkldnn or (value.layout == torch.strided and not internals.has_memory(value))


def _choose(request: Request, is_fused: bool) -> _Choice:
    x, options = request.inputs.x, request.options
    if request.group is not None:
        if fallback.reason(request, is_fused) is fallback.ON_A_GPU:
            return _Choice(Route.ATEN, fallback.ON_A_GPU, is_fallback=True)
        return _Choice(Route.SYNC)
    if request.layer.uses_aten:
        return _Choice(Route.ATEN)
    # Whatever looks into a fused model finds the stock model. The compiler also merges PyTorch's
    # operator with what follows, which it cannot do with ours.
    passes_for_stock = is_fused and options.activation is None and options.batch_options is None
    if internals.transforms_active() or internals.in_forward_mode():
        is_stock = passes_for_stock and aten.can_call(request)
        return _Choice(Route.ATEN if is_stock else Route.DECOMPOSITION)
    has_kernels = x.is_cpu or (x.is_cuda and x.dtype != torch.float64)
    if torch.compiler.is_compiling():
        # An export must load and run where there is no bnorm.
        is_stock = passes_for_stock or internals.is_exporting() or not has_kernels
        return _Choice(Route.ATEN if is_stock else Route.CUSTOM_OP)
    if internals.is_jit_tracing() or any(map(is_foreign, request.inputs)):
        return _Choice(Route.ATEN)
    if internals.dispatch_modes():
        return _Choice(Route.ATEN if passes_for_stock or not has_kernels else Route.CUSTOM_OP)
    if passes_for_stock and internals.has_foreign_function_mode():
        return _Choice(Route.ATEN)
    if reason := fallback.reason(request, is_fused):
        return _Choice(Route.ATEN, reason, is_fallback=True)
    return _Choice(Route.KERNELS)


def _in_stock_order(request: Request) -> Request:
    if not request.layer.torch_compatible:
        return request
    return request._replace(inputs=request.inputs._replace(x=aten.in_its_order(request.inputs.x)))


def _can_repeat(prepared: Prepared, arrays: Arrays, signature: Signature) -> bool:
    """Whether the call took the layer's own arrays, and gave its result as the kernel left it."""
    pairs = zip(arrays, signature.arrays, strict=False)
    are_its_own = all(taken is None or taken is given for taken, given in pairs)
    (x, weight, *_), (y,), problem = signature.arrays, prepared.call.outputs, prepared.call.problem
    if (
        not (are_its_own and arrays[1] is weight and problem.size)
        or problem.renorm
        or problem.sparse
    ):
        return False
    return y is not None and y.result is not None and y.result.strides == x.stride()


def _on_kernels(request: Request, record: Record | None) -> Tensor:
    request, needs_gradient = _in_stock_order(request), request.needs_gradient
    (x, weight, bias, _, _, residual), options = request.inputs, request.options
    is_plain = residual is None and options.batch_options is None and options.activation is None
    if is_plain and x.is_cpu and needs_gradient:
        likely = () if record is None else record["likely"]
        ahead.for_training(dtype_name(x.dtype), likely, settings.current())
    with contextlib.ExitStack() as stack:
        if internals.is_profiling():
            stack.enter_context(torch.profiler.record_function("bnorm::batch_norm"))
        if record is not None and record["recompute"] and needs_gradient:
            stack.enter_context(reuse.suspended())
        if request.group is not None:
            z = kernels.finish(request, *sync.compute(request, by_kernels=True))
        else:
            z = kernels.forward(request)
    if request.signature is not None and not is_observed():
        prepared, arrays = kernels.prepare_call(request)
        if _can_repeat(prepared, arrays, request.signature):
            known = prepared, needs_gradient, False
            _keep(request.signature, record, known, prepared.taken)
    return watch(z, (x, weight, bias), record) if record and needs_gradient else z


def _in_operations(choice: _Choice, request: Request) -> Tensor:
    match choice.route:
        case Route.ATEN if choice.is_fallback and request.layer.torch_compatible:
            return aten.forward(aten.with_stock_factor(request))
        case Route.ATEN:
            return aten.forward(request)
        case Route.CUSTOM_OP:
            forward = custom_op.for_compiler if torch.compiler.is_compiling() else custom_op.forward
            return updating.run(forward, _in_stock_order(request))
        case _:
            return updating.run(decomposition.forward, request)


def _fall_back(choice: _Choice, request: Request, record: Record | None) -> Tensor:
    """Leave the call to PyTorch, and let the next one like it come straight to the operator."""
    inputs, options = request.inputs, request.options
    recomputes = record is not None and record["recompute"] and options.batch_options is None
    if recomputes and request.needs_gradient and inputs.x.numel():
        bare = request.bare()
        z = recompute.after_stock(_in_operations(choice, bare), aten.in_one_type(bare))
        return decomposition.finish(z, inputs.residual, options.activation)
    y = _in_operations(choice, request)
    if request.signature is not None and (call := fallback.one_call(request, choice.reason)):
        _keep(request.signature, record, (call, is_grad_enabled(), True), [True])
    return y


def _dispatch(request: Request, record: Record | None) -> Tensor:
    x, layer = request.inputs.x, request.layer
    try:
        check_request(request)
        choice = _choose(request, is_fused=record is not None)
        if choice.route is Route.SYNC and (layer.uses_aten or not sync.has_kernels(request)):
            if record and request.needs_gradient:
                records.note_unfused(record, fallback.UNSERVED)
            return kernels.finish(request, *sync.compute(request, by_kernels=False))
        if choice.route in (Route.KERNELS, Route.SYNC):
            return _on_kernels(request, record)
    except UnsupportedError:
        # On the CPU some back end serves every dense tensor, unless all are switched off.
        is_refused = x.is_cpu and not (settings.current().disable and x.layout == torch.strided)
        if is_refused or request.group is not None:
            raise
        choice = _Choice(Route.ATEN, fallback.UNSERVED, is_fallback=True)
    except (BadShapeError, BadTypeError) as error:
        # PyTorch may take what bnorm refuses, and otherwise raises what the model's code expects.
        is_stock = layer.torch_compatible and request.group is None and aten.can_call(request)
        if record is None or not is_stock:
            raise
        choice = _Choice(Route.ATEN, f"bnorm does not take its arguments: {error}")

    if torch.compiler.is_compiling() or layer.uses_aten:
        return _in_operations(choice, request)
    has_hooks = request.needs_gradient and internals.saved_tensor_hooks() is not None
    # A checkpoint's recomputation may run on a thread that lacks the first forward's settings.
    if record and request.needs_gradient and not (has_hooks and internals.is_recomputation()):
        note = records.note_fallback if choice.is_fallback else records.note_unfused
        note(record, choice.reason)
    compute = functools.partial(_in_operations, choice, request)
    if has_hooks and not internals.transforms_active():
        return saving.as_the_kernels_would(compute, request)
    return _fall_back(choice, request, record) if choice.is_fallback else compute()


def _dispatch_eagerly(request: Request, record: Record | None) -> Tensor:
    with checkpointing.as_in_first_forward():
        return _dispatch(request, record)


# A compiler cannot follow the waits of a collective.
_dispatch_outside_compiler = internals.outside_compiler(_dispatch)


@internals.outside_compiler
def _in_scope(request: Request, record: Record | None) -> Tensor:
    return request.layer.scope.normalize(request, functools.partial(normalize, record=record))


def normalize(request: Request, record: Record | None = None) -> Tensor:
    """Compute one BatchNorm. Given a fused layer's `record`, the result's first use may fuse."""
    inputs, dispatch = request.inputs, _dispatch
    if request.layer.scope is not None:
        return _in_scope(request, record)
    if not torch.compiler.is_compiling():
        for value in inputs:
            tensors.note_use(value, "batch_norm")
        dispatch = _dispatch_eagerly
    elif request.group is not None:
        dispatch, record = _dispatch_outside_compiler, None
    if not decomposition.adds_apart(inputs.x, inputs.residual):
        return dispatch(request, record)
    z = dispatch(request.bare()._replace(signature=None), None)
    return decomposition.finish_masked(z, inputs.residual, request.options)
