"""Drawing and saving figures: curves over training, and the aggregates and performance profiles that papers print."""

import contextlib
import dataclasses
import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from offline_rl._core.console import printable
from offline_rl._core.lists import Item
from offline_rl._report.blocks import Chart
from offline_rl._report.methods import ENV_STEPS, RETURN, Method, RunResult
from offline_rl._report.results import Cell, Results, Scale
from offline_rl._report.scores import Aggregates
from offline_rl._report.statistics import performance_profile

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#7a7a00", "#444444"]
GREY = "#555555"
MOST_LINES = len(COLOURS)
MOST_PANELS = 12
MOST_POINTS = 100
PAGE_INCHES = 9.6
PHONE_INCHES = 4.8
LETTERS_AN_INCH = 12.5
BAND: dict[str, Any] = {"alpha": 0.14, "linewidth": 0}
_TICK_STEPS = [1, 2, 2.5, 5, 10]
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "figure.constrained_layout.w_pad": 0.07,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.hashsalt": "offline-rl",
    "pdf.fonttype": 42,  # Conferences refuse the default Type 3 fonts.
}
Legend = dict[str, dict[str, Any]]
"""The style of each label's line."""


class Curve(NamedTuple):
    cell: Cell
    metric: str
    colour: str
    linestyle: str = "-"


@dataclasses.dataclass
class Panel:
    title: str
    curves: Sequence[Curve]
    data_returns: Sequence[tuple[float | None, str]] = ()
    """Drawn as dotted horizontal lines, in these colours."""
    scale: Scale | None = None
    by_env_steps: bool = False


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Figures are made and saved inside this, so that a user's matplotlibrc changes nothing."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def image_bytes(figure: Figure, kind: str) -> bytes:
    """The file holds no date, so that the same runs give the same file."""
    undated: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    output = io.BytesIO()
    figure.savefig(output, format=kind, dpi=170, metadata=undated.get(kind))
    figure.set_layout_engine(None)  # Laying it out is most of the work, and holds for the next format.
    return output.getvalue()


def in_groups(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def method_colours(shown: Sequence[Method], results: Results) -> dict[Method, str]:
    """A method keeps its colour from chart to chart, if there are colours enough."""
    methods = results.methods if len(results.methods) <= MOST_LINES else shown
    colours = dict(zip(methods, COLOURS, strict=False))
    return {method: colours[method] for method in shown}


def wrapped(text: str, inches: float) -> str:
    wrapper = textwrap.TextWrapper(max(int(inches * LETTERS_AN_INCH), 8))
    wrapper.wordsep_re = re.compile(r"(\s+|(?<=[-_/=]))")  # IDs and settings have no spaces to break at.
    return wrapper.fill(printable(text))


def figure_with_legend(width: float, height: float, legend: Legend) -> Figure:
    """`height` is without the legend, which goes below."""
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    labels = [f" {wrapped(label, width - 0.8)}" for label in legend]
    columns_that_fit = int(width * LETTERS_AN_INCH) // (max(map(len, labels)) + 6)
    columns = max(min(columns_that_fit, len(labels)), 1)
    lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure = Figure(figsize=(width, height + 0.2 * lines + 0.1), layout="constrained")
    handles = [Line2D([], [], **style) for style in legend.values()]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1.2, handletextpad=0.3)
    return figure


def curves_figure(
    panels: Sequence[Panel], legend: Legend, quantity: str = "", columns: int = 3, width: float = PAGE_INCHES
) -> Figure:
    """A grid of panels. `quantity` names their vertical axes."""
    columns = 2 if len(panels) == 4 and columns == 3 else min(columns, len(panels))
    if columns == 1:
        width = min(width, PAGE_INCHES * 2 / 3)
    if any(level is not None for panel in panels for level, _ in panel.data_returns):
        legend = legend | {"Data's mean return": {"color": GREY, "linestyle": ":"}}
    rows = math.ceil(len(panels) / columns)
    figure = figure_with_legend(width, rows * min(0.68 * width / columns, 2.7) + 0.2, legend)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(wrapped(panel.title, width / columns - 0.7))
        axes.xaxis.set_major_locator(MaxNLocator(3 if columns > 3 else 5, integer=True, steps=_TICK_STEPS))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(4 if columns > 3 else 5, steps=_TICK_STEPS))
        counted = "Environment steps" if panel.by_env_steps else "Updates"
        axes.set_xlabel(counted if index + columns >= len(panels) else "")
        axes.set_ylabel(quantity if index % columns == 0 else "")
        for level, colour in panel.data_returns:
            if level is not None:
                axes.axhline(panel.scale.score(level) if panel.scale else level, color=colour, linestyle=":")
        for curve in panel.curves:
            _draw_curve(axes, curve, panel)
    return figure


