"""What makes a run one method rather than another."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from offline_rl._core.values import validated
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import BUILT_IN, SETTINGS
from offline_rl._settings.schema import OPERATIONAL

if TYPE_CHECKING:
    from offline_rl._runs.run import Run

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


def method_values(run: "Run") -> dict[str, Any]:
    """A fine-tuned run also has the values of the runs that it began from, under `start.`."""
    record = run.record
    values = _in_effect(run, run.settings.model_dump(), record.unused, run.is_online)
    if record.automatic:
        # Its rules are one method on every dataset, whatever values they give.
        chosen = set(record.automatic) - _NOT_OF_THE_METHOD - ({"steps"} if run.extensions else set())
        values = {"algorithm": values["algorithm"], "preset": "auto"} | values | dict.fromkeys(sorted(chosen), "auto")
    if run.extensions and run.has_schedule:
        values["extended_from"] = ",".join(str(extension["from"]) for extension in run.extensions)
    parent, prefix = record.parent, "start."
    while parent:
        values["algorithm"] += "+finetune"
        earlier = _in_effect(run, parent.settings, parent.unused, bool(parent.parent)) | {"steps": parent.step}
        values |= {prefix + key: value for key, value in earlier.items() if key not in ("algorithm", "code")}
        parent, prefix = parent.parent, f"start.{prefix}"
    return values


def _in_effect(run: "Run", values: Mapping[str, Any], unused: Collection[str], online: bool) -> dict[str, Any]:
    """A built-in algorithm's class fills in the settings that later releases added. A user's is never imported."""
    if not run.record.code and run.record.algorithm in BUILT_IN:
        settings = validated(SETTINGS[run.record.algorithm], values, dict.fromkeys(values, f"in {run.path}"))
        values, unused = settings.model_dump(), settings.unused(is_discrete(run.record.dataset.actions), online)
    return {key: value for key, value in values.items() if key not in _NOT_OF_THE_METHOD and key not in unused}
