"""Read and write the values of `n` channels from `c` on, as one vector of float64.

The types of these arrays are known only at run time, so that one core serves them all.
"""

from bnorm.backend.native.job import FORMATS, LANES
from bnorm.backend.native.kernels.memory import (
    address_of,
    doubles,
    load,
    narrowed,
    pointer_to,
    store,
    zeros,
)
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.vectors import Job, Pointer, Vec, like

_singles, _halves, _bfloats = map(pointer_to, ("float32", "float16", "bfloat16"))
_SINGLE, _DOUBLE, _HALF, _BFLOAT = map(FORMATS.get, ("float32", "float64", "float16", "bfloat16"))


@jit
def _read(address: int, code: int, c: int, n: int, absent: float) -> Vec:
    wide = zeros(doubles(0))
    if code == _SINGLE:
        return like(load(_singles(address), c, n), wide)
    if code == _DOUBLE:
        return load(doubles(address), c, n)
    if code == _HALF:
        return like(load(_halves(address), c, n), wide)
    if code == _BFLOAT:
        return like(load(_bfloats(address), c, n), wide)
    return like(absent, wide)


@inline
def read(address: int, code: int, c: int, n: int, absent: float) -> Vec:
    """The usual case comes first and needs no call, which would spill every vector register."""
    if code == _SINGLE and n == LANES:
        return like(load(_singles(address), c, LANES), zeros(doubles(0)))
    return _read(address, code, c, n, absent)


@jit
def write(address: int, code: int, c: int, n: int, values: Vec) -> None:
    """It does nothing where the array is absent."""
    single = narrowed(_singles(0), values)
    if code == _SINGLE:
        store(_singles(address), c, n, single)
    elif code == _DOUBLE:
        store(doubles(address), c, n, values)
    elif code == _HALF:
        store(_halves(address), c, n, single)
    elif code == _BFLOAT:
        store(_bfloats(address), c, n, single)


@inline
def statistic(job: Job, row: int, c: int, n: int) -> Vec:
    return load(doubles(job.stats), row * job.channels + c, n)


@inline
def set_statistic(job: Job, row: int, c: int, n: int, values: Vec) -> None:
    store(doubles(job.stats), row * job.channels + c, n, values)


@inline
def _pick(target: Pointer, source: Pointer, index: int, step: int, n: int) -> None:
    for lane in range(n):
        target[lane] = source[index + lane * step]


@inline
def pick(job: Job, index: int, n: int, room: Pointer) -> None:
    """Copy the value of x at `index`, and those at the same place in the next channels."""
    at = address_of(room)
    if job.itemsize == 4:
        _pick(_singles(at), _singles(job.x), index, job.inner, n)
    elif job.itemsize == 2:
        _pick(_halves(at), _halves(job.x), index, job.inner, n)
    else:
        _pick(room, doubles(job.x), index, job.inner, n)
