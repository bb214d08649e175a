"""What does not depend on memory's speed: small calls, start-up, and growth with size."""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable

import harness
import numpy as np
import torch
from harness import row

import bnorm
import bnorm.torch

_FIRST_RESULT = "import bnorm, numpy; bnorm.forward(numpy.ones((8, 16, 4, 4), 'f4'))"


def small_calls(rounds: int) -> None:
    x, dy = torch.randn(2, 8, 16, 4, 4)
    vectors = list(torch.rand(4, 16) + 0.5)
    arrays = [t.numpy() for t in (x, *vectors)]
    leaf, stock, ours = (
        x.clone().requires_grad_(),
        torch.nn.BatchNorm2d(16),
        bnorm.torch.BatchNorm2d(16),
    )

    with_relu = torch.nn.Sequential(torch.nn.BatchNorm2d(16), torch.nn.ReLU())
    fused = bnorm.torch.fuse(copy.deepcopy(with_relu))

    def infer(
        x: object, weight: object, bias: object, mean: object, var: object
    ) -> Callable[[], object]:
        return lambda: bnorm.infer(x, weight, bias, mean=mean, var=var)

    weight, bias, mean, var = vectors
    seconds = harness.medians(
        {
            "F.batch_norm": lambda: torch.nn.functional.batch_norm(x, mean, var, weight, bias),
            "arrays": infer(*arrays),
            "tensors": infer(x, *vectors),
            "stock module": lambda: stock(leaf).backward(dy),
            "module": lambda: ours(leaf).backward(dy),
            "stock with ReLU": lambda: with_relu(leaf).backward(dy),
            "fused": lambda: fused(leaf).backward(dy),
        },
        rounds,
    )
    for what, side, peer in (
        ("`infer` on 8x16x4x4 NumPy arrays", "arrays", "F.batch_norm"),
        ("`infer` on 8x16x4x4 tensors", "tensors", "F.batch_norm"),
        ("A module's forward + backward on 8x16x4x4", "module", "stock module"),
        ("The same, fused with ReLU", "fused", "stock with ReLU"),
    ):
        row(
            what,
            f"{seconds[side] * 1e6:.0f} us, {seconds[side] / seconds[peer]:.2f}x PyTorch's time",
        )


def start_up() -> None:
    def seconds(cache: str) -> float:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", _FIRST_RESULT],
            env=os.environ | ({} if harness.TINY else {"BNORM_CACHE_DIR": cache}),
            check=True,
        )
        return time.perf_counter() - start

    cold, warm = [], []
    for _ in range(1 if harness.TINY else 5):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(seconds(cache))
            warm.append(seconds(cache))
    row(
        "Python's start to a first result, kernel cached",
        f"{statistics.median(warm):.2f} s",
    )
    row("The same with an empty cache", f"{statistics.median(cold):.1f} s")


def growth() -> None:
    def stepper(shape: tuple[int, ...], axis: int) -> Callable[[], object]:
        x, dy = np.random.default_rng(0).random((2, *harness.sized(shape)), np.float32)
        y, dx = np.empty_like(x), np.empty_like(x)
        return lambda: bnorm.backward(
            dy, bnorm.forward(x, axis=axis, out=y)[1], out=bnorm.Grads(dx)
        )

    for layout, sample, axis in (("NCHW", (256, 56, 56), 1), ("NHWC", (56, 56, 256), -1)):
        sides = {"small": stepper((32, *sample), axis), "large": stepper((320, *sample), axis)}
        seconds = harness.medians(sides, rounds=7)
        row(
            f"Time for batch 320 against 32, 256x56x56 {layout}",
            f"{seconds['large'] / seconds['small']:.1f}x",
        )
        if layout == "NCHW":
            sides["large"] = stepper((32, 2560, 56, 56), axis)
            seconds = harness.medians(sides, rounds=7)
            row(
                "Time for 2560 channels against 256, NCHW",
                f"{seconds['large'] / seconds['small']:.1f}x",
            )
        tracemalloc.start()
        sides["small"]()
        extra = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        row(f"Memory beyond the outputs, 32x256x56x56 {layout}", f"{extra / 1e6:.2f} MB")


if __name__ == "__main__":
    rounds = harness.parser(__doc__, rounds=61).parse_args().rounds
    print("| What | Measured |\n|---|---|")
    small_calls(rounds)
    start_up()
    growth()
