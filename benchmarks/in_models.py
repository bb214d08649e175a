"""The time inside PyTorch's BatchNorm operator and its backward in whole models, by layer shape.

PyTorch's profiler times stock and `enable` under the same two names, between the model's other
layers, so each kernel finds the caches as they really are.
"""

import collections
import itertools
import os
import statistics
from collections.abc import Callable

import harness
import networks
import torch

_OPERATORS = {"aten::native_batch_norm": "forward", "aten::native_batch_norm_backward": "backward"}
_MODELS = ("torchvision's MobileNetV2", "RegNetY-400MF", "ResNet-18")
_SIDES = ("stock", "enable")
GROUPS = {
    "training": ("Training at batch 8, float32", 8, "training"),
    "inference": ("Inference at batch 1", 1, "inference_mode"),
    "autocast": ("Training under bfloat16 autocast", 8, "autocast"),
}


def _profiled(side: str, *case: object) -> Callable[[], dict[str, float]]:
    networks.switch(side)
    work = networks.work(side, *case)
    work(), work()

    def microseconds() -> dict[str, float]:
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            work()
        found = collections.Counter[str]()
        for event in profile.kineto_results.events():
            if direction := _OPERATORS.get(event.name()):
                found[f"{direction} {'x'.join(map(str, event.shapes()[0]))}"] += (
                    event.duration_ns() / 1e3
                )
        return found

    return microseconds


def _print_shapes(name: str, taken: dict[str, list[dict[str, float]]]) -> None:
    stock, ours = (
        {key: statistics.median(r[key] for r in taken[side]) for key in taken[side][0]}
        for side in _SIDES
    )
    for key in sorted(ours, key=ours.__getitem__, reverse=True):
        harness.row(f"{name}: {key}", f"{stock[key] / 1e3:.3f}", f"{stock[key] / ours[key]:.2f}x")


def main() -> None:
    parser = harness.parser(__doc__, rounds=21)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--shapes", action="store_true", help="list the shapes, the dearest first")
    parser.add_argument("--serve", action="store_true")
    arguments = parser.parse_args()
    if arguments.serve:
        os.environ["KINETO_LOG_LEVEL"] = "6"
        harness.serve(_profiled)
        return

    with harness.processes(_SIDES, "warm") as ask:
        for title, batch, mode in map(GROUPS.get, arguments.groups):
            if mode == "autocast" and not networks.can_autocast():
                continue
            print(f"\n| {title} | Stock, ms | enable |\n|---|--:|--:|")
            speeds = []
            for name, layout in itertools.product(_MODELS, ("NCHW", "NHWC")):
                for each in ask.values():
                    each(name, [batch, 3, 192, 192], mode, layout)
                taken = harness.in_turns(ask, arguments.rounds * (5 if batch == 1 else 1))
                stock, ours = ([sum(each.values()) for each in taken[side]] for side in _SIDES)
                speeds.append(harness.speedup(stock, ours))
                label = f"{name.split()[-1]} {layout}"
                harness.row(label, f"{statistics.median(stock) / 1e3:.2f}", f"{speeds[-1]:.2f}x")
                if arguments.shapes:
                    _print_shapes(label, taken)
            summary = f"{statistics.geometric_mean(speeds):.2f}x / {min(speeds):.2f}x"
            harness.row("Geometric mean / worst", "", summary)


if __name__ == "__main__":
    main()
