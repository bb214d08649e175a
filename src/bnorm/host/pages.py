"""Ask the system for huge pages. The first write to 2 MB is then one fault instead of 512."""

import ctypes
import mmap

# NumPy gives its own arrays the same advice from this size.
FROM_BYTES = 4 << 20
SIZE = mmap.PAGESIZE
ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
if ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advise_huge(address: int, size: int) -> None:
    """Ask for huge pages for a large block. If the system refuses, nothing is lost."""
    if ADVICE is not None and size >= FROM_BYTES:
        head = -address % SIZE
        _madvise(address + head, size - head, ADVICE)
