"""Time the cases of `gpu.py` that come on the standard input, and print a line of JSON for each."""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import networks
import torch
from torch import Tensor, nn

import bnorm.torch
from bnorm.host.timing import interleaved_medians

Side = Callable[[], Tensor]
# Trips over the tensor: x twice and y forward, then x and dy twice and dx. An add reads the
# residual, and backward reads y and writes the residual's gradient.
PASSES = {False: 8, True: 11}


class Layer(nn.Module):
    def __init__(self, channels: int, fused: bool) -> None:
        super().__init__()
        self.norm, self.fused = nn.BatchNorm2d(channels), fused

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(x).add_(residual).relu_() if self.fused else self.norm(x)


def layer_sides(case: dict[str, Any]) -> tuple[dict[str, Side], Side]:
    layout = torch.channels_last if case["layout"] == "NHWC" else torch.contiguous_format
    kind = {"device": case["device"], "dtype": getattr(torch, case["dtype"])}
    x, residual, dy = (torch.randn(case["shape"], **kind).to(memory_format=layout) for _ in "xrd")
    target, source = torch.empty_like(x), x.detach()
    leaves = x.requires_grad_(), residual.requires_grad_()

    def side(module: Any, *prefer: str) -> Side:
        wanted = (*leaves[: 1 + case["fused"]], *module.parameters())

        def step() -> Tensor:
            return torch.autograd.grad(module(x, residual), wanted, dy)[0]

        def preferring() -> Tensor:
            with bnorm.config(prefer=prefer):
                return step()

        return preferring if prefer else step

    stock = Layer(case["shape"][1], case["fused"]).to(case["device"])
    ours = (bnorm.torch.fuse if case["fused"] else bnorm.torch.convert)(copy.deepcopy(stock))
    sides = {"stock": side(stock), "bnorm": side(ours)}
    if not case["fused"] and bnorm.explain(source, backend="cudnn").backend:
        sides["bnorm on cuDNN"] = side(copy.deepcopy(ours), "cudnn")
    if case["compiles"]:
        sides["torch.compile"] = side(torch.compile(copy.deepcopy(stock), dynamic=False))
    return sides, lambda: target.copy_(source)


def model_sides(case: dict[str, Any]) -> dict[str, Side]:
    names = {"stock": "stock", "bnorm": "fuse", "recompute": "recompute"}
    if case["compiles"]:
        names["torch.compile"] = "compile"
    batch, _, size, _ = case["shape"]
    given = case["layout"] == "NHWC", size, batch, case["device"], getattr(torch, case["dtype"])
    return {name: networks.stepper(case["model"], side, *given) for name, side in names.items()}


def host_seconds(side: Side, finish: Callable[[], None]) -> float:
    """To queue the work, on an idle device."""
    samples = []
    for _ in range(5):
        finish()
        start = time.perf_counter()
        side()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure(case: dict[str, Any], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    sides, copier = (model_sides(case), None) if case.get("model") else layer_sides(case)
    first = {name: side().float() for name, side in sides.items()}
    for name, got in first.items():
        if not (got - first["stock"]).norm() <= 0.1 * first["stock"].norm():
            raise ValueError(f"{name} disagrees with stock PyTorch")
    for side in [*sides.values()] * 2:
        side()
    if not rounds:
        return {}
    finish = torch.cuda.synchronize if case["device"] == "cuda" else lambda: None
    seconds = interleaved_medians(sides | ({"copy": copier} if copier else {}), rounds, finish)
    result: dict[str, Any] = {"seconds": seconds}
    result["host_seconds"] = {name: host_seconds(side, finish) for name, side in sides.items()}
    if copier:
        result["of_copy"] = seconds["copy"] / 2 * PASSES[case["fused"]] / seconds["bnorm"]
    return result


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    for each in json.load(sys.stdin):
        try:
            print(json.dumps(measure(each, int(sys.argv[1]))), flush=True)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"[:500]}), flush=True)
            raise  # a fault may have spoilt the device's context, so the next case gets a new one
