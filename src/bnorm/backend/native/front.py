"""The front: machine code that PyTorch's dispatcher calls for BatchNorm, with no Python in between.

It serves only calls that Python has published, by comparing their whole signature, and hands every
other call on. This module lays out what the two sides share, and `kernels/front` is the code.
"""

import ctypes
import math
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnorm.arrays.base import ITEMSIZES
from bnorm.backend.base import Launch
from bnorm.backend.native import job, team
from bnorm.host import pages

SPEC = job.Spec("front", "any")
OLDEST_TORCH = (2, 13)  # Before it, the C interface loses messages and cannot free an optional.

# The front's entry points.
BOXED, PUBLISH, CATCH = range(3)
# What the general path answers, before its three results and again after them. The list is the same
# backwards because PyTorch 2.13's C interface takes the results' types in the wrong order.
GENERAL_RETURNS = "(int, Tensor, Tensor, Tensor, int)"
SERVED, LEFT, INTERRUPTED = range(3)

# The table has this many slots. A call may lie in any of `WAYS` from the one that its hash names.
SLOTS, WAYS = 2048, 8
MOST_RANK = 8
# The words of a signature. A tensor takes two, and two more for each of its dimensions.
MOST_WORDS = 80
MOST_TENSORS = 7

# The functions that the front calls, by their names in the libraries.
_TORCH = {
    "call": "torch_call_dispatcher",
    "message": "torch_exception_get_what_without_backtrace",
    "thread_count": "torch_get_num_threads",
    "is_defined": "aoti_torch_is_defined",
    "dtype_of": "aoti_torch_get_dtype",
    "rank_of": "aoti_torch_get_dim",
    "sizes_of": "aoti_torch_get_sizes",
    "strides_of": "aoti_torch_get_strides",
    "offset_of": "aoti_torch_get_storage_offset",
    "room_of": "aoti_torch_get_storage_numel",
    "data_to_read": "torch_get_const_data_ptr",
    "data_to_write": "torch_get_mutable_data_ptr",
    "new_tensor": "aoti_torch_empty_strided",
    "new_undefined": "aoti_torch_new_uninitialized_tensor",
    "new_handle": "aoti_torch_new_tensor_handle",
    "new_cell": "torch_new_stable_ivalue",
    "list_item": "torch_list_get_item",
    "delete_tensor": "aoti_torch_delete_tensor_object",
    "delete_cell": "torch_delete_stable_ivalue",
    "delete_list": "torch_delete_list",
}
_SYSTEM = ("calloc", "free", "madvise", "pthread_getspecific")
_PYTHON = (
    *("PyObject_CallObject", "PyObject_Vectorcall", "Py_IncRef", "Py_DecRef"),
    *("PyErr_Fetch", "PyErr_NormalizeException"),
)


class Shared(NamedTuple):
    """The addresses of what Python keeps up to date, or keeps alive, for the front."""

    is_on: int
    open_blocks: int  # The front cannot see a `config`, so it serves nothing while one is open.
    generation: int  # It serves only what was published in this one.
    general: int  # the names of the operators, as C strings
    general_backward: int
    stock: int
    stock_backward: int
    recover: int  # See `kernels.front._catch`.
    interrupted: int


_CONSTANTS = ("table", "thread_key", "version", "cpu", "no_name", "huge_advice", "page")
STATE = np.dtype([(n, "i8") for n in (*Shared._fields, *_CONSTANTS, *_TORCH, *_SYSTEM, *_PYTHON)])


class Header(NamedTuple):
    """The start of a slot. The words of its signature, its result and its job follow."""

    version: int  # It is odd while the slot is written.
    generation: int
    words: int
    counter: int  # the address of a count of calls
    core: int = 0  # It is 0 for a call that is left to PyTorch.
    fork: int = 0
    threads: int = 0
    scratch: int = 0
    rank: int = 0
    dtype: int = 0
    nbytes: int = 0
    wants_huge_pages: int = 0
    vector_dtype: int = 0
    vector_format: int = 0
    vector_nbytes: int = 0


HEADER = np.dtype([(name, "i8") for name in Header._fields])
# The offsets of a slot's parts, in words.
SHAPE = len(Header._fields)
STRIDES = SHAPE + MOST_RANK
JOB = STRIDES + MOST_RANK
SIGNATURE = JOB + job.RECORD.itemsize // 8
SLOT = SIGNATURE + MOST_WORDS


