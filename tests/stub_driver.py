"""A driver for Triton that runs nothing. Real kernels then compile and launch on CPU tensors."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import bnorm.backend.triton as backend
from bnorm.arrays.torch_tensors import TORCH

state = SimpleNamespace(stream=0, loaded=[], launches=None)


def _check(source, arguments):
    """What the real launcher would refuse, or the compiled code has been promised."""
    for index, (kind, value) in enumerate(zip(source.signature.values(), arguments, strict=True)):
        if kind == "constexpr":
            assert value == source.constants[index,]
        else:
            assert type(value) is (float if kind == "fp32" else int)
            assert value % 16 == 0 or not source.attrs.get((index,))


def _launcher(source, metadata):
    def launch(x, y, z, stream, function, packed, described, enter, leave, *arguments):
        if state.launches is not None:
            _check(source, arguments)
            state.launches.append(SimpleNamespace(name=source.name, stream=stream, code=function))

    return launch


def _load_binary(name, binary, shared, device):
    state.loaded.append(name)
    return object(), len(state.loaded), 0, 0, 1024


def install(architecture=90):
    utils = SimpleNamespace(
        load_binary=_load_binary,
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
    )
    stub = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: state.stream,
        utils=utils,
        launcher_cls=_launcher,
    )
    triton.runtime.driver.set_active(stub)
    backend.Triton.support = backend.BACKEND.support._replace(devices=("cuda", "cpu"))
    # The kernels give no answers here. The second name is for older checkouts, in benchmarks.
    backend.Triton.self_test, backend.Triton.needs_check = lambda self, problem: None, False
    # As on a GPU, the statistics are tensors, and whatever is done to them is a tensor operation.
    TORCH.block = lambda rows, channels, device: torch.empty(rows, channels, dtype=torch.float64)
    TORCH.flat = lambda array: array.detach().as_strided((array.numel(),), (1,))
