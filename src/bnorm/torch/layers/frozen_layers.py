"""Frozen layers, which multiply and add by hand: those of torchvision, transformers and detectron2.

One is known by its four buffers, and gets the kernels only where a probe of its own forward shows
that it is the formula and no more. It is if it uses plain arithmetic alone, has no effect of its
own, and gives the formula's values and gradient. The finding holds for as long as each attribute
that the forward read is the same.
"""

import functools
import operator
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from bnorm.definition.operands import Inputs, Options
from bnorm.torch import internals, routes
from bnorm.torch.fusion import aliases, records, tensors
from bnorm.torch.fusion.records import Record
from bnorm.torch.internals import Keywords
from bnorm.torch.ops import decomposition
from bnorm.torch.options import OWN, PYTORCH
from bnorm.torch.request import Arguments, Signature, build_request

BUFFERS = ("weight", "bias", "running_mean", "running_var")

_NOT_THE_FORMULA = "its forward does something other than the formula of a frozen BatchNorm"
_NEEDS_ITS_OWN = "a transform, a tracer, a mode or its input needs its own forward"

_values_in = operator.itemgetter(*BUFFERS)
_USUAL_EPS = (1e-5, 1e-3, 0.0)
_SIMPLE = (bool, int, float, str, type(None))
# Anything else, such as a clamp or a branch on a value, could act on data that no probe shows.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "rtruediv", "rdiv", "neg", "addcmul"),
    *("pow", "sqrt", "rsqrt", "reciprocal", "batch_norm", "assert", "contiguous", "to", "type_as"),
    *("reshape", "view", "unsqueeze", "expand", "expand_as", "getitem"),
}
_MOST_SETTINGS = 16  # For one class, as when a forward reads a number that changes with each step.


class Case(NamedTuple):
    """All that the finding may depend on in the layer's input."""

    rank: int
    dtype: torch.dtype
    needs_gradient: bool


class Finding(NamedTuple):
    eps: float
    dtype: torch.dtype  # The type of the result.
    children: tuple[str, ...]  # Those that the forward applies to the result, in order.


class _Probed(NamedTuple):
    settings_of: Callable[[nn.Module], object]  # It reads the attributes that the forward read.
    settings: object
    finding: Finding | None


@functools.lru_cache(maxsize=1024)
def _probes(*key: object) -> list[_Probed]:
    """Return the list in which the probes of one class and case are kept."""
    return []


class _OnlyArithmetic(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Keywords = None
    ) -> object:
        if func not in aliases.METADATA and func.__name__.strip("_") not in _ARITHMETIC:
            raise ValueError(f"the forward calls {func.__name__}")
        return func(*args, **(kwargs or {}))


def _mark(called: list[str], name: str, z: Tensor) -> Tensor:
    """Stand in for a child, and leave a trace that depends on the order of the calls."""
    called.append(name)
    return z * 2 + len(called)


def _run(
    layer: nn.Module, kind: type[nn.Module], inputs: Inputs, read: set[str]
) -> tuple[Tensor, tuple[str, ...]]:
    """Run the forward on a stand-in for the layer. Return the result and the children it called."""
    called: list[str] = []
    given: dict[str, object] = {
        n: functools.partial(_mark, called, n) for n in internals.children(layer)
    }
    buffers = [each.clone() for each in (inputs.weight, inputs.bias, inputs.mean, inputs.var)]
    given.update(zip(BUFFERS, buffers, strict=True))

    def look_up(double: nn.Module, name: str) -> object:
        if name in given:
            return given[name]
        if name == "__class__" or callable(getattr(kind, name, None)):
            return object.__getattribute__(double, name)
        if not isinstance(value := getattr(layer, name), _SIMPLE):
            raise ValueError(f"the forward reads {name}, which can change unseen")
        read.add(name)
        return value

    def refuse(double: nn.Module, name: str, value: object) -> None:
        raise ValueError(f"the forward sets {name}")

    members = {"__getattribute__": look_up, "__setattr__": refuse}
    double: nn.Module = object.__new__(type(kind.__name__, (kind,), members))
    x = inputs.x.clone()
    with _OnlyArithmetic():
        result = kind.forward(double, x)
    if any(map(internals.version, (x, *buffers))):
        raise ValueError("the forward writes to its input or its buffers")
    return result, tuple(called)


def _wave(size: int, phase: int) -> Tensor:
    return (torch.arange(size, dtype=torch.float64, device="cpu") * 1.7 + phase).sin()


def _agree(got: Tensor, want: Tensor, x: Tensor) -> bool:
    if got.shape != want.shape or got.requires_grad != want.requires_grad:
        return False
    pairs = [(got, want)]
    if x.requires_grad:
        dy = _wave(x.numel(), 5).reshape(x.shape)
        (ours,), (theirs,) = (torch.autograd.grad(y, x, dy, retain_graph=True) for y in (want, got))
        pairs.append((theirs, ours))
    return all(torch.allclose(a, b, rtol=1e-6, atol=1e-6) for a, b in pairs)


