"""A Python that is frozen, embedded or talkative, or has Numba switched off."""

import compileall
import subprocess
import sys

import pytest
from support import DATA, python

from bnorm.host import children, sources

FIRST_CALL = """
    import numpy as np, bnorm
    from bnorm.backend.native import building, job
    specs = [job.Spec("copy", name) for name in ("float32", "float16", "float64")]
    print(len(dict(building.compile_all(specs[:{count}]))))
"""


@pytest.mark.parametrize("executable", ["None", "application"])
@pytest.mark.one_in(2)
def test_where_the_executable_is_not_python(executable, tmp_path):
    (application := tmp_path / "app").write_text(f"#!/bin/sh\ntouch {tmp_path}/started; sleep 99")
    application.chmod(0o755)
    code = f"""
    import sys
    application = {str(application)!r}
    sys.executable = {executable}
    {FIRST_CALL.format(count=3)}
    print(len(bnorm.read({str(DATA / "checkpoints" / "keras2.h5")!r})) > 0)
    """
    assert python(code).stdout.split() == ["3", "True"]
    assert not (tmp_path / "started").exists()


def test_with_numbas_compiler_switched_off():
    assert python(FIRST_CALL.format(count=1), NUMBA_DISABLE_JIT="1").stdout == "1"


def test_a_child_that_prints(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "print('hello'); import atexit; atexit.register(print)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert children.call("operator", "add", 1, 2, seconds=60) == 3


@pytest.mark.linux
def test_a_child_that_never_reads(tmp_path, monkeypatch):
    (impostor := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 99")
    impostor.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(impostor))
    with pytest.raises(subprocess.TimeoutExpired):
        children.call("builtins", "len", bytes(1 << 20), seconds=0.1)


def test_an_install_of_bytecode_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "compiled_alone").mkdir()
    digests = set()
    for text in "a = 1", "a = 2":
        (folder / "__init__.py").write_text(text)
        compileall.compile_dir(folder, legacy=True, force=True, quiet=1)
        (folder / "__init__.py").unlink()
        digests.add(sources.digest("compiled_alone"))
    monkeypatch.setattr(sources, "VERSION", "9")
    assert len(digests | {sources.digest("compiled_alone")}) == 3
