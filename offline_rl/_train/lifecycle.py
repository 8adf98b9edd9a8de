"""Making a run, a fine-tuning of one, or a longer one. Each is checked in full before anything is written."""

import contextlib
import math
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import new_folders
from offline_rl._core.tensor_files import DamagedFile, load_tensors, with_prefix
from offline_rl._envs.make import why_no_environment
from offline_rl._policy import files
from offline_rl._policy.scalers import Scalers
from offline_rl._runs.methods import finetuned_method, read_method, write_method
from offline_rl._runs.migrations import config_layer
from offline_rl._runs.record import Parent
from offline_rl._runs.run import Run, is_unused, new_run_path, require_unused
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.registry import RegisteredAlgorithm, entry_of
from offline_rl._settings.resolve import Layer, merge_layers, resolve
from offline_rl._settings.schema import OPERATIONAL, OnlineSettings, Settings
from offline_rl._settings.user_code import require_not_importing
from offline_rl._train.building import algorithm_of, build_algorithm, read_checkpoint
from offline_rl._train.checkpoints import newest_checkpoint
from offline_rl._train.lent_environment import require_lent
from offline_rl._train.requirements import manifest_of, require_device, require_tensorboard, require_trainable, store_of
from offline_rl._train.start import require_same_inputs

# The weights mean nothing under other values of these.
_OF_THE_DATA = ("dataset", "eval_env", "validation_fraction", "best_fraction", "normalize_observations", "frame_stack")
_OF_THE_REWARDS = ("reward_zero", "reward_scale", "reward_shift")
_OF_THE_SIZES = ("hidden_width", "actor_layers", "critic_layers", "critics")
_OF_THE_LIMITS = ("max_action_change", "max_action_distance", "measure_limit")
INHERITED = (*_OF_THE_DATA, *_OF_THE_REWARDS, *_OF_THE_SIZES, "activation", "actor_layer_norm", "critic_layer_norm")


def create_run(settings: Settings, out: Path | None, automatic: tuple[str, ...] = ()) -> Run:
    require_not_importing()
    if out:
        require_unused(out)
    require_device(settings)
    dataset = manifest_of(settings)
    require_trainable(settings, dataset)
    return Run.create(out or new_run_path(settings), settings, dataset, automatic=automatic)


def finetuning_settings(
    entry: RegisteredAlgorithm, earlier: Settings, overrides: Mapping[str, Any], config: Path | None = None
) -> tuple[Settings, set[str]]:
    """With the keys whose values do not come from the earlier run."""
    inherited = Layer("in the run", earlier.model_dump() | earlier.FINETUNING)
    settings, origins = merge_layers(
        entry, [inherited, config_layer(config, entry), Layer("for fine-tuning", overrides)]
    )
    for key, value in settings:
        if key in (*INHERITED, *earlier.SIZES) and value != inherited.values[key]:
            raise OfflineRLError(f"{key} cannot change in fine-tuning. Leave it out, or train a new run with it.")
    limited = [key for key in _OF_THE_LIMITS if dict(settings).get(key) or dict(earlier).get(key)]
    if limited:
        raise OfflineRLError(f"Fine-tuning cannot explore with {limited[0]}. Train a run without it.")
    return settings, {*earlier.FINETUNING, *(key for key, origin in origins.items() if origin != inherited.origin)}


def require_explorable(settings: Settings, dataset: Manifest, name: object) -> None:
    """`name` is what is to be fine-tuned."""
    if dataset.lags:
        raise OfflineRLError("Fine-tuning cannot explore with prev(). Train a run without it.")
    require_lent(dataset)
    reason = why_no_environment(dataset)
    if reason:
        raise OfflineRLError(f"Cannot fine-tune {name} without its environment. {reason}")
    require_trainable(settings, dataset, online=True)


def create_finetuning(
    parent: Run, overrides: Mapping[str, Any], config: Path | None, out: Path | None, algorithm: type | None = None
) -> Run:
    """A new run that goes on from another's last checkpoint, learning in the environment."""
    entry = algorithm_of(parent, algorithm)
    earlier = parent.settings_as(entry.settings_class)
    if not isinstance(earlier, OnlineSettings):
        raise OfflineRLError(
            f"{parent.path} is a run of {earlier.algorithm}, with no critic to learn from new rewards. Train an "
            "algorithm that has one first, such as iql."
        )
    if earlier.learns_online:
        raise OfflineRLError(f"{parent.path} already learned online. Go on with `offline-rl resume RUN steps=N`.")
    settings, given = finetuning_settings(entry, earlier, overrides, config)
    if out:
        require_unused(out)
    require_device(settings)
    return start_finetuning(parent, settings, given, out)


