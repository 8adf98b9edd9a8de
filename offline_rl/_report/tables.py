"""The tables of scores: the one that papers print, with datasets down and methods across, and the long one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, multimode
from typing import Any, Literal

import numpy as np

from offline_rl._core.lists import abbreviated
from offline_rl._report.blocks import NOTHING, Table, Value, as_precise_as, interval, number, rounded
from offline_rl._report.evaluations import evaluation_tables
from offline_rl._report.methods import SUCCESS_RATE, Method
from offline_rl._report.references import RANGE_MEANING, Published, PublishedScore
from offline_rl._report.results import Results, Task
from offline_rl._report.scores import STATISTICS, Aggregates, method_score
from offline_rl._report.statistics import (
    FEWEST_SEEDS,
    RESAMPLES,
    SIGNIFICANCE,
    Estimate,
    among_the_best,
    estimate,
    mean,
)

Unit = Literal["auto", "return", "normalized"]
Spread = Literal["std", "interval"]
Row = list[str | Value]
Grid = Mapping[Method, Mapping[Task, np.ndarray]]
MOST_COLUMNS = 8


class Tables:
    def __init__(self, results: Results, published: Published, unit: Unit, spread: Spread) -> None:
        self.results = results
        self.aggregates = Aggregates(results)
        cells = [cell for task in results.tasks for cell in results.ranked(task)]
        self.scores = [method_score(results, cell) for cell in cells]
        self._published = published.comparable
        self._spread = spread
        self._scored = results.scored_tasks()
        self._unreferenced = [task for task in self._scored if not task.reference]
        self.normalised = unit == "normalized" or (unit == "auto" and bool(self._scored) and not self._unreferenced)
        self._format: Callable[[float], str] = rounded if self.normalised else number

        self.paper = self._paper_table()
        self.success = self._success_table()
        self.long = self._long_table([cell.scores(SUCCESS_RATE) for cell in cells])
        self.not_comparable = _not_comparable_table(published.others)
        self.evaluations = evaluation_tables(results)

    @property
    def has_scores(self) -> bool:
        return bool(self._scored)

    def alone(self, long: bool) -> list[Table]:
        """For the formats that hold nothing but tables."""
        first = [self.long] if long else [self.paper, self.success]
        return [table for table in (*first, *self.evaluations.values(), self.not_comparable) if table]

    def _paper_table(self) -> Table:
        grid = {
            method: {task: self._in_unit(task, returns[task]) for task in returns if self._can_show(task)}
            for method, returns in self.results.scores().items()
        }
        rows: list[Row] = []
        for task in self.results.tasks:
            name = f"{task.label} †" if self.normalised and task in self._unreferenced else task.label
            theirs = [self._published_value(task, scores.get(task)) for scores in self._published.values()]
            rows.append([name, *self._values(grid, task, self._format), *theirs])
        summary = [self._summary("Mean"), self._summary("IQM")] if self.aggregates.spans_datasets else []
        header = ["Dataset", *(method.label for method in grid), *self._published]
        return _laid_out(header, rows + summary, len(summary), " ".join(self._caption(grid)))

    def _success_table(self) -> Table | None:
        grid = {
            method: {task: 100 * rates[task] for task in rates}
            for method, rates in self.results.scores(SUCCESS_RATE).items()
        }
        tasks = self.results.scored_tasks(SUCCESS_RATE)
        rows: list[Row] = [[task.label, *self._values(grid, task, rounded)] for task in tasks]
        caption = " ".join([self._opening("Success rate, in percent of episodes,", grid), *self._about_bold(grid)])
        return _laid_out(["Dataset", *(method.label for method in grid)], rows, 0, caption) if rows else None

    def _long_table(self, success_rates: Sequence[np.ndarray]) -> Table:
        scores = self.scores
        columns = {
            "Dataset": [score.dataset for score in scores],
            "Method": [score.method for score in scores],
            "Seeds": [str(score.seeds) for score in scores],
            f"Mean {self.results.scoring.kind} return": [
                interval(score.mean, score.mean_low, score.mean_high) for score in scores
            ],
            "IQM": [interval(score.iqm, score.iqm_low, score.iqm_high) for score in scores],
            "Data's mean": [number(score.dataset_mean_return) for score in scores],
        }
        if any(score.normalized_score is not None for score in scores):
            columns["Normalised"] = [number(score.normalized_score) for score in scores]
        if self.success:
            columns["Success rate"] = [
                f"{rounded(100 * rates.mean())}%" if len(rates) else NOTHING for rates in success_rates
            ]
        number_columns = range(2, len(columns))
        if any(score.missing_seeds for score in scores):
            columns["Missing seeds"] = [abbreviated(score.missing_seeds.split(", ")) for score in scores]
        policy = f"its {self.results.scoring.policy}"
        if self.results.scoring.best:
            policy = "its best checkpoint, picked on the same episodes that score it, which flatters it"
        caption = (
            f"A run's score is the mean undiscounted return of {policy}. Only finished runs count. IQM is the "
            f"interquartile mean. Brackets are 95% bootstrap intervals over seeds ({RESAMPLES:,} resamples); they "
            "run narrow below about ten seeds, and one seed gives none."
        )
        return Table(list(columns), list(zip(*columns.values(), strict=True)), number_columns, caption=caption)

    def _can_show(self, task: Task) -> bool:
        return bool(task.scale) or not self.normalised

    def _in_unit(self, task: Task, returns: Any) -> Any:
        return task.scale.score(returns) if self.normalised and task.scale else returns

    def _values(self, grid: Grid, task: Task, format_mean: Callable[[float], str]) -> Row:
        seeds = {method: grid[method][task] for method in grid if task in grid[method]}
        is_best = among_the_best(mean, [[scores] for scores in seeds.values()])
        usual_count = _usual_seed_count(grid)
        values = {}
        for (method, scores), bold in zip(seeds.items(), is_best, strict=True):
            text = format_mean(float(scores.mean()))
            if self._spread == "interval":
                spread = _brackets(text, estimate(mean, [scores]))
            else:
                spread = _plus_or_minus(text, scores.std(ddof=1) if len(scores) > 1 else None)
            if len(scores) != usual_count:
                spread += f" (n={len(scores)})"
            values[method] = Value(text, spread.strip(), bold)
        return [values.get(method, NOTHING) for method in grid]

    def _published_value(self, task: Task, score: PublishedScore | None) -> str | Value:
        if not (score and self._can_show(task)):
            return NOTHING
        value = self._in_unit(task, score.mean)
        std = None if score.std is None else self._in_unit(task, score.mean + score.std) - value
        text = self._format(value)
        return Value(text, _plus_or_minus(text, std), italic=True)

    def _summary(self, name: str) -> Row:
        aggregates = self.aggregates
        is_best = among_the_best(STATISTICS[name], list(aggregates.scores.values()))
        values = {}
        for (method, aggregate), bold in zip(aggregates.estimates[name].items(), is_best, strict=True):
            text = rounded(aggregate.value)
            values[method] = Value(text, _brackets(text, aggregate), bold)
        label = name if self.normalised else f"{name}, normalised"
        row: Row = [label if aggregates.all_have_references else f"{label} †"]
        row += [values.get(method, NOTHING) for method in self.results.methods]
        for theirs in self._published.values():
            scores = [task.scale.score(theirs[task].mean) for task in aggregates.tasks if task.scale and task in theirs]
            # An IQM needs every seed's score, which a published mean does not give.
            is_known = name == "Mean" and len(scores) == len(aggregates.tasks)
            row.append(Value(rounded(fmean(scores)), italic=True) if is_known else NOTHING)
        return row

    def _caption(self, grid: Grid) -> Iterator[str]:
        if not self._scored:
            yield "No run has finished with an evaluation in an environment, so there are no scores."
            return
        yield self._opening("Normalised score" if self.normalised else "Return", grid)
        if self.aggregates.spans_datasets:
            has_intervals = any(aggregate.low is not None for aggregate in self.aggregates.estimates["Mean"].values())
            ending = ", with 95% stratified bootstrap intervals." if has_intervals else "."
            yield f"The mean and interquartile mean (IQM) are over {len(self.aggregates.tasks)} datasets{ending}"
        yield from self.aggregates.notes
        yield from self._about_bold(grid)
        yield from self._about_scales()
        for method in grid:
            if method.tuned:
                yield f"{method.label} is tuned for each dataset ({', '.join(method.tuned)})."
        if self._published:
            yield (
                "Published scores (italic, ± standard deviation) are on the same data, but with their authors' "
                "settings, simulator and evaluation; they are not tested against ours."
            )

    def _opening(self, quantity: str, grid: Grid) -> str:
        policy = self.results.scoring.policy
        counts = set(_seed_counts(grid))
        if counts <= {1}:
            return f"{quantity} of the {policy}, from one seed."
        spread = "± standard deviation" if self._spread == "std" else "and 95% bootstrap interval"
        usual_count = _usual_seed_count(grid)
        seeds = f"{usual_count} seeds" if usual_count > 1 else "1 seed"
        ending = ", unless n says otherwise." if len(counts) > 1 else "."
        return f"{quantity} of the {policy}: mean {spread} over {seeds}{ending}"

    def _about_bold(self, grid: Grid) -> Iterator[str]:
        rows = [[len(grid[method][task]) for method in grid if task in grid[method]] for task in self.results.tasks]
        has_enough = [min(counts) >= FEWEST_SEEDS for counts in rows if len(counts) > 1]
        if any(has_enough):
            test = f"a permutation test cannot tell from it (p > {SIGNIFICANCE})"
            yield f"Bold marks the best method, and those that {test}."
        if not all(has_enough):
            yield f"No best is marked where a method has fewer than {FEWEST_SEEDS} seeds."

    def _about_scales(self) -> Iterator[str]:
        lacking = abbreviated([task.label for task in self._unreferenced], 3)
        if len(self._unreferenced) == len(self._scored) > 1:
            lacking = "any dataset"
        if not (self.normalised or self.aggregates.spans_datasets):
            if lacking:
                yield f"There are no reference returns for {lacking}."
            return
        sources = list(dict.fromkeys(str(task.reference.reference) for task in self._scored if task.reference))
        # "D4RL's reference scores for hopper" and "... for walker2d" are one source.
        stems = {source.partition(" for ")[0] for source in sources}
        if len(sources) > 1 and len(stems) == 1:
            sources = list(stems)
        if sources:
            yield f"Scores are normalised by {abbreviated(sources)}."
        if lacking:
            yield f"† There are no reference returns for {lacking}. Instead, {RANGE_MEANING}."


def protocol(task: Task) -> str:
    """How a dataset's runs were scored."""
    text = f"{task.label} (content {task.dataset.fingerprint[:12]}):"
    environment = task.dataset.scoring_environment
    if not (task.episodes and environment):
        return f"{text} not evaluated."
    text += f" {task.episodes} episodes of {environment.get('id')}, reset seeds from {task.eval_seed}."
    if task.dataset.names_another_maze:
        maze = "that spec's maze" if task.in_another_maze else "the data's maze"
        text += f" The dataset's evaluation spec has other walls than its data; these runs were scored in {maze}."
    if task.horizon:
        steps = f"{task.horizon:,}"
        text += f" An evaluation stops at {steps} steps, so the data's mean is over the first {steps} of each episode."
    if task.scale:
        low, high, reference = task.scale
        source = f"from {reference}" if reference else "the range of returns seen, for lack of a reference"
        text += f" Normalised 0 is {number(low)} and 100 is {number(high)}, {source}."
    return text


