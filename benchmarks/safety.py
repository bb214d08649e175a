"""What the safe defaults add to a call's time."""

import functools
import timeit
from collections.abc import Callable

import harness
import numpy as np
import torch

import bnorm
import bnorm.torch
from bnorm.arrays import changes

SMALL = (8, 16, 4, 4)


def module_step(is_safe: bool) -> Callable[[], object]:
    x, dy = torch.randn(SMALL, requires_grad=True), torch.randn(SMALL)
    module = bnorm.torch.BatchNorm2d(16, skip_nonfinite=is_safe, update_once=is_safe)
    return lambda: module(x).backward(dy)


def layer_step(is_safe: bool) -> Callable[[], object]:
    x, dy = np.random.default_rng(0).standard_normal((2, *SMALL), np.float32)
    layer = bnorm.BatchNorm(16, skip_nonfinite=is_safe)
    return lambda: (layer(x, True), layer.backward(dy))


def share_of_the_sample(shape: tuple[int, ...]) -> float:
    """The sample cannot be switched off, so it is timed by itself."""
    x, dy = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    sides = {
        "step": lambda: bnorm.backward(dy, bnorm.forward(x)[1]),
        "sample": lambda: changes.has_changed(x, changes.stamp(x)),
    }
    repeated = {name: functools.partial(timeit.Timer(f).timeit, 10) for name, f in sides.items()}
    taken = harness.rounds_of(repeated, 31)
    return harness.speedup(taken["sample"], taken["step"])


def main() -> None:
    rounds = harness.parser(__doc__, rounds=151).parse_args().rounds
    print("| Safe default | Call | Added time |\n|---|---|--:|")
    for what, call, step in (
        ("`skip_nonfinite` and `update_once`", "a module's step on 8x16x4x4", module_step),
        ("`skip_nonfinite`", "a NumPy layer's step on 8x16x4x4", layer_step),
    ):
        taken = harness.rounds_of({"safe": step(True), "not": step(False)}, rounds)
        harness.row(what, call, f"{harness.speedup(taken['safe'], taken['not']) - 1:.1%}")
    for shape in map(harness.sized, [SMALL, (32, 64, 14, 14), (32, 64, 56, 56)]):
        call = f"`forward` and `backward` on {'x'.join(map(str, shape))}"
        harness.row("the sample of x", call, f"{share_of_the_sample(shape):.1%}")


if __name__ == "__main__":
    main()
