"""Running a policy over a log, without acting on it."""

import dataclasses
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_all
from offline_rl._importer.readers.files import find_files
from offline_rl._ope.agents import ModuleAgent
from offline_rl._report.figures import house_style
from offline_rl._report.render.data import without_formulas
from offline_rl._report.render.html import as_html
from offline_rl._report.render.pdf import as_pdf
from offline_rl._report.render.text import as_plain_text
from offline_rl._runs.run import Run
from offline_rl._shadow import page
from offline_rl._shadow.comparison import Comparison, FeatureDrift
from offline_rl._shadow.replay import Replay
from offline_rl._shadow.steps import steps_of_files, steps_of_store
from offline_rl._sources.fetch import fetch, reopen
from offline_rl._train.building import saved_guard, saved_policy
from offline_rl.api._arguments import PathLike, as_paths

__all__ = ["FeatureDrift", "Shadow", "shadow"]
_SUFFIXES = (".csv", ".parquet", ".html", ".pdf")


@dataclasses.dataclass(frozen=True)
class Shadow:
    """A policy's actions on a log, beside the logged ones."""

    files: tuple[Path, ...]
    steps: int
    alarm_rate: float
    mean_differences: dict[str, float]
    """For each column of the action, the mean distance from the logged one; for a choice, the share that differ."""
    drift: tuple[FeatureDrift, ...]
    table: pyarrow.Table
    """A row for each step."""
    text: str
    """What the command prints."""

    def __repr__(self) -> str:
        return self.text


def shadow(
    run: PathLike,
    log: PathLike | Iterable[PathLike] = (),
    *,
    dataset: str | None = None,
    policy: str | int = "last",
    out: PathLike | Iterable[PathLike] = ("shadow.csv", "shadow.html"),
    algorithm: type | None = None,
) -> Shadow:
    """Give a run's policy each step of a log, and set its actions beside the logged ones.

    `log` names files, which are read as the run's dataset was. `dataset` names a stored one instead, and by default
    that is the run's own. `out` names tables (.csv, .parquet) and reports (.html, .pdf); `out=()` writes none.
    """
    inputs = find_files(as_paths(log))
    outputs = list(dict.fromkeys(as_paths(out)))
    if inputs and dataset:
        raise OfflineRLError("Both files and --dataset name the log. Keep one.")
    for path in outputs:
        if path.suffix.lower() not in _SUFFIXES:
            raise OfflineRLError(
                f"Cannot tell what to write to {path}. End its name with one of {', '.join(_SUFFIXES)}."
            )
        _require_replaceable(path, inputs)
    opened = Run.open(Path(run))
    trained_on = opened.record.dataset
    module, step = saved_policy(opened, opened.saved_policy(policy), algorithm)
    if module.actor.initial_state(1):
        raise OfflineRLError(
            f"The actor of {opened.path} keeps a plan or a goal, which a log's other actions would upset. Use a policy "
            "that decides anew at each step, such as that of cql, iql or bc."
        )
    if inputs:
        steps = steps_of_files(inputs, trained_on)
    elif dataset or trained_on.episodes:
        store = fetch(str(dataset)) if dataset else reopen(trained_on)
        ModuleAgent.require_match(str(opened.path), trained_on, store.manifest)
        steps = steps_of_store(store, trained_on)
    else:
        raise OfflineRLError(f"{opened.path} learned online, so it has no log of its own. Name one with --dataset.")
    if not (steps.is_seen & steps.is_taken).any():
        raise OfflineRLError(
            f"No step of {steps.name} has a whole observation and action that the policy knows. Check its columns."
        )

    comparison = Comparison(Replay(module, saved_guard(opened), steps), trained_on)
    table = comparison.table()
    title = f"{opened.path.resolve().name}, at update {step:,}, beside {steps.name}"
    with house_style():
        write_all({path: _content(path.suffix.lower(), table, comparison, title) for path in outputs})
    return Shadow(
        files=tuple(outputs),
        steps=len(table),
        alarm_rate=float(1 - comparison.replayed.in_support.mean()),
        mean_differences={action.name: float(np.nanmean(action.differences)) for action in comparison.actions},
        drift=comparison.drift,
        table=table,
        text=f"{page.conclusion(comparison)}\n\n{as_plain_text(page.differences_table(comparison))}",
    )


def _require_replaceable(path: Path, inputs: list[Path]) -> None:
    """A table that is not an earlier one of shadow mode may be somebody's log."""
    is_ours = True
    if path.is_file() and path.suffix.lower() == ".csv":
        with path.open("rb") as file:
            is_ours = file.readline(2**20).rstrip().endswith(b'"in_support","alarm"')
    elif path.is_file() and path.suffix.lower() == ".parquet":
        try:
            is_ours = pyarrow.parquet.read_schema(path).names[-2:] == ["in_support", "alarm"]
        except pyarrow.ArrowInvalid:
            is_ours = False
    if not is_ours or path.resolve() in [file.resolve() for file in inputs]:
        raise OfflineRLError(f"{path} exists, and may be a log. Choose another --out.")


def _content(suffix: str, table: pyarrow.Table, comparison: Comparison, title: str) -> str | bytes:
    if suffix == ".html":
        return as_html(list(page.page(comparison, title)), title, {})
    if suffix == ".pdf":
        return as_pdf(list(page.page(comparison, title)), title)
    output = io.BytesIO()
    if suffix == ".csv":
        pyarrow.csv.write_csv(without_formulas(table), output)
    else:
        pyarrow.parquet.write_table(table, output)
    return output.getvalue()
