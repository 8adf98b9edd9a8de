"""Finding the runs under the paths that a user names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._runs.run import Run, is_run

MAX_DEPTH = 6


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Each run once, in order of name. A damaged one among others is passed over with a warning."""
    runs: dict[Path, Run] = {}
    for path in paths:
        if not (folders := list(_below(path, MAX_DEPTH))):
            fault = f"none is within {MAX_DEPTH} levels of it" if path.is_dir() else "there is no such folder"
            raise OfflineRLError(f"No runs in {path}: {fault}. Pass a run's folder or a sweep's.")
        for folder in folders:
            try:
                run = Run.open(folder)
                _ = run.settings
            except OfflineRLError as error:
                if len(folders) == 1:
                    raise
                warn(f"Passing over {folder}: {error}")
            else:
                runs.setdefault(folder.resolve(), run)
    return list(runs.values())


def _below(path: Path, depth: int) -> Iterator[Path]:
    if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
        warn(f"Passing over {path}, which you have no permission to read.")
    elif is_run(path):
        yield path
    elif depth and path.is_dir():
        for child in sorted(child for child in path.iterdir() if not child.name.startswith(".") and child.is_dir()):
            yield from _below(child, depth - 1)
