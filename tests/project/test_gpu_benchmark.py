"""What can be tried of `benchmarks/gpu.py` without a card."""

import importlib.util
import time

from support import DATA, finish, python, start

SCRIPT = DATA.parents[1] / "benchmarks/gpu.py"


def test_without_a_card():
    for flags in ["--check"], []:
        result = finish(start(SCRIPT, *flags, CUDA_VISIBLE_DEVICES=""), status=1)
        assert result.stderr == "PyTorch finds no CUDA device"


def test_a_failing_case_does_not_hide_the_others():
    spec = importlib.util.spec_from_file_location("gpu_benchmark", SCRIPT)
    spec.loader.exec_module(gpu := importlib.util.module_from_spec(spec))
    good = gpu.cases()[3] | {"device": "cpu", "compiles": False, "shape": (4, 3, 5, 5)}
    results = gpu.measured([good | {"dtype": "int9"}, good], 2, time.monotonic() + 200)
    assert "int9" in results[0]["error"]
    assert results[1].keys() >= {"seconds", "host_seconds", "of_copy"}
    assert "| BN + add + ReLU 4x3x5x5 NCHW float16 | 0." in gpu.table(results)
    assert gpu.measured([good], 2, 0)[0]["error"] == "time ran out"


def test_the_cache_folder_needs_no_platformdirs(tmp_path):
    code = """
        import sys
        sys.modules["platformdirs"] = None
        import bnorm
        print(bnorm.settings.cache_dir())
    """
    assert python(code, BNORM_CACHE_DIR="", HOME=str(tmp_path)).stdout == f"{tmp_path}/.cache/bnorm"
