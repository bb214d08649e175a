"""Which way a call goes: to the kernels, through the registered operator, or by PyTorch's own."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm import settings
from bnorm.call import check
from bnorm.call.run import record
from bnorm.definition import activations, running
from bnorm.definition.operands import Inputs, Options
from bnorm.definition.variations import Variation
from bnorm.errors import BadShapeError, BadValueError, UnsupportedError
from bnorm.torch import composite, contest, eager, gpu, groups, internals, library, repeats, sync
from bnorm.torch.batches import Batch, channels_of
from bnorm.torch.fusion import pending
from bnorm.torch.fusion.habits import Habit

KERNELS, OPERATOR, FORMULAS, STOCK = "kernels", "operator", "formulas", "stock"
_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_is_compiling = torch.compiler.is_compiling


def _is_foreign(value: Any) -> bool:
    """A subclass that asks to see what is done to it."""
    if type(value) in _PLAIN or not isinstance(value, Tensor):
        return False
    return not internals.has_own_memory(value) or torch.overrides.has_torch_function_unary(value)


def _choose(inputs: Inputs, is_fused: bool) -> str:
    x = inputs.x
    if internals.transforms_active() or internals.in_forward_mode():
        return FORMULAS
    if not (x.is_cpu or x.is_cuda):
        return STOCK
    if _is_compiling():
        if torch.compiler.is_exporting():
            return STOCK if torch.onnx.is_in_onnx_export() else OPERATOR
        # The compiler merges its own BatchNorm with what follows, and cannot do that with ours.
        return STOCK if is_fused else OPERATOR
    if internals.is_jit_tracing() or x.is_mkldnn or any(map(_is_foreign, inputs)):
        return STOCK
    return OPERATOR if internals.dispatch_modes() else KERNELS


def _as_pytorch_would(inputs: Inputs, options: Options, batch: Batch | None) -> Tensor | None:
    """The very call that a stock module makes, if that means the same."""
    x, weight, bias, mean, var, residual = inputs
    if options.axis != 1 or options.variation is not None:
        return None
    if batch is None:
        z = F.batch_norm(x, mean, var, weight, bias, False, 0.0, options.eps)
    elif batch.rule.name == "torch" and batch.momentum is not None and not batch.skip_nonfinite:
        share = running.share(batch.rule, batch.momentum, None)
        z = F.batch_norm(x, batch.mean, batch.var, weight, bias, True, share, options.eps)
        if batch.counter is not None:
            batch.counter.add_(1)
    else:
        return None
    return composite.finish(z, residual, options.activation)


def _indirectly(route: str, inputs: Inputs, options: Options, batch: Batch | None) -> Tensor:
    x = inputs.x
    activations.parse(options.activation)
    options = options._replace(eps=check.check_eps(options.eps, frozen=batch is None))
    if route == STOCK and (y := _as_pytorch_would(inputs, options, batch)) is not None:
        return y
    channels = channels_of(x, options.axis)
    for name, tensor in zip(("weight", "bias", "mean", "var"), inputs[1:5], strict=True):
        if tensor is not None and tensor.shape != (channels,):
            raise BadShapeError(f"{name} has shape {tuple(tensor.shape)}; it must be ({channels},)")
    count = 0 if batch is None else batch.count(x, options.axis)
    mask = None if options.variation is None else options.variation.mask
    correction = 1.0 if batch is None or mask is not None else running.correction(batch.rule, count)
    stats: Any
    if route == OPERATOR:
        y, stats = library.normalize(inputs, options)
    else:
        by_formulas = route == FORMULAS or options.variation is not None
        y, *stats = (composite.forward if by_formulas else composite.stock)(inputs, options)
    if batch is not None and mask is not None:
        batch.update_for(stats, mask.sum().to(stats[0].dtype))
    elif batch is not None and count > 0:
        batch.update(stats, correction)
    return y


def _directly(inputs: Inputs, options: Options, batch: Batch | None, habit: Habit | None) -> Tensor:
    if batch is not None and batch.synchronized and not gpu.can_stage(inputs, options):
        if habit is not None:
            habit.begin(pending.NO_STAGES)
        return sync.by_formulas(inputs, options, batch)
    try:
        if habit is None:
            return eager.forward(inputs, options, batch)
        return pending.normalize(inputs, options, batch, habit)
    except UnsupportedError:
        if inputs.x.is_cpu or (batch is not None and batch.synchronized):
            raise
    return _indirectly(STOCK, inputs, options, batch)


# A compiler cannot follow the collectives' waits, and the result is plain, since it goes on there.
_outside_compiler = torch.compiler.disable(_directly)


def _check_variation(x: Tensor, axis: Any, variation: Variation, batch: Batch | None) -> None:
    channels_of(x, axis)
    groups.check(x, axis, variation)
    if batch is not None and batch.synchronized and (variation.ghost or variation.renorm):
        raise UnsupportedError("SyncBatchNorm cannot have ghost batches or renormalization")


def _has_lost(inputs: Inputs, options: Options, batch: Batch | None, habit: Habit | None) -> bool:
    """Whether PyTorch's operator measures faster. A layer that may fuse is timed with ReLU."""
    x, residual = inputs.x, inputs.residual
    if (batch is not None and batch.synchronized) or composite.adds_apart(x, residual):
        return False
    if options.variation is not None:
        return False
    if x.layout != torch.strided or _choose(inputs, is_fused=False) != KERNELS:
        return False
    if habit is not None and options.activation is None:
        options = options._replace(activation="relu")
    stock = functools.partial(_indirectly, STOCK)
    if not contest.why_stock(inputs, options, batch, normalize, stock):
        return False
    if habit is not None:
        habit.begin("PyTorch's own operator was faster when autotuning timed it")
    return True


