"""bnorm as a user gets it: built, and installed far from the checkout with no extras."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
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
UNCHANGED = """
import sys, torch
for _ in range(3):
    torch.nn.BatchNorm1d(3)(torch.randn(4, 3)).sin().sum().backward()
found = sys.modules["bnorm.torch"]
print("site-packages" in found.__file__, [(each.backend, each.calls) for each in found.report()])
"""


def run(*arguments, cwd, **more):
    variables = {
        k: v
        for k, v in os.environ.items()
        if k not in ("PYTHONPATH", "CONDA_PREFIX", "BNORM_ONEDNN_LIBRARY")
    }
    variables["BNORM_CACHE_DIR"] = str(cwd / "cache")
    return subprocess.run(
        arguments, cwd=cwd, env=variables | more, text=True, capture_output=True, check=False
    )


def test_it_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert "bnorm/py.typed" in zipfile.ZipFile(wheel).namelist()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    scripts = tmp_path / "env" / Path(sys.executable).parent.name
    python, command = scripts / "python", scripts / "bnorm"
    pip = python, "-m", "pip", "--quiet"

    # pip would clone a shallow checkout lazily, which can start git processes without end.
    (repository := tmp_path / "repository").mkdir()
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, repository)
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("__pycache__"))
    git = "git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "commit.gpgsign=false", "commit", "-qm", "A copy"],
    ):
        subprocess.run([*git, *words], check=True)

    for target in f"git+{repository.as_uri()}", wheel:
        subprocess.run([*pip, "uninstall", "--yes", "bnorm"], check=True, capture_output=True)
        subprocess.run([*pip, "install", "--no-compile", target], check=True)
        result = run(python, "-W", "error", "-c", USE, cwd=tmp_path)
        assert (result.stdout, result.stderr) == ("native [ 7.5 11.5 15.5] (2, 3, 4) False\n", "")
        assert "oneDNN is not installed" in run(command, "info", "--json", cwd=tmp_path).stdout
        assert run(command, "onnx", "m.onnx", cwd=tmp_path).stderr.endswith(
            "install bnorm's onnx extra\n"
        )
        assert "torch extra" in run(python, "-c", "import bnorm.torch", cwd=tmp_path).stderr

    # It borrows PyTorch and its dependencies, whose folder comes after the wheel's.
    (packages,) = (tmp_path / "env").glob("**/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    (tmp_path / "script.py").write_text(UNCHANGED)
    result = run(python, "script.py", cwd=tmp_path, BNORM_ENABLE="1")
    assert (result.stdout, result.stderr) == ("True [('native', 3), ('native', 3)]\n", "")
