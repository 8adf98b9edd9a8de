"""The report from top to bottom, and its sections on scores and on how training went."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from offline_rl._core.lists import grouped
from offline_rl._report import ablation, estimates, figures, provenance
from offline_rl._report.blocks import Block, Chart, Heading, SideBySide, Table, Text, number
from offline_rl._report.figures import COLOURS, GREY, MOST_LINES, MOST_PANELS, PAGE_INCHES, Curve, Legend, Panel
from offline_rl._report.methods import RETURN, SUCCESS_RATE, Method
from offline_rl._report.references import RANGE_MEANING
from offline_rl._report.results import Cell, Results, Task, are_separate_datasets
from offline_rl._report.statistics import FEWEST_SEEDS, estimate, has_enough_seeds, probability_of_improvement
from offline_rl._report.tables import Tables, protocol
from offline_rl._runs.predictions import Frames, Series, read_predictions

MOST_COMPARED = 5
MOST_METRICS = 20
PREDICTED_Q = "eval/predicted_q"
DISCOUNTED_RETURN = "eval/discounted_return"
_DASHED = {"color": GREY, "linestyle": "--"}
_PREDICTED_AND_REAL: Legend = {"Predicted": {"color": COLOURS[0]}, "Real": _DASHED}


def document(tables: Tables, title: str, against: str | None = None) -> list[Block]:
    results = tables.results
    body = [
        *estimates.section(results),
        Heading(f"{results.scoring.kind.capitalize()} scores"),
        tables.paper,
        *_aggregates(tables),
        *_ablation(tables, against),
        *_learning_curves(tables),
        *_further_tables(tables),
        *provenance.tuned_settings(results),
        *comparisons(results),
        Heading("Scores in full"),
        tables.long,
        *(Text(protocol(task)) for task in results.tasks),
        *_methods_across_datasets(results),
        *_values(results),
        *_predictions(results),
        *_losses(results),
        *provenance.settings(results),
        *provenance.datasets(results),
        *provenance.runs(results),
        *provenance.commands(results),
    ]
    # The warnings are gathered last, since a section may meet a damaged file.
    warnings = [Text(warning, warning=True) for warning in results.warnings()]
    return [Heading(title, level=1), Text(_counts(results)), *warnings, *body]


def _counts(results: Results) -> str:
    finished = sum(run.finished for run in results.runs)
    extended = sum(bool(run.run.extensions) for run in results.runs)
    text = f"Runs: {len(results.runs)}, of which {finished} finished."
    text += f" Methods: {len(results.methods)}. Datasets: {len(results.dataset_ids)}."
    if extended:
        text += f" Runs that were extended past their first length: {extended}."
    return text


def _aggregates(tables: Tables) -> Iterator[Block]:
    aggregates = tables.aggregates
    charts = figures.aggregate_charts(tables.results, aggregates)
    if not charts:
        return
    yield Heading("Across datasets" if aggregates.spans_datasets else "Across seeds")
    yield SideBySide(list(charts.values()))
    text = (
        "Bars and bands are 95% stratified bootstrap intervals, which run narrow below about ten seeds; one seed gives "
        "none. The optimality gap is the mean shortfall from 100, so lower is better."
    )
    if len(aggregates.scores) > MOST_LINES:
        text += f" These are the top {MOST_LINES} of {len(aggregates.scores)} methods, by IQM."
    if not aggregates.all_have_references and not aggregates.spans_datasets:
        text += f" With no reference returns, {RANGE_MEANING}."
    yield Text(text)


def _ablation(tables: Tables, key: str | None) -> Iterator[Block]:
    if key:
        yield Heading(f"Scores against {key}")
        yield from ablation.ablation_charts(tables.results, key, tables.normalised).values()
        yield Text("A point is the mean over finished seeds, and its bar one standard deviation.")


def _learning_curves(tables: Tables) -> Iterator[Block]:
    charts = figures.learning_curves(tables.results, tables.normalised, for_phones_too=True)
    if not charts:
        return
    yield Heading("Learning curves")
    yield from charts.values()
    text = "A line is the mean over finished seeds, and its band one standard deviation."
    if not all(run.finished for run in tables.results.runs):
        text += " Thin lines are unfinished runs."
    horizons = [f"{task.horizon:,} on {task.label}" for task in tables.results.tasks if task.horizon]
    if horizons:
        text += f" The data's mean return is over as many steps as an evaluation takes: {', '.join(horizons)}."
    yield Text(text)


def _further_tables(tables: Tables) -> Iterator[Block]:
    if tables.success:
        yield Heading("Success rates")
        yield tables.success
        for panels, legend in figures.dataset_panels(tables.results, SUCCESS_RATE):
            yield Chart(figures.curves_figure(panels, legend, "Success rate"), "Success rate over training")
    for name, table in tables.evaluations.items():
        yield Heading(f"Evaluation: {name}")
        yield table
    if tables.not_comparable:
        yield Heading("Published, but not comparable")
        yield tables.not_comparable


def comparisons(results: Results) -> Iterator[Block]:
    """The probability that one method beats another: over the datasets that they share, and then on each."""
    scores = results.scores()
    on_each = []
    for task in results.tasks:
        leaders = [cell.method for cell in results.ranked(task) if task in scores[cell.method]][:MOST_COMPARED]
        on_each += [(first, second, [task]) for first, second in itertools.combinations(leaders, 2)]
    if not on_each:
        return

    def samples(first: Method, second: Method, tasks: list[Task]) -> list[list[np.ndarray]]:
        return [[scores[method][task] for task in tasks] for method in (first, second)]

    compared = {(first, second) for first, second, _ in on_each}
    on_shared = []
    for first, second in itertools.combinations(results.methods, 2):
        shared = [task for task in scores[first] if task in scores[second]]
        if compared & {(first, second), (second, first)} and len(shared) > 1 and are_separate_datasets(shared):
            first_leads = probability_of_improvement(*samples(first, second, shared)) >= 0.5
            on_shared.append((first, second, shared) if first_leads else (second, first, shared))

    yield Heading("Probability of improvement")
    yield Text(
        f"The probability that a run of A scores above a run of B, for the top {MOST_COMPARED} methods of each "
        "dataset, with a 95% bootstrap interval. Where the interval includes 0.5, these seeds do not tell them apart. "
        f"None is given where either has fewer than {FEWEST_SEEDS} seeds."
    )
    for pairs in (on_shared, on_each):
        rows = []
        for first, second, tasks in pairs:
            where = tasks[0].label if len(tasks) == 1 else f"all {len(tasks)} shared"
            if has_enough_seeds(*samples(first, second, tasks)):
                rows.append([where, first.label, second.label, _probability(*samples(first, second, tasks))])
        if rows:
            yield Table(["Dataset", "A", "B", "P(A beats B)"], rows, number_columns=[3])


def _probability(first: list[np.ndarray], second: list[np.ndarray]) -> str:
    value, low, high = estimate(probability_of_improvement, first, second)
    if value == 1:  # Every resample agrees, so the bootstrap would claim certainty.
        return f"won all {sum(len(a) * len(b) for a, b in zip(first, second, strict=True)):,} pairs"
    return f"{value:.2f}" if low == high else f"{value:.2f} [{low:.2f}, {high:.2f}]"


def _methods_across_datasets(results: Results) -> Iterator[Block]:
    cells_of = {method: [cell for cell in results.cells_of(method) if cell.has(RETURN)] for method in results.methods}
    methods = [method for method, cells in cells_of.items() if len(cells) > 1]
    if not methods:
        return
    yield Heading("One method across datasets")
    if len(methods) > MOST_PANELS:
        yield Text(f"The first {MOST_PANELS} of {len(methods)} methods. Report on fewer runs to see the others.")
    drawn = {cell.task for method in methods[:MOST_PANELS] for cell in cells_of[method]}
    for tasks in figures.in_groups([task for task in results.tasks if task in drawn], MOST_LINES):
        colours = dict(zip(tasks, COLOURS, strict=False))
        panels = []
        for method in methods[:MOST_PANELS]:
            curves = [Curve(cell, RETURN, colours[cell.task]) for cell in cells_of[method] if cell.task in colours]
            if curves:
                data_returns = [(curve.cell.task.data_return, curve.colour) for curve in curves]
                panels.append(Panel(method.label, curves, data_returns))
        legend: Legend = {task.label: {"color": colour} for task, colour in colours.items()}
        yield Chart(figures.curves_figure(panels, legend, "Return"), "Return of each method on each dataset")


def _values(results: Results) -> Iterator[Block]:
    if not any(cell.has(PREDICTED_Q) for cell in results.cells):
        return
    yield Heading("Predicted and real value")
    yield Text(
        "At the first state of each evaluation episode, in the reward's own units (plus any reward_shift). A "
        "prediction below the real value is conservative, or has not yet looked far enough ahead; one far above it "
        "has diverged."
    )
    styles: Legend = {"Predicted Q": {"color": GREY}, "Real discounted return": _DASHED}
    for panels, legend in figures.dataset_panels(results, PREDICTED_Q, DISCOUNTED_RETURN):
        yield Chart(figures.curves_figure(panels, legend | styles, "Value"), "Predicted Q and real discounted return")
    rows = []
    for cell in results.cells:
        pairs = [
            [run.score(results.scoring, metric) for metric in (PREDICTED_Q, DISCOUNTED_RETURN)] for run in cell.runs
        ]
        complete = [pair for pair in pairs if None not in pair]
        if complete:
            predicted, real = np.array(complete).mean(axis=0)
            rows.append([cell.task.label, cell.method.label, number(predicted), number(real), number(predicted - real)])
    if rows:
        yield Table(["Dataset", "Method", "Predicted Q", "Real discounted return", "Difference"], rows, (2, 3, 4))


def _predictions(results: Results) -> Iterator[Block]:
    examples = []
    for cell in results.cells:
        for run in cell.runs:
            predictions = results.read_extra(read_predictions, run)
            if predictions:
                examples.append((cell, run, predictions))
                break
    if not examples:
        return
    yield Heading("What the models predict")
    yield Text(
        "Each model follows the real actions of one episode, in the units that it trains in. Dreamer sees the first "
        "six observations, and no more. EfficientZero sees one again after every unroll_steps steps."
    )
    if len(examples) > MOST_PANELS:
        yield Text(f"These are the first {MOST_PANELS} of {len(examples)} methods.")
    for cell, run, predictions in examples[:MOST_PANELS]:
        title = f"{cell.method.label} on {cell.task.label}"
        yield Heading(title, level=3)
        yield Text(f"Seed {run.settings.seed}, at update {predictions.step:,}, on {predictions.episode}.")
        if predictions.series:
            yield Chart(_series_figure(predictions.series), f"Predicted and real steps of {title}")
        for name, frames in predictions.frames.items():
            yield Chart(_frames_figure(frames), f"Predicted and real {name} of {title}")


def _series_figure(by_name: Mapping[str, Series]) -> Figure:
    columns = min(4, len(by_name))
    rows = math.ceil(len(by_name) / columns)
    figure = figures.figure_with_legend(PAGE_INCHES, 2 * rows, _PREDICTED_AND_REAL)
    for index, (name, series) in enumerate(by_name.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(figures.wrapped(name, PAGE_INCHES / columns - 0.7))
        axes.set_xlabel("Step" if index + columns >= len(by_name) else "")
        for values, style in zip((series.predicted, series.real), _PREDICTED_AND_REAL.values(), strict=True):
            axes.plot(np.arange(len(values)) + 1, np.array(values, dtype=float), **style)
    return figure


def _frames_figure(frames: Frames) -> Figure:
    figure = Figure(figsize=(PAGE_INCHES, 2.8), layout="constrained")
    grid = figure.subplots(2, len(frames.steps), squeeze=False)
    for row, label, pictures in zip(grid, _PREDICTED_AND_REAL, (frames.predicted, frames.real), strict=True):
        row[0].set_ylabel(label)
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, step in zip(grid[0], frames.steps, strict=True):
        axes.set_title(f"Step {step}")
    return figure


def _losses(results: Results) -> Iterator[Block]:
    """Each algorithm's methods on each dataset, or each method's datasets, whichever takes fewer charts."""
    blocks: list[Block] = []
    for methods in grouped(results.methods, lambda method: method.algorithm):
        tasks = list(dict.fromkeys(cell.task for cell in results.cells if cell.method in methods))
        if len(methods) < len(tasks):
            for method in methods:
                for cells in figures.in_groups(results.cells_of(method), MOST_LINES):
                    blocks += _loss_charts(method.label, cells, [cell.task.label for cell in cells], COLOURS)
            continue
        for task in tasks:
            cells = [cell for cell in results.ranked(task) if cell.method in methods]
            title = f"{methods[0].algorithm} on {task.label}"
            if len(cells) > MOST_LINES:
                title += f", the top {MOST_LINES} of {len(cells)} methods"
            colours = figures.method_colours([cell.method for cell in cells[:MOST_LINES]], results)
            labels = [method.label for method in colours]
            blocks += _loss_charts(title, cells[:MOST_LINES], labels, list(colours.values()))
    if blocks:
        yield Heading("Losses")
        yield from blocks


def _loss_charts(title: str, cells: Sequence[Cell], labels: list[str], colours: list[str]) -> Iterator[Block]:
    """A panel for every metric that the algorithm logged in training."""
    linestyles = {"train": "-", "validation": "--"}
    logged = [metric.partition("/") for cell in cells for run in cell.runs for metric in run.curves]
    panels = []
    for name in dict.fromkeys(name for phase, _, name in logged if phase in linestyles):
        curves = [
            Curve(cell, f"{phase}/{name}", colour, linestyle)
            for cell, colour in zip(cells, colours, strict=False)
            for phase, linestyle in linestyles.items()
        ]
        panels.append(Panel(name, curves))
    legend: Legend = {label: {"color": colour} for label, colour in zip(labels, colours, strict=False)}
    if any(phase == "validation" for phase, _, _ in logged):
        legend["On held-out episodes"] = _DASHED
    if panels:
        yield Heading(title, level=3)
    for group in figures.in_groups(panels, MOST_METRICS):
        yield Chart(figures.curves_figure(group, legend, columns=4), f"Losses of {title}")
