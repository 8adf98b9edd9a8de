"""Drawing and saving figures, and curves over training with bands over seeds."""

import contextlib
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
from offline_rl._report.methods import Method
from offline_rl._report.scales import Scale
from offline_rl._report.study import Cell

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#7a7a00", "#444444"]
GREY = "#555555"
MOST_LINES = len(COLOURS)
MOST_PANELS = 12
MOST_POINTS = 100
WIDTH = 9.6
LETTERS_AN_INCH = 12.5
STYLE: Any = {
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


class Curve(NamedTuple):
    cell: Cell
    metric: str
    colour: str
    linestyle: str = "-"


class Panel(NamedTuple):
    title: str
    curves: Sequence[Curve]
    levels: Sequence[tuple[float, str]] = ()
    """Dotted horizontal lines, with their colours."""
    scale: Scale | None = None


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Figures are made and saved inside this, so that a user's matplotlibrc changes nothing."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def saved(figure: Figure, kind: str) -> bytes:
    """With no date in it, so that the same runs give the same file."""
    undated: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    figure.savefig(output := io.BytesIO(), format=kind, dpi=170, metadata=undated.get(kind))
    figure.set_layout_engine(None)  # Laying it out is most of the work, and holds for the next format.
    return output.getvalue()


def colours_of(shown: Sequence[Method], every: Sequence[Method]) -> dict[Method, str]:
    """A method keeps its colour from chart to chart, where there are colours enough."""
    return dict(zip(every if len(every) <= MOST_LINES else shown, COLOURS, strict=False))


def wrapped(text: str, inches: float) -> str:
    wrapper = textwrap.TextWrapper(max(int(inches * LETTERS_AN_INCH), 8))
    wrapper.wordsep_re = re.compile(r"(\s+|(?<=[-_/=]))")  # IDs and settings have no spaces to break at.
    return wrapper.fill(printable(text))


def figure_with_legend(width: float, height: float, legend: Legend) -> Figure:
    """`height` is without the legend, which goes below."""
    labels = [wrapped(label, width - 0.8) for label in legend]
    columns = max(min(int(width * LETTERS_AN_INCH) // (max(map(len, labels)) + 7), len(labels)), 1)
    lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure = Figure(figsize=(width, height + 0.2 * lines + 0.1), layout="constrained")
    handles = [Line2D([], [], **style) for style in legend.values()]
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    spaced = [f" {label}" for label in labels]
    figure.legend(handles, spaced, loc="outside lower center", ncols=columns, columnspacing=1.2, handletextpad=0.3)
    return figure


def curves_figure(
    panels: Sequence[Panel], legend: Legend, quantity: str = "", columns: int = 3, width: float = WIDTH
) -> Figure:
    """A grid of panels. `quantity` names their vertical axes."""
    columns = 2 if len(panels) == 4 and columns == 3 else min(columns, len(panels))
    width = min(width, WIDTH * 2 / 3) if columns == 1 else width
    rows = math.ceil(len(panels) / columns)
    figure = figure_with_legend(width, rows * min(0.68 * width / columns, 2.7) + 0.2, legend)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(wrapped(panel.title, width / columns - 0.7))
        axes.xaxis.set_major_locator(MaxNLocator(3 if columns > 3 else 5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(4 if columns > 3 else 5, steps=[1, 2, 2.5, 5, 10]))
        if index + columns >= len(panels):
            axes.set_xlabel("Updates")
        if index % columns == 0:
            axes.set_ylabel(quantity)
        for level, colour in panel.levels:
            axes.axhline(panel.scale.score(level) if panel.scale else level, color=colour, linestyle=":")
        for curve in panel.curves:
            _draw(axes, curve, panel.scale)
    return figure


def having(metric: str, cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if any(result.series.get(metric) for result in cell.results)]


def in_groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _draw(axes: Axes, curve: Curve, scale: Scale | None) -> None:
    """Finished runs as their mean and standard deviation. Unfinished ones stay out of it, as thin lines."""
    results = [result for result in curve.cell.results if result.series.get(curve.metric)]
    finished = [result.series[curve.metric] for result in results if result.finished]
    lines = [([result.series[curve.metric]], 0.7, 0.55) for result in results if not result.finished]
    for group, width, alpha in [*lines, (finished, 1.5, 1)] if finished else lines:
        steps = sorted(set.intersection(*map(set, group)))
        values = np.array([[series[step] for step in steps] for series in group], dtype=float)
        x, y = _thinned(np.array([steps], dtype=float))[0], _thinned(scale.score(values) if scale else values)
        mean, marker = y.mean(axis=0), "o" if len(x) == 1 else None
        axes.plot(x, mean, color=curve.colour, linewidth=width, alpha=alpha, linestyle=curve.linestyle, marker=marker)
        if len(group) > 1:
            std = y.std(axis=0, ddof=1)
            axes.fill_between(x, mean - std, mean + std, color=curve.colour, alpha=0.14, linewidth=0)


def _thinned(values: np.ndarray) -> np.ndarray:
    """Neighbouring points averaged, down to `MOST_POINTS`. The last stays as it is, since it is the score."""
    if (count := values.shape[1]) <= MOST_POINTS:
        return values
    starts = np.linspace(0, count - 1, MOST_POINTS).astype(int)
    return np.add.reduceat(values, starts, axis=1) / np.diff(starts, append=count)
