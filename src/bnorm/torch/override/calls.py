"""A prepared call of `aten::native_batch_norm` or its backward, by PyTorch's rules.

Only what PyTorch is sure to accept is served. All else is left to it, so that it gives its own
result or its own error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm import settings
from bnorm.arrays.base import ITEMSIZES, Allocator, Form, Info
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.arrays.torch_tensors import TORCH, require_memory, span
from bnorm.call import ahead, check, prepared, update
from bnorm.call.context import Context
from bnorm.definition import statistics
from bnorm.definition.conventions import CONVENTIONS
from bnorm.definition.operands import (
    BackwardInputs,
    GradientMask,
    Grads,
    Inputs,
    Options,
    RunningStats,
)
from bnorm.errors import Error, UnsupportedError
from bnorm.host import stacks
from bnorm.torch import internals

Maybe = Tensor | None
Results = tuple[Maybe, Maybe, Maybe]

NO_MEMORY = "a tensor has no memory behind its values"
_RULE = CONVENTIONS["torch"]
_OVERLAP = "its running statistics share memory with each other, or with another argument"


class LeftError(Exception):
    """The call is for PyTorch's kernel. The message says why."""


def _require(is_met: object, otherwise: str) -> None:
    if not is_met:
        raise LeftError(otherwise)


def _vector_type(x: Tensor, vectors: Sequence[Maybe], others: Sequence[Maybe] = ()) -> str:
    """Return the one type of the vectors. The `others` must have it too, but are not read."""
    _require(not stacks.this.is_small, "its thread has too small a stack")
    _require(x.dim() >= 2 and x.numel(), "its input is empty, or has no channels")
    given = [each for each in (*vectors, *others) if each is not None]
    dtype, types = dtype_name(x.dtype), {dtype_name(each.dtype) for each in given}
    try:
        for each in x, *given:
            require_memory(each, "a tensor")
    except Error:
        raise LeftError(NO_MEMORY) from None
    is_mixed = types == {"float32"} and ITEMSIZES.get(dtype) == 2
    _require(dtype in ITEMSIZES and (is_mixed or types <= {dtype}), "its types do not go together")
    _require(
        all(each is None or each.shape == x.shape[1:2] for each in vectors),
        "a vector does not have one value for each channel",
    )
    return "float32" if is_mixed else dtype


def _is_dense(vector: Maybe) -> bool:
    return vector is None or vector.is_contiguous()


def _dense(vector: Maybe) -> Maybe:
    return None if vector is None else vector.contiguous()


def _allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Allocator:
    """No output is kept to be written again, since PyTorch would not keep its memory either."""
    return TORCH.allocator(Form(shape, strides, dtype), "cpu", may_reuse=False)


def _served(prepare: Callable[[], prepared.Bound]) -> prepared.Bound:
    try:
        found = prepare()
    except UnsupportedError:
        raise LeftError("every back end that could serve it is switched off") from None
    is_slow = found.backend == "reference" and found.chosen_by == "default"
    _require(not is_slow, "only the slow reference back end could serve it")
    return found


class _Call:
    """The tensors of its kernel lie in the order that PyTorch gives the result."""

    found: prepared.Bound
    running: RunningStats | None = None  # It is like those that are updated, if any are.

    def __init__(self, x: Tensor, order: torch.memory_format, vector_type: str) -> None:
        shape, dtype = tuple(x.shape), dtype_name(x.dtype)
        strides = torch.empty(shape, device="meta", memory_format=order).stride()
        self.order, self.channels = order, shape[1]
        self.result = ahead.front.Result(
            shape, strides, dtype, vector_type, settings.current().huge_pages
        )
        self.new_tensor = _allocator(shape, strides, dtype)
        self.new_vector = _allocator(shape[1:2], (1,), vector_type)
        self.tensor = Info(shape, strides, dtype, "cpu", TORCH)
        self.vector = Info(shape[1:2], (1,), vector_type, "cpu", TORCH)

    def takes_as_they_are(self, tensors: Sequence[Tensor], vectors: Sequence[Maybe]) -> bool:
        in_order = all(each.is_contiguous(memory_format=self.order) for each in tensors)
        return in_order and all(map(_is_dense, vectors))


