"""The general path. It finds or prepares any call, runs it, and publishes it for the front."""

import contextlib
import ctypes
from collections.abc import Sequence

import torch

from bnorm import settings
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.call.ahead import front as machine
from bnorm.dispatch import cache, health
from bnorm.host import stacks
from bnorm.torch import checkpointing, internals
from bnorm.torch.override import tally
from bnorm.torch.override.calls import NO_MEMORY, Backward, Forward, LeftError, Maybe, Results
from bnorm.torch.override.tally import Outcome

_AS_IT_IS = contextlib.nullcontext()

is_on = ctypes.c_int64()
front: machine.Front | None = None  # `registration` sets it, once it has passed its self-test.


class Known:
    """What becomes of the calls with one signature."""

    def __init__(
        self, tensors: Sequence[Maybe], training: bool, eps: float, mask: int | None
    ) -> None:
        operation = "backward" if mask is not None else "forward" if training else "infer"
        self.call: Forward | Backward | None = None
        self.is_lasting = self._is_publishable = True
        try:
            if mask is None:
                self.call = Forward(tensors, training, eps)
            else:
                self.call = Backward(tensors, training, eps, mask)
            self.outcome = Outcome(operation, self.call.found.backend)
        except LeftError as reason:
            self.outcome = Outcome(operation, None, str(reason))
            self.is_lasting = str(reason) != NO_MEMORY  # A signature does not show that.
            settings.log.info("enable leaves a call of %s to PyTorch: %s", operation, reason)
        self._flags, self._eps = training << 1 | (0 if mask is None else mask << 2 | 1), eps
        self._slot: bytes | None = None

    def publish(self, to: machine.Front, tensors: Sequence[Maybe], generation: int) -> None:
        """The front takes a call whose tensors the native kernels can read as they are."""
        if self._slot is None and self._is_publishable:
            call, served = self.call, None
            if call is not None:
                published = call.found.kernel.published if call.is_direct else None
                launch = published and published(call.running)
                served = launch and (launch, call.result)
            if call is None or served:
                described = [
                    t if t is None else (dtype_name(t.dtype), t.shape, t.stride()) for t in tensors
                ]
                counter = ctypes.addressof(tally.counter_of(self.outcome))
                threads = torch.get_num_threads()
                self._slot = to.slot(self._flags, threads, self._eps, described, counter, served)
            self._is_publishable = self._slot is not None
        if self._slot is not None:
            to.publish(self._slot, generation)


def serve(
    tensors: Sequence[Maybe], training: bool, momentum: float, eps: float, mask: int | None
) -> Results | None:
    """Return the results, or None to leave the call to PyTorch. A backward has a `mask` of bits."""
    generation, options = cache.generation.value, (Known, training, eps, mask)
    in_config = settings.open_blocks.value and mask is None
    with (
        internals.without_torch_function(),
        checkpointing.as_in_first_forward() if in_config else _AS_IT_IS,
    ):
        if (known := cache.find(tensors, options)) is None:
            known = Known(tensors, training, eps, mask)
            if known.is_lasting:
                cache.keep(tensors, options, known)
        outcome, results = known.outcome, None
        try:
            results = known.call and known.call(tensors, momentum)
        except LeftError as reason:
            outcome = Outcome(outcome.operation, None, str(reason))
        except RuntimeError as error:
            if not health.is_out_of_memory(error):
                raise
            outcome = Outcome(outcome.operation, None, "there was too little memory")
        tally.in_python[outcome] += 1
        is_usual = known.is_lasting and not (settings.open_blocks.value or stacks.this.is_small)
        if front is not None and is_usual and outcome is known.outcome:
            known.publish(front, tensors, generation)
    return results
