"""bnorm's own CPU kernels: Python, compiled by Numba to explicit vectors."""

from collections.abc import Iterable

from bnorm.arrays import Library
from bnorm.backend.base import DEFAULT, Backend, Kernel, Support, UpdateKernel
from bnorm.definition.operands import RunningStats
from bnorm.definition.problem import Problem
from bnorm.definition.statistics import SLACK


class Native(Backend):
    name = "native"
    support = Support(batch_options=True, saved_as=tuple(SLACK))

    def load(self) -> str:
        from bnorm.backend.native import building, compiler

        compiler.llvm.check_jit_execution()  # where that is denied, a call would crash
        return f"kernels {building.SOURCE[:8]}, llvmlite {compiler.llvmlite.__version__}"

    def variants(self, problem: Problem) -> tuple[str, ...]:
        from bnorm.backend.native import scheduling

        return scheduling.VARIANTS

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        from bnorm.backend.native import launch

        return launch.prepare(problem, library, variant)

    def compile_ahead(self, problems: Iterable[Problem], with_front: bool = False) -> None:
        """Compile what such problems need at any shape, side by side."""
        from bnorm.backend.native import compiler, front, scheduling

        specs = [spec for problem in problems for spec in scheduling.specs_of(problem).values()]
        compiler.load(specs + [front.SPEC] * with_front)

    def prepare_update(
        self, problem: Problem, library: Library, running: RunningStats
    ) -> UpdateKernel:
        from bnorm.backend.native import launch

        return launch.prepare_update(problem, library, running)


BACKEND = Native()
