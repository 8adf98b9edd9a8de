"""A log's steps, from a store or from files, as the policy that is to be run over them reads them."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.lists import abbreviated
from offline_rl._importer.episodes import at_previous, mark_rows
from offline_rl._importer.importing import opened_log
from offline_rl._importer.layout import detect_layout
from offline_rl._importer.options import parse_options
from offline_rl._importer.ordering import Log, put_in_order
from offline_rl._importer.overlaps import drop_overlaps
from offline_rl._importer.padding import drop_padding
from offline_rl._importer.rows import read_rows
from offline_rl._inference.logged_values import ValueReader
from offline_rl._ope.agents import column_names, logged_columns
from offline_rl._replay.columns import Columns
from offline_rl._schema.manifest import Manifest
from offline_rl._store.integrity import check_for_training
from offline_rl._store.source import BadData, Notes
from offline_rl._store.store import Store

MOST_VALUES = 2**28
# A policy needs none of these, and new files may lack their columns. Nor does it start anew at the import's cuts.
_NOT_READ = {"reward": "none", "propensity": "none", "measure": None, "cut": None, "infos": None}


@dataclasses.dataclass(frozen=True)
class Steps:
    """Observations and actions have one array for each field, in the values that the policy's own dataset stores."""

    name: str
    observations: list[np.ndarray]
    is_seen: np.ndarray
    """False where an observed value is missing, or is a code that the policy does not know."""
    actions: list[np.ndarray]
    is_taken: np.ndarray
    begins: np.ndarray
    """Whether a step does not follow from the one before."""
    labels: Mapping[str, np.ndarray]
    """Where each step is in the log, and what the log holds of its observation."""
    logged_actions: Mapping[str, np.ndarray]
    """By column, as the log has them. Empty if its columns have no names."""


def steps_of_store(store: Store, trained_on: Manifest) -> Steps:
    dataset = store.manifest
    check_for_training(store)
    _require_small(dataset.dataset_id, dataset.transitions, trained_on)
    columns = Columns.of(store)
    rows = torch.arange(dataset.transitions)
    episodes = np.array(store.array("steps/episode"))
    labels = {"episode": episodes, "step": rows.numpy() - store.array("episodes/start")[episodes]}
    begins = (columns.first_rows(rows) == rows).numpy()
    if all(column_names(one, root) for one in (dataset, trained_on) for root in ("observation", "action")):
        observed = logged_columns(dataset, "observation", columns.observations)
        chosen = logged_columns(dataset, "action", columns.actions)
        return _by_name(dataset.dataset_id, trained_on, observed, chosen, begins, labels)
    whole = np.ones(len(rows), bool)
    observations, actions = ([column.numpy() for column in side] for side in (columns.observations, columns.actions))
    return Steps(dataset.dataset_id, observations, whole, actions, whole, begins, labels, {})


def steps_of_files(paths: Sequence[Path], trained_on: Manifest) -> Steps:
    """They are read as the policy's dataset was, but no row is dropped or filled in for a missing value."""
    name = abbreviated(paths, 3)
    if "choices" not in trained_on.source or not all(
        column_names(trained_on, root) for root in ("observation", "action")
    ):
        raise OfflineRLError(
            f"{trained_on.dataset_id} was not imported from a table, so it does not say how to read {name}. "
            "Import that, and name it with --dataset."
        )
    roles = trained_on.source["columns"]
    named = {role: roles[role] for role in ("observation", "action")}
    layout = {"row_layout": trained_on.source.get("row_layout")}
    options = parse_options(trained_on.source["choices"] | named | layout | _NOT_READ)
    notes = Notes()
    try:
        with tempfile.TemporaryDirectory() as scratch, opened_log(paths, options, Path(scratch)) as (tables, columns):
            rows = read_rows(tables, columns, options, Path(scratch, "rows"), None, notes)
            rows = drop_overlaps(drop_padding(rows, notes), 0, not columns.time_is_guess, notes)
            _require_small(name, len(rows), trained_on)
            log = put_in_order(Log(tables.first, options, columns, rows), notes)
            marked = mark_rows(
                log, detect_layout(log, log.rows.sample(), options.row_layout, notes), log.rows.records(slice(None))
            )
    except BadData as error:
        raise OfflineRLError(f"Cannot read {name}: {error}. {error.fix or 'Mend it.'}") from None

    def logged(column: str) -> np.ndarray:
        return log.rows.columns[column].logged(marked.records["values"][column], np.asarray)

    kept = marked.is_step
    observed = {column: logged(column)[kept] for column in column_names(trained_on, "observation")}
    chosen = {column: marked.of_step(logged(column))[kept] for column in column_names(trained_on, "action")}
    labels: dict[str, Any] = {"place": np.array(list(map(log.rows.place, marked.records["row"][kept])), object)}
    if log.clock:
        times = log.clock.times(marked.records)[kept]
        labels[log.clock.name] = (1000 * times).round().astype("datetime64[ms]") if log.clock.kind == "date" else times
    labels["episode"] = marked.starts.cumsum()[kept] - 1
    return _by_name(name, trained_on, observed, chosen, at_previous(~marked.follows, first=True)[kept], labels)


def _by_name(
    name: str,
    trained_on: Manifest,
    observed: Mapping[str, np.ndarray],
    chosen: Mapping[str, np.ndarray],
    begins: np.ndarray,
    labels: Mapping[str, np.ndarray],
) -> Steps:
    observations, is_seen = ValueReader(trained_on, "observation").read_with_gaps(observed)
    actions, is_taken = ValueReader(trained_on, "action").read_with_gaps(chosen)
    shown = {column: values for column, values in observed.items() if values.ndim == 1}
    return Steps(name, observations, is_seen, actions, is_taken, begins, {**labels, **shown}, chosen)


def _require_small(name: str, rows: int, dataset: Manifest) -> None:
    if rows * sum(field.flat_size for field in dataset.observations) > MOST_VALUES:
        raise OfflineRLError(
            f"{name} is over the limit of {MOST_VALUES:,} observed numbers. Take fewer files, or a part of a dataset "
            "with `offline-rl mix`."
        )
