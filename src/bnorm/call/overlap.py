"""Refuse an output that cannot be written, or that lies over memory which is still needed."""

from collections.abc import Iterable, Sequence

import numpy as np

from bnorm import arrays
from bnorm.arrays import Array
from bnorm.arrays.numpy_arrays import address
from bnorm.definition.description import Call, Slot
from bnorm.errors import BadValueError

# The exact test can take exponential time. Past this effort the arrays count as overlapping.
_MOST_WORK = 100_000


def _footprints(
    slots: Iterable[Slot | None], given: Sequence[Array]
) -> list[tuple[str, np.ndarray]]:
    return [
        (slot.name, slot.given.library.footprint(arrays.borrow(array)))
        for slot, array in zip(slots, given, strict=True)
        if slot and slot.given and not slot.given.sparse
    ]


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _coincide(a: np.ndarray, b: np.ndarray) -> bool:
    strides = zip(a.shape, a.strides, b.strides, strict=True)
    return address(a) == address(b) and all(size == 1 or s == t for size, s, t in strides)


def _replaceable(call: Call, output: str) -> tuple[str, ...]:
    """Return the inputs that this output may be: each value is read before its place is written."""
    problem = call.problem
    if problem.op == "infer":
        return ("x", "residual")
    if problem.op == "forward":
        return () if problem.activation else ("residual",)
    is_tensor = output in ("out.x", "out.residual")
    return ("dy",) if is_tensor and output.removeprefix("out.") not in problem.accumulate else ()


def check_outputs(call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    for slot, array in zip(call.outputs, outputs, strict=True):
        if slot and slot.given and not slot.given.library.is_writable(arrays.borrow(array)):
            raise BadValueError(f"{slot.name} is read-only; pass a writable array")

    others = _footprints(call.inputs, inputs)
    for name, output in _footprints(call.outputs, outputs):
        for other_name, other in others:
            if not _overlap(output, other):
                continue
            if other_name not in _replaceable(call, name):
                needed = call.problem.op == "forward" and other_name in ("x", "residual")
                why = ", which backward will need" if needed else ""
                raise BadValueError(f"{name} overlaps {other_name}{why}; pass a separate array")
            if not _coincide(output, other):
                raise BadValueError(
                    f"{name} overlaps {other_name} in part; pass {other_name} itself "
                    "or a separate array"
                )
        others.append((name, output))
