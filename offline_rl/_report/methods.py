"""Reading one run, and sorting runs into labelled methods.

A method is an algorithm with its settings. Its values may differ between datasets in two ways only: a study tuned them
there, or the preset `auto` chose them.
"""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.lists import grouped
from offline_rl._runs.methods import read_method
from offline_rl._runs.run import Run
from offline_rl._settings.schema import as_text

RETURN = "eval/return"
ENV_STEPS = "env_steps"
SUCCESS_RATE = "eval/success_rate"
MOST_LABEL_KEYS = 3


class Scoring(NamedTuple):
    """Which evaluations make a run's score: the one with the best return, or else the mean of the `last` ones."""

    best: bool = False
    last: int = 1

    @property
    def kind(self) -> str:
        if self.best:
            return "best-checkpoint"
        return "final" if self.last == 1 else f"last-{self.last}"

    @property
    def policy(self) -> str:
        if self.best:
            return "best checkpoint, picked on the episodes that score it"
        return "last policy" if self.last == 1 else f"last {self.last} evaluations, averaged"


FINAL: Scoring = Scoring()


class RunResult:
    """What a report needs of one run, read once."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.settings = run.settings
        self.status = run.status()
        self.finished = self.status.state == "finished"
        self.attempts = run.attempts.read()
        self.simulators: dict[str, str] = self.attempts[-1].get("simulators", {}) if self.attempts else {}

        named = read_method(run)
        # What the user asked for: a value that the preset `auto` chose reads "auto".
        self.recipe = run.method_values()
        if run.record.legacy_preprocessing:
            self.recipe["preprocessing"] = "0.1.0"
        # What the run trained with.
        chosen = self.settings.model_dump(include=set(run.record.automatic) & set(self.recipe))
        self.values = self.recipe | chosen
        self.method_name = named.name if named else None
        self.method_position = named.position if named and named.position is not None else math.inf
        self.dataset_position = named.dataset_position if named and named.dataset_position is not None else math.inf
        self.tuned = [key for key in named.tuned if key in self.recipe and key != "algorithm"] if named else []

        rows = run.metrics.read()
        if rows and rows[-1]["step"] == self.settings.steps and not self.status.updated:
            raise OfflineRLError(f"{run.path} has no readable status.json. `offline-rl resume` writes it again.")
        self.was_evaluated = any(RETURN in row and row["step"] == self.settings.steps for row in rows)
        self.curves: dict[str, dict[int, float]] = {}
        for row in rows:
            for metric, value in row.items():
                if metric != "step" and isinstance(value, int | float) and math.isfinite(value):
                    self.curves.setdefault(metric, {})[row["step"]] = value

        self.state: str = "waiting" if self.status.state == "new" else self.status.state
        if self.state == "running" and not run.is_training():
            self.state = "killed"

    def score(self, scoring: Scoring = FINAL, metric: str = RETURN) -> float | None:
        """None unless the run finished."""
        returns = self.curves.get(RETURN, {})
        if not self.finished or self.settings.steps not in returns:
            return None
        if len(returns) < scoring.last:
            raise OfflineRLError(
                f"--last {scoring.last} needs as many evaluations, and {self.run.path} has {len(returns)}. Lower it."
            )
        steps = [max(returns, key=returns.__getitem__)] if scoring.best else sorted(returns)[-scoring.last :]
        values = self.curves.get(metric, {})
        return statistics.mean(values[step] for step in steps) if values.keys() >= set(steps) else None

    def online_returns(self) -> dict[int, tuple[float, float]]:
        """By update, the environment steps so far and the return. A fine-tuned run starts at its offline score."""
        parent = self.run.record.parent
        start = {0: (0.0, parent.mean_return)} if parent and parent.mean_return is not None else {}
        steps = self.curves.get(ENV_STEPS, {})
        returns = self.curves.get(RETURN, {})
        return start | {update: (steps[update], returns[update]) for update in returns if update in steps}

    def why_no_score(self) -> str:
        if not self.finished:
            return self.state
        return "return not finite" if self.was_evaluated else "not evaluated"


@dataclasses.dataclass(eq=False)
class Method:
    runs: list[RunResult]
    tuned: list[str]
    """The settings whose values a study gave for single datasets."""
    label: str = ""

    @property
    def name(self) -> str | None:
        """The name that a study gave it."""
        return self.runs[0].method_name

    @property
    def recipe(self) -> dict[str, Any]:
        return self.runs[0].recipe | dict.fromkeys(self.tuned, "tuned")

    @property
    def algorithm(self) -> str:
        return self.runs[0].recipe["algorithm"]

    @property
    def title(self) -> str:
        suffix = " (auto)" if self.recipe.get("preset") == "auto" else ""
        return self.name or self.algorithm + suffix


def methods_of(runs: Sequence[RunResult]) -> list[Method]:
    for same_recipe in grouped(runs, lambda run: (run.method_name, _as_key(run.recipe))):
        _expose_other_choices(same_recipe)
    methods = [method for namesakes in grouped(runs, lambda run: run.method_name) for method in _split(namesakes)]
    methods.sort(key=_order)
    for namesakes in grouped(methods, lambda method: (method.title, method.name)):
        families = grouped(namesakes, lambda method: method.algorithm)
        for family in families:
            suffix = f" algorithm={family[0].algorithm}" if len(families) > 1 else ""
            label_family(family, family[0].title + suffix)
    uses: collections.Counter[str] = collections.Counter()
    for method in sorted(methods, key=lambda method: not method.name):
        uses[method.label] += 1
        if uses[method.label] > 1:
            method.label += f" ({uses[method.label]})" if method.name else " (unnamed)"
    return methods


def _as_key(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys that take more than one value among the mappings that have them."""
    texts = collections.defaultdict(set)
    for mapping in mappings:
        for key, value in mapping.items():
            texts[key].add(as_text(value))
    return [key for key in texts if len(texts[key]) > 1]


