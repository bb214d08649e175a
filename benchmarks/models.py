"""A training step of whole networks: time and peak memory against stock PyTorch."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import harness
import networks

SIDES = ("stock", "fuse", "recompute", "checkpointing")
COMPILED = ("compile", "fuse + compile", "convert + compile")
# Freed blocks go straight back to the system, so the peak is of memory in use, whoever holds it.
_EXACT_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def speeds(name: str, layout: str, rounds: str, *sides: str) -> dict[str, Any]:
    steps = {side: networks.stepper(name, side, layout == "NHWC", 224) for side in sides}
    losses = [step() for step in steps.values()]
    if not all(abs(loss / losses[0] - 1) < 5e-3 for loss in losses):
        raise SystemExit(f"the first losses of {sides} disagree: {losses}")
    taken = harness.rounds_of(steps, int(rounds), warm=False)
    # Steps are long, and a shared machine's speed drifts, so each is compared within its round.
    speedup = {
        side: statistics.median(a / b for a, b in zip(taken[sides[0]], times, strict=True))
        for side, times in taken.items()
    }
    return {"seconds": statistics.median(taken[sides[0]]), "speedup": speedup}


def peak(name: str, side: str) -> int:
    """The most bytes by which a step raises the process's resident memory."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    step = networks.stepper(name, side, False, 160)
    step(), step()
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    step()
    return status("VmHWM") - before


def in_child(*arguments: object, **variables: str) -> Any:
    command = [sys.executable, __file__, "--one", *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | variables)
    return json.loads(output.splitlines()[-1])


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = ["speed", "memory", "compile"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=networks.NETWORKS, default=networks.NETWORKS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--output", type=Path, default=Path("build/models.json"))
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        function, *given = arguments.one
        print(json.dumps({"speeds": speeds, "peak": peak}[function](*given)))
        return

    results: dict[str, dict[str, Any]] = {table: {} for table in arguments.tables}
    if "speed" in results:
        print("| Speed against stock | Stock, ms | fuse | recompute | checkpointing |")
        print("|---|--:|--:|--:|--:|")
        for case in (
            f"{name} {layout}" for name in arguments.models for layout in ("NCHW", "NHWC")
        ):
            found = results["speed"][case] = in_child(
                "speeds", *case.split(), arguments.rounds, *SIDES
            )
            ratios = (f"{found['speedup'][side]:.2f}x" for side in SIDES[1:])
            row(case, f"{found['seconds'] * 1e3:.0f}", *ratios)
    if "memory" in results:
        print("\n| Peak memory against stock | Stock, MB | fuse | recompute | checkpointing |")
        print("|---|--:|--:|--:|--:|")
        for name in arguments.models:
            found = {side: in_child("peak", name, side, **_EXACT_ALLOCATOR) for side in SIDES}
            results["memory"][name] = found
            shares = (f"{found[side] / found['stock']:.0%}" for side in SIDES[1:])
            row(name, f"{found['stock'] / 1e6:.0f}", *shares)
    if "compile" in results:
        print("\n| Under torch.compile | Stock, ms | fuse | convert |\n|---|--:|--:|--:|")
        name = next(iter(arguments.models))
        found = results["compile"][name] = in_child(
            "speeds", name, "NCHW", arguments.rounds, *COMPILED
        )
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
