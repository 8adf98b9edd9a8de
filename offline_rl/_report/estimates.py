"""The report's section on returns that were estimated from the data."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from offline_rl._ope import results as estimates
from offline_rl._ope.results import BehaviourEstimate, Interval, PolicyEstimate
from offline_rl._report.blocks import Block, Chart, Heading, Table, Text, interval, number, rounded
from offline_rl._report.figures import BAND, COLOURS, GREY, PAGE_INCHES, Legend, figure_with_legend, wrapped
from offline_rl._report.results import Results

MOST_ROWS = 50
_COLOURS = {estimates.BETTER: COLOURS[2], estimates.WORSE: COLOURS[1], estimates.CANNOT_TELL: COLOURS[0]}


class Row(NamedTuple):
    estimate: PolicyEstimate
    method: str
    seed: int


def section(results: Results) -> Iterator[Block]:
    comparable: dict[tuple, list[Row]] = collections.defaultdict(list)
    for cell in results.cells:
        for run in cell.runs:
            for estimate in results.read_extra(estimates.read_estimates, run) or []:
                logged_return = estimate.logger.real if estimate.logger else None
                key = (cell.task.label, estimate.discount, estimate.horizon, logged_return)
                comparable[key].append(Row(estimate, cell.method.label, run.settings.seed))
    if not comparable:
        if not all(task.dataset.names_environment for task in results.tasks):
            yield Text("Runs with no environment have no score. `offline-rl eval` estimates one, for this report.")
        return
    yield Heading("Estimated from the data")
    for (dataset, discount, horizon, _), rows in comparable.items():
        steps = f"{horizon:,} steps, " if horizon else ""
        yield Heading(f"{dataset}, {steps}discount {discount}", level=3)
        yield from _ranking(rows)
    yield Text(
        "Return is undiscounted, from rollouts in a learned model. The pessimistic figure counts the worst for a "
        "rollout once it leaves the states that the log covers. Fitted Q is a second opinion, on the discounted "
        "return; ? marks a fit that is not to be trusted. Intervals are 95%, and leave out each method's own bias. "
        "Unsupported is the share of logged states where the policy takes an action that the log hardly tried."
    )


def _ranking(rows: Sequence[Row]) -> Iterator[Block]:
    intervals = estimates.ranked_by([row.estimate for row in rows])
    ranked = sorted(zip(intervals, rows, strict=True), key=lambda pair: -pair[0].value)[:MOST_ROWS]
    leader = ranked[0][1].estimate
    logger = leader.logger
    if logger and all(row.estimate.expected_return for row in rows):
        yield Chart(_figure(ranked, logger), "Each policy's estimated return, beside the logging policy's")

    lines = [{"Rank": str(estimates.rank_of(value, intervals))} | _cells(row) for value, row in ranked]
    sentences = [estimates.conclusion([row.estimate for row in rows])]
    if logger:
        returns = {"Return": _text(logger.real), "Fitted Q": _text(logger.fitted_q)}
        lines.append({"Method": "The logging policy", "Verdict": "what it really earned"} | returns)
    if len(rows) > MOST_ROWS:
        sentences.append(f"These are the top {MOST_ROWS} of {len(rows)}.")
    header = [name for name in lines[0] if any(line.get(name) for line in lines)]
    number_columns = [index for index, name in enumerate(header) if name not in ("Method", "Verdict")]
    cells = [[line.get(name, "") for name in header] for line in lines]
    yield Table(header, cells, number_columns, summary_rows=1 if logger else 0)
    yield Text(" ".join([*sentences, *leader.notes]).strip())


def _cells(row: Row) -> dict[str, str]:
    estimate = row.estimate
    verdict = f"{estimate.verdict.capitalize()}: {estimate.reason}." if estimate.verdict else ""
    doubts = [text for text in estimate.warnings if text != estimate.reason]
    if doubts:
        verdict += f" Not to be trusted: {'; '.join(doubts)}."
    fitted_q = _text(estimate.fitted_q)
    doubly_robust = ""
    if estimate.reweighted:
        episodes = rounded(estimate.reweighted.effective_sample_size, 0)
        doubly_robust = f"{number(estimate.reweighted.doubly_robust.value)} ({episodes})"
    return {
        "Method": row.method,
        "Seed": str(row.seed),
        "Update": f"{estimate.step:,}",
        "Return": _text(estimate.expected_return),
        "Pessimistic": number(estimate.simulated.pessimistic) if estimate.simulated else "",
        "Worst tenth": number(estimate.simulated.bad_tail) if estimate.simulated else "",
        "Doubly robust (effective episodes)": doubly_robust,
        "Fitted Q": f"{fitted_q} ?" if estimate.fitted_q_warnings else fitted_q,
        "Unsupported": f"{rounded(100 * estimate.unsupported_share, 0)}%",
        "Verdict": verdict.strip(),
    }


def _text(bounded: Interval | None) -> str:
    return interval(bounded.value, bounded.low, bounded.high) if bounded else ""


def _figure(ranked: Sequence[tuple[Interval, Row]], logger: BehaviourEstimate) -> Figure:
    legend: Legend = {name.capitalize(): {"color": colour, "marker": "o"} for name, colour in _COLOURS.items()}
    legend["The logging policy"] = {"color": GREY, "linestyle": ":"}
    names = [f"{row.method}, seed {row.seed}, update {row.estimate.step:,}" for _, row in ranked]
    labels = [wrapped(name, PAGE_INCHES / 2) for name in names]
    lines = max(len(label.splitlines()) for label in labels)
    figure = figure_with_legend(PAGE_INCHES, 0.8 + 0.2 * len(labels) * lines, legend)
    axes = figure.add_subplot(xlabel="Estimated return", ylim=(len(labels) - 0.5, -0.5))
    axes.axvspan(logger.real.low, logger.real.high, color=GREY, **BAND)
    axes.axvline(logger.real.value, color=GREY, linestyle=":")
    for place, (bounded, row) in enumerate(ranked):
        colour = _COLOURS[row.estimate.verdict or estimates.CANNOT_TELL]
        axes.errorbar(bounded.value, place, xerr=bounded.margin, color=colour, marker="o", markersize=4)
    axes.set_yticks(range(len(labels)), labels)
    return figure
