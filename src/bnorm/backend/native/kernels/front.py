"""The code of the front, which `native/front` describes. It uses PyTorch's stable C interface.

A boxed kernel is given a stack of words, owns all that is on it, and leaves its results there:

    forward:   x, weight?, bias?, mean?, var?, training, momentum, eps
    backward:  dy, x, weight?, mean?, var?, saved_mean?, saved_invstd?, training, eps, mask

A tensor is a handle. An optional one (?) is 0, or a cell with a handle, whose tensor may itself be
undefined. A function of the interface returns 0 unless it fails.
"""

from typing import TypeAlias

from bnorm.backend.native import front
from bnorm.backend.native.front import (
    JOB,
    MOST_RANK,
    MOST_TENSORS,
    MOST_WORDS,
    SHAPE,
    SIGNATURE,
    SLOT,
    SLOTS,
    STRIDES,
    WAYS,
)
from bnorm.backend.native.job import LANES, RECORD
from bnorm.backend.native.kernels.atomics import as_int, call_address, fence, fetch_add, peek
from bnorm.backend.native.kernels.channels import read, set_statistic, statistic, write
from bnorm.backend.native.kernels.memory import (
    address_of,
    advance,
    doubles,
    integers,
    record_at,
    stack,
)
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.vectors import Job, Pointer, if_below, like, sqrt
from bnorm.definition.statistics import BIAS, INVSTD, MEAN, ROWS, VAR, WEIGHT

State: TypeAlias = Job
Header: TypeAlias = Job
_header_at, _job_at = record_at(front.HEADER), record_at(RECORD)
_JOB_WORDS = SIGNATURE - JOB
_MOST_ARGUMENTS = 11
_DATA_WORDS = 2 * MOST_TENSORS  # each tensor's handle or address, and then its last index
# The bits of a signature's first word. Those of the three gradients that are wanted follow.
_BACKWARD, _TRAINING = 1, 2


@inline
def _at(words: Pointer, index: int) -> int:
    return address_of(advance(words, index))


@inline
def _tensors(flags: int) -> tuple[int, int]:
    """Return how many arguments are plain tensors, and how many are tensors of either kind."""
    return (2, 7) if flags & _BACKWARD else (1, 5)


@jit
def _ask(function: int, tensor: int) -> int:
    """Return what one of the interface's getters says of a tensor, or 0 if it fails."""
    answer = stack(integers(0), 1)
    answer[0] = 0
    call_address(function, (tensor, address_of(answer)))
    return answer[0]


@jit
def _flags(s: State, arguments: Pointer, is_backward: bool) -> int:
    if not is_backward:
        return _TRAINING * (arguments[5] & 1)
    flags, item = _BACKWARD + _TRAINING * (arguments[7] & 1), stack(integers(0), 1)
    for index in range(3):
        item[0] = 0
        call_address(s.list_item, (arguments[9], index, address_of(item)))
        flags += (item[0] & 1) << (2 + index)
    return flags


@jit
def _sign(s: State, arguments: Pointer, flags: int, words: Pointer, data: Pointer) -> int:
    """Write the signature and return its length, or 0. `data` gets each tensor that has values."""
    plain, tensors = _tensors(flags)
    words[0], words[1], words[2] = flags, 0, arguments[8 if flags & _BACKWARD else 7]
    call_address(s.thread_count, (_at(words, 1),))
    count = 3
    for index in range(tensors):
        tensor, data[index] = arguments[index], 0
        if tensor and index >= plain:
            tensor = integers(tensor)[0]
        if not (tensor and _ask(s.is_defined, tensor)):
            words[count], count = -1, count + 1
            continue
        rank = _ask(s.rank_of, tensor)
        if rank > MOST_RANK or count + 2 + 2 * rank + tensors > MOST_WORDS:
            return 0
        words[count], words[count + 1], count = _ask(s.dtype_of, tensor), rank, count + 2
        sizes, strides = integers(_ask(s.sizes_of, tensor)), integers(_ask(s.strides_of, tensor))
        last, is_empty = 0, False
        for axis in range(rank):
            words[count + axis], words[count + rank + axis] = sizes[axis], strides[axis]
            last += (sizes[axis] - 1) * strides[axis]
            is_empty |= sizes[axis] == 0
        count += 2 * rank
        data[index], data[MOST_TENSORS + index] = 0 if is_empty else tensor, last
    return count


