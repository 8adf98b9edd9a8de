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
        folders = find_run_folders([path])
        for folder in folders:
            try:
                run = Run.open(folder)
                _ = run.settings
                runs.setdefault(folder.resolve(), run)
            except OfflineRLError as error:
                if len(folders) == 1:
                    raise
                warn(f"Passing over {folder}: {error}")
    return list(runs.values())


def is_policy_file(path: Path) -> bool:
    """Whether it names an ONNX file or `FILE.py:function`, and no run."""
    if path.suffix == ".py" and path.is_file():
        raise OfflineRLError(f"{path} is a file of code. Name the policy in it, as {path}:function.")
    return not path.is_dir() and (path.suffix.lower() == ".onnx" or ".py:" in path.name)


def find_run_folders(paths: Iterable[Path]) -> list[Path]:
    """Each folder once, unopened. That includes those that cannot be read, and runs that have lost their record."""
    folders: dict[Path, Path] = {}
    for path in paths:
        below = list(_below(path, MAX_DEPTH))
        if not below:
            fault = f"none is within {MAX_DEPTH} levels of it" if path.is_dir() else "there is no such folder"
            raise OfflineRLError(f"No runs in {path}: {fault}. Pass a run's folder or a sweep's.")
        for folder in below:
            folders.setdefault(folder.resolve(), folder)
    return list(folders.values())


def _below(path: Path, depth: int) -> Iterator[Path]:
    if not path.is_dir():
        return
    if not os.access(path, os.R_OK | os.X_OK) or is_run(path) or (path / "metrics.jsonl").exists():
        yield path
    elif depth:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _below(child, depth - 1)
