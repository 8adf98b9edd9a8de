"""A new run that goes on from another's last checkpoint, learning in the environment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import why_no_environment
from offline_rl._runs.run import Parent, Run, new_run_path, require_unused
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import OnlineSettings, Settings
from offline_rl._train.requirements import require_device, require_trainable, store_of

# The weights mean nothing under other values of these.
INHERITED = (
    "dataset",
    "validation_fraction",
    "best_fraction",
    "hidden_width",
    "actor_layers",
    "critic_layers",
    "critics",
    "activation",
    "actor_layer_norm",
    "critic_layer_norm",
    "normalize_observations",
    "frame_stack",
    "reward_scale",
    "reward_shift",
)


def create_finetuning(parent: Run, overrides: Mapping[str, Any], config: Path | None, out: Path | None) -> Run:
    entry = parent.algorithm()
    earlier = parent.settings_as(entry.settings_class)
    if not isinstance(earlier, OnlineSettings):
        raise OfflineRLError(
            f"{parent.path} is a run of {earlier.algorithm}, with no critic to learn from new rewards. Train an "
            "algorithm that has one first, such as iql."
        )
    if earlier.from_scratch:
        raise OfflineRLError(f"{parent.path} already learned online. Go on with `offline-rl resume RUN steps=N`.")
    inherited = earlier.model_dump() | earlier.FINETUNING
    settings = resolve(entry, overrides, config=config, base=inherited)
    if changed := [key for key in (*INHERITED, *earlier.SIZES) if getattr(settings, key, None) != inherited.get(key)]:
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

    step = _require_same_networks(settings, parent, checkpoints[-1])
    origin = Parent(
        id=parent.record.id,
        step=step,
        settings=earlier.model_dump(mode="json"),
        unused=parent.record.unused,
        parent=parent.record.parent,
    )
    path = out or new_run_path(settings, "finetuned-")
    return Run.create(path, settings, parent.record.dataset, origin, checkpoints[-1].read_bytes())


def _require_same_networks(settings: Settings, parent: Run, checkpoint: Path) -> int:
    """A user's own settings may decide the networks' shapes too. Returns the checkpoint's update."""
    from offline_rl._core.tensor_files import with_prefix
    from offline_rl._policy.files import load_weights
    from offline_rl._replay.units import Scalers
    from offline_rl._train.building import build_algorithm
    from offline_rl._train.checkpoints import read_checkpoint

    tensors, record = read_checkpoint(checkpoint)
    spaces = Scalers.unfitted(parent.record.dataset, settings.frame_stack).spaces
    try:
        load_weights(
            build_algorithm(parent.algorithm().algorithm, settings, spaces), with_prefix("algorithm.", tensors)
        )
    except ValueError as error:
        raise OfflineRLError(f"With these settings, {error}. Keep the sizes that {parent.path} has.") from None
    return record["step"]
