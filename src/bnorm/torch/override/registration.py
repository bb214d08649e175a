"""Register the kernels with PyTorch: the front where it works, and otherwise the general path."""

import ctypes
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from bnorm import settings
from bnorm.call import ahead
from bnorm.call.ahead import front as machine
from bnorm.dispatch import cache, health
from bnorm.errors import UnsupportedError
from bnorm.host import process
from bnorm.torch import internals
from bnorm.torch.override import general, tally
from bnorm.torch.override.calls import Results

Value = TypeVar("Value")

_NAMES = ("native_batch_norm", "native_batch_norm_backward")
# These share PyTorch's kernels with the two above, and are not overridden.
_STOCK = ("aten::_native_batch_norm_legit", "aten::batch_norm_backward")

_lock = process.Lock()
is_registered = False
without_front: str | None = None  # It is the reason why the general path serves alone, if it does.


def _forever(value: Value) -> Value:
    """PyTorch may call a kernel until the process ends, even while Python is shutting down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _forward(*arguments: Any) -> Results | None:
    *tensors, training, momentum, eps = arguments
    return general.serve(tensors, training, momentum, eps, None)


def _backward(*arguments: Any) -> Results | None:
    *tensors, training, eps, mask = arguments
    bits = mask if type(mask) is int else mask[0] | mask[1] << 1 | mask[2] << 2
    return general.serve(tensors, training, 0.0, eps, bits)


def _alone(serve: Callable[..., Results | None], name: str) -> Callable[..., Results]:
    """Return the general path as a whole kernel."""
    stock = internals.cpu_kernel(name)

    @internals.never_compile
    def kernel(*arguments: object) -> Results:
        return (general.is_on.value and serve(*arguments)) or stock(*arguments)

    return kernel


def _answer(status: int, results: Results = (None, None, None)) -> tuple[object, ...]:
    return status, *results, status


def _behind_front(serve: Callable[..., Results | None]) -> Callable[..., tuple[object, ...]]:
    @internals.never_compile
    def kernel(*arguments: object) -> tuple[object, ...]:
        results = serve(*arguments)
        return _answer(machine.SERVED, results) if results else _answer(machine.LEFT)

    return kernel


class _Pending(list[BaseException]):
    """Python's main thread tests this object's truth as a pending call, and so raises."""

    @internals.never_compile
    def __bool__(self) -> NoReturn:
        raise self.pop(0)


_pending = _forever(_Pending())


@internals.never_compile
def _recover(error: BaseException) -> Callable[[], object]:
    """Return a builtin that has this thread raise the error, as soon as it runs Python again."""
    api = ctypes.pythonapi
    if threading.current_thread() is threading.main_thread():
        _pending.append(error)
        return functools.partial(
            api.Py_AddPendingCall, api.PyObject_IsTrue, ctypes.py_object(_pending)
        )
    # Another thread can only be sent a class, so this one gives the error as its instance.
    kind = type(type(error).__name__, (type(error),), {"__new__": lambda *given: error})
    thread = ctypes.c_ulong(threading.get_ident())
    return functools.partial(api.PyThreadState_SetAsyncExc, thread, ctypes.py_object(kind))


def _schema(name: str, new_name: str) -> str:
    schema = internals.schema(name)
    return new_name + schema[schema.index("(") :]


def _self_test(front: machine.Front) -> None:
    """Run the front as an operator of our own, and compare it with the general path.

    On one row, neither side starts OpenMP's threads, which would endanger a later fork.
    """
    forward, backward = (getattr(torch.ops.bnorm, f"front_{name}") for name in _NAMES)
    x = torch.tensor([[[1, 4, 9, -3]]], dtype=torch.float32, device="cpu")

    def step(eps: float, test: Callable[..., Results | None], test_backward: Any) -> list[Any]:
        weight, mean, var = (x.new_full((1,), value) for value in (2, 3, 5))
        y, *saved = test(x, weight, None, mean, var, True, 0.5, eps) or (None,)
        grads = test_backward(
            x.flip(2), x, weight, mean, var, *saved, True, eps, [True, False, True]
        )
        return [each if each is None else each.tolist() for each in (y, *saved, mean, var, *grads)]

    def publishing(*arguments: Any) -> Results | None:
        is_forward = len(arguments) == 8
        tensors, mask = (arguments[:5], None) if is_forward else (arguments[:7], 0b101)
        eps = arguments[-1 if is_forward else -2]
        known = general.Known(tensors, True, eps, mask)
        published.append(functools.partial(known.publish, front, tensors))
        return known.call(tensors, 0.5) if known.call else stock[not is_forward](*arguments)

    stock, published = [internals.cpu_kernel(name) for name in _NAMES], list[Any]()
    # An eps of 0 is left to PyTorch.
    wanted = [step(eps, publishing, publishing) for eps in (1.0, 0.0)]
    for publish in published:
        publish(cache.generation.value)
    if [step(eps, forward, backward) for eps in (1.0, 0.0)] != wanted or tally.in_python:
        raise UnsupportedError("it failed its self-test")


def _working_front() -> machine.Front:
    ahead.require_front(torch.__version__)
    names = *(f"bnorm::general_{name}" for name in _NAMES), *_STOCK
    texts = (ctypes.addressof(_forever(ctypes.create_string_buffer(n.encode()))) for n in names)
    interrupted = _forever(_answer(machine.INTERRUPTED))
    flags = general.is_on, settings.open_blocks, cache.generation
    addresses = map(ctypes.addressof, map(_forever, flags))
    shared = machine.Shared._make((*addresses, *texts, id(_forever(_recover)), id(interrupted)))
    # The self-test runs whatever the switch is, and whichever `config` is open.
    yes, no = _forever(ctypes.c_int64(1)), _forever(ctypes.c_int64(0))
    for_test = shared._replace(is_on=ctypes.addressof(yes), open_blocks=ctypes.addressof(no))
    front = machine.Front(internals.c_interface(), for_test)

    library = _forever(internals.lasting_library("FRAGMENT", "bnorm"))
    for name, serve in zip(_NAMES, (_forward, _backward), strict=True):
        library.define(_schema(name, f"front_{name}"), "")
        schema = _schema(name, f"general_{name}").replace("bool[3]", "int")
        library.define(f"{schema.partition(' -> ')[0]} -> {machine.GENERAL_RETURNS}", "")
        library.impl(f"general_{name}", "CPU", front.catching(_behind_front(serve)))
    front.register("bnorm", [f"front_{name}" for name in _NAMES])

    was_quiet, settings.log.disabled = settings.log.disabled, True
    try:
        plain = settings.Settings(prefer=("native",))._asdict()
        with settings.changed(**plain), internals.below_everything():
            _self_test(front)
    finally:
        settings.log.disabled = was_quiet
        tally.clear()
        cache.clear()
    front.share(shared)
    return front


def _override() -> None:
    if general.front is not None:
        general.front.register("aten", _NAMES)
        return
    library = _forever(internals.lasting_library("IMPL", "aten"))
    for name, serve in zip(_NAMES, (_forward, _backward), strict=True):
        library.impl(name, "CPU", _alone(serve, name))


def register() -> None:
    global is_registered, without_front
    with _lock:
        if is_registered:
            return
        try:
            general.front, without_front = general.front or _working_front(), None
        except Exception as error:
            if health.is_out_of_memory(error):
                raise
            settings.log.debug("the front is not available", exc_info=error)
            without_front = str(error).strip().partition("\n")[0] or type(error).__name__
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
            internals.with_python_warnings(_override)
        is_registered = True
