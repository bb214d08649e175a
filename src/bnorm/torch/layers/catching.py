"""Run a subclass's own forward, and take over its call of `batch_norm`."""

from typing import Any

import torch
from torch import Tensor, nn

from bnorm.definition import batching
from bnorm.definition.operands import RunningStats
from bnorm.errors import UnsupportedError
from bnorm.torch import internals, routes
from bnorm.torch.fusion import records
from bnorm.torch.layers import options
from bnorm.torch.layers.adopted import Adopted
from bnorm.torch.ops import stock
from bnorm.torch.ops.request import Key, Request


class _Catch(internals.OwnMode):
    """It is in force for one layer's forward, and on its thread alone."""

    def __init__(self, layer: Adopted) -> None:
        super().__init__()
        self.layer, self.has_caught = layer, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (call := stock.recognize(func, args, kwargs or {})) is None:
            return func(*args, **(kwargs or {}))
        self.has_caught = True
        return self.normalize(call)

    def normalize(self, call: stock.Call) -> Tensor:
        x, mean, var, weight, bias, training, momentum, eps = call
        key, record = None, self.layer._bnorm_record
        if type(x) is Tensor and type(eps) is type(momentum) is float:
            key = Key((x, weight, bias, mean, var, None), (Adopted, training, momentum, eps))
            if (z := routes.repeat(key.arrays, key.conditions, record)) is not None:
                return z
        return routes.normalize(call.as_request()._replace(key=key), record)


class _CatchWithOptions(_Catch):
    """For a layer in training mode that is synchronized, or has been given options."""

    def __init__(self, layer: Adopted) -> None:
        super().__init__(layer)
        self.before = {
            name: buffer.clone()
            for name, buffer in layer.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        }

    def put_back(self, *names: str) -> None:
        for name in self.before.keys() & names:
            internals.buffers(self.layer)[name].data.copy_(self.before.pop(name))

    def normalize(self, call: stock.Call) -> Tensor:
        request = call.as_request()
        if request.running is not None:
            request = self._with_options(request, request.running, self.layer._bnorm_options())
        return routes.normalize(request, self.layer._bnorm_record)

    def _with_options(
        self, request: Request, running: RunningStats, given: dict[str, Any]
    ) -> Request:
        if not given:
            return request._replace(peers=self.layer._bnorm_peers())
        if running.mean is not None and "num_batches_tracked" in self.before:
            # The layer's own forward has counted the batch, which the options may yet leave out.
            self.put_back("num_batches_tracked")
            running = running._replace(counter=self.layer.num_batches_tracked)
        if given.get("frozen") and running.mean is not None:
            inputs = request.inputs._replace(mean=running.mean, var=running.var)
            return request._replace(inputs=inputs, running=None)
        if (renorm := batching.check_limits(given.get("renorm"))) is not None:
            renorm = options.renormalization(running, request.inputs.x, 1, renorm)  # type: ignore[assignment]
        running = running._replace(skip_nonfinite=bool(given.get("skip_nonfinite")))
        if given.get("update_once") and options.is_second_forward():
            running = RunningStats(running.rule)
        batch_options = batching.of(None, given.get("ghost"), renorm)
        return request._replace(
            options=request.options._replace(batch_options=batch_options),
            running=running,
            peers=self.layer._bnorm_peers(),
        )


def forward(layer: Adopted, *args: Any, **keywords: Any) -> Any:
    has_options = layer._bnorm_changes_training()
    with (_CatchWithOptions if has_options else _Catch)(layer) as catch:
        result = layer._bnorm_original.forward(layer, *args, **keywords)
    if catch.has_caught:
        return result
    # PyTorch's SyncBatchNorm communicates by itself.
    lost = [*layer._bnorm_options()] if has_options else []
    if layer._bnorm_peers() and not isinstance(layer, nn.SyncBatchNorm):
        lost.append("synchronization")
    if lost and isinstance(catch, _CatchWithOptions):
        catch.put_back(*catch.before)
        raise UnsupportedError(
            f"{type(layer).__name__} cannot have {' or '.join(lost)}, since its forward does not "
            "call batch_norm. Have it call torch.nn.functional.batch_norm, or leave this layer out"
        )
    if layer._bnorm_record is not None and torch.is_grad_enabled():
        records.note_unfused(layer._bnorm_record, "its own forward did not call batch_norm")
    return result


forward_outside_compiler = internals.outside_compiler(forward)
