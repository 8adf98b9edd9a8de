"""Sorting runs into tasks and methods. Only runs that differ in nothing but their seed are pooled."""

import collections
import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from offline_rl._config.manifest import Manifest
from offline_rl._config.settings import OPERATIONAL, as_text
from offline_rl._runs.folder import Run

Choice = Literal["final", "best"]
MOST_LABEL_KEYS = 3
RETURN = "eval/return"
_NOT_OF_THE_METHOD = {
    *OPERATIONAL,
    "seed",
    "dataset",
    "env",
    "eval_episodes",
    "eval_seed",
    "log_every",
    "keep_policies",
}


class Result:
    """One run, read once."""

    def __init__(self, run: Run) -> None:
        self.run, self.settings, self.status = run, run.settings, run.status()
        self.finished = self.status.state == "finished"
        self.series: dict[str, dict[int, float]] = collections.defaultdict(dict)
        for row in run.metrics.read():
            for key, value in row.items():
                if isinstance(value, int | float) and math.isfinite(value) and key != "step":
                    self.series[key][row["step"]] = value

    @functools.cached_property
    def state(self) -> str:
        if self.status.state == "running":
            return "running" if self.run.is_training() else "killed"
        return "waiting" if self.status.state == "new" else self.status.state

    def final(self, key: str) -> float | None:
        return self.series.get(key, {}).get(self.settings.steps) if self.finished else None

    def score(self, choice: Choice) -> float | None:
        """None unless the run finished, and was evaluated at its end."""
        final = self.final(RETURN)
        return final if choice == "final" or final is None else max(self.series[RETURN].values())


@dataclasses.dataclass(eq=False)
class Task:
    """One content of one dataset, under one evaluation protocol."""

    dataset: Manifest
    episodes: int
    seed: int
    label: str = ""

    @property
    def environment(self) -> dict[str, Any]:
        return self.dataset.scoring_environment or {}


@dataclasses.dataclass(eq=False)
class Method:
    values: dict[str, Any]
    label: str = ""


@dataclasses.dataclass
class Cell:
    task: Task
    method: Method
    results: list[Result]

    def scores(self, choice: Choice) -> np.ndarray:
        return np.array([score for result in self.results if (score := result.score(choice)) is not None])


class Study:
    def __init__(self, runs: Sequence[Run], choice: Choice) -> None:
        self.choice = choice
        self.results = [Result(run) for run in runs]
        self.repeats: list[Result] = []
        tasks: dict[str, Task] = {}
        methods: dict[str, Method] = {}
        seeds: dict[tuple[Task, Method], dict[int, Result]] = collections.defaultdict(dict)
        for result in sorted(
            self.results, key=lambda r: (r.finished, r.status.step, r.run.record.created), reverse=True
        ):
            task = Task(result.run.record.dataset, result.settings.eval_episodes, result.settings.eval_seed)
            key = [task.dataset.dataset_id, task.dataset.fingerprint, task.episodes, task.seed, task.environment]
            task = tasks.setdefault(json.dumps(key, sort_keys=True), task)
            values = _method_values(result.run)
            method = methods.setdefault(json.dumps(values), Method(values))
            # The same seed twice is the same run twice, and counting both would narrow the intervals.
            if seeds[task, method].setdefault(result.settings.seed, result) is not result:
                self.repeats.append(result)

        self.tasks = [tasks[key] for key in sorted(tasks)]
        self.methods = sorted(methods.values(), key=lambda method: list(map(_sortable, method.values.values())))
        _label_tasks(self.tasks)
        _label_methods(self.methods)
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

    def ranked(self, task: Task) -> list[Cell]:
        """Highest mean score first, then those with no score."""
        return sorted(self.cells_of(task), key=lambda c: -s.mean() if len(s := c.scores(self.choice)) else math.inf)

    def missing_seeds(self, cell: Cell) -> list[str]:
        """Seeds that some run of the report has, and for which this cell has no score though it could."""
        own = {result.settings.seed: result for result in cell.results}
        scorable = cell.task.dataset.names_environment
        return [
            f"{seed} ({'absent' if seed not in own else 'not evaluated' if own[seed].finished else own[seed].state})"
            for seed in sorted({result.settings.seed for result in self.results})
            if seed not in own or not own[seed].finished or (scorable and own[seed].score(self.choice) is None)
        ]


def differing(mappings: Sequence[dict[str, Any]]) -> list[str]:
    """Keys that take more than one value among the mappings that have them."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({as_text(mapping[key]) for mapping in mappings if key in mapping}) > 1]


def _method_values(run: Run) -> dict[str, Any]:
    """A fine-tuned run is pooled only with those whose offline starts had the same settings."""
    values, parent, prefix = run.settings.model_dump(exclude=_NOT_OF_THE_METHOD), run.record.parent, "start."
    while parent:
        values["algorithm"] += "+finetune"
        settings = parent.settings | {"steps": parent.step}
        values |= {prefix + key: settings[key] for key in settings if key not in {*_NOT_OF_THE_METHOD, "algorithm"}}
        parent, prefix = parent.parent, f"start.{prefix}"
    return values


def _sortable(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, str(value))


def _label_methods(methods: Sequence[Method]) -> None:
    for algorithm in {method.values["algorithm"] for method in methods}:
        family = [method for method in methods if method.values["algorithm"] == algorithm]
        keys = differing([method.values for method in family])
        # Past a few keys, a label that lists them all is unreadable: leave out each key's commonest value.
        usual = {key: statistics.mode(m.values[key] for m in family) for key in keys if len(keys) > MOST_LABEL_KEYS}
        for method in family:
            shown = [key for key in keys if key not in usual or method.values[key] != usual[key]]
            method.label = " ".join([algorithm, *(f"{key}={as_text(method.values[key])}" for key in shown)])


def _label_tasks(tasks: Sequence[Task]) -> None:
    for dataset_id in {task.dataset.dataset_id for task in tasks}:
        family = [task for task in tasks if task.dataset.dataset_id == dataset_id]
        traits = [
            {"content": t.dataset.fingerprint[:8], "eval_episodes": t.episodes, "eval_seed": t.seed} for t in family
        ]
        if len({str(trait) for trait in traits}) < len(traits):
            traits = [trait | {"environment": number} for number, trait in enumerate(traits, 1)]
        for task, trait in zip(family, traits, strict=True):
            details = ", ".join(f"{key}={trait[key]}" for key in differing(traits))
            task.label = f"{dataset_id} ({details})" if details else dataset_id
