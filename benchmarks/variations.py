"""Masks, ghost batches and renormalization against the ways to write them in PyTorch.

A step is forward and backward under autograd. The hand-made sides skip the running update.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import harness
import torch
from torch import Tensor
from torch.nn import functional

import bnorm.torch

EPS, RMAX, DMAX = 1e-5, 3.0, 5.0


def _normalized(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, True, 0.1, EPS)


def mask_by_packing(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, axis: int) -> Tensor:
    rows, true = x.movedim(axis, -1), mask.flatten().nonzero()[:, 0]
    flat = rows.flatten(0, -2)
    packed = _normalized(flat.index_select(0, true), weight, bias)
    return torch.zeros_like(flat).index_copy_(0, true, packed).view(rows.shape).movedim(-1, axis)


def mask_by_formula(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, axis: int) -> Tensor:
    others = (0, 2) if axis == 1 else (0, 1)
    weight, bias = (weight[:, None], bias[:, None]) if axis == 1 else (weight, bias)
    share, count = mask.unsqueeze(axis).to(x.dtype), mask.sum()
    centred = (x - (x * share).sum(others, keepdim=True) / count) * share
    var = centred.square().sum(others, keepdim=True) / count
    return torch.addcmul(bias * share, centred, weight * (var + EPS).rsqrt())


def ghost_by_loop(x: Tensor, weight: Tensor, bias: Tensor, size: int) -> Tensor:
    return torch.cat([_normalized(part, weight, bias) for part in x.split(size)])


def ghost_as_channels(x: Tensor, weight: Tensor, bias: Tensor, size: int) -> Tensor:
    runs = len(x) // size
    side_by_side = x.unflatten(0, (runs, size)).transpose(0, 1).flatten(1, 2)
    y = _normalized(side_by_side, weight.repeat(runs), bias.repeat(runs))
    return y.unflatten(1, (runs, -1)).transpose(0, 1).flatten(0, 1)


def ghost_by_formula(x: Tensor, weight: Tensor, bias: Tensor, size: int) -> Tensor:
    runs = x.view(len(x) // size, size, len(weight), -1)
    centred = runs - runs.mean((1, 3), keepdim=True)
    scale = weight[:, None] * (centred.square().mean((1, 3), keepdim=True) + EPS).rsqrt()
    return torch.addcmul(bias[:, None], centred, scale).view(x.shape)


def _corrected(weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """Against running statistics of 0 and 1."""
    r = ((var.detach() + EPS) / (1 + EPS)).sqrt().clamp(1 / RMAX, RMAX)
    d = (mean.detach() / (1 + EPS) ** 0.5).clamp(-DMAX, DMAX)
    return weight * r, bias + weight * d


def renorm_in_the_parameters(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    mean, var = torch.batch_norm_update_stats(x.detach(), None, None, 0.1)
    return _normalized(x, *_corrected(weight, bias, mean, var))


def renorm_by_formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    mean = x.mean((0, 2, 3))
    centred = x - mean[:, None, None]
    var = centred.square().mean((0, 2, 3))
    weight, bias = _corrected(weight, bias, mean, var)
    return torch.addcmul(
        bias[:, None, None], centred, (weight * (var + EPS).rsqrt())[:, None, None]
    )


class Case(NamedTuple):
    title: str
    shape: tuple[int, ...]
    axis: int
    of_module: dict[str, Any]
    of_call: dict[str, Any]
    peers: list[Callable[..., Tensor]]  # the last is also compiled


def cases() -> Iterator[Case]:
    batch, channels, length = harness.sized((64, 256, 400))
    lengths = torch.linspace(0.4 * length, length, batch)[torch.randperm(batch), None]
    padded, scattered = torch.arange(length) < lengths, torch.rand(batch, length) < 0.7
    for kind, mask in ("padded", padded), ("scattered", scattered):
        for shape, axis in ((batch, channels, length), 1), ((batch, length, channels), -1):
            ways = mask_by_packing, mask_by_formula
            peers = [functools.partial(way, mask=mask, axis=axis) for way in ways]
            yield Case(f"mask, 70% true, {kind}", shape, axis, {}, {"mask": mask}, peers)
    for *shape, size in map(harness.sized, [(4096, 256, 128), (64, 64, 28, 28, 8)]):
        ways = ghost_by_loop, ghost_as_channels, ghost_by_formula
        peers = [functools.partial(way, size=size) for way in ways]
        yield Case(f"ghost={size}", (*shape,), 1, {"ghost": size}, {}, peers)
    peers = [renorm_in_the_parameters, renorm_by_formula]
    yield Case("renorm", harness.sized((32, 128, 28, 28)), 1, {"renorm": (RMAX, DMAX)}, {}, peers)


def measure(case: Case, rounds: int) -> dict[str, float]:
    x, dy = (torch.randn(case.shape) * 2 + 1).requires_grad_(), torch.randn(case.shape)
    kind = bnorm.torch.BatchNorm2d if x.dim() == 4 else bnorm.torch.BatchNorm1d
    ours, plain = (
        kind(x.shape[case.axis], axis=case.axis, **options) for options in (case.of_module, {})
    )

    def step(forward: Callable[[], Tensor], module: Any) -> tuple[Tensor, ...]:
        y = forward()
        return y, *torch.autograd.grad(y, (x, module.weight, module.bias), dy)

    torch.compiler.reset()
    forwards = {"bnorm": lambda: ours(x, **case.of_call)}
    peers = {f"eager {n}": peer for n, peer in enumerate(case.peers)}
    peers["compiled"] = harness.compiled(case.peers[-1], dynamic=False)
    forwards |= {name: functools.partial(f, x, ours.weight, ours.bias) for name, f in peers.items()}
    sides = {name: functools.partial(step, forward, ours) for name, forward in forwards.items()}
    want = sides["bnorm"]()
    for name in peers:
        torch.testing.assert_close(sides[name](), want, rtol=1e-3, atol=1e-2)
    sides["plain"] = functools.partial(step, lambda: plain(x), plain)
    return harness.medians(sides, rounds)


if __name__ == "__main__":
    rounds = harness.parser(__doc__, rounds=21).parse_args().rounds
    harness.restart_with(harness.WARM_ALLOCATOR)
    torch.manual_seed(0)
    print("| Option | x | ms | Against eager | Against torch.compile | Of a plain call's time |")
    print("|---|---|--:|--:|--:|--:|")
    for case in cases():
        seconds = measure(case, rounds)
        ours, eager = seconds["bnorm"], min(t for name, t in seconds.items() if "eager" in name)
        ratios = eager / ours, seconds["compiled"] / ours, ours / seconds["plain"]
        cells = case.title, "x".join(map(str, case.shape)), harness.milliseconds(ours)
        harness.row(*cells, *(f"{ratio:.2f}x" for ratio in ratios))
