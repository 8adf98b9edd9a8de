"""Curves over training, with bands over seeds."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from offline_rl._report.study import RETURN, Cell

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#7a7a00", "#444444"]
MOST_LINES = len(COLOURS)
MOST_POINTS = 200
WIDTH = 9.6
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.hashsalt": "offline-rl",
}


class Line(NamedTuple):
    label: str
    colour: str
    cell: Cell


def styled() -> Any:
    """Figures are made and saved inside this, so that a user's matplotlibrc changes nothing."""
    return matplotlib.style.context(["default", STYLE])


def returns_chart(lines: Sequence[Line], with_values: bool) -> Figure:
    """Returns, and beside them, if asked, what the critics predicted and what the policy got."""
    keys = [(line.label, {"color": line.colour}) for line in lines]
    datasets = {line.cell.task: line.colour for line in lines if line.cell.task.dataset.episodes}
    if datasets:
        keys.append(("the data's mean return", {"color": "#555555", "linestyle": ":"}))
    figure, panels = _figure(2 if with_values else 1, columns=2 if with_values else 1, height=3.1, keys=keys)
    panels[0].set_title("Return")
    for task, colour in datasets.items():
        panels[0].axhline(task.dataset.returns.mean, color=colour if len(datasets) > 1 else "#555555", linestyle=":")
    for line in lines:
        _draw(panels[0], line, RETURN)
        if with_values:
            _draw(panels[1], line, "eval/predicted_q")
            _draw(panels[1], line, "eval/discounted_return", linestyle="--")
    if with_values:
        panels[1].set_title("Predicted Q (solid) and real discounted return (dashed)")
    return figure


def losses_chart(lines: Sequence[Line], metrics: Sequence[str]) -> Figure:
    keys = [(line.label, {"color": line.colour}) for line in lines]
    if any(result.series.get("validation/action_error") for line in lines for result in line.cell.results):
        keys.append(("on held-out episodes", {"color": "#555555", "linestyle": "--"}))
    figure, panels = _figure(len(metrics), columns=4, height=1.8, keys=keys)
    for panel, metric in zip(panels, metrics, strict=True):
        panel.set_title(metric.removeprefix("train/"))
        for line in lines:
            _draw(panel, line, metric)
            _draw(panel, line, metric.replace("train/", "validation/"), linestyle="--")
    return figure


def _figure(count: int, columns: int, height: float, keys: list[tuple[str, Any]]) -> tuple[Figure, list[Axes]]:
    labels = [textwrap.fill(label, 130) for label, _ in keys]
    key_columns = max(min(130 // (max(map(len, labels)) + 8), len(labels)), 1)
    key_rows = math.ceil(len(labels) / key_columns) + sum(label.count("\n") for label in labels)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, rows * height + 0.2 * key_rows + 0.1), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for index, panel in enumerate(panels):
        panel.xaxis.set_major_locator(MaxNLocator(3 if columns > 2 else 6, integer=True))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.yaxis.set_major_locator(MaxNLocator(4 if columns > 2 else 6))
        if index + columns >= count:
            panel.set_xlabel("updates")
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    handles = [Line2D([], [], **style) for _, style in keys]
    figure.legend(handles, [f" {label}" for label in labels], loc="outside lower left", ncols=key_columns)
    return figure, panels


def _draw(panel: Axes, line: Line, metric: str, linestyle: str = "-") -> None:
    """Finished runs as their mean and range. Unfinished ones stay out of it, as thin lines of their own."""
    results = [result for result in line.cell.results if result.series.get(metric)]
    finished = [result.series[metric] for result in results if result.finished]
    curves = [([result.series[metric]], 0.7, 0.55) for result in results if not result.finished]
    for group, width, alpha in [*curves, (finished, 1.6, 1)] if finished else curves:
        steps = sorted(set.intersection(*map(set, group)))
        values = np.array([[series[step] for step in steps] for series in group])
        x, y = _thinned(np.array([steps], dtype=float))[0], _thinned(values)
        marker = "o" if len(x) == 1 else None
        panel.plot(
            x, y.mean(axis=0), color=line.colour, linewidth=width, alpha=alpha, linestyle=linestyle, marker=marker
        )
        if len(group) > 1:
            panel.fill_between(x, y.min(axis=0), y.max(axis=0), color=line.colour, alpha=0.13, linewidth=0)


def _thinned(values: np.ndarray) -> np.ndarray:
    """Neighbouring points averaged, down to `MOST_POINTS`."""
    if values.shape[1] <= MOST_POINTS:
        return values
    return np.stack([block.mean(axis=1) for block in np.array_split(values, MOST_POINTS, axis=1)], axis=1)
