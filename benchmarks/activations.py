"""Each fused activation against PyTorch's separate operators, forward and backward."""

import harness
import torch
from torch import nn

import bnorm.torch

KINDS = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.LeakyReLU, nn.Hardswish, nn.GELU)
SHAPES = ((32, 256, 56, 56), (32, 128, 28, 28))
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


def speedup(kind: type, shape: tuple[int, ...], layout: torch.memory_format, rounds: int) -> float:
    x, dy = (torch.randn(shape).to(memory_format=layout) for _ in range(2))
    x.requires_grad_()

    def model(**options: bool) -> nn.Module:
        return nn.Sequential(nn.BatchNorm2d(shape[1]), kind(**options))

    models = {"fused": bnorm.torch.fuse(model()), "stock": model()}
    if kind is not nn.GELU:
        models["stock, in place"] = model(inplace=True)
    sides = {
        name: lambda m=m: torch.autograd.grad(m(x), (x, *m.parameters()), dy)
        for name, m in models.items()
    }
    seconds = harness.medians(sides, rounds)
    ours = seconds.pop("fused")
    return min(seconds.values()) / ours


if __name__ == "__main__":
    rounds = harness.parser(__doc__, rounds=7).parse_args().rounds
    harness.restart_with(harness.WARM_ALLOCATOR)
    cases = [(harness.sized(shape), layout) for shape in SHAPES for layout in LAYOUTS]
    print("| Activation |", *(f"{'x'.join(map(str, shape))} {name} |" for shape, name in cases))
    print("|---|" + "--:|" * len(cases))
    for kind in KINDS:
        ratios = (f"{speedup(kind, shape, LAYOUTS[name], rounds):.2f}x |" for shape, name in cases)
        print(f"| {kind.__name__} |", *ratios, flush=True)
