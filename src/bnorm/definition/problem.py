"""The validated, hashable description of a call: all that a back end may know before it runs."""

from typing import NamedTuple

from bnorm.arrays.base import ITEMSIZES
from bnorm.definition import statistics
from bnorm.definition.activations import TABLE, Activation
from bnorm.definition.operands import Grads

GRADIENTS = Grads._fields


class Problem(NamedTuple):
    op: str
    outer: int
    channels: int
    inner: int
    dtype: str
    device: str = "cpu"
    threads: int = 1
    batch: int = 0  # the first dimension, where it is a factor of `outer`
    eps: float = 1e-5
    activation: Activation | None = None
    residual: bool = False
    sparse: bool = False
    frozen: bool = False  # mean and var are given

    # See `batching`.
    masked: bool = False
    ghost: int | None = None  # samples in a ghost batch
    renorm: bool = False

    # The type of each per-channel array, None where absent. In backward: of each gradient.
    weight: str | None = None
    bias: str | None = None
    mean: str | None = None
    var: str | None = None

    # A stage alone (see `bnorm.call.stages`). "moments" writes no y, and "input" is a backward that
    # is given the sums of g and of g * xhat.
    stage: str | None = None

    # Backward only.
    needs: frozenset[str] = frozenset()
    accumulate: frozenset[str] = frozenset()
    forward_backend: str | None = None
    # In the residual's place stands a gate, from which the activation's gradient is read: z itself,
    # or y where the activation's row allows that.
    gated: bool = False
    # The activation took z as it was stored, in x's type, which can put it across a corner.
    rounds_z: bool = False
    # The mean and invstd were rounded to this type, as PyTorch saves them. See `statistics.refine`.
    saved_as: str | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.outer, self.channels, self.inner

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.outer * self.inner

    @property
    def has_batch_options(self) -> bool:
        return self.masked or self.ghost is not None or self.renorm

    @property
    def ghost_rows(self) -> int:
        """Return how many of the `outer` rows make one ghost batch. The last may have fewer."""
        if self.ghost is None or self.ghost >= self.batch:
            return self.outer
        return self.outer // self.batch * self.ghost

    @property
    def ghosts(self) -> int:
        return -(-self.outer // self.ghost_rows) if self.outer else 1

    @property
    def block_rows(self) -> int:
        return (
            statistics.HEAD + statistics.SECTION * self.ghosts
            if self.has_batch_options
            else statistics.ROWS
        )

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZES[self.dtype]

    @property
    def activation_name(self) -> str | None:
        return None if self.activation is None else self.activation.name

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def needs_gradient_sums(self) -> bool:
        for_dx = "x" in self.needs and not self.frozen and self.stage != "input"
        return for_dx or bool(self.needs & {"weight", "bias"})

    def rounding_matters(self, activation: Activation) -> bool:
        """Whether to set `rounds_z`, if someone else applies this activation to y."""
        return ITEMSIZES[self.dtype] < 4 and not (TABLE[activation.name].is_smooth or self.residual)

    def backward(self, forward_backend: str | None) -> "Problem":
        """Return the backward of this forward, for every gradient that it has."""
        present = (True, self.weight, self.bias, self.residual)
        needs = frozenset(name for name, has in zip(GRADIENTS, present, strict=True) if has)
        return self._replace(
            op="backward", mean=None, var=None, needs=needs, forward_backend=forward_backend
        )

    def __str__(self) -> str:
        kind = f"sparse {self.dtype}" if self.sparse else self.dtype
        words = [
            f"{self.op} of {kind}",
            f"{self.outer} x {self.channels} channels x {self.inner}",
            f"eps {self.eps:g}",
        ]
        if self.frozen:
            words.append("stored statistics")
        if self.masked:
            words.append("mask")
        if self.ghost is not None:
            words.append(f"ghost batches of {self.ghost}")
        if self.renorm:
            words.append("renormalized")
        if self.residual:
            words.append("residual")
        if self.activation is not None:
            words.append(self.activation.name)
        words.append(thread_count(self.threads) if self.device == "cpu" else self.device)
        return ", ".join(words)


def thread_count(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"
