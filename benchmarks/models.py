"""Whole networks against stock PyTorch: a training step's time and peak memory, and inference."""

import argparse
import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

import harness
import networks

SIDES = ("stock", "fuse", "recompute", "checkpointing")
INFERRING = ("stock inference", "fuse inference", "fold inference")
COMPILED = ("compile", "fuse + compile", "convert + compile")
# Freed blocks go straight back to the system, so the peak is of memory in use, whoever holds it.
_EXACT_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def serve(name: str, layout: str, side: str) -> None:
    """Take a step for each line that comes in."""
    make = networks.predictor if side in INFERRING else networks.stepper
    step = make(name, side.removesuffix(" inference"), layout == "NHWC", 224)
    for _ in sys.stdin:
        print(step().item(), flush=True)


def _step_in(child: subprocess.Popen[str]) -> float:
    print(file=child.stdin, flush=True)
    return float(child.stdout.readline())


def speeds(name: str, layout: str, rounds: int, sides: Sequence[str]) -> dict[str, Any]:
    """Each side is a process, since in one heap each would change the page faults of the others."""
    with contextlib.ExitStack() as children:
        steps = {}
        for side in sides:
            command = _command("serve", name, layout, side)
            child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            steps[side] = functools.partial(_step_in, children.enter_context(child))
        losses = [step() for step in steps.values()]
        if not all(abs(loss / losses[0] - 1) < 5e-3 for loss in losses):
            raise SystemExit(f"the first losses of {sides} disagree: {losses}")
        harness.rounds_of(steps, 2, warm=False)
        taken = harness.rounds_of(steps, rounds, warm=False)
    # Steps are long, and a shared machine's speed drifts, so each is compared within its round.
    speedup = {
        side: statistics.median(a / b for a, b in zip(taken[sides[0]], times, strict=True))
        for side, times in taken.items()
    }
    return {"seconds": statistics.median(taken[sides[0]]), "speedup": speedup}


def peak(name: str, side: str) -> None:
    """Print the most bytes by which a step raises the process's resident memory."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    step = networks.stepper(name, side, False, 160)
    step(), step()
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    step()
    print(status("VmHWM") - before)


def _command(*arguments: str) -> list[str]:
    return [sys.executable, __file__, "--one", *arguments]


def peak_in_child(name: str, side: str) -> int:
    command = _command("peak", name, side)
    return int(subprocess.check_output(command, env=os.environ | _EXACT_ALLOCATOR))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = ["speed", "memory", "inference", "compile"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=networks.NETWORKS, default=networks.NETWORKS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("build/models.json"))
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        function, *given = arguments.one
        {"serve": serve, "peak": peak}[function](*given)
        return

    results: dict[str, dict[str, Any]] = {table: {} for table in arguments.tables}
    cases = [f"{name} {layout}" for name in arguments.models for layout in ("NCHW", "NHWC")]
    if "speed" in results:
        print("| Speed against stock | Stock, ms | fuse | recompute | checkpointing |")
        print("|---|--:|--:|--:|--:|")
        for case in cases:
            found = results["speed"][case] = speeds(*case.split(), arguments.rounds, SIDES)
            ratios = (f"{found['speedup'][side]:.2f}x" for side in SIDES[1:])
            row(case, f"{found['seconds'] * 1e3:.0f}", *ratios)
    if "memory" in results:
        print("\n| Peak memory against stock | Stock, MB | fuse | recompute | checkpointing |")
        print("|---|--:|--:|--:|--:|")
        for name in arguments.models:
            found = {side: peak_in_child(name, side) for side in SIDES}
            results["memory"][name] = found
            shares = (f"{found[side] / found['stock']:.0%}" for side in SIDES[1:])
            row(name, f"{found['stock'] / 1e6:.0f}", *shares)
    if "inference" in results:
        print("\n| Inference against stock | Stock, ms | fuse | fold |\n|---|--:|--:|--:|")
        for case in cases:
            found = results["inference"][case] = speeds(*case.split(), arguments.rounds, INFERRING)
            ratios = (f"{found['speedup'][side]:.2f}x" for side in INFERRING[1:])
            row(case, f"{found['seconds'] * 1e3:.0f}", *ratios)
    if "compile" in results:
        print("\n| Under torch.compile | Stock, ms | fuse | convert |\n|---|--:|--:|--:|")
        name = next(iter(arguments.models))
        found = results["compile"][name] = speeds(name, "NCHW", arguments.rounds, COMPILED)
        row(
            f"{name} NCHW",
            f"{found['seconds'] * 1e3:.0f}",
            *(f"{found['speedup'][side]:.2f}x" for side in COMPILED[1:]),
        )
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(
        json.dumps(results | {"machine": harness.machine("torch")}, indent=1)
    )


if __name__ == "__main__":
    main()
