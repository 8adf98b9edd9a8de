"""Judging a search's runs without an environment.

A third of the episodes is kept for the verdict. Neither the policies nor the model that chooses among them see those.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._ope.dynamics import why_no_model
from offline_rl._ope.estimator import Estimator
from offline_rl._ope.model_based import ModelEstimator
from offline_rl._ope.results import save_estimate
from offline_rl._replay.holdout import held_out_mask
from offline_rl._runs.run import Run
from offline_rl._settings.schema import Settings
from offline_rl._store.store import Store
from offline_rl._train.building import saved_policy
from offline_rl._train.device import choose_device, choose_threads, tuned
from offline_rl._train.requirements import held_out_episodes

VERDICT_SHARE = 1 / 3
FEWEST_EPISODES = 6


class ModelJudge:
    def __init__(self, store: Store, starts: Sequence[Settings], seed: int) -> None:
        self.store, self.seed, first = store, seed, starts[0]
        self.frames, self.discount = max(one.frame_stack for one in starts), min(first.discount, 0.999)
        if store.manifest.episodes < FEWEST_EPISODES:
            raise OfflineRLError(
                f"Tuning from data alone keeps some episodes for the verdict, and {first.source} has fewer than "
                f"{FEWEST_EPISODES}. Import it with --cut, to make several."
            )
        given = getattr(first, "validation_fraction", "auto")
        self.fraction = VERDICT_SHARE if given == "auto" else given
        count = held_out_episodes(first.model_copy(update={"validation_fraction": self.fraction}), store.manifest)
        if not count:
            raise OfflineRLError("Tuning from data alone needs episodes for the verdict. Raise validation_fraction.")
        self._for_verdict = held_out_mask(store, count)
        if reason := why_no_model(self._log(~self._for_verdict)):
            raise OfflineRLError(f"Cannot tune from {first.source} alone: {reason}. Import it with --env.")

    def _log(self, episodes: np.ndarray) -> EvaluationDataset:
        return EvaluationDataset(self.store, self.discount, self.frames, choose_device("auto"), episodes=episodes)

    @functools.cached_property
    def _chooser(self) -> ModelEstimator:
        return ModelEstimator(self._log(~self._for_verdict), self.seed)

    def settings(self, confirming: bool) -> dict[str, Any]:
        return {"eval_episodes": 0, "validation_fraction": self.fraction}

    def scores(self, runs: list[Run]) -> list[float]:
        if not runs:
            return []
        with tuned(device := choose_device("auto"), choose_threads(None)):
            policies = [saved_policy(run, run.saved_policy("last"))[0].to(device) for run in runs]
            return [found.pessimistic for found in self._chooser.of_policies(policies)]

    def confirm(self, runs: list[Run]) -> list[dict[str, Any]]:
        policies, results = [saved_policy(run, run.saved_policy("last")) for run in runs], []
        with tuned(choose_device("auto"), choose_threads(None)):
            estimates = Estimator(self._log(self._for_verdict), self.seed).estimates(policies)
        for run, one in zip(runs, estimates, strict=True):
            assert one.simulated and one.logger
            save_estimate(run, one)
            facts = {"verdict": one.verdict, "reason": one.reason, "logger_return": one.logger.real.value}
            results.append({"score": one.simulated.pessimistic} | facts)
        return results
