"""The batches that `recalibrate` and `diagnose` take, and how a model is called on one."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor, nn

from bnorm.errors import BadTypeError
from bnorm.host.progress import bar
from bnorm.torch import internals

Call = Callable[[nn.Module, Any], object]


def usual_call(model: nn.Module, batch: Any) -> object:
    device = next((buffer.device for buffer in model.buffers()), None)
    given = batch[0] if isinstance(batch, tuple | list) and batch else batch
    given = dict(given) if isinstance(given, Mapping) else given
    given = internals.map_only(Tensor, lambda tensor: tensor.to(device), given)
    return model(**given) if isinstance(given, dict) else model(given)


def check(batches: object) -> None:
    if isinstance(batches, Tensor | np.ndarray | Mapping) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise BadTypeError(f"batches is of type {kind}; pass an iterable of batches, such as [x]")


def unwrapped(model: nn.Module) -> nn.Module:
    """DistributedDataParallel would exchange buffers on each call."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def progress(title: str, batches: Iterable[Any]) -> AbstractContextManager[Callable[[], None]]:
    """Show a bar, with a function that counts one more batch as done."""
    total = None
    with contextlib.suppress(Exception):  # A loader of a stream may raise anything here.
        total = operator.length_hint(batches) or None
    return bar(title, total)
