"""The little of CuPy that bnorm uses, on host memory. It records the current device and stream."""

from types import SimpleNamespace

import numpy as np

state = SimpleNamespace(devices=[], stream=0, reads=0, is_capturing=False)


class Device:
    def __init__(self, id):
        self.id = id

    def __enter__(self):
        state.devices.append(self.id)

    def __exit__(self, *error):
        state.devices.pop()

    def synchronize(self):
        state.reads += 1


class ndarray(np.ndarray):
    def __array_finalize__(self, source):
        self._device = getattr(source, "_device", current_device())

    @property
    def device(self):
        return Device(self._device)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def __float__(self):
        state.reads += 1
        return super().__float__()


def current_device():
    return state.devices[-1] if state.devices else 0


def empty(shape, dtype):
    """Full of NaN, so that reading memory that was never written shows."""
    return np.full(shape, np.nan, dtype).view(ndarray)


def asarray(array):
    if hasattr(array, "__cuda_array_interface__"):
        return np.asarray(SimpleNamespace(__array_interface__=array.__cuda_array_interface__)).view(
            ndarray
        )
    return np.array(array).view(ndarray)


def from_dlpack(array):
    return np.from_dlpack(array).view(ndarray)


def asnumpy(array, order="K"):
    assert not state.is_capturing
    state.reads += 1
    return np.array(array.view(np.ndarray), order=order)


cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda device: SimpleNamespace(
        ptr=state.stream, is_capturing=lambda: state.is_capturing
    ),
    runtime=SimpleNamespace(getDeviceProperties=lambda device: {"name": b"A double"}),
)
