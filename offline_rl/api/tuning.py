"""Searching for settings."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError
from offline_rl._launch import scheduler
from offline_rl._launch.grid import find_algorithms
from offline_rl._launch.local import default_parallel
from offline_rl._launch.profile import load_profile
from offline_rl._runs.run import short_name
from offline_rl._sources.fetch import fetch
from offline_rl._train.requirements import require_trainable
from offline_rl._tune.confirmation import TuneCandidate, TuneResult, baselines, conclude, confirm
from offline_rl._tune.folder import SearchFolder
from offline_rl._tune.objective import TuneRun, choose_objective
from offline_rl._tune.search import Search, TuneTrial
from offline_rl._tune.space import make_spaces
from offline_rl.api._arguments import PathLike, as_list, merged_settings, optional_path, require_counts

__all__ = ["TuneCandidate", "TuneResult", "TuneRun", "TuneTrial", "tune"]


def tune(
    algorithm: str | type | Iterable[str | type],
    dataset: Any = None,
    *,
    trials: int = 12,
    seed: int = 0,
    episodes: int | None = None,
    offline: bool = False,
    cluster: PathLike | None = None,
    parallel: int | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> TuneResult:
    """Search over algorithms and settings, starting from the preset `auto`. Repeat the call to go on.

    Settings are keywords, or go in `settings`. One value fixes a setting, a list gives its choices, and "low..high" its
    range. The winner is confirmed on three fresh seeds, of `episodes` episodes each. With `offline`, or without an
    environment, runs are judged from the data alone. They train here, `parallel` at a time, or on SLURM with `cluster`.
    """
    require_counts(trials=trials, episodes=episodes, parallel=parallel)
    if not 0 <= seed < 2**32:
        raise OfflineRLError(f"seed={seed} is not valid. Pass a whole number from 0 to 2**32 - 1.")
    if cluster and parallel:
        raise OfflineRLError("--parallel is for this machine. On SLURM, set `throttle` in the cluster profile.")
    if cluster and not scheduler.available():
        raise OfflineRLError("There is no sbatch on this machine. Tune from a login node, or leave out --cluster.")
    profile = load_profile(cluster) if cluster else None
    entries = find_algorithms(as_list(algorithm))
    if trials < len(entries):
        raise OfflineRLError(f"Each algorithm needs a trial. Pass --trials {len(entries)} or more.")
    spaces = make_spaces(entries, merged_settings(settings, more_settings, dataset=dataset), optional_path(config))
    source, *other_sources = {space.start.settings.source for space in spaces}
    if other_sources:
        raise OfflineRLError("tune compares algorithms on one dataset. Name it once, with --dataset.")
    store = fetch(source)
    if not store.manifest.has_rewards:
        raise OfflineRLError(f"{source} has no rewards to tune by. Import it with --reward.")

    name = "-".join(["tune", *sorted(entry.name for entry in entries), short_name(store.manifest.dataset_id)])
    needs_this_process = any(entry.code and entry.code.kind == "memory" for entry in entries)
    parallel = parallel or (1 if needs_this_process else default_parallel())
    folder = SearchFolder(optional_path(out) or Path("runs", name), profile, parallel)
    spaces = list(map(folder.with_earlier_choices, spaces))
    starts = [space.start.settings for space in spaces]
    for start in starts:
        require_trainable(start, store.manifest)
    objective = choose_objective(store, starts, seed, episodes, offline, folder.has_legacy_split())
    if objective.search_settings["eval_episodes"]:
        objective.search_settings |= folder.earlier_episodes()
    cloning = baselines(spaces[0].start)
    question = {
        "data": store.manifest.fingerprint,
        "algorithms": [space.name for space in spaces],
        "ranges": {space.name: space.described_ranges() for space in spaces},
        "settings": {space.name: space.start.settings.decisive() for space in spaces},
        "seeds": seed,
        "scoring": objective.search_settings,
    }
    with folder.opened(question, automatic={space.name: space.start.automatic for space in spaces}) as journal:
        outcome = Search({space.name: space for space in spaces}, objective, folder, journal, seed).run(trials)
        confirmed = confirm(outcome.winners | cloning, objective, folder, seed)
        return conclude(outcome, confirmed, objective, folder.path)
