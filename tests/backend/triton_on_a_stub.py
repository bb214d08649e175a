"""Launches, compilations and machine code, on a driver that runs nothing. Prints what passes.

It is a process of its own, since the other tests import Triton's interpreter.
"""

import re
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
import stub_driver
import torch
import torch.distributed as dist
import triton
from scipy.sparse.csgraph import connected_components
from stub_driver import state
from torch import nn

import bnorm
import bnorm.torch as bt
from bnorm.backend.triton import binding
from bnorm.dispatch import cache
from bnorm.torch.layers import modules

LAST = torch.channels_last
# These describe or allocate memory, and queue nothing.
FREE = re.compile(
    r"aten::(empty.*|new_empty|detach|view.*|as_strided|alias|select|slice|unbind|to|_to_copy|set_"
    r"|flatten|resolve_conj|resolve_neg)"
)
USUAL = ["moment_sums", "apply", "gradient_sums", "input_gradient"]
RELU = ["aten::relu", "aten::clamp_min"]  # One calls the other.
compiled = []


def launches(function):
    """The kernels and the tensor operations of its third call."""
    function(), function()
    state.launches = []
    with torch.profiler.profile() as profile:
        function()
    names = [event.name for event in profile.events()]
    operations = [name for name in names if name.startswith("aten::") and not FREE.fullmatch(name)]
    kernels, state.launches = [each.name for each in state.launches], []
    function()  # the profiler keeps a layer from its quickest way
    assert [each.name for each in state.launches] == kernels
    return kernels + operations


class Block(nn.Module):
    def __init__(self, norm, activation, adds):
        super().__init__()
        self.norm, self.activation, self.adds = norm, activation, adds

    def forward(self, x, residual):
        return self.activation(self.norm(x) + residual if self.adds else self.norm(x))


def stepper(module, shape, layout=torch.contiguous_format, dtype=torch.float16):
    x, residual, dy = (torch.empty(shape, dtype=dtype, memory_format=layout) for _ in range(3))
    leaves = x.requires_grad_(), residual.requires_grad_(), *module.parameters()
    return lambda: torch.autograd.grad(module(x, residual), leaves, dy, allow_unused=True)


def block(channels, activation=nn.ReLU, adds=False, kind=bt.BatchNorm2d, **options):
    return bt.fuse(Block(kind(channels, **options), activation(), adds))


def a_training_step(shape=(32, 256, 14, 14), layout=torch.contiguous_format):
    for momentum in 0.1, None:
        plain = Block(bt.BatchNorm2d(256, momentum=momentum), nn.Identity(), False)
        assert launches(stepper(plain, shape, layout)) == USUAL
    assert launches(stepper(block(256), shape, layout)) == USUAL + RELU
    added = launches(stepper(block(256, adds=True), shape, layout))
    assert added == [*USUAL, "aten::add", *RELU, "aten::threshold_backward"]


def a_step_in_channels_last():
    shape = 32, 256, 56, 56
    a_training_step(shape, LAST)
    assert launches(stepper(block(256, skip_nonfinite=False), shape, LAST)) == USUAL + RELU
    assert len(launches(stepper(block(24), (32, 24, 56, 56), LAST))) == 6 + len(RELU)


def a_modules_own_activation():
    for shape, layout in ((32, 256, 14, 14), torch.contiguous_format), ((32, 256, 56, 56), LAST):
        assert launches(stepper(bt.BatchNorm2d(256, activation="relu"), shape, layout)) == USUAL


@torch.no_grad()
def inference():
    x = torch.empty(4, 256, 14, 14, dtype=torch.float16)
    fused, plain = block(256).eval(), bt.BatchNorm2d(256).eval()
    assert launches(lambda: plain(x)) == ["apply"]
    assert launches(lambda: fused(x, None)) == ["apply", *RELU]


def synchronized():
    collectives = {name: mock.Mock() for name in ("all_gather_single", "all_reduce")}
    group = {"get_world_size": lambda group: 4, "get_backend": lambda group: "nccl"}
    with (
        mock.patch.multiple(dist, create=True, **group, **collectives),
        mock.patch.object(modules, "spanning", return_value="a group"),
    ):
        for adds in False, True:
            found = launches(
                stepper(block(256, adds=adds, kind=bt.SyncBatchNorm), (8, 256, 14, 14))
            )
            assert len(found) == 9 + len(RELU) + 2 * adds, found
    assert [each.call_count for each in collectives.values()] == [8, 8]


def a_new_batch_compiles_nothing():
    before = len(state.loaded)
    for channels, side, layout in (256, 14, torch.contiguous_format), (24, 56, LAST):
        module = block(channels, adds=True)
        for batch in 1, 2, 7, 16, 160:
            launches(stepper(module, (batch, channels, side, side), layout))
    assert state.loaded[before:] == []


def the_callers_stream_and_an_unaligned_tensor():
    state.stream, state.launches = 0xABCDEF012345, []
    memory, vector = torch.empty(4 * 256 * 196 + 1, dtype=torch.float16), torch.ones(256)
    for x in memory[:-1], memory[1:]:
        bnorm.infer(x.view(4, 256, 196), vector, vector, mean=vector, var=vector)
    assert {each.stream for each in state.launches} == {state.stream}
    assert len({each.code for each in state.launches}) == 2


