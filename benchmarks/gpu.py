"""cuDNN and Triton through bnorm, beside PyTorch's CUDA BatchNorm and a copy on the device."""

import argparse
import functools
import statistics

import sides
import torch
from cases import STANDARD, Case

import bnorm
from bnorm.host.timing import interleaved_medians


def _pytorch(d: sides.Data) -> sides.Side:
    """Its own choice of kernel, with no autograd to pay for."""

    def train() -> tuple[torch.Tensor, ...]:
        arguments = (d.x, d.weight, d.bias, None, None, True, 0.1, sides.EPS, True)
        y, mean, invstd, reserve, chosen = sides.aten._batch_norm_impl_index(*arguments)
        dy = d.dy
        if d.residual is not None:
            dy = sides.aten.threshold_backward(dy, y.add_(d.residual).relu_(), 0)
        saved = (mean, invstd, True, sides.EPS, [True] * 3, reserve)
        return y, sides.aten._batch_norm_impl_index_backward(
            chosen, d.x, dy, d.weight, None, None, *saved
        )[0]

    return train


def measure(case: Case, device: str) -> dict[str, float]:
    data = sides.Data(*(t if t is None else t.to(device) for t in sides.make_data(case)))
    running = {"PyTorch": _pytorch(data), "bnorm": sides.ours(case, data)}
    for name in ("cudnn", "triton"):
        options = {"activation": "relu" if case.fused else None, "residual": data.residual}
        if bnorm.explain(data.x, backend=name, **options).backend:  # type: ignore[arg-type]
            running[name] = sides.ours(case, data, name)
    expected = running["PyTorch"]()
    for name, side in running.items():
        for got, want in zip(side(), expected, strict=True):
            if not (got.float() - want.float()).norm() <= 0.1 * want.float().norm():
                raise SystemExit(f"{name} disagrees with PyTorch on {case}")
    copy = functools.partial(torch.empty_like(data.x).copy_, data.x)
    finish = torch.cuda.synchronize if data.x.is_cuda else lambda: None
    return interleaved_medians({**running, "copy": copy}, 15, finish)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only see that there is a GPU")
    if parser.parse_args().check or not torch.cuda.is_available():
        raise SystemExit(None if torch.cuda.is_available() else "PyTorch finds no CUDA device")

    print(torch.cuda.get_device_name(), "- forward plus backward, ms")
    columns = ("bnorm", "cudnn", "triton", "PyTorch")
    for fused, target in ((False, 1.0), (True, 1.5)):
        print(
            f"\n| {'BN + add + ReLU' if fused else 'BN'} | {' | '.join(columns)} "
            "| Against PyTorch | Of a copy's bandwidth |"
        )
        print("|---" * 7 + "|")
        speedups = []
        for dtype in ("float32", "float16", "bfloat16"):
            for case in (each._replace(dtype=dtype, fused=fused) for each in STANDARD):
                seconds = measure(case, "cuda")
                speedups.append(seconds["PyTorch"] / seconds["bnorm"])
                # Forward reads x twice, and backward reads x, dy and any residual twice.
                bandwidth = seconds["copy"] / 2 * (12 if fused else 8) / seconds["bnorm"]
                times = " | ".join(
                    f"{seconds[c] * 1e3:.3f}" if c in seconds else "" for c in columns
                )
                print(f"| {case} | {times} | {speedups[-1]:.2f}x | {bandwidth:.0%} |", flush=True)
        print(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}x (target {target}x).")
    print("The target for large tensors is 80% of a copy's bandwidth.")


if __name__ == "__main__":
    main()
