"""One run of a sweep, or one population of its runs, in a process of its own."""

import errno
import sys
from pathlib import Path

from offline_rl._core.console import note
from offline_rl._core.errors import explained
from offline_rl._core.process import collect_garbage_less
from offline_rl._core.signals import Stopped
from offline_rl._runs.run import Run, RunBusy

BUSY = 75
DISK_FULL = 74
# A network file system takes this long to free the lock of a node that died.
LOCK_SECONDS = 120


def main(paths: list[Path], threads: int) -> int:
    from offline_rl._train.trainer import train  # The supervisor imports this module too, and needs no torch.

    try:
        train(*map(Run.open, paths), lock_wait=LOCK_SECONDS, most_threads=threads)
    except Stopped as stopped:
        return 128 + stopped.cause
    except Exception as error:
        message = explained(error)
        if not message:
            raise
        note(f"error: {message}")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DISK_FULL
        return BUSY if isinstance(error, RunBusy) else 1
    return 0


if __name__ == "__main__":
    collect_garbage_less()
    sys.exit(main(list(map(Path, sys.argv[1:-1])), int(sys.argv[-1])))
