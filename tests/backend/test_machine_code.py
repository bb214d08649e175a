"""What LLVM makes of the kernels, where a result would be right but slow."""

import platform

import pytest
from support import python

# The kernels are compiled and never run, so the host need not have these features.
ON_X86 = [("haswell", "+avx2,+fma,+f16c", "movnt"), ("znver4", "+avx512f,+f16c", "movnt")]
TARGETS = ON_X86 if platform.machine() in ("x86_64", "AMD64") else [("generic", "", "stnp")]

STREAMED_TYPES = """
import llvmlite.binding as llvm
from bnorm.backend.native import compiler, job

llvm.TargetMachine.emit_object = lambda machine, module: machine.emit_assembly(module).encode()
types = "float32", "float16", "bfloat16"
print(*(t for t in types if b"{instruction}" in compiler._compile(job.Spec("apply", t))))
"""


@pytest.mark.parametrize(("cpu", "features", "instruction"), TARGETS)
def test_streaming_stores_reach_the_machine_code(cpu, features, instruction):
    program = STREAMED_TYPES.format(instruction=instruction)
    printed = python(program, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features).stdout
    assert printed == "float32 float16 bfloat16"
