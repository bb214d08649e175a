"""Watch a BatchNorm's output z, and fuse the layer with an activation that is z's first use."""

import functools
from itertools import compress
from typing import Any

from torch import Tensor, is_grad_enabled

from bnorm.torch import internals
from bnorm.torch.fusion import aliases, nodes, recompute, records, tensors
from bnorm.torch.fusion.nodes import CURVED, activate
from bnorm.torch.fusion.records import Record
from bnorm.torch.fusion.tensors import Arguments, Function, Keywords
from bnorm.torch.internals import history, is_intercepted, saved_tensor_hooks, stamp
from bnorm.torch.ops import kernels

_HAS_BATCH_OPTIONS = "with a mask, ghost batches or renormalization, only its own activation= fuses"
_UNSERVED = "the back end for its device and layout has no backward with an activation"
_CHANGED = "its activation ran in another mode or stream, under hooks, or after a change in place"
_UNSEEN: Any = {"fused": None, "reason": records.UNSEEN}


class _Unused(tensors.Watcher):
    """The watcher of a z that nothing has used."""

    __slots__ = ("_norm", "_record", "_sources", "_stamped", "_stamps")

    def __init__(self, norm: kernels.Node, sources: nodes.Sources, record: Record) -> None:
        self._norm, self._sources, self._record = norm, sources, record
        self._stamped = [*compress(sources, _matter(norm.needs_input_grad))]
        self._stamps = [*map(stamp, self._stamped), norm.prepared.stream()]

    def notice(self, tensor: Tensor, user: str) -> None:
        records.note_unfused(self._record, records.reason_for_use(user))

    def run(self, function: Function, args: Arguments, kwargs: Keywords) -> object:
        if self._record["recompute"]:
            return recompute.FOLLOWER.run(function, args, kwargs)
        return function(*args, **kwargs)

    def activate(self, z: Tensor, function: Function, args: Arguments, kwargs: Keywords) -> object:
        if (found := aliases.activation(function, args, kwargs)) is None:
            return super().activate(z, function, args, kwargs)
        norm, record, name = self._norm, self._record, found.activation.name
        if not (
            # z is still the BatchNorm of its sources, and a node of ours may follow it.
            history(z) == (0, norm, None, False)
            and [*map(stamp, self._stamped), norm.prepared.stream()] == self._stamps
            and is_grad_enabled()
            and not (saved_tensor_hooks() or is_intercepted())
            # Fusing moves a collective to the activation's turn. Another process may not fuse, so
            # no node may come between the two.
            and (norm.prepared.is_local or internals.is_newest(norm))
        ):
            records.note_unfused(record, _CHANGED)
            return function(*args, **kwargs)
        record["fused"], record["tally"] = name, None
        call = norm, found, None if name not in CURVED and norm.keeps_x else internals.edge_to(z)
        if record["recompute"] and (recipe := recompute.recipe_of(z)):
            y = activate(z, *self._sources, call)
            return recompute.follow(y, recipe.activated(found.activation))
        return activate(z, *self._sources, call)


@functools.cache
def _matter(needs_gradient: tuple[bool, ...]) -> tuple[bool, ...]:
    """x matters even if it needs no gradient, since the parameters' gradients depend on it."""
    _, weight, bias, *_ = needs_gradient
    return True, weight, bias


def watch(z: Tensor, sources: nodes.Sources, record: Record) -> Tensor:
    """Take over a result that has a gradient."""
    norm: kernels.Node = z.grad_fn  # type: ignore[assignment]
    if not norm.prepared.can_take_activation or saved_tensor_hooks():
        return _without_fusion(z, norm, sources, record)
    record.update(_UNSEEN)
    if record["recompute"]:
        x, _, _ = sources
        recompute.begin(z, x, norm)
    return tensors.watch(z, _Unused(norm, sources, record))


def _without_fusion(
    z: Tensor, norm: kernels.Node, sources: nodes.Sources, record: Record
) -> Tensor:
    (x, _, _), problem = sources, norm.context.call.problem
    is_hooked = saved_tensor_hooks() is not None
    if problem.activation or problem.residual:
        parts = "add" if problem.residual else None, problem.activation_name
        records.note_fused(record, " + ".join(filter(None, parts)))
    elif is_hooked:
        records.note_unfused(record, records.HOOKED)
    else:
        records.note_unfused(record, _HAS_BATCH_OPTIONS if problem.has_batch_options else _UNSERVED)
    is_plain = not (problem.residual or problem.has_batch_options)
    if record["recompute"] and is_plain and not is_hooked and recompute.begin(z, x, norm):
        return tensors.watch(z, recompute.FOLLOWER)
    return z
