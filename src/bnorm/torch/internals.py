"""Every private name of PyTorch's that the adapter uses, and why. Run with 2.11 to 2.14."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.autograd import forward_ad, profiler
from torch.nn.modules import batchnorm
from torch.utils import _python_dispatch, _pytree

from bnorm.arrays.torch_tensors import users_of

# The base of every BatchNorm module, whatever its rank.
BatchNormBase = batchnorm._BatchNorm

# Whether something must see each operation, which a kernel on raw memory would hide from it. There
# is no public way to ask.
transforms_active = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
is_batched = torch._C._functorch.is_legacy_batchedtensor


def is_jit_tracing() -> bool:
    return torch._C._is_tracing()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    return bool(
        transforms_active()
        or dispatch_modes()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_profiling() -> bool:
    """A `record_function` costs a third of a small call, even when nothing listens."""
    return profiler._is_profiler_enabled


# The backward pass that is running, or -1. It tells one pass from the next, and shows that a
# forward is checkpointing's second.
backward_pass = torch._C._current_graph_task_id

# Not None while the compiler is at work. `is_compiling` says so only from 2.13 on.
compilation = CompileContext.try_get

# What any tensor subclass needs, to run an operation without being asked about it again.
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_dispatch = torch._C._DisableTorchDispatch
subclasses_are_asked = torch._C._is_torch_function_enabled
NOT_ASKED = torch._C._disabled_torch_function_impl
map_only = _pytree.tree_map_only
leaves = _pytree.tree_leaves

# Its home is private, and it is the rule by which PyTorch's BatchNorm lays out its result.
suggested_format = torch._prims_common.suggest_memory_format

# timm's layers check their input with it.
ASSERT = torch._assert

# Where `torch.nn.functional` finds functions that `torch` does not export.
NN_FUNCTIONS = torch._C._nn


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """To finish work that began before a transform or a mode was entered."""
    with (
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_subclasses(),
    ):
        yield


# The count of a tensor's writes in place, by which autograd itself notices them.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


def without_memory(kind: type, like: Tensor) -> Any:
    """A tensor that has only a description. C++ that asks for its address gets an error."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), None, None, like.dtype, torch.strided, like.device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def current_stream(device: int) -> Hashable:
    """`torch.cuda.current_stream` is this, and several microseconds of checks."""
    return torch._C._cuda_getCurrentStream(device)


def as_stream(found: Any) -> Any:
    return torch.cuda.Stream(stream_id=found[0], device_index=found[1], device_type=found[2])


def has_own_memory(tensor: Tensor) -> bool:
    """Not a wrapper subclass. One that overrides nothing has inherited this very function."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None. A pair within it hides it, and so must call it."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def holders(tensor: Tensor) -> int:
    """Its Python object, and each view, saved variable and running operation that refers to it."""
    return tensor._use_count()  # type: ignore[attr-defined]


def owns_its_memory(tensor: Tensor) -> bool:
    """Nothing else lies in its storage, and no hook waits for its gradient."""
    storage = tensor.untyped_storage()
    return (
        users_of(storage) == 1
        and storage.resizable()  # NumPy's memory is not, nor memory that NumPy has seen
        and not (tensor._backward_hooks or tensor.retains_grad)
    )


# `torch.utils.swap_tensors` is this and ten microseconds of checks.
exchange = torch._C._swap_tensor_impl


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, less what it does on every call for transforms, which never come here."""
    # The node's own `apply` looks up which of `backward` and `vjp` to call, each time.
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def members(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its parameters and buffers. `Module.__getattr__` takes a microsecond for each."""
    return module._parameters, module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def remove_hooks(module: nn.Module, *functions: Any) -> None:
    """A handle does not survive a copy, so a hook can be found again only here."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def drop_hooks(module: nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def check_rank(module: BatchNormBase, x: Tensor) -> None:
    module._check_input_dim(x)


def quantization_fusers() -> dict[tuple[type, ...], Any]:
    """`fuse_modules` finds its methods here, by exact type."""
    from torch.ao.quantization import fuser_method_mappings

    return fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD
