"""What a report reads of one run."""

import collections
import functools
import math
from typing import Literal

from offline_rl._runs.methods import read_method
from offline_rl._runs.run import Run

Choice = Literal["final", "best"]
RETURN = "eval/return"
SUCCESS_RATE = "eval/success_rate"


class Result:
    """One run, read once."""

    def __init__(self, run: Run) -> None:
        self.run, self.settings, self.status = run, run.settings, run.status()
        self.values, self.named = run.method_values(), read_method(run)
        self.attempts = run.attempts.read()
        self.finished = self.status.state == "finished"
        self.series: dict[str, dict[int, float]] = collections.defaultdict(dict)
        self.ended_without_a_number = False
        for row in run.metrics.read():
            for key, value in row.items():
                if not isinstance(value, int | float) or key == "step":
                    continue
                if math.isfinite(value):
                    self.series[key][row["step"]] = value
                elif key == RETURN and row["step"] == self.settings.steps:
                    self.ended_without_a_number = True

    @functools.cached_property
    def state(self) -> str:
        if self.status.state == "running":
            return "running" if self.run.is_training() else "killed"
        return "waiting" if self.status.state == "new" else self.status.state

    @property
    def simulators(self) -> dict[str, str]:
        """The versions of the packages behind its last evaluation, as far as the run recorded them."""
        return self.attempts[-1].get("simulators", {}) if self.attempts else {}

    @property
    def scored_in_another_maze(self) -> bool:
        """The release that recorded no simulators followed an evaluation spec whose walls were not the data's."""
        return self.run.record.dataset.names_another_maze and bool(self.attempts) and not self.simulators

    @property
    def why_no_score(self) -> str:
        if not self.finished:
            return self.state
        return "return not finite" if self.ended_without_a_number else "not evaluated"

    def score(self, choice: Choice, metric: str = RETURN) -> float | None:
        """The metric at the last evaluation, or at that with the best return. None unless the run finished with one."""
        returns = self.series.get(RETURN, {})
        if not self.finished or self.settings.steps not in returns:
            return None
        step = self.settings.steps if choice == "final" else max(returns, key=returns.__getitem__)
        return self.series.get(metric, {}).get(step)
