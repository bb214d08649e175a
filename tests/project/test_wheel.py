"""bnorm as a user gets it: built, and installed far from the checkout with no extras."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import DATA

pytestmark = pytest.mark.wheel
ROOT = DATA.parents[1]
USE = """
import bnorm, numpy as np
assert "site-packages" in bnorm.__file__
x = np.arange(24, dtype="f4").reshape(2, 3, 4)
y, saved = bnorm.forward(x)
print(saved.backend, saved.mean, bnorm.backward(y, saved).x.shape, bnorm.backends()[1].available)
"""


def run(*arguments, cwd):
    variables = {
        k: v
        for k, v in os.environ.items()
        if k not in ("PYTHONPATH", "CONDA_PREFIX", "BNORM_ONEDNN_LIBRARY")
    }
    variables["BNORM_CACHE_DIR"] = str(cwd / "cache")
    return subprocess.run(
        arguments, cwd=cwd, env=variables, text=True, capture_output=True, check=False
    )


def test_it_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert "bnorm/py.typed" in zipfile.ZipFile(wheel).namelist()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    scripts = tmp_path / "env" / Path(sys.executable).parent.name
    python, command = scripts / "python", scripts / "bnorm"
    pip = python, "-m", "pip", "--quiet"

    for target in wheel, f"git+{ROOT.as_uri()}":
        subprocess.run([*pip, "install", target], check=True)
        result = run(python, "-W", "error", "-c", USE, cwd=tmp_path)
        assert (result.stdout, result.stderr) == ("native [ 7.5 11.5 15.5] (2, 3, 4) False\n", "")
        assert "oneDNN is not installed" in run(command, "info", "--json", cwd=tmp_path).stdout
        assert run(command, "onnx", "m.onnx", cwd=tmp_path).stderr.endswith(
            "install bnorm's onnx extra\n"
        )
        assert "torch extra" in run(python, "-c", "import bnorm.torch", cwd=tmp_path).stderr
        subprocess.run([*pip, "uninstall", "--yes", "bnorm"], check=True)
