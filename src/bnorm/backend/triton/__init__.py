"""bnorm's own GPU kernels, in Triton."""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from bnorm.arrays import Library
from bnorm.backend.base import DEFAULT, Backend, Kernel, NotInstalledError, Support, UpdateKernel
from bnorm.backend.triton import grids
from bnorm.definition.operands import RunningStats
from bnorm.definition.problem import Problem

if TYPE_CHECKING:
    from bnorm.backend.triton.binding import Compiler
    from bnorm.backend.triton.launch import Updater

_UNMERGED = "unmerged"  # The splits' sums are added by a launch of their own.


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


def _advice() -> str:
    if sys.platform == "darwin":
        return "macOS has no CUDA"
    windows = ", and triton-windows" if sys.platform == "win32" else ""
    return f"install bnorm's cuda extra{windows}"


def _compiler(library: Library, device: str) -> "Compiler":
    from bnorm.backend.triton import binding

    return (binding.Interpreter if _is_interpreted() else binding.Compiler)(library, device)


class Triton(Backend):
    name = "triton"

    @property
    def support(self) -> Support:  # type: ignore[override]
        """Triton's interpreter also takes arrays on the CPU."""
        devices = ("cuda", "cpu") if _is_interpreted() else ("cuda",)
        return Support(devices, dtypes=("float32", "float16", "bfloat16"), batch_options=True)

    def load(self) -> str:
        for package in ("triton", "torch"):  # Triton reaches the driver through PyTorch
            if importlib.util.find_spec(package) is None:
                raise NotInstalledError(f"{package} is not installed; {_advice()}")
        import triton

        return f"Triton {triton.__version__}"

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        from bnorm.backend.triton import launch

        compiler = _compiler(library, problem.device)
        return launch.prepare(problem, library, compiler, may_merge=variant != _UNMERGED)

    def self_test(self, problem: Problem) -> tuple[Problem, str]:
        small, merges = grids.self_test(problem)
        return small, DEFAULT if merges else _UNMERGED

    def prepare_update(
        self, problem: Problem, library: Library, running: RunningStats
    ) -> UpdateKernel:
        from bnorm.backend.triton import launch

        updater = launch.Updater(_compiler(library, problem.device), pools=False)
        return lambda stats, buffers, correction: updater(problem, stats, buffers)

    def pooler(self, library: Library, device: str) -> "Updater":
        from bnorm.backend.triton import launch

        return launch.Updater(_compiler(library, device), pools=True)


BACKEND = Triton()
