"""Sorting runs into a grid of tasks and methods. Only runs that differ in nothing but their seed are pooled."""

import collections
import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offline_rl._core.errors import OfflineRLError, explained
from offline_rl._core.lists import Item, abbreviated, grouped
from offline_rl._report.methods import FINAL, RETURN, Method, RunResult, Scoring, differing, methods_of
from offline_rl._report.names import chosen_methods
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.discovery import find_run_folders
from offline_rl._runs.migrations import was_scored_in_wrong_maze
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest


class Scale(NamedTuple):
    """The returns that a normalised score maps to 0 and 100."""

    low: float
    high: float
    reference: str | None
    """Where they come from. None means that they are the range of the returns seen."""

    def score(self, returns: Any) -> Any:
        return 100 * (returns - self.low) / (self.high - self.low)


@dataclasses.dataclass(eq=False)
class Task:
    """One content of one dataset, under one evaluation protocol."""

    dataset: Manifest
    episodes: int
    eval_seed: int
    in_another_maze: bool
    data_return: float | None
    """The mean return of the data's episodes, over the steps that an evaluation takes."""
    horizon: int | None
    """That number of steps, if the data has longer episodes."""
    label: str = ""
    scale: Scale | None = None
    """None if there is no reference and every return is equal."""

    @property
    def reference(self) -> Scale | None:
        return self.scale if self.scale and self.scale.reference else None


@dataclasses.dataclass
class Cell:
    """One method on one task."""

    task: Task
    method: Method
    runs: list[RunResult]
    """One for each seed."""
    repeats: list[RunResult]
    """Runs of a seed that is already counted. Counting it twice would narrow the intervals."""
    scoring: Scoring

    def scores(self, metric: str = RETURN) -> np.ndarray:
        scores = (run.score(self.scoring, metric) for run in self.runs)
        return np.array([score for score in scores if score is not None])

    def has(self, metric: str) -> bool:
        return any(metric in run.curves for run in self.runs)


