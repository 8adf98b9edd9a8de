"""A report's numbers, unrounded: each method's score on each dataset, and its aggregates across datasets."""

import dataclasses

import numpy as np

from offline_rl._core.lists import abbreviated
from offline_rl._report import statistics
from offline_rl._report.methods import Method
from offline_rl._report.results import Cell, Results, are_separate_datasets
from offline_rl._report.statistics import Estimate, estimate

STATISTICS = {
    "IQM": statistics.interquartile_mean,
    "Mean": statistics.mean,
    "Median": statistics.median,
    "Optimality gap": statistics.optimality_gap,
}


@dataclasses.dataclass(frozen=True)
class MethodScore:
    """One method's return on one dataset, over its finished seeds. `_low` and `_high` are 95% bootstrap intervals."""

    dataset: str
    method: str
    score: str
    """Which policy is scored: `final` or `best-checkpoint`."""
    seeds: int
    mean: float | None
    mean_low: float | None
    mean_high: float | None
    iqm: float | None
    iqm_low: float | None
    iqm_high: float | None
    dataset_mean_return: float | None
    normalized_score: float | None
    reference: str | None
    missing_seeds: str
    eval_episodes: int
    eval_seed: int
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class AggregateScore:
    """One method's normalised score across datasets. `_low` and `_high` are 95% stratified bootstrap intervals."""

    method: str
    datasets: int
    all_have_references: bool
    iqm: float
    iqm_low: float | None
    iqm_high: float | None
    mean: float
    mean_low: float | None
    mean_high: float | None
    median: float
    median_low: float | None
    median_high: float | None
    optimality_gap: float
    optimality_gap_low: float | None
    optimality_gap_high: float | None


def method_score(results: Results, cell: Cell) -> MethodScore:
    returns = cell.scores()
    reference = cell.task.reference
    mean: tuple = (None, None, None)
    iqm = mean
    if len(returns):
        mean = estimate(statistics.mean, [returns])
        iqm = estimate(statistics.interquartile_mean, [returns])
    return MethodScore(
        dataset=cell.task.label,
        method=cell.method.label,
        score=results.scoring.kind,
        seeds=len(returns),
        **_with_bounds("mean", mean),
        **_with_bounds("iqm", iqm),
        dataset_mean_return=cell.task.data_return,
        normalized_score=reference.score(mean[0]) if reference and len(returns) else None,
        reference=reference.reference if reference else None,
        missing_seeds=", ".join(results.missing_seeds(cell)),
        eval_episodes=cell.task.episodes,
        eval_seed=cell.task.eval_seed,
        fingerprint=cell.task.dataset.fingerprint,
    )


def _with_bounds(name: str, values: tuple) -> dict:
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


class Aggregates:
    """Only methods with a score on every dataset have one, since leaving out a hard dataset would flatter a method."""

    def __init__(self, results: Results) -> None:
        self.tasks = [task for task in results.scored_tasks() if task.scale]
        self.all_have_references = all(task.reference for task in self.tasks)
        self.scores: dict[Method, list[np.ndarray]] = {}
        self.notes: list[str] = []
        if not are_separate_datasets(self.tasks):
            self.notes.append("There is no aggregate, since one dataset is here more than once.")
        elif self.tasks:
            self._collect(results)
        self.spans_datasets = bool(self.scores) and len(self.tasks) > 1
        self.estimates: dict[str, dict[Method, Estimate]] = {
            name: {method: estimate(statistic, scores) for method, scores in self.scores.items()}
            for name, statistic in STATISTICS.items()
        }

    def _collect(self, results: Results) -> None:
        incomplete = []
        for method, returns in results.scores().items():
            scores = [task.scale.score(returns[task]) for task in self.tasks if task.scale and task in returns]
            if len(scores) == len(self.tasks):
                self.scores[method] = scores
            elif returns:
                incomplete.append(method.label)
        if incomplete:
            self.notes.append(
                f"An aggregate needs a score on every dataset, so there is none for {abbreviated(incomplete)}."
            )
        left_out = abbreviated([task.label for task in results.tasks if task not in self.tasks])
        if self.scores and left_out:
            self.notes.append(f"Aggregates leave out {left_out}, where there is no score or every return is equal.")

    def of(self, method: Method) -> AggregateScore:
        values: dict = {}
        for name, estimates in self.estimates.items():
            values |= _with_bounds(name.lower().replace(" ", "_"), estimates[method])
        return AggregateScore(method.label, len(self.tasks), self.all_have_references, **values)
