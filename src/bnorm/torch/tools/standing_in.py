"""A copy of a model, which the tools run so that the user's own stays as it is."""

import contextlib
import copy
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bnorm.errors import BadValueError
from bnorm.torch import internals
from bnorm.torch.layers import swap

_set = object.__setattr__  # A module's own may pass the assignment on to another.


def is_distributed(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_sharded(model: nn.Module) -> bool:
    tensors = *model.parameters(), *model.buffers()
    return any(map(internals.is_sharded, model.modules())) or any(map(is_distributed, tensors))


def _put_back(buffers: dict[str, Tensor], name: str, tensor: Tensor, values: Tensor) -> None:
    buffers[name] = tensor
    if tensor.shape != values.shape:  # An observer for quantization resizes its buffers.
        tensor.data = values
    elif not torch.equal(tensor, values):
        tensor.detach().copy_(values)


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Afterwards every mode and buffer is as it was."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            for name, tensor in (buffers := internals.buffers(module)).items():
                if tensor is None or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                    continue
                stack.callback(_put_back, buffers, name, tensor, tensor.detach().clone())
        yield


def _copied(value: Any, memo: dict[int, object]) -> Any:
    """As `deepcopy`, but what cannot be copied is shared, as a lock or a process group is."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > known:  # These may be half made.
            memo.popitem()
    if isinstance(value, Tensor):  # It has a history, as the weight under `weight_norm` has.
        return memo.setdefault(id(value), value.detach().clone())
    if type(value) is tuple:
        return tuple(_copied(each, memo) for each in value)
    try:
        twin = memo[id(value)] = copy.copy(value)
    except Exception:
        return value
    if isinstance(twin, list):
        twin[:] = [_copied(each, memo) for each in value]
    elif isinstance(
        table := twin if isinstance(twin, dict) else getattr(twin, "__dict__", 0), dict
    ):
        table.update({key: _copied(each, memo) for key, each in table.items()})
    return twin


def _twins(model: nn.Module) -> dict[nn.Module, nn.Module]:
    twins = {m: object.__new__(type(m)) for m in model.modules() if not internals.is_scripted(m)}
    memo: dict[int, object] = {id(module): twin for module, twin in twins.items()}
    for module, twin in twins.items():
        # What a class leaves out of its pickle is not the model's, as Lightning's trainer is not.
        kept: Any = vars(module)
        with contextlib.suppress(Exception):
            kept = dict(module.__getstate__())
        own = vars(module).items()
        vars(twin).update({k: _copied(v, memo) if kept.get(k) is v else v for k, v in own})
    return twins


class StandIn:
    """Its `model` is in eval mode. A sharded model cannot be copied, and stands in for itself."""

    def __init__(self, given: nn.Module) -> None:
        # DistributedDataParallel would exchange buffers on each call.
        is_wrapped = isinstance(given, nn.parallel.DistributedDataParallel)
        self.original = given.get_submodule("module") if is_wrapped else given
        self.prefix = "module." * is_wrapped
        if any(map(nn.parameter.is_lazy, (*given.parameters(), *given.buffers()))):
            raise BadValueError("the model has lazy layers that are not built yet; call it first")
        self.is_sharded = is_sharded(given)
        self._twins = {} if self.is_sharded else _twins(self.original)
        self.model = self._twins.get(self.original, self.original)
        self.layers = {name: m for name, m in self.model.named_modules() if swap.is_layer(m)}
        self.called = set[nn.Module]()
        self.strays = list[nn.Module]()  # These BatchNorms have run, and `modules()` lacks them.

        with contextlib.ExitStack() as stack:
            stack.enter_context(preserved(self.model) if self.is_sharded else self._aliased())
            if not self.model.training:
                self.model.train()  # A model's own `train` may keep some layers frozen.
            self.in_training = {name for name, layer in self.layers.items() if layer.training}
            self.model.eval()
            self._modes = {module: module.training for module in self.model.modules()}

    def trains_in_eval_mode(self, module: nn.Module) -> bool:
        return self._modes[module]

    @contextlib.contextmanager
    def _aliased(self) -> Iterator[None]:
        """A closure, in the model or in the user's `call`, may refer to the original modules.

        For that while they have the copy's attributes, so such a call too works on the copy.
        """
        own = [(module, type(module), vars(module)) for module in self._twins]
        try:
            for module, twin in self._twins.items():
                _set(module, "__class__", type(twin))
                _set(module, "__dict__", vars(twin))
            yield
        finally:
            for module, kind, attributes in own:
                _set(module, "__class__", kind)
                _set(module, "__dict__", attributes)

    @contextlib.contextmanager
    def with_modes(self, modes: Mapping[nn.Module, bool]) -> Iterator[None]:
        """The other modules are as `eval()` leaves them. Afterwards each buffer is as it was."""
        with preserved(self.model):
            for module, training in self._modes.items():
                module.training = modes.get(module, training)
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the model in this block, eagerly and without gradients."""
        thread = threading.get_ident()

        def notice(module: nn.Module, args: object) -> None:
            if not swap.is_batch_norm(module) or threading.get_ident() != thread:
                return
            if (module := self._twins.get(module, module)) in self._modes:
                self.called.add(module)
            elif module.training and module.track_running_stats:
                self.strays[:] = self.strays or [module]
                stack.enter_context(preserved(module))  # The copy may share it with the original.

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._aliased())
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            stack.enter_context(register_module_forward_pre_hook(notice))
            yield