class Results:
    """Every run at or below some paths. With `methods`, only theirs count."""

    def __init__(
        self, paths: Sequence[Path], scoring: Scoring = FINAL, methods: Sequence[str] | Mapping[str, str] = ()
    ) -> None:
        self.scoring = scoring
        self.runs: list[RunResult] = []
        self.damaged: dict[Path, str] = {}
        self._further_warnings: list[str] = []
        if not paths:
            raise OfflineRLError("No folder was given. Pass a run's folder or a sweep's.")
        folders = find_run_folders(paths)
        self._root = os.path.commonpath([folder.resolve().parent for folder in folders])
        for folder in folders:
            try:
                self.runs.append(RunResult(Run.open(folder)))
            except (OfflineRLError, OSError) as error:
                self.damaged[folder] = str(explained(error))
        if not self.runs:
            raise OfflineRLError(self.damaged[folders[0]])

        self.methods = methods_of(self.runs)
        if methods:
            self.methods = chosen_methods(self.methods, methods)
            self.runs = [run for run in self.runs if any(run in method.runs for method in self.methods)]
        self.tasks: list[Task] = []
        self.cells: list[Cell] = []
        by_task = grouped(sorted(self.runs, key=_task_key), _task_key)
        for task_runs in sorted(by_task, key=lambda runs: min(run.dataset_position for run in runs)):
            self._add_task(task_runs)
        for namesakes in grouped(self.tasks, lambda task: task.dataset.dataset_id):
            _label(namesakes)
        self.repeats = [run for cell in self.cells for run in cell.repeats]
        self.dataset_ids = sorted({task.dataset.dataset_id for task in self.tasks})
        self._seeds = sorted({run.settings.seed for run in self.runs})

    def _add_task(self, runs: list[RunResult]) -> None:
        # Of several runs of one seed, the first in this order counts.
        runs.sort(key=lambda run: (run.finished, run.status.step, run.run.record.created), reverse=True)
        data = next(filter(None, (run.run.data_return for run in runs)), None)
        task = Task(
            dataset=runs[0].run.record.dataset,
            episodes=runs[0].settings.eval_episodes,
            eval_seed=runs[0].settings.eval_seed,
            in_another_maze=_scored_in_another_maze(runs[0]),
            data_return=data.mean if data else None,
            horizon=data.horizon if data else None,
        )
        self.tasks.append(task)
        for method in self.methods:
            members = [run for run in runs if run in method.runs]
            members.sort(key=lambda run: run.settings.seed)
            by_seed = grouped(members, lambda run: run.settings.seed)
            counted = [same_seed[0] for same_seed in by_seed]
            repeats = [run for same_seed in by_seed for run in same_seed[1:]]
            if counted:
                self.cells.append(Cell(task, method, counted, repeats, self.scoring))

    def name_of(self, folder: Path) -> str:
        """A run's shortest path that tells it from the others."""
        return str(folder.resolve().relative_to(self._root))

    def cells_of(self, group: Task | Method) -> list[Cell]:
        return [cell for cell in self.cells if group in (cell.task, cell.method)]

    def ranked(self, task: Task) -> list[Cell]:
        """The highest mean score first, and cells with no score last."""
        return sorted(self.cells_of(task), key=lambda cell: -cell.scores().mean() if len(cell.scores()) else math.inf)

    def scores(self, metric: str = RETURN) -> dict[Method, dict[Task, np.ndarray]]:
        """Each seed's score, for the cells that have any."""
        grid: dict[Method, dict[Task, np.ndarray]] = {method: {} for method in self.methods}
        for cell in self.cells:
            if len(cell.scores(metric)):
                grid[cell.method][cell.task] = cell.scores(metric)
        return grid

    def scored_tasks(self, metric: str = RETURN) -> list[Task]:
        return list(dict.fromkeys(cell.task for cell in self.cells if len(cell.scores(metric))))

    def missing_seeds(self, cell: Cell) -> list[str]:
        """The seeds that some run of the report has, and for which this cell has no score although it could."""
        runs = {run.settings.seed: run for run in cell.runs}
        missing = []
        for seed in self._seeds:
            run = runs.get(seed)
            if not run:
                missing.append(f"{seed} (absent)")
            elif not run.finished or (cell.task.dataset.names_environment and run.score(self.scoring) is None):
                missing.append(f"{seed} ({run.why_no_score()})")
        return missing

    def read_extra(self, read: Callable[[Run], Item], run: RunResult) -> Item | None:
        """Read a file that the run's score does not depend on. Damage to it becomes a warning."""
        try:
            return read(run.run)
        except (OfflineRLError, OSError) as error:
            self.warn(f"Part of the run {self.name_of(run.run.path)} is left out. {explained(error)}")
            return None

    def warn(self, text: str) -> None:
        self._further_warnings.append(text)

    def warnings(self) -> Iterator[str]:
        """What a reader must know before trusting the scores."""
        for folder, reason in self.damaged.items():
            yield f"The run {self.name_of(folder)} cannot be read, and is left out. {reason}"
        yield from dict.fromkeys(self._further_warnings)
        gaps = [cell for cell in self.cells if self.missing_seeds(cell)]
        if gaps:
            examples = "; ".join(
                f"{cell.method.label} on {cell.task.label} lacks {abbreviated(self.missing_seeds(cell), 3)}"
                for cell in gaps[:2]
            )
            ending = "; and more." if len(gaps) > 2 else "."
            yield f"Seeds are missing from {len(gaps)} of {len(self.cells)} scores: {examples}{ending}"
        diagnoses = {self.name_of(run.run.path): collapse_of(run.run) for run in self.runs}
        collapsed = [name for name, diagnosis in diagnoses.items() if diagnosis]
        if collapsed:
            example = f"In {collapsed[0]}, {diagnoses[collapsed[0]]}"
            yield f"Runs that have collapsed, and still count: {abbreviated(collapsed)}. {example}"
        if len(self.dataset_ids) < len(self.tasks):
            yield "Runs on one dataset ID differ in its content or in how they were evaluated. They are kept apart."
        for task in self.tasks:
            if task.in_another_maze:
                yield (
                    f"An earlier release scored the runs on {task.label} in a maze with other walls than the data's. "
                    "`offline-rl eval` scores them in the right one."
                )
            packages = differing([run.simulators for cell in self.cells_of(task) for run in cell.runs])
            if packages:
                yield f"Runs on {task.label} were scored under different versions of {abbreviated(packages)}."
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
    contents = {task.dataset.fingerprint for task in tasks}
    names = {task.dataset.dataset_id for task in tasks}
    return len(contents) == len(names) == len(tasks)


def _scored_in_another_maze(run: RunResult) -> bool:
    return was_scored_in_wrong_maze(run.run.record.dataset, run.attempts)


def _task_key(run: RunResult) -> tuple:
    dataset = run.run.record.dataset
    protocol = (run.settings.eval_episodes, run.settings.eval_seed, _scored_in_another_maze(run))
    return dataset.dataset_id, dataset.fingerprint, *protocol, json.dumps(dataset.scoring_environment, sort_keys=True)


def _label(namesakes: Sequence[Task]) -> None:
    """Add to a dataset's ID whatever tells its tasks apart."""
    traits = [
        {
            "content": task.dataset.fingerprint[:8],
            "eval_episodes": task.episodes,
            "eval_seed": task.eval_seed,
            "maze": "other" if task.in_another_maze else "data's",
        }
        for task in namesakes
    ]
    if len(set(map(str, traits))) < len(traits):
        traits = [trait | {"environment": number} for number, trait in enumerate(traits, 1)]
    for task, trait in zip(namesakes, traits, strict=True):
        details = ", ".join(f"{key}={trait[key]}" for key in differing(traits))
        task.label = f"{task.dataset.dataset_id} ({details})" if details else task.dataset.dataset_id
