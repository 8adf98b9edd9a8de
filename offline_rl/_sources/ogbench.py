"""OGBench's files, which their names identify."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from offline_rl._core.console import warn
from offline_rl._envs.make import registered_spec

_FILE = re.compile(
    r"(?P<task>(visual-)?((point|ant|humanoid)maze-[a-z]+|antsoccer-[a-z]+|cube-[a-z]+|scene|puzzle-\dx\d|"
    r"powderworld-[a-z]+))-(navigate|stitch|explore|play|noisy)-(?P<version>v\d+)(-val)?\.npz"
)


def name_of(path: Path) -> str | None:
    """The ID for a file that has one of OGBench's names."""
    return f"ogbench/{path.stem.lower()}" if _FILE.fullmatch(path.name.lower()) else None


def import_options(name: str) -> dict[str, Any]:
    match = _FILE.fullmatch(f"{name.removeprefix('ogbench/')}.npz")
    assert match
    environment = f"{match['task']}-{match['version']}"
    if not importlib.util.find_spec("ogbench"):
        warn(f"To evaluate in {environment}, install the extra offline-rl[ogbench], and import again with --force.")
        return {}
    note = f"taken by its name to be OGBench's, so it is evaluated on the five goals of {environment}"
    return {"environment": registered_spec(f"ogbench:{environment}"), "notes": (note,)}
