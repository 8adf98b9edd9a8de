"""Confirming a search's winners on fresh seeds, beside cloning, and naming the run to use."""

import dataclasses
import math
import statistics
from pathlib import Path

import yaml

from offline_rl._auto.preset import Resolved, resolve_on_data
from offline_rl._core.console import amount, note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_atomically
from offline_rl._launch.plan import current_settings
from offline_rl._ope.results import BETTER
from offline_rl._runs.discovery import find_runs
from offline_rl._runs.run import Run
from offline_rl._settings.registry import entry_of
from offline_rl._settings.resolve import AUTO
from offline_rl._settings.schema import OPERATIONAL
from offline_rl._tune.folder import SearchFolder, run_spec
from offline_rl._tune.objective import Objective, TuneRun
from offline_rl._tune.search import Outcome, TuneTrial
from offline_rl._tune.space import BEST_FRACTION

SEED_COUNT = 3


@dataclasses.dataclass(frozen=True)
class TuneCandidate:
    """A trial or a baseline on fresh seeds. Its score is their mean, or None if any of them diverged."""

    name: str
    algorithm: str
    score: float | None
    runs: tuple[TuneRun, ...]


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """What a search spent and found."""

    folder: Path
    dataset: str
    judged_by: str
    """`environment` or `model`."""
    trials: tuple[TuneTrial, ...] = dataclasses.field(repr=False)
    stopped_early: int
    runs: int
    environment_episodes: int
    confirmation: tuple[TuneCandidate, ...] = dataclasses.field(repr=False)
    best: str
    """The name of the best candidate."""
    algorithm: str
    score: float
    run: Path
    """The run to use: the best seed of the best candidate."""
    config: Path
    """A config file that repeats that run."""
    beats_logger: bool | None = None
    verdict: str | None = None


def baselines(start: Resolved) -> dict[str, Resolved]:
    """They see what the tuned algorithms see, train where those do, and have any size that the user fixed."""
    fixed_sizes = [key for key in ("steps", "hidden_width", "batch_size") if key not in start.automatic]
    shared = start.settings.model_dump(
        include={"dataset", "validation_fraction", "frame_stack", *fixed_sizes, *OPERATIONAL}
    )
    return {
        name: resolve_on_data("bc", shared | {"best_fraction": fraction}, [AUTO], quietly=True)
        for name, fraction in {"BC": 1, "BC on the best episodes": BEST_FRACTION}.items()
    }


def confirm(
    candidates: dict[str, Resolved], objective: Objective, folder: SearchFolder, seed: int
) -> list[TuneCandidate]:
    seeds = [(seed + offset) % 2**32 for offset in range(1, SEED_COUNT + 1)]
    note(f"Confirming {', '.join(candidates)} on seeds {', '.join(map(str, seeds))}")
    specs = [
        run_spec(name, candidate, objective.confirmation_settings | {"seed": fresh_seed}, is_method=True)
        for name, candidate in candidates.items()
        for fresh_seed in seeds
    ]
    runs = folder.train(specs, "confirmation")
    finished = list(dict.fromkeys(run for run in runs if run.is_finished()))
    results = objective.confirm(finished) if finished else []
    scored = {result.run: result for result in results if result.score is not None and math.isfinite(result.score)}
    confirmed = []
    for index, (name, candidate) in enumerate(candidates.items()):
        paths = [run.path for run in runs[index * SEED_COUNT : (index + 1) * SEED_COUNT]]
        its_runs = tuple(scored.get(path, TuneRun(path, None)) for path in paths)
        scores = [run.score for run in its_runs if run.score is not None]
        # If a seed diverged, the others alone would flatter the settings.
        mean = statistics.mean(scores) if len(scores) == SEED_COUNT else None
        confirmed.append(TuneCandidate(name, candidate.settings.algorithm, mean, its_runs))
    return confirmed


def conclude(outcome: Outcome, confirmed: list[TuneCandidate], objective: Objective, folder: Path) -> TuneResult:
    """Choose the run to use, and write `best.yaml`."""
    best = max(confirmed, key=_score)
    if best.score is None:
        raise OfflineRLError("Every candidate diverged, cloning too. `offline-rl info` shows the dataset's faults.")
    best_run = max(best.runs, key=_score).run
    settings = current_settings(Run.open(best_run))
    write_atomically(folder / "best.yaml", yaml.safe_dump(settings.decisive(), sort_keys=False))
    runs = find_runs([folder])
    episodes = sum(run.settings.eval_episodes for run in runs for row in run.metrics.read() if "eval/return" in row)
    return TuneResult(
        folder=folder,
        dataset=settings.source,
        judged_by=objective.name,
        trials=outcome.trials,
        stopped_early=outcome.stopped_early,
        runs=len(runs),
        environment_episodes=episodes,
        confirmation=tuple(confirmed),
        best=best.name,
        algorithm=entry_of(settings).reference,
        score=best.score,
        run=best_run,
        config=folder / "best.yaml",
        **_against_the_logger(best),
    )


def _score(result: TuneCandidate | TuneRun) -> float:
    return -math.inf if result.score is None else result.score


def _against_the_logger(best: TuneCandidate) -> dict:
    """Every seed has to be better: the best of several would be so too often by chance."""
    logger_return = best.runs[0].logger_return
    if logger_return is None:
        return {}
    logger = f"the logging policy, which earned {amount(logger_return)} on the episodes kept apart"
    for run in best.runs:
        if run.verdict != BETTER:
            reason = f"For {best.name}: {run.verdict}, since {run.reason}."
            return {"beats_logger": False, "verdict": f"Nothing is shown to beat {logger}. {reason}"}
    return {"beats_logger": True, "verdict": f"It is better than {logger}."}
