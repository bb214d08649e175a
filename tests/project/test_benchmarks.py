"""Each script of `make bench` still runs, at a tiny size. Nothing here looks at a time."""

import re
import runpy
import sys

import pytest
import torch
from support import DATA

FOLDER = DATA.parents[1] / "benchmarks"
SCRIPTS = re.findall(
    r"benchmarks/(\w+)\.py", (FOLDER.parent / "Makefile").read_text().partition("\nbench:")[2]
)
CHARTED = ["operator_speed", "models", "chart"]

pytestmark = pytest.mark.linux


@pytest.fixture
def run(monkeypatch, tmp_path, capfd):
    """The scripts run in this process, which has imported PyTorch already."""
    names, threads = [path.stem for path in FOLDER.glob("*.py")], torch.get_num_threads()
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    for name in names:  # They read the size of the run as they are imported.
        monkeypatch.delitem(sys.modules, name, raising=False)

    def printed(script):
        monkeypatch.setattr(sys, "argv", [script, "--tiny"])
        runpy.run_path(str(FOLDER / f"{script}.py"), run_name="__main__")
        return capfd.readouterr().out

    yield printed
    torch.set_num_threads(threads)
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("script", [name for name in SCRIPTS if name not in CHARTED])
def test_a_script_prints_its_figures(run, script):
    assert re.search(r"\d(x|%| us| \|)", run(script))


def test_the_charts_are_drawn_from_what_the_scripts_wrote(run, tmp_path):
    assert set(CHARTED) < set(SCRIPTS)
    for script in CHARTED:
        run(script)
    assert {path.name for path in tmp_path.glob("build/*.png")} == {"operator.png", "models.png"}
