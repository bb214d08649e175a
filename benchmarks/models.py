"""Whole networks against stock PyTorch: a training step's time and peak memory, and inference."""

import argparse
import contextlib
import functools
import io
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

import harness
import networks

SIDES = ("stock", "fuse", "recompute", "checkpointing")
INFERRING = ("stock inference", "fuse inference", "fold inference")
COMPILED = ("compile", "fuse + compile", "convert + compile")
RELEASE, RELEASED = "baee038", "released fuse"
_UNPACKED = Path("build/release").absolute()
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


def variables_for(side: str, allocator: str) -> dict[str, str]:
    source = {"PYTHONPATH": str(_UNPACKED / "src")} if side == RELEASED else {}
    return os.environ | harness.ALLOCATORS[allocator] | source


def unpack_release(commit: str) -> None:
    shutil.rmtree(_UNPACKED, ignore_errors=True)
    archive = subprocess.check_output(["git", "archive", commit, "src"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(_UNPACKED, filter="data")


def speeds(case: str, allocator: str, rounds: int, sides: Sequence[str]) -> dict[str, Any]:
    """Each side is a process, since in one heap each would change the page faults of the others."""
    with contextlib.ExitStack() as children:
        steps = {}
        for side in sides:
            command, variables = (
                _command("serve", *case.split(), side),
                variables_for(side, allocator),
            )
            child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=variables)
            steps[side] = functools.partial(_step_in, children.enter_context(child))
        losses = [step() for step in steps.values()]
        if not all(abs(loss / losses[0] - 1) < 5e-3 for loss in losses):
            raise SystemExit(f"the first losses of {sides} disagree: {losses}")
        harness.rounds_of(steps, 2, warm=False)
        taken = harness.rounds_of(steps, rounds, warm=False)
    stock = taken[sides[0]]
    speedup = {side: harness.speedup(stock, times) for side, times in taken.items()}
    return {"seconds": statistics.median(stock), "speedup": speedup}


def speed_table(
    title: str, cases: Sequence[str], rounds: int, sides: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Print each side's speed with the default allocator and with the warm one."""
    _, *others = sides
    print(f"\n| {title}: default / warm | Stock, ms | {' | '.join(others)} |")
    print("|---|" + "--:|" * len(sides))
    results = {}
    for case in cases:
        found = results[case] = {a: speeds(case, a, rounds, sides) for a in harness.ALLOCATORS}
        times = " / ".join(f"{each['seconds'] * 1e3:.0f}" for each in found.values())
        ratios = (" / ".join(f"{f['speedup'][s]:.2f}x" for f in found.values()) for s in others)
        harness.row(case, times, *ratios)

    def mean(side: str, allocator: str) -> float:
        return statistics.geometric_mean(r[allocator]["speedup"][side] for r in results.values())

    if len(cases) > 1:
        means = (" / ".join(f"{mean(s, a):.2f}x" for a in harness.ALLOCATORS) for s in others)
        harness.row("Geometric mean", "", *means)
    return results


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


def memory_table(names: Sequence[str]) -> dict[str, dict[str, int]]:
    print(f"\n| Peak memory against stock | Stock, MB | {' | '.join(SIDES[1:])} |")
    print("|---|" + "--:|" * len(SIDES))
    results = {}
    for name in names:
        found = results[name] = {side: peak_in_child(name, side) for side in SIDES}
        shares = (f"{found[side] / found['stock']:.0%}" for side in SIDES[1:])
        harness.row(name, f"{found['stock'] / 1e6:.0f}", *shares)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = ["speed", "memory", "inference", "compile"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=networks.NETWORKS, default=networks.NETWORKS)
    parser.add_argument("--release", default=RELEASE, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("build/models.json"))
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        function, *given = arguments.one
        {"serve": serve, "peak": peak}[function](*given)
        return

    names, rounds = list(arguments.models), arguments.rounds
    cases = [f"{name} {layout}" for name in names for layout in ("NCHW", "NHWC")]
    if "speed" in arguments.tables:
        unpack_release(arguments.release)
    makers = {
        "speed": lambda: speed_table("Training", cases, rounds, (*SIDES, RELEASED)),
        "memory": lambda: memory_table(names),
        "inference": lambda: speed_table("Inference", cases, rounds, INFERRING),
        "compile": lambda: speed_table("Under torch.compile", cases[:1], rounds, COMPILED),
    }
    results = {table: makers[table]() for table in arguments.tables}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(
        json.dumps(results | {"machine": harness.machine("torch")}, indent=1)
    )


if __name__ == "__main__":
    main()
