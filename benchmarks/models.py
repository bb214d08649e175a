"""Whole networks against stock PyTorch: a training step's time and peak memory, and inference."""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import harness
import networks
import whole_models

TRAINING = ("stock", "enable", "fuse", "recompute", "checkpointing")
INFERRING = ("stock", "enable", "fuse", "fold")
COMPILED = ("compile", "fuse + compile", "convert + compile")
# Freed blocks go straight back to the system, so the peak is of memory in use, whoever holds it.
_EXACT_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def peak(name: str, side: str) -> None:
    """Print the most bytes by which a step raises the process's resident memory."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    networks.switch(side)
    step = networks.work(side, name, [8, 3, 160, 160], "training")
    step(), step()
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    step()
    print(max(status("VmHWM") - before, 1))


@functools.cache
def peak_in_child(name: str, side: str) -> int:
    if harness.TINY and side != "stock":  # A process takes seconds to start.
        return peak_in_child(name, "stock")
    command = [sys.executable, __file__, "--peak", name, side, *["--tiny"] * harness.TINY]
    return int(subprocess.check_output(command, env=os.environ | _EXACT_ALLOCATOR))


def memory_table(names: Sequence[str]) -> dict[str, dict[str, int]]:
    print(f"\n| Peak memory against stock | Stock, MB | {' | '.join(TRAINING[1:])} |")
    print("|---|" + "--:|" * len(TRAINING))
    results = {}
    for name in names:
        found = results[name] = {side: peak_in_child(name, side) for side in TRAINING}
        shares = (f"{found[side] / found['stock']:.0%}" for side in TRAINING[1:])
        harness.row(name, f"{found['stock'] / 1e6:.0f}", *shares)
    return results


def main() -> None:
    parser = harness.parser(__doc__, rounds=15)
    tables, every = ["speed", "autocast", "memory", "inference", "compile"], list(networks.LARGE)
    parser.add_argument(
        "--tables", nargs="+", choices=tables, default=tables[::2] if harness.TINY else tables
    )
    parser.add_argument(
        "--models", nargs="+", choices=every, default=every[:1] if harness.TINY else every
    )
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("build/models.json"))
    parser.add_argument("--serve", action="store_true")
    parser.add_argument("--peak", nargs=2)
    arguments = parser.parse_args()
    if arguments.serve:
        return whole_models.serve(networks.work)
    if arguments.peak:
        return peak(*arguments.peak)

    def speeds(title: str, mode: str, sides: Sequence[str], most: int | None = None) -> object:
        pairs = [(name, layout) for name in arguments.models for layout in ("NCHW", "NHWC")][:most]
        cases = {
            f"{name} {layout}": (name, [8, 3, 224, 224], mode, layout) for name, layout in pairs
        }
        return whole_models.table(title, cases, sides, arguments.rounds, arguments.repeats)

    makers = {
        "speed": lambda: speeds("Training", "training", TRAINING),
        "autocast": lambda: speeds("Under bfloat16 autocast", "autocast", TRAINING[:3]),
        "memory": lambda: memory_table(arguments.models),
        "inference": lambda: speeds("Inference", "no_grad", INFERRING),
        "compile": lambda: speeds("Under `torch.compile`", "training", COMPILED, most=1),
    }
    results: dict[str, object] = {"machine": harness.machine("torch")}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for table in arguments.tables:
        if table != "autocast" or networks.can_autocast():
            results[table] = makers[table]()
            # The tables take an hour together, so each is stored as soon as it is done.
            arguments.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
