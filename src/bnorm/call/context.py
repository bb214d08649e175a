"""What a forward leaves for its backward, apart from tensors of x's size."""

import contextlib
import dataclasses
import functools
import threading
from typing import NamedTuple

from bnorm import settings
from bnorm.arrays import Array
from bnorm.definition.activations import Activation
from bnorm.definition.description import Call
from bnorm.definition.operands import Inputs


class Scope(NamedTuple):
    """The `config` that was in force for a forward, and the thread that it belonged to."""

    settings: settings.Settings
    thread: int

    def is_out_of_reach(self) -> bool:
        """PyTorch runs a GPU's backward on a thread of its own, which no `config` reaches."""
        return settings.current() is settings.AT_START and self.thread != threading.get_ident()


def scope() -> Scope | None:
    now = settings.current()
    return None if now is settings.AT_START else Scope(now, threading.get_ident())


class Context(NamedTuple):
    call: Call
    backend: str | None  # It is None if no back end may count on its own workspace.
    stats: Array  # See `definition/statistics`.
    stats_at: int = 0  # Their address, if forward has looked it up.
    workspace: Array = None
    scope: Scope | None = None  # It is None outside any `config`.
    mask: Array = None

    def as_in_forward(self) -> contextlib.AbstractContextManager[None]:
        if self.scope is None or not self.scope.is_out_of_reach():
            return contextlib.nullcontext()
        return settings.changed(**self.scope.settings._asdict())

    def followed_by(
        self, activation: Activation | None, residual: bool = False, rounds_z: bool = False
    ) -> "Context":
        """Return the context that forward would have left with this activation and residual."""
        if activation is None and not residual:
            return self
        call = _followed_by(self.call, activation, residual, rounds_z)
        return self._replace(call=call, backend=None, workspace=None)

    def activated(self, activation: Activation | None) -> "Context":
        """As `followed_by`, where someone else applied the activation to the y that was stored."""
        if activation is None:
            return self
        problem = self.call.problem
        return self.followed_by(activation, problem.residual, problem.rounding_matters(activation))


# A backward is found by the identity of its forward's `Call`, so each is made only once.
@functools.lru_cache(maxsize=1024)
def _followed_by(call: Call, activation: Activation | None, residual: bool, rounds_z: bool) -> Call:
    problem = call.problem._replace(
        activation=activation, residual=residual, rounds_z=rounds_z, stage=None
    )
    slots = Inputs(*call.inputs)
    inputs = slots._replace(residual=slots.x if residual else None)
    return dataclasses.replace(call, problem=problem, inputs=tuple(inputs))
