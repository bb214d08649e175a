"""The docs' examples run, and their tables agree with the code."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DATA, command

from bnorm.backend import registry
from bnorm.definition.conventions import CONVENTIONS

ROOT = DATA.parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def table(page, first_heading):
    text = (ROOT / "docs" / page).read_text()
    lines = text[text.index(f"| {first_heading} |") :].split("\n\n")[0].splitlines()
    return [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines[2:]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "mxnet_export.onnx", "model.onnx")
    for name in "mxnet-0000.params", "mxnet-symbol.json":
        shutil.copy(DATA / "checkpoints" / name, name)
    np.save("activations.npy", np.random.default_rng(0).standard_normal((4, 8, 8, 3), np.float32))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.onednn] * (page.stem == "backends"))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_python_examples(page, folder, capsys):
    """A page's blocks run in order. A comment after `print` is what it prints."""
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)
        printed = capsys.readouterr().out.splitlines()
        assert set(re.findall(r"print\(.*\)  # (.*)", block)) <= set(printed)
        assert printed or "print(" not in block


COMMANDS = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]


@pytest.mark.parametrize(
    "line", [line for line in COMMANDS if re.match(r"(\w+=\S+ )?bnorm ", line)]
)
def test_commands(line, folder, own_cache):
    words = shlex.split(line, comments=True)
    variables = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
    assert command(*words[1:], **variables, **own_cache).stdout


def test_make_targets_exist():
    targets = set(
        re.findall(
            r"\bmake ([a-z-]+)(?:`|\s+#|$)", "\n".join(p.read_text() for p in PAGES), re.MULTILINE
        )
    )
    assert (
        {"demo", "test"}
        <= targets
        <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    )


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert set(PAGES[1:]) <= set(links)
    assert all(map(Path.exists, links))


def test_anchors_name_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / name if name else page, anchor)
        for page in PAGES
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_the_demo_learns():
    output = subprocess.check_output([sys.executable, ROOT / "examples/digits.py"], text=True)
    assert float(re.search(r"([\d.]+)%", output)[1]) > 95


def test_the_table_of_back_ends():
    def row(name):
        support = registry.get(name).support
        flags = support.residual, support.frozen_backward, support.stages
        return [
            name,
            f"{'sparse' if support.sparse else 'dense'}, {support.devices[0]}",
            ", ".join(support.dtypes),
            ", ".join(support.activations) or "none",
            *("yes" if flag else "no" for flag in flags),
        ]

    assert table("backends.md", "Back end") == list(map(row, registry.ORDER))


def test_the_table_of_conventions():
    assert table("porting.md", "Convention") == [
        [
            c.name,
            f"{c.eps:g}",
            f"{c.momentum:g}",
            "the batch" if c.momentum_weights_batch else "the old value",
            "unbiased" if c.unbiased else "biased",
            str(c.axis),
            ", ".join(c.names),
        ]
        for c in CONVENTIONS.values()
    ]