class Result(NamedTuple):
    """The outputs of a call: one tensor like x, and two vectors."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: str
    vector_dtype: str
    wants_huge_pages: bool


def why_unavailable(torch_version: str) -> str | None:
    if sys.platform != "linux":
        return "it is built for Linux alone"
    if tuple(map(int, torch_version.split(".")[:2])) < OLDEST_TORCH:
        return f"it needs PyTorch {'.'.join(map(str, OLDEST_TORCH))}, and this is {torch_version}"
    return None


# PyTorch calls a kernel with no pointer of ours, so these bind the state. An error is thrown by a
# tail call, which leaves no frame of the front's for the exception to pass through.
_ENTRIES = """
define i64 @publish(i64 %slot) {{
  %r = call i64 inttoptr(i64 {front} to ptr)(i64 {state}, i64 {PUBLISH}, i64 %slot, i64 0)
  ret i64 %r
}}
define i64 @catch(i64 %function, i64 %args) {{
  %r = call i64 inttoptr(i64 {front} to ptr)(i64 {state}, i64 {CATCH}, i64 %function, i64 %args)
  ret i64 %r
}}
define void @boxed(i64 %stack, i64 %inputs, i64 %outputs, i64 %unused, i64 %also_unused) {{
  %error = call i64 inttoptr(i64 {front} to ptr)(i64 {state}, i64 {BOXED}, i64 %stack, i64 %inputs)
  %failed = icmp ne i64 %error, 0
  br i1 %failed, label %throw, label %done
throw:
  musttail call void inttoptr(i64 {check} to ptr)(i64 0, i64 {text}, i64 {text}, i64 0, i64 %error)
  ret void
done:
  ret void
}}
"""


class Front:
    """PyTorch may call it until the process ends, so nothing that it uses is ever freed."""

    def __init__(self, torch: ctypes.CDLL, shared: Shared) -> None:
        from bnorm.backend.native import compiler

        self._torch, self._system = torch, ctypes.CDLL(None)
        self._system.calloc.restype, self._key = ctypes.c_void_p, ctypes.c_uint()
        if self._system.pthread_key_create(ctypes.byref(self._key), None):
            raise OSError("there is no thread-local key left")
        major, minor = OLDEST_TORCH  # This says which encoding of the arguments the front knows.
        self._version, no_name = major << 56 | minor << 48, self.allocate(1)
        table, cpu = self.allocate(8 * SLOT * SLOTS), torch.aoti_torch_device_type_cpu()
        constants = (
            table,
            self._key.value,
            self._version,
            cpu,
            no_name,
            pages.ADVICE or 0,
            pages.SIZE,
        )
        functions = [torch[name] for name in _TORCH.values()]
        functions += [self._system[name] for name in _SYSTEM]
        functions += [ctypes.pythonapi[name] for name in _PYTHON]
        at = self.allocate(STATE.itemsize)
        self._state = (ctypes.c_int64 * len(STATE.names or ())).from_address(at)
        self._state[:] = [*shared, *constants, *map(team.address_of, functions)]

        known = {"front": compiler.load([SPEC])[SPEC], "state": at, "text": no_name}
        known |= {"check": team.address_of(torch.aoti_torch_check)}
        source = _ENTRIES.format(**known, BOXED=BOXED, PUBLISH=PUBLISH, CATCH=CATCH)
        self._boxed, self._catch, publish = compiler.from_ir(source, "boxed", "catch", "publish")
        # It keeps the interpreter's lock, so there is one writer at a time.
        self._publish = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)(publish)
        self._dtypes = {name: torch[f"aoti_torch_dtype_{name}"]() for name in job.FORMATS if name}

    def allocate(self, size: int) -> int:
        if not (address := self._system.calloc(ctypes.c_size_t(size), 1)):
            raise MemoryError
        return address

    def share(self, shared: Shared) -> None:
        self._state[: len(shared)] = [*shared]

    def catching(self, function: object) -> object:
        """Return a builtin that calls the function, and hands its exceptions to `recover`."""
        definition = (ctypes.c_int64 * 4).from_address(self.allocate(32))  # a PyMethodDef
        definition[:3] = [self.allocate(1), self._catch, 1]  # It has no name, and takes a tuple.
        kind = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        return kind(("PyCFunction_NewEx", ctypes.pythonapi))(definition, function, None)

    def register(self, namespace: str, names: Sequence[str]) -> None:
        """Make the front the CPU kernel of these operators, for good."""
        torch, library = self._torch, ctypes.c_void_p()
        kernel, version = ctypes.c_void_p(self._boxed), ctypes.c_uint64(self._version)
        if torch.aoti_torch_library_init_impl(
            namespace.encode(), b"CPU", b"bnorm", 0, ctypes.byref(library)
        ) or any(torch.torch_library_impl(library, n.encode(), kernel, version) for n in names):
            raise RuntimeError(f"PyTorch did not take a kernel for {namespace}::{names[0]}")

    def slot(
        self,
        flags: int,
        threads: int,
        eps: float,
        tensors: Sequence[tuple[str, Sequence[int], Sequence[int]] | None],
        counter: int,
        served: tuple[Launch, Result] | None,
    ) -> bytes | None:
        """Return a slot for `publish`, unless the call does not fit one.

        A tensor is its type, shape and strides. The words are those of `kernels.front._sign`.
        """
        words = [flags, threads, *struct.unpack("q", struct.pack("d", eps))]
        for tensor in tensors:
            if tensor and (tensor[0] not in self._dtypes or len(tensor[1]) > MOST_RANK):
                return None
            words += (
                (self._dtypes[tensor[0]], len(tensor[1]), *tensor[1], *tensor[2])
                if tensor
                else (-1,)
            )
        if len(words) + MOST_TENSORS > MOST_WORDS:
            return None
        slot, header = np.zeros(SLOT, np.int64), Header(0, 0, len(words), counter)
        slot[SIGNATURE:][: len(words)] = words
        if served is not None:
            launch, (shape, strides, dtype, vector_dtype, wants_huge_pages) = served
            nbytes = math.prod(shape) * ITEMSIZES[dtype]
            header = Header(
                *header[:4],
                *launch[:4],
                *(len(shape), self._dtypes[dtype], nbytes),
                wants_huge_pages and nbytes >= pages.FROM_BYTES and pages.ADVICE is not None,
                *(self._dtypes[vector_dtype], job.FORMATS[vector_dtype]),
                shape[1] * ITEMSIZES[vector_dtype],
            )
            slot[SHAPE:][: len(shape)], slot[STRIDES:][: len(shape)] = shape, strides
            slot[JOB:SIGNATURE] = np.frombuffer(launch.job, np.int64, SIGNATURE - JOB)
        slot[:SHAPE] = header
        return slot.tobytes()

    def publish(self, slot: bytes, generation: int) -> None:
        """Let the front serve a call, on this thread too, whose stack Python has found enough."""
        self._system.pthread_setspecific(self._key, ctypes.c_void_p(1))
        self._publish(struct.pack("qq", 0, generation) + slot[16:])
