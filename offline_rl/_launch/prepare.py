"""Checking a sweep and making its run folders. Nobody watches a node's log, so every warning is given here."""

import collections
import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import new_folders, write_all
from offline_rl._core.locks import file_lock
from offline_rl._envs.make import why_no_environment
from offline_rl._launch.grid import RunSpec, identity
from offline_rl._launch.plan import PlannedRun, current_settings, make_plan, method_name, outdated_runs, runs_in
from offline_rl._launch.status import JOBS_FOLDER
from offline_rl._runs.methods import forget_method, read_method, write_method
from offline_rl._runs.run import Run
from offline_rl._runs.wandb_logger import end_service, has_key
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.registry import entry_of
from offline_rl._settings.schema import OPERATIONAL
from offline_rl._settings.user_code import record_consent, require_not_importing
from offline_rl._store.store import Store, store_path
from offline_rl._train.lifecycle import require_explorable, start_finetuning
from offline_rl._train.requirements import manifest_of, origin_of, require_trainable, warn_of_faults

# The files of a run that starting it again may change.
_CHANGED_BY_A_START = ("run.json", "config.yaml", "status.json", "job.json", "cancelled")


def preview(specs: Sequence[RunSpec], folder: Path) -> list[PlannedRun]:
    """The plan, with the checks that need no fetching. Writes nothing."""
    existing = _runs_like(specs, folder)
    stores = {
        spec.settings.source: store_path(spec.settings.source) for spec in specs if not spec.settings.from_scratch
    }
    datasets = {source: Store.open(path).manifest for source, path in stores.items() if existing and path.exists()}
    return _checked_plan(specs, folder, existing, datasets)


@contextlib.contextmanager
def prepared(specs: Sequence[RunSpec], folder: Path) -> Iterator[tuple[list[PlannedRun], list[Run]]]:
    """Fetch the data and make the run folders. Yields the plan, and the runs to start.

    Other submissions wait until the block ends. If it fails, as when SLURM refuses the job, every change is undone.
    """
    require_not_importing()
    runs_in(folder)  # Refuses what is no sweep's folder before anything is fetched.
    datasets = _fetch_datasets(specs)
    lock = folder / JOBS_FOLDER / ".lock"
    is_first = not lock.parent.exists()
    with new_folders(lock.parent), file_lock(lock), contextlib.ExitStack() as undo:
        if is_first:
            undo.callback(lock.unlink, missing_ok=True)
        existing = _runs_like(specs, folder)
        by_source = {spec.settings.source: dataset for spec, dataset in zip(specs, datasets, strict=True)}
        plan = _checked_plan(specs, folder, existing, by_source)
        for run in outdated_runs(plan, existing):
            _restore_on_failure(run.path / "method.json", undo)
            forget_method(run)
        runs = [_make_ready(planned, dataset, undo) for planned, dataset in zip(plan, datasets, strict=True)]
        yield plan, [run for run, planned in zip(runs, plan, strict=True) if planned.to_start]
        undo.pop_all()


def _runs_like(specs: Sequence[RunSpec], folder: Path) -> list[Run]:
    return runs_in(folder, finetuned=any(spec.parent for spec in specs))


def _created(spec: RunSpec, dataset: Manifest, path: Path) -> Run:
    if spec.parent:
        return start_finetuning(spec.parent, spec.settings, spec.given, path)
    return Run.create(path, spec.settings, dataset, automatic=spec.automatic)


def _make_ready(planned: PlannedRun, dataset: Manifest, undo: contextlib.ExitStack) -> Run:
    spec = planned.spec
    if planned.existing:
        run = Run.open(planned.path)  # Opened afresh, so that the plan keeps the settings that it found.
    else:
        run = _created(spec, dataset, planned.path)
        undo.callback(shutil.rmtree, planned.path, ignore_errors=True)
    if spec.method and spec.method != read_method(run):
        _restore_on_failure(run.path / "method.json", undo)
        write_method(run, spec.method)
    if planned.existing and planned.to_start:
        code = entry_of(spec.settings).code
        if code:
            record_consent(code)
        with run.locked():
            for name in _CHANGED_BY_A_START:
                _restore_on_failure(run.path / name, undo)
            if planned.falls_short:
                run.extend(spec.settings.steps)
            run.change_operation(spec.settings)
            run.set_status(state="new", reason=None)
            run.cancel_marker.unlink(missing_ok=True)
    return run


def _restore_on_failure(path: Path, undo: contextlib.ExitStack) -> None:
    undo.callback(write_all, {path: path.read_bytes() if path.exists() else None})


