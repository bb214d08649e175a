"""How a training step scales with threads, beside PyTorch's."""

import statistics

import harness
import sides
import torch
from cases import Case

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


def main() -> None:
    parser = harness.parser(__doc__, rounds=21)
    arguments = parser.parse_args()
    harness.restart_with(harness.WARM_ALLOCATOR)
    most = process.default_threads()
    counts = sorted({most, *(2**n for n in range(most.bit_length()))})
    print("| x | Threads | ms | Against one thread | Against PyTorch |")
    print("|---|--:|--:|--:|--:|")
    for case in CASES:
        data, alone = sides.make_data(case._replace(shape=harness.sized(case.shape))), None
        for threads in counts:
            torch.set_num_threads(threads)
            built = {"bnorm": sides.ours, "PyTorch": sides.eager}
            running = {name: build(case, data) for name, build in built.items()}
            taken = harness.rounds_of(running, arguments.rounds)
            seconds = statistics.median(taken["bnorm"])
            alone = alone or seconds
            speedup = harness.speedup(taken["PyTorch"], taken["bnorm"])
            ratios = (f"{ratio:.2f}x" for ratio in (alone / seconds, speedup))
            harness.row(case, threads, harness.milliseconds(seconds), *ratios)


if __name__ == "__main__":
    main()
