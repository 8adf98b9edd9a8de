import errno
import fcntl
import os
from pathlib import Path

import pytest

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.locks import file_lock, is_locked, lock_fault
from tests.support.datasets import ID, stores, write_minari


def test_lock_is_seen_only_while_it_is_held():
    path = Path("new/.lock")
    assert lock_fault(path.parent) is None
    assert not is_locked(path)
    with file_lock(path):
        assert is_locked(path)
    assert not is_locked(path)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_file_system_without_flock_names_the_mount_option(cli, monkeypatch, capfd, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    write_minari()
    Path(".lock").touch()
    monkeypatch.setattr(fcntl, "flock", flock)

    assert "mounted with `flock`" in lock_fault(Path("not/yet"))
    with pytest.raises(OfflineRLError, match="mounted with `flock`"):
        file_lock(Path(".lock"))
    cli("fetch", ID).refused("without file locks", "mounted with `flock`")
    assert stores() == []
    assert not is_locked(Path(".lock"))
    assert "live runs on it look stopped" in capfd.readouterr().err
