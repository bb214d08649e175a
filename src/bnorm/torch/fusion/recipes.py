"""How to make the values of a pending tensor, and of what follows it."""

from torch import Tensor

from bnorm.call import stages
from bnorm.call.run import Tape
from bnorm.definition.activations import Activation
from bnorm.errors import InputChangedError
from bnorm.torch import composite, eager, gpu, internals
from bnorm.torch.composite import Maybe
from bnorm.torch.fusion.habits import Habit
from bnorm.torch.fusion.nodes import Link
from bnorm.torch.fusion.recompute import Source


class Recipe:
    """z = BatchNorm(x), plus the residual if there is one."""

    __slots__ = (
        "ahead",
        "guess",
        "habit",
        "is_used",
        "keeps_x",
        "link",
        "residual",
        "source",
        "stamp",
        "stream",
        "x",
    )

    def __init__(self, habit: Habit, link: Link, x: Tensor, residual: Maybe, keeps_x: bool) -> None:
        self.habit, self.link, self.x, self.residual = habit, link, x, residual
        self.guess = habit.after_norm if residual is None else habit.after_add
        self.keeps_x = keeps_x  # whether the BatchNorm's node does
        self.stamp, self.stream = self._versions(), gpu.stream_of(x)
        self.is_used = False
        self.source: Source | None = None  # only under `recompute=True`
        # The activation that was expected, its result, and the tape of the kernel that made it.
        self.ahead: tuple[Activation, Tensor, Tape] | None = None

    def _versions(self) -> tuple[int, int]:
        residual = self.residual
        return internals.version(self.x), 0 if residual is None else internals.version(residual)

    def has_left_its_stream(self) -> bool:
        return self.stream is not None and self.stream != gpu.stream_of(self.x)

    @property
    def needs_gate(self) -> bool:
        """Whether backward could not make z again from what the BatchNorm's node saves."""
        return self.residual is not None or not self.keeps_x

    def needs_z(self, activation: Activation) -> bool:
        return self.needs_gate and not eager.gradient_from_y(activation)

    def make(
        self, activation: Activation | None = None, keep_z: bool = False
    ) -> tuple[Tensor, Tensor]:
        """y, and z on request, from the inputs."""
        if self._versions() != self.stamp:
            self.habit.inputs_change = True
            raise InputChangedError(
                "the input or the residual of a fused BatchNorm was changed in place before the "
                "result was used, which its earlier calls had not done. From now on this layer "
                "computes at once, so the call can be repeated"
            )
        return stages.apply(self.link.tape, self.x, self.residual, activation, keep_z)

    def still_gives(self, values: Tensor) -> bool:
        """Whether the inputs are as they were when these values were made from them."""
        habit, guess = self.habit, self.guess
        if self._versions() != self.stamp:
            habit.inputs_change = True
        elif not (guess.is_checked or habit.inputs_change):
            if gpu.is_capturing(values):
                return False
            # A write through `.data` or NumPy leaves the version alone, so compare the values once.
            habit.inputs_change, guess.is_checked = (
                not composite.is_same(self.make()[0], values),
                True,
            )
        return not habit.inputs_change

    def activate(
        self, values: Maybe, activation: Activation, keep_z: bool
    ) -> tuple[Tensor, Tensor]:
        """`values` are z's, if it has them. In a half type they are rounded, so x is preferred."""
        if values is None:
            return self.make(activation, keep_z)
        if self.still_gives(values):
            return self.make(activation)[0], values
        return composite.finish(values, None, activation), values
