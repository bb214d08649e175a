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

SHOWN = ("float32", "inference", "untuned")


def measure(case: Case) -> dict[str, float]:
    data = sides.make_data(case)
    ours = sides.ours(case, data)

    def unaided() -> object:
        with bnorm.config(huge_pages=False, reuse_mb=0):
            return ours()

    timed = {"bnorm": ours, "PyTorch": sides.eager(case, data), "unaided": unaided}
    return harness.medians(timed, rounds=9)


def in_child(group: str, **variables: str) -> list[dict[str, float]]:
    """PyTorch reads its variable once, so each setting is a process."""
    return json.loads(
        subprocess.check_output([sys.executable, __file__, group], env=os.environ | variables)
    )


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
            print(f"| {case} | {seconds['bnorm'] * 1e3:.3g} |", *(f"{r:.2f}x |" for r in ratios))
        for label, summary in ("Geometric mean", statistics.geometric_mean), ("Worst case", min):
            print(
                f"| {label} | |", *(f"{summary(column):.2f}x |" for column in columns), flush=True
            )
        print()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps([measure(case) for case in GROUPS[sys.argv[1]].cases]))
    else:
        main()
