"""A Numba type for `LANES` floats in registers, with its arithmetic.

Nothing here lets LLVM reorder or contract an operation, so a formula rounds in the same way
wherever it is inlined, and NaN is kept.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bnorm.backend.native.job import LANES

# Kernels are typed by Numba when it compiles them. These names are for the reader.
Vec: TypeAlias = Any
Lanes: TypeAlias = Any  # A `Mask`.
Pointer: TypeAlias = Any
Job: TypeAlias = Any
Formula: TypeAlias = Any
Intrinsic = tuple[Any, Callable[..., Any]]

I32, I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        lane = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, LANES))


class Mask(types.Type):
    """One truth value for each lane."""


MASK = Mask("Mask")


@register_model(Mask)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Mask) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.IntType(1), LANES))


def constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [ir.Constant(kind.element, value)] * kind.count)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, LANES), None))


def first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """A mask that is true in the first `count` lanes."""
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _operands(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[ir.Value]:
    """Return the arguments as vectors. A plain number fills every lane."""
    kinds = signature.return_type, *signature.args
    dtype = next(kind.dtype for kind in kinds if isinstance(kind, Vector))
    return [
        arg
        if isinstance(kind, Vector | Mask)
        else broadcast(builder, context.cast(builder, arg, kind, dtype))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _common(*kinds: Any) -> Vector | None:
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _define_operator(function: Any, instruction: str) -> None:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return getattr(builder, instruction)(*_operands(context, builder, signature, args))

    type_callable(function)(lambda context: lambda a, b: _common(a, b))
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _define_comparison(function: Any, comparison: str) -> None:
    """A lane that holds NaN is false."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.fcmp_ordered(comparison, *_operands(context, builder, signature, args))

    type_callable(function)(lambda context: lambda a, b: MASK if _common(a, b) else None)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(lower)


_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.eq, "==")


def _define_logic(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: MASK if a == b == MASK else None)
    lower_builtin(function, Mask, Mask)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args)
    )


_define_logic(operator.and_, "and_")
_define_logic(operator.or_, "or_")
type_callable(operator.invert)(lambda context: lambda a: MASK if a == MASK else None)
lower_builtin(operator.invert, Mask)(lambda context, builder, signature, args: builder.not_(*args))


@intrinsic
def any_among(typing: Any, mask: Any, count: Any) -> Intrinsic:
    """Whether one of the first `count` lanes is true."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        bits = ir.IntType(LANES)
        found = builder.bitcast(builder.and_(args[0], first_lanes(builder, args[1])), bits)
        return builder.icmp_unsigned("!=", found, bits(0))

    return types.boolean(MASK, types.int64), lower


@intrinsic
def finite(typing: Any, value: Vec) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        difference = builder.fsub(args[0], args[0])
        return builder.fcmp_ordered("ord", difference, difference)

    return MASK(value), lower


def _lanewise(emit: Callable[..., ir.Value], *kinds: Any) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit(builder, *_operands(context, builder, signature, args))

    result = _common(*kinds)
    assert result is not None, kinds
    return result(*kinds), lower


@intrinsic
def fma(typing: Any, a: Vec, b: Vec, c: Vec) -> Intrinsic:
    """a * b + c, in one instruction where the processor has it."""

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        kind = args[0].type
        return call(builder, f"llvm.fmuladd.v{LANES}{kind.element.intrinsic_name}", kind, *args)

    return _lanewise(emit, a, b, c)


def _define_function(name: str) -> Any:
    def emit(builder: ir.IRBuilder, arg: ir.Value) -> ir.Value:
        return call(
            builder, f"llvm.{name}.v{LANES}{arg.type.element.intrinsic_name}", arg.type, arg
        )

    return intrinsic(lambda typing, value: _lanewise(emit, value))


magnitude, sqrt = _define_function("fabs"), _define_function("sqrt")


@intrinsic
def where(typing: Any, mask: Any, then: Vec, otherwise: Vec) -> Intrinsic:
    return _lanewise(ir.IRBuilder.select, mask, then, otherwise)


def _define_choice(comparison: str) -> Any:
    def emit(builder: ir.IRBuilder, a: Vec, b: Vec, then: Vec, otherwise: Vec) -> ir.Value:
        return builder.select(builder.fcmp_ordered(comparison, a, b), then, otherwise)

    return intrinsic(lambda typing, a, b, then, otherwise: _lanewise(emit, a, b, then, otherwise))


# `then` in the lanes where a and b compare so, else `otherwise`. NaN takes `otherwise`.
if_below = _define_choice("<")
if_at_most = _define_choice("<=")


@intrinsic
def power_of_two(typing: Any, biased: Vec) -> Intrinsic:
    """The float whose exponent field is the low bits of `biased`."""
    bits = biased.dtype.bitwidth

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        whole = ir.VectorType(ir.IntType(bits), LANES)
        mantissa = constant(whole, 23 if bits == 32 else 52)
        return builder.bitcast(builder.shl(builder.bitcast(value, whole), mantissa), value.type)

    return _lanewise(emit, biased)


@intrinsic
def like(typing: Any, value: Any, model: Vec) -> Intrinsic:
    """A number, or a vector that is no wider, as a vector of `model`'s type."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result, wanted = _operands(context, builder, signature, args)
        return result if result.type == wanted.type else builder.fpext(result, wanted.type)

    return model(value, model), lower


def _define_keep(from_end: bool) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        value, count = args
        zero = ir.Constant(value.type, None)
        if from_end:
            return builder.select(first_lanes(builder, builder.sub(I64(LANES), count)), zero, value)
        return builder.select(first_lanes(builder, count), value, zero)

    return intrinsic(lambda typing, value, count: (value(value, types.int64), lower))


# The first or the last `count` lanes, and zero in the rest.
keep, keep_last = _define_keep(from_end=False), _define_keep(from_end=True)


@intrinsic
def total(typing: Any, value: Vec) -> Intrinsic:
    """The sum of the lanes, taken half against half."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        (rest,) = args
        while half := rest.type.count // 2:
            low, high = (
                builder.shuffle_vector(rest, rest, ir.Constant(ir.VectorType(I32, half), lanes))
                for lanes in (list(range(half)), list(range(half, 2 * half)))
            )
            rest = builder.fadd(low, high)
        return builder.extract_element(rest, I32(0))

    return value.dtype(value), lower
