from support import python

from bnorm.backend.native import building
from bnorm.host import sources


def test_the_kernels_hash_covers_every_module_that_a_compilation_runs():
    code = """
        import sys
        from bnorm.backend.native.kernels import entry
        seen, waiting = set(), [entry]
        while waiting:
            module = waiting.pop()
            if module.__name__.startswith("bnorm.") and module.__name__ not in seen:
                seen.add(module.__name__)
                for value in vars(module).values():
                    home = sys.modules.get(getattr(value, "__module__", None), sys)
                    waiting.append(value if isinstance(value, type(sys)) else home)
        print(*seen)
    """
    used = python(code).stdout.split()
    assert "bnorm.definition.running" in used
    # These two give the definition its types and its errors, and no code for a kernel.
    hashed = *building.PACKAGES, "bnorm.arrays.base", "bnorm.errors"
    assert [name for name in used if not name.startswith(hashed)] == []


def test_an_edit_in_a_subfolder_changes_the_hash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "hashed/inner").mkdir(parents=True)
    (tmp_path / "hashed/__init__.py").touch()
    digests = set()
    for text in "a = 1", "a = 2", "a = 1":
        (tmp_path / "hashed/inner/module.py").write_text(text)
        digests.add(sources.digest("hashed"))
    assert len(digests) == 2
