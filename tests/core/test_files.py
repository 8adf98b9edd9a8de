import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import file_lock, is_locked, lock_fault, write_all
from tests.support.datasets import ID, stores, write_minari
from tests.support.disks import everything_in, small_disk

OLD = {"card": b"old card", "model": b"old model", "stale": b"old"}
NEW = {"card": b"new card", "model": b"new model", "figures": False, "figures/one": b"new"}

# Rewrites a folder, and sends itself a signal at its nth file operation.
WRITE = """
import itertools, os, sys
from pathlib import Path
from offline_rl._core.files import write_all

for point in range(1, 60):
    folder = Path(str(point))
    write_all({folder / "card": "old card", folder / "model": "old model", folder / "stale": "old"})
    if not os.fork():
        seen = itertools.count(1)
        def hook(event, arguments):
            if event.startswith(("open", "os.")) and event != "os.kill" and next(seen) == point:
                os.kill(os.getpid(), int(sys.argv[1]))
        sys.addaudithook(hook)
        new = {"card": "new card", "model": "new model", "figures/one": "new", "stale": None}
        write_all({folder / name: content for name, content in new.items()})
        os._exit(0)
    os.wait()
"""


def write_new(folder, model=b"new model"):
    new = {"card": "new card", "figures/one": "new", "stale": None, "model": model}
    write_all({folder / name: content for name, content in new.items()})


def test_full_disk_leaves_all_the_old_files(tmp_path):
    with small_disk(tmp_path / "disk", 64) as disk:
        write_all({disk / name: content for name, content in OLD.items()})
        with pytest.raises(OSError, match="No space left") as raised:
            write_new(disk, model=bytes(100_000))
        assert raised.value.filename == str(disk / "model")
        assert everything_in(disk) == OLD

        write_new(disk)
        assert everything_in(disk) == NEW


def test_termination_at_any_point_lets_the_write_finish():
    subprocess.run([sys.executable, "-c", WRITE, str(signal.SIGTERM.value)], check=True)
    assert [everything_in(folder) for folder in Path.cwd().iterdir()] == [NEW] * 59


@pytest.mark.parametrize("failing", ["card", "one", "model"])
def test_failed_rename_puts_the_old_files_back(monkeypatch, failing):
    def replace(source, target, real=os.replace):
        if str(source).endswith(".partial") and Path(target).name == failing:
            raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    write_all({Path(name): content for name, content in OLD.items()})
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match=failing):
        write_new(Path.cwd())
    assert everything_in(Path.cwd()) == OLD


def test_next_write_clears_what_a_kill_left():
    subprocess.run([sys.executable, "-c", WRITE, str(signal.SIGKILL.value)], check=True)
    assert list(Path.cwd().glob("*/.*"))
    for folder in Path.cwd().iterdir():
        write_new(folder)
        assert everything_in(folder) == NEW


def test_lock_is_seen_while_it_is_held():
    path = Path("new/.lock")
    assert lock_fault(path.parent) is None and not is_locked(path)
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
    assert not is_locked(Path(".lock")) and "live runs on it look stopped" in capfd.readouterr().err
