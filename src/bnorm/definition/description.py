"""A call that has been checked: its problem, and the form of each array in it."""

from dataclasses import dataclass

from bnorm.arrays.base import Form, Info, Library
from bnorm.definition.layout import Layout
from bnorm.definition.problem import Problem


@dataclass(frozen=True, slots=True)
class Slot:
    """One array of a call."""

    name: str
    form: Form  # as the kernel wants it
    given: Info | None  # as the caller has it; None for a result that bnorm allocates
    result: Form | None = None  # as the caller gets such a result

    @property
    def reason_to_copy(self) -> str | None:
        if self.given is not None:
            return self.given.reason_to_copy(self.form)
        if self.result == self.form:
            return None
        return "is returned in another form than it is computed"


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    problem: Problem
    layout: Layout
    library: Library
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]

    def kept_sparse(self, slot: Slot) -> bool:
        """A back end for sparse x takes sparse tensors as they are."""
        is_sparse = slot.given is not None and slot.given.sparse
        return self.problem.sparse and is_sparse and slot.name in ("x", "dy", "residual")

    @property
    def copies(self) -> list[str]:
        slots = [slot for slot in self.inputs + self.outputs if slot and not self.kept_sparse(slot)]
        return [f"{slot.name} {slot.reason_to_copy}" for slot in slots if slot.reason_to_copy]
