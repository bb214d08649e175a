"""The host's time for a layer's training step on Triton, on a driver that runs nothing.

It needs no GPU. Give the `src` folders of other checkouts to time them in turn with this one.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE
from typing import Any

import harness

ROOT = Path(__file__).resolve().parents[1]
FLOOR = "an autograd function that does nothing"


def serve(side: str) -> None:
    import stub_driver
    import torch

    import bnorm.torch

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *leaves: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(map(torch.empty_like, leaves))

    stub_driver.install()
    torch.set_num_threads(1)
    x, dy = torch.zeros(2, 8, 16, 4, 4)
    module = bnorm.torch.BatchNorm2d(16)
    leaves = x.requires_grad_(), *module.parameters()
    forward = (lambda x: Empty.apply(*leaves)) if side == FLOOR else module
    with bnorm.config(prefer="triton"):
        for _ in sys.stdin:
            samples = []
            for _ in range(200):
                start = time.perf_counter()
                torch.autograd.grad(forward(x), leaves, dy)
                samples.append(time.perf_counter() - start)
            print(statistics.median(samples), flush=True)


def main(sources: list[str], rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        children, taken = {}, {source: [] for source in sources}
        for source in sources:
            variables = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT / 'tests'}"}
            command = sys.executable, __file__, "--serve", source
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=variables, text=True)
            children[source] = stack.enter_context(process)
        for _ in range(rounds):
            for source, process in children.items():
                print(file=process.stdin, flush=True)
                taken[source].append(float(process.stdout.readline()))
    for source, times in taken.items():
        print(f"{source}: {statistics.median(times) * 1e6:.0f} us")


if __name__ == "__main__":
    parser = harness.parser(__doc__, rounds=31)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--serve")
    if (arguments := parser.parse_args()).serve:
        serve(arguments.serve)
    else:
        main([str(ROOT / "src"), *arguments.sources, FLOOR], arguments.rounds)
