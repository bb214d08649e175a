"""The smaller and the larger of two integers. Numba takes 0.1 s to compile its `min` or `max`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bnorm.backend.native.kernels.vectors import Intrinsic


def _define_extreme(comparison: str) -> Any:
    def extreme(typing: Any, a: Any, b: Any) -> Intrinsic:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            return builder.select(builder.icmp_signed(comparison, *args), *args)

        return types.int64(types.int64, types.int64), lower

    return intrinsic(extreme)


smaller = _define_extreme("<")
larger = _define_extreme(">")
