"""What the threads of a team need to share work and wait for each other."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bnorm.backend.native.kernels.vectors import I64, Intrinsic, Pointer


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
    """Make streamed stores visible to other threads."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), lower


@intrinsic
def call_address(typing: Any, address: Any, argument: Any) -> Intrinsic:
    """Call a C function with one argument of a pointer's size, which the function may ignore."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64]).as_pointer()
        builder.call(builder.inttoptr(args[0], kind), [args[1]])

    return types.void(types.int64, types.int64), lower
