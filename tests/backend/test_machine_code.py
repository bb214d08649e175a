"""What LLVM makes of the kernels, where a result would be right but slow."""

import re
from types import SimpleNamespace

import pytest
from support import python

# The kernels are compiled and never run, so the host need not be such a processor.
TARGETS = [
    ("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c", "movnt"),
    ("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+avx512bw,+f16c", "movnt"),
    ("arm64-apple-macosx13.0.0", "apple-m1", "+neon", "stnp"),
]

ASSEMBLY = """
import llvmlite.binding as llvm
from bnorm.backend.native import building, job, processor
from bnorm.backend.native.kernels import entry

llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
llvm.TargetMachine.emit_object = lambda machine, module: machine.emit_assembly(module).encode()
processor.target = lambda: processor.Target(*{target})

def assembly(*spec):
    return entry.build(job.Spec(*spec), building.machine()).decode()
"""


@pytest.mark.parametrize("target", TARGETS, ids=[cpu for _, cpu, _, _ in TARGETS])
@pytest.mark.sweep
def test_streaming_stores_reach_the_machine_code(target):
    *target, instruction = target
    program = f"""
types = "float32", "float16", "bfloat16"
print(*(t for t in types if "{instruction}" in assembly("sweeps", t)))
"""
    assert python(ASSEMBLY.format(target=target) + program).stdout == "float32 float16 bfloat16"


@pytest.mark.sweep
def test_vectors_are_spilled_to_an_aligned_stack():
    target = "x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"
    program = 'print(assembly("sweeps", "float32", True, "gelu"))'
    code = python(ASSEMBLY.format(target=target) + program).stdout
    assert set(re.findall(r"(vmov[au])ps\s+%ymm\d+, \d*\(%rsp\)", code)) == {"vmova"}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (("x86_64-pc-windows-msvc", "haswell", "+avx2"), "pause"),
        (("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), "isb"),
    ],
)
def test_a_waiting_thread_pauses(target, instruction):
    program = f'print("{instruction}" in assembly("core", "float32").split())'
    assert python(ASSEMBLY.format(target=target) + program).stdout == "True"


@pytest.mark.parametrize("side", [6, 7, 12, 32, 48, 56, 64])
@pytest.mark.parametrize("batch", [1, 8, 32])
def test_a_mean_is_not_guessed_from_one_place_in_each_image(batch, side):
    """Padding makes a corner unusual, and a poor guess costs a second pass in float64."""
    from bnorm.backend.native.kernels import forward

    pixels = side * side
    for outer, inner in (batch, pixels), (batch * pixels, 1):
        shape = SimpleNamespace(samples=0, outer=outer, channels=1, inner=inner)
        places = [forward._place.py_func(shape, sample) for sample in range(8)]
        assert max(places) < batch * pixels
        assert len({place % pixels for place in places}) >= 5
