"""The private names of PyTorch's that the adapter uses, and why. Run with 2.11 to 2.16.

The only others are the methods that a layer overrides, and the fields in `ops.kernels.Node`.
"""

import contextlib
import ctypes
import functools
import operator
import random
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from operator import call
from types import FrameType
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.autograd import forward_ad, profiler
from torch.autograd.graph import Node
from torch.nn.modules import _functions, batchnorm, instancenorm
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _python_dispatch, _pytree

from bnorm.arrays.torch_tensors import INTERCEPTORS
from bnorm.arrays.torch_tensors import is_intercepted as is_intercepted

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Keywords = dict[str, object] | None  # as `__torch_function__` is given them

# Modules

# The base of every BatchNorm module, whatever its rank.
BatchNormBase = batchnorm._BatchNorm
InstanceNormBase = instancenorm._InstanceNorm

# It is what PyTorch's SyncBatchNorm calls.
sync_batch_norm = _functions.SyncBatchNorm.apply

# A module's tables. `Module.__getattr__` takes a microsecond to look up each entry.
parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")


def is_member(module: nn.Module, name: str) -> bool:
    """Whether it names a parameter, a buffer or a child."""
    return name in module._parameters or name in module._buffers or name in module._modules


def is_scripted(module: nn.Module) -> bool:
    """PyTorch is removing TorchScript, and this runs whenever any module gets a child."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def traced_name(module: nn.Module) -> str:
    """Return the name of the class that a traced module was made from."""
    return vars(module).get("_name", "")


def check_rank(module: BatchNormBase, x: Tensor) -> None:
    module._check_input_dim(x)


def accept_any_rank(module: nn.Module) -> None:
    vars(module)["_check_input_dim"] = lambda x: None


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hook(module: nn.Module, function: object) -> bool:
    return function in module._forward_hooks.values()


def remove_forward_hooks(module: nn.Module, *functions: object) -> list[object]:
    """Remove these hooks, or all if none is named, and return those that were there.

    A handle does not survive a copy, so a hook can be found again only in these tables.
    """
    removed: list[object] = []
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if not functions or hook in functions]:
            removed.append(hooks.pop(key))
            module._forward_hooks_always_called.pop(key, None)
    return removed


Tables = tuple[dict[str, Any], dict[str, Any]]


def swap_tables(module: nn.Module, new: Tables) -> Tables:
    """Give a module other parameters and buffers, and return those that it had."""
    old = module._parameters, module._buffers
    vars(module).update(_parameters=new[0], _buffers=new[1])
    return old


# The method by which a module takes its own part of a state dict. Its hooks cannot replace it.
LOAD_OWN_STATE = "_load_from_state_dict"


def running_modules() -> set[nn.Module]:
    """Return the modules whose calls have begun on this thread, and have not ended."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {f.f_locals["self"] for f in frames if f.f_code.co_qualname == "Module._call_impl"}


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, of either kind, gathers this module's parameters for each call."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def quantization_tables() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the tables in which `fuse_modules` and `convert` look up a module's exact class.

    PyTorch is removing this package, and both are empty where it has gone.
    """
    try:
        from torch.ao.quantization import fuser_method_mappings, quantization_mappings
    except ImportError:
        return {}, {}
    fusers = fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD
    return fusers, quantization_mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS


# Things that must see each operation, which a kernel on raw memory would hide from them. There is
# no public way to ask for any of these.

transforms_active = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled


class OwnMode(TorchFunctionMode):
    """A function mode of bnorm's, from which a kernel has nothing to hide."""


def is_jit_tracing() -> bool:
    return torch._C._is_tracing()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_foreign_function_mode() -> bool:
    """A default device is a function mode too, but it acts on constructors alone."""
    modes = torch.overrides._get_current_function_mode_stack() if _has_function_modes() else ()
    return not all(isinstance(mode, OwnMode | _device.DeviceContext) for mode in modes)


def is_profiling() -> bool:
    """A `record_function` costs a third of a small call, even when nothing listens."""
    return profiler._is_profiler_enabled


