"""OGBench's files, which their names identify, and the rewards of its single-task variants."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._envs.make import build_environment, registered_spec
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.arrays import array_table
from offline_rl._importer.readers.grouping import Arrays, length, whole
from offline_rl._importer.readers.table import Table
from offline_rl._store.source import BadData

_NAME = re.compile(
    r"(?P<world>(visual-)?((point|ant|humanoid)maze-[a-z]+|antsoccer-[a-z]+|cube-[a-z]+|scene|puzzle-\dx\d|"
    r"powderworld-[a-z]+))(?P<kind>-(navigate|stitch|explore|play|noisy))?(?P<task>-singletask(-task\d)?|)"
    r"-(?P<version>v\d+)(?P<split>-val|)"
)
_BLOCK_ROWS = 2**16


def name_of(path: Path, environment: str | None) -> str | None:
    """The ID for a file that has one of OGBench's names, in the task that an environment sets."""
    file = _NAME.fullmatch(path.name.lower().removesuffix(".npz"))
    if not file or not file["kind"] or path.suffix.lower() != ".npz":
        return None
    task = (_parsed(environment) or file)["task"]
    return f"ogbench/{file['world']}{file['kind']}{task}-{file['version']}{file['split']}"


def single_task_environment(name: str, path: Path) -> str | None:
    """The environment that a single-task ID stands for, such as `ogbench/cube-single-play-singletask-task2-v0`."""
    wanted = _parsed(name)
    if not wanted or not wanted["task"] or path.suffix.lower() != ".npz":
        return None
    file = _parsed(path.stem)
    if file and file.group("world", "kind") != wanted.group("world", "kind"):
        raise OfflineRLError(f"{name} is not made from {path.name}. Check the name and the file.")
    return f"{wanted['world']}{wanted['task']}-{wanted['version']}"


def is_single_task(environment: str | None) -> bool:
    parsed = _parsed(environment)
    return bool(parsed and parsed["task"])


def _parsed(name: str | None) -> re.Match[str] | None:
    return _NAME.fullmatch(re.split("[/:]", (name or "").lower())[-1])


def import_options(name: str) -> dict[str, Any]:
    parsed = _parsed(name)
    assert parsed
    environment = f"{parsed['world']}-{parsed['version']}"
    if not importlib.util.find_spec("ogbench"):
        warn(f"To evaluate in {environment}, install the extra offline-rl[ogbench], and import again with --force.")
        return {}
    note = f"taken by its name to be OGBench's, so it is evaluated on the five goals of {environment}"
    return {"environment": registered_spec(f"ogbench:{environment}"), "notes": (note,)}


def single_task_table(arrays: Arrays, options: ImportOptions) -> Table:
    """The file's arrays, with the rewards and the masks that the package gives them for the task in `--env`."""
    if "rewards" in arrays:
        return array_table("NPZ", arrays, options)
    name = str(options.env).rpartition(":")[2]
    needed = ["terminals", "qpos", *["button_states"] * ("scene" in name or "puzzle" in name)]
    for key in needed:
        if key not in arrays:
            raise BadData(f"it has no {key!r}, from which the rewards of {name} are made", "Use OGBench's own file.")
    blocks = []
    with build_environment(registered_spec(f"ogbench:{name}")) as environment:
        relabel = importlib.import_module("ogbench.relabel_utils").relabel_dataset
        for start in range(0, length(arrays["qpos"]), _BLOCK_ROWS):
            block = {key: arrays[key][start : start + _BLOCK_ROWS] for key in needed}
            try:
                relabel(name, environment, block)
            except (ValueError, IndexError) as error:
                raise BadData(f"its states are not those of {name} ({first_line(error)})", "Check the task.") from None
            blocks.append((block["rewards"], block["masks"]))
    rewards, masks = np.concatenate(blocks, axis=1)
    # A trajectory's last row is only the observation that the step before it led to.
    is_last = whole(arrays["terminals"]) != 0
    labels = {"rewards": np.where(is_last, 0, rewards), "masks": np.where(is_last, 1, masks)}
    table = array_table(f"OGBench's arrays, with the package's rewards for {name}", {**arrays, **labels}, options)
    table.roles = {"terminated": [], "end": ["terminals"], "continues": ["masks"]}
    return table
