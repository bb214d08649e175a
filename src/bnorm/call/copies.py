"""Bring the caller's arrays into the form that a kernel wants, and its results back out."""

import functools
import itertools
from collections.abc import Callable, Sequence

from bnorm import arrays
from bnorm.arrays import Array, Info, Library, sparse_arrays
from bnorm.arrays.base import Allocator, Form
from bnorm.call import check, overlap
from bnorm.definition.description import Call, Slot
from bnorm.definition.layout import dense_strides

Conversion = Callable[[Array], Array]

# This is `lambda x: None`, in a form that runs no Python.
_NOTHING: Allocator = functools.partial(next, itertools.repeat(None))


def allocator(call: Call, slot: Slot | None) -> Allocator:
    """Return a function from the kernel's x to a new array for an output, or to None."""
    if slot is None:
        return _NOTHING
    x, *_ = call.inputs
    like_x = x is not None and slot.form == x.form and not call.problem.sparse
    return call.library.allocator(slot.form, call.problem.device, like_x)


def _reader(call: Call, slot: Slot | None) -> Conversion | None:
    """Return a function from the caller's array to the kernel's, or None if they are the same."""
    if slot is None or (given := slot.given) is None:
        return None
    library = call.library
    if call.kept_sparse(slot):
        return lambda array: sparse_arrays.entries(array, given.library)
    if slot.reason_to_copy is None:
        is_own = given.library is library and not given.borrowed
        return None if is_own else lambda array: arrays.convert(array, given, library)
    return _copier(given, slot.form, library, call.problem.device)


def _copier(given: Info, form: Form, library: Library, device: str) -> Conversion:
    allocate = library.allocator(form, device)

    def copy(array: Array) -> Array:
        dense = allocate(None)
        library.copy(dense, arrays.convert(array, given, library))
        return dense

    return copy


def mask_copier(call: Call, mask: Array) -> Conversion:
    """Return a function that copies a mask like this one into x's order of memory.

    A later change to the caller's mask then spoils nothing.
    """
    if mask is None:
        return _NOTHING
    info, layout, library = arrays.describe(mask, "mask"), call.layout, call.library
    check.mask(info.shape, info.dtype, info.device, layout.shape, layout.axes, call.problem.device)
    others = [axis for axis in range(len(layout.shape)) if axis not in layout.axes]
    order = sorted(range(len(others)), key=lambda place: -layout.strides[others[place]])
    form = Form(info.shape, dense_strides(info.shape, order), "bool")
    return _copier(info, form, library, call.problem.device)


def _opener(call: Call, slot: Slot | None) -> Conversion | None:
    """Return a function from the caller's output, if any, to the array that the kernel writes."""
    if slot is None:
        return _NOTHING
    is_added_to = slot.name.removeprefix("out.") in call.problem.accumulate
    if slot.given is not None and (slot.reason_to_copy is None or is_added_to):
        return _reader(call, slot)
    return call.library.allocator(slot.form, call.problem.device)


def _closer(call: Call, slot: Slot | None) -> Callable[[Array, Array], Array]:
    """Return a function from the caller's output and the kernel's to the result."""
    if slot is None or (slot.given is None and slot.reason_to_copy is None):
        return lambda given, written: written
    library = slot.given.library if slot.given else call.library
    must_copy = slot.reason_to_copy is not None
    allocate = library.allocator(slot.result, call.problem.device) if slot.result else None

    def close(given: Array, written: Array) -> Array:
        result = allocate(None) if allocate else given
        target = arrays.borrow(result)
        if must_copy:
            library.copy(target, arrays.convert(written, arrays.describe(written, "out"), library))
        library.mark_written(target)
        return result

    return close


def _converted(conversions: Sequence[Conversion | None], given: Sequence[Array]) -> list[Array]:
    return [convert(a) if convert else a for convert, a in zip(conversions, given, strict=True)]


class Copies:
    """The conversions that one call needs, worked out once."""

    def __init__(self, call: Call) -> None:
        self._call, self._slots = call, call.inputs + call.outputs
        self._readers = [_reader(call, slot) for slot in call.inputs]
        self._openers = [_opener(call, slot) for slot in call.outputs]
        self._closers = [_closer(call, slot) for slot in call.outputs]
        self._has_out = any(slot and slot.given for slot in call.outputs)
        # Whether the kernel takes every input as it is, and every result is a new array.
        self.is_direct = not (
            any(self._readers) or self._has_out or any(s and s.reason_to_copy for s in call.outputs)
        )

    def enter(
        self, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Return the kernel's inputs and outputs. Nothing of the caller's has been written yet."""
        for slot, array in zip(self._slots, (*inputs, *outputs), strict=True):
            if slot and slot.given and not slot.given.borrowed:
                slot.given.library.require_memory(array, slot.name)
        if self._has_out:
            overlap.check_outputs(self._call, inputs, outputs)
        return _converted(self._readers, inputs), _converted(self._openers, outputs)

    def leave(self, outputs: Sequence[Array], written: Sequence[Array]) -> list[Array]:
        return [close(*pair) for close, *pair in zip(self._closers, outputs, written, strict=True)]
