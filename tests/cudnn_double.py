"""cuDNN's documented contract on host memory, behind real C function pointers.

It is written from NVIDIA's header and guide, not from bnorm's binding. It rejects what cuDNN is
documented or reported to reject.
"""

import collections
import ctypes
import itertools
from ctypes import c_double, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import fake_cupy
import numpy as np

KINDS = {"p": c_void_p, "i": c_int, "d": c_double}
PROTOTYPES = {
    "GetVersion": "",
    "GetErrorString": "i",
    "Create": "p",
    "Destroy": "p",
    "SetStream": "pp",
    "CreateTensorDescriptor": "p",
    "DestroyTensorDescriptor": "p",
    "SetTensor4dDescriptor": "p ii iiii",
    "DeriveBNTensorDescriptor": "ppi",
    "BatchNormalizationForwardInference": "pi pp pppp p pppp d",
    "BatchNormalizationForwardTraining": "pi pp pppp p pp d pp d pp",
    "BatchNormalizationBackward": "pi pppp pppppp p ppp d pp",
}
DTYPES = {0: np.float32, 1: np.float64, 2: np.float16}
BAD_PARAM, NOT_SUPPORTED, EXECUTION_FAILED = 2000, 3000, 5000


class StatusError(Exception):
    pass


def require(condition, status=BAD_PARAM):
    if not condition:
        raise StatusError(status)


def view(descriptor, address):
    require(address)
    n, c, h, w = descriptor.dims
    size = n * c * h * w * np.dtype(descriptor.dtype).itemsize
    flat = np.frombuffer((ctypes.c_char * size).from_address(address), descriptor.dtype)
    return (
        flat.reshape(n, h, w, c).transpose(0, 3, 1, 2)
        if descriptor.nhwc
        else flat.reshape(n, c, h, w)
    )


def blend(target, result, alpha, beta):
    kind = c_double if target.dtype == np.float64 else ctypes.c_float
    alpha, beta = (kind.from_address(scalar).value for scalar in (alpha, beta))
    target[...] = alpha * result + (beta * target.astype(np.float64) if beta else 0)


