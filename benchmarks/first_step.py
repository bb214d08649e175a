"""How long ResNet-18's first steps take, with an empty cache of kernels and after `bnorm warm`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness


def first_steps(side: str) -> None:
    """Print the seconds of the first step in float32, and then of the first in bfloat16."""
    import networks

    for mode in "training", "autocast":
        step = networks.work(side, "ResNet-18", [2, 3, 64, 64], mode)
        start = time.perf_counter()
        networks.switch(side)
        step()
        print(time.perf_counter() - start)


def timed(side: str, cache: str | None) -> list[float]:
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, __file__, "--side", side, *["--tiny"] * harness.TINY]
        variables = {} if harness.TINY else {"BNORM_CACHE_DIR": cache or empty}
        return [*map(float, subprocess.check_output(command, env=os.environ | variables).split())]


def main() -> None:
    parser = harness.parser(__doc__, rounds=3)
    parser.add_argument("--side")
    arguments = parser.parse_args()
    if arguments.side:
        first_steps(arguments.side)
        return
    print("| ResNet-18's first step, s | With an empty cache | After `bnorm warm` |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as warmed:
        if not harness.TINY:
            warm = [sys.executable, "-m", "bnorm", "warm", "--dtype", "f32,bf16"]
            subprocess.check_output(warm, env=os.environ | {"BNORM_CACHE_DIR": warmed})
        for side in ("enable", "fuse")[: 1 if harness.TINY else 2]:
            runs = [timed(side, None) for _ in range(arguments.rounds)]
            warm_run = runs[0] if harness.TINY else timed(side, warmed)
            for name, after, *seconds in zip(
                ("float32", "then bfloat16"), warm_run, *runs, strict=True
            ):
                harness.row(
                    f"`{side}`, {name}", f"{statistics.median(seconds):.1f}", f"{after:.2f}"
                )


if __name__ == "__main__":
    main()