def is_observed() -> bool:
    """Whether anything at all looks at the operations that run, the profiler included."""
    return (
        any(map(call, INTERCEPTORS))
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
        or (_has_function_modes() and has_foreign_function_mode())
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide bnorm's own work from every transform, dispatch mode and subclass."""
    with (
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_subclasses(),
    ):
        yield


# The compiler

# It is not None while the compiler inspects its inputs. `is_compiling` says so only from 2.13 on.
compilation = CompileContext.try_get


def is_exporting() -> bool:
    """In PyTorch 2.11 the public function is true under `torch.compile` too. The flag is not."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def after_each_compilation(callback: Callable[[object], None]) -> None:
    """Call this only while the compiler is at work. It forgets its callbacks when it is reset."""
    handler = torch._dynamo.callback_handler
    if callback not in handler.end_callbacks:
        handler.register_end_callback(callback)


_COMPILED_AUTOGRAD = "torch._dynamo.compiled_autograd"


def in_compiled_autograd() -> bool:
    return _COMPILED_AUTOGRAD in sys.modules and (
        sys.modules[_COMPILED_AUTOGRAD].in_compiled_autograd_region
    )


def is_followed() -> bool:
    """Whether something follows a backward: this is `is_intercepted` or `in_compiled_autograd`."""
    return (
        (_COMPILED_AUTOGRAD in sys.modules and in_compiled_autograd())  # It cannot trace the rest.
        or any(map(call, INTERCEPTORS))
        or forward_ad._current_level >= 0
    )


def outside_compiler(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Do what `torch.compiler.disable` does, without its two seconds to import Dynamo."""
    return torch._disable_dynamo(function)


def never_compile(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep Dynamo from starting on this function or on what it calls, at no cost to a call.

    Where Dynamo is tracing the function's caller, it still follows the call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


# Tensors

# A tensor subclass needs this to run an operation without being asked about it again.
without_subclasses = torch._C.DisableTorchFunctionSubclass
map_only = _pytree.tree_map_only
leaves = _pytree.tree_leaves

without_torch_function = torch._C.DisableTorchFunction
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def suggested_format(x: Tensor) -> torch.memory_format:
    """Return what `suggest_memory_format` does in C++, whose port to Python imports SymPy.

    That is channels-last if the strides rise in that order, and x does not look like a column.
    """
    if torch.compiler.is_compiling():
        return torch._prims_common.suggest_memory_format(x)
    if x.dim() not in _CHANNELS_LAST or not (least := x.stride(1)):
        return torch.contiguous_format
    for axis in 1, *range(x.dim() - 1, 1, -1), 0:
        size, stride = x.shape[axis], x.stride(axis)
        if size == 0 or stride < least or (axis == 0 and least == x.stride(1)):
            return torch.contiguous_format
        least = stride * size
    return _CHANNELS_LAST[x.dim()]


def result_format(x: Tensor) -> torch.memory_format:
    """Return the format that PyTorch's BatchNorm gives its result, if the vectors are dense."""
    for order in torch.contiguous_format, torch.channels_last, torch.channels_last_3d:
        if x.is_contiguous(memory_format=order):
            return order
    return suggested_format(x)


# timm's layers check their input with it.
ASSERT = torch._assert

# `torch.nn.functional` finds here the functions that `torch` does not export.
NN_FUNCTIONS = torch._C._nn

# The count of a tensor's writes in place, by which autograd itself notices them.
version: Callable[[Tensor], int] = operator.attrgetter("_version")

# All that can change about a tensor's values, or about its place in the graph.
stamp: Callable[[object], object] = operator.attrgetter("_version", "grad_fn", "requires_grad")

# It is (0, node, None, False) for a node's result that nobody has changed or hooked.
history: Callable[[Tensor], object] = operator.attrgetter(
    "_version", "grad_fn", "_backward_hooks", "retains_grad"
)

# FSDP and the compiler read these properties, which reveal no value.
PRIVATE_METADATA = ("_base", "_version")


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """A subclass that overrides nothing has inherited this very function."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_alias(tensor: Tensor, other: Tensor) -> bool:
    return tensor is other or torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


_has_storage = torch._C._has_storage


def has_memory(tensor: Tensor) -> bool:
    """A batched gradient has none, nor has a lazy zero, or a tensor that outlived a transform."""
    return _has_storage(tensor) and not tensor._is_zerotensor()


def current_stream(tensor: Tensor) -> Hashable:
    """Return a CUDA tensor's current stream, or None. The public function takes microseconds."""
    return torch._C._cuda_getCurrentStream(tensor.get_device()) if tensor.is_cuda else None


# Autograd

# The backward pass that is running, or -1.
_backward_pass = torch._C._current_graph_task_id

# The innermost pair of saved-tensor hooks, or None.
saved_tensor_hooks: Callable[[], tuple[Callable[[Tensor], object], Callable[[object], Tensor]]] = (
    functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
)


def is_in_checkpoint() -> bool:
    """Whether saved tensors go to the hooks of activation checkpointing, in either forward."""
    pack, _ = saved_tensor_hooks() or (None, None)
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def is_recomputation() -> bool:
    """Whether activation checkpointing is running a forward again.

    Nothing records that, so this looks at the callers. PyTorch's newer checkpoints repeat the
    forward in `recompute_fn`, and all others in the backward of an autograd function. A hook runs
    in a backward pass too, but under neither.
    """
    if _backward_pass() == -1 and not saved_tensor_hooks():
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        place = frame.f_globals.get("__name__"), frame.f_code.co_qualname
        if place == ("torch.autograd.graph", "_engine_run_backward"):
            return False
        module, name = place
        if (module == "torch.utils.checkpoint" and name.endswith(".recompute_fn")) or (
            module == "torch.autograd.function" and name.startswith("BackwardCFunction.apply")
        ):
            return True
        frame = frame.f_back
    return False


def open_checkpoints() -> list[tuple[object, str]]:
    """Return each checkpoint whose forward is running, and where it keeps what it will run again.

    A module that runs inside the forward of an autograd function is taken to be in a checkpoint.
    """
    found = list[tuple[object, str]]()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_name == "_engine_run_backward":
            break
        if module == "torch.utils.checkpoint" and (steps := frame.f_locals.get("gen")):
            if torch.is_grad_enabled() or is_in_checkpoint():
                found.append((steps.gi_frame.f_locals.get("new_frame"), "recompute_fn"))
        elif code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            needs_gradient = getattr(node := frame.f_locals["ctx"], "next_functions", None)
            found += [(node, "run_function")] if needs_gradient else []
    if is_in_checkpoint() and not (found or is_recomputation()):  # It is made of hooks alone.
        found.append((saved_tensor_hooks()[0], "recompute_fn"))
    return found


def is_inside(kind: type, outermost: object) -> bool:
    """Whether another object of this kind has a method running, since `outermost` was called."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            return caller is not outermost
        frame = frame.f_back
    return False


def edge_to(tensor: Tensor) -> Tensor:
    """Return a tensor whose gradient goes to this one's node, and which holds no memory."""
    (alias,) = tensor.unsafe_chunk(1)  # An ordinary view would keep its base alive.
    alias.data = tensor.new_empty(0)
    return alias


def is_newest(node: Any) -> bool:
    """Whether this thread has added no node to any graph since this one."""
    return node._sequence_nr() + 1 == torch.autograd._get_sequence_nr()


def node_class(function: type[torch.autograd.Function]) -> Any:
    """Return the class of the function's nodes, which are also its contexts."""
    return function._backward_cls


# The methods of that class that `fusion.nodes` overrides.
_FunctionBase: Any = torch._C._FunctionBase
all_edges, register_hook = _FunctionBase.next_functions.__get__, _FunctionBase.register_hook


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return `function.apply`, less what it does for transforms, which never come here."""
    # The node's own `apply` would look up which of `backward` and `vjp` to call, each time.
    node_class(function).apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


class SavedTensor(Protocol):
    """Autograd's own record of a tensor that a node saved."""

    data: object  # The tensor, or what a hook packed, or None once it has been freed.
    unpack_hook: object

    def register_hooks(
        self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
    ) -> None: ...


@functools.cache
def saved_names(kind: type) -> list[str]:
    """Return the names under which nodes of this class save tensors, such as "self"."""
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved")]


def saved_under(node: Node, name: str) -> tuple[SavedTensor, ...]:
    try:
        found = getattr(node, f"_raw_saved_{name}")
    except RuntimeError:  # An earlier backward pass has freed them.
        return ()
    return tuple(found) if isinstance(found, tuple | list) else (found,)


def saved_statistics(node: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and invstd that PyTorch's BatchNorm has saved in training."""
    if node.name() == "SyncBatchNormBackward":
        _, _, mean, invstd, _ = node.saved_tensors
        return mean, invstd
    return node._saved_result1, node._saved_result2


def can_unpack(node: Node, name: str) -> bool:
    """It cannot if the tensor was changed in place after the node saved it.

    Only unpacking shows that, so the answer is also False where unpacking would have an effect: an
    autograd function may ask to lose its tensors once they are read, and a hook may do anything.
    """
    if getattr(getattr(node, "_forward_cls", None), "clear_saved_tensors_on_access", False):
        return False
    if any(record.unpack_hook is not None for record in saved_under(node, name)):
        return False
    try:
        getattr(node, "saved_tensors" if hasattr(node, "needs_input_grad") else f"_saved_{name}")
    except RuntimeError:
        return False
    return True


# The dispatcher


def c_interface() -> ctypes.CDLL:
    """Return a library in which the functions of the stable C interface can be looked up."""
    return ctypes.CDLL(torch._C.__file__)


def schema(name: str) -> str:
    return str(getattr(torch.ops.aten, name).default._schema)


def cpu_kernel(name: str) -> Callable[..., Any]:
    """Return the kernel that an operator of ATen has now, which outlives an override."""
    kernel = torch.library.get_kernel(getattr(torch.ops.aten, name).default, "CPU")
    return functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


def lasting_library(kind: str, namespace: str) -> Any:
    """A `torch.library.Library` would unregister at exit, while other threads may still compute."""
    return torch._C._dispatch_library(kind, namespace, "", "bnorm", 0)


def with_python_warnings(function: Callable[[], None]) -> None:
    """Call it inside one of PyTorch's methods, which turns warnings from C++ into Python's."""
    with below_everything():
        torch.empty(1, device="cpu").apply_(lambda value: (function(), 0)[1])  # type: ignore[func-returns-value]


@contextlib.contextmanager
def below_everything() -> Iterator[None]:
    """Run operators as a CPU kernel would, below autograd and every mode and transform."""
    with (
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowAutograd(),
        without_torch_function(),
    ):
        yield


# Random numbers


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    """Put the generators of Python, NumPy and PyTorch back as they were before the block."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