class Double:
    def __init__(self, version):
        self.version, self.calls, self.launches = version, collections.Counter(), []
        self.objects, self.failure = {}, None
        self._ids, self._text = itertools.count(1), ctypes.create_string_buffer(64)

    def __getitem__(self, symbol):
        name = symbol.removeprefix("cudnn")

        def function(*arguments):
            self.calls[name] += 1
            try:
                require(not (self.failure and name.startswith("Batch")), self.failure)
                with np.errstate(all="ignore"):
                    return getattr(self, name)(*arguments) or 0
            except StatusError as error:
                return error.args[0]
            except Exception:
                return EXECUTION_FAILED

        result = c_size_t if name.startswith("Get") else c_int
        return ctypes.CFUNCTYPE(result, *(KINDS[k] for k in PROTOTYPES[name].replace(" ", "")))(
            function
        )

    def _new(self, out, **fields):
        key = c_void_p.from_address(out).value = next(self._ids)
        self.objects[key] = SimpleNamespace(**fields)

    def GetVersion(self):
        return self.version

    def GetErrorString(self, status):
        self._text.value = f"CUDNN_STATUS {status}".encode()
        return ctypes.addressof(self._text)

    def Create(self, out):
        self._new(out, stream=0, device=fake_cupy.current_device())

    def CreateTensorDescriptor(self, out):
        self._new(out)

    def Destroy(self, key):
        del self.objects[key]

    DestroyTensorDescriptor = Destroy

    def SetStream(self, handle, stream):
        self.objects[handle].stream = stream or 0

    def SetTensor4dDescriptor(self, key, order, dtype, *dims):
        require(order in (0, 1) and dtype in DTYPES and min(dims) > 0)
        require(np.prod(dims) < 2**31, NOT_SUPPORTED)
        vars(self.objects[key]).update(nhwc=order == 1, dtype=DTYPES[dtype], dims=dims)

    @staticmethod
    def _derived(tensor, mode):
        require(mode in (0, 1))
        dims = (1, *tensor.dims[1:]) if mode == 0 else (1, tensor.dims[1], 1, 1)
        return {"nhwc": tensor.nhwc, "dims": dims, "dtype": np.promote_types(tensor.dtype, "f4")}

    def DeriveBNTensorDescriptor(self, key, tensor, mode):
        vars(self.objects[key]).update(self._derived(self.objects[tensor], mode))

    def _begin(self, handle, mode, tensors, per_channel, eps, most):
        handle, per_channel = self.objects[handle], self.objects[per_channel]
        first, *others = descriptors = [self.objects[key] for key in tensors[::2]]
        require(handle.device == fake_cupy.current_device())
        require(
            all(other == first for other in others)
            and vars(per_channel) == self._derived(first, mode)
        )
        require(eps >= (1e-5 if self.version < 7500 else 0))
        require(first.dims[0] <= most, NOT_SUPPORTED)
        self.launches.append(
            SimpleNamespace(**vars(handle) | vars(first), mode=mode, eps=eps, x=tensors[1])
        )
        axes = (0,) if mode == 0 else (0, 2, 3)

        def mean(values):
            return values.mean(axes, keepdims=True, dtype=np.float64)

        return (
            *map(view, descriptors, tensors[1::2]),
            lambda address: view(per_channel, address),
            mean,
        )

    def BatchNormalizationForwardInference(self, handle, mode, alpha, beta, *rest):
        x, y, vector, _ = self._begin(handle, mode, rest[:4], rest[4], rest[-1], 65535)
        scale, bias, mean, var = (vector(address).astype(np.float64) for address in rest[5:9])
        blend(y, (x - mean) / np.sqrt(var + rest[-1]) * scale + bias, alpha, beta)

    def BatchNormalizationForwardTraining(self, handle, mode, alpha, beta, *rest):
        scale, bias, factor, running_mean, running_var, eps, saved_mean, saved_invstd = rest[5:]
        x, y, vector, average = self._begin(handle, mode, rest[:4], rest[4], eps, 880801)
        require(bool(running_mean) == bool(running_var) and bool(saved_mean) == bool(saved_invstd))
        mean = average(x)
        var, count = average((x - mean) ** 2), np.float64(x.size / mean.size)
        blend(y, (x - mean) / np.sqrt(var + eps) * vector(scale) + vector(bias), alpha, beta)
        # The old values are read even when the factor is 1.
        for address, batch in (running_mean, mean), (running_var, var * count / (count - 1)):
            if address:
                vector(address)[...] = (1 - factor) * vector(address) + factor * batch
        if saved_mean:
            vector(saved_mean)[...], vector(saved_invstd)[...] = mean, (var + eps) ** -0.5

    def BatchNormalizationBackward(self, handle, mode, alpha, beta, alpha_param, beta_param, *rest):
        scale, dscale, dbias, eps, saved_mean, saved_invstd = rest[7:]
        x, dy, dx, vector, average = self._begin(handle, mode, rest[:6], rest[6], eps, 880801)
        require(bool(saved_mean) == bool(saved_invstd))
        mean = vector(saved_mean).astype(np.float64) if saved_mean else average(x)
        invstd = vector(saved_invstd) if saved_mean else (average((x - mean) ** 2) + eps) ** -0.5
        xhat, count = (x - mean) * invstd, x.size / mean.size
        mean_dy, mean_product = average(dy), average(dy * xhat)
        blend(dx, vector(scale) * invstd * (dy - mean_dy - xhat * mean_product), alpha, beta)
        blend(vector(dscale), mean_product * count, alpha_param, beta_param)
        blend(vector(dbias), mean_dy * count, alpha_param, beta_param)