def _not_comparable_table(reasons: Mapping[PublishedScore, str]) -> Table | None:
    labels = list(dict.fromkeys(score.label for score in reasons))
    values: dict[str, dict[str, Value]] = {}
    for score in reasons:
        text = rounded(score.mean) if score.normalised else number(score.mean)
        name = f"{score.dataset} ({'normalised' if score.normalised else 'return'})"
        values.setdefault(name, {})[score.label] = Value(text, _plus_or_minus(text, score.std), italic=True)
    rows: list[Row] = [[name, *(values[name].get(label, NOTHING) for label in labels)] for name in values]
    caption = " ".join(["These published scores cannot be compared with ours.", *dict.fromkeys(reasons.values())])
    return Table(["Dataset", *labels], rows, range(1, len(labels) + 1), caption=caption) if rows else None


def _plus_or_minus(mean_text: str, std: float | None) -> str:
    return "" if std is None else f"± {as_precise_as(mean_text, std)}"


def _brackets(mean_text: str, bounds: Estimate) -> str:
    if bounds.low is None or bounds.high is None:
        return ""
    return f"[{as_precise_as(mean_text, bounds.low)}, {as_precise_as(mean_text, bounds.high)}]"


def _seed_counts(grid: Grid) -> list[int]:
    return [len(scores) for by_task in grid.values() for scores in by_task.values()]


def _usual_seed_count(grid: Grid) -> int:
    return max(multimode(_seed_counts(grid)), default=0)


def _laid_out(header: list[str], rows: list[Row], summary_rows: int, caption: str) -> Table:
    """Many methods on few datasets would not fit across a page, so there the methods go down."""
    if len(header) - 1 <= max(MOST_COLUMNS, len(rows)):
        return Table(header, rows, range(1, len(header)), summary_rows=summary_rows, caption=caption)
    datasets, *methods = zip(header, *rows, strict=True)
    return Table(["Method", *datasets[1:]], methods, range(1, len(datasets)), caption=caption)
