"""What each start of a run checks, records and tells the user."""

import contextlib
import importlib.metadata
import os
import platform
import time
from pathlib import Path

import torch

from offline_rl._core.console import amount, note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._envs.differences import environment_warnings
from offline_rl._envs.packages import simulator_versions
from offline_rl._policy.guard import save_guard
from offline_rl._runs import data_return, migrations
from offline_rl._runs.run import Run
from offline_rl._settings.engines import engine_for
from offline_rl._settings.schema import CriticSettings, DatasetOrEnvSettings, as_text
from offline_rl._store.store import CHAIN_STOPS, Store
from offline_rl._train.building import build_algorithm, data_files_read, settings_read
from offline_rl._train.checkpoints import Progress
from offline_rl._train.learner import Learner
from offline_rl._train.online import env_steps_before
from offline_rl._train.requirements import held_out_episodes, warn_of_faults

LIBRARIES = ("offline-rl", "torch", "tensordict", "torchrl", "minari", "gymnasium", "mujoco", "numpy", "wandb")
MOST_GAPS = 0.1
_OF_THE_MLP = {"activation", "actor_layer_norm", "critic_layer_norm"}
_OF_ANY_NETWORK = {"hidden_width", "actor_layers", "critic_layers", "critics"}
_OF_THE_OPTIMISER = {"actor_learning_rate", "critic_learning_rate", "cosine_schedule"}


def warn_of_data(run: Run, store: Store | None) -> None:
    if store:
        warn_of_faults(store.manifest)
    if store and (run.settings.eval_episodes or run.is_online) and not dict(run.settings).get("eval_env"):
        for text in environment_warnings(store):
            warn(text)


def require_same_inputs(run: Run) -> None:
    for name, digest in (run.record.inputs or {}).items():
        if Path(name).is_file() and sha256_of(Path(name)) != digest:
            raise OfflineRLError(
                f"{name}, which {run.record.algorithm} reads, has changed since {run.path} began. Put it back, or "
                "start a new run."
            )


def engine_of(run: Run, device: torch.device) -> str:
    """With `auto`, a run goes on with the engine that it had. Release 0.1.0 recorded none, and had only one."""
    attempts = run.attempts.read()
    if run.settings.engine == "auto" and attempts and run.checkpoints():
        return attempts[-1].get("engine", "eager")
    return engine_for(run.settings, run.record.dataset, on_gpu=device.type != "cpu")


def record_engine(run: Run, engine: str) -> None:
    *earlier, attempt = run.attempts.read()
    run.attempts.replace([*earlier, attempt | {"engine": engine}])


def begin(learner: Learner, progress: Progress, store: Store | None, device: torch.device, members: int) -> None:
    """`members` is the size of the run's population."""
    run = learner.run
    if store:
        _warn_of_gaps(learner, store)
    if learner.guard and not run.guard_path.exists():
        save_guard(run.guard_path, learner.guard)
    if store and not run.record.data_return:
        run.save_record(data_return=data_return.measure(store, run.record.dataset))
    if migrations.was_scored_in_wrong_maze(run.record.dataset, run.attempts.read()):
        warn(f"The returns that {run.path} has logged so far are from the wrong maze. Its best policy is chosen anew.")
        progress.best_return = None
        progress.best_weights = {}
    _record_attempt(learner, device, members)
    run.set_status(state="running", step=learner.step, reason=None)
    verb = f"Resuming at update {learner.step:,}:" if learner.step else "Training"
    together = f", in a population of {members}" if members > 1 else ""
    note(
        f"{verb} {run.settings.algorithm} on {_described(run)} in {run.path}; {device}, "
        f"threads={torch.get_num_threads()}, engine={learner.engine.name}, "
        f"reward_scale={learner.options.reward_scale:.4g}{together}"
    )
    _note_derived_sizes(learner)
    idle = set(run.record.unused) | (_inspect_users_algorithm(learner) if run.record.code else set())
    defaults = learner.settings.default_values()
    changed = [
        f"{key}={as_text(value)}" for key, value in learner.settings if key in idle and value != defaults.get(key)
    ]
    if changed:
        note(f"These settings do nothing in this run: {', '.join(sorted(changed))}.")


