"""Reading a run's config.yaml without its algorithm's code, and noticing if it was edited."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import yaml

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import read_text
from offline_rl._core.values import validated
from offline_rl._core.yaml_files import MAX_BYTES, read_yaml
from offline_rl._settings.schema import OPERATIONAL, RecordedSettings, Settings, as_text


def decisive(settings: Settings) -> dict[str, Any]:
    """The settings that decide what a run learns."""
    return settings.model_dump(mode="json", exclude=set(OPERATIONAL))


def read_settings(path: Path, trained_with: Mapping[str, Any] | None, lengths: Collection[int]) -> RecordedSettings:
    """`lengths` are the values that `steps` has had, one of which an interrupted extension leaves in the file."""
    texts = read_yaml(path)  # It checks the syntax and the limits.
    try:
        values = yaml.safe_load(read_text(path, MAX_BYTES)) or {}
    except (yaml.YAMLError, ValueError):
        values = texts
    operational = {key: texts[key] for key in OPERATIONAL if key in texts}
    origins = dict.fromkeys(texts, f"in {path}")
    if trained_with is None:
        return validated(RecordedSettings, {str(key): value for key, value in values.items()} | operational, origins)
    # A setting that a later release added counts as having had its default.
    added = {key: field.default for key, field in Settings.model_fields.items()}
    for key in (key for key in values if key not in OPERATIONAL):
        now, then = as_text(values[key]), as_text(trained_with.get(key, added.get(key, "no such setting")))
        if now != then and not (key == "steps" and now in map(str, lengths)):
            longer = f", and run `offline-rl resume RUN steps={now}` to go on" if key == "steps" else ""
            raise OfflineRLError(
                f"{path} now has {key}={now}, but the run was trained with {then}. Change it back{longer}, or start "
                "a new run."
            )
    return validated(RecordedSettings, dict(trained_with) | operational, origins)


def in_newest_checkpoint(checkpoints: Sequence[Path]) -> dict[str, Any] | None:
    """A run in format 1 recorded its settings only there."""
    for path in reversed(checkpoints):
        with (
            contextlib.suppress(safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError),
            safetensors.safe_open(path, framework="np") as file,
        ):
            return json.loads(file.metadata()["offline_rl"])["record"]["settings"]
    return None
