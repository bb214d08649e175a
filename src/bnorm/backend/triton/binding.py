"""Compile a kernel ahead of its calls, and launch it without Triton inspecting each argument.

`kernel[grid]` spends about 30 us on inspection, and compiles anew for each size that is 1 or a
multiple of 16. Here every size is a plain 64-bit argument.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler import ASTSource
from triton.runtime import driver

from bnorm.arrays import NUMPY, Array, Library
from bnorm.arrays.base import no_memory
from bnorm.arrays.torch_tensors import TORCH
from bnorm.backend.triton.grids import ALIGNMENT

# The compiler may fuse no operations, so that forward and backward round alike at a kink.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_POINTERS = {"float32": "*fp32", "float64": "*fp64", "float16": "*fp16", "bfloat16": "*bf16"}
_POINTERS |= {"int64": "*i64", "bool": "*i8"}
# The arguments of `CompiledKernel.run` are unpublished, and have been checked in these releases.
RUNS_DIRECTLY = (3, 6) <= tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 9)

# It takes the stream, and then the kernel's arguments up to the first that was bound.
Launch = Callable[..., None]


@functools.cache
def _compiled(
    kernel: Any,
    types: tuple[str, ...],
    constants: tuple[tuple[str, Hashable], ...],
    aligned: tuple[str, ...],
    device: int,
) -> Any:
    names = kernel.arg_names
    hints = {(names.index(name),): [["tt.divisibility", ALIGNMENT]] for name in aligned}
    source = ASTSource(kernel, dict(zip(names, types, strict=True)), dict(constants), hints)
    # Left to itself, ptxas spills in a kernel that has no tiles, to fit more of its few programs.
    registers = {} if "PLANAR" in names else {"maxnreg": 128}
    return triton.compile(source, options=_OPTIONS | registers)


class Compiler:
    """Binds kernels for one device, and turns arrays into their arguments."""

    takes_addresses = True

    def __init__(self, library: Library, device: str) -> None:
        self._library, self._device = library, device
        self._index = int(device.partition(":")[2] or 0)
        self._address = library.raw_address

    @functools.cached_property
    def _current_device(self) -> Callable[[], int]:
        return driver.active.get_current_device

    @functools.cached_property
    def stream(self) -> Callable[[], int]:
        """Return a function that gives the caller's current stream."""
        if self._library is TORCH:
            return functools.partial(driver.active.get_current_stream, self._index)
        return functools.partial(self._library.stream, self._device)

    def at(self, array: Array) -> Any:
        if array is None:
            return None
        return (NUMPY.address if type(array) is np.ndarray else self._address)(array) or no_memory()

    def unused(self, other: Any) -> Any:
        """Return a value for a pointer that the kernel is told not to follow."""
        return 0

    def is_aligned(self, *tensors: Any) -> bool:
        return not functools.reduce(operator.or_, filter(None, tensors), 0) % ALIGNMENT

    def is_current(self) -> bool:
        return self._current_device() == self._index

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        """Triton asks PyTorch which device is in use, whoever owns the arrays."""
        return TORCH.on_device(self._device)

    def bind(
        self,
        kernel: Any,
        programs: int,
        arrays: Mapping[str, str | None],
        aligned: tuple[str, ...],
        bound: Mapping[str, Any],
    ) -> Launch:
        """`arrays` has each one's type, and `bound` the last arguments. Any other is an integer."""
        types, constants = [], []
        for name in kernel.arg_names:
            if name.isupper() or (name in arrays and arrays[name] is None):
                types.append("constexpr")
                constants.append((name, bound.get(name)))
            elif name in arrays:
                types.append(_POINTERS[str(arrays[name])])
            else:
                types.append("fp32" if type(bound.get(name)) is float else "i64")
        aligned = tuple(name for name in aligned if name in kernel.arg_names and arrays[name])
        rest = tuple(bound[name] for name in kernel.arg_names if name in bound)
        with self.made_current():
            compiled = _compiled(kernel, tuple(types), tuple(constants), aligned, self._index)
            runner = compiled[programs, 1, 1]  # this also loads it
        if not RUNS_DIRECTLY:
            return lambda stream, *given: runner(*given, *rest, stream=stream)
        run, loaded = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
        return lambda stream, *given: run(programs, 1, 1, stream, *loaded, *given, *rest)


class Interpreter(Compiler):
    """The same under `TRITON_INTERPRET=1`, which takes tensors, and takes them on the CPU too."""

    takes_addresses = False

    def at(self, array: Array) -> Any:
        if array is None:
            return None
        if isinstance(array, torch.Tensor):
            return array.data if array.data_ptr() else no_memory()
        return TORCH.adopt(array) if type(array) is np.ndarray else torch.from_dlpack(array)

    def unused(self, other: Any) -> Any:
        return other

    def is_aligned(self, *tensors: Any) -> bool:
        return super().is_aligned(*(t.data_ptr() for t in tensors if t is not None))

    def is_current(self) -> bool:
        return True

    @functools.cached_property
    def stream(self) -> Callable[[], int]:
        return lambda: 0

    def bind(
        self,
        kernel: Any,
        programs: int,
        arrays: Mapping[str, str | None],
        aligned: tuple[str, ...],
        bound: Mapping[str, Any],
    ) -> Launch:
        rest = [bound[name] for name in kernel.arg_names if name in bound]

        @np.errstate(all="ignore")
        def launch(stream: int, *given: Any) -> None:
            kernel[(programs,)](*given, *rest)

        return launch
