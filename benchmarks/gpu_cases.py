"""Time the cases of `gpu.py` that come on the standard input, and print a line of JSON for each."""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import networks
import torch
from torch import Tensor, nn

import bnorm.torch
from bnorm.host.timing import interleaved_medians

Case = dict[str, Any]
# A side does its work once, and returns the tensors by which it is compared with stock.
Side = Callable[[], Sequence[Tensor]]
Maker = Callable[[], Side]

# These are the trips over the tensor: x twice and y forward, then x and dy twice and dx. An add
# reads the residual, and backward reads y and writes the residual's gradient.
PASSES = {False: 8, True: 11}
# This is a relative L2 error. It catches a side that computes something else, and no less.
TOLERANCE = 0.2


class Layer(nn.Module):
    def __init__(self, channels: int, fused: bool) -> None:
        super().__init__()
        self.norm, self.fused = nn.BatchNorm2d(channels), fused

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.norm(x).add_(residual).relu_() if self.fused else self.norm(x)


def preferring(backend: str, side: Side) -> Side:
    def run() -> Sequence[Tensor]:
        with bnorm.config(prefer=backend):
            return side()

    return run


def _layout(case: Case) -> torch.memory_format:
    return torch.channels_last if case["layout"] == "NHWC" else torch.contiguous_format


def layer_makers(case: Case) -> dict[str, Maker]:
    kind = {"device": case["device"], "dtype": getattr(torch, case["dtype"])}
    tensors = (torch.randn(case["shape"], **kind).to(memory_format=_layout(case)) for _ in range(3))
    x, residual, dy = tensors
    leaves = (x.requires_grad_(), residual.requires_grad_())[: 1 + case["fused"]]
    _, channels, *_ = case["shape"]

    def side(module: Any) -> Side:
        wanted = (*leaves, *module.to(case["device"]).parameters())
        added = residual if case["fused"] else None
        return lambda: torch.autograd.grad(module(x, added), wanted, dy)

    def ours() -> Side:
        return side(bnorm.torch.BatchNorm2d(channels, activation="relu" if case["fused"] else None))

    def on_cudnn() -> Side:
        bnorm.forward(x.detach(), backend="cudnn")  # This raises where another would serve.
        return preferring("cudnn", ours())

    def copier() -> Side:
        target, source = torch.empty_like(x), x.detach()
        return lambda: [target.copy_(source)]

    return {
        "stock": lambda: side(Layer(channels, case["fused"])),
        "Triton": ours,
        "cuDNN": on_cudnn,
        "torch.compile": lambda: side(torch.compile(Layer(channels, case["fused"]), dynamic=False)),
        "copy": copier,
    }


def captured(side: Side) -> Side:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        side(), side()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = side()
    # The graph holds only addresses, so `side` must keep the model and its input alive.
    return lambda keep=side: graph.replay() or results


def model_makers(case: Case) -> dict[str, Maker]:
    """A training step is forward and backward, under autocast."""
    torch.manual_seed(0)
    device, dtype, infers = (
        case["device"],
        getattr(torch, case["dtype"]),
        case["work"] == "inference",
    )
    stock, _ = networks.LARGE[case["model"]]()
    stock = stock.to(device, memory_format=_layout(case)).train()
    x = torch.randn(case["shape"]).to(device, memory_format=_layout(case))
    labels = torch.randint(1000, x.shape[:1]).to(device)
    if infers:
        with bnorm.config(disable=["triton", "cudnn"]):  # Stock's side must not depend on these.
            bnorm.torch.recalibrate(stock, [x[:32]]).eval()

    def side(change: Callable[[nn.Module], Any], backend: str | None = None) -> Side:
        call, parameters = change(model := copy.deepcopy(stock)), list(model.parameters())

        def step() -> Sequence[Tensor]:
            casts = torch.autocast(device, dtype, dtype != torch.float32, cache_enabled=False)
            with torch.set_grad_enabled(not infers), casts:
                logits = call(x).logits
                if infers:
                    return [logits]
                loss = nn.functional.cross_entropy(logits, labels)
            return torch.autograd.grad(loss, parameters)

        run = step if backend is None else preferring(backend, step)
        return captured(run) if case["work"] == "CUDA graph" else run

    return {
        "stock": lambda: side(lambda model: model),
        "fuse": lambda: side(bnorm.torch.fuse),
        "Triton": lambda: side(bnorm.torch.fuse, "triton"),
        "recompute": lambda: side(lambda model: bnorm.torch.fuse(model, recompute=True)),
        "torch.compile": lambda: side(torch.compile),
    }


def signature(case: Case, results: Sequence[Tensor]) -> list[Tensor]:
    """In a deep model at its start, rounding turns the early gradients but keeps their sizes."""
    results = [each.detach().float() for each in results]
    if "model" not in case or case["work"] == "inference":
        return results
    *_, classifier, _ = results
    return [classifier.clone(), torch.stack([each.norm() for each in results])]


def require_agreement(got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    for mine, stocks in zip(got, want, strict=True):
        if not (error := float((mine - stocks).norm() / stocks.norm())) <= TOLERANCE:
            raise ValueError(f"it differs from stock PyTorch by {error:.2g}")


def host_seconds(side: Side, finish: Callable[[], None]) -> float:
    """Return the time to queue the work, on an idle device."""
    samples = []
    for _ in range(3):
        finish()
        start = time.perf_counter()
        side()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def peak_bytes(side: Side) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    side()
    return torch.cuda.max_memory_allocated() - before


def _described(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def measure(case: Case, rounds: int) -> dict[str, Any]:
    """A side that fails loses only its own figures, unless it is stock or spoils the device."""
    torch.compiler.reset()
    is_on_gpu = case["device"] == "cuda"
    finish = torch.cuda.synchronize if is_on_gpu else lambda: None
    makers = (model_makers if "model" in case else layer_makers)(case)
    sides, errors = {"stock": makers["stock"]()}, {}
    want = signature(case, sides["stock"]())
    for name in case["sides"]:
        try:
            got = signature(case, (side := makers[name]())())
            require_agreement(want if name == "copy" else got, want)
            sides[name] = side
        except Exception as error:
            errors[name] = _described(error)
        finish()
    if not rounds:
        return {}
    seconds = interleaved_medians(sides, rounds, finish)
    result = {"seconds": seconds, "errors": errors}
    result["host_seconds"] = {name: host_seconds(side, finish) for name, side in sides.items()}
    if is_on_gpu and case.get("work") in ("training", "inference"):
        result["peak_bytes"] = {name: peak_bytes(side) for name, side in sides.items()}
    if seconds.keys() >= {"copy", "Triton"}:
        result["of_copy"] = seconds["copy"] / 2 * PASSES[case["fused"]] / seconds["Triton"]
    return result


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    for each in json.load(sys.stdin):
        try:
            print(json.dumps(measure(each, int(sys.argv[1]))), flush=True)
        except Exception as error:
            print(json.dumps({"error": _described(error)}), flush=True)
            raise  # A fault may have spoilt the device's context, so the next case gets a new one.
