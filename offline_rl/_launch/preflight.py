"""What a submission checks and says before it starts anything. Nobody watches a node's log, so it is said here."""

import collections
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import why_no_environment
from offline_rl._launch.grid import current_settings, identity
from offline_rl._launch.planning import Planned, outdated
from offline_rl._runs.methods import read_method
from offline_rl._runs.run import Run
from offline_rl._runs.wandb_logger import end_service, has_key
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import OPERATIONAL, Settings
from offline_rl._store.store import Store, store_path
from offline_rl._train.requirements import manifest_of, origin_of, require_trainable, warn_of_faults


def checked_datasets(grid: Sequence[Settings]) -> list[Manifest]:
    """The dataset of each run. All are fetched here, since nodes may have no network."""
    datasets = {origin: manifest_of(settings) for origin, settings in {origin_of(s): s for s in grid}.items()}
    for settings in grid:
        require_trainable(settings, datasets[origin_of(settings)])
    for dataset in datasets.values():
        warn_of_faults(dataset)
    for origin in dict.fromkeys(origin_of(settings) for settings in grid if settings.eval_episodes):
        if reason := why_no_environment(datasets[origin]):
            warn(f"{reason} Its runs will not be evaluated.")
    if any(settings.wandb for settings in grid):
        if not has_key():
            warn("W&B has no API key here, so the runs log offline. Upload them later with `offline-rl sync`.")
        end_service()
    return [datasets[origin_of(settings)] for settings in grid]


def stored_datasets(existing: Sequence[Run], sources: Collection[str]) -> dict[str, Manifest]:
    """Those of the datasets that the runs use, as far as this machine has them without fetching."""
    used = {run.settings.source: run.record.dataset for run in existing if run.settings.source in sources}
    paths = {source: store_path(dataset.dataset_id) for source, dataset in used.items() if dataset.episodes}
    return {source: Store.open(path).manifest for source, path in paths.items() if path.exists()}


def require_same_data(existing: Sequence[Run], datasets: Mapping[str, Manifest]) -> None:
    """Within one sweep, a dataset's ID stands for one content."""
    for run in existing:
        then, now = run.record.dataset, datasets.get(run.settings.source)
        if not (now and then.episodes):
            continue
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


def tell_of_changes(planned: Sequence[Planned], existing: Sequence[Run], folder: Path) -> None:
    """Say what the plan does to runs that exist, and what it cannot do to them."""
    found = [(entry, entry.run) for entry in planned if entry.run]
    extended = [entry for entry in planned if entry.extends_from]
    for (old, new), count in collections.Counter((e.extends_from, e.settings.steps) for e in extended).items():
        note(f"Extending {count} runs from {old:,} to {new:,} updates.")
    if count := sum(entry.settings.has_schedule for entry in extended):
        warn(
            f"{count} of the extended runs follow a schedule over `steps`, so they will differ from runs that had the "
            "new length from the start. For those, choose another --out."
        )
    if count := sum(entry.active and entry.falls_short for entry in planned):
        warn(f"{count} runs are under way with fewer steps. Submit again when they have ended, to extend them.")

    taken = {entry.path for entry in planned}
    others = {identity(current_settings(run), ignoring=["steps"]) for run in existing if run.path not in taken}
    if count := sum(not entry.run and identity(entry.settings, ignoring=["steps"]) in others for entry in planned):
        note(f"{count} runs start afresh, beside runs in {folder} that differ from them in `steps` alone.")

    for entry, run in found:
        changed = [key for key in OPERATIONAL if getattr(entry.settings, key) != getattr(run.settings, key)]
        if entry.active and changed:
            warn(f"Runs that are under way keep their {', '.join(changed)}. To change that, cancel them first.")
        elif not entry.to_start and "wandb" in changed and entry.settings.wandb:
            warn("Finished runs are not mirrored to W&B. Upload them with `offline-rl sync`.")
        if entry.method and (old_method := read_method(run)) and old_method.name != entry.method.name:
            warn(f"Runs of {old_method.name!r} have the settings of {entry.method.name!r}, and take that name.")
    if runs := outdated(planned, existing):
        warn(
            f"{len(runs)} runs in {folder}, such as {runs[0].path.name}, have settings that the study no longer gives "
            "their method. They are kept, without the method's name."
        )