def start_finetuning(parent: Run, settings: Settings, given: Collection[str], out: Path | None) -> Run:
    entry = entry_of(settings)
    earlier = parent.settings_as(entry.settings_class)
    dataset = parent.record.dataset
    if not parent.checkpoints():
        raise OfflineRLError(f"{parent.path} has no checkpoint. Run `offline-rl resume` on it first.")
    require_explorable(settings, dataset, parent.path)
    store_of(parent)

    # A user's own settings may decide the networks' shapes too.
    checkpoint = parent.checkpoints()[-1]
    tensors, record = read_checkpoint(checkpoint)
    networks = build_algorithm(entry.algorithm, settings, Scalers.unfitted(dataset, settings.frame_stack).spaces)
    try:
        files.load_weights(networks, with_prefix("algorithm.", tensors))
    except ValueError as error:
        raise OfflineRLError(f"With these settings, {error}. Keep the sizes that {parent.path} has.") from None

    is_as_planned = record["step"] == earlier.steps and not parent.extensions
    chosen = [key for key in parent.record.automatic if key != "steps" or is_as_planned]
    named = read_method(parent)
    start = Parent(
        id=parent.record.id,
        step=record["step"],
        settings=earlier.model_dump(mode="json"),
        unused=parent.record.unused,
        automatic=tuple(chosen),
        mean_return=_return_at(parent, record["step"], settings),
        parent=parent.record.parent,
    )
    run = Run.create(
        out or new_run_path(settings, "finetuned-"),
        settings,
        dataset,
        checkpoint.read_bytes(),
        parent=start,
        automatic=tuple(key for key in chosen if key not in given),
        legacy_preprocessing=parent.record.legacy_preprocessing,
    )
    if named:
        write_method(run, finetuned_method(named, given))
    return run


def _return_at(run: Run, step: int, protocol: Settings) -> float | None:
    if (run.settings.eval_episodes, run.settings.eval_seed) != (protocol.eval_episodes, protocol.eval_seed):
        return None
    value = next((row.get("eval/return") for row in run.metrics.read() if row["step"] == step), None)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def create_finetunings(
    sweep: Path,
    parents: Sequence[Run],
    overrides: Mapping[str, Any],
    config: Path | None,
    out: Path | None,
    algorithm: type | None = None,
) -> list[Run]:
    """One for each of a sweep's runs, under the same name in another folder. A refusal of any makes none."""
    if "seed" in overrides:
        raise OfflineRLError("Each run of a sweep keeps its own seed. Leave out the seed.")
    for parent in parents:
        if not parent.is_finished():
            raise OfflineRLError(f"{parent.path} has not finished. Wait for it, or run `offline-rl resume` on it.")
    out = out or sweep.resolve().with_name(f"{sweep.resolve().name}-finetuned")
    if not is_unused(out):
        raise OfflineRLError(f"{out} is not an empty folder. Go on with `offline-rl resume`, or choose another --out.")
    runs = []
    with contextlib.ExitStack() as undo:
        for parent in parents:
            path = out / parent.path.relative_to(sweep)
            undo.enter_context(new_folders(path.parent))
            runs.append(create_finetuning(parent, overrides, config, path, algorithm))
            undo.callback(shutil.rmtree, path, ignore_errors=True)
        undo.pop_all()
    return runs


def prepare_to_resume(runs: Sequence[Run], overrides: Mapping[str, Any], algorithm: type | None = None) -> None:
    """`overrides` may change how the runs are carried out, and raise `steps`. A refusal changes none of them."""
    require_not_importing()
    wanted = {run: _changed_settings(run, overrides, algorithm) for run in runs}
    with contextlib.ExitStack() as held:
        for run, settings in wanted.items():
            held.enter_context(run.locked())
            if settings.steps > run.settings.steps or not run.is_finished() or not _policies_read_whole(run):
                _require_resumable(run, settings)
        for run, settings in wanted.items():
            run.cancel_marker.unlink(missing_ok=True)
            if settings.steps > run.settings.steps:
                _extend(run, settings.steps)
            if not run.is_finished():
                run.change_operation(settings)
            elif overrides.keys() - {"steps"}:
                warn(f"{run.path} is finished, so its settings stay. `offline-rl sync` uploads a finished run to W&B.")
            if run.is_finished() and not _policies_read_whole(run):
                note(f"Writing the policies of {run.path} again, from its last checkpoint.")
                run.set_status(state="stopped", reason="a damaged policy")


def _changed_settings(run: Run, overrides: Mapping[str, Any], algorithm: type | None) -> Settings:
    entry = algorithm_of(run, algorithm)
    current = run.settings_as(entry.settings_class)
    settings = resolve(entry, overrides, base=current.model_dump(exclude={"algorithm", "code"}))
    if settings.steps < current.steps:
        raise OfflineRLError(
            f"{run.path} has steps={current.steps}, and a run can only be made longer. Start a new one."
        )
    for key, value in settings:
        if value != getattr(current, key) and key not in (*OPERATIONAL, "steps", "algorithm", "code"):
            raise OfflineRLError(
                f"{key} cannot change within a run. Start a new one, or change only steps, {', '.join(OPERATIONAL)}."
            )
    return settings


def _require_resumable(run: Run, settings: Settings) -> None:
    require_device(settings)
    require_tensorboard(settings)
    require_same_inputs(run)
    require_lent(run.record.dataset)
    store_of(run)
    newest_checkpoint(run)
    run.attempts.read()
    run.timing.read()
    reason = why_no_environment(run.record.dataset) if run.is_online else None
    if reason:
        raise OfflineRLError(f"Cannot resume {run.path} without its environment. {reason}")


def _extend(run: Run, steps: int) -> None:
    note(f"Extending {run.path} from {run.settings.steps:,} to {steps:,} updates.")
    if run.has_schedule:
        warn(
            "Any schedule over `steps` now follows the new length, so a learning rate that had fallen rises again. The "
            "run may differ from one that had this length from the start, and reports keep the two apart."
        )
    run.extend(steps)


def _policies_read_whole(run: Run) -> bool:
    try:
        for path in {run.policy_path("last"), *filter(Path.exists, [run.policy_path("best")])}:
            load_tensors(path, files.FORMAT_VERSION)
    except (DamagedFile, FileNotFoundError):
        return False
    return True
