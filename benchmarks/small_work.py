"""Work so small that Python's share of it shows: a fused model against stock, in one process."""

import argparse
import copy
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import harness
import torch
import torchvision
from torch import nn

import bnorm.torch

Work = Callable[[nn.Module], Callable[[], object]]


def mlp() -> nn.Module:
    blocks = [(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(96, 10))


def training(*shape: int) -> Work:
    x, labels = torch.randn(shape), torch.randint(10, shape[:1])

    def prepare(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step() -> None:
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return prepare


def serving(mode: Callable[[], Any]) -> Work:
    x = torch.randn(1, 3, 224, 224)

    def prepare(model: nn.Module) -> Callable[[], object]:
        # With the starting statistics, the values would fade to denormals, which are slow.
        bnorm.torch.recalibrate(model, [x]).eval()
        return mode()(lambda: model(x))

    return prepare


def cases() -> dict[str, tuple[Callable[[], nn.Module], Work]]:
    models = torchvision.models
    served = {
        "MobileNetV2": models.mobilenet_v2,
        "MobileNetV3-small": models.mobilenet_v3_small,
        "ResNet-18": models.resnet18,
    }
    return {
        "an MLP's step, 48 rows of 96": (mlp, training(48, 96)),
        "MobileNetV3-small's step, 16x3x48x48": (
            models.mobilenet_v3_small,
            training(16, 3, 48, 48),
        ),
        **{
            f"{name} at batch 1, `{mode.__name__}`": (build, serving(mode))
            for name, build in served.items()
            for mode in (torch.no_grad, torch.inference_mode)
        },
    }


def speeds(rounds: int) -> None:
    """Print stock's seconds and the speed of `fuse`, a line for each case."""
    torch.manual_seed(0)
    for build, prepare in cases().values():
        stock = build()
        sides = {"stock": prepare(stock), "fuse": prepare(bnorm.torch.fuse(copy.deepcopy(stock)))}
        harness.rounds_of(sides, 3)
        taken = harness.rounds_of(sides, rounds)
        print(statistics.median(taken["stock"]), harness.speedup(taken["stock"], taken["fuse"]))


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        speeds(arguments.rounds)
        return

    print("| Bytecodes for a layer and its ReLU | Training | Inference |\n|---|--:|--:|")
    harness.row("stock", *bytecodes_of(nn.BatchNorm2d(16)))
    harness.row("fuse", *bytecodes_of(bnorm.torch.fuse(nn.BatchNorm2d(16))))

    print("\n| `fuse` against stock | Stock, ms | Default allocator | Warm |\n|---|--:|--:|--:|")
    command = [*sys.orig_argv, "--child"]
    default, warm = (
        subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()
        for variables in harness.ALLOCATORS.values()
    )
    for name, *lines in zip(cases(), default, warm, strict=True):
        seconds, by_default, _, when_warm = map(float, " ".join(lines).split())
        harness.row(name, f"{seconds * 1e3:.1f}", f"{by_default:.2f}x", f"{when_warm:.2f}x")


if __name__ == "__main__":
    main()
