"""How a search scores its runs: in the dataset's environment or, without one, in a model of it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import why_no_environment
from offline_rl._ope.agents import ModuleAgent
from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._ope.estimator import Estimator
from offline_rl._ope.ranking import limits_of
from offline_rl._ope.results import BREAKS_LIMIT, PolicyEstimate, save_estimate
from offline_rl._ope.states import why_no_model
from offline_rl._replay.dataset import held_out_mask
from offline_rl._runs.run import Run
from offline_rl._settings.schema import Settings
from offline_rl._store.store import Store
from offline_rl._train.building import saved_policy
from offline_rl._train.device import CPU, choose_threads, configure_torch
from offline_rl._train.requirements import held_out_episodes

TRIAL_EPISODES = 15
CONFIRMATION_EPISODES = 20
VERDICT_SHARE = 1 / 3
FEWEST_EPISODES = 6


@dataclasses.dataclass(frozen=True)
class TuneRun:
    """One seed of a confirmation. Its score is None if it diverged or broke a limit.

    Only a search from data alone gives a verdict.
    """

    run: Path
    score: float | None
    verdict: str | None = None
    reason: str | None = None
    logger_return: float | None = None


class EnvironmentObjective:
    """Each run is evaluated once, at its end, wherever it trains."""

    name = "environment"

    def __init__(self, episodes: int) -> None:
        # The confirmation shares no episode with the search, or with a plain run.
        self.search_settings = {"eval_episodes": TRIAL_EPISODES, "eval_seed": 3_000_000, "eval_every": 10**12}
        self.confirmation_settings = {"eval_episodes": episodes, "eval_seed": 4_000_000, "eval_every": 10**12}

    def scores(self, runs: list[Run]) -> list[float]:
        return [run.metrics.read()[-1]["eval/return"] for run in runs]

    def confirm(self, runs: list[Run]) -> list[TuneRun]:
        return [TuneRun(run.path, score) for run, score in zip(runs, self.scores(runs), strict=True)]


class ModelObjective:
    """Some episodes are kept for the verdict. Neither the policies nor the model that chooses among them see those."""

    name = "model"

    def __init__(self, store: Store, starts: Sequence[Settings], seed: int, legacy_split: bool) -> None:
        first = starts[0]
        self._store = store
        self._seed = seed
        if store.manifest.episodes < FEWEST_EPISODES:
            raise OfflineRLError(
                f"Tuning from data alone keeps some episodes for the verdict, and {first.source} has fewer than "
                f"{FEWEST_EPISODES}. Import it with --cut, to make several."
            )
        given = getattr(first, "validation_fraction", "auto")
        held_out: dict[str, Any] = {"validation_fraction": VERDICT_SHARE if given == "auto" else given}
        self.search_settings = {"eval_episodes": 0} | held_out
        self.confirmation_settings = self.search_settings
        count = held_out_episodes(first.model_copy(update=held_out), store.manifest)
        if not count:
            raise OfflineRLError("Tuning from data alone needs episodes for the verdict. Raise validation_fraction.")
        self._for_verdict = held_out_mask(store, count, by_hash=legacy_split)
        reason = why_no_model(EvaluationDataset(store))
        if reason:
            raise OfflineRLError(f"Cannot tune from {first.source} alone: {reason}. Import it with --env.")

    def _estimator(self, mask: np.ndarray) -> Estimator:
        return Estimator(EvaluationDataset(self._store, episodes=mask), self._seed)

    @functools.cached_property
    def _chooser(self) -> Estimator:
        return self._estimator(~self._for_verdict)

    def _estimate(self, estimator: Estimator, run: Run) -> PolicyEstimate:
        policy, step = saved_policy(run, run.saved_policy("last"))
        agent = ModuleAgent(str(run.path), policy, run.record.dataset, self._store.manifest)
        return estimator.estimate(agent, step, limits_of(run))

    def scores(self, runs: list[Run]) -> list[float]:
        with configure_torch(CPU, choose_threads(None)):
            estimates = [self._estimate(self._chooser, run) for run in runs]
        scores = [None if one.verdict == BREAKS_LIMIT else one.pessimistic_return for one in estimates]
        return [math.nan if score is None else score for score in scores]

    def confirm(self, runs: list[Run]) -> list[TuneRun]:
        with configure_torch(CPU, choose_threads(None)):
            judge = self._estimator(self._for_verdict)
            estimates = [self._estimate(judge, run) for run in runs]
        confirmed = []
        for run, estimate in zip(runs, estimates, strict=True):
            save_estimate(run, estimate)
            score = None if estimate.verdict == BREAKS_LIMIT else estimate.pessimistic_return
            confirmed.append(TuneRun(run.path, score, estimate.verdict, estimate.reason, estimate.logger.real.value))
        return confirmed


Objective = EnvironmentObjective | ModelObjective


def choose_objective(
    store: Store, starts: Sequence[Settings], seed: int, episodes: int | None, offline: bool, legacy_split: bool
) -> Objective:
    reason = None if offline else why_no_environment(store.manifest)
    if not (offline or reason):
        return EnvironmentObjective(episodes or CONFIRMATION_EPISODES)
    if episodes:
        raise OfflineRLError("--episodes counts episodes in an environment, and this search uses none. Leave it out.")
    if reason:
        note(f"{reason} Runs are judged from the data alone.")
    return ModelObjective(store, starts, seed, legacy_split)