def without(keys: Collection[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _expose_other_choices(runs: Sequence[RunResult]) -> None:
    """If `auto` chose two values on the same data, as two releases may, the runs are not seeds of one method."""
    for same_data in grouped(runs, lambda run: run.run.record.dataset.fingerprint):
        for key in differing([run.values for run in same_data]):
            for run in runs:
                run.recipe[key] = run.values[key]


def _split(runs: list[RunResult]) -> Iterator[Method]:
    """The methods among runs of one name."""
    tuned = sorted({key for run in runs for key in run.tuned})
    groups = grouped(runs, lambda run: _as_key(without(tuned, run.recipe)))
    if len(groups) > 1:
        for group in groups:
            yield from _split(group)
    elif _differ_only_as_tuned(runs):
        yield Method(runs, tuned)
    else:
        for group in grouped(runs, lambda run: _as_key(run.recipe)):
            yield Method(group, [])


def _differ_only_as_tuned(runs: Sequence[RunResult]) -> bool:
    """Whether each dataset has one set of values, and the datasets that did not tune a setting agree on it."""
    for same_dataset in grouped(runs, lambda run: run.run.record.dataset.dataset_id):
        if differing([run.recipe for run in same_dataset]):
            return False
    return not differing([without(run.tuned, run.recipe) for run in runs])


def _order(method: Method) -> list[tuple[float, str]]:
    """As in the study, and else by title and then by settings, with numbers in numerical order."""
    values = [min(run.method_position for run in method.runs), method.title.casefold(), *method.recipe.values()]
    return [(value, "") if isinstance(value, int | float) else (math.inf, str(value)) for value in values]


def label_family(family: Sequence[Method], title: str) -> None:
    """Name the settings that differ among methods of one title and algorithm."""
    recipes = [{key: as_text(value) for key, value in method.recipe.items()} for method in family]
    all_keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    keys = [key for key in all_keys if len({recipe.get(key) for recipe in recipes}) > 1]
    commonest = {}
    if len(keys) > MOST_LABEL_KEYS:  # A label that listed them all would be unreadable.
        commonest = {key: statistics.mode(recipe.get(key) for recipe in recipes) for key in keys}
    for method, recipe in zip(family, recipes, strict=True):
        shown = {key: recipe[key] for key in keys if key in recipe and recipe[key] != commonest.get(key)}
        if "code" in shown:
            shown["code"] = shown["code"][:8]
        method.label = " ".join([title, *(f"{key}={text}" for key, text in shown.items())])
