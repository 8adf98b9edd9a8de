"""Unrounded numbers for other programs: the scores as CSV, and every run as a tidy table."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from offline_rl._report.methods import SUCCESS_RATE, RunResult, Scoring
from offline_rl._report.results import Cell, Results
from offline_rl._report.tables import Tables
from offline_rl._settings.schema import as_text


def scores_csv(tables: Tables) -> str:
    records = [dataclasses.asdict(score) for score in tables.scores]
    damaged = ", ".join(map(tables.results.name_of, tables.results.damaged))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*records[0], "damaged_runs"])
    writer.writerows(map(_not_a_formula, [*record.values(), damaged]) for record in records)
    return output.getvalue()


def _not_a_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts so."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def without_formulas(table: pa.Table) -> pa.Table:
    columns = [
        pa.array(map(_not_a_formula, column.to_pylist()), pa.string()) if column.type == pa.string() else column
        for column in table.columns
    ]
    return pa.table(columns, list(map(_not_a_formula, table.column_names)))


def tidy_file(results: Results, suffix: str) -> bytes:
    output = io.BytesIO()
    if suffix == ".csv":
        pyarrow.csv.write_csv(tidy_table(results, curves=True, escape=_not_a_formula), output)
    else:
        pyarrow.parquet.write_table(tidy_table(results, curves=True), output)
    return output.getvalue()


def tidy_table(results: Results, curves: bool, escape: Callable[[str], str] = str) -> pa.Table:
    """A row for each run or, with `curves`, for each run and logged step."""
    cell_of = {run: cell for cell in results.cells for run in cell.runs + cell.repeats}
    records = [_record(run, cell_of[run]) for run in results.runs]
    records += [{"run": str(folder), "state": "damaged", "repeat": False} for folder in results.damaged]
    names = dict.fromkeys(name for record in records for name in record)
    table = pa.table({escape(name): _column([record.get(name) for record in records], escape) for name in names})
    if not curves:
        return table

    logged = [run.curves for run in results.runs] + [{} for _ in results.damaged]
    rows: list[tuple[int, Any]] = []
    for index, by_metric in enumerate(logged):
        steps = sorted({step for curve in by_metric.values() for step in curve})
        rows += [(index, step) for step in steps] or [(index, None)]  # A run that logged nothing still gets a row.
    table = table.take([index for index, _ in rows])
    table = table.append_column("step", pa.array([step for _, step in rows], pa.int64()))
    for metric in sorted({metric for by_metric in logged for metric in by_metric}):
        values = [logged[index].get(metric, {}).get(step) for index, step in rows]
        name = f"metrics/{metric}" if metric in names else metric
        table = table.append_column(escape(name), pa.array(values, pa.float64()))
    return table


def _record(run: RunResult, cell: Cell) -> dict[str, Any]:
    final_return = run.score()
    reference = cell.task.reference
    record = {
        "run": str(run.run.path),
        "dataset": cell.task.label,
        "fingerprint": cell.task.dataset.fingerprint,
        "method": cell.method.label,
        "seed": run.settings.seed,
        "state": run.state,
        "repeat": run in cell.repeats,
        "final_return": final_return,
        "best_return": run.score(Scoring(best=True)),
        "normalized_score": reference.score(final_return) if reference and final_return is not None else None,
        "success_rate": run.score(metric=SUCCESS_RATE),
        "dataset_mean_return": cell.task.data_return,
    }
    # The method's values add what the settings lack, such as where a fine-tuned run began.
    settings = run.values | run.settings.model_dump()
    return record | {f"settings/{key}": value for key, value in settings.items()}


def _column(values: list[Any], escape: Callable[[str], str]) -> pa.Array:
    """Numbers or flags if all are. A setting that is `auto` in one run and 10 in another is text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {int}):
        return pa.array(values)
    if kinds <= {int, float}:
        return pa.array(values, pa.float64())
    return pa.array([None if value is None else escape(as_text(value)) for value in values], pa.string())
