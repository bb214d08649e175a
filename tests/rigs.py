"""A rig runs NumPy test data on one back end, wherever that back end keeps its arrays."""

from types import SimpleNamespace

import fake_cupy
import numpy as np
import pytest
import scipy.sparse
from oracle import BF16, DTYPES, name_of

import bnorm
from bnorm.backend import registry
from bnorm.definition.activations import TABLE


class Rig:
    def __init__(self, backend, exact=True, most_values=np.inf, fixtures=()):
        self.backend = backend
        self.exact = exact  # held to the tolerances on hard input too
        self.most_values, self.fixtures = most_values, fixtures

    def put(self, array):
        return array

    def put_x(self, array):
        return self.put(array)

    def get(self, array):
        return array

    def declines(self, dtype=np.float32, activation=None, residual=False):
        """By the back end's own table. oneDNN's half types also depend on the processor."""
        support, name = registry.get(self.backend).support, np.dtype(dtype).name
        if self.backend == "onednn" and name in ("float16", "bfloat16"):
            reasons = bnorm.explain((4, 8), dtype=name, backend="onednn").rejected.get("onednn")
            if reasons:
                assert "on this CPU" in reasons[0]
                return True
        unfused = name_of(activation) not in (None, *support.activations) or (
            residual and not support.residual
        )
        return name not in support.dtypes or unfused

    def _arrays(self, options):
        return {k: self.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}

    def infer(self, x, weight=None, bias=None, **options):
        arguments = self._arrays({"weight": weight, "bias": bias, **options})
        return self.get(bnorm.infer(self.put_x(x), backend=self.backend, **arguments))

    def train(self, x, weight=None, bias=None, *, dy=None, **options):
        arguments = self._arrays({"weight": weight, "bias": bias, **options})
        y, saved = bnorm.forward(self.put_x(x), backend=self.backend, **arguments)
        assert saved.backend == self.backend
        result = SimpleNamespace(
            y=self.get(y), mean=self.get(saved.mean), var=self.get(saved.var), saved=saved
        )
        if dy is not None:
            grads = bnorm.backward(self.put(dy), saved)
            result.grads = bnorm.Grads(*(g if g is None else self.get(g) for g in grads))
        return result


class SparseRig(Rig):
    """PyTorch's sparse tensors for the half types, which SciPy lacks."""

    def put_x(self, array):
        if array.itemsize > 2:
            return scipy.sparse.coo_array(array.astype(array.dtype.newbyteorder("=")))
        return _torch().adopt(array).to_sparse()

    def get(self, array):
        return array if isinstance(array, np.ndarray) else _torch().to_numpy(array)


class CudaRig(Rig):
    def put(self, array):
        return _torch().adopt(array, "cuda")

    def get(self, array):
        return _torch().to_numpy(array)


class DoubleRig(Rig):
    def put(self, array):
        return fake_cupy.asarray(array)

    def get(self, array):
        assert isinstance(array, fake_cupy.ndarray)
        return fake_cupy.asnumpy(array)


def _torch():
    from bnorm.arrays.torch_tensors import TORCH

    return TORCH


DENSE_CPU = [Rig("native"), Rig("reference"), Rig("onednn", exact=False)]
CPU = [*DENSE_CPU, SparseRig("sparse")]
RIGS = [
    *CPU,
    # The interpreter is too slow for the largest cases.
    Rig("triton", most_values=2**18, fixtures=["interpreter"]),
    DoubleRig("cudnn", exact=False, fixtures=["cudnn"]),
    CudaRig("triton"),
    CudaRig("cudnn", exact=False),
]
# On these, a test that is marked `large` takes up to 20 s, so it belongs to the sweep.
SLOW_RIGS = [
    rig for rig in RIGS if rig.backend in ("sparse", "reference") or "interpreter" in rig.fixtures
]


def over(rigs):
    cases = [
        pytest.param(rig, id=f"{rig.backend}-cuda", marks=pytest.mark.gpu)
        if isinstance(rig, CudaRig)
        else pytest.param(rig, id=rig.backend)
        for rig in rigs
    ]
    return pytest.mark.parametrize("rig", cases, indirect=True)


every_rig = over(RIGS)
exact_rigs = over([rig for rig in RIGS if rig.exact])

# Each kernel takes seconds to compile, so the half types and float64 get a part of the fusions.
# `make test-sweep` runs them all.
FUSIONS = [
    *((dtype, None, False) for dtype in DTYPES),
    *((np.float32, activation, False) for activation in TABLE),
    (np.float32, ("leaky_relu", -2.5), False),
    (np.float32, None, True),
    (np.float32, "relu", True),
    (np.float64, "gelu", True),
    (np.float16, "relu6", True),
    (BF16, "silu", False),
]
