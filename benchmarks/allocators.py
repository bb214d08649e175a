"""bnorm against PyTorch's operators with the allocator that users have, where page faults count."""

import json
import os
import statistics
import subprocess
import sys

import harness
import sides
from cases import GROUPS, Case

import bnorm

SHOWN = ("float32",) if harness.TINY else ("float32", "inference", "untuned")


def measure(case: Case, rounds: int) -> dict[str, float]:
    data = sides.make_data(case)
    ours = sides.ours(case, data)

    def unaided() -> object:
        with bnorm.config(huge_pages=False, reuse_mb=0):
            return ours()

    timed = {"bnorm": ours, "PyTorch": sides.eager(case, data), "unaided": unaided}
    return harness.medians(timed, rounds)


def in_child(group: str, **variables: str) -> list[dict[str, float]]:
    """PyTorch reads its variable once, so each setting is a process."""
    command = [sys.executable, __file__, "--group", group, *sys.argv[1:]]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main() -> None:
    for name in SHOWN:
        title, cases, _ = GROUPS[name]
        usual, huge = in_child(name), in_child(name, THP_MEM_ALLOC_ENABLE="1")
        columns = [
            [each["PyTorch"] / each[ours] for each in run]
            for run, ours in ((usual, "bnorm"), (huge, "bnorm"), (usual, "unaided"))
        ]
        print(f"| {title} | ms | Against PyTorch | PyTorch with huge pages | bnorm unaided |")
        print("|---|--:|--:|--:|--:|")
        for case, seconds, *ratios in zip(cases, usual, *columns, strict=True):
            harness.row(
                case, harness.milliseconds(seconds["bnorm"]), *(f"{r:.2f}x" for r in ratios)
            )
        for label, summary in ("Geometric mean", statistics.geometric_mean), ("Worst case", min):
            harness.row(label, "", *(f"{summary(column):.2f}x" for column in columns))
        print()


if __name__ == "__main__":
    parser = harness.parser(__doc__, rounds=9)
    parser.add_argument("--group", choices=GROUPS, help="measure it in this process, as JSON")
    if (arguments := parser.parse_args()).group:
        cases = GROUPS[arguments.group].cases
        print(json.dumps([measure(case, arguments.rounds) for case in cases]))
    else:
        main()
