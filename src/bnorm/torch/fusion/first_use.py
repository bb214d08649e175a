"""Watch a BatchNorm's output z, and fuse the layer with an activation that is z's first use."""

from itertools import compress

import torch
from torch import Tensor

from bnorm.torch import internals
from bnorm.torch.fusion import nodes, recompute, records, spellings, tensors
from bnorm.torch.fusion.records import Record
from bnorm.torch.fusion.tensors import Arguments, Function, Keywords
from bnorm.torch.ops import eager, sync
from bnorm.torch.ops.composite import Maybe

_VARIED = "with a mask, ghost batches or renormalization, only its own activation= fuses"
_UNSERVED = "the back end for its device and layout has no backward with an activation"
_CHANGED = "its activation ran in another mode or stream, under hooks, or after a change in place"


class _Unused(tensors.Watcher):
    """The watcher of a z that nothing has used."""

    __slots__ = ("_norm", "_record", "_sources", "_stamps", "_stream")

    def __init__(self, norm: eager.Node, sources: nodes.Sources, record: Record) -> None:
        self._norm, self._sources, self._record = norm, sources, record
        self._stamps, self._stream = self._state()

    def _state(self) -> tuple[object, object]:
        """Describe x, the parameters that need a gradient, and the stream that work goes to."""
        x, _, _ = sources = self._sources
        needed = compress(sources, self._norm.needs_input_grad)
        return [internals.stamp(x), *map(internals.stamp, needed)], internals.current_stream(x)

    def _can_fuse(self, z: Tensor) -> bool:
        """Whether z is still the BatchNorm of its sources, and a node of ours may follow it."""
        norm = self._norm
        return (
            internals.history(z) == (0, norm, None, False)
            and self._state() == (self._stamps, self._stream)
            and torch.is_grad_enabled()
            and not (internals.saved_tensor_hooks() or internals.is_intercepted())
            # Fusing moves a collective to the activation's turn. Another process may not fuse, so
            # no node may come between the two.
            and (type(norm.step) is not sync.Joined or internals.is_newest(norm))
        )

    def notice(self, tensor: Tensor, user: str) -> None:
        records.note_unfused(self._record, records.reason_for_use(user))

    def run(self, function: Function, args: Arguments, kwargs: Keywords) -> object:
        if self._record["recompute"]:
            return recompute.FOLLOWER.run(function, args, kwargs)
        return function(*args, **kwargs)

    def activate(self, z: Tensor, function: Function, args: Arguments, kwargs: Keywords) -> object:
        found = spellings.activation(function, args, kwargs)
        if found is None:
            return super().activate(z, function, args, kwargs)
        if not self._can_fuse(z):
            records.note_unfused(self._record, _CHANGED)
            return function(*args, **kwargs)
        activation, _ = found
        records.note_fused(self._record, activation.name)
        recipe = recompute.recipe_of(z) if self._record["recompute"] else None
        y = nodes.activate(self._norm, self._sources, found, function, args, kwargs)
        return y if recipe is None else recompute.follow(y, recipe.activated(activation))


def watch(
    z: Tensor, x: Tensor, weight: Maybe, bias: Maybe, record: Record, is_plain: bool = True
) -> Tensor:
    """Take over a result of the kernels. `is_plain` says that the call had no other input."""
    norm: eager.Node | None = z.grad_fn  # type: ignore[assignment]
    if norm is None:
        return z
    problem = norm.tape.call.problem
    is_hooked = internals.saved_tensor_hooks() is not None
    if problem.activation or problem.residual:
        parts = "add" if problem.residual else None, problem.activation_name
        records.note_fused(record, " + ".join(filter(None, parts)))
    elif is_hooked:
        records.note_unfused(record, records.HOOKED)
    elif not is_plain or problem.sparse or norm.tape.backend == "cudnn":
        records.note_unfused(record, _VARIED if problem.is_varied else _UNSERVED)
    else:
        record["fused"], record["reason"] = None, records.UNSEEN
        if record["recompute"]:
            recompute.begin(z, x, norm)
        return tensors.watch(z, _Unused(norm, (x, weight, bias), record))
    if record["recompute"] and is_plain and not is_hooked and recompute.begin(z, x, norm):
        return tensors.watch(z, recompute.FOLLOWER)
    return z
