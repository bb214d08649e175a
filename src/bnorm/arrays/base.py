"""What bnorm needs to know about an array, and from the library that it belongs to."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnorm.errors import BadValueError
from bnorm.host import process

Array = Any
Allocator = Callable[[Array], Array]
Guard = Callable[..., bool]

ITEMSIZES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}


def no_memory() -> int:
    raise BadValueError("a tensor has no memory behind it; was its storage freed?")


class Form(NamedTuple):
    """A dense array as a kernel wants it. Strides count values, not bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Info(NamedTuple):
    """An array as the caller has it, or would have it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    library: "Library"
    borrowed: bool = False  # It is a third library's array, of which `borrow` makes a view.
    sparse: bool = False
    quirk: str | None = None  # Why a kernel cannot read it in place, such as "is unaligned".

    def reason_to_copy(self, form: Form) -> str | None:
        """Return the reason why this array must be copied to have that form, or None."""
        if self.sparse:
            return "is sparse"
        if self.quirk:
            return self.quirk
        if self.dtype != form.dtype:
            return f"is {self.dtype}"
        # The stride of a dimension of size 1 means nothing.
        pairs = zip(self.shape, self.strides, form.strides, strict=True)
        if math.prod(self.shape) and any(size > 1 and got != want for size, got, want in pairs):
            return f"has strides {self.strides}, where {form.strides} are needed"
        return None


class Library(ABC):
    """A family of arrays. On the CPU every per-channel block that bnorm keeps is NumPy's."""

    raw_address: Callable[[Array], int]  # It gives 0 for an array whose memory has been freed.

    def address(self, array: Array) -> int:
        """Return the address of an array that is not empty."""
        return self.raw_address(array) or no_memory()

    def require_memory(self, array: Array, name: str) -> None:  # noqa: B027
        """Raise if the array has less memory than its shape says, where the library allows that."""

    def guard(self, arrays: Sequence[Array], ask: Callable[[], Hashable]) -> Guard | None:
        """Return a test that other arrays are like these, and that `ask()` gives what it does now.

        It is None unless the test is quicker than comparing signatures.
        """
        return None

    def threads(self) -> int:
        return process.default_threads()

    def conditions(self, device: str) -> Callable[[], Hashable]:
        """Return a function that gives the library's own settings, on which a call depends."""
        return self.threads

    def switches(self, backend: str) -> list[str]:
        """Return the library's own settings that forbid a back end."""
        return []

    def is_capturing(self, device: str) -> bool:
        """Whether launches go into a CUDA graph, so that nothing may wait for a result."""
        return False

    @abstractmethod
    def allocator(self, form: Form, device: str, like_x: bool = False) -> Allocator:
        """Return a function from the kernel's x to a new array.

        `like_x` says that x has this form.
        """

    @abstractmethod
    def block(self, rows: int, channels: int, device: str) -> Array:
        """Return room for float64 per-channel values."""

    def block_maker(self, rows: int, channels: int, device: str) -> Callable[[], Array]:
        """Return the quickest way to call `block` with these arguments."""
        return functools.partial(self.block, rows, channels, device)

    def whole(self, block: Array) -> Array:
        """Return a view of the whole block, as one of this library's arrays."""
        return block

    def rows(self, block: Array) -> Sequence[Array]:
        return list(block)

    @abstractmethod
    def flat(self, array: Array) -> Array:
        """Return a dense array's values in the order of memory, as a view of `block`'s kind."""

    @abstractmethod
    def view(self, row: Array, form: Form) -> Array:
        """Return a row of a block as one of this library's arrays."""

    @abstractmethod
    def adopt(self, array: np.ndarray, device: str = "cpu") -> Array:
        """Return a NumPy array as one of this library's.

        On the CPU it is a view, if possible.
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """Return a view where the array is on the CPU, otherwise a copy."""

    @abstractmethod
    def footprint(self, array: Array) -> np.ndarray:
        """Return a NumPy array over the same addresses, to test for overlap. Never read it."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None: ...

    @abstractmethod
    def is_writable(self, array: Array) -> bool: ...

    def borrow(self, array: Array) -> Array:
        """Return a view of another library's array on a GPU."""
        raise NotImplementedError

    def cast(self, array: Array, like: Array) -> Array:
        """Return the array in the other's dtype, by an operation that a tracer can follow."""
        raise NotImplementedError

    def store(self, buffer: Array, values: Array, allowed: Array = None) -> None:
        """Overwrite a module's buffer, unless the array `allowed` is given and false."""
        raise NotImplementedError

    def on_device(self, device: str) -> contextlib.AbstractContextManager[Any]:
        """Make the device the current one."""
        return contextlib.nullcontext()

    def stream(self, device: str) -> int:
        """Return the caller's current CUDA stream."""
        return 0

    def stream_getter(self, device: str) -> Callable[[], int]:
        """Return a function that gives `stream(device)`, as quickly as the library can."""
        return int if device == "cpu" else functools.partial(self.stream, device)

    def hardware(self, device: str) -> str:
        return process.processor()

    def synchronize(self, device: str) -> None:  # noqa: B027
        """Wait for the work that was queued on a device."""

    def mark_written(self, array: Array) -> None:  # noqa: B027
        """Tell the library that a kernel wrote to this array behind its back."""
