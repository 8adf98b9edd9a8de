"""Where things live on this machine."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent.parent


def home() -> Path:
    """The folder that holds stores. A data folder, not a cache: a store may be the only copy of a log."""
    return _from_variable("OFFLINE_RL_HOME") or platformdirs.user_data_path("offline-rl", appauthor=False)


def phases_folder() -> Path:
    return home() / "phases"


def minari_home() -> Path:
    return _from_variable("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets"


def bundled(name: str) -> Path:
    """A top-level data folder of the project: inside the package when installed, beside it in a checkout."""
    installed = _PACKAGE / "_bundled"
    return installed / name if installed.is_dir() else _PACKAGE.parent / name


def _from_variable(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None
