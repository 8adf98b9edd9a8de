"""The report, from top to bottom."""

import os
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl._config.resolve import resolve
from offline_rl._config.settings import OPERATIONAL, ScratchSettings, Settings, as_text
from offline_rl._report.blocks import Block, Chart, Heading, Table, Text
from offline_rl._report.charts import COLOURS, MOST_LINES, Line, losses_chart, returns_chart
from offline_rl._report.estimates import estimate_blocks
from offline_rl._report.scores import NOTHING, Scores, number
from offline_rl._report.study import RETURN, Cell, Method, Study, Task, differing
from offline_rl._runs.folder import Parent


def document(scores: Scores, title: str) -> list[Block]:
    study = scores.study
    finished = sum(result.finished for result in study.results)
    counts = f"Runs: {len(study.results)}, of which {finished} finished. Methods: {len(study.methods)}."
    return [
        Heading(title, level=1),
        Text(f"{counts} Datasets: {len({task.dataset.dataset_id for task in study.tasks})}."),
        *_warnings(study),
        *scores.blocks(),
        *estimate_blocks(study),
        *_curves(study),
        *_values(study),
        *_losses(study),
        *_settings(study),
        *_provenance(study),
    ]


def _warnings(study: Study) -> Iterator[Block]:
    if gaps := sum(bool(study.missing_seeds(cell)) for cell in study.cells):
        text = f"Seeds are missing from {gaps} of {len(study.cells)} rows. The table names them; Runs, below, says why."
        yield Text(text, warning=True)
    if len({task.dataset.dataset_id for task in study.tasks}) < len(study.tasks):
        text = "Runs on one dataset ID differ in its content or in how they were evaluated. They are kept apart."
        yield Text(text, warning=True)
    if study.repeats:
        text = f"Runs that repeat another's settings and seed are left out of every figure: {len(study.repeats)}."
        yield Text(text, warning=True)


def _lines(study: Study, cells: Sequence[Cell]) -> list[Line]:
    """A method keeps its colour from chart to chart, where there are colours enough."""
    steady = len(study.methods) <= MOST_LINES
    return [
        Line(cell.method.label, COLOURS[study.methods.index(cell.method) if steady else index], cell)
        for index, cell in enumerate(cells)
    ]


def _having(metric: str, cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if any(result.series.get(metric) for result in cell.results)]


def _curves(study: Study) -> Iterator[Block]:
    if not _having(RETURN, study.cells):
        return
    yield Heading("Learning curves")
    yield Text("A line is the mean over finished seeds, and its band their range. Thin lines are unfinished runs.")
    for task in study.tasks:
        if cells := _having(RETURN, study.ranked(task)):
            yield Heading(task.label, level=3)
        for start in range(0, len(cells), MOST_LINES):
            shown = cells[start : start + MOST_LINES]
            figure = returns_chart(_lines(study, shown), with_values=bool(_having("eval/predicted_q", shown)))
            yield Chart(figure, f"Return and predicted Q over training on {task.label}")

    compared = [cells for method in study.methods if len(cells := _having(RETURN, study.cells_of(method))) > 1]
    if compared:
        yield Heading("One method across datasets")
    if len(compared) > MOST_LINES:
        yield Text(f"The first {MOST_LINES} of {len(compared)} methods. Report on fewer runs to see the others.")
    for cells in compared[:MOST_LINES]:
        yield Heading(cells[0].method.label, level=3)
        for start in range(0, len(cells), MOST_LINES):
            lines = [Line(cell.task.label, colour, cell) for cell, colour in zip(cells[start:], COLOURS, strict=False)]
            yield Chart(returns_chart(lines, with_values=False), f"Return of {cells[0].method.label} on each dataset")


def _values(study: Study) -> Iterator[Block]:
    rows = []
    for cell in study.cells:
        pairs = [
            [result.final(f"eval/{key}") for key in ("predicted_q", "discounted_return")] for result in cell.results
        ]
        if whole := [pair for pair in pairs if None not in pair]:
            predicted, real = np.array(whole).mean(axis=0)
            rows.append([cell.task.label, cell.method.label, *map(number, (predicted, real, predicted - real))])
    if rows:
        yield Heading("Predicted and real value")
        yield Table(["Dataset", "Method", "Predicted Q", "Real discounted return", "Difference"], rows, (2, 3, 4))
        yield Text(
            "At the first state of the last evaluation's episodes, in the reward's own units (plus any reward_shift). "
            "A prediction below the real value is conservative, or has not yet looked far enough ahead; one far above "
            "it has diverged."
        )


