"""Decorators that have Numba translate a function, and leave the rest to one final build.

Numba's defaults take over twice as long to compile a kernel, which a user waits for on the first
call. The hooks that avoid this are not public, so pyproject.toml caps Numba's version.
"""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numba
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import PassManager

# Kernels use no arrays, closures or overloads, so the passes for those are left out.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.DeadBranchPrune,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _UnbuiltLibrary(JITCodeLibrary):
    """Numba would optimise and emit an inner loop again for each caller above it."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes:
                # It would otherwise be optimised again in each of its callers.
                function.attributes.add("noinline")
                # LLVM would spill vectors to a stack that is aligned to 16 bytes. Where they then
                # straddle cache lines, GELU's backward takes up to 70% longer on AVX2.
                function.attributes.alignstack = 64
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _RememberingTyper:
    """Numba would try all of NumPy's loops on each operator, on each round of type inference."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._resolved: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if keywords or not isinstance(function, BuiltinFunctionType | numba.types.Function):
            return self._context.resolve_function_type(function, args, keywords)
        key = function, tuple(args)
        if key not in self._resolved:
            self._resolved[key] = self._context.resolve_function_type(function, args, keywords)
        return self._resolved[key]


_remembering = functools.cache(_RememberingTyper)


class _TranslateOnly(CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("bnorm")
        for step in _PASSES:
            passes.add_pass(step)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        context = state.targetctx
        state.library = _UnbuiltLibrary(context.codegen(), function.__qualname__)
        state.typingctx = _remembering(state.typingctx)
        state.flags.no_compile = True
        result = super().compile_extra(function)
        result.library.finalize()
        # Callers find a function by its entry point. With no machine code, any new builtin does.
        key = list[int]().append
        context.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


def _decorate(function: Callable[..., Any], forceinline: bool) -> Any:
    # No reference counts and no exceptions: the machine code must run without Python.
    dispatcher = numba.njit(
        function,
        pipeline_class=_TranslateOnly,
        forceinline=forceinline,
        error_model="numpy",
        _nrt=False,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )
    # Numba would translate the function again for each constant that is passed to it.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, keywords: template(
        tuple(map(numba.types.unliteral, args)), keywords
    )
    return dispatcher


def jit(function: Callable[..., Any]) -> Any:
    return _decorate(function, forceinline=False)


def inline(function: Callable[..., Any]) -> Any:
    return _decorate(function, forceinline=True)
