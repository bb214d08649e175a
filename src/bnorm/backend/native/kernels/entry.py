"""Turn a `Spec` into object code."""

import llvmlite.binding as llvm
import numba

from bnorm.backend.native.job import ENTRY, RECORD, Spec
from bnorm.backend.native.kernels import backward, driver, forward, phases, runs, update

# Numba's convention puts a place for the result and one for an exception before the arguments.
_WRAPPER = """
declare i32 @"{inner}"(ptr, ptr, ptr)
define void @{entry}(ptr %job) {{
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @"{inner}"(ptr %result, ptr %exception, ptr %job)
  ret void
}}
"""


def build(spec: Spec, machine: llvm.TargetMachine) -> bytes:
    """An object file with one C function, `void ENTRY(job *)`."""
    if spec.kernel == "update":
        run = update.run
    else:
        source = backward if spec.kernel == "backward" else forward
        step = phases.stepper(source.recipe(spec), spec.dtype)
        step = runs.in_runs(step, spec) if spec.varied else step
        run = driver.assemble(step, spec.dtype)
    run.compile((numba.from_dtype(RECORD),))
    (compiled,) = run.overloads.values()

    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    wrapper = llvm.parse_assembly(_WRAPPER.format(inner=compiled.fndesc.mangled_name, entry=ENTRY))
    wrapper.triple, wrapper.data_layout = module.triple, module.data_layout
    module.link_in(wrapper)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"
    module.verify()

    # The hot loops are vectors already. Unrolling and vectorising the rest only costs time here.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)

    # LLVM aborts the process on a symbol that it cannot find, so none may be left to find.
    outside = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    if outside:
        raise RuntimeError(f"the kernel for {spec} calls outside itself: {outside}")
    return bytes(machine.emit_object(module))
