"""D4RL's names: their Minari successors, and the reference scores that belong to D4RL's own files alone."""

import functools
import re
from typing import Any, NamedTuple

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.yaml_files import read_yaml
from offline_rl._schema.manifest import Reference
from offline_rl._sources.catalogue import expand_braces


class Entry(NamedTuple):
    task: str
    family: dict[str, Any]
    successor: str | None


@functools.cache
def entries() -> dict[str, Entry]:
    found = {}
    for family in read_yaml(bundled("datasets") / "d4rl.yaml").values():
        for task in family["reference"]:
            for kind in family["kinds"]:
                successor = family["successor"].format(task=task.rpartition("-")[2], kind=kind)
                successor = None if kind in family.get("without_successor", []) else successor
                for name in expand_braces(f"{task}{f'-{kind}' if kind else ''}-v{{0,1,2}}"):
                    found[name] = Entry(task, family, successor)
    return found


def successor(name: str) -> tuple[str, str] | None:
    """The Minari ID that follows a D4RL name, and a warning to give with it. None if it is not a D4RL name."""
    if not (entry := entries().get(name.lower())):
        return None
    own_file = f"To use D4RL's own file, run `offline-rl import FILE --name {name} --d4rl {name}`."
    if not entry.successor:
        raise OfflineRLError(f"{name} is a D4RL dataset with no Minari successor. {own_file}")
    return entry.successor, (
        f"{name} is a D4RL name; using its successor, {entry.successor}. It is not the same data "
        f"({entry.family['difference']}), so scores cannot be compared with D4RL papers. {own_file}"
    )


def identify(given: str | None, file_stem: str) -> str | None:
    """The D4RL dataset that a file is: as the user says, or by its official file name."""
    if given and given.lower() == "none":
        return None
    if given and given.lower() not in entries():
        raise OfflineRLError(
            f"{given!r} is not a D4RL name.{did_you_mean(given, entries())} Write it as hopper-medium-v2."
        )
    name = (given or re.sub(r"-sparse(?=-v\d$)", "", file_stem).replace("_", "-")).lower()
    return name if name in entries() else None


def import_options(name: str, environment: dict[str, Any] | None) -> dict[str, Any]:
    entry = entries()[name]
    low, high = map(float, entry.family["reference"][entry.task])
    notes = [f"taken to be D4RL's {name}, so D4RL's reference scores apply; `--d4rl none` turns that off"]
    if not environment and (stand_in := entry.family.get("environment", {}).get(entry.task)):
        from offline_rl._envs.make import registered_spec

        environment = registered_spec(stand_in)
        notes.append(f"it is evaluated in {stand_in}, on a newer MuJoCo than D4RL used")
    reference = Reference(low=low, high=high, name=f"D4RL's reference scores for {entry.task}")
    return {"reference": reference, "environment": environment, "notes": tuple(notes)}
