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
TESTS = ("backend/contract", "backend/test_triton.py", "torch/test_gpu.py")
TESTS += ("torch/test_left_to_pytorch.py", "torch/test_sync.py")
SHAPES = ((128, 256, 56, 56), (128, 64, 112, 112), (128, 1024, 14, 14), (32, 512, 7, 7))
LAYOUTS, DTYPES = ("NHWC", "NCHW"), ("float16", "float32", "bfloat16")
MODELS = ("ResNet-50", "MobileNetV2")
# Each kind of work has its batch, and the sides that it compares with stock.
WORK = (
    ("training", 32, ["fuse", "Triton", "recompute"]),
    ("training", 256, ["fuse", "Triton", "recompute"]),
    ("inference", 32, ["fuse", "Triton"]),
    ("inference", 256, ["fuse", "Triton"]),
    ("CUDA graph", 32, ["fuse", "Triton"]),
)
SIDES = ("fuse", "Triton", "cuDNN", "recompute", "torch.compile")
OUT_OF_TIME = "time ran out"
Case = dict[str, Any]


def cases(is_small: bool = False) -> list[Case]:
    """What matters most comes first, in case time runs out. Compiling takes the longest."""
    models = [
        {"model": name, "work": work, "sides": sides, "layout": "NHWC", "dtype": "float16"}
        | {"shape": (8 + batch // 128, 3, 32, 32) if is_small else (batch, 3, 224, 224)}
        for (work, batch, sides), name in itertools.product(WORK, MODELS)
    ]
    shapes = [(4, 16, 8, 8)] if is_small else SHAPES
    layers = [
        {"shape": shape, "dtype": dtype, "layout": layout, "fused": fused}
        # bnorm's cuDNN back end has neither activations nor bfloat16.
        | {"sides": ["Triton", "copy"] + ["cuDNN"] * (not fused and dtype != "bfloat16")}
        for shape, dtype, layout, fused in itertools.product(shapes, DTYPES, LAYOUTS, (False, True))
    ]
    compiled = [
        case | {"sides": ["Triton", "torch.compile"]}
        for case in layers[:8] + models
        if case.get("work") != "CUDA graph"
    ]
    return [case | {"device": "cuda"} for case in layers[:12] + models + layers[12:] + compiled]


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
    """Return the tests' status. Beside them some cases run once, to fill the compilers' caches."""
    shards = max(len(os.sched_getaffinity(0)) // 3, 1)
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    # The largest models would leave the tests no memory.
    slow = [case for case in reversed(every) if "model" not in case or case["shape"][0] <= 32]
    with contextlib.ExitStack() as stack:
        for n in range(shards):
            stack.enter_context(child("benchmarks/gpu_cases.py", 0, given=slow[n::shards], **quiet))
        options = "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", min(2 * shards, 8)
        tests = stack.enter_context(child("-m", "pytest", *options, *(f"tests/{t}" for t in TESTS)))
        return wait(tests, deadline)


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
    results += [{"error": OUT_OF_TIME}] * (len(every) - len(results))
    return [case | result for case, result in zip(every, results, strict=True)]


def _title(case: Case) -> str:
    kind = "BN + add + ReLU" if case.get("fused") else "BN"
    kind = f"{case['model']}, {case['work']}," if "model" in case else kind
    return f"{kind} {'x'.join(map(str, case['shape']))} {case['layout']} {case['dtype']}"


def _cell(result: Case, side: str) -> str:
    if side not in result["seconds"]:
        return "failed" if side in result["errors"] else ""
    parts = [f"{result['seconds']['stock'] / result['seconds'][side]:.2f}x"]
    for name, key in ("host", "host_seconds"), ("peak", "peak_bytes"):
        if result.get(key, {}).get("stock"):
            parts.append(f"{name} {result[key][side] / result[key]['stock']:.0%}")
    return ", ".join(parts)


def table(results: list[Case]) -> str:
    """Each side has its speed, then its time on the host and its peak memory, against stock's."""
    rows = [["Case", "Stock, ms", *SIDES, "Triton, of a copy's bandwidth"]]
    rows.append(["---"] * len(rows[0]))
    for each in results:
        if "seconds" in each:
            cells = [f"{each['seconds']['stock'] * 1e3:.3f}", *(_cell(each, s) for s in SIDES)]
            of_copy = f"{each['of_copy']:.0%}" if "of_copy" in each else ""
            rows.append([_title(each), *cells, of_copy])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def failures(results: list[Case]) -> list[str]:
    found = []
    for each in results:
        if each.get("error", OUT_OF_TIME) != OUT_OF_TIME:
            found.append(f"{_title(each)}: {each['error']}")
        found += [f"{_title(each)}, {s}: {why}" for s, why in each.get("errors", {}).items()]
    return found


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
    parser.add_argument("--small", action="store_true", help="try it all on tiny tensors")
    parser.add_argument("--no-tests", action="store_true", help="run the benchmark alone")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu.json")
    arguments = parser.parse_args()
    machine = card()
    print(*machine.values(), flush=True)
    if arguments.check:
        return

    every, tests = cases(arguments.small), "were left out"
    if not arguments.no_tests:
        status = test_and_compile(every, started + 0.6 * arguments.seconds)
        tests = {0: "passed", None: "ran out of time"}.get(status, "failed")
    results = measured(every, 1 if arguments.small else 7, started + arguments.seconds)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(machine | {"tests": tests, "cases": results}, indent=1))
    print(table(results), *failures(results), sep="\n\n")
    print(f"\nThe tests {tests}. Wrote {arguments.output}")
    if late := sum(each.get("error") == OUT_OF_TIME for each in results):
        print(f"Time ran out for {late} cases. Run it again with --no-tests, or more --seconds.")
    if tests in ("failed", "ran out of time") or failures(results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
