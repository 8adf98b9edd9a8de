"""The report's section on what learned models predict."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.figure import Figure

from offline_rl._report.blocks import Block, Chart, Heading, Text
from offline_rl._report.charts import COLOURS, GREY, MOST_PANELS, WIDTH, Legend, figure_with_legend, wrapped
from offline_rl._report.study import Study
from offline_rl._runs.predictions import Frames, Series, read_predictions

COLUMNS = 4
STYLES: Legend = {"Predicted": {"color": COLOURS[0]}, "Real": {"color": GREY, "linestyle": "--"}}


def prediction_blocks(study: Study) -> Iterator[Block]:
    shown = []
    for cell in study.cells:
        saved = ((result.run, found) for result in cell.results if (found := read_predictions(result.run)))
        shown += [(cell, *first)] if (first := next(saved, None)) else []
    if not shown:
        return
    yield Heading("What the models predict")
    yield Text(
        "Each model follows the real actions of one episode, in the units that it trains in. Dreamer sees the first "
        "six observations, and no more. EfficientZero sees one again after every unroll_steps steps."
        + (f" These are the first {MOST_PANELS} of {len(shown)} methods." if len(shown) > MOST_PANELS else "")
    )
    for cell, run, predictions in shown[:MOST_PANELS]:
        title = f"{cell.method.label} on {cell.task.label}"
        yield Heading(title, level=3)
        yield Text(f"Seed {run.settings.seed}, at update {predictions.step:,}, on {predictions.episode}.")
        if predictions.series:
            yield Chart(_series_figure(predictions.series), f"Predicted and real steps of {title}")
        for name, frames in predictions.frames.items():
            yield Chart(_frames_figure(frames), f"Predicted and real {name} of {title}")


def _series_figure(series: Mapping[str, Series]) -> Figure:
    columns, rows = min(COLUMNS, len(series)), math.ceil(len(series) / COLUMNS)
    figure = figure_with_legend(WIDTH, 2 * rows, STYLES)
    for index, (name, one) in enumerate(series.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(wrapped(name, WIDTH / columns - 0.7))
        axes.set_xlabel("Step" if index + columns >= len(series) else "")
        for values, style in zip((one.predicted, one.real), STYLES.values(), strict=True):
            axes.plot(np.arange(len(values)) + 1, np.array(values, dtype=float), **style)
    return figure


def _frames_figure(frames: Frames) -> Figure:
    figure = Figure(figsize=(WIDTH, 2.8), layout="constrained")
    grid = figure.subplots(2, len(frames.steps), squeeze=False)
    for row, label, pictures in zip(grid, STYLES, (frames.predicted, frames.real), strict=True):
        row[0].set_ylabel(label)
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, step in zip(grid[0], frames.steps, strict=True):
        axes.set_title(f"Step {step}")
    return figure
