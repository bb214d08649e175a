"""Work so small that the cost of reaching a kernel shows, against stock PyTorch."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import harness
import networks
import torch
import whole_models
from torch import nn

import bnorm.torch

_SERVED = {
    "MobileNetV2": "torchvision's MobileNetV2",
    "MobileNetV3-small": "MobileNetV3-small",
    "ResNet-18": "ResNet-18",
}
_ONE_IMAGE = [1, 3, 224, 224]
MODELS = {
    "an MLP's step, 48 rows of 96": ("MLP", [48, 96], "training"),
    "MobileNetV3-small's step, 16x3x48x48": ("MobileNetV3-small", [16, 3, 48, 48], "training"),
    "a 3-D net with InstanceNorm, a step on 2x1x32x32x32": (
        "3-D net",
        [2, 1, 32, 32, 32],
        "training",
    ),
    "the same, `no_grad`": ("3-D net", [2, 1, 32, 32, 32], "no_grad"),
    **{
        f"{title} at batch 1, `{mode}`": (name, _ONE_IMAGE, mode)
        for title, name in _SERVED.items()
        for mode in ("no_grad", "inference_mode")
    },
}
FOLDED = {
    f"{title} at batch 1": (name, _ONE_IMAGE, "inference_mode")
    for title, name in (_SERVED | {"EfficientNet-B0": "EfficientNet-B0"}).items()
}
CALLS = {
    "`F.batch_norm` in eval mode": ("call", "eval"),
    "a module's forward and backward": ("call", "step"),
    "a call that `enable` leaves to PyTorch": ("call", "left"),
}


def _call(kind: str) -> Callable[[], object]:
    torch.manual_seed(0)
    x, vectors, layer = torch.randn(8, 16, 4, 4), torch.rand(4, 16) + 0.5, nn.BatchNorm2d(16)
    leaf = x.clone().requires_grad_()
    if kind == "step":
        return lambda: layer(leaf).backward(x) or 1
    # An infinite eps is one of the few things that PyTorch accepts and bnorm does not.
    call = functools.partial(
        nn.functional.batch_norm, x, *vectors, eps=torch.inf if kind == "left" else 1e-5
    )
    return lambda: call() is not None


def _work(side: str, name: str, *case: Any) -> Callable[[], object]:
    return _call(*case) if name == "call" else networks.work(side, name, *case)


def bytecodes(work: Callable[[], object]) -> int:
    """Count the instructions that Python runs for a steady call, in PyTorch's code and ours."""
    count = 0

    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal count
        frame.f_trace_opcodes = True
        count += event == "opcode"
        return trace

    work(), work()
    sys.settrace(trace)
    work()
    sys.settrace(None)
    return count


def bytecodes_of(norm: nn.Module) -> tuple[int, int]:
    """Count a layer and its ReLU: a training step, and a call without gradients."""
    relu, dy = nn.ReLU(inplace=True), torch.randn(8, 16, 4, 4)
    x = torch.randn_like(dy, requires_grad=True)
    # The engine is called directly, since a model calls `backward` once for all its layers.
    engine = torch.autograd.Variable._execution_engine
    step = bytecodes(
        lambda: engine.run_backward((relu(norm(x)),), (dy,), False, False, (), True, True)
    )
    norm.eval()
    with torch.no_grad():
        return step, bytecodes(lambda: relu(norm(x)))


def main() -> None:
    parser, tables = harness.parser(__doc__, rounds=120), ["models", "calls", "fold"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--serve", action="store_true")
    arguments = parser.parse_args()
    if arguments.serve:
        whole_models.serve(_work)
        return

    print("| Bytecodes for a layer and its ReLU | Training | Inference |\n|---|--:|--:|")
    harness.row("stock", *bytecodes_of(nn.BatchNorm2d(16)))
    harness.row("fuse", *bytecodes_of(bnorm.torch.fuse(nn.BatchNorm2d(16))))
    known = {
        "models": ("Small work", MODELS, ("stock", "enable", "enable in Python", "fuse")),
        "calls": ("On 8x16x4x4", CALLS, ("stock", "enable", "enable in Python", "disable")),
        "fold": ("Serving", FOLDED, ("stock", "fold", "plain fold")),
    }
    for name in arguments.tables:
        whole_models.table(*known[name], arguments.rounds, arguments.repeats)


if __name__ == "__main__":
    main()
