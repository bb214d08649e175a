"""PyTorch's own CUDA operators, each run by its CPU kernel on the same memory."""

import ctypes
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# These only allocate or describe tensors, so PyTorch's own CUDA code serves.
UNCHANGED = (
    *("empty", "resize", "set_", "as_strided", "view", "_reshape_alias", "unfold", "record_stream"),
    *("is_set_to", "_local_scalar", "is_pinned", "_efficientzero", "_to_sparse", "_nested"),
    *("_foreach", "_fused"),
)
# These choose a device's code by themselves.
ALSO = ("copy_", "convolution", "convolution_backward")


def on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    same = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(same, *place)


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def device_of(operator, args, keywords):
    """As on a real card, only a copy may mix devices, and one to or from the host waits."""
    tensors = tensors_in((args, keywords))
    device = next((each.device for each in tensors if each.is_cuda), keywords.get("device"))
    if len({each.device for each in tensors if each.is_cuda or each.dim()}) > 1:
        if "copy" not in operator.name():
            raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
        if any(each.is_cpu for each in tensors):
            torch.cuda.current_stream(device).synchronize()
    return device


def by_its_cpu_kernel(operator, record):
    """`record` is given each call as a step, which it keeps if a graph is being captured."""
    names = [each.name for each in operator._schema.arguments]
    written = [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]

    def kernel(*args, **keywords):
        device = device_of(operator, args, keywords)
        host_args, host_keywords = tree_map_only(torch.Tensor, on_host, (args, keywords))
        host_keywords |= {
            n: v for n, v in (("device", "cpu"), ("generator", None)) if n in keywords
        }
        given = dict(zip(names, args, strict=False)) | keywords
        used = dict(zip(names, host_args, strict=False)) | host_keywords
        originals, targets = {}, []

        def on_device(result):
            if id(result) in originals:
                targets.append(None)
                return originals[id(result)]
            new = torch.empty_like(result, device=device)
            targets.append(on_host(new).copy_(result))
            return new

        @torch.no_grad()
        def again():
            results = tensors_in(operator(*host_args, **host_keywords))
            for target, result in zip(targets, results, strict=True):
                if target is not None:
                    target.copy_(result)

        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autocast("cpu", enabled=False):
            results = operator(*host_args, **host_keywords)
            for name in written:
                for own, host in zip(tensors_in(given[name]), tensors_in(used[name]), strict=True):
                    if own.shape != host.shape:  # The kernel has resized its `out`.
                        on_host(own.resize_(host.shape)).copy_(host)
                    originals[id(host)] = own
            results = tree_map_only(torch.Tensor, on_device, results)
        record(again)
        return results

    return kernel


def install(record):
    """Return the library, which must be kept."""
    library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
    has_kernel, kernels = torch._C._dispatch_has_kernel_for_dispatch_key, {}
    for full in torch._C._dispatch_get_all_op_names():
        space, _, overload = full.partition("::")
        name, _, variant = overload.partition(".")
        has_both = space == "aten" and has_kernel(full, "CUDA") and has_kernel(full, "CPU")
        if (space == "aten" and overload in ALSO) or (has_both and not name.startswith(UNCHANGED)):
            operator = getattr(getattr(aten, name, None), variant or "default", None)
            kernels |= {overload: by_its_cpu_kernel(operator, record)} if operator else {}

    def cudnn_forward(x, *rest):
        return *kernels["native_batch_norm"](x, *rest), x.new_empty(0, dtype=torch.uint8)

    def cudnn_backward(x, dy, *rest):
        *vectors, eps, _ = rest
        return kernels["native_batch_norm_backward"](dy, x, *vectors, True, eps, [True] * 3)

    kernels |= {"cudnn_batch_norm": cudnn_forward, "cudnn_batch_norm_backward": cudnn_backward}
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA", allow_override=True)
    torch.cuda._sleep = lambda cycles: None
    return library
