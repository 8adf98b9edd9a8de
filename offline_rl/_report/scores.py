"""The score tables."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from offline_rl._report.blocks import Block, Heading, Table, Text
from offline_rl._report.statistics import (
    RESAMPLES,
    Estimate,
    estimate,
    interquartile_mean,
    mean,
    probability_of_improvement,
)
from offline_rl._report.study import Cell, Method, Study, Task

MOST_COMPARED = 5
NOTHING = "n/a"


class Score(NamedTuple):
    cell: Cell
    seeds: int
    mean: Estimate | None
    iqm: Estimate | None
    missing: list[str]

    @property
    def normalised(self) -> float | None:
        reference = self.cell.task.dataset.reference
        return reference.score(self.mean.value) if reference and self.mean else None


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    size = abs(value)
    return f"{value:,.0f}" if 100 <= size < 1e9 else f"{value:.1f}" if 10 <= size < 100 else f"{value:.3g}"


def interval(found: Estimate | None, probability: bool = False) -> str:
    if found is None:
        return NOTHING
    value, low, high = (f"{part:.2f}" if probability and part is not None else number(part) for part in found)
    return value if found.low is None else f"{value} [{low}, {high}]"


class Scores:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.kind = "final" if study.choice == "final" else "best-checkpoint"
        self.rows = [self._score(cell) for task in study.tasks for cell in study.ranked(task)]

    def _score(self, cell: Cell) -> Score:
        values = cell.scores(self.study.choice)
        estimates = [estimate(statistic, [values]) if len(values) else None for statistic in (mean, interquartile_mean)]
        return Score(cell, len(values), estimates[0], estimates[1], self.study.missing_seeds(cell))

    def records(self) -> list[dict[str, Any]]:
        """Unrounded, for CSV and JSON."""
        records = []
        for row in self.rows:
            task, reference = row.cell.task, row.cell.task.dataset.reference
            record: dict[str, Any] = {"dataset": task.label, "method": row.cell.method.label, "score": self.kind}
            record["seeds"] = row.seeds
            for name, found in (("mean", row.mean), ("iqm", row.iqm)):
                record |= dict(zip((name, f"{name}_low", f"{name}_high"), found or [None] * 3, strict=True))
            records.append(record | {
                "dataset_mean_return": task.dataset.mean_return,
                "normalized_score": row.normalised,
                "reference": reference and reference.name,
                "missing_seeds": ", ".join(row.missing),
                "eval_episodes": task.episodes,
                "eval_seed": task.seed,
                "fingerprint": task.dataset.fingerprint,
            })  # fmt: skip
        return records

    def table(self) -> Table:
        columns = {
            "Dataset": [row.cell.task.label for row in self.rows],
            "Method": [row.cell.method.label for row in self.rows],
            "Seeds": [str(row.seeds) for row in self.rows],
            f"Mean {self.kind} return": [interval(row.mean) for row in self.rows],
            "IQM": [interval(row.iqm) for row in self.rows],
            "Data's mean": [number(row.cell.task.dataset.mean_return) for row in self.rows],
        }
        if any(row.normalised is not None for row in self.rows):
            columns["Normalised"] = [number(row.normalised) for row in self.rows]
        numbers = range(2, len(columns))
        if any(row.missing for row in self.rows):
            columns["Missing seeds"] = [_some(row.missing) for row in self.rows]
        return Table(list(columns), list(zip(*columns.values(), strict=True)), numbers)

    def protocol(self) -> list[str]:
        """What the table's numbers are. It goes under the table in every format that has room for it."""
        which = (
            "its last policy"
            if self.study.choice == "final"
            else "its best checkpoint, picked on the same episodes that score it, which flatters it"
        )
        lines = [
            f"A run's score is the mean undiscounted return of {which}, acting deterministically. Only finished runs "
            f"count. IQM is the interquartile mean. Brackets are 95% bootstrap intervals over seeds ({RESAMPLES:,} "
            "resamples, stratified by dataset); they run narrow below about ten seeds, and one seed gives none."
        ]
        for task in self.study.tasks:
            line = f"{task.label} (content {task.dataset.fingerprint[:12]}): "
            if task.episodes and task.environment:
                line += f"{task.episodes} episodes of {task.environment.get('id')}, reset seeds from {task.seed}."
            else:
                line += "not evaluated."
            if reference := task.dataset.reference:
                low, high = number(reference.low), number(reference.high)
                line += f" Normalised 0 is {low} and 100 is {high}, from {reference.name}."
            lines.append(line)
        return lines

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Heading(f"{self.kind.capitalize()} scores"), self.table(), *map(Text, self.protocol())]
        return blocks + self._across_datasets() + self._comparisons()

    def _by_method(self) -> dict[Method, dict[Task, np.ndarray]]:
        found: dict[Method, dict[Task, np.ndarray]] = {}
        for cell in self.study.scored(self.study.cells):
            found.setdefault(cell.method, {})[cell.task] = cell.scores(self.study.choice)
        return found

    def _across_datasets(self) -> list[Block]:
        found = self._by_method()
        tasks = [task for task in self.study.tasks if any(task in scores for scores in found.values())]
        complete = {method: scores for method, scores in found.items() if len(scores) == len(tasks)}
        if len({task.dataset.fingerprint for task in tasks}) < max(len(tasks), 2) or not complete:
            return []
        if len({task.dataset.dataset_id for task in tasks}) < len(tasks):
            return []  # One dataset under two contents or protocols is not two datasets.
        scales = [(reference.low, reference.high) for task in tasks if (reference := task.dataset.reference)]
        unit = "normalised scores"
        if len(scales) < len(tasks):
            scales = [(0, task.dataset.returns.mean) for task in tasks]
            unit = "percentages of each dataset's own mean return, since not every dataset has reference scores"
        if any(high <= low for low, high in scales):
            return []
        rows = []
        for method, scores in complete.items():
            scaled = [
                100 * (scores[task] - low) / (high - low) for task, (low, high) in zip(tasks, scales, strict=True)
            ]
            rows.append((estimate(interquartile_mean, scaled), estimate(mean, scaled), method.label))
        rows.sort(key=lambda row: -row[0].value)
        return [
            Heading("Across datasets"),
            Table(["Method", "Mean", "IQM"], [[label, interval(m), interval(iqm)] for iqm, m, label in rows], (1, 2)),
            Text(f"In {unit}. Only methods with a score on all {len(tasks)} datasets are here."),
        ]

    def _comparisons(self) -> list[Block]:
        found, rows = self._by_method(), []
        pairs: dict[frozenset[Method], tuple[Method, Method]] = {}

        def compare(first: Method, second: Method, tasks: list[Task], where: str) -> None:
            samples = ([found[method][task] for task in tasks] for method in (first, second))
            rows.append(
                [where, first.label, second.label, interval(estimate(probability_of_improvement, *samples), True)]
            )

        for task in self.study.tasks:
            leaders = [cell.method for cell in self.study.scored(self.study.ranked(task))[:MOST_COMPARED]]
            for pair in itertools.combinations(leaders, 2):
                pairs.setdefault(frozenset(pair), pair)
                compare(*pair, [task], task.label)
        for first, second in pairs.values():
            shared = [task for task in found[first] if task in found[second]]
            if len({task.dataset.dataset_id for task in shared}) == len(shared) > 1:
                compare(first, second, shared, f"all {len(shared)} that both ran on")
        if not rows:
            return []
        return [
            Heading("Does one beat another?"),
            Table(["Dataset", "A", "B", "P(A beats B)"], rows, numbers=[3]),
            Text(
                f"The probability that a run of A scores above a run of B, for the top {MOST_COMPARED} methods of each "
                "dataset. Where the interval includes 0.5, these seeds do not tell them apart."
            ),
        ]


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
