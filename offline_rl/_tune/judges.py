"""How a search scores its runs: in the dataset's environment, or without one in a model of it."""

import dataclasses
import statistics
from typing import Any, Protocol

from offline_rl._runs.run import Run

# The first reset seed of each stage. Confirmation shares no episode with the search, or with a plain run.
SEARCH_SEED, CONFIRMATION_SEED = 3_000_000, 4_000_000
SEARCH_EPISODES = 5


class Judge(Protocol):
    def settings(self, confirming: bool) -> dict[str, Any]:
        """What a run needs in order to be judged."""

    def scores(self, runs: list[Run]) -> list[float]:
        """For choosing among them."""

    def confirm(self, runs: list[Run]) -> list[dict[str, Any]]:
        """Each one's `score`, on episodes that took no part in the choice, and whatever else is known."""


@dataclasses.dataclass(frozen=True)
class EnvironmentJudge:
    """Each run is evaluated once, at its end, wherever it trains."""

    episodes: int

    def settings(self, confirming: bool) -> dict[str, Any]:
        episodes, seed = (self.episodes, CONFIRMATION_SEED) if confirming else (SEARCH_EPISODES, SEARCH_SEED)
        return {"eval_episodes": episodes, "eval_seed": seed, "eval_every": 10**12}

    def scores(self, runs: list[Run]) -> list[float]:
        return [run.metrics.read()[-1]["eval/return"] for run in runs]

    def confirm(self, runs: list[Run]) -> list[dict[str, Any]]:
        return [{"score": score} for score in self.scores(runs)]


def mean_score(confirmed: list[dict[str, Any]]) -> float | None:
    """None if any seed diverged: the others alone would flatter the settings."""
    scores = [one["score"] for one in confirmed]
    return None if None in scores else statistics.mean(scores)
