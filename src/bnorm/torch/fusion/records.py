"""What became of a fused layer's last call with gradients. Nothing that is computed depends on it.

These are plain dicts, so that a pickle of the model names no class for them.
"""

import collections
import warnings
from typing import TypedDict

UNSEEN = "its output was not used, or went straight to compiled code or an autograd function"
HOOKED = "it ran under saved-tensor hooks, such as those of activation checkpointing"
ADDED = "its output goes to an add, which PyTorch runs"


class Tally(TypedDict):
    """The first outcome of each layer that one call of `fuse` took, for its one warning."""

    layers: int
    reasons: list[str]


class Record(TypedDict):
    recompute: bool
    likely: tuple[str, ...]  # The model's activations. Their kernels are compiled with the first.
    fused: str | None  # What was merged with the layer, such as "relu".
    reason: str | None  # Why not, if nothing was. Both are None until it has run with gradients.
    tally: Tally | None  # It is None once the layer has been counted.


def new(count: int, recompute: bool, likely: tuple[str, ...] = ()) -> list[Record]:
    tally = Tally(layers=count, reasons=[])
    record = Record(recompute=recompute, likely=likely, fused=None, reason=None, tally=tally)
    return [record.copy() for _ in range(count)]


def note_fused(record: Record, what: str) -> None:
    record["fused"], record["reason"], record["tally"] = what, None, None


def note_fallback(record: Record, reason: str) -> None:
    """Note that PyTorch's operator ran. That follows from the settings, so it gets no warning."""
    record["fused"], record["reason"], record["tally"] = None, reason, None


def note_unfused(record: Record, reason: str) -> None:
    """Note the reason, and warn if this was the model's last layer that might have fused."""
    tally = record["tally"]
    record["fused"], record["reason"], record["tally"] = None, reason, None
    if tally is None:
        return
    tally["reasons"].append(reason)
    if len(tally["reasons"]) == tally["layers"]:
        ((reason, count),) = collections.Counter(tally["reasons"]).most_common(1)
        warnings.warn(
            f"bnorm fused nothing in this model. For {count} of its {tally['layers']} BatchNorms, "
            f"{reason}. bnorm.torch.report(model) lists them all",
            RuntimeWarning,
            stacklevel=2,
        )


def reason_for_use(user: str) -> str:
    """Say why nothing fused, given the name of the first function that took the output."""
    if user.strip("_") in ("add", "iadd", "radd"):
        return ADDED
    if user in ("register_hook", "grad_fn"):
        return "a hook waits for its output's gradient, as one does if it is an FSDP unit by itself"
    return f"its output goes to {user}"