def _probe(layer: nn.Module, kind: type[nn.Module], case: Case, read: set[str]) -> Finding | None:
    own = [internals.buffers(layer)[name] for name in BUFFERS]
    channels = len(own[0])
    shape = torch.Size((2, channels, *[3] * (case.rank - 2)))
    x = _wave(shape.numel(), 0).reshape(shape).requires_grad_(case.needs_gradient)
    # The variances are near eps, so that another eps gives another result.
    vectors = [*(_wave(channels, phase) for phase in (1, 2, 3)), (_wave(channels, 4) + 2) * 1e-5]
    got, children = _run(layer, kind, Inputs(x, *vectors), read)
    typed = [vector.to(buffer.dtype) for vector, buffer in zip(vectors, own, strict=True)]
    in_its_types, _ = _run(layer, kind, Inputs(x.to(case.dtype), *typed), read)
    for eps in (getattr(layer, "eps", 1e-5), *_USUAL_EPS):
        (want, _, _), called = (
            decomposition.forward(Inputs(x, *vectors), Options(1, eps)),
            list[str](),
        )
        for name in children:
            want = _mark(called, name, want)
        if _agree(got, want, x):
            return Finding(float(eps), in_its_types.dtype, children)
    return None


def _probe_anew(layer: nn.Module, kind: type[nn.Module], case: Case) -> _Probed:
    read: set[str] = set()
    with internals.unobserved(), internals.same_random_state():
        before = random.getstate()
        try:
            finding = _probe(layer, kind, case, read)
        except Exception:  # It is the layer's own code, on input that it may not expect.
            finding = None
        finding = finding if random.getstate() == before else None
    settings_of = operator.attrgetter("training", *sorted(read))
    return _Probed(settings_of, settings_of(layer), finding)


def find(layer: nn.Module, kind: type[nn.Module], case: Case) -> Finding | None:
    """Return what the forward of `kind` computes for this layer, if that is the formula."""
    buffers = internals.buffers(layer)
    types = [buffers[name].dtype for name in BUFFERS]
    probes = _probes(cast(Hashable, kind), kind.forward, case, *types, *internals.children(layer))
    for probed in probes:
        try:
            if probed.settings_of(layer) == probed.settings:
                return probed.finding
        except (AttributeError, RuntimeError):  # One has gone, or has become a tensor.
            continue
    probed = _probe_anew(layer, kind, case)
    probes[:] = [probed, *probes][:_MOST_SETTINGS]
    return probed.finding


def looks_frozen(module: nn.Module) -> bool:
    if isinstance(module, internals.BatchNormBase) or internals.is_scripted(module):
        return False
    buffers = internals.buffers(module)
    return all(buffers.get(name) is not None and buffers[name].dim() == 1 for name in BUFFERS)


def obstacle(layer: nn.Module) -> str | None:
    """Return the reason why a layer that looks frozen cannot be patched, if there is one."""
    members = {**internals.parameters(layer), **internals.buffers(layer)}
    if others := [name for name in members if name not in BUFFERS and members[name] is not None]:
        return f"it has a parameter or a buffer of its own, {others[0]!r}"
    cases = (Case(rank, torch.float32, needs_gradient=True) for rank in (4, 3, 5, 2))
    return None if any(find(layer, type(layer), case) for case in cases) else _NOT_THE_FORMULA


def _against_kernels(x: object, buffers: tuple[Tensor, ...]) -> str | None:
    if internals.saved_tensor_hooks():  # Its own forward then saves the same on every call.
        return records.HOOKED
    if internals.is_intercepted() or internals.has_foreign_function_mode():
        return _NEEDS_ITS_OWN
    if type(x) is not Tensor or not x.is_floating_point() or routes.is_foreign(x):
        return _NEEDS_ITS_OWN
    channels = x.shape[1:2]
    for buffer in buffers:
        if type(buffer) is not Tensor or buffer.requires_grad or buffer.shape != channels:
            return _NEEDS_ITS_OWN
    return None


def forward(layer: nn.Module, kind: type[nn.Module], x: object, record: Record | None) -> object:
    """Return the layer's result, or None if its own forward must run."""
    try:
        weight, bias, mean, var = buffers = _values_in(internals.buffers(layer))
    except KeyError:
        return None
    if record is None:
        return None
    tensors.note_use(x, "batch_norm")
    needs_gradient = torch.is_grad_enabled() and getattr(x, "requires_grad", False)
    reason, finding = _against_kernels(x, buffers), None
    if reason is None:
        assert isinstance(x, Tensor)
        finding = find(layer, kind, Case(x.dim(), x.dtype, needs_gradient))
    if finding is None:
        if needs_gradient:
            records.note_unfused(record, reason or _NOT_THE_FORMULA)
        return None

    assert isinstance(x, Tensor)
    x = x if x.dtype is finding.dtype else x.to(finding.dtype)
    arrays, options = (x, weight, bias, mean, var, None, None, None), (Finding, finding.eps)
    if (y := routes.repeat(arrays, options, record)) is None:
        # On a GPU it is left to PyTorch's operator, as one of PyTorch's own layers is.
        given = Arguments(x, mean, var, weight, bias, eps=finding.eps)
        request = build_request(OWN if x.is_cpu else PYTORCH, given)
        y = routes.normalize(request._replace(signature=Signature(arrays, options)), record)
    for name in finding.children:
        y = internals.children(layer)[name](y)
    return y
