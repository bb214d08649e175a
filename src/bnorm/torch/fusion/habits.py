"""What a layer has learnt from its earlier calls. It decides when work is done, never what."""

import math
from typing import Any

from bnorm.definition.activations import Activation

# What can follow a pending tensor, beside an `Activation`: an add, or a use of its own values.
ADD, VALUES = "add", "values"
Use = Activation | str
ANOTHER_LAYER = "another BatchNorm, as its residual"

# A guess is relied on from the next call of the model, since a layer may be called several times in
# one. Where parts of a model are called directly, no call ends, and this many in a row will do.
_STREAK = 8

model_calls = 0


class Guess:
    __slots__ = ("is_checked", "spoilt_in", "streak", "trusted_from", "use")

    def __init__(self) -> None:
        self.use: Use = VALUES
        self.streak, self.spoilt_in, self.trusted_from = 0, -1, math.inf
        self.is_checked = False  # whether the inputs were once seen to hold the same values at use

    def expected(self) -> Use:
        is_settled = model_calls >= self.trusted_from or self.streak >= _STREAK
        return self.use if is_settled and self.is_checked else VALUES

    def saw(self, use: Use) -> None:
        if use is self.use and use is not VALUES and self.streak >= _STREAK:
            return
        if use != self.use or use is VALUES:
            if self.use is not VALUES or use is VALUES:
                self.spoilt_in = model_calls
            self.use, self.streak, self.trusted_from = use, 0, math.inf
        self.streak += 1
        if self.trusted_from == math.inf and self.spoilt_in < model_calls:
            self.trusted_from = model_calls + 1


class Habit:
    """One layer's guesses, and the record of its last call."""

    def __init__(self) -> None:
        self.after_norm, self.after_add = Guess(), Guess()
        self.inputs_change = False  # seen once, and the layer computes at once for good
        self.feeds_compiler = False  # likewise, and it returns plain tensors
        self.keeps_values: bool | None = None  # whether its results were saved as they were made
        self.trial: tuple[Any, Any] | None = None  # of a frozen layer: the conditions, the finding
        self.has_run = False
        self.added = False
        self.activation: str | None = None
        self.reason = ""

    def begin(self, reason: str) -> None:
        """A call starts. `reason` is why nothing fused, unless something does."""
        self.has_run, self.added, self.activation, self.reason = True, False, None, reason

    @property
    def fused(self) -> str | None:
        return describe(self.added, self.activation)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh. Pickles name this class."""
        return Habit, ()


def describe(added: bool, activation: str | None) -> str | None:
    if added:
        return "add" if activation is None else f"add + {activation}"
    return activation
