"""The report, from top to bottom."""

from collections.abc import Iterator

from offline_rl._report import diagnostics, provenance
from offline_rl._report.blocks import Block, Heading, SideBySide, Text
from offline_rl._report.charts import MOST_LINES
from offline_rl._report.comparisons import comparison_blocks
from offline_rl._report.estimates import estimate_blocks
from offline_rl._report.figures import aggregate_figures, curve_figures
from offline_rl._report.findings import Findings
from offline_rl._report.predictions import prediction_blocks
from offline_rl._report.scales import RANGE_MEANING


def document(findings: Findings) -> list[Block]:
    study = findings.study
    finished = sum(result.finished for result in study.results)
    counts = f"Runs: {len(study.results)}, of which {finished} finished. Methods: {len(study.methods)}."
    extended = sum(bool(result.run.extensions) for result in study.results)
    return [
        Heading(findings.title, level=1),
        Text(
            f"{counts} Datasets: {len({task.dataset.dataset_id for task in study.tasks})}."
            + (f" Runs that were extended past their first length: {extended}." if extended else "")
        ),
        *(Text(warning, warning=True) for warning in findings.warnings),
        Heading(f"{findings.scores.kind.capitalize()} scores"),
        findings.paper_table,
        *_aggregates(findings),
        *_curves(findings),
        *_further_tables(findings),
        *provenance.tuned_settings(study),
        *comparison_blocks(study),
        Heading("Scores in full"),
        findings.scores.table(),
        *map(Text, findings.scores.protocol()),
        *estimate_blocks(study),
        *diagnostics.methods_across_datasets(study),
        *diagnostics.values(study),
        *prediction_blocks(study),
        *diagnostics.losses(study),
        *provenance.settings(study),
        *provenance.datasets(study),
        *provenance.runs(study),
    ]


def _aggregates(findings: Findings) -> Iterator[Block]:
    aggregates = findings.aggregates
    if not (charts := aggregate_figures(findings)):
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


def _curves(findings: Findings) -> Iterator[Block]:
    if not (charts := curve_figures(findings, narrow_too=True)):
        return
    yield Heading("Learning curves")
    yield from charts.values()
    text = "A line is the mean over finished seeds, and its band one standard deviation."
    if not all(result.finished for result in findings.study.results):
        text += " Thin lines are unfinished runs."
    if cut := [f"{task.horizon:,} on {task.label}" for task in findings.study.tasks if task.horizon]:
        text += f" The data's mean return is over as many steps as an evaluation takes: {', '.join(cut)}."
    yield Text(text)


def _further_tables(findings: Findings) -> Iterator[Block]:
    if findings.success_table:
        yield Heading("Success rates")
        yield findings.success_table
        yield from diagnostics.success_curves(findings.study)
    if findings.not_comparable:
        yield Heading("Published, but not comparable")
        yield findings.not_comparable
