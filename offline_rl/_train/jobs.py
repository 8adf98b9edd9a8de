"""Making, resuming and training runs: the checks and the locks around an attempt."""

import contextlib
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._auto.advice import warn_of_recipe
from offline_rl._core.console import copied_to, note, warn
from offline_rl._core.errors import OfflineRLError, explained, first_line
from offline_rl._core.signals import Stopped, stop_requests
from offline_rl._runs.run import Run, new_run_path, require_unused
from offline_rl._runs.tensorboard_logger import require_tensorboard
from offline_rl._settings.registry import Entry
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import OPERATIONAL, Settings
from offline_rl._settings.user_code import require_not_importing
from offline_rl._train.requirements import manifest_of, require_device, require_trainable


def create_run(settings: Settings, out: Path | None, automatic: tuple[str, ...] = ()) -> Run:
    require_not_importing()
    if out:
        require_unused(out)
    require_device(settings)
    dataset = manifest_of(settings)
    require_trainable(settings, dataset)
    warn_of_recipe(settings, dataset, automatic)
    return Run.create(out or new_run_path(settings), settings, dataset, automatic=automatic)


def resume(runs: Sequence[Run], overrides: Mapping[str, Any], algorithm: Entry | None = None) -> None:
    """`overrides` may change how the runs are carried out, and raise `steps`."""
    require_not_importing()
    changed = [_changed_settings(run, overrides, algorithm or run.algorithm()) for run in runs]
    for settings in changed:
        require_device(settings)
        if settings.tensorboard:
            require_tensorboard()
    for run, settings in zip(runs, changed, strict=True):
        with run.locked():
            run.cancel_marker.unlink(missing_ok=True)
            if settings.steps > run.settings.steps:
                _extend(run, settings.steps)
            if run.is_finished() and overrides.keys() - {"steps"}:
                warn(f"{run.path} is finished, so its settings stay. `offline-rl sync` uploads a finished run to W&B.")
            else:
                run.change_operation(settings)
            if run.is_finished() and not _policies_read_whole(run):
                note(f"Writing the policies of {run.path} again, from its last checkpoint.")
                run.set_status(state="stopped", reason="a damaged policy")
    train(*runs)


def _changed_settings(run: Run, overrides: Mapping[str, Any], algorithm: Entry) -> Settings:
    current = run.settings_as(algorithm.settings_class)
    settings = resolve(algorithm, overrides, base=current.model_dump() | {"algorithm": algorithm.name})
    if settings.steps < current.steps:
        raise OfflineRLError(
            f"{run.path} has steps={current.steps}, and a run can only be made longer. Start a new one."
        )
    for key, value in settings:
        if value != getattr(current, key) and key not in (*OPERATIONAL, "steps", "algorithm"):
            raise OfflineRLError(
                f"{key} cannot change within a run. Start a new one, or change only steps, {', '.join(OPERATIONAL)}."
            )
    return settings


def _extend(run: Run, steps: int) -> None:
    note(f"Extending {run.path} from {run.settings.steps:,} to {steps:,} updates.")
    if run.has_schedule:
        warn(
            "Any schedule over `steps` now follows the new length, so a learning rate that had fallen rises again. The "
            "run may differ from one that had this length from the start, and reports keep the two apart."
        )
    run.extend(steps)


def _policies_read_whole(run: Run) -> bool:
    from offline_rl._core.tensor_files import DamagedFile, load_tensors
    from offline_rl._policy.files import FORMAT_VERSION

    try:
        for path in {run.policy_path("last"), *filter(Path.exists, [run.policy_path("best")])}:
            load_tensors(path, FORMAT_VERSION)
    except (DamagedFile, FileNotFoundError):
        return False
    return True


def train(*runs: Run, lock_wait: float = 1, most_threads: int | None = None) -> None:
    """Take runs from wherever they are to their last step, together where that is faster.

    Raises `Stopped` if asked to stop first. If some fail, the others go on, and the error is raised at the end.
    """
    from offline_rl._train.attempt import Attempt

    failures: dict[Run, OfflineRLError] = {}
    with contextlib.ExitStack() as held:
        locks = {run: held.enter_context(contextlib.ExitStack()) for run in runs}
        for run, lock in locks.items():
            lock.enter_context(run.locked(lock_wait))
            if run.is_finished():
                note(f"{run.path} is already finished.")
        waiting = [run for run in runs if not run.is_finished()]
        stop = held.enter_context(stop_requests([run.cancel_marker for run in waiting]))
        if len(waiting) == 1:
            held.enter_context(copied_to(waiting[0].log_path))
        while waiting:
            attempt = Attempt(waiting, stop, most_threads, failures)
            try:
                attempt.train()
            except Stopped as stopped:
                # Cancelling one member of a population leaves the others to go on.
                cancelled = [run for run in attempt.unfinished() if stop.cause or run.cancel_marker.exists()]
                for run in cancelled:
                    _record_stop(run, stopped.cause)
                    locks[run].close()
                    stop.markers.remove(run.cancel_marker)
                if not (waiting := [run for run in attempt.unfinished() if run not in cancelled]):
                    raise
            except Exception as error:
                for run in attempt.unfinished():
                    with contextlib.suppress(OSError):
                        run.set_status(state="failed", reason=explained(error) or first_line(error))
                raise
            else:
                waiting = []
    if len(runs) == 1 and failures:
        raise failures[runs[0]]
    if failures:
        run, first = next(iter(failures.items()))
        raise OfflineRLError(f"{len(failures)} of {len(runs)} runs failed. {run.path}: {first}")


def _record_stop(run: Run, cause: signal.Signals) -> None:
    run.set_status(state="stopped", reason=cause.name)
    with copied_to(run.log_path):
        note(f"Stopped at update {run.status().step:,}. Go on with `offline-rl resume {shlex.quote(str(run.path))}`.")
