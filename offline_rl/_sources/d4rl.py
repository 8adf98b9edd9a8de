"""D4RL's names: their Minari successors, and the reference scores that belong to D4RL's own files alone."""

import functools
import itertools
import re
from typing import Any, NamedTuple

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.yaml_files import read_yaml
from offline_rl._schema.manifest import Reference


class D4RLDataset(NamedTuple):
    task: str
    kind: str
    family: dict[str, Any]
    successor: str | None


@functools.cache
def entries() -> dict[str, D4RLDataset]:
    datasets = {}
    for family in read_yaml(bundled("datasets") / "d4rl.yaml").values():
        for task, kind in itertools.product(family["reference"], family["kinds"]):
            minari_id = family["successor"].format(task=task.removeprefix("maze2d-"), kind=kind)
            has_successor = kind not in family.get("without_successor", [])
            stem = f"{task}-{kind}" if kind else task
            for version in range(3):
                datasets[f"{stem}-v{version}"] = D4RLDataset(task, kind, family, minari_id if has_successor else None)
    return datasets


def successor(name: str) -> str:
    """The Minari ID that follows a D4RL name, with a warning. Any other name stays as it is."""
    entry = entries().get(name.lower())
    if not entry:
        return name
    own_file = f"To use D4RL's own file, run `offline-rl import FILE --name {name} --d4rl {name}`."
    if not entry.successor:
        raise OfflineRLError(f"{name} is a D4RL dataset with no Minari successor. {own_file}")
    warn(
        f"{name} is a D4RL name; using its successor, {entry.successor}. It is not the same data "
        f"({entry.family['difference']}), so scores cannot be compared with D4RL papers. {own_file}"
    )
    return entry.successor


def identify(given: str | None, file_stem: str) -> str | None:
    """The D4RL dataset that a file is: as the user says, or by its official file name."""
    if given and given.lower() == "none":
        return None
    if given and given.lower() not in entries():
        nearest = did_you_mean(given, entries())
        raise OfflineRLError(f"{given!r} is not a D4RL name.{nearest} Write it as hopper-medium-v2.")
    official = {stem: name for entry in entries().values() for stem, name in entry.family.get("files", {}).items()}
    name = (given or official.get(file_stem) or re.sub(r"-sparse(?=-v\d$)", "", file_stem).replace("_", "-")).lower()
    if name not in entries():
        return None
    versions = list(map(str, entries()[name].family.get("file_versions", range(3))))
    if given and name[-1] not in versions:
        raise OfflineRLError(f"The scores and episodes of {given} differ from v{versions[0]}'s. Leave out --d4rl.")
    return name if name[-1] in versions else None


def import_options(name: str, environment: dict[str, Any] | None) -> dict[str, Any]:
    entry = entries()[name]
    low, high = map(float, entry.family["reference"][entry.task])
    notes = [f"taken to be D4RL's {name}, so D4RL's reference scores apply; `--d4rl none` turns that off"]
    stand_ins = entry.family.get("environment", {})
    stand_in = stand_ins.get(entry.task) or stand_ins.get(entry.kind)
    if stand_in and not environment:
        from offline_rl._envs.make import registered_spec

        environment = registered_spec(stand_in)
        notes.append(f"it is evaluated in {stand_in}, on a newer MuJoCo than D4RL used")
    reference = Reference(low=low, high=high, name=f"D4RL's reference scores for {entry.task}")
    return {"reference": reference, "environment": environment, "notes": tuple(notes)}
