"""Where things live on this machine, and how many cores it offers."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent.parent


def home() -> Path:
    """The folder that holds stores. A data folder, not a cache: a store may be the only copy of a log."""
    return _from_environment("OFFLINE_RL_HOME") or platformdirs.user_data_path("offline-rl", appauthor=False)


def minari_home() -> Path:
    return _from_environment("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets"


def bundled(name: str) -> Path:
    """A top-level data folder of the project: inside the package when installed, beside it in a checkout."""
    installed = _PACKAGE / "_bundled"
    return (installed if installed.is_dir() else _PACKAGE.parent) / name


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _from_environment(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None
