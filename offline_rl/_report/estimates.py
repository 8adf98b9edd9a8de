"""The report's section on returns that were estimated from the data."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from offline_rl._report.blocks import Block, Chart, Heading, Table, Text
from offline_rl._report.charts import COLOURS, GREY, WIDTH, Legend, figure_with_legend, wrapped
from offline_rl._report.printing import number, rounded
from offline_rl._report.study import Study
from offline_rl._runs.estimates import (
    BETTER,
    CANNOT_TELL,
    WORSE,
    Estimate,
    Interval,
    Logger,
    conclusion,
    rank_of,
    ranked_by,
    read_estimates,
)

MOST_ROWS = 50
_COLOURS = {BETTER: COLOURS[2], WORSE: COLOURS[1], CANNOT_TELL: COLOURS[0]}


class Row(NamedTuple):
    estimate: Estimate
    method: str
    seed: int


def estimate_blocks(study: Study) -> Iterator[Block]:
    groups: dict[tuple[str, float, int | None, Interval | None], list[Row]] = collections.defaultdict(list)
    for cell in study.cells:
        for result in cell.results:
            for one in read_estimates(result.run):
                key = cell.task.label, one.discount, one.horizon, one.logger.real if one.logger else None
                groups[key].append(Row(one, cell.method.label, result.settings.seed))
    if not groups:
        if not all(task.dataset.names_environment for task in study.tasks):
            yield Text("Runs with no environment have no score. `offline-rl eval` estimates one, for this report.")
        return
    yield Heading("Estimated from the data")
    for (label, discount, horizon, _), rows in groups.items():
        yield Heading(f"{label}, {f'{horizon:,} steps, ' if horizon else ''}discount {discount}", level=3)
        yield from _ranking(rows)
    yield Text(
        "Return is undiscounted, from rollouts in a learned model. The pessimistic figure counts the worst for a "
        "rollout once it leaves the states that the log covers. Fitted Q is a second opinion, on the discounted "
        "return; ? marks a fit that is not to be trusted. Intervals are 95%, and leave out each method's own bias. "
        "Unsupported is the share of logged states "
        "where the policy takes an action that the log hardly tried."
    )


def _ranking(rows: Sequence[Row]) -> Iterator[Block]:
    intervals = ranked_by([row.estimate for row in rows])
    ranked = sorted(zip(intervals, rows, strict=True), key=lambda pair: -pair[0].value)
    first, shown = ranked[0][1].estimate, ranked[:MOST_ROWS]
    if first.logger and all(row.estimate.expected_return for row in rows):
        yield Chart(_figure(shown, first.logger), "Each policy's estimated return, beside the logging policy's")
    cells = [{"Rank": str(rank_of(interval, intervals))} | _cells(row) for interval, row in shown]
    if logger := first.logger:
        own = {"Method": "The logging policy", "Return": _text(logger.real), "Fitted Q": _text(logger.fitted_q)}
        cells.append(own | {"Verdict": "what it really earned"})
    header = [name for name in cells[0] if any(row.get(name) for row in cells)]
    numbers = [index for index, name in enumerate(header) if name not in ("Method", "Verdict")]
    yield Table(header, [[row.get(name, "") for name in header] for row in cells], numbers, summary_rows=bool(logger))
    some = f"These are the top {MOST_ROWS} of {len(rows)}." if len(rows) > MOST_ROWS else ""
    logged = "" if logger else f"The logged policy's real discounted return is {number(first.logged_return)}."
    yield Text(" ".join(filter(None, [logged, conclusion([row.estimate for row in rows]), some, *first.notes])))


def _cells(row: Row) -> dict[str, str]:
    one, weighted = row.estimate, row.estimate.reweighted
    doubts = "; ".join(text for text in one.warnings if text not in (one.reason, *one.fitted_q_warnings))
    verdict = [f"{one.verdict.capitalize()}: {one.reason}."] if one.verdict else []
    return {
        "Method": row.method,
        "Seed": str(row.seed),
        "Update": f"{one.step:,}",
        "Return": _text(one.expected_return) if one.expected_return else "",
        "Pessimistic": number(one.simulated.pessimistic) if one.simulated else "",
        "Worst tenth": number(one.simulated.bad_tail) if one.simulated else "",
        "Doubly robust (effective episodes)": (
            f"{number(weighted.doubly_robust.value)} ({rounded(weighted.effective_sample_size, 0)})" if weighted else ""
        ),
        "Fitted Q": _text(Interval(value=one.estimate, low=one.low, high=one.high))
        + " ?" * bool(one.fitted_q_warnings),
        "Unsupported": f"{rounded(100 * one.unsupported_share, 0)}%",
        "Verdict": " ".join([*verdict, *([f"Not to be trusted: {doubts}."] if doubts else [])]),
    }


def _text(one: Interval) -> str:
    return f"{number(one.value)} [{number(one.low)}, {number(one.high)}]"


def _figure(ranked: Sequence[tuple[Interval, Row]], logger: Logger) -> Figure:
    legend: Legend = {name.capitalize(): {"color": colour, "marker": "o"} for name, colour in _COLOURS.items()}
    legend["The logging policy"] = {"color": GREY, "linestyle": ":"}
    labels = [wrapped(f"{row.method}, seed {row.seed}, update {row.estimate.step:,}", WIDTH / 2) for _, row in ranked]
    figure = figure_with_legend(WIDTH, 0.8 + 0.2 * len(labels) * max(len(one.splitlines()) for one in labels), legend)
    axes = figure.add_subplot()
    axes.axvspan(logger.real.low, logger.real.high, color=GREY, alpha=0.14, linewidth=0)
    axes.axvline(logger.real.value, color=GREY, linestyle=":")
    for place, (interval, row) in enumerate(ranked):
        colour = _COLOURS[row.estimate.verdict or CANNOT_TELL]
        axes.errorbar(interval.value, place, xerr=interval.margin, color=colour, marker="o", markersize=4)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Estimated return", ylim=(len(labels) - 0.5, -0.5))
    return figure
