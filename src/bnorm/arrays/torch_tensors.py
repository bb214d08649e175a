"""PyTorch tensors. This module is imported when the first tensor is seen."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from operator import add, call, ge, is_, mul
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from bnorm import settings
from bnorm.arrays import numpy_arrays, reuse
from bnorm.arrays.base import Allocator, Array, Form, Guard, Info, Library
from bnorm.errors import BadTypeError, BadValueError
from bnorm.host import pages

PLAIN = (torch.Tensor, torch.nn.Parameter)  # `signature` describes these fully, but no subclass.
# A vector below this size is made from a template, since `empty_like` is the quickest call.
_MOST_TEMPLATE = 1 << 12
_STRIDED = torch.strided
_storage, _offset = torch.Tensor.untyped_storage, torch.Tensor.storage_offset
_room = torch.UntypedStorage.nbytes
_SAME_SIZE = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}
_IN_NUMPY = (torch.float16, torch.float32, torch.float64)
_LEGACY_DEFAULT_STREAM, _THREADS_DEFAULT_STREAM = 1, 2  # as the CUDA array interface names them
INTERCEPTORS = (
    torch._C._are_functorch_transforms_active,
    torch._C._len_torch_dispatch_stack,
    torch._C._is_tracing,
)


def signature(tensor: torch.Tensor) -> Hashable:
    try:
        room = tensor.untyped_storage().nbytes()
    except NotImplementedError:  # it is sparse
        return tensor.shape, tensor.dtype, tensor.device, tensor.layout
    # A dense tensor whose storage has shrunk must not pass for one whose storage has not.
    if offset := tensor.storage_offset():
        room = min(room - int(offset) * tensor.itemsize, tensor.nbytes)
    where = tensor.is_cpu or tensor.device
    return tensor.shape, tensor.stride(), tensor.dtype, where, tensor.is_neg(), room


def span(tensor: torch.Tensor) -> int:
    """Return the bytes from a strided tensor's first value to the end of its last."""
    strides = tensor.stride()
    reach = sum(map(mul, tensor.shape, strides)) - sum(strides)
    return (reach + 1) * tensor.itemsize if tensor.numel() else 0


def _guard(tensors: Sequence[torch.Tensor], ask: Callable[[], Hashable]) -> Guard:
    """Return a test that other tensors are just like these, in a third of `signature`'s time.

    It is the compiler's own, in C++, and also covers the class, `requires_grad` and the modes.
    """
    shapes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check = guards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    answer, sizes, itemsizes = ask(), [*map(span, tensors)], [t.itemsize for t in tensors]

    @functools.lru_cache(maxsize=4)
    def ends(*offsets: int) -> list[int]:
        return [*map(add, sizes, map(mul, offsets, itemsizes))]

    def holds(*others: torch.Tensor) -> bool:
        if not check(*others) or ask() != answer:
            return False
        # A storage may have shrunk, so its room is compared.
        return all(map(ge, map(_room, map(_storage, others)), ends(*map(_offset, others))))

    return holds


def _guard_with_repeats(tensors: Sequence[torch.Tensor], ask: Callable[[], Hashable]) -> Guard:
    """The compiler's guard fails on any tensor that it is given twice, as with `residual=x`."""
    identities = [*map(id, tensors)]
    firsts = [*map(identities.index, identities)]
    is_first = [place == first for place, first in enumerate(firsts)]
    holds = _guard([*itertools.compress(tensors, is_first)], ask)
    if all(is_first):
        return holds
    return lambda *others: (
        all(map(is_, others, map(others.__getitem__, firsts)))
        and holds(*itertools.compress(others, is_first))
    )


def is_intercepted() -> bool:
    """Whether a transform, a mode or a tracer must see each operation. No public function says."""
    return any(map(call, INTERCEPTORS)) or forward_ad._current_level >= 0


def require_memory(tensor: torch.Tensor, name: str) -> None:
    """A storage can be resized under its views, as FSDP does, and a subclass need not have one."""
    if tensor.layout is not _STRIDED or tensor.is_meta or not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        room = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        room = 0
    needed = int(tensor.storage_offset()) * tensor.itemsize + span(tensor)
    if room < needed:
        raise BadValueError(
            f"{name} has no memory behind some of its values: it needs {needed} bytes, and its "
            f"storage has {room}. Was that freed or resized, or is it a wrapper subclass?"
        )