def require_importable(specs: Sequence[RunSpec]) -> None:
    """Another process cannot load a class that has no file."""
    for spec in specs:
        code = entry_of(spec.settings).code
        if code and code.kind == "memory":
            raise OfflineRLError(
                f"{code.class_name} has no file, so other processes cannot train it. Put it in a .py file, or train "
                "in this process: `train` takes `seeds`, and `tune` takes `parallel=1`."
            )


def _fetch_datasets(specs: Sequence[RunSpec]) -> list[Manifest]:
    """The dataset of each run. All are fetched here, since nodes may have no network."""
    grid = [spec.settings for spec in specs]
    examples = {origin_of(settings): settings for settings in grid}
    datasets = {origin: manifest_of(settings) for origin, settings in examples.items()}
    for settings in grid:
        require_trainable(settings, datasets[origin_of(settings)])
    for spec in specs:
        if spec.finetuning is not None and spec.method:
            require_explorable(spec.settings, datasets[origin_of(spec.settings)], repr(spec.method.name))
    evaluated = {origin_of(settings) for settings in grid if settings.eval_episodes}
    for origin, dataset in datasets.items():
        warn_of_faults(dataset)
        reason = why_no_environment(dataset) if origin in evaluated else None
        if reason:
            warn(f"{reason} Its runs will not be evaluated.")
    if any(settings.wandb for settings in grid):
        if not has_key():
            warn("W&B has no API key here, so the runs log offline. Upload them later with `offline-rl sync`.")
        end_service()
    return [datasets[origin_of(settings)] for settings in grid]


def _checked_plan(
    specs: Sequence[RunSpec], folder: Path, existing: Sequence[Run], datasets: Mapping[str, Manifest]
) -> list[PlannedRun]:
    for run in existing:
        if run.settings.source in datasets and run.record.dataset.episodes:
            _require_same_data(run, datasets[run.settings.source])
    plan = make_plan(specs, folder, existing)
    _tell_of_lengths(plan, existing, folder)
    for planned in plan:
        if planned.existing:
            _tell_of_changes(planned, planned.existing)
    outdated = outdated_runs(plan, existing)
    if outdated:
        warn(
            f"{len(outdated)} runs in {folder}, such as {outdated[0].path.name}, have settings that the study no "
            "longer gives their method. They are kept, without the method's name."
        )
    return plan


def _require_same_data(run: Run, now: Manifest) -> None:
    """Within one sweep, a dataset's ID stands for one content."""
    then = run.record.dataset
    if now.fingerprint != then.fingerprint:
        raise OfflineRLError(
            f"The content of {now.dataset_id} changed after {run.path} was made: its fingerprint was "
            f"{then.fingerprint[:12]} and is now {now.fingerprint[:12]}. Choose another --out to train on the new "
            "content, or put the old content back."
        )
    if (now.scoring_environment, now.reference) != (then.scoring_environment, then.reference):
        warn(
            f"The environment or the reference returns of {now.dataset_id} changed. The runs already in "
            f"{run.path.parent} keep the old ones; choose another --out to score every run alike."
        )


def _tell_of_lengths(plan: Sequence[PlannedRun], existing: Sequence[Run], folder: Path) -> None:
    extended = [planned for planned in plan if planned.extends_from]
    extensions = collections.Counter((planned.extends_from, planned.spec.settings.steps) for planned in extended)
    for (old, new), count in extensions.items():
        note(f"Extending {count} runs from {old:,} to {new:,} updates.")
    scheduled = sum(planned.spec.settings.has_schedule for planned in extended)
    if scheduled:
        warn(
            f"{scheduled} of the extended runs follow a schedule over `steps`, so they will differ from runs that had "
            "the new length from the start. For those, choose another --out."
        )
    under_way = sum(planned.active and planned.falls_short for planned in plan)
    if under_way:
        warn(f"{under_way} runs are under way with fewer steps. Submit again when they have ended, to extend them.")
    taken = {planned.path for planned in plan}
    unused = {identity(current_settings(run), ["steps"]) for run in existing if run.path not in taken}
    afresh = sum(identity(planned.spec.settings, ["steps"]) in unused for planned in plan if not planned.existing)
    if afresh:
        note(f"{afresh} runs start afresh, beside runs in {folder} that differ from them in `steps` alone.")


def _tell_of_changes(planned: PlannedRun, run: Run) -> None:
    spec = planned.spec
    changed = [key for key in OPERATIONAL if getattr(spec.settings, key) != getattr(run.settings, key)]
    if planned.active and changed:
        warn(f"Runs that are under way keep their {', '.join(changed)}. To change that, cancel them first.")
    elif not planned.to_start and "wandb" in changed and spec.settings.wandb:
        warn("Finished runs are not mirrored to W&B. Upload them with `offline-rl sync`.")
    if spec.method and method_name(run) not in (None, spec.method.name):
        warn(f"Runs of {method_name(run)!r} have the settings of {spec.method.name!r}, and take that name.")
