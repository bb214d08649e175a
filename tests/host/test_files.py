import os
import stat

import pytest

from bnorm.host import files

pytestmark = pytest.mark.linux


def test_trusted_files_under_a_umask_of_0(tmp_path):
    path, before = tmp_path / "cache/kernels/code.bin", os.umask(0)
    try:
        files.write_trusted(path, b"code")
        modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:2])]
        assert (modes, files.read_trusted(path)) == ([0o644, 0o755, 0o755], b"code")
        for mode in 0o664, 0o646:
            path.chmod(mode)
            with pytest.raises(PermissionError, match="another user"):
                files.read_trusted(path)
        files.write_trusted(path, b"new code")
        assert files.read_trusted(path) == b"new code"
    finally:
        os.umask(before)


def test_another_users_file_is_not_trusted(tmp_path, monkeypatch):
    files.write_trusted(path := tmp_path / "code.bin", b"code")
    fields = list(path.stat())
    fields[stat.ST_UID] = os.geteuid() + 1
    monkeypatch.setattr(os, "fstat", lambda descriptor: os.stat_result(fields))
    with pytest.raises(PermissionError, match="another user"):
        files.read_trusted(path)
