"""How long a fused ResNet-18's first steps take with an empty cache, beside the last release's."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness
import models


def first_steps() -> None:
    """Print the seconds of the first step in float32, and then of the first in bfloat16."""
    import torch
    import torchvision

    import bnorm.torch

    model, x = bnorm.torch.fuse(torchvision.models.resnet18()), torch.randn(2, 3, 64, 64)
    for is_half in False, True:
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            loss = model(x).sum()
        loss.backward()
        print(time.perf_counter() - start)


def timed(side: str, is_warmed: bool = False) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        variables = models.variables_for(side, "default") | {"BNORM_CACHE_DIR": cache}
        if is_warmed:
            warm = [sys.executable, "-m", "bnorm", "warm", "--dtype", "f32,bf16"]
            subprocess.check_output(warm, env=variables)
        printed = subprocess.check_output([sys.executable, __file__, "--child"], env=variables)
    return [float(line) for line in printed.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default=models.RELEASE, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        first_steps()
        return
    models.unpack_release(arguments.release)
    rounds = [(timed("fuse"), timed(models.RELEASED)) for _ in range(arguments.rounds)]
    print(f"| First step, {os.cpu_count()} cores | Seconds | Of the release's | After `warm` |")
    print("|---|--:|--:|--:|")
    for i, (name, warmed) in enumerate(
        zip(("float32", "then bfloat16"), timed("fuse", True), strict=True)
    ):
        ours, released = ([each[i] for each in side] for side in zip(*rounds, strict=True))
        share = f"{harness.speedup(ours, released):.0%}"
        harness.row(name, f"{statistics.median(ours):.1f}", share, f"{warmed:.2f}")


if __name__ == "__main__":
    main()
