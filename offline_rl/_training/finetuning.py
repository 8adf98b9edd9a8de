"""A new run that goes on from another's last checkpoint, learning in the environment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.resolve import resolve
from offline_rl._config.settings import CQLSettings, CriticSettings, ScratchSettings
from offline_rl._data.environment import why_no_environment
from offline_rl._runs.folder import Parent, Run, new_run_path, require_unused
from offline_rl._training.jobs import require_device, store_of
from offline_rl._training.requirements import require_trainable

# The weights mean nothing under other values of these.
INHERITED = (
    "dataset",
    "validation_fraction",
    "hidden_width",
    "actor_layers",
    "critic_layers",
    "normalize_observations",
    "frame_stack",
    "reward_scale",
    "reward_shift",
)


def create_finetuning(parent: Run, overrides: Mapping[str, Any], config: Path | None, out: Path | None) -> Run:
    if not isinstance(parent.settings, CriticSettings):
        raise OfflineRLError(
            f"{parent.path} is a bc run, with no critic to learn from rewards. Train iql or td3bc first."
        )
    if isinstance(parent.settings, ScratchSettings):
        raise OfflineRLError(f"{parent.path} already learned online, with no dataset. Train it anew with more --steps.")
    inherited = parent.settings.model_dump() | (
        {"warm_start_steps": 0} if isinstance(parent.settings, CQLSettings) else {}
    )
    settings = resolve(parent.record.algorithm, overrides, config=config, base=inherited)
    if changed := [key for key in INHERITED if getattr(settings, key) != inherited[key]]:
        raise OfflineRLError(f"{changed[0]} cannot change in fine-tuning. Leave it out, or train a new run with it.")
    if out:
        require_unused(out)
    if not (checkpoints := parent.checkpoints()):
        raise OfflineRLError(f"{parent.path} has no checkpoint. Run `offline-rl resume` on it first.")
    if reason := why_no_environment(parent.record.dataset):
        raise OfflineRLError(f"Cannot fine-tune {parent.path} without its environment. {reason}")
    require_trainable(settings, parent.record.dataset)
    require_device(settings)
    store_of(parent)

    from offline_rl._training.checkpoints import read_checkpoint

    step = read_checkpoint(checkpoints[-1])[1]["step"]
    origin = Parent(id=parent.record.id, step=step, settings=parent.settings.model_dump(), parent=parent.record.parent)
    path = out or new_run_path(settings, "finetuned-")
    return Run.create(path, settings, parent.record.dataset, origin, checkpoints[-1].read_bytes())
