"""File locks that the system frees when their process dies, and scratch folders that rely on them."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.signals import unwinding_on_termination

if TYPE_CHECKING:
    from filelock import FileLock

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
UNLOCKED_SCRATCH_SECONDS = 24 * 3600
"""Scratch that has no lock to tell whether it is in use is cleared once nothing has written to it for this long."""
_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_MOUNT_FIX = "Use a folder on another file system, or have this one mounted with `flock` (Lustre) or `lock` (NFS)."


def file_lock(path: Path) -> "FileLock":
    """A lock that is not yet taken. Makes the folder that holds it."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    # filelock would fall back on a marker file, which outlives a killed job and blocks its restart from another node.
    fault = _missing_flock(path.parent)
    if fault:
        raise OfflineRLError(fault)
    return FileLock(path)


def is_locked(path: Path) -> bool:
    """Whether some process holds this `file_lock`. Unlike trying to take it, this needs no write access."""
    error = _lock_error(path)
    if error and error.errno in NO_FLOCK:
        warn(f"{path.parent} has no file locks here, so live runs on it look stopped. {_MOUNT_FIX}")
    return isinstance(error, BlockingIOError)


def lock_fault(folder: Path) -> str | None:
    """What is wrong with locks in a folder, which need not exist yet, and how to mend it; None if nothing is."""
    folder = folder.resolve()
    levels = [level for level in (folder, *folder.parents) if level.exists()]
    mount = next(level for level in levels if os.path.ismount(level))
    local_options = sorted(_mount_options(mount) & _LOCAL_LOCK_OPTIONS)
    if local_options:
        return f"{mount} is mounted with `{local_options[0]}`, so machines do not see each other's locks. {_MOUNT_FIX}"
    return _missing_flock(levels[0])


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder, removed when the block ends. Those that killed commands left with this prefix are removed first."""
    for folder in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if not _lock_error(folder / ".lock") or _is_forgotten(folder):
                shutil.rmtree(folder)
    temporary = tempfile.TemporaryDirectory(prefix=prefix, dir=parent.absolute(), ignore_cleanup_errors=True)
    with unwinding_on_termination(), temporary as name, Path(name, ".locking").open("wb") as lock:
        with contextlib.suppress(OSError):  # Scratch is of use without locks too.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Path(name, ".locking").rename(Path(name, ".lock"))  # Only now, or it would look abandoned.
        yield Path(name)


def idle_seconds(folder: Path) -> float:
    return time.time() - max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))


def _is_forgotten(scratch: Path) -> bool:
    return not (scratch / ".lock").exists() and idle_seconds(scratch) > UNLOCKED_SCRATCH_SECONDS


def _lock_error(path: Path) -> OSError | None:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error
    return None


def _missing_flock(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".lock-") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_FLOCK:
            return f"{folder} is on a file system without file locks (flock: {error.strerror}). {_MOUNT_FIX}"
    return None


def _mount_options(mount: Path) -> set[str]:
    options: set[str] = set()
    with contextlib.suppress(OSError):  # Only Linux has this file.
        for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
            _, where, _, listed, *_ = line.split(" ")
            if where.replace("\\040", " ") == str(mount):
                options = set(listed.split(","))
    return options
