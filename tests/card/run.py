"""Build the simulated card, and run pytest on it: `python tests/card/run.py ARGUMENTS`.

The card gives a CUDA build of PyTorch real `cuda` tensors that lie in host memory. Triton compiles
for it and launches on it as on any other, and the PTX then runs on the CPU. It needs Linux on
x86-64, gcc and g++.

| File | Job |
|---|---|
| `driver.c` | stands in for the CUDA runtime, the driver and cuDNN |
| `plugin.py` | connects the driver to Python, and fails the run if a kernel made a fault |
| `operators.py` | runs PyTorch's own CUDA operators by their CPU kernels |
| `program.py`, `instructions.py` | turn PTX into a table, and each instruction into C++ |
| `machine.cc` | runs that table, and looks for bad addresses and races |
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "card"


def build():
    (BUILD / "instructions").mkdir(parents=True, exist_ok=True)
    headers = Path(sysconfig.get_path("purelib"), "triton/backends/nvidia/include")
    library = ["-O2", "-shared", "-fPIC", "-o"]
    subprocess.run(
        ["g++", "-mf16c", HERE / "machine.cc", *library, BUILD / "machine.so"], check=True
    )
    driver = [HERE / "driver.c", f"-I{headers}", "-Wl,-soname,libcuda.so.1", "-ldl"]
    subprocess.run(["gcc", *driver, *library, BUILD / "libcuda.so.1"], check=True)
    (BUILD / "libcuda.so").unlink(missing_ok=True)
    (BUILD / "libcuda.so").symlink_to("libcuda.so.1")


if __name__ == "__main__":
    build()
    variables = {
        "LD_PRELOAD": str(BUILD / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(BUILD),
        "TRITON_CACHE_DIR": str(BUILD / "triton"),
        "PYTHONPATH": str(HERE.parent),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "card.plugin", "--gpu", *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | variables)
