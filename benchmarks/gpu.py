"""The GPU tests, then the GPU benchmark. It runs from a bare checkout, and installs nothing."""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TESTS = ("backend/contract", "backend/test_triton.py", "torch/test_gpu.py", "torch/test_sync.py")
SHAPES = ((128, 256, 56, 56), (128, 64, 112, 112), (128, 1024, 14, 14), (32, 512, 7, 7))
LAYOUTS, DTYPES = ("NHWC", "NCHW"), ("float16", "float32", "bfloat16")
PEERS = ("stock", "torch.compile", "bnorm on cuDNN", "recompute")
Case = dict[str, Any]


def cases() -> list[Case]:
    """What matters most comes first, in case time runs out."""
    steps = ((128, "NHWC", "float16"), (32, "NHWC", "float16"), (128, "NCHW", "float32"))
    models = [
        {"model": name, "shape": (batch, 3, 224, 224), "layout": layout, "dtype": dtype}
        for (batch, layout, dtype), name in itertools.product(steps, ("ResNet-50", "MobileNetV2"))
    ]
    layers = [
        {"shape": shape, "dtype": dtype, "layout": layout, "fused": fused}
        for shape, dtype, layout, fused in itertools.product(SHAPES, DTYPES, LAYOUTS, (False, True))
    ]
    ordered = layers[:12] + models[:4] + layers[12:] + models[4:]
    return [case | {"device": "cuda", "compiles": True} for case in ordered]


@contextlib.contextmanager
def child(*arguments: object, given: object = None, **streams: Any) -> Iterator[subprocess.Popen]:
    """It ends with the block, and so do its own children."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+") as stdin:
        json.dump(given, stdin)
        stdin.seek(0)
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path},
            stdin=stdin,
            start_new_session=True,
            **streams,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait(process: subprocess.Popen, deadline: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(max(deadline - time.monotonic(), 0))
    return None


def test_and_compile(every: list[Case], deadline: float) -> int | None:
    """The tests' status. Beside them the cases run once, which fills the compilers' caches."""
    cores = len(os.sched_getaffinity(0))
    shards, quiet = max(cores // 2, 1), dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with contextlib.ExitStack() as stack:
        warming = [
            stack.enter_context(
                child("benchmarks/gpu_cases.py", 0, given=every[n::shards], **quiet)
            )
            for n in range(shards)
        ]
        options = "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", min(shards, 8)
        tests = stack.enter_context(child("-m", "pytest", *options, *(f"tests/{t}" for t in TESTS)))
        return [wait(process, deadline) for process in (tests, *warming)][0]  # noqa: RUF015


def measured(every: list[Case], rounds: int, deadline: float) -> list[Case]:
    """A case that fails, even by a crash, costs only its own result."""
    results: list[Case] = []
    while len(results) < len(every) and time.monotonic() < deadline:
        with tempfile.TemporaryFile("w+") as output:
            rest = every[len(results) :]
            with child("benchmarks/gpu_cases.py", rounds, given=rest, stdout=output) as process:
                status = wait(process, deadline)
            output.seek(0)
            found = [json.loads(line) for line in output if line.startswith("{")]
        if status is not None and len(found) < len(rest) and not any("error" in r for r in found):
            found.append({"error": f"its process ended with status {status}"})
        results += found
    results += [{"error": "time ran out"}] * (len(every) - len(results))
    return [case | result for case, result in zip(every, results, strict=True)]


def table(results: list[Case]) -> str:
    headings = "Case", "bnorm, ms", *(f"Against {peer}" for peer in PEERS)
    rows = [[*headings, "Host, ms", "Stock's host, ms", "Of a copy's bandwidth"]]
    rows.append(["---"] * len(rows[0]))
    for each in results:
        kind = each.get("model") or ("BN + add + ReLU" if each["fused"] else "BN")
        row = [f"{kind} {'x'.join(map(str, each['shape']))} {each['layout']} {each['dtype']}"]
        if "error" in each:
            rows.append([*row, " ".join(each["error"].split())])
            continue
        seconds, host = each["seconds"], each["host_seconds"]
        row.append(f"{seconds['bnorm'] * 1e3:.3f}")
        row += [f"{seconds[p] / seconds['bnorm']:.2f}x" if p in seconds else "" for p in PEERS]
        row += [f"{host[name] * 1e3:.3f}" for name in ("bnorm", "stock")]
        rows.append([*row, f"{each['of_copy']:.0%}" if "of_copy" in each else ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def card() -> dict[str, str]:
    if importlib.util.find_spec("torch") is None:
        raise SystemExit("no GPU can be reached, as PyTorch is not installed")
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA device")
    return {"card": torch.cuda.get_device_name(), "torch": torch.__version__}


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only see that there is a GPU")
    parser.add_argument("--seconds", type=float, default=510, help="the time for all of it")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu.json")
    arguments = parser.parse_args()
    machine = card()
    print(*machine.values(), flush=True)
    if arguments.check:
        return

    status = test_and_compile(cases(), started + 0.45 * arguments.seconds)
    tests = {0: "passed", None: "ran out of time"}.get(status, "failed")
    results = measured(cases(), 9, started + arguments.seconds)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(machine | {"tests": tests, "cases": results}, indent=1))
    print(table(results), f"The tests {tests}. Wrote {arguments.output}", sep="\n\n")
    if status != 0 or any("error" in each for each in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
