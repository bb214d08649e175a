from support import python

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
    used, hashed = (
        set(python(code).stdout.split()),
        sources.closure("bnorm.backend.native.compiler"),
    )
    assert "bnorm.definition.running" in used <= hashed.keys()
    assert not any(name.startswith(("bnorm.torch", "bnorm.cli")) for name in hashed)
