"""How a training step scales with threads, beside PyTorch's, and what the cuts for a team cost."""

import argparse
import contextlib
import statistics
from unittest import mock

import harness
import sides
import torch
from cases import Case

import bnorm
from bnorm.backend.native import scheduling, tiling
from bnorm.host import process

CASES = [
    Case((32, 256, 56, 56)),
    Case((32, 1024, 14, 14), channels_last=True),
    Case((32, 512, 7, 7), channels_last=True),
    Case((1, 256, 56, 56)),
    Case((1, 64, 56, 56), channels_last=True),
    Case((256, 1024)),
    Case((4096, 64)),
]


def uncut(case: Case, data: sides.Data) -> sides.Side:
    """Return bnorm's side, planned with whole tiles only. Another eps gives it plans of its own."""

    def step() -> tuple[torch.Tensor, ...]:
        y, saved = bnorm.forward(data.x, data.weight, data.bias, eps=2 * sides.EPS)
        return y, bnorm.backward(data.dy, saved).x

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(scheduling, "for_team", lambda cut, threads: cut))
        stack.enter_context(mock.patch.object(scheduling, "shares_rows", return_value=False))
        stack.enter_context(mock.patch.object(tiling, "_tile_size", return_value=tiling.TILE))
        step()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    harness.restart_with(harness.WARM_ALLOCATOR)
    most = process.default_threads()
    counts = sorted({most, *(2**n for n in range(most.bit_length()))})
    print("| x | Threads | ms | Against one thread | Against PyTorch | Against whole tiles |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in CASES:
        data, alone = sides.make_data(case), None
        for threads in counts:
            torch.set_num_threads(threads)
            built = {"bnorm": sides.ours, "PyTorch": sides.eager, "uncut": uncut}
            running = {name: build(case, data) for name, build in built.items()}
            taken = harness.rounds_of(running, arguments.rounds)
            seconds = statistics.median(taken["bnorm"])
            alone = alone or seconds
            others = (harness.speedup(taken[name], taken["bnorm"]) for name in ("PyTorch", "uncut"))
            ratios = (f"{ratio:.2f}x" for ratio in (alone / seconds, *others))
            harness.row(case, threads, f"{seconds * 1e3:.3g}", *ratios)


if __name__ == "__main__":
    main()
