"""`offline-rl tune`, from its arguments to the run to use and a config file."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from offline_rl._auto.preset import Resolved, resolve_on_data
from offline_rl._core.console import amount, note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import file_lock, write_atomically
from offline_rl._envs.make import why_no_environment
from offline_rl._launch.grid import warn_of_absent_algorithms
from offline_rl._ope.results import BETTER
from offline_rl._runs.discovery import find_runs
from offline_rl._runs.run import short_name
from offline_rl._runs.saved_settings import decisive
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.registry import entry_of, find_algorithm
from offline_rl._settings.resolve import AUTO
from offline_rl._settings.schema import OPERATIONAL
from offline_rl._sources.fetch import fetch
from offline_rl._train.requirements import require_trainable
from offline_rl._tune.journal import LOCK_NAME, open_journal, require_usable
from offline_rl._tune.judges import EnvironmentJudge, Judge, mean_score
from offline_rl._tune.model_judge import ModelJudge
from offline_rl._tune.running import Runner
from offline_rl._tune.search import Candidate, Search
from offline_rl._tune.space import BEST_FRACTION, PROTOCOL, Space, spaces_of

CONFIG_NAME = "best.yaml"
CONFIRMATION_EPISODES = 20
_BASELINES = {"BC": 1, "BC on the best episodes": BEST_FRACTION}


@dataclasses.dataclass(frozen=True)
class Options:
    trials: int
    seed: int
    episodes: int | None
    offline: bool
    out: Path | None


def tune(
    names: Sequence[str], words: Mapping[str, Any], config: Path | None, options: Options, runner: Runner
) -> dict[str, Any]:
    entries = list(dict.fromkeys(map(find_algorithm, names)))
    if options.trials < len(entries):
        raise OfflineRLError(f"Each algorithm needs a trial. Pass --trials {len(entries)} or more.")
    warn_of_absent_algorithms(words, entries)
    spaces = spaces_of(entries, words, config)
    first, *_ = starts = [space.start.settings for space in spaces.values()]
    if len({settings.source for settings in starts}) > 1:
        raise OfflineRLError("tune compares algorithms on one dataset. Name it once, with --dataset.")
    dataset = fetch(first.source).manifest
    if not dataset.has_rewards:
        raise OfflineRLError(f"{dataset.dataset_id} has no rewards to tune by. Import it with --reward.")
    for settings in starts:
        require_trainable(settings, dataset)
    judge = _judge(dataset, options, spaces)
    folder = options.out or Path("runs") / "-".join(["tune", *sorted(spaces), short_name(dataset.dataset_id)])
    require_usable(folder)

    lock = file_lock(folder / LOCK_NAME)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise OfflineRLError(f"Another process is tuning in {folder}. Wait for it, or stop it first.") from None
    try:
        journal = open_journal(folder, _question(dataset, spaces, judge, options))
        search = Search(folder, spaces, judge, runner, journal, options.seed)
        search.try_settings(options.trials)
        return _concluded(search)
    finally:
        lock.release()


def _judge(dataset: Manifest, options: Options, spaces: Mapping[str, Space]) -> Judge:
    if not options.offline and not (reason := why_no_environment(dataset)):
        return EnvironmentJudge(options.episodes or CONFIRMATION_EPISODES)
    if options.episodes:
        raise OfflineRLError("--episodes counts episodes in an environment, and this search uses none. Leave it out.")
    if not options.offline:
        note(f"{reason} Runs are judged from the data alone.")
    return ModelJudge(fetch(dataset.dataset_id), [space.start.settings for space in spaces.values()], options.seed)


def _question(dataset: Manifest, spaces: Mapping[str, Space], judge: Judge, options: Options) -> dict[str, Any]:
    return {
        "data": dataset.fingerprint,
        "algorithms": list(spaces),
        "ranges": {name: space.described_ranges() for name, space in spaces.items()},
        "settings": {name: decisive(space.start.settings) for name, space in spaces.items()},
        "seeds": options.seed,
        "scoring": judge.settings(confirming=False),
    }


def _baselines(first: Resolved) -> list[Candidate]:
    """They see what the tuned algorithms see, and train where those do, and have any size that the user fixed."""
    fixed = [key for key in ("steps", "hidden_width", "batch_size") if key not in first.automatic]
    keys = ("dataset", "validation_fraction", "frame_stack", *fixed, *OPERATIONAL)
    shared = {key: getattr(first.settings, key) for key in keys}
    return [
        Candidate(name, *resolve_on_data("bc", shared | {"best_fraction": fraction}, [AUTO], quietly=True))
        for name, fraction in _BASELINES.items()
    ]


def _concluded(search: Search) -> dict[str, Any]:
    finalists = search.finalists()
    scored = {number: score for number, (_, score) in finalists.items() if score is not None}
    # One seed can crown a fragile trial, so `auto` gets its chance in the confirmation too.
    numbers = [max(scored, key=scored.__getitem__), *(n for n in scored if n < len(search.spaces))] if scored else []
    winners = [finalists[number][0] for number in dict.fromkeys(numbers)]
    candidates = [*winners, *_baselines(next(iter(search.spaces.values())).start)]
    rows: list[dict[str, Any]] = [
        {"name": one.name, "algorithm": one.settings.algorithm, "score": mean_score(runs), "runs": runs}
        for one, runs in zip(candidates, search.confirm(candidates), strict=True)
    ]
    best = max(range(len(rows)), key=lambda n: -math.inf if rows[n]["score"] is None else rows[n]["score"])
    if rows[best]["score"] is None:
        raise OfflineRLError("Every candidate diverged, cloning too. `offline-rl info` shows the dataset's faults.")
    settings, config = candidates[best].settings, search.folder / CONFIG_NAME
    values = settings.model_dump(mode="json") | search.judge.settings(confirming=True)
    values = {key: value for key, value in values.items() if key not in (*PROTOCOL, *OPERATIONAL)}
    write_atomically(config, yaml.safe_dump(values, sort_keys=False))

    runs, trials = find_runs([search.folder]), search.journal.trials
    evaluations = [(run, row) for run in runs for row in run.metrics.read() if "eval/return" in row]
    return {
        "folder": str(search.folder),
        "dataset": settings.source,
        "judged_by": "model" if isinstance(search.judge, ModelJudge) else "environment",
        "trials": [
            {"trial": n + 1, "settings": search.described(n), "short_score": trial.score, "full_score": scored.get(n)}
            for n, trial in enumerate(trials)
        ],
        "stopped_early": len(trials) - len(finalists),
        "runs": len(runs),
        "environment_episodes": sum(run.settings.eval_episodes for run, _ in evaluations),
        "confirmation": rows,
        "best": rows[best]["name"],
        "algorithm": entry_of(settings).reference,
        "score": rows[best]["score"],
        "run": max(rows[best]["runs"], key=lambda one: one["score"])["run"],
        "config": str(config),
    } | _against_the_logger(rows[best])


def _against_the_logger(best: dict[str, Any]) -> dict[str, Any]:
    """Every seed has to be better: the best of several would be so too often by chance."""
    if "verdict" not in (runs := best["runs"])[0]:
        return {}
    logger = f"the logging policy, which earned {amount(runs[0]['logger_return'])} on the episodes kept apart"
    if not (doubtful := [run for run in runs if run["verdict"] != BETTER]):
        return {"beats_logger": True, "verdict": f"It is better than {logger}."}
    reason = f"For {best['name']}: {doubtful[0]['verdict']}, since {doubtful[0]['reason']}."
    return {"beats_logger": False, "verdict": f"Nothing is shown to beat {logger}. {reason}"}
