"""bnorm's own CPU kernels: Python, compiled by Numba to explicit vectors."""

from bnorm.arrays import Library
from bnorm.backend.base import DEFAULT, Backend, Kernel, Support, UpdateKernel
from bnorm.definition.operands import Running
from bnorm.definition.problem import Problem


class Native(Backend):
    name = "native"
    support = Support(variations=True)

    def load(self) -> str:
        from bnorm.backend.native import compiler

        compiler.llvm.check_jit_execution()  # where that is denied, a call would crash
        return f"kernels {compiler.SOURCE[:8]}, llvmlite {compiler.llvmlite.__version__}"

    def variants(self, problem: Problem) -> tuple[str, ...]:
        from bnorm.backend.native import scheduling

        return scheduling.VARIANTS

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        from bnorm.backend.native import launch

        return launch.prepare(problem, library, variant)

    def prepare_update(
        self, problem: Problem, library: Library, running: Running, count: int
    ) -> UpdateKernel:
        from bnorm.backend.native import launch

        return launch.prepare_update(problem.channels, library, running, count)


BACKEND = Native()
