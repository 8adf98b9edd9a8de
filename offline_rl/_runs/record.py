"""What a run is: its `run.json`, the settings in its `config.yaml`, and the method that they amount to."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.values import validated
from offline_rl._core.yaml_files import read_yaml
from offline_rl._runs import migrations
from offline_rl._runs.data_return import DataReturn
from offline_rl._schema.manifest import Manifest, Record
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import BUILT_IN, SETTINGS
from offline_rl._settings.schema import (
    OPERATIONAL,
    RecordedSettings,
    RecordedSettingsWithoutDiscount,
    Settings,
    as_text,
)
from offline_rl._settings.user_code import Code

FORMAT_VERSION = 3
_NOT_OF_THE_METHOD = {
    *OPERATIONAL,
    "seed",
    "dataset",
    "env",
    "eval_episodes",
    "eval_seed",
    "log_every",
    "keep_policies",
}


class Parent(Record):
    """The run that a fine-tuning run began from."""

    id: str
    step: int
    settings: dict[str, Any]
    unused: tuple[str, ...] = ()
    automatic: tuple[str, ...] = ()
    mean_return: float | None = None
    """Its score at that update, if it was evaluated then as this run is."""
    parent: "Parent | None" = None


class RunRecord(Record):
    format_version: int = FORMAT_VERSION
    id: str
    algorithm: str
    created: str
    dataset: Manifest
    parent: Parent | None = None
    learns_online: bool = False
    """Whether it acted in the environment from its start. Release 0.1.0 did that only with no dataset."""
    code: Code | None = None
    """For a user's algorithm, which code it is."""
    inputs: dict[str, str] | None = None
    """For a user's algorithm, the SHA-256 of each file that it read while it built its networks."""
    settings: dict[str, Any] | None = None
    """Those that decide what it learns. None only for a run in format 1 with no checkpoint."""
    unused: tuple[str, ...] = ()
    """The settings that do nothing in this run."""
    automatic: tuple[str, ...] = ()
    """The settings that the preset `auto` chose for its dataset."""
    legacy_preprocessing: bool = False
    """Whether it holds out episodes and scales observations as release 0.1.0 did, which depends on their units."""
    release: str | None = None
    defaults: dict[str, Any] | None = None
    """A built-in algorithm's. With `has_schedule`, they spare the `release` that made the run from importing torch."""
    has_schedule: bool = True
    data_return: DataReturn | None = None
    extensions: tuple[dict[str, int], ...] = ()

    @property
    def is_online(self) -> bool:
        return bool(self.parent) or self.learns_online

    @property
    def is_built_in(self) -> bool:
        return not self.code and self.algorithm in BUILT_IN


def read_settings(path: Path, record: RunRecord) -> Settings:
    """The record's settings, with those that a resume may change from the config file. Any other edit is refused."""
    texts = read_yaml(path)  # It checks the syntax and the limits.
    try:
        in_file = migrations.without_removed(yaml.safe_load(path.read_bytes()) or {})
    except (yaml.YAMLError, ValueError):
        in_file = texts
    trained_with = record.settings or {str(key): value for key, value in in_file.items()}
    # An interrupted extension leaves an earlier length in the file.
    lengths = [str(extension["from"]) for extension in record.extensions]
    for key in (key for key in in_file if key not in OPERATIONAL):
        now = as_text(in_file[key])
        then = as_text(trained_with.get(key, Settings.default_values().get(key, "no such setting")))
        if now != then and not (key == "steps" and now in lengths):
            longer = f", and run `offline-rl resume RUN steps={now}` to go on" if key == "steps" else ""
            raise OfflineRLError(
                f"{path} now has {key}={now}, but the run was trained with {then}. Change it back{longer}, or start "
                "a new run."
            )
    operational = {key: texts[key] for key in OPERATIONAL if key in texts}
    kind = RecordedSettings if "discount" in trained_with else RecordedSettingsWithoutDiscount
    return validated(kind, trained_with | operational, dict.fromkeys(texts, f"in {path}"))


def method_values(record: RunRecord, settings: Settings, stretched: bool) -> dict[str, Any]:
    """A fine-tuned run also has the values of the runs that it began from, under `start.`.

    `stretched` is whether an extension changed a schedule.
    """
    values = _in_effect(record, settings.model_dump(), record.unused, record.is_online or settings.from_scratch)
    if record.automatic:
        # Its rules are one method on every dataset, whatever values they give.
        chosen = set(record.automatic) - _NOT_OF_THE_METHOD - ({"steps"} if record.extensions else set())
        values = {"algorithm": values["algorithm"], "preset": "auto"} | values | dict.fromkeys(sorted(chosen), "auto")
    if record.inputs:
        values["inputs"] = "+".join(digest[:8] for digest in record.inputs.values())
    if stretched:
        values["extended_from"] = ",".join(str(extension["from"]) for extension in record.extensions)
    parent = record.parent
    prefix = "start."
    while parent:
        values["algorithm"] += "+finetune"
        earlier = _in_effect(record, parent.settings, parent.unused, bool(parent.parent)) | {"steps": parent.step}
        earlier |= {key: "auto" for key in parent.automatic if key in earlier}
        values |= {prefix + key: value for key, value in earlier.items() if key not in ("algorithm", "code")}
        parent = parent.parent
        prefix += "start."
    return values


def _in_effect(record: RunRecord, values: Mapping[str, Any], unused: Collection[str], online: bool) -> dict[str, Any]:
    """A built-in algorithm's class fills in the settings that later releases added. A user's is never imported."""
    if record.is_built_in and not record.defaults:
        settings = migrations.stored_settings(values, SETTINGS[record.algorithm], f"in the run {record.id}")
        values = settings.model_dump()
        unused = settings.unused(is_discrete(record.dataset.actions), online)
    return {key: value for key, value in values.items() if key not in _NOT_OF_THE_METHOD and key not in unused}
