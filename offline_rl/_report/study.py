"""Sorting runs into a grid of tasks and methods. Only runs that differ in nothing but their seed are pooled."""

import collections
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._report.methods import Method, differing, methods_of
from offline_rl._report.printing import some
from offline_rl._report.result import RETURN, Choice, Result
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.discovery import find_runs
from offline_rl._schema.manifest import Manifest


@dataclasses.dataclass(eq=False)
class Task:
    """One content of one dataset, under one evaluation protocol."""

    dataset: Manifest
    episodes: int
    seed: int
    in_another_maze: bool
    data_return: float | None = None
    """The mean return of the data's episodes, over the steps that an evaluation takes."""
    horizon: int | None = None
    """That number of steps, if the data has longer episodes."""
    label: str = ""

    @property
    def environment(self) -> dict[str, Any]:
        return self.dataset.scoring_environment or {}


@dataclasses.dataclass
class Cell:
    task: Task
    method: Method
    results: list[Result]

    def scores(self, choice: Choice, metric: str = RETURN) -> np.ndarray:
        return np.array([score for result in self.results if (score := result.score(choice, metric)) is not None])


class Study:
    def __init__(self, paths: Sequence[Path], choice: Choice) -> None:
        self.choice = choice
        self.results, self.unreadable = _read(paths)
        self.methods = methods_of(self.results)
        self.repeats: list[Result] = []
        self.places: dict[Result, tuple[Task, Method]] = {}
        method_of = {result: method for method in self.methods for result in method.results}
        tasks: dict[str, Task] = {}
        seeds: dict[tuple[Task, Method], dict[int, Result]] = collections.defaultdict(dict)
        for result in sorted(
            self.results, key=lambda r: (r.finished, r.status.step, r.run.record.created), reverse=True
        ):
            protocol = result.settings.eval_episodes, result.settings.eval_seed, result.scored_in_another_maze
            task = Task(result.run.record.dataset, *protocol)
            key = [task.dataset.dataset_id, task.dataset.fingerprint, *protocol, task.environment]
            task = tasks.setdefault(json.dumps(key, sort_keys=True), task)
            if task.horizon is None and (data := result.run.data_return):
                task.data_return, task.horizon = data.mean, data.horizon
            self.places[result] = task, method_of[result]
            # The same seed twice is the same run twice, and counting both would narrow the intervals.
            if seeds[self.places[result]].setdefault(result.settings.seed, result) is not result:
                self.repeats.append(result)

        self.tasks = [tasks[key] for key in sorted(tasks)]
        _label_tasks(self.tasks)
        self.cells = [
            Cell(task, method, [result for _, result in sorted(seeds[task, method].items())])
            for task in self.tasks
            for method in self.methods
            if (task, method) in seeds
        ]

    def cells_of(self, group: Task | Method) -> list[Cell]:
        return [cell for cell in self.cells if group in (cell.task, cell.method)]

    def scored(self, cells: Iterable[Cell]) -> list[Cell]:
        return [cell for cell in cells if len(cell.scores(self.choice))]

    def scores(self, metric: str = RETURN) -> dict[Method, dict[Task, np.ndarray]]:
        """Each seed's, where there are any."""
        found: dict[Method, dict[Task, np.ndarray]] = {method: {} for method in self.methods}
        for cell in self.cells:
            if len(scores := cell.scores(self.choice, metric)):
                found[cell.method][cell.task] = scores
        return found

    def ranked(self, task: Task) -> list[Cell]:
        """Highest mean score first, then those with no score."""
        return sorted(self.cells_of(task), key=lambda c: -s.mean() if len(s := c.scores(self.choice)) else math.inf)

    def missing_seeds(self, cell: Cell) -> list[str]:
        """Seeds that some run of the report has, and for which this cell has no score though it could."""
        own = {result.settings.seed: result for result in cell.results}
        scorable = cell.task.dataset.names_environment
        return [
            f"{seed} ({own[seed].why_no_score if seed in own else 'absent'})"
            for seed in sorted({result.settings.seed for result in self.results})
            if seed not in own or not own[seed].finished or (scorable and own[seed].score(self.choice) is None)
        ]

    def warnings(self) -> Iterator[str]:
        """What a reader must know before trusting the scores."""
        if gaps := [cell for cell in self.cells if self.missing_seeds(cell)]:
            named = [f"{c.method.label} on {c.task.label} lacks {some(self.missing_seeds(c), 3)}" for c in gaps[:2]]
            yield f"Seeds are missing from {len(gaps)} of {len(self.cells)} scores: {'; '.join(named)}" + (
                "; and more." if len(gaps) > 2 else "."
            )
        if collapsed := {r.run.path.name: found for r in self.results if (found := collapse_of(r.run))}:
            first, text = next(iter(collapsed.items()))
            yield f"Runs that have collapsed, and still count: {some(list(collapsed))}. In {first}, {text}"
        if self.unreadable:
            yield f"Runs that cannot be read are left out: {some(self.unreadable)}."
        if len({task.dataset.dataset_id for task in self.tasks}) < len(self.tasks):
            yield "Runs on one dataset ID differ in its content or in how they were evaluated. They are kept apart."
        if wrong := [task.label for task in self.tasks if task.in_another_maze]:
            yield (
                f"An earlier release scored the runs on {some(wrong)} in a maze with other walls than the data's. "
                "`offline-rl eval` scores them in the right one."
            )
        for task in self.tasks:
            versions = [result.simulators for cell in self.cells_of(task) for result in cell.results]
            if packages := differing(versions):
                yield f"Runs on {task.label} were scored under different versions of {some(packages)}."
        for name, count in collections.Counter(method.name for method in self.methods).items():
            if name and count > 1:
                yield f"Runs named {name} differ in more than what was tuned. They are kept apart, as {count} methods."
        if self.repeats:
            yield (
                f"Runs that repeat another's settings and seed are left out: {len(self.repeats)}. "
                "The newest finished one counts."
            )


def are_separate_datasets(tasks: Sequence[Task]) -> bool:
    """One dataset under two names, contents or protocols is not two datasets."""
    return len({t.dataset.fingerprint for t in tasks}) == len({t.dataset.dataset_id for t in tasks}) == len(tasks)


def _read(paths: Sequence[Path]) -> tuple[list[Result], list[str]]:
    """A damaged run among others is passed over, with a warning."""
    results, faults = [], {}
    for run in find_runs(paths):
        try:
            results.append(Result(run))
        except OfflineRLError as error:
            faults[run.path] = error
    if not results:
        raise next(iter(faults.values()), OfflineRLError("None of the runs can be read. Mend the faults named above."))
    for path, fault in faults.items():
        warn(f"Passing over {path}: {fault}")
    return results, [path.name for path in faults]


def _label_tasks(tasks: Sequence[Task]) -> None:
    for dataset_id in {task.dataset.dataset_id for task in tasks}:
        family = [task for task in tasks if task.dataset.dataset_id == dataset_id]
        traits = [
            {"content": t.dataset.fingerprint[:8], "eval_episodes": t.episodes, "eval_seed": t.seed}
            | {"maze": "other" if t.in_another_maze else "data's"}
            for t in family
        ]
        if len({str(trait) for trait in traits}) < len(traits):
            traits = [trait | {"environment": number} for number, trait in enumerate(traits, 1)]
        for task, trait in zip(family, traits, strict=True):
            details = ", ".join(f"{key}={trait[key]}" for key in differing(traits))
            task.label = f"{dataset_id} ({details})" if details else dataset_id