def _draw_curve(axes: Axes, curve: Curve, panel: Panel) -> None:
    """Finished runs as their mean and standard deviation. Unfinished ones stay out of those, as thin lines."""

    def points(run: RunResult) -> dict[int, tuple[float, float]]:
        if panel.by_env_steps:
            return run.online_returns()
        return {step: (step, value) for step, value in run.curves[curve.metric].items()}

    def draw(runs: list[RunResult], **style: Any) -> None:
        seeds = list(map(points, runs))
        steps = sorted(set.intersection(*map(set, seeds)))
        pairs = np.array([[seed[step] for step in steps] for seed in seeds], dtype=float)
        pairs = pairs.reshape(len(seeds), len(steps), 2)  # There may be none.
        x = _thinned(pairs[..., 0].mean(axis=0))
        y = _thinned(panel.scale.score(pairs[..., 1]) if panel.scale else pairs[..., 1])
        mean = y.mean(axis=0)
        axes.plot(x, mean, color=curve.colour, linestyle=curve.linestyle, marker="o" if len(x) == 1 else None, **style)
        if len(seeds) > 1:
            std = y.std(axis=0, ddof=1)
            axes.fill_between(x, mean - std, mean + std, color=curve.colour, **BAND)

    runs = [run for run in curve.cell.runs if curve.metric in run.curves]
    for run in runs:
        if not run.finished:
            draw([run], linewidth=0.7, alpha=0.55)
    if any(run.finished for run in runs):
        draw([run for run in runs if run.finished])


def _thinned(values: np.ndarray) -> np.ndarray:
    """Neighbouring points averaged, down to `MOST_POINTS`. The last stays as it is, since it is the score."""
    count = values.shape[-1]
    if count <= MOST_POINTS:
        return values
    starts = np.linspace(0, count - 1, MOST_POINTS).astype(int)
    return np.add.reduceat(values, starts, axis=-1) / np.diff(starts, append=count)


def dataset_panels(results: Results, *metrics: str, online: bool = False) -> Iterator[tuple[Sequence[Panel], Legend]]:
    """A panel for each dataset, split into figures that are not too full. A second metric is drawn dashed."""
    cells = [cell for cell in results.cells if cell.has(metrics[0]) and (cell.has(ENV_STEPS) or not online)]
    drawn = {cell.method for cell in cells}
    for methods in in_groups([method for method in results.methods if method in drawn], MOST_LINES):
        colours = method_colours(methods, results)
        panels = []
        for task in results.tasks:
            curves = [
                Curve(cell, metric, colours[cell.method], linestyle)
                for cell in cells
                if cell.task is task and cell.method in colours
                for metric, linestyle in zip(metrics, ("-", "--"), strict=False)
            ]
            if curves:
                panels.append(Panel(task.label, curves, by_env_steps=online))
        for group in in_groups(panels, MOST_PANELS):
            yield group, _legend(colours)


def _legend(colours: dict[Method, str]) -> Legend:
    return {method.label: {"color": colour} for method, colour in colours.items()}


def learning_curves(results: Results, normalised: bool, for_phones_too: bool = False) -> dict[str, Chart]:
    """By file name. Runs that act in the environment are drawn again, against its steps."""
    offline = _return_charts(results, normalised, for_phones_too, online=False)
    return offline | _return_charts(results, normalised, for_phones_too, online=True)


