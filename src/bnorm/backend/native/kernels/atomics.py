"""What the threads of a team need to share work and wait for each other."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bnorm.backend.native import processor
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.vectors import I32, I64, Intrinsic, Pointer, call

# A pause takes 10 to 140 cycles, so these last about as long as a tile does: 70 us on Zen.
_SPINS = 4000
_MICROSECONDS_ASLEEP = 10


@intrinsic
def fetch_add(typing: Any, counters: Pointer, index: Any, amount: Any) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), lower


@intrinsic
def peek(typing: Any, counters: Pointer, index: Any) -> Intrinsic:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "acquire", 8)

    return types.int64(counters, types.int64), lower


@intrinsic
def fence(typing: Any) -> Intrinsic:
    """Keep loads and stores on their sides of this point, streamed stores too."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), lower


@intrinsic
def pause(typing: Any) -> Intrinsic:
    """Tell the processor that this thread is spinning, so that its sibling gets the core."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if processor.target().is_x86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif processor.target().is_arm:  # Its `yield` takes no time on most cores, and `isb` does.
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), lower


@intrinsic
def call_address(typing: Any, address: Any, arguments: Any) -> Intrinsic:
    """Call a C function with a tuple of integers, which it may ignore, and return a whole word."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        kind = ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()
        return builder.call(builder.inttoptr(args[0], kind), cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), lower


@inline
def as_int(word: int) -> int:
    """Return the C `int`, which is not negative, in the low half of a word."""
    return word & 0xFFFFFFFF


@jit
def wait_for(counters: Pointer, index: int, least: int, rest: int) -> None:
    """Spin, and then sleep between looks, since under a CPU quota spinning would use that up."""
    spins = 0
    while peek(counters, index) < least:
        spins += 1
        if spins < _SPINS:
            pause()
        else:
            call_address(rest, (_MICROSECONDS_ASLEEP,))