def _warn_of_gaps(learner: Learner, store: Store) -> None:
    """A log whose next observations are measured apart from its observations may have no two rows that join."""
    settings = learner.settings.group(CriticSettings)
    looks_further = settings.frame_stack > 1 or settings.n_step > 1 or learner.algorithm.needs.reads_ahead
    dataset = store.manifest
    gaps = len(store.array(CHAIN_STOPS)) - dataset.episodes
    if looks_further and gaps > MOST_GAPS * dataset.transitions:
        warn(
            f"{dataset.dataset_id}: {gaps:,} of {dataset.transitions:,} steps do not start where the one "
            "before ended. Frame stacks, windows, goals, n-step returns, next actions and returns-to-go all stop "
            "there. If the rows are consecutive, import them with `--next-observation none`."
        )


def _record_attempt(learner: Learner, device: torch.device, members: int) -> None:
    run = learner.run
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    setup = {"device": str(device), "threads": torch.get_num_threads(), "versions": versions, "population": members}
    setup["engine"] = learner.engine.name
    setup["simulators"] = simulator_versions(run.record.dataset)
    attempts = run.attempts.read()
    previous = {"engine": "eager"} | attempts[-1] if attempts else {}
    changed = [key for key in setup if previous.get(key, setup[key]) != setup[key]]
    if learner.step and changed:
        warn(f"The {' and '.join(changed)} changed, so the run will not match an uninterrupted one bit for bit.")
    if learner.step and not attempts:
        warn(f"{run.attempts.path} is missing or empty, so the devices and versions of earlier starts are unknown.")
    facts = {"step": learner.step, "time": time.time(), "host": platform.node(), "pid": os.getpid()}
    run.attempts.replace([*attempts, facts | {"reward_scale": learner.options.reward_scale} | setup])


def _described(run: Run) -> str:
    dataset = run.record.dataset
    facts = []
    if dataset.episodes:
        earned = f", mean return {amount(dataset.returns.mean)}" if dataset.has_rewards else ""
        facts.append(f"{dataset.transitions:,} transitions{earned}")
    count = held_out_episodes(run.settings, dataset)
    if count:
        facts.append(f"{count:,} of {dataset.episodes:,} episodes held out")
    elif not dataset.names_environment:
        facts.append(f"none of its {dataset.episodes:,} episodes held out")
    if run.is_online:
        facts.append("online")
    return f"{dataset.dataset_id} ({', '.join(facts)})"


def _note_derived_sizes(learner: Learner) -> None:
    """The quantities that other libraries take as settings, for an algorithm that may learn either way."""
    settings = learner.settings
    if not isinstance(settings, DatasetOrEnvSettings):
        return
    weights = sum(weight.numel() for weight in learner.algorithm.parameters() if weight.requires_grad)
    replayed = settings.batch_size * learner.options.spec.length
    text = f"{weights:,} weights; {settings.steps:,} updates of {replayed:,} replayed steps each"
    if learner.explorer:
        steps = env_steps_before(settings.steps, settings)
        text += (
            f"; {steps:,} agent steps, which are {steps * settings.action_repeat:,} environment steps; "
            f"{replayed * settings.updates_per_env_step:,.6g} replayed steps for each agent step"
        )
    note(f"{text}.")


def _inspect_users_algorithm(learner: Learner) -> set[str]:
    """Build it once more, to record the data files that it reads. Returns the inherited settings that it ignores."""
    with settings_read(learner.settings) as (settings, read), data_files_read() as inputs:
        build_algorithm(learner.entry.algorithm, settings, learner.policy.spaces).optimiser()
    if learner.run.record.inputs is None:
        learner.run.save_record(inputs=inputs)
    if learner.entry.algorithm.body:
        read -= _OF_THE_MLP
    return (_OF_THE_MLP | _OF_ANY_NETWORK | _OF_THE_OPTIMISER) - read