def describe(tensor: torch.Tensor, name: str) -> Info:
    sparse = tensor.layout is not _STRIDED
    if tensor.is_nested or tensor.is_mkldnn:
        raise BadTypeError("a nested or mkldnn tensor has no plain memory; pass a dense tensor")
    require_memory(tensor, name)
    strides = (0,) * tensor.dim() if sparse else tensor.stride()
    quirk = "is a lazily negated view" if tensor.is_neg() else None
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Info(
        tuple(tensor.shape), strides, dtype, str(tensor.device), TORCH, False, sparse, quirk
    )


def users_of(storage: torch.UntypedStorage) -> int:
    """Return the number of tensors that lie in the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def _advised(tensor: torch.Tensor, size: int) -> torch.Tensor:
    if settings.current().huge_pages:
        pages.advise_huge(tensor.data_ptr(), size)
    return tensor


def _new_storage(size: int) -> torch.UntypedStorage:
    return _advised(torch.empty(size, dtype=torch.uint8, device="cpu"), size).untyped_storage()


def _is_private(storage: torch.UntypedStorage, size: int) -> bool:
    """A user may have resized it, or shared it with NumPy or with another process."""
    is_as_made = storage.nbytes() == size and storage.resizable() and not storage.is_shared()
    return is_as_made and not users_of(storage)


# This is `torch.backends.cudnn.enabled`, without the Python around it.
cudnn_is_enabled = torch._C._get_cudnn_enabled


class _Torch(Library):
    raw_address = staticmethod(torch.Tensor.data_ptr)
    threads = staticmethod(torch.get_num_threads)

    def conditions(self, device: str) -> Callable[[], Hashable]:
        return self.threads if device == "cpu" else cudnn_is_enabled

    def switches(self, backend: str) -> list[str]:
        is_off = backend == "cudnn" and not cudnn_is_enabled()
        return ["switched off by torch.backends.cudnn.enabled"] if is_off else []

    def is_capturing(self, device: str) -> bool:
        return device.startswith("cuda") and torch.cuda.is_current_stream_capturing()

    def allocator(
        self, form: Form, device: str, like_x: bool = False, may_reuse: bool = True
    ) -> Allocator:
        dtype, where = getattr(torch, form.dtype), torch.device(device)
        shape, strides, _ = form
        size = math.prod(shape) * dtype.itemsize

        def reused(x: Array) -> torch.Tensor:
            storage = reuse.take(size, _new_storage, _is_private)
            # `set_` counts as a write, and `data` starts the count again.
            return torch.empty(0, dtype=dtype, device=where).set_(storage, 0, shape, strides).data

        def on_huge_pages(x: Array) -> torch.Tensor:
            return _advised(torch.empty_strided(shape, strides, dtype=dtype, device=where), size)

        if device == "cpu" and size >= pages.FROM_BYTES:
            return reused if may_reuse and size >= reuse.FROM_BYTES else on_huge_pages
        if like_x:
            return torch.empty_like
        if device == "cpu" and len(shape) == 1 and size < _MOST_TEMPLATE:
            template = torch.empty_strided(shape, strides, dtype=dtype, device=where)
            # This is `lambda x: torch.empty_like(template)`, in a form that runs no Python.
            return functools.partial(next, map(torch.empty_like, itertools.repeat(template)))
        return lambda x: torch.empty_strided(shape, strides, dtype=dtype, device=where)

    def block(self, rows: int, channels: int, device: str) -> Array:
        if device == "cpu":
            return np.empty((rows, channels))
        return torch.empty(rows, channels, dtype=torch.float64, device=device)

    def block_maker(self, rows: int, channels: int, device: str) -> Callable[[], Array]:
        like = self.block(0, 0, device)
        new = np.empty if type(like) is np.ndarray else like.new_empty
        return functools.partial(new, (rows, channels))

    def require_memory(self, array: Array, name: str) -> None:
        require_memory(array, name)

    def guard(self, arrays: Sequence[Array], ask: Callable[[], Hashable]) -> Guard | None:
        are_plain = all(type(each) in PLAIN and each.layout is _STRIDED for each in arrays)
        return _guard_with_repeats(arrays, ask) if are_plain else None

    def whole(self, block: Array) -> Array:
        return torch.from_numpy(block) if type(block) is np.ndarray else block

    def rows(self, block: Array) -> Sequence[Array]:
        return self.whole(block).unbind()

    def flat(self, array: Array) -> Array:
        if array.is_cpu:
            return numpy_arrays.flatten(self.to_numpy(array))
        return array.detach().as_strided((array.numel(),), (1,))

    def view(self, row: Array, form: Form) -> Array:
        # A copy, since a tensor cannot be made read-only and backward relies on the block.
        row = torch.from_numpy(row) if isinstance(row, np.ndarray) else row
        return row.clone().as_strided(form.shape, form.strides)

    def adopt(self, array: np.ndarray, device: str = "cpu") -> Array:
        if not array.dtype.isnative or not array.flags.aligned or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        dtype = getattr(torch, array.dtype.name, None)
        if dtype is None:
            array, dtype = array.astype(np.float64), torch.float64
        if dtype not in _IN_NUMPY and array.itemsize in _SAME_SIZE:
            array = array.view(_SAME_SIZE[array.itemsize][1])
        if array.flags.writeable:
            return torch.from_numpy(array).view(dtype).to(device)
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of a write that never comes.
            return torch.from_numpy(array).view(dtype).to(device)

    def to_numpy(self, array: Array) -> np.ndarray:
        if array.dtype in _IN_NUMPY or not array.is_floating_point():
            return np.asarray(array.numpy(force=True))
        bits = array.detach().resolve_neg().view(_SAME_SIZE[array.element_size()][0])
        name = str(array.dtype).removeprefix("torch.")
        return np.asarray(bits.numpy(force=True)).view(numpy_arrays.dtype_named(name))

    def footprint(self, array: Array) -> np.ndarray:
        shape, size = tuple(array.shape), array.element_size()
        return numpy_arrays.over_addresses(array.data_ptr(), shape, array.stride(), size)

    def copy(self, target: Array, source: Array) -> None:
        target.detach().copy_(source.detach())

    def is_writable(self, array: Array) -> bool:
        return True

    def borrow(self, array: Array) -> Array:
        if hasattr(array, "__dlpack__"):
            return torch.from_dlpack(array)
        # The interface names the stream that is still writing, and PyTorch does not wait for it.
        tensor, handle = torch.as_tensor(array), array.__cuda_array_interface__.get("stream")
        if handle == _THREADS_DEFAULT_STREAM:  # PyTorch has no object for this one.
            torch.cuda.synchronize(tensor.device)
        elif handle is not None:
            if handle == _LEGACY_DEFAULT_STREAM:
                producer = torch.cuda.default_stream(tensor.device)
            else:
                producer = torch.cuda.ExternalStream(handle, tensor.device)
            torch.cuda.current_stream(tensor.device).wait_stream(producer)
        return tensor

    def cast(self, array: Array, like: Array) -> Array:
        return array.to(like.dtype)

    def store(self, buffer: Array, values: Array, allowed: Array = None) -> None:
        # Like PyTorch, leave the version alone: a saved weight may be a view of the same memory.
        # A tracer or a transform, though, has to see the write.
        target = buffer if torch.compiler.is_compiling() or is_intercepted() else buffer.data
        target.copy_(values if allowed is None else torch.where(allowed, values, buffer))

    def on_device(self, device: str) -> Any:
        return torch.cuda.device(device) if device.startswith("cuda") else super().on_device(device)

    def stream(self, device: str) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def stream_getter(self, device: str) -> Callable[[], int]:
        if not device.startswith("cuda"):
            return int
        return functools.partial(torch._C._cuda_getCurrentRawStream, torch.device(device).index)

    def hardware(self, device: str) -> str:
        is_gpu = device.startswith("cuda")
        return torch.cuda.get_device_name(device) if is_gpu else super().hardware(device)

    def synchronize(self, device: str) -> None:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)

    def mark_written(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)


TORCH = _Torch()