@jit
def _locate(s: State, flags: int, data: Pointer) -> bool:
    """Replace each handle by the address of its values, unless a storage has shrunk."""
    for index in range(_tensors(flags)[1]):
        tensor = data[index]
        if tensor:
            # Asking to write would copy a lazy clone.
            is_written = flags == _TRAINING and index >= 3
            data[index] = _ask(s.data_to_write if is_written else s.data_to_read, tensor)
            last = _ask(s.offset_of, tensor) + data[MOST_TENSORS + index]
            if data[index] == 0 or last >= _ask(s.room_of, tensor):
                return False
    return True


@inline
def _first_slot(words: Pointer, count: int) -> int:
    mixed = 0
    for index in range(count):
        mixed = (mixed + words[index]) * 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29
    return mixed & (SLOTS - 1)


@inline
def _slot(s: State, first: int, way: int) -> Pointer:
    return advance(integers(s.table), ((first + way) & (SLOTS - 1)) * SLOT)


@jit
def _holds(slot: Pointer, words: Pointer, count: int) -> bool:
    differences = _header_at(address_of(slot)).words ^ count
    for index in range(count):
        differences |= slot[SIGNATURE + index] ^ words[index]
    return differences == 0


@jit
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@jit
def _find(s: State, words: Pointer, count: int, found: Pointer) -> bool:
    """Copy the call's slot, so that no lock is held, and a slot may be replaced at any time."""
    first, generation = _first_slot(words, count), peek(integers(s.generation), 0)
    for way in range(WAYS):
        slot = _slot(s, first, way)
        version = peek(slot, 0)
        if version & 1 == 0 and slot[1] == generation and _holds(slot, words, count):
            _copy(found, slot, SIGNATURE)
            fence()
            return peek(slot, 0) == version
    return False


@jit
def _publish(s: State, new: Pointer) -> int:
    """Replace the same call, or else a stale one, or else the one that was replaced least often."""
    words, count = advance(new, SIGNATURE), _header_at(address_of(new)).words
    first = _first_slot(words, count)
    chosen, least = 0, 1 << 62
    for way in range(WAYS):
        slot = _slot(s, first, way)
        worth = -2 if _holds(slot, words, count) else -1 if slot[1] != new[1] else slot[0]
        if worth < least:
            chosen, least = way, worth
    slot = _slot(s, first, chosen)
    fetch_add(slot, 0, 1)
    fence()
    _copy(advance(slot, 1), advance(new, 1), SLOT - 1)
    fetch_add(slot, 0, 1)
    return 0


@jit
def _release(s: State, arguments: Pointer, flags: int) -> None:
    plain, tensors = _tensors(flags)
    for index in range(tensors):
        if index < plain:
            call_address(s.delete_tensor, (arguments[index],))
        elif arguments[index]:
            call_address(s.delete_tensor, (integers(arguments[index])[0],))
            call_address(s.delete_cell, (arguments[index],))
    if flags & _BACKWARD:
        call_address(s.delete_list, (arguments[9],))


@jit
def _new(function: int) -> int:
    made = stack(integers(0), 1)
    made[0] = 0
    call_address(function, (address_of(made),))
    return made[0]


@jit
def _new_tensor(s: State, rank: int, shape: int, strides: int, dtype: int) -> int:
    made = stack(integers(0), 1)
    made[0] = 0
    call_address(s.new_tensor, (rank, shape, strides, dtype, s.cpu, 0, address_of(made)))
    return made[0]


@jit
def _allocate(s: State, found: Pointer, flags: int, channels: int, results: Pointer) -> bool:
    """Make the three results. One that is not wanted is undefined."""
    header, vector = _header_at(address_of(found)), stack(integers(0), 2)
    vector[0], vector[1] = channels if flags & (_BACKWARD | _TRAINING) else 0, 1
    is_whole = True
    for index in range(3):
        if flags & _BACKWARD and not flags >> (2 + index) & 1:
            results[index] = _new(s.new_undefined)
        elif index == 0:
            shape, strides = _at(found, SHAPE), _at(found, STRIDES)
            results[index] = _new_tensor(s, header.rank, shape, strides, header.dtype)
        else:
            results[index] = _new_tensor(s, 1, _at(vector, 0), _at(vector, 1), header.vector_dtype)
        is_whole &= results[index] != 0
    for index in range(0 if is_whole else 3):
        call_address(s.delete_tensor, (results[index],))
    return is_whole


