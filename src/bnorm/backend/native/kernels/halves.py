"""Conversion between float32 and the 16-bit types, in registers, rounding to nearest even."""

from llvmlite import ir

from bnorm.backend.native import processor
from bnorm.backend.native.job import LANES
from bnorm.backend.native.kernels.vectors import I32, constant

_I16, _F16, _F32 = ir.IntType(16), ir.HalfType(), ir.FloatType()


class _Lanes:
    """Builds instructions on vectors as long as `model`."""

    def __init__(self, builder: ir.IRBuilder, model: ir.Value) -> None:
        self.builder, self.shuffles_words = builder, processor.target().has("avx512bw")
        self.i16, self.i32, self.f16, self.f32 = (
            ir.VectorType(lane, model.type.count) for lane in (_I16, I32, _F16, _F32)
        )

    def bits(self, value: int) -> ir.Constant:
        return constant(self.i32, value)

    def as_float(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, self.f32)

    def as_bits(self, value: ir.Value) -> ir.Value:
        return self.builder.bitcast(value, self.i32)

    def round_off(self, bits: ir.Value, places: int) -> ir.Value:
        """bits >> places. Just under a half is added, and one more if the kept part is odd."""
        b = self.builder
        odd = b.and_(b.lshr(bits, self.bits(places)), self.bits(1))
        nudged = b.add(b.add(bits, self.bits((1 << places - 1) - 1)), odd)
        return b.lshr(nudged, self.bits(places))

    def if_below(self, bits: ir.Value, limit: int, then: ir.Value, other: ir.Value) -> ir.Value:
        below = self.builder.icmp_signed("<", bits, self.bits(limit))
        return self.builder.select(below, then, other)


def plain_nan(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    is_nan = b.fcmp_unordered("uno", value, value)
    return b.select(is_nan, constant(value.type, float("nan")), value)


def widen(b: ir.IRBuilder, dtype: str, stored: ir.Value) -> ir.Value:
    v = _Lanes(b, stored)
    if dtype == "bfloat16":
        return v.as_float(b.shl(b.zext(stored, v.i32), v.bits(16)))
    if processor.target().converts_float16:
        return b.fpext(b.bitcast(stored, v.f16), v.f32)

    # Without the instruction LLVM would call a helper that the process lacks, and abort it.
    bits = b.zext(stored, v.i32)
    size = b.and_(bits, v.bits(0x7FFF))
    moved = b.shl(size, v.bits(13))
    normal = b.add(moved, v.bits((127 - 15) << 23))
    subnormal = v.as_bits(b.fmul(b.sitofp(size, v.f32), constant(v.f32, 2.0**-24)))
    special = b.or_(moved, v.bits(0x7F800000))
    result = v.if_below(size, 0x400, subnormal, v.if_below(size, 0x7C00, normal, special))
    return v.as_float(b.or_(result, b.shl(b.xor(bits, size), v.bits(16))))


def narrow(b: ir.IRBuilder, dtype: str, value: ir.Value) -> ir.Value:
    v = _Lanes(b, value)
    bits = v.as_bits(value)
    if dtype == "bfloat16":
        # A NaN must have no payload in the low half, which rounding could carry into the sign.
        # Those of bfloat16 data and of arithmetic have none; `plain_nan` clears the others'.
        if not v.shuffles_words:
            return b.trunc(v.round_off(bits, 16), v.i16)
        # Four instructions in the place of seven: a test, two additions and a shuffle.
        is_odd = b.icmp_unsigned("!=", b.and_(bits, v.bits(1 << 16)), v.bits(0))
        nudged = b.select(is_odd, b.add(bits, v.bits(0x8000)), b.add(bits, v.bits(0x7FFF)))
        words = b.bitcast(nudged, ir.VectorType(_I16, 2 * LANES))
        return b.shuffle_vector(words, words, ir.Constant(v.i32, list(range(1, 2 * LANES, 2))))
    if processor.target().converts_float16:
        return b.bitcast(b.fptrunc(value, v.f16), v.i16)

    size = b.and_(bits, v.bits(0x7FFFFFFF))
    normal = v.round_off(b.sub(size, v.bits((127 - 15) << 23)), 13)
    # Beside 0.5 a float32 moves in steps of 2^-24, which are float16's subnormal steps.
    half = constant(v.f32, 0.5)
    subnormal = b.sub(v.as_bits(b.fadd(v.as_float(size), half)), v.as_bits(half))
    special = b.select(b.fcmp_unordered("uno", value, value), v.bits(0x7E00), v.bits(0x7C00))
    large = v.if_below(size, (127 + 16) << 23, normal, special)
    result = v.if_below(size, (127 - 14) << 23, subnormal, large)
    return b.trunc(b.or_(result, b.lshr(b.xor(bits, size), v.bits(16))), v.i16)
