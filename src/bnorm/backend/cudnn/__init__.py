"""NVIDIA's cuDNN."""

from bnorm.arrays import Library
from bnorm.backend.base import DEFAULT, Backend, Kernel, Support
from bnorm.backend.cudnn import api, calls, rules
from bnorm.definition.problem import Problem


class CuDnn(Backend):
    name = "cudnn"
    support = Support(
        devices=("cuda",),
        dtypes=tuple(api.DTYPES),
        activations=(),
        residual=False,
        frozen_backward=False,
        stages=False,
    )
    needs_check = True
    binding: api.Binding

    def load(self) -> str:
        self.binding = api.load()
        return f"cuDNN {'.'.join(map(str, self.binding.version))}"

    def unsupported_reasons(self, problem: Problem) -> list[str]:
        return rules.unsupported_reasons(problem, self.binding.version)

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        return calls.prepare(self.binding, problem, library)


BACKEND = CuDnn()