class Forward(_Call):
    def __init__(self, tensors: Sequence[Maybe], training: bool, eps: float) -> None:
        x, *vectors = tensors
        assert x is not None
        weight, bias, mean, var = vectors
        vector_type = _vector_type(x, vectors)
        _require(
            (mean is None) == (var is None) and (training or mean is not None),
            "it lacks a statistic",
        )
        _require(
            0 <= eps < math.inf and (eps or not training), "its eps is 0, negative or not finite"
        )
        _require(not training or x.numel() > x.shape[1], "it has one value for each channel")
        is_plain = all(map(_is_dense, vectors))
        super().__init__(
            x, (internals.result_format if is_plain else internals.suggested_format)(x), vector_type
        )
        self.is_direct, self._training = self.takes_as_they_are([x], vectors), training

        read = (weight, bias, None, None) if training else vectors
        inputs = self.tensor, *(None if each is None else self.vector for each in read), None
        op = "forward" if training else "infer"
        self.found = _served(lambda: prepared.prepare(op, inputs, Options(1, eps))[0])
        if not training:
            self.new_vector = _allocator((0,), (1,), vector_type)
        elif mean is not None and var is not None:
            _require(self.channels == 1 or 0 not in (*mean.stride(), *var.stride()), _OVERLAP)
            # Each call brings its own momentum. With 1 there is no warning, as PyTorch gives none.
            given = RunningStats(_RULE, mean, var, None, 1.0)
            self._update = update.Update(
                self.found.call, self.found.backend, self.found.kernel, given
            )
            self._spans = [span(each) for each in tensors if each is not None]
            self.running = given._replace(mean=self.vector, var=self.vector)

    def __call__(self, tensors: Sequence[Any], momentum: float) -> Results:
        x, weight, bias, mean, var = tensors
        if self.running and _overlap(tensors, self._spans):
            raise LeftError(_OVERLAP)
        y, saved_mean, saved_invstd = self.new_tensor(x), self.new_vector(x), self.new_vector(x)
        vectors: tuple[Maybe, ...] = (weight, bias) if self._training else (weight, bias, mean, var)
        if not self.is_direct:
            x, vectors = x.contiguous(memory_format=self.order), tuple(map(_dense, vectors))
        stats = np.empty((statistics.ROWS, self.channels)) if self._training else None
        self.found.kernel.forward(Inputs(x, *vectors), y, stats)
        if stats is not None:
            saved_mean.copy_(torch.from_numpy(stats[statistics.MEAN]))
            saved_invstd.copy_(torch.from_numpy(stats[statistics.INVSTD]))
        if self.running:
            self._update.apply(stats, RunningStats(_RULE, mean, var, None, momentum))
        return y, saved_mean, saved_invstd


def _overlap(tensors: Sequence[Maybe], spans: Sequence[int]) -> bool:
    """Whether the update would write over another argument, where the order of writes shows."""
    starts = [each.data_ptr() for each in tensors if each is not None]
    for written in -1, -2:
        for start, size in zip(starts[:written], spans, strict=False):
            if -spans[written] < starts[written] - start < size:
                return True
    return False


class Backward(_Call):
    def __init__(self, tensors: Sequence[Maybe], training: bool, eps: float, mask: int) -> None:
        dy, x, weight, *rest = tensors
        assert dy is not None
        assert x is not None
        read, unread = (rest[2:], rest[:2]) if training else (rest[:2], rest[2:])
        vector_type = _vector_type(x, [weight, *read], unread)
        _require((dy.shape, dy.dtype) == (x.shape, x.dtype), "its gradient is not like its input")
        _vector_type(dy, [])
        _require(all(each is not None for each in read), "it lacks a statistic")
        _require(
            0 <= eps < math.inf and (eps or not training), "its eps is 0, negative or not finite"
        )
        _require(mask, "no gradient is wanted")
        order = internals.suggested_format(x)
        is_dense = dy.is_contiguous(memory_format=internals.result_format(dy))
        is_plain = is_dense and internals.suggested_format(dy) == order
        super().__init__(x, internals.result_format(x) if is_plain else order, vector_type)
        self.is_direct = self.takes_as_they_are([x, dy], [weight, *read])
        self._training, self._eps, self._slack = training, eps, statistics.SLACK[vector_type]

        stored = (None, None) if training else (self.vector, self.vector)
        inputs, options = Inputs(self.tensor, self.vector, self.vector, *stored), Options(1, eps)
        try:  # A tuning names the back end of the forward, and backward follows that.
            forward, _ = prepared.prepare("forward", inputs, options)
            is_followed = forward.backend != "reference" or forward.chosen_by != "default"
            context = Context(forward.call, forward.backend if is_followed else None, None)
        except UnsupportedError:
            context = Context(check.forward_call("forward", inputs, options), None, None)
        needs = [name if mask >> bit & 1 else None for bit, name in enumerate(Grads._fields[:3])]
        wanted = GradientMask(
            frozenset(filter(None, needs)), saved_as=vector_type if training else None
        )
        arrays = self.tensor, self.tensor, None
        self.found = _served(lambda: prepared.prepare_backward(context, arrays, wanted))
        makers = self.new_tensor, self.new_vector, self.new_vector
        self._makers = [make if name else None for make, name in zip(makers, needs, strict=True)]

    @np.errstate(all="ignore")
    def __call__(self, tensors: Sequence[Any], momentum: float) -> Results:
        dy, x, weight, mean, var, saved_mean, saved_invstd = tensors
        stats = np.empty((statistics.ROWS, self.channels))
        weight = None if weight is None else TORCH.to_numpy(weight)
        if self._training:
            saved = TORCH.to_numpy(saved_mean), TORCH.to_numpy(saved_invstd)
            statistics.restore(stats, *saved, self._eps, weight, self._slack)
        else:
            statistics.fill(
                stats, TORCH.to_numpy(mean), TORCH.to_numpy(var), self._eps, weight, None
            )
        dx, dweight, dbias = [make and make(x) for make in self._makers]
        if not self.is_direct:
            x, dy = (each.contiguous(memory_format=self.order) for each in (x, dy))
        self.found.kernel.backward(BackwardInputs(x, dy, None, stats), Grads(dx, dweight, dbias))
        return dx, dweight, dbias
