"""The stages from a log's tables to its transitions. Each returns something new, and changes nothing behind it."""

import dataclasses
import re
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import note, warn
from offline_rl._core.lists import abbreviated
from offline_rl._importer.cells import is_code
from offline_rl._importer.columns import TIME_ROLES, Columns
from offline_rl._importer.episodes import Layout
from offline_rl._importer.lags import find_lags
from offline_rl._importer.layout import detect_layout
from offline_rl._importer.options import ImportOptions, RowLayout, choices_of, flag, measure_of
from offline_rl._importer.ordering import Log, put_in_order
from offline_rl._importer.overlaps import drop_overlaps
from offline_rl._importer.padding import drop_padding
from offline_rl._importer.readers.table import Tables, listed, plain_name
from offline_rl._importer.rows import MOST_NAMED, RowFile, read_rows
from offline_rl._importer.spaces import Encoder, build_encoder
from offline_rl._importer.survey import ColumnSurvey, copied_action_faults, survey_columns
from offline_rl._importer.transitions import make_transitions
from offline_rl._schema.codec import explained
from offline_rl._schema.manifest import Description
from offline_rl._store.source import BadData, Notes, Transitions


class Stored(NamedTuple):
    """What an append takes over from the store. A new import has none of it."""

    description: Description | None = None
    row_layout: RowLayout | None = None
    rows: RowFile | None = None
    """The log's rows so far, if the store keeps them."""


@dataclasses.dataclass
class LogSource:
    """What the writer of a store needs."""

    description: Description
    rows: RowFile
    """Each row once, in the order of the files."""
    log: Log
    layout: Layout
    encoder: Encoder
    faults: tuple[str, ...]
    expected_steps: int
    files: Mapping[str, str | Path] = dataclasses.field(default_factory=dict)

    def transitions(self, notes: Notes) -> Generator[Transitions, None, None]:
        yield from make_transitions(self.log, self.layout, self.encoder, notes)
        for fault in self.faults:
            notes.add_fault(fault)


def read_log(
    tables: Tables,
    columns: Columns,
    options: ImportOptions,
    facts: Mapping[str, Any],
    stored: Stored,
    scratch: Path,
) -> LogSource:
    """`facts` are the fields of the description that are known."""
    notes = Notes()
    first = tables.first
    note("\n".join([f"Read as {first.format}:", *columns.lines()]))
    rows = read_rows(tables, columns, options, scratch / "rows", stored.rows, notes)
    rows = drop_padding(rows, notes)
    rows = drop_overlaps(rows, len(stored.rows.files) if stored.rows else 0, not columns.time_is_guess, notes)
    log = put_in_order(Log(first, options, columns, rows), notes)
    layout = detect_layout(log, log.rows.sample(), stored.row_layout, notes)
    surveys = survey_columns(rows)
    copies_store = bool(stored.description and not stored.rows)
    encoder = build_encoder(log, layout, surveys, facts.get("environment"), stored.description, copies_store, notes)

    if not stored.description:
        _require_known_words(log)
    _warn_of_the_unused(log, layout)
    if encoder.description.coding:
        note("\n".join(f"  {line}" for line in explained(encoder.description.coding)))
    roles = log.rows.roles
    reading = {"columns": roles, "choices": choices_of(options), "row_layout": layout.row_layout, **_time_span(log)}
    known = {
        "source": facts["source"] | reading,
        "has_rewards": "reward" in roles or "reward" in columns.formulas,
        "has_propensities": "propensity" in roles or "propensity" in columns.formulas,
        "lags": find_lags(options.past, encoder),
        "measures": dict(map(measure_of, options.measure)),
        "notes": (*facts.get("notes", ()), *first.notes, *_assumptions(log, encoder, surveys), *notes.lines()),
    }
    description = encoder.description.model_copy(update={**facts, **known})
    if description.lags:
        if layout.row_layout == "one-step":
            raise BadData("each of its rows stands alone, so prev() has nothing to look back at", "Leave it out.")
        note(f"  a policy also sees, and remembers by itself, {', '.join(map(str, description.lags))}")
    sentinels = (fault for survey in surveys.values() for fault in survey.sentinel_faults())
    faults = (*first.faults, *columns.doubts, *notes.lines(faults=True), *sentinels, *copied_action_faults(rows))
    return LogSource(description, rows, log, layout, encoder, faults, len(log.rows))


