"""What LLVM makes of the kernels, where a result would be right but slow."""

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