def _return_charts(results: Results, normalised: bool, for_phones_too: bool, online: bool) -> dict[str, Chart]:
    quantity = "Normalised score" if normalised else "Return"
    stem, over = ("online", "environment steps") if online else ("curves", "training")
    charts = {}
    for number, (panels, legend) in enumerate(dataset_panels(results, RETURN, online=online), 1):
        description = f"{quantity} over {over} on {', '.join(panel.title for panel in panels)}"
        for panel in panels:
            task = panel.curves[0].cell.task
            panel.data_returns = [(task.data_return, GREY)]
            panel.scale = task.scale if normalised else None
            if normalised and not task.reference:
                panel.title += " (by range)" if task.scale else " (return)"
        narrow = curves_figure(panels, legend, quantity, 2, PHONE_INCHES) if for_phones_too else None
        name = stem if number == 1 else f"{stem}-{number}"
        charts[name] = Chart(curves_figure(panels, legend, quantity), description, narrow)
    return charts


def aggregate_charts(results: Results, aggregates: Aggregates) -> dict[str, Chart]:
    """By file name. There are none for one method on one dataset, where there is nothing to compare."""
    if len(aggregates.scores) < 2 and not aggregates.spans_datasets:
        return {}
    by_iqm = sorted(aggregates.scores, key=lambda method: -aggregates.estimates["IQM"][method].value)
    colours = method_colours(by_iqm[:MOST_LINES], results)
    if aggregates.all_have_references:
        unit = "Normalised score"
    elif any(task.reference for task in aggregates.tasks):
        unit = "Normalised score (by range where there is no reference)"
    else:
        unit = "Score (0 to 100: the range of returns seen)"
    intervals = _intervals_figure(aggregates, colours, unit)
    profiles = _profiles_figure(aggregates, colours, unit, intervals.get_figheight())
    return {
        "aggregates": Chart(intervals, "IQM, mean, median and optimality gap of each method, with intervals"),
        "profiles": Chart(profiles, "Performance profile of each method"),
    }


def _intervals_figure(aggregates: Aggregates, colours: dict[Method, str], unit: str) -> Figure:
    labels = [wrapped(method.label, 1.9) for method in colours]
    lines = max(label.count("\n") for label in labels) + 1
    height = 2 * len(labels) * (0.05 + 0.14 * lines) + 1.4
    figure = Figure(figsize=(PAGE_INCHES / 2, max(height, 3)), layout="constrained")
    figure.supxlabel(unit, fontsize="medium")
    grid = figure.subplots(2, 2, sharey=True, gridspec_kw={"wspace": 0.1})
    for axes, (name, estimates) in zip(grid.flat, aggregates.estimates.items(), strict=True):
        for row, (method, colour) in enumerate(colours.items()):
            value, low, high = estimates[method]
            if low is not None and high is not None:
                axes.barh(row, high - low, 0.62, low, color=colour, alpha=0.75)
            axes.vlines(value, row - 0.31, row + 0.31, color="black", linewidth=1.2)
        axes.use_sticky_edges = False
        axes.set_yticks(range(len(labels)), labels)
        axes.set(title=name, ylim=(len(labels) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=_TICK_STEPS))
        axes.tick_params(axis="y", length=0)
        axes.grid(False, axis="y")
        axes.spines["left"].set_visible(False)
    return figure


def _profiles_figure(aggregates: Aggregates, colours: dict[Method, str], unit: str, height: float) -> Figure:
    every_score = np.concatenate([scores for method in colours for scores in aggregates.scores[method]])
    thresholds = np.linspace(min(every_score.min(), 0), max(every_score.max(), 100), 201)
    figure = figure_with_legend(PAGE_INCHES / 2, min(height - 0.4, 3.6), _legend(colours))
    axes = figure.add_subplot(title="Performance profiles", xlabel=unit, ylabel="Fraction of runs above")
    for method, colour in colours.items():
        shares, bounds = performance_profile(aggregates.scores[method], thresholds)
        axes.plot(thresholds, shares, color=colour)
        if bounds is not None:
            axes.fill_between(thresholds, *bounds, color=colour, **BAND)
    axes.set(xlim=(thresholds[0], thresholds[-1]), ylim=(-0.02, 1.02))
    return figure
