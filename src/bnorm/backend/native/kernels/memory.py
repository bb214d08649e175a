"""Typed pointers, and loads and stores through them. Half types are float32 once loaded."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from bnorm.backend.native import processor
from bnorm.backend.native.job import LANES
from bnorm.backend.native.kernels import halves
from bnorm.backend.native.kernels.vectors import (
    I32,
    I64,
    Intrinsic,
    Pointer,
    Vec,
    Vector,
    call,
    first_lanes,
)

CACHE_LINE = 64


class Half(types.Type):
    """A 16-bit float in memory."""


@register_model(Half)
class _HalfModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Half) -> None:
        super().__init__(manager, kind, ir.IntType(16))


_STORED = {
    "float32": types.float32,
    "float64": types.float64,
    "float16": Half("float16"),
    "bfloat16": Half("bfloat16"),
    "int64": types.int64,
}


def _working(stored: Any) -> Any:
    return types.float32 if isinstance(stored, Half) else stored


def _itemsize(stored: Any) -> int:
    return 2 if isinstance(stored, Half) else int(stored.bitwidth) // 8


def _from_address(kind: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return intrinsic(lambda typing, address: (kind(types.int64), lower))


def pointer_to(dtype: str) -> Any:
    """A function that turns an address into a pointer to values of this type."""
    return _from_address(types.CPointer(_STORED[dtype]))


def record_at(dtype: np.dtype) -> Any:
    """A function that turns an address into a record of this type."""
    return _from_address(numba.from_dtype(dtype))


doubles = pointer_to("float64")
integers = pointer_to("int64")


@intrinsic
def advance(typing: Any, pointer: Pointer, count: Any) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), lower


@intrinsic
def present(typing: Any, pointer: Pointer) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return cgutils.is_not_null(builder, args[0])

    return types.boolean(pointer), lower


@intrinsic(prefer_literal=True)
def stack(typing: Any, model: Any, count: Any) -> Intrinsic:
    """Room on the stack for a constant count of the values that a pointer or vector works in."""
    dtype = _working(model.dtype)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_value_type(dtype), count.literal_value)
        room.align = CACHE_LINE
        return room

    return types.CPointer(dtype)(model, count), lower


@intrinsic
def zeros(typing: Any, pointer: Pointer) -> Intrinsic:
    """A vector of zeros, of the type that `load` gives for this pointer."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Vector(_working(pointer.dtype))(pointer), lower


@intrinsic
def rounded(typing: Any, pointer: Pointer, value: Vec) -> Intrinsic:
    """A vector of float64, rounded to the precision of the type that `load` gives."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        narrow = context.get_value_type(Vector(_working(pointer.dtype)))
        return builder.fpext(builder.fptrunc(args[1], narrow), args[1].type)

    return value(pointer, value), lower


@intrinsic
def narrowed(typing: Any, pointer: Pointer, value: Vec) -> Intrinsic:
    """A vector of float64, in the type that `store` takes for this pointer."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        narrow = context.get_value_type(signature.return_type)
        return halves.plain_nan(builder, builder.fptrunc(args[1], narrow))

    return Vector(_working(pointer.dtype))(pointer, value), lower


