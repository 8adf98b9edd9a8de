"""Scratch folders that outlive no command for long, even one that was killed."""

import contextlib
import fcntl
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from offline_rl._core.process import unwinding_on_termination

UNMARKED_SECONDS = 24 * 3600
"""A folder whose lock cannot tell whether it is in use is cleared once nothing has written to it for this long."""


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder, removed when the block ends. Abandoned ones with the same prefix are removed first."""
    for folder in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if _is_abandoned(folder):
                shutil.rmtree(folder)
    with unwinding_on_termination():
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent.absolute()))
        try:
            with (folder / ".locking").open("wb") as mark:
                with contextlib.suppress(OSError):  # Scratch is of use without locks too.
                    fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    (folder / ".locking").rename(folder / ".lock")
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def idle_seconds(folder: Path) -> float:
    return time.time() - max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))


def _is_abandoned(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return idle_seconds(folder) > UNMARKED_SECONDS
    with (folder / ".lock").open("rb") as mark:
        fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Raises while its owner lives.
    return True
