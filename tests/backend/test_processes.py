"""The native back end among threads, forks, caches and old processors."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from rigs import DENSE_CPU, over
from support import finish, noise, python, start

import bnorm
from bnorm.backend.native import processor
from bnorm.host import process

INFER = """
import sys, numpy as np, bnorm
x = np.full((2, 40), 5, "f4")
y = bnorm.infer(x, mean=np.ones(40), var=np.full(40, 4.0), eps=0, backend="native")
print(y.mean(), "numba" in sys.modules)
"""


@over(DENSE_CPU[::2])
@pytest.mark.parametrize("openmp", [True, False])
def test_many_threads_at_once(rig, random, monkeypatch, openmp):
    monkeypatch.setattr(process, "openmp_is_safe", openmp)
    inputs = [
        noise(random, (8, 16, 32, 32), layout=layout) + i
        for i in range(4)
        for layout in ("nchw", "nhwc")
    ]

    def step(x):
        with bnorm.config(threads=3):
            got = rig.train(x, dy=x[::-1].copy(order="K"))
        return np.stack([got.y, got.grads.x])

    expected = [step(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for got, want in zip(pool.map(step, inputs * 10), expected * 10, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=0 if rig.exact else 1e-4)


@pytest.mark.parametrize("imported_in", ["parent", "child"])
@pytest.mark.onednn
def test_a_fork_after_a_parallel_call(imported_in):
    result = python(f"""
        import os, signal, numpy as np
        x = np.random.default_rng(0).standard_normal((8, 16, 64, 64), "f4")
        def step():
            import bnorm
            with bnorm.config(threads=2):
                return [bnorm.forward(x, backend=b)[0].std() for b in ("native", "onednn")]
        if {imported_in == "parent"}:
            step()
        else:
            import torch
            torch.set_num_threads(2)
            torch.from_numpy(x).sum()
        if os.fork() == 0:
            signal.alarm(100)
            os._exit(0 if np.allclose(step(), 1, atol=1e-3) else 1)
        print(os.wait()[1], np.allclose(step(), 1, atol=1e-3))
    """)
    assert result.stdout == "0 True"


def test_processes_share_an_empty_cache_and_mend_a_damaged_one(tmp_path):
    cache = {"BNORM_CACHE_DIR": str(tmp_path)}
    for child in [start("-c", INFER, **cache) for _ in range(3)]:
        assert finish(child).stdout.startswith("2.0")
    # Only what was called was compiled, and a cached kernel does not need Numba.
    core, kernel = sorted((tmp_path / "kernels").iterdir())
    assert (core.name[:12], kernel.name[:14]) == ("core-float32", "sweeps-float32")
    assert python(INFER, **cache).stdout == "2.0 False"
    kernel.write_bytes(kernel.read_bytes()[:-100])
    assert python(INFER, **cache).stdout == "2.0 True"


@pytest.mark.sweep
def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # not a permission, which root would ignore
    result = python(INFER, BNORM_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert (result.stdout, result.stderr) == ("2.0 True", "")


@pytest.mark.sweep
def test_an_edited_kernel_is_never_stale(tmp_path):
    shutil.copytree(
        Path(bnorm.__file__).parent,
        tmp_path / "bnorm",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    variables = {
        "PYTHONPATH": str(tmp_path),
        "BNORM_CACHE_DIR": str(tmp_path),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    assert python(INFER, **variables).stdout == "2.0 True"
    # A module that the kernel only imports, with its size and time kept.
    source = tmp_path / "bnorm/backend/native/kernels/vectors.py"
    before = source.stat()
    source.write_text(
        source.read_text().replace('operator.truediv, "fdiv"', 'operator.truediv, "fmul"')
    )
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert python(INFER, **variables).stdout == "8.0 True"


HALVES = """
import numpy as np, bnorm
from oracle import BF16, assert_matches, oracle
from rigs import Rig
np.seterr(all="ignore")
for dtype in np.float16, BF16:
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1)
    for scale in np.float32([1, 1.5, 1 / 3, 1e-3, 77]):
        y = Rig("native").infer(every, scale[None], mean=np.zeros(1), var=np.ones(1), eps=0)
        want = (every.astype("f4") * scale).astype(dtype)
        np.testing.assert_array_equal(y.astype("f4"), want.astype("f4"))
x, dy = np.random.default_rng(0).standard_normal((2, 5, 3, 700)).astype("f2")
assert_matches(Rig("native").train(x, x[0, :, 0], dy=dy), oracle(x, x[0, :, 0], dy=dy))
from bnorm.backend.native import processor
print(processor.target().notable_features)
"""


def test_every_half_value_converts_exactly():
    assert python(HALVES).stdout == str(processor.target().notable_features)


@pytest.mark.sweep
def test_a_processor_without_avx_or_f16c():
    assert python(HALVES, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="").stdout == "[]"


def test_importing_loads_no_adapter_or_compiler():
    heavy = {"torch", "onnx", "scipy", "numba", "llvmlite", "ml_dtypes", "typer", "triton"}
    assert python(f"import sys, bnorm; print({heavy} & set(sys.modules))").stdout == "set()"
