"""Watch one call of a model, to find the BatchNorms that can be folded into the layer before."""

import collections
import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bnorm.torch import internals
from bnorm.torch.fusion import spellings
from bnorm.torch.layers import frozen, takeover, trial
from bnorm.torch.layers.base import STOCK
from bnorm.torch.layers.options import WithOptions
from bnorm.torch.layers.reverted import REVERTED
from bnorm.torch.tools import bytecode
from bnorm.torch.tools.paths import Method, Paths, Site

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LINEAR = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED, nn.Linear)
_METHODS = ("forward", "_conv_forward", "_output_padding", "__call__")


class Pair(NamedTuple):
    before: Any
    eps: float
    children: list[nn.Module]  # what the BatchNorm applies to its result


class _Output:
    def __init__(self, maker: nn.Module, tensor: Tensor) -> None:
        self.maker, self.tensor, self.rank, self.dtype = (
            maker,
            weakref.ref(tensor),
            tensor.dim(),
            tensor.dtype,
        )
        self.users: set[nn.Module] = set()


class Watch(torch.overrides.TorchFunctionMode):
    """Notes which module was running when each layer's output, or its own tensors, were used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._running = model, [model]
        self._has_hooks = {m for m in model.modules() if internals.has_forward_hooks(m)}
        self._sites = collections.defaultdict[nn.Module, set[Site]](set)
        self._calls = collections.Counter[nn.Module]()
        self._outputs: dict[int, _Output] = {}
        self._given: dict[nn.Module, tuple[_Output | None, int]] = {}
        self._steps = collections.defaultdict[nn.Module, list[Any]](list)
        self._owners = collections.defaultdict[int, set[nn.Module]](set)  # by storage
        for module in model.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._owners[self._storage(tensor)].add(module)
        self._owners.pop(0, None)

    @staticmethod
    def _storage(tensor: Tensor) -> int:
        is_plain = tensor.layout == torch.strided and not internals.is_wrapper_subclass(tensor)
        is_built = not nn.parameter.is_lazy(tensor)
        return tensor.untyped_storage().data_ptr() if is_built and is_plain else 0

    def _output(self, value: Any) -> _Output | None:
        found = self._outputs.get(id(value))
        return found if found is not None and found.tensor() is value else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in spellings.METADATA and func is not internals.ASSERT:
            user = self._running[-1]
            self._steps[user].append(func)
            for value in internals.leaves((args, kwargs)):
                if output := self._output(value):
                    output.users.add(user)
                elif isinstance(value, Tensor) and self._storage(value) in self._owners:
                    self._owners[self._storage(value)].add(user)
        return func(*args, **(kwargs or {}))

    def _caller(self) -> Site:
        """Return the instruction that called the module whose hook is running."""
        frame: Any = inspect.currentframe()
        while frame.f_globals.get("__name__") in (__name__, nn.Module.__module__):
            frame = frame.f_back
        code = bytecode.code_of(frame.f_code)
        owner = frame.f_locals.get(bytecode.name_of_self(frame.f_code))
        return Site(
            Method(owner if isinstance(owner, nn.Module) else self._running[-1], code),
            code.call_at(frame.f_lasti),
        )

    def _enter(self, module: nn.Module, args: Any, keywords: Any) -> None:
        self._steps[self._running[-1]].append(module)
        if module is not self._model:
            self._sites[module].add(self._caller())
        self._running.append(module)
        self._calls[module] += 1
        given = [each for each in (*args, *keywords.values()) if each is not None]
        self._given[module] = self._output(given[0]) if given else None, len(given)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._running.pop()
        if isinstance(module, _LINEAR) and isinstance(result, Tensor):
            self._outputs[id(result)] = _Output(module, result)

    def run(self, call: Callable[[], list[Tensor]]) -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(
                        module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(self)
            results = call()
        gc.collect()  # an output that is still alive then has been kept by something
        return results

    def coarsest(self) -> float:
        """Return the spacing of the least exact type that a layer gave."""
        kinds = {
            output.dtype for output in self._outputs.values() if output.dtype.is_floating_point
        }
        return max((torch.finfo(kind).eps for kind in kinds), default=0.0)

    def _is_shared(self, module: nn.Module) -> bool:
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        return any(self._owners.get(self._storage(each), set()) - {module} for each in own)

    def _against_layer(self, norm: Any, output: _Output) -> str | None:
        layer, axis = output.maker, norm.axis if isinstance(norm, WithOptions) else 1
        name, base = type(layer).__name__, next(kind for kind in _LINEAR if isinstance(layer, kind))
        weight: Any = layer.weight
        if parametrize.is_parametrized(layer) or type(weight) is not nn.Parameter:
            return f"the weight of the {name} before it is parametrized"
        if self._calls[layer] > 1:
            return f"the {name} before it is called twice"
        if any(
            method in vars(layer)
            or getattr(type(layer), method, None) != getattr(base, method, None)
            for method in _METHODS
        ):
            return f"the {name} before it is a subclass that adds behaviour"
        if layer in self._has_hooks:
            return f"the {name} before it has hooks"
        if output.users - {norm} or output.tensor() is not None:
            return f"the output of the {name} before it has a second user"
        if self._is_shared(layer):
            return f"a parameter of the {name} before it is tied, or is used elsewhere"
        features = output.rank - 1 if base is nn.Linear else output.rank - weight.dim() + 1
        if axis % output.rank != features:
            return f"the features of the {name} before it are not its channel axis"
        return None

    def _formula(self, norm: Any, output: _Output) -> tuple[float, list[nn.Module]] | None:
        """Return eps and the children that follow, if its forward is no more than that."""
        if "forward" in vars(norm):
            return None
        if isinstance(norm, WithOptions):
            return (norm.eps, []) if type(norm) in {*STOCK, *REVERTED.values()} else None
        if frozen.looks_frozen(norm):
            case = trial.Case(output.rank, torch.float32, needs_gradient=False)
            found = trial.find(norm, type(norm), case)
            return found and (found.eps, [getattr(norm, name) for name in found.children])
        first, *children = self._steps[norm] or [None]
        is_formula = first is F.batch_norm and all(isinstance(c, nn.Module) for c in children)
        return (norm.eps, children) if is_formula else None

    def pair(self, norm: Any, paths: Paths) -> Pair | str:
        """Return the layer that `norm` folds into, or the reason why it cannot fold."""
        output, arguments = self._given.get(norm, (None, 0))
        if self._calls[norm] != 1:
            return "it is called twice" if self._calls[norm] else "it was not called"
        if output is None:
            return "its input does not come straight from a convolution or a Linear"
        if norm.running_mean is None or norm.running_var is None:
            return "it has no stored statistics"
        if arguments > 1:
            return "it is given a residual or a mask"
        if norm in self._has_hooks or parametrize.is_parametrized(norm) or self._is_shared(norm):
            return "it has hooks, or its parameters are used elsewhere"
        if reason := self._against_layer(norm, output):
            return reason
        formula = self._formula(norm, output)
        if formula is None:
            return "it is a subclass that adds behaviour"
        return paths.obstacle(output.maker, norm) or Pair(output.maker, *formula)

    def pairs(self) -> dict[nn.Module, Pair | str]:
        paths = Paths(self._model, self._sites)
        return {m: self.pair(m, paths) for m in self._model.modules() if takeover.is_layer(m)}
