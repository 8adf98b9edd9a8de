"""Reports and tidy tables of results."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import pyarrow

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.yaml_files import normal_key
from offline_rl._ope.results import conclusion
from offline_rl._report import estimates
from offline_rl._report.methods import Scoring
from offline_rl._report.references import read_published, set_scales
from offline_rl._report.render.data import tidy_table
from offline_rl._report.render.text import as_plain_text
from offline_rl._report.results import Results
from offline_rl._report.scores import AggregateScore, MethodScore
from offline_rl._report.tables import Tables
from offline_rl._report.write import Outputs, write_report
from offline_rl.api._arguments import PathLike, as_paths, optional_path

__all__ = ["AggregateScore", "MethodScore", "Report", "report", "results"]


@dataclasses.dataclass(frozen=True)
class Report:
    """What `report` worked out, and the files that it wrote."""

    files: tuple[Path, ...]
    scores: tuple[MethodScore, ...]
    aggregates: tuple[AggregateScore, ...]
    warnings: tuple[str, ...]
    """What a reader must know before trusting the scores, such as missing seeds and damaged runs."""
    text: str
    """The tables, as the command prints them."""

    def __repr__(self) -> str:
        return self.text


def report(
    *paths: PathLike | Iterable[PathLike],
    out: PathLike | Iterable[PathLike] = "report.html",
    pdf: bool = False,
    figures: PathLike | None = None,
    data: PathLike | None = None,
    best: bool = False,
    scale: Literal["auto", "return", "normalized"] = "auto",
    spread: Literal["std", "interval"] = "std",
    references: PathLike | None = None,
    published: PathLike | Iterable[PathLike] = (),
    long: bool = False,
    title: str | None = None,
    methods: str | Iterable[str] | Mapping[str, str] = (),
    last: int = 1,
    label: str | None = None,
    against: str | None = None,
) -> Report:
    """Report on the runs at or below `paths`, which may be folders, runs, sweeps or lists of them.

    `out` names files that end in .html, .pdf, .csv, .md or .tex; `out=()` writes none. `pdf` adds a PDF beside the
    first. `figures` is a folder for the figures, and `data` a .csv or .parquet file for the table of `results`.
    `best` scores each run's best checkpoint instead of its last. `references` is a CSV file of the returns that score
    0 and 100, and `published` is "corl" or CSV files of others' scores.
    `methods` are the labels of those to show, in order, or a mapping from them to display names with `$maths$`.
    `last` averages each run's last evaluations, `label` is the LaTeX table's, and `against` is a setting to plot the
    scores against. All files are written, or none.
    """
    if scale not in ("auto", "return", "normalized") or spread not in ("std", "interval"):
        raise OfflineRLError("scale must be 'auto', 'return' or 'normalized', and spread 'std' or 'interval'.")
    if not isinstance(last, int) or last < 1:
        raise OfflineRLError(f"--last counts evaluations, and cannot be {last!r}. Give a whole number from 1.")
    if best and last > 1:
        raise OfflineRLError("--best and --last are two ways to score a run. Drop one.")
    reports = as_paths(out)
    if pdf and not reports:
        raise OfflineRLError("pdf=True writes beside the first file of `out`, which is empty. Name a file there.")
    if pdf and reports[0].suffix:
        reports.append(reports[0].with_suffix(".pdf"))
    key = normal_key(against) if against else None
    reports = list(dict.fromkeys(reports))
    outputs = Outputs(reports, optional_path(figures), optional_path(data), long, title, label, key)
    shaping = {"--scale": scale != "auto" and not figures, "--spread": spread != "std", "--published": published}
    for flag, is_given in shaping.items():
        if is_given and long and not outputs.has_document:
            warn(f"{flag} shapes the table with methods across, and these outputs have only the long one.")

    folders = as_paths(*paths)
    wanted = [methods] if isinstance(methods, str) else methods
    runs = Results(folders, Scoring(best, last), wanted if isinstance(wanted, Mapping) else list(wanted))
    set_scales(runs, optional_path(references))
    sources = as_paths(published)
    tables = Tables(runs, read_published(list(map(str, sources)), runs), scale, spread)
    default_title = folders[0].resolve().name if len(folders) == 1 else "offline-rl report"
    files = write_report(tables, outputs, default_title, inputs=sources + as_paths(references or ()))
    verdicts = estimates.rankings(runs)
    warnings = tuple(runs.warnings())
    for warning in warnings:
        warn(warning)
    aggregates = tuple(map(tables.aggregates.of, tables.aggregates.scores))
    parts = []
    for ranked in verdicts:
        parts += [conclusion(ranked), *map(as_plain_text, [estimates.table(ranked), *estimates.measure_tables(ranked)])]
    if tables.has_scores or tables.evaluations or not verdicts:
        parts += map(as_plain_text, tables.alone(long))
    return Report(tuple(files), tuple(tables.scores), aggregates, warnings, "\n\n".join(parts))


def results(*paths: PathLike | Iterable[PathLike], curves: bool = False) -> pyarrow.Table:
    """The runs at or below `paths` as a tidy table: one row a run, with its method, seed, scores and settings.

    With `curves`, there is one row for each run and logged step, with a column for each metric.
    `.to_pandas()` and `polars.from_arrow` take the result.
    """
    runs = Results(as_paths(*paths))
    set_scales(runs, references=None)
    for folder, reason in runs.damaged.items():
        warn(f"{folder} cannot be read, so its row is empty. {reason}")
    return tidy_table(runs, curves)