def _vector_at(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    kind = ir.VectorType(pointer.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


def _widen(builder: ir.IRBuilder, stored: Any, value: ir.Value) -> ir.Value:
    return halves.widen(builder, stored.name, value) if isinstance(stored, Half) else value


def _narrow(builder: ir.IRBuilder, stored: Any, value: ir.Value) -> ir.Value:
    return halves.narrow(builder, stored.name, value) if isinstance(stored, Half) else value


@intrinsic
def as_stored(typing: Any, pointer: Pointer, value: Vec) -> Intrinsic:
    """The vector as `load` would give it, after `store` through this pointer."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _widen(builder, pointer.dtype, _narrow(builder, pointer.dtype, args[1]))

    return value(pointer, value), lower


def _masked(action: str, kind: ir.VectorType) -> str:
    return f"llvm.masked.{action}.v{LANES}{kind.element.intrinsic_name}.p0"


@intrinsic
def load(typing: Any, pointer: Pointer, index: Any, count: Any) -> Intrinsic:
    """`count` values from `index` on, and zero in the other lanes. Nothing beyond is touched."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        where = _vector_at(builder, args[0], args[1])
        kind = where.type.pointee
        slot = cgutils.alloca_once(builder, kind)
        with builder.if_else(builder.icmp_signed("==", args[2], I64(LANES))) as (whole, part):
            with whole:
                builder.store(builder.load(where, align=1), slot)
            with part:
                rest = (I32(1), first_lanes(builder, args[2]), ir.Constant(kind, None))
                builder.store(call(builder, _masked("load", kind), kind, where, *rest), slot)
        return _widen(builder, pointer.dtype, builder.load(slot))

    return Vector(_working(pointer.dtype))(pointer, types.int64, types.int64), lower


@intrinsic
def store(typing: Any, pointer: Pointer, index: Any, count: Any, value: Vec) -> Intrinsic:
    """Write the first `count` lanes from `index` on."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        where = _vector_at(builder, args[0], args[1])
        stored = _narrow(builder, pointer.dtype, args[3])
        with builder.if_else(builder.icmp_signed("==", args[2], I64(LANES))) as (whole, part):
            with whole:
                builder.store(stored, where, align=1)
            with part:
                rest = (where, I32(1), first_lanes(builder, args[2]))
                call(builder, _masked("store", stored.type), ir.VoidType(), stored, *rest)

    assert value == Vector(_working(pointer.dtype))
    return types.void(pointer, types.int64, types.int64, value), lower


@intrinsic
def stream(typing: Any, pointer: Pointer, index: Any, value: Vec) -> Intrinsic:
    """Write a whole, aligned vector past the caches, which saves reading the line first."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        where = _vector_at(builder, args[0], args[1])
        align = min(LANES * _itemsize(pointer.dtype), CACHE_LINE)
        value = _narrow(builder, pointer.dtype, args[2])
        if isinstance(pointer.dtype, Half) and processor.target().has("avx512f"):
            # Without a fence, LLVM picks AVX-512's narrowing store, which cannot stream.
            kind = ir.VectorType(ir.FloatType(), LANES // 2)
            fence = f"llvm.arithmetic.fence.v{kind.count}f32"
            value = call(builder, fence, kind, builder.bitcast(value, kind))
            where = builder.bitcast(where, kind.as_pointer())
        written = builder.store(value, where, align=align)
        written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(pointer, types.int64, value), lower


@intrinsic
def before_alignment(typing: Any, pointer: Pointer, index: Any) -> Intrinsic:
    """How many values lie between `index` and the next place where `stream` may write."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = builder.ptrtoint(builder.gep(args[0], [args[1]]), I64)
        position = builder.udiv(address, I64(_itemsize(pointer.dtype)))
        return builder.and_(builder.neg(position), I64(LANES - 1))

    return types.int64(pointer, types.int64), lower


@intrinsic
def is_aligned(typing: Any, pointer: Pointer) -> Intrinsic:
    """Whether the address is a multiple of the item size. PyTorch does not promise it."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        rest = builder.urem(builder.ptrtoint(args[0], I64), I64(_itemsize(pointer.dtype)))
        return builder.icmp_unsigned("==", rest, I64(0))

    return types.boolean(pointer), lower


@intrinsic
def prefetch(typing: Any, pointer: Pointer, index: Any) -> Intrinsic:
    """Ask for a vector that is needed soon. An index outside the tensor does no harm."""
    size = _itemsize(pointer.dtype)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        start = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        for_reading, into_l2, as_data = I32(0), I32(2), I32(1)
        for offset in range(0, LANES * size, CACHE_LINE):
            line = builder.gep(start, [I64(offset)])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_l2, as_data)

    return types.void(pointer, types.int64), lower


@intrinsic
def fills_a_line(typing: Any, pointer: Pointer) -> Intrinsic:
    """Whether a vector of these values does. If not, one prefetch serves two vectors."""
    fills = LANES * _itemsize(pointer.dtype) >= CACHE_LINE
    return types.boolean(pointer), lambda context, builder, signature, args: ir.IntType(1)(fills)


@intrinsic
def byte_at(typing: Any, address: Any) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.zext(builder.load(builder.inttoptr(args[0], cgutils.voidptr_t)), I64)

    return types.int64(types.int64), lower


@intrinsic
def where_set(typing: Any, address: Any, value: Vec) -> Intrinsic:
    """Zero in each lane whose byte, from this address on, is zero."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        kind = ir.VectorType(ir.IntType(8), LANES)
        found = builder.load(builder.inttoptr(args[0], kind.as_pointer()), align=1)
        is_set = builder.icmp_unsigned("!=", found, ir.Constant(kind, None))
        return builder.select(is_set, args[1], ir.Constant(args[1].type, None))

    return value(types.int64, value), lower


@intrinsic
def address_of(typing: Any, record: Any) -> Intrinsic:
    """The address of a record, or the one that a pointer holds."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.ptrtoint(args[0], I64)

    return types.int64(record), lower


@intrinsic
def copied(typing: Any, record: Any) -> Intrinsic:
    """On the caller's stack."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        kind = ir.ArrayType(I64, record.size // 8)
        original = builder.load(builder.bitcast(args[0], kind.as_pointer()), align=1)
        return builder.bitcast(cgutils.alloca_once_value(builder, original), args[0].type)

    return record(record), lower
