"""bnorm's public functions beside their peers and the floor that memory sets."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import sides
import torch
from cases import GROUPS, Case
from rich.console import Console
from rich.progress import track

from bnorm.backend.native import processor
from bnorm.backend.native.copying import copiers

# Relative L2. This catches a side that computes something else; accuracy is the tests' business.
_TOLERANCE = {"float64": 1e-9, "float32": 5e-3, "float16": 5e-2, "bfloat16": 1e-1}


def passes(case: Case, nbytes: int) -> int:
    """The fewest tensor-sized trips to memory. Channels-last needs a second look at its inputs."""
    if not case.training:
        return 2
    looks_twice = (case.channels_last or len(case.shape) == 2) and nbytes > processor.last_cache()
    # The fused form also reads the residual in each direction, and writes its gradient.
    return (8 if looks_twice else 5) + 3 * case.fused


def copies_of(case: Case, x: torch.Tensor) -> dict[str, Callable[[], object]]:
    source = x.movedim(1, -1) if case.channels_last else x
    target = torch.empty_like(source)
    ways = copiers(x.nbytes, torch.get_num_threads()) | {"PyTorch": lambda: target.copy_(source)}
    return {f"copy: {name}": copy for name, copy in ways.items()}


def measure(case: Case, peers: list[str], rounds: int, has_floor: bool) -> dict[str, Any]:
    data = sides.make_data(case)
    built = {"bnorm": sides.ours(case, data)} | {
        name: sides.PEERS[name](case, data) for name in peers
    }
    running = {name: side for name, side in built.items() if side is not None}
    expected = [t.double() for t in sides.ours(case, data, "reference")()]
    for name, side in running.items():
        for got, want in zip(side(), expected, strict=True):
            error = float((got.double() - want).norm() / want.norm())
            if not error <= _TOLERANCE[case.dtype]:
                raise SystemExit(f"{name} is off by {error:.2g} on {case}")
    del expected

    copies = copies_of(case, data.x) if has_floor else {}
    taken = harness.rounds_of(running | copies, rounds)
    seconds = {name: statistics.median(taken[name]) for name in running}
    copying = max((harness.speedup(taken["bnorm"], taken[name]) for name in copies), default=None)
    fastest = min((name for name in seconds if name != "bnorm"), key=seconds.__getitem__)
    return {
        "case": str(case),
        "seconds": seconds,
        "fastest_peer": fastest,
        "speedup": harness.speedup(taken[fastest], taken["bnorm"]),
        "of_floor": copying and passes(case, data.x.nbytes) / 2 / copying,
        "beyond_cache": data.x.nbytes > processor.last_cache(),
    }


def table(group: dict[str, Any]) -> str:
    rows = group["cases"]
    names = [
        name for name in ("bnorm", *sides.PEERS) if any(name in row["seconds"] for row in rows)
    ]
    lines = [
        [f"{group['title']}, ms", *names, "Against fastest", "Of floor"],
        ["---"] + ["--:"] * (len(names) + 2),
    ]
    for row in rows:
        times = [
            harness.milliseconds(row["seconds"][name]) if name in row["seconds"] else ""
            for name in names
        ]
        of_floor = f"{row['of_floor']:.0%}" if row["of_floor"] else ""
        lines.append([row["case"], *times, f"{row['speedup']:.2f}x", of_floor])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + (
        f"\n\nGeometric mean {group['mean']:.2f}x, worst {group['worst']:.2f}x. "
        f"Against PyTorch alone: {group['mean_against_pytorch']:.2f}x.\n"
    )


def main() -> None:
    parser = harness.parser(__doc__, rounds=9)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--output", type=Path, default=Path("build/operator.json"))
    arguments = parser.parse_args()
    harness.restart_with(harness.WARM_ALLOCATOR)

    peers = [name for name in sides.PEERS if name != "torch.compile" or not arguments.no_compile]
    groups = []
    for name in arguments.groups:
        title, cases, is_small = GROUPS[name]
        shown = track(
            cases, title, console=Console(stderr=True), auto_refresh=False, transient=True
        )
        others = ["PyTorch"] if is_small else peers
        rows = [measure(case, others, arguments.rounds, has_floor=not is_small) for case in shown]
        speedups = [row["speedup"] for row in rows]
        over_eager = [row["seconds"]["PyTorch"] / row["seconds"]["bnorm"] for row in rows]
        groups.append(
            {
                "title": title,
                "mean": statistics.geometric_mean(speedups),
                "worst": min(speedups),
                "mean_against_pytorch": statistics.geometric_mean(over_eager),
                "cases": rows,
            }
        )
        print(table(groups[-1]))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    results = {"machine": harness.machine("torch", "onnxruntime"), "groups": groups}
    arguments.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
