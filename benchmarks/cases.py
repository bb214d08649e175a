"""The problems that the operator benchmark runs."""

from typing import NamedTuple

import harness


class Case(NamedTuple):
    shape: tuple[int, ...]
    channels_last: bool = False
    dtype: str = "float32"
    fused: bool = False  # with a residual add and ReLU
    training: bool = True

    def __str__(self) -> str:
        layout = "" if len(self.shape) == 2 else " NHWC" if self.channels_last else " NCHW"
        dtype = "" if self.dtype == "float32" else f" {self.dtype}"
        return f"{'x'.join(map(str, self.shape))}{layout}{dtype}"


class Group(NamedTuple):
    title: str
    cases: list[Case]
    is_small: bool = False  # Then the only peer is PyTorch's bare operator, and memory no floor.


def _both(*shapes: tuple[int, ...], dtype: str = "float32") -> list[Case]:
    return [Case(shape, last, dtype) for last in (False, True) for shape in shapes]


STANDARD = [
    *_both(
        (32, 64, 112, 112), (32, 256, 56, 56), (32, 128, 28, 28), (32, 512, 7, 7), (8, 64, 28, 28)
    ),
    Case((4096, 512)),
]

AWKWARD = [
    Case((32, 3, 224, 224), True),
    Case((32, 65, 28, 28), True),
    Case((32, 1001, 7, 7), True),
    Case((64, 1, 128, 128)),
    *_both((1, 32, 512, 512), (128, 512, 2, 2), (2, 32, 64, 64, 64)),
    Case((1_000_000, 8)),
    *_both((32, 128, 28, 28), dtype="float64"),
]

# No threshold in the kernels was chosen by looking at these.
UNTUNED = [
    *_both((12, 144, 38, 38), (48, 1280, 5, 5), (5, 24, 150, 150), (20, 300, 333)),
    Case((384, 6000)),
]

# The channels of each distinct BatchNorm in MobileNetV2 and ResNet-50, by the side of its planes.
_LAYERS = {
    112: (16, 32, 64, 96),
    56: (24, 64, 96, 128, 144, 256),
    28: (32, 128, 144, 192, 256, 512),
    14: (64, 96, 192, 256, 384, 512, 576, 1024),
    7: (160, 320, 512, 576, 960, 1280, 2048),
}
SMALL = [
    *_both(*((n, c, side, side) for n in (1, 2) for side, all_ in _LAYERS.items() for c in all_)),
    *(Case((rows, columns)) for rows in (32, 64, 128, 256) for columns in (96, 256, 1024)),
]


def _standard(**changes: object) -> list[Case]:
    return [case._replace(**changes) for case in STANDARD]  # type: ignore[arg-type]


GROUPS = {
    "float32": Group("float32 forward + backward", STANDARD),
    "float16": Group("float16 forward + backward", _standard(dtype="float16")),
    "bfloat16": Group("bfloat16 forward + backward", _standard(dtype="bfloat16")),
    "fused": Group("BN + add + ReLU, forward + backward", _standard(fused=True)),
    "inference": Group("float32 inference", _standard(training=False)),
    "awkward": Group("awkward shapes, forward + backward", AWKWARD),
    "untuned": Group("shapes not tuned on, forward + backward", UNTUNED),
    "small": Group("small tensors, forward + backward", SMALL, is_small=True),
    "small-inference": Group(
        "small tensors, inference", [case._replace(training=False) for case in SMALL], is_small=True
    ),
}
if harness.TINY:
    GROUPS = {
        name: group._replace(
            cases=[c._replace(shape=harness.sized(c.shape)) for c in group.cases[-2:]]
        )
        for name, group in GROUPS.items()
    }