def normalize(
    inputs: Inputs, options: Options, batch: Batch | None, habit: Habit | None = None
) -> Tensor:
    """With the inputs' mean and variance if `batch` is None. With a `habit`, y may fuse."""
    x, weight, _, mean, var, residual = inputs
    is_compiling = _is_compiling()
    is_plain = type(x) is Tensor and type(weight) in _PLAIN and type(residual) in _PLAIN
    if options[4] is not None:
        _check_variation(x, options.axis, options[4], batch)
    may_repeat = is_plain and not is_compiling and residual is None and options[4] is None
    if not (is_plain or is_compiling):
        inputs = Inputs._make(map(pending.plain, inputs))
    if (
        not is_compiling
        and settings.current().autotune
        and _has_lost(inputs, options, batch, habit)
    ):
        return _indirectly(STOCK, inputs, options, batch)
    if may_repeat and batch is not None:
        repeat = repeats.find(inputs, options, batch)
        if repeat is not None and not (internals.is_intercepted() or internals.is_profiling()):
            batch = record(Batch, (*batch[:-1], repeat))
            if habit is None:
                return eager.forward(inputs, options, batch)
            return pending.normalize(inputs, options, batch, habit)
    if residual is not None and composite.adds_apart(x, residual):
        z = normalize(inputs._replace(residual=None), options._replace(activation=None), batch)
        return composite.finish(z, composite.masked(residual, options), options.activation)
    if batch is None:
        if mean is None or var is None:
            raise BadShapeError("running_mean and running_var must both be given outside training")
        if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
            raise BadValueError("running_mean and running_var cannot have gradients; detach them")
    elif batch.synchronized and is_compiling:
        return _outside_compiler(inputs, options, batch, None)

    is_usual = is_plain and not is_compiling and (x.is_cpu or x.is_cuda)
    if not is_usual or x.is_mkldnn or internals.is_intercepted():
        route = _choose(
            inputs, habit is not None and options.activation is None and options.variation is None
        )
        if route != KERNELS:
            if habit is not None and not is_compiling:
                habit.begin(
                    "a transform, a tracer, a subclass or the device needs plain operations"
                )
            if batch is not None and batch.synchronized:
                return _directly(inputs, options, batch, None)
            return _indirectly(route, inputs, options, batch)
    if internals.is_profiling():
        with torch.profiler.record_function("bnorm::batch_norm"):
            return _directly(inputs, options, batch, habit)
    y = _directly(inputs, options, batch, habit)
    if may_repeat and is_usual and batch is not None:
        repeats.remember(inputs, options, batch)
    return y


def in_stock_order(x: Tensor) -> Tensor:
    """x in the order of memory that PyTorch's BatchNorm gives its result."""
    if x.layout != torch.strided or x.is_contiguous():
        return x
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x.contiguous(memory_format=internals.suggested_format(x))
