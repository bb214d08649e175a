"""What a back end is: it loads, says why it cannot serve a problem, and prepares a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

from bnorm.arrays.base import ITEMSIZES, Array, Library
from bnorm.definition.activations import TABLE
from bnorm.definition.operands import BackwardInputs, Grads, Inputs, RunningStats
from bnorm.definition.problem import Problem

DEFAULT = "default"
# A caller who names an inexact back end gets this variant, with the vendor's own results.
UNCHECKED = "unchecked"


class NotInstalledError(Exception):
    """A back end's library is absent, which is no fault and gets no warning."""


class Forward(Protocol):
    def __call__(self, inputs: Inputs, y: Array, stats: Array, /) -> Array:
        """Write y and the block `stats`, if they are given. Return a workspace or None."""


class Updating(Protocol):
    def __call__(self, inputs: Inputs, y: Array, stats: Array, running: RunningStats, /) -> Array:
        """Run a forward, and update the running statistics in the same launches."""


class WithBatchOptions(Protocol):
    def __call__(
        self, inputs: Inputs, y: Array, sections: Array, mask: Array, renorm: Array, /
    ) -> None:
        """Run the forward of a problem that has batch options. See `sections`."""


class Backward(Protocol):
    def __call__(self, given: BackwardInputs, out: Grads, /) -> None:
        """Write, or add to, the gradients that are given."""


class Launch(NamedTuple):
    """A call as machine code can make it: `function(job)` on each of so many threads."""

    function: int
    fork: int  # the address of OpenMP's `GOMP_parallel`, or 0 for one thread
    threads: int
    scratch: int  # words of zeros that must follow the job
    job: bytes  # It lacks only the addresses of the arrays, and the factor of an update.


class Kernel(NamedTuple):
    """A prepared computation: immutable, and safe to run from many threads at once.

    Only the function that the problem's `op` names may be called; infer is a forward. Arrays are
    dense, in one order, and of the problem's types. Those that the problem lacks are None.

    `by_address` is that function again, for a whole call with no residual and no batch options. It
    takes the address of each of these that the problem has: the block of statistics, x, dy, y or
    dx, the weight and the bias or their gradients, mean and var. `with_update` returns one that
    also updates running statistics like those given, and takes their mean, var and counter last.
    `published` describes either of the two for machine code.
    """

    forward: Forward
    backward: Backward
    description: str
    nbytes: int = 0
    updating: Updating | None = None
    with_batch_options: WithBatchOptions | None = None
    by_address: Callable[..., None] | None = None
    with_update: Callable[[RunningStats], Callable[..., None]] | None = None
    published: Callable[[RunningStats | None], Launch | None] | None = None


# A prepared update of dense running statistics. It takes the batch's statistics, the running ones
# with any momentum, and the factor that turns the biased variance into the one that is stored.
UpdateKernel = Callable[[Array, RunningStats, float], None]


class Support(NamedTuple):
    """What a back end can do on any machine. The docs' table is checked against this."""

    devices: tuple[str, ...] = ("cpu",)
    dtypes: tuple[str, ...] = tuple(ITEMSIZES)
    activations: tuple[str, ...] = tuple(TABLE)
    residual: bool = True
    frozen_backward: bool = True
    stages: bool = True  # It can take the statistics and apply them in separate calls.
    sparse: bool = False
    batch_options: bool = False
    saved_as: tuple[str, ...] = ()  # Its backward is accurate from statistics saved in these types.

    def unsupported_reasons(self, problem: Problem) -> list[str]:
        found = []
        if problem.device_type not in self.devices:
            found.append(f"x is on {problem.device}; it runs on {self.devices[0]}")
        if problem.sparse != self.sparse:
            has, takes = ("sparse", "dense") if problem.sparse else ("dense", "sparse")
            found.append(f"x is {has}; it takes {takes} input only")
        if problem.dtype not in self.dtypes:
            found.append(f"dtype is {problem.dtype}; it takes {', '.join(self.dtypes)}")
        if problem.activation and problem.activation.name not in self.activations:
            fuses = ", ".join(self.activations) or "none"
            found.append(f"activation is {problem.activation.name}; it fuses {fuses}")
        if problem.residual and not self.residual:
            found.append("a residual is given; it cannot fuse the add")
        if problem.op == "backward" and problem.frozen and not self.frozen_backward:
            found.append("the statistics are frozen; it has no backward for that")
        if problem.has_batch_options and not self.batch_options:
            found.append("a mask, ghost batches or renormalization is wanted; it has none of them")
        if problem.saved_as not in (None, *self.saved_as):
            found.append(f"the statistics were saved in {problem.saved_as}; it cannot refine them")
        if problem.stage and not self.stages:
            found.append(f"the stage {problem.stage!r} is wanted alone; it runs whole calls only")
        return found


class Backend(ABC):
    name: str
    support: Support
    # A vendor's library must pass a known-answer check before it is used.
    needs_check = False
    # Unless the variant is `UNCHECKED`, the reference computes the calls that it would get wrong.
    checks_results = False

    @abstractmethod
    def load(self) -> str:
        """Load what is needed and return its version. Raise `NotInstalledError` if it is absent."""

    def unsupported_reasons(self, problem: Problem) -> list[str]:
        """Return the reasons against the problem beyond those of `support`, once loaded."""
        return []

    def variants(self, problem: Problem) -> tuple[str, ...]:
        """Return the launch settings that tuning may try."""
        return (DEFAULT,)

    @abstractmethod
    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        """Return a kernel for a problem that it supports and that is not empty."""

    def self_test(self, problem: Problem) -> tuple[Problem, str] | None:
        """Return a small problem and a variant on which this problem's machine code is checked.

        That is for a back end whose kernels are each compiled by code that bnorm does not control.
        """
        return None

    def prepare_update(
        self, problem: Problem, library: Library, running: RunningStats
    ) -> UpdateKernel | None:
        """Return a kernel for buffers like these, if it has one."""
        return None
