"""Starting and resuming runs: the checks and the set-up around the loop. Torch is imported only after the checks."""

import contextlib
import importlib.metadata
import os
import platform
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offline_rl._config.errors import OfflineRLError, explained, first_line
from offline_rl._config.messages import copied_to, note, warn
from offline_rl._config.resolve import resolve
from offline_rl._config.settings import OPERATIONAL, Settings
from offline_rl._data.fetch import fetch
from offline_rl._data.store import Store
from offline_rl._runs.folder import Run, new_run_path, require_unused
from offline_rl._runs.wandb_mirror import mirrored
from offline_rl._training.requirements import (
    held_out_episodes,
    manifest_of,
    require_trainable,
    warn_of_faults,
    warn_of_gaps,
)
from offline_rl._training.stopping import Stopped, StopRequest, stop_requests

if TYPE_CHECKING:
    from offline_rl._training.evaluation import Evaluator

LIBRARIES = ("offline-rl", "torch", "tensordict", "torchrl", "minari", "gymnasium", "mujoco", "numpy", "wandb")


def create_run(settings: Settings, out: Path | None) -> Run:
    if out:
        require_unused(out)
    require_device(settings)
    dataset = manifest_of(settings)
    require_trainable(settings, dataset)
    return Run.create(out or new_run_path(settings), settings, dataset)


def require_device(settings: Settings) -> None:
    if settings.device.startswith("cuda"):
        from offline_rl._training.hardware import choose_device

        choose_device(settings.device)


def store_of(run: Run) -> Store | None:
    """The run's dataset, if it still has the content that the run began on. None for a run that starts without."""
    if not run.record.dataset.episodes:
        return None
    wanted = run.record.dataset
    store = fetch(wanted.dataset_id)
    if store.manifest.fingerprint != wanted.fingerprint:
        raise OfflineRLError(
            f"{run.path} was trained on {wanted.dataset_id} with fingerprint {wanted.fingerprint[:12]}, but its "
            f"content is now {store.manifest.fingerprint[:12]}. Put back the files that the run's run.json lists and "
            "fetch them with --force, or start a new run."
        )
    return store


def resume(run: Run, overrides: Mapping[str, Any]) -> None:
    settings = _changed_settings(run, overrides)
    if not run.is_training():
        run.cancel_marker.unlink(missing_ok=True)
    train(run, settings)


def _changed_settings(run: Run, overrides: Mapping[str, Any]) -> Settings:
    settings = resolve(run.record.algorithm, overrides, config=run.path / "config.yaml")
    for key, value in settings:
        if value != getattr(run.settings, key) and key not in OPERATIONAL:
            raise OfflineRLError(
                f"{key} cannot change within a run. Start a new one, or change only {', '.join(OPERATIONAL)}."
            )
    return settings


def train(run: Run, settings: Settings | None = None, lock_wait: float = 1, most_threads: int | None = None) -> None:
    """Take a run from wherever it is to its last step. Raises `Stopped` if asked to stop first."""
    with run.locked(lock_wait), stop_requests(run.cancel_marker) as stop, contextlib.ExitStack() as resources:
        if run.is_finished():
            note(f"{run.path} is already finished.")
            return
        resources.enter_context(copied_to(run.log_path))
        try:
            _attempt(run, settings or run.settings, most_threads, stop, resources)
        except Stopped as stopped:
            run.set_status(state="stopped", reason=stopped.cause.name)
            note(
                f"Stopped at update {run.status().step:,}. Go on with `offline-rl resume {shlex.quote(str(run.path))}`."
            )
            raise
        except Exception as error:
            with contextlib.suppress(OSError):
                run.set_status(state="failed", reason=explained(error) or first_line(error))
            raise
        run.set_status(state="finished", reason=None)


def _attempt(
    run: Run, settings: Settings, most_threads: int | None, stop: StopRequest, resources: contextlib.ExitStack
) -> None:
    store = store_of(run)
    stop.check()

    from offline_rl._training.hardware import choose_device, choose_threads, tuned
    from offline_rl._training.learner import Learner
    from offline_rl._training.loop import Loop

    device = choose_device(settings.device)
    if settings != run.settings:
        run.save_settings(settings)
    attempts = run.attempts.read()
    # The order of a sum depends on the thread count, so a resumed run keeps it where it can.
    threads = choose_threads(settings.threads or (attempts[-1]["threads"] if attempts else None), most_threads)
    resources.enter_context(tuned(device, threads))
    if store:
        warn_of_faults(store.manifest)
        warn_of_gaps(settings, store)
    evaluator = _evaluator(run, resources)
    learner = resources.enter_context(contextlib.closing(Learner(run, store, device)))
    loop = Loop(run, learner, evaluator, stop)

    setup = {"device": str(device), "threads": threads, "versions": _versions()}
    if changed := [key for key in setup if attempts and attempts[-1][key] != setup[key]]:
        warn(f"The {' and '.join(changed)} changed, so the run will not match an uninterrupted one bit for bit.")
    scale = learner.units.reward_scale
    facts = {
        "step": learner.step,
        "time": time.time(),
        "host": platform.node(),
        "pid": os.getpid(),
        "reward_scale": scale,
    }
    run.attempts.replace([*attempts, facts | setup])
    run.set_status(state="running", step=learner.step, reason=None)
    note(
        f"{f'Resuming at update {learner.step:,}:' if learner.step else 'Training'} {settings.algorithm} on "
        f"{_described(run)} in {run.path}; {device}, threads={threads}, reward_scale={scale:.4g}"
    )
    resources.enter_context(mirrored(run))
    loop.train()


def _described(run: Run) -> str:
    dataset = run.record.dataset
    facts = (
        [f"{dataset.transitions:,} transitions, mean return {dataset.returns.mean:,.1f}"] if dataset.episodes else []
    )
    if count := held_out_episodes(run.settings, dataset):
        facts.append(f"{count:,} of {dataset.episodes:,} episodes held out")
    elif not dataset.names_environment:
        facts.append(f"none of its {dataset.episodes:,} episodes held out")
    return f"{dataset.dataset_id} ({', '.join([*facts, 'online'] if run.is_online else facts)})"


def _evaluator(run: Run, resources: contextlib.ExitStack) -> "Evaluator | None":
    from offline_rl._data.environment import NoEnvironment
    from offline_rl._training.evaluation import Evaluator

    if not run.settings.eval_episodes:
        return None
    try:
        return resources.enter_context(
            Evaluator(run.record.dataset, run.settings.eval_episodes, run.settings.eval_seed)
        )
    except NoEnvironment as error:
        warn(f"{error} Training goes on without evaluation.")
        return None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
