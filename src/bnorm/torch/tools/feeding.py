"""The batches that `recalibrate` and `diagnose` take, and how a model is called on one."""

import contextlib
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from bnorm.errors import BadTypeError, BadValueError
from bnorm.torch import internals

Call = Callable[[nn.Module, Any], object]

_MOST_KEPT = 1 << 30


def on_its_device(model: nn.Module, value: object) -> object:
    device = next((buffer.device for buffer in model.buffers()), None)
    return internals.map_only(Tensor, lambda tensor: tensor.to(device), value)


def usual_call(model: nn.Module, batch: object) -> object:
    if isinstance(batch, tuple | list) and len(batch) > 2:
        raise BadValueError(
            f"a batch has {len(batch)} parts, and any of them could be an input. Say which are, "
            "as with call=lambda model, batch: model(*batch[:2])"
        )
    given = batch[0] if isinstance(batch, tuple | list) and batch else batch
    given = on_its_device(model, dict(given) if isinstance(given, Mapping) else given)
    return model(**given) if isinstance(given, dict) else model(given)


def copied(batch: object) -> object:
    """A model may write to its input."""
    return internals.map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)


class Batches:
    """It gives all the user's batches each time that it is read, or raises.

    An iterator is read once. If it `may_repeat`, its batches are kept as pickles, which are deep
    copies of a known size.
    """

    def __init__(self, given: Iterable[object], may_repeat: bool, way_out: str) -> None:
        if isinstance(given, Tensor | np.ndarray | Mapping) or not isinstance(given, Iterable):
            kind = type(given).__name__
            raise BadTypeError(
                f"batches is of type {kind}; pass an iterable of batches, such as [x]"
            )
        self._given, self._way_out = given, way_out
        self._kept: list[bytes] | None = [] if may_repeat and isinstance(given, Iterator) else None
        self._room, self.count, self.expected = _MOST_KEPT, -1, None
        with contextlib.suppress(Exception):  # A loader of a stream may raise anything here.
            self.expected = operator.length_hint(given) or None

    def _keep(self, batch: object) -> None:
        if self._kept is not None:
            try:
                self._kept.append(pickle.dumps(copied(batch)))
                self._room -= len(self._kept[-1])
            except Exception:
                self._room = -1
            self._kept = self._kept if self._room >= 0 else None

    def __iter__(self) -> Iterator[object]:
        is_first, source, count = self.count < 0, self._given, 0
        if not is_first and isinstance(source, Iterator):
            if self._kept is None:
                raise BadValueError(
                    "the batches are needed again, but they come from an iterator, and cannot be "
                    f"kept in 1 GB. Pass a list or a loader, or {self._way_out}"
                )
            source = map(pickle.loads, self._kept)
        for count, batch in enumerate(source, 1):  # noqa: B007
            if is_first:
                self._keep(batch)
            yield batch
        if not is_first and count != self.count:
            raise BadValueError(
                f"there were {self.count} batches at first, and {count} when they were read again. "
                f"Pass a list or iter(batches), or {self._way_out}"
            )
        self.count = count
