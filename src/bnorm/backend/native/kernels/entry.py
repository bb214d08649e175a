"""Turn a `Spec` into object code."""

import inspect

import llvmlite.binding as llvm
import numba

from bnorm.backend.native.front import STATE
from bnorm.backend.native.job import ENTRY, RECORD, Spec
from bnorm.backend.native.kernels import backward, driver, forward, loops
from bnorm.backend.native.kernels.vectors import Formula

# Numba's convention puts a place for the result and one for an exception before the arguments.
_WRAPPER = """
declare i32 @"{inner}"(ptr, ptr, {arguments})
define i64 @{entry}({arguments}) {{
  %result = alloca i64
  %exception = alloca ptr
  call i32 @"{inner}"(ptr %result, ptr %exception, {arguments})
  %returned = load i64, ptr %result
  ret i64 %returned
}}
"""


def _function(spec: Spec) -> Formula:
    if spec.kernel == "front":
        from bnorm.backend.native.kernels import front

        return front.run
    if spec.kernel == "core":
        return driver.assemble(spec.precision)
    return loops.assemble((backward if spec.is_backward else forward).recipe(spec), spec)


def build(spec: Spec, machine: llvm.TargetMachine) -> bytes:
    """Return an object file with one C function, `ENTRY`, of a record and perhaps some integers."""
    run = _function(spec)
    _, *integers = inspect.signature(run.py_func).parameters
    record = STATE if spec.kernel == "front" else RECORD
    run.compile((numba.from_dtype(record), *[numba.int64] * len(integers)))
    (compiled,) = run.overloads.values()

    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    arguments = ", ".join(["ptr %job", *(f"i64 %{name}" for name in integers)])
    inner = compiled.fndesc.mangled_name
    wrapper = llvm.parse_assembly(_WRAPPER.format(inner=inner, entry=ENTRY, arguments=arguments))
    for each in module, wrapper:
        each.triple, each.data_layout = machine.triple, str(machine.target_data)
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
