"""Every run's settings, scores and curves as one tidy table."""

import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from offline_rl._core.errors import OfflineRLError
from offline_rl._report.result import SUCCESS_RATE, Result
from offline_rl._report.scales import Scale, scales_of
from offline_rl._report.study import Study, Task
from offline_rl._report.table_formats import not_a_formula
from offline_rl._settings.schema import as_text


def read_results(paths: Sequence[Path], curves: bool) -> pa.Table:
    if not paths:
        raise OfflineRLError("No folder was given. Pass a run's folder or a sweep's.")
    study = Study(paths, "final")
    return tidy_table(study, scales_of(study, None), curves)


def tidy_table(study: Study, scales: Mapping[Task, Scale], curves: bool, text: Callable[[str], str] = str) -> pa.Table:
    """`text` is applied to every piece of text."""
    records = [_record(study, scales, result) for result in study.results]
    names = dict.fromkeys(name for record in records for name in record)
    runs = pa.table({text(name): _column([record.get(name) for record in records], text) for name in names})
    if not curves:
        return runs
    # A run that has logged nothing still gets a row.
    steps: list[list[Any]] = [
        sorted({step for one in result.series.values() for step in one}) or [None] for result in study.results
    ]
    table = runs.take([index for index, own in enumerate(steps) for _ in own])
    table = table.append_column("step", pa.array([step for own in steps for step in own], pa.int64()))
    for metric in sorted({metric for result in study.results for metric in result.series}):
        series = [result.series.get(metric, {}) for result in study.results]
        values = [one.get(step) for one, own in zip(series, steps, strict=True) for step in own]
        name = f"metrics/{metric}" if metric in names else metric
        table = table.append_column(text(name), pa.array(values, pa.float64()))
    return table


def as_csv(study: Study, scales: Mapping[Task, Scale]) -> bytes:
    from pyarrow import csv

    csv.write_csv(tidy_table(study, scales, True, not_a_formula), output := io.BytesIO())
    return output.getvalue()


def as_parquet(study: Study, scales: Mapping[Task, Scale]) -> bytes:
    from pyarrow import parquet

    parquet.write_table(tidy_table(study, scales, True), output := io.BytesIO())
    return output.getvalue()


def _record(study: Study, scales: Mapping[Task, Scale], result: Result) -> dict[str, Any]:
    (task, method), final = study.places[result], result.score("final")
    scale = scales.get(task)
    facts = {
        "run": str(result.run.path),
        "dataset": task.label,
        "fingerprint": task.dataset.fingerprint,
        "method": method.label,
        "seed": result.settings.seed,
        "state": result.state,
        "repeat": result in study.repeats,
        "final_return": final,
        "best_return": result.score("best"),
        "normalized_score": scale.score(final) if scale and scale.reference and final is not None else None,
        "success_rate": result.score("final", SUCCESS_RATE),
        "dataset_mean_return": task.data_return,
    }
    # A method's values add what the settings lack: where a fine-tuned run began, or a user's code.
    settings = result.values | result.settings.model_dump()
    return facts | {f"settings/{key}": value for key, value in settings.items()}


def _column(values: list[Any], text: Callable[[str], str]) -> pa.Array:
    """Numbers or flags if all are. A setting that is `auto` in one run and 10 in another is text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {int}):
        return pa.array(values)
    if kinds <= {int, float}:
        return pa.array(values, pa.float64())
    return pa.array([None if value is None else text(as_text(value)) for value in values], pa.string())