def by_the_published_launch():
    cache.clear()
    with mock.patch.object(binding, "RUNS_DIRECTLY", False):
        assert len(launches(stepper(block(256), (32, 256, 14, 14)))) == 4 + len(RELU)


def other_types_and_activations():
    x, vector = torch.empty(8, 65, 7, 7, dtype=torch.bfloat16), torch.ones(65)
    for name in "relu6", "silu", "leaky_relu", "hardswish", "gelu":
        before = len(state.launches)
        bnorm.infer(x, mean=vector.double(), var=vector.half(), activation=name, backend="triton")
        assert len(state.launches) == before + 1
    x = torch.empty(8, 24, 7, 7).to(memory_format=LAST)
    _, saved = bnorm.forward(x, vector[:24].double(), activation="gelu", residual=x)
    into = bnorm.Grads(x.clone(), vector[:24].double(), None, x.clone())
    bnorm.backward(x, saved, out=into, accumulate=True)
    assert state.launches[-1].name == "input_gradient"


def variations():
    for shape, layout in ((6, 8, 4, 4), torch.contiguous_format), ((6, 24, 3, 3), LAST):
        x = torch.empty(shape, memory_format=layout).requires_grad_()
        module, state.launches = bt.BatchNorm2d(shape[1], ghost=4, renorm=(2, 1)), []
        module(x, mask=torch.ones(6, *shape[2:], dtype=torch.bool)).backward(x)
        assert len(state.launches) == 6


def main_loop(kernel):
    """The first cycle of blocks that loads a tensor's values. The others load float64 sums."""
    pieces = re.split(r"^(?=\$L__BB\w+:|// %bb)", kernel.asm["ptx"], flags=re.MULTILINE)
    labels = {piece.partition(":")[0]: n for n, piece in enumerate(pieces)}
    edges = np.zeros((len(pieces),) * 2, bool)
    for n, piece in enumerate(pieces):
        edges[n, [labels[to] for to in re.findall(r"bra(?:\.uni)?\s+(\S+);", piece)]] = True
        edges[n, n + 1 : n + 2] |= not re.search(r"^\s*(bra|ret)\b", piece, re.MULTILINE)
    _, parts = connected_components(edges, connection="strong")
    for n in range(len(pieces)):
        members = np.flatnonzero(parts == parts[n])
        body = "".join(pieces[each] for each in members)
        if (len(members) > 1 or edges[n, n]) and re.search(r"ld\.global(\.v\d)?\.b(16|32)", body):
            return body
    raise AssertionError(f"{kernel.name} has no main loop")


def sass(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True)


def main_loop_in(code):
    loops = re.findall(r"^(\.L_x_\d+):(?=(.*)BRA(?:\.\w+)* [^`\n]*`\(\1\))", code, re.M | re.S)
    return next(body for _, body in loops if "LDG" in body and "DADD" not in body)


def machine_code():
    tiled = [kernel for kernel in compiled if "VEC" in kernel.src.fn.arg_names]
    assert len({kernel.name for kernel in tiled}) == 4
    for kernel in tiled:
        vector = kernel.src.constants[kernel.src.fn.arg_names.index("VEC"),]
        loop = main_loop(kernel)
        accesses = re.findall(r"(?:ld|st)\.global\S*", loop)
        if kernel.src.signature["truth"] != "constexpr":
            accesses = [each for each in accesses if each.startswith("st")]
        assert vector == 1 or all(".v" in access for access in accesses), (kernel.name, accesses)
        assert ".f64" not in loop, kernel.name
        assert "bar.sync" not in loop, kernel.name
        # Every thread runs these, at 1/64 of float32's rate on a GeForce card. The two divisions
        # are the running update's, in one program.
        slow = re.findall(r"(?:div|sqrt|rcp)\S*\.f64", kernel.asm["ptx"])
        assert len(slow) <= 2 * (kernel.name == "apply"), kernel.name
        if kernel.name in ("gradient_sums", "input_gradient"):  # Each thread has one channel.
            assert kernel.asm["ptx"].count("sub.rn.f64") <= 2, kernel.name
    for kernel in compiled:
        # The only atomic counts programs, so no sum depends on their order.
        assert kernel.asm["ptx"].count("atom.") <= (kernel.name in ("apply", "fill_stats"))
        # For sm_80, ptxas spills 8 bytes outside the loops of these two, to stay at 64 registers.
        may_spill = kernel.name in ("moment_sums", "apply")
        code = main_loop_in(sass(kernel)) if may_spill else sass(kernel)
        assert not re.search(r"\b(LDL|STL)", code), (kernel.name, kernel.src.constants)


def keep(*arguments, compile=triton.compile, **options):
    compiled.append(compile(*arguments, **options))
    return compiled[-1]


if __name__ == "__main__":
    stub_driver.install(int(sys.argv[1]))
    triton.compile, state.launches = keep, []
    with bnorm.config(disable=["native", "onednn", "reference"]):
        for scenario in sys.argv[2:]:
            globals()[scenario]()
            print(scenario, flush=True)
