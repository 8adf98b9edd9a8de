"""Which runs could train together as a population, as far as their settings tell. A launcher needs no torch for it."""

import json
import math
from collections.abc import Sequence
from typing import TypeVar

from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import CriticSettings, Settings

Item = TypeVar("Item")
MOST_MEMBERS = 16
FEWEST_CPU_MEMBERS = 3
# On a CPU, a population saves only the overhead of each operation. Once a member's activations hold more values than
# this, the arithmetic costs more than that, and all the members' together no longer fit in cache.
MOST_CPU_VALUES = 2**17 - 1
_MAY_DIFFER = {"seed", "n_step", "eval_episodes", "eval_seed", "keep_checkpoints", "tensorboard"}
_MUST_MATCH = {
    "validation_fraction",
    "best_fraction",
    "checkpoint_seconds",
    "max_action_change",
    "max_action_distance",
}


def shape_key(settings: Settings) -> str:
    """Equal for runs that differ only in their seeds and in real-valued settings."""
    values = {}
    for key, value in settings.model_dump(mode="json").items():
        if key not in _MAY_DIFFER and not key.startswith("wandb"):
            values[key] = "number" if type(value) is float and key not in _MUST_MATCH else value
    return json.dumps(values, sort_keys=True)


def why_alone(settings: Settings, fine_tuned: bool = False) -> str | None:
    """Why such runs train one by one on any device; None if they can train together."""
    if fine_tuned or settings.learns_online:
        return "each acts in an environment of its own"
    sampler = settings.group(CriticSettings).sampler
    return None if sampler == "uniform" else f"sampler={sampler} chooses rows for one run at a time"


def is_small(settings: Settings, dataset: Manifest) -> bool:
    """Whether a CPU may gain from batching such runs."""
    has_images = any(field.kind == "image" for field in dataset.observations)
    return not has_images and settings.hidden_width * settings.batch_size <= MOST_CPU_VALUES // 2


def split(items: Sequence[Item], wanted: int = 1) -> list[list[Item]]:
    """Into `wanted` parts of nearly equal length, in order, or the nearest count with none empty or too large."""
    count = min(max(wanted, math.ceil(len(items) / MOST_MEMBERS)), len(items))
    return [list(items[part * len(items) // count : (part + 1) * len(items) // count]) for part in range(count)]
