"""The report's section on verdicts, which were reached from the data alone."""

import collections
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from offline_rl._ope import results as estimates
from offline_rl._ope.results import PolicyEstimate
from offline_rl._report.blocks import Block, Chart, Heading, Table, Text, number
from offline_rl._report.figures import COLOURS, GREY, PAGE_INCHES, Legend, figure_with_legend, wrapped
from offline_rl._report.results import Results

MOST_ROWS = 50
_COLOURS = {
    estimates.BETTER: COLOURS[2],
    estimates.WORSE: COLOURS[1],
    estimates.CANNOT_TELL: COLOURS[0],
    estimates.BREAKS_LIMIT: COLOURS[3],
}
Ranked = Sequence[tuple[str, PolicyEstimate]]
"""Each policy's name and estimate, best first."""


def rankings(results: Results) -> list[Ranked]:
    """One for each dataset, as it was when it judged."""
    comparable = collections.defaultdict(list)
    for cell in results.cells:
        for run in cell.runs:
            for estimate in results.read_extra(estimates.read_estimates, run) or []:
                name = f"{cell.method.label} (seed {run.settings.seed}, update {estimate.step:,})"
                if estimate.dataset != run.run.record.dataset.dataset_id:
                    name += f" from {cell.task.label}"
                comparable[estimate.dataset, estimate.logger].append((name, estimate))
    return [sorted(rows, key=lambda row: estimates.ranking_key(row[1])) for rows in comparable.values()]


def section(results: Results) -> Iterator[Block]:
    found = rankings(results)
    if not found:
        if not all(task.dataset.names_environment for task in results.tasks):
            yield Text("Runs with no environment have no score. `offline-rl eval` gives verdicts, for this report.")
        return
    yield Heading("Verdicts from the data")
    for ranked in found:
        yield Heading(ranked[0][1].dataset, level=3)
        yield Text(estimates.conclusion(ranked))
        yield table(ranked)
        yield from measure_tables(ranked)
        if any(estimate.gain for _, estimate in ranked):
            yield Chart(_figure(ranked[:MOST_ROWS]), "Each policy's estimated gain over the logging policy")


def table(ranked: Ranked) -> Table:
    best = ranked[0][1]
    rows = []
    for name, estimate in ranked[:MOST_ROWS]:
        rows.append([name, estimate.verdict.capitalize(), estimates.gain_text(estimate.gain), estimate.reason])
    caption = [
        f"On {best.dataset}, the logging policy earned {number(best.logger.real.value)} an episode.",
        *best.notes,
    ]
    if len(ranked) > MOST_ROWS:
        caption.append(f"These are the top {MOST_ROWS} of {len(ranked)}.")
    return Table(["Policy", "Verdict", "Gain [95%]", "Why"], rows, number_columns=[2], caption=" ".join(caption))


def measure_tables(ranked: Ranked) -> Iterator[Table]:
    """One, if the dataset has measures."""
    measures = ranked[0][1].measures
    if measures:
        header, *rows = estimates.measure_rows(ranked[:MOST_ROWS])
        caption = " ".join(f"{one.name} is {one.formula}." for one in measures if one.name != one.formula)
        yield Table(header, rows, number_columns=range(1, len(measures) + 1), caption=caption)


def _figure(ranked: Ranked) -> Figure:
    """An interval with no bound runs off the edge, as a dashed line."""
    verdicts = dict.fromkeys(estimate.verdict for _, estimate in ranked)
    legend: Legend = {name.capitalize(): {"color": _COLOURS[name], "marker": "o"} for name in verdicts}
    legend["No bound"] = {"color": GREY, "linestyle": "--"}
    shown = [(name, estimate.gain, _COLOURS[estimate.verdict]) for name, estimate in ranked if estimate.gain]
    labels = [wrapped(name, PAGE_INCHES / 2) for name, _, _ in shown]
    lines = max(len(label.splitlines()) for label in labels)
    figure = figure_with_legend(PAGE_INCHES, 0.8 + 0.2 * len(labels) * lines, legend)
    axes = figure.add_subplot(xlabel="Gain over the logging policy", ylim=(len(labels) - 0.5, -0.5))
    axes.axvline(0, color=GREY, linestyle=":")
    for place, (_, gain, colour) in enumerate(shown):
        ends = [gain.value if end is None else end for end in (gain.low, gain.value, gain.high)]
        axes.plot(ends, [place] * 3, color=colour, marker="o", markersize=4, markevery=[1])
    edges = axes.set_xlim(axes.get_xlim())
    for place, (_, gain, colour) in enumerate(shown):
        for end, edge in zip((gain.low, gain.high), edges, strict=True):
            if end is None:
                axes.plot([gain.value, edge], [place] * 2, color=colour, linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    return figure