@jit
def _restore(job: Job, code: int, weight: int, mean: int, spread: int) -> None:
    """As `statistics.restore`, or `statistics.fill` if the statistics are frozen."""
    for c in range(0, job.channels, LANES):
        n = smaller(job.channels - c, LANES)
        var = invstd = read(spread, code, c, n, 1.0)
        if job.frozen:
            invstd = 1 / sqrt(var + job.eps)
        else:
            var = 1 / (invstd * invstd) - job.eps
            var = if_below(4 * job.slack * job.eps, var, var, 0)
        set_statistic(job, MEAN, c, n, read(mean, code, c, n, 0.0))
        set_statistic(job, VAR, c, n, var)
        set_statistic(job, INVSTD, c, n, invstd)
        set_statistic(job, WEIGHT, c, n, read(weight, code if weight else 0, c, n, 1.0))
        set_statistic(job, BIAS, c, n, like(0.0, var))


@inline
def _overlaps(header: Header, data: Pointer) -> bool:
    """Whether the update would write over another argument, where the order of writes shows."""
    size, is_found = header.vector_nbytes, False
    for written in range(3, 5 if data[3] else 3):
        for other in range(written):
            length = header.nbytes if other == 0 else size
            is_found |= data[other] != 0 and -size < data[written] - data[other] < length
    return is_found


@jit
def _compute(s: State, arguments: Pointer, flags: int, found: Pointer, data: Pointer) -> bool:
    """Serve the call, unless there is too little memory."""
    header, results = _header_at(address_of(found)), stack(integers(0), 3)
    channels = _job_at(_at(found, JOB)).channels
    words = _JOB_WORDS + header.scratch
    memory = call_address(s.calloc, (words + (ROWS * channels if flags else 0), 8))
    if memory == 0 or not _allocate(s, found, flags, channels, results):
        call_address(s.free, (memory,))
        return False
    _copy(integers(memory), advance(found, JOB), _JOB_WORDS)
    job, code = _job_at(memory), header.vector_format
    job.stats = memory + 8 * words if flags else 0
    is_backward = flags & _BACKWARD != 0
    # The interface takes microseconds to fail for a tensor that is undefined.
    wanted = flags >> 2 if is_backward else 7 if flags else 1
    job.out = _ask(s.data_to_write, results[0]) if wanted & 1 else 0
    second = _ask(s.data_to_write, results[1]) if wanted & 2 else 0
    third = _ask(s.data_to_write, results[2]) if wanted & 4 else 0
    if header.wants_huge_pages and job.out:
        head = -job.out & (s.page - 1)
        call_address(s.madvise, (job.out + head, header.nbytes - head, s.huge_advice))
    if is_backward:
        job.dy, job.x, job.weight, job.bias = data[0], data[1], second, third
        saved = 3 if job.frozen else 5
        _restore(job, code, data[2], data[saved], data[saved + 1])
    else:
        job.x, job.weight, job.bias, job.mean, job.var = data[0], data[1], data[2], data[3], data[4]
        job.factor = doubles(address_of(arguments))[6]
    if header.fork:
        call_address(header.fork, (header.core, memory, header.threads, 0))
    else:
        call_address(header.core, (memory,))
    for c in range(0, channels if flags == _TRAINING else 0, LANES):
        n = smaller(channels - c, LANES)
        write(second, code, c, n, statistic(job, MEAN, c, n))
        write(third, code, c, n, statistic(job, INVSTD, c, n))
    call_address(s.free, (memory,))
    _release(s, arguments, flags)
    _copy(arguments, results, 3)
    return True


