"""The figure of scores against one setting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.lists import abbreviated, grouped
from offline_rl._report import figures
from offline_rl._report.blocks import Chart
from offline_rl._report.methods import Method, differing, label_family, without
from offline_rl._report.results import Cell, Results, Scale
from offline_rl._settings.schema import as_text

COLUMNS = 3
LOG_AXIS_RATIO = 20


def ablation_charts(results: Results, key: str, normalised: bool) -> dict[str, Chart]:
    """By file name. Each dataset has a panel, and a line joins the methods that differ in nothing but this setting."""
    scored = [cell for cell in results.cells if len(cell.scores())]
    cells = [cell for cell in scored if key in cell.runs[0].values]
    if key not in differing([cell.runs[0].values for cell in cells]):
        keys = differing([cell.runs[0].values for cell in scored])
        others = f"These do: {abbreviated(keys, 10)}." if keys else f"Sweep it first, as in `submit ... {key}=a,b`."
        raise OfflineRLError(f"{key} does not differ among the runs with a score.{did_you_mean(key, keys)} {others}")
    lines = _lines(cells, key)
    if len(lines) > figures.MOST_LINES:
        raise OfflineRLError(
            f"Against {key}, these runs make {len(lines)} lines, and a figure holds {figures.MOST_LINES}. "
            "Choose some with --method."
        )
    colours = dict(zip(lines, figures.COLOURS, strict=False))
    legend = {label: {"color": colour, "marker": "o"} for label, colour in colours.items()}
    quantity = "Normalised score" if normalised else "Return"
    charts = {}
    for number, panels in enumerate(figures.in_groups(grouped(cells, lambda cell: cell.task), figures.MOST_PANELS), 1):
        columns = min(COLUMNS, len(panels))
        rows = math.ceil(len(panels) / columns)
        width = figures.PAGE_INCHES * min((columns + 1) / COLUMNS, 1)
        figure = figures.figure_with_legend(width, 2.6 * rows, legend)
        for index, panel in enumerate(panels):
            task = panel[0].task
            scale = task.scale if normalised else None
            suffix = "" if task.reference or not normalised else " (by range)" if scale else " (return)"
            axes = figure.add_subplot(rows, columns, index + 1, xlabel=key, ylabel="" if index % columns else quantity)
            axes.set_title(figures.wrapped(task.label + suffix, width / columns - 0.7))
            places = _lay_out(axes, [cell.runs[0].values[key] for cell in panel])
            for label, line in lines.items():
                points = [(places[as_text(cell.runs[0].values[key])], cell) for cell in line if cell.task is task]
                _draw(axes, sorted(points, key=lambda point: point[0]), scale, colours[label])
        charts["against" if number == 1 else f"against-{number}"] = Chart(figure, f"{quantity} against {key}")
    return charts


def _lines(cells: Sequence[Cell], key: str) -> dict[str, list[Cell]]:
    """By label. A line's methods may each have a name of their own, so it is called by its algorithm."""
    groups = grouped(cells, lambda cell: str(sorted(without([key], cell.method.recipe).items())))
    stand_ins = [Method(group[0].method.runs, [*group[0].method.tuned, key]) for group in groups]
    for family in grouped(stand_ins, lambda method: method.algorithm):
        label_family(family, family[0].algorithm)
    return {method.label: group for method, group in zip(stand_ins, groups, strict=True)}


def _lay_out(axes: Axes, values: Sequence[Any]) -> dict[str, float]:
    """Where each value lies on the horizontal axis, by its text."""
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        places = {as_text(value): float(value) for value in values}
        if min(values) > 0 and max(values) >= LOG_AXIS_RATIO * min(values):
            axes.set_xscale("log")
            axes.minorticks_off()
    else:
        places = {text: place for place, text in enumerate(dict.fromkeys(map(as_text, values)))}
    axes.set_xticks(list(places.values()), [figures.wrapped(text, 0.9) for text in places])
    return places


def _draw(axes: Axes, points: Sequence[tuple[float, Cell]], scale: Scale | None, colour: str) -> None:
    seeds = [scale.score(cell.scores()) if scale else cell.scores() for _, cell in points]
    means = [scores.mean() for scores in seeds]
    spreads = [scores.std(ddof=1) if len(scores) > 1 else np.nan for scores in seeds]
    if points:
        axes.errorbar([place for place, _ in points], means, spreads, color=colour, marker="o", capsize=3)