def _losses(study: Study) -> Iterator[Block]:
    charts: list[Block] = []
    for task in study.tasks:
        for algorithm in dict.fromkeys(method.values["algorithm"] for method in study.methods):
            cells = [cell for cell in study.ranked(task) if cell.method.values["algorithm"] == algorithm]
            series = [key for cell in cells[:MOST_LINES] for result in cell.results for key in result.series]
            if metrics := [key for key in dict.fromkeys(series) if key.startswith("train/")]:
                some = f", the top {MOST_LINES} of {len(cells)} methods" if len(cells) > MOST_LINES else ""
                title = f"{algorithm} on {task.label}{some}"
                figure = losses_chart(_lines(study, cells[:MOST_LINES]), metrics)
                charts += [Heading(title, level=3), Chart(figure, f"Losses of {title}")]
    if charts:
        yield from [Heading("Losses"), *charts]


def _settings(study: Study) -> Iterator[Block]:
    yield Heading("Settings")
    every = [method.values for method in study.methods]
    keys = [key for key in differing(every) if key != "algorithm"]

    def value(method: Method, key: str) -> str:
        return as_text(method.values[key]) if key in method.values else NOTHING

    if keys and len(every) <= 4:
        rows = [[key, *(value(method, key) for method in study.methods)] for key in keys]
        yield Table(["Setting that differs", *(method.label for method in study.methods)], rows)
    elif keys:
        rows = [[m.label, " ".join(f"{key}={value(m, key)}" for key in keys if key in m.values)] for m in study.methods]
        yield Table(["Method", "Settings that differ"], rows, code=[1])
    same = {key: found for values in every for key, found in values.items() if key not in (*keys, "algorithm")}
    yield Text(f"The same in every run that has them: {', '.join(f'{k}={as_text(v)}' for k, v in same.items())}.")


def _provenance(study: Study) -> Iterator[Block]:
    yield Heading("Datasets")
    contents: dict[tuple[str, str], Task] = {(t.dataset.dataset_id, t.dataset.fingerprint): t for t in study.tasks}
    rows = [
        [name, f"{task.dataset.episodes:,}", f"{task.dataset.transitions:,}", fingerprint]
        for (name, fingerprint), task in contents.items()
    ]
    yield Table(["Dataset", "Episodes", "Transitions", "Fingerprint"], rows, numbers=(1, 2), code=[3])

    yield Heading("Runs")
    root = os.path.commonpath([result.run.path.resolve().parent for result in study.results])
    rows = []
    for result in study.results:
        state = result.state + ("" if result.finished else f" at update {result.status.step:,}")
        state += f": {result.status.reason}" if result.status.state == "failed" else ""
        state += "; a repeat, left out" if result in study.repeats else ""
        rows.append(
            [
                str(result.run.path.resolve().relative_to(root)),
                state,
                number(result.score(study.choice)),
                _command(result.settings, result.run.record.parent),
            ]
        )
    yield Table(["Run", "State", "Score", "Command that reproduces it"], rows, numbers=[2], code=[3])
    attempts = [attempt for result in study.results for attempt in result.run.attempts.read()]
    setups = {
        f"{attempt.get('device')}, threads={attempt.get('threads')}, "
        + ", ".join(f"{name} {version}" for name, version in attempt.get("versions", {}).items())
        for attempt in attempts
    }
    yield from (Text(f"Trained on {setup}.") for setup in sorted(setups))


def _command(settings: Settings, parent: Parent | None, out: str | None = None) -> str:
    earlier = resolve(settings.algorithm, parent.settings if parent else None)
    changed = [
        f"{key}={as_text(value)}"
        for key, value in settings
        if value != getattr(earlier, key) and key not in (*OPERATIONAL, "dataset", "env", "seed")
    ]
    words = ["--seed", str(settings.seed), *(["--out", out] if out else []), *changed]
    if not parent:
        flag = "--env" if isinstance(settings, ScratchSettings) else "--dataset"
        return shlex.join(["offline-rl", "train", settings.algorithm, flag, settings.source, *words])
    start = f"start-{parent.id}"
    stopped = f" # from its update {parent.step}" if parent.step != earlier.steps and not out else ""
    return (
        f"{_command(earlier, parent.parent, start)} && {shlex.join(['offline-rl', 'finetune', start, *words])}{stopped}"
    )