@jit
def _leave(s: State, arguments: Pointer, flags: int) -> int:
    """Reach PyTorch's own kernel through an operator that shares it. Return its error, or 0.

    That operator takes some optional tensors as plain ones, and its backward one more tensor.
    """
    given, is_backward = stack(integers(0), _MOST_ARGUMENTS), flags & _BACKWARD != 0
    _copy(given, arguments, 10 if is_backward else 8)
    for index in range(2 if is_backward else 3, 3 if is_backward else 5):
        cell = given[index]
        if cell:
            given[index] = integers(cell)[0]
            call_address(s.delete_cell, (cell,))
        else:
            given[index] = _new(s.new_undefined)
    if is_backward:
        given[10] = _new(s.new_undefined)
    name = s.stock_backward if is_backward else s.stock
    if as_int(call_address(s.call, (name, s.no_name, address_of(given), s.version))):
        return call_address(s.message, (0,))
    _copy(arguments, given, 3)
    return 0


@jit
def _ask_python(s: State, arguments: Pointer, flags: int) -> int:
    """Give the general path new handles, so that the call can still be left to PyTorch."""
    given, (plain, tensors) = stack(integers(0), _MOST_ARGUMENTS), _tensors(flags)
    _copy(given, arguments, 10 if flags & _BACKWARD else 8)
    given[9] = flags >> 2  # Its operator takes the mask as bits.
    for index in range(tensors):
        if index < plain:
            given[index] = _ask(s.new_handle, arguments[index])
        elif arguments[index]:
            given[index] = _new(s.new_cell)
            integers(given[index])[0] = _ask(s.new_handle, integers(arguments[index])[0])
    name = s.general_backward if flags & _BACKWARD else s.general
    if as_int(call_address(s.call, (name, s.no_name, address_of(given), s.version))):
        return call_address(s.message, (0,))
    if given[0] == front.SERVED:
        _release(s, arguments, flags)
        _copy(arguments, advance(given, 1), 3)
        return 0
    for index in range(1, 4):
        call_address(s.delete_tensor, (given[index],))
    if given[0] == front.INTERRUPTED and flags == _TRAINING:
        doubles(address_of(arguments))[6] = 0.0  # The statistics may have moved already.
    return _leave(s, arguments, flags)


@jit
def _boxed(s: State, arguments: Pointer, is_backward: bool) -> int:
    if not integers(s.is_on)[0]:
        return _leave(s, arguments, _BACKWARD if is_backward else 0)
    flags = _flags(s, arguments, is_backward)
    if not integers(s.open_blocks)[0] and call_address(s.pthread_getspecific, (s.thread_key,)):
        words, data = stack(integers(0), MOST_WORDS), stack(integers(0), _DATA_WORDS)
        found = stack(integers(0), SIGNATURE)
        header, count = _header_at(address_of(found)), _sign(s, arguments, flags, words, data)
        if count and _find(s, words, count, found):
            if header.core == 0:
                fetch_add(integers(header.counter), 0, 1)
                return _leave(s, arguments, flags)
            is_safe = _locate(s, flags, data) and not (
                flags == _TRAINING and _overlaps(header, data)
            )
            if is_safe and _compute(s, arguments, flags, found, data):
                fetch_add(integers(header.counter), 0, 1)
                return 0
    return _ask_python(s, arguments, flags)


@jit
def _catch(s: State, function: int, arguments: int) -> int:
    """Call the general path as a builtin of Python's, and let no exception into the C interface.

    That would turn it into a `RuntimeError`. A `try` in Python would not do, since an interrupt is
    usually raised as a function starts. `recover` is given the exception, and returns a builtin
    that has it raised once Python runs again, which is after the operator has ended.
    """
    result = call_address(s.PyObject_CallObject, (function, arguments))
    if result:
        return result
    error = stack(integers(0), 3)
    parts = _at(error, 0), _at(error, 1), _at(error, 2)
    call_address(s.PyErr_Fetch, parts)
    call_address(s.PyErr_NormalizeException, parts)
    send = call_address(s.PyObject_Vectorcall, (s.recover, _at(error, 1), 1, 0))
    for index in range(3):
        call_address(s.Py_DecRef, (error[index],))
    if send == 0:
        return 0
    result = call_address(s.PyObject_CallObject, (send, 0))
    call_address(s.Py_DecRef, (send,))
    if result == 0:
        return 0
    call_address(s.Py_DecRef, (result,))
    call_address(s.Py_IncRef, (s.interrupted,))
    return s.interrupted


@jit
def run(s: State, entry: int, first: int, second: int) -> int:
    if entry == front.BOXED:
        return _boxed(s, integers(first), second == 10)
    return _publish(s, integers(first)) if entry == front.PUBLISH else _catch(s, first, second)
