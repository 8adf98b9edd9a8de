"""Offline reinforcement learning, from a dataset name to a trained policy.

The names in `__all__`, here and in `offline_rl.algorithms`, `offline_rl.nets` and `offline_rl.samplers`, are the whole
Python interface. Anything else may change in any release.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError

__version__ = "0.2.0"

_MODULE_OF = {
    name: file.stem
    for file in Path(__file__).with_name("api").glob("*.py")
    for line in ast.parse(file.read_text()).body
    if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "__all__"
    for name in ast.literal_eval(line.value)
}
__all__ = ["OfflineRLError"]
__all__ += sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that `--help` waits for no torch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'offline_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"offline_rl.api.{_MODULE_OF[name]}"), name)