def _require_known_words(log: Log) -> None:
    for formula in log.columns.formulas.values():
        for name, word in formula.words:
            column = log.rows.columns[name]
            if not any(is_code(word, code) for code in column.codes) and (column.is_text or word.isidentifier()):
                raise BadData(f"the formula looks for {word!r}, which {name!r} never holds", "Check its spelling.")


def _time_span(log: Log) -> dict[str, list[float]]:
    """The first and last date of a single series."""
    clock = log.clock
    if not clock or log.has_labels or not (clock.kind == "date" or clock.start > 1e9):
        return {}
    return {"times": [clock.start, log.rows.times["time"].latest[clock.reading]]}


def _assumptions(log: Log, encoder: Encoder, surveys: Mapping[str, ColumnSurvey]) -> Iterator[str]:
    roles = log.rows.roles
    options = log.options
    for survey in surveys.values():
        if not survey.rounding.offsets().any():
            yield from (f"{cell}, which is suspiciously large" for cell in survey.huge_cells[:MOST_NAMED])
    if "done" in roles and not (roles.keys() & {"terminated", "truncated"} or options.time_limit or options.ends):
        yield (
            f"{roles['done'][0]!r} is read as a termination after its row's action; if it marks time limits, "
            "import again with --time-limit N or `--ends truncated`"
        )
    if "continues" in roles:
        yield f"a 0 in {roles['continues'][0]!r} is read as a termination, and other ends as truncations"
    if log.table.scales_actions and not encoder.choice_counts and not options.env:
        yield "its writer keeps actions scaled to between -1 and 1, so a policy will answer in those units"
    if log.is_one_series and not log.cut and not log.has_next:
        yield (
            "no column marks episodes, so the rows are read as one series; --episode names such a column, and "
            "`--cut day` or `--cut N` makes episodes, so that some can be held out"
        )
    masks = [name for name in log.columns.unused if re.match("mask|legal|allowed|valid_act|avail", plain_name(name))]
    if masks and options.action_mask is None and encoder.choice_counts:
        yield f"{abbreviated(masks, 4)} may mark the legal actions; if so, import again with --action-mask"


def _warn_of_the_unused(log: Log, layout: Layout) -> None:
    for role in TIME_ROLES:
        if role in log.columns.roles and role not in log.rows.roles:
            note(f"  ({listed(log.columns.roles[role])} does not behave like a time, and is not used as one)")
    has_text = any(column.is_text for column in log.rows.columns.values())
    reasons = {
        "decimal": ("decimal" in log.table.obeys, "it is no CSV file"),
        "encoding": ("encoding" in log.table.obeys or has_text, "it is no text file"),
        "sheet": ("sheet" in log.table.obeys, "it is no spreadsheet or database"),
        "columns": ("columns" in log.table.obeys, "its columns have names"),
        "split": ("split" in log.table.obeys, "it is no file of arrays"),
        "time_axis": ("time_axis" in log.table.obeys, "it is no file of arrays"),
        "good_quality": ("good_quality" in log.table.obeys, "it is no long table with a column of qualities"),
        "episode": (not log.table.label or log.options.episode != "none", "the file itself holds its episodes apart"),
        "image_size": (log.table.resized, "it has no LeRobot cameras"),
        "infos": ("info" in log.rows.roles, "no column's name starts with `info`"),
        "time_format": (log.clock, "no column is read as the time"),
        "max_gap": (log.clock, "no column is read as the time"),
        "split_at_jumps": (layout.jumps, "no feature is smooth enough to show a jump"),
    }
    for key, (applies, reason) in reasons.items():
        if getattr(log.options, key) and not applies:
            warn(f"{flag(key)} has no effect, since {reason}.")
