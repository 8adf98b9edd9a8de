"""Putting a log's rows in the order in which they happened."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np

from offline_rl._importer.clock import Clock, measure_clock
from offline_rl._importer.columns import COUNTER_NAMES, FLAG_ROLES, Columns
from offline_rl._importer.options import ImportOptions, Period
from offline_rl._importer.readers.table import Table, plain_name, rows_per_chunk
from offline_rl._importer.rows import RowFile
from offline_rl._store.source import BadData, Notes

BUCKET_BYTES = 2**23

Key = Callable[[np.ndarray], np.ndarray]
"""Gives a number for each record."""


@dataclasses.dataclass(frozen=True)
class Log:
    """A log's rows, with all that is needed to interpret them."""

    table: Table
    """Its first file, which stands for the format."""
    options: ImportOptions
    columns: Columns
    rows: RowFile
    clock: Clock | None = None
    second_clock: Clock | None = None
    """A clock beside a step counter. It only shows pauses."""
    is_sorted_by_time: bool = False

    @property
    def has_labels(self) -> bool:
        return "episode" in self.rows.roles

    @property
    def has_next(self) -> bool:
        return "next_observation" in self.rows.roles

    @property
    def marks_episodes(self) -> bool:
        return bool(self.rows.roles.keys() & {"episode", *FLAG_ROLES})

    @property
    def is_one_series(self) -> bool:
        return not self.marks_episodes and self.options.row_layout != "one-step"

    @property
    def cut(self) -> int | Period | None:
        """The length, or the period, into which episodes are cut."""
        return self.options.cut or (self.options.time_limit if self.is_one_series and not self.has_next else None)

    def time_restarts(self, records: np.ndarray) -> np.ndarray:
        """Between which rows the time may start again because a new batch of files does."""
        may_restart = self.clock is not None and self.clock.kind != "date" and not self.is_sorted_by_time
        return (np.diff(records["batch"]) != 0) & may_restart


def put_in_order(log: Log, notes: Notes) -> Log:
    """Bring each label's rows together, sort them by time if need be, and leave out rows that were logged twice."""
    if log.has_labels and _is_interleaved(log.rows):
        log = dataclasses.replace(log, rows=_sort_by_label(log.rows, None))
        notes.add("", "its episodes were interleaved, and are put in order")
    log = _with_clock(log)
    if log.clock and log.options.row_layout != "one-step":
        log = _in_time_order(log, log.clock, notes)
        # A coarse clock stands still between rows, which may then be alike by chance.
        if log.clock and (log.clock.tie_share <= 0.2 or log.is_sorted_by_time):
            log = dataclasses.replace(log, rows=log.rows.rewritten("once", _without_doubles(log, log.clock, notes)))
    if "clock" not in log.rows.roles:
        return log
    try:
        second_clock = measure_clock("clock", log.rows.times["clock"], log.rows.sample(), None)
    except BadData:
        return dataclasses.replace(log, rows=log.rows.without("clock"))
    return dataclasses.replace(log, second_clock=second_clock)


def _with_clock(log: Log) -> Log:
    if "time" not in log.rows.roles:
        return log
    clock = measure_clock("time", log.rows.times["time"], log.rows.sample(), log.options.max_gap)
    return dataclasses.replace(log, clock=dataclasses.replace(clock, may_be_set_back=not log.is_sorted_by_time))


def _flagged_ends(log: Log, records: np.ndarray) -> np.ndarray:
    return np.logical_or.reduce([log.rows.flag(records, role) for role in ("terminated", "truncated", "done", "end")])


def _boundaries(log: Log, records: np.ndarray) -> np.ndarray:
    """Between which rows the time may start again."""
    changes_label = np.diff(records["episode"]) != 0
    if log.is_sorted_by_time:
        return changes_label
    return (
        changes_label
        | _flagged_ends(log, records)[:-1]
        | log.rows.flag(records, "start")[1:]
        | log.time_restarts(records)
    )


def _without_doubles(log: Log, clock: Clock, notes: Notes) -> Iterator[np.ndarray]:
    for number, block in enumerate(log.rows.overlapping_blocks()):
        same_label = np.diff(block["episode"]) == 0
        is_inside = ~_boundaries(log, block) | (same_label & clock.is_past_start(block)[1:])
        doubles = np.flatnonzero((np.diff(clock.times(block)) == 0) & is_inside) + 1
        for name in log.rows.formats if len(doubles) else ():
            values = block["values"][name].reshape(len(block), -1)
            equal = np.isclose(values[doubles], values[doubles - 1], rtol=0, atol=0, equal_nan=True)
            doubles = doubles[equal.all(axis=1)]
        text = "repeats the row before it in time and in every value, and is left out"
        notes.add_each(block["row"][doubles], log.rows.place, text)
        kept = np.delete(block, doubles) if len(doubles) else block
        yield kept[1:] if number else kept


def _in_time_order(log: Log, clock: Clock, notes: Notes) -> Log:
    counts, first_fall = _count_moves(log, clock)
    if log.columns.time_is_guess and not _behaves_like_a_time(log, clock, counts, first_fall):
        return dataclasses.replace(log, rows=log.rows.without("time"), clock=None)
    if not _is_out_of_order(log, clock, counts):
        return log
    if plain_name(clock.name) == "t" and log.options.time is None and not clock.is_whole:
        fix = f"Pass `--time {clock.name}` if it is the time, or `--time none` if it is a measurement."
        raise BadData(f"{clock.name!r} is out of order, so it may be a measurement and not the time", fix)
    if log.has_labels:
        rows = _sort_by_label(log.rows, clock)
    else:
        rows = _sort(log.rows, "by-time", clock.times)
        _require_one_series(rows, clock, counts, first_fall)
    notes.add("", f"its rows were out of order (first at {first_fall}), and are sorted by {clock.name!r}")
    return _with_clock(dataclasses.replace(log, rows=rows, is_sorted_by_time=True))


def _count_moves(log: Log, clock: Clock) -> tuple[collections.Counter[str], str]:
    """How often the time moves in each way from one row to the next, and where it first goes back."""
    counts: collections.Counter[str] = collections.Counter()
    first_fall = ""
    for block in log.rows.overlapping_blocks():
        steps = clock.steps(block)
        same_label = np.diff(block["episode"]) == 0
        unmarked = ~_boundaries(log, block)
        falls = same_label & (steps < 0)
        set_back = same_label & clock.is_set_back(block)
        moves = {
            "rises": same_label & (steps > 0),
            "ties": unmarked & (steps == 0),
            "set back": set_back,
            "falls": falls,
            "unmarked falls": falls & unmarked,
            "falls part of the way": falls & (unmarked | log.has_labels) & clock.is_past_start(block)[1:],
        }
        counts.update({kind: int(where.sum()) for kind, where in moves.items()})
        if not first_fall and (falls | set_back).any():
            first_fall = log.rows.place(block["row"][(falls | set_back).argmax() + 1])
    return counts, first_fall


def _is_out_of_order(log: Log, clock: Clock, counts: collections.Counter[str]) -> bool:
    """A time that goes back may also be one that starts again with each episode."""
    if counts["set back"] and 2 * counts["set back"] >= counts["rises"]:
        return True
    is_one_timeline = not log.has_labels and not clock.repeats and (clock.kind == "date" or not log.marks_episodes)
    if counts["falls"] and len(log.rows.files) > 1 and is_one_timeline and _has_misplaced_rows(log, clock):
        return True
    if not counts["falls"] or not (counts["unmarked falls"] or log.has_labels):
        return False
    starts_again = clock.repeats or not (log.has_labels or clock.is_whole or clock.kind == "date")
    return not starts_again or counts["falls part of the way"] > 0 or counts["unmarked falls"] > counts["rises"]


def _has_misplaced_rows(log: Log, clock: Clock) -> bool:
    """Whether the rows break off within an episode, and a stretch somewhere else takes it up."""
    margin = clock.usual_step / 2
    starts = [clock.times(log.rows.records([0]))]
    stops = []
    for block in log.rows.overlapping_blocks():
        times = clock.times(block)
        is_open = ~_flagged_ends(log, block)
        breaks_off = abs(clock.steps(block) - clock.usual_step) >= margin
        starts.append(times[1:][breaks_off])
        stops.append(times[:-1][breaks_off & is_open[:-1]])
    stops.append(times[-1:][is_open[-1:]])
    expected = np.concatenate(stops) + clock.usual_step
    in_order = np.sort(np.concatenate(starts))
    return bool((in_order.searchsorted(expected - margin, "right") < in_order.searchsorted(expected + margin)).any())


def _behaves_like_a_time(log: Log, clock: Clock, counts: collections.Counter[str], first_fall: str) -> bool:
    """Judge a column that is only named like a time. Ask where taking it for one would reorder the rows."""
    if not counts["rises"] + counts["falls"]:
        return False
    name = plain_name(clock.name)
    has_counter_name = re.fullmatch(COUNTER_NAMES, name)
    is_observed_time = clock.name in log.rows.roles["observation"] and (clock.is_whole or name != "t")
    in_order = not counts["unmarked falls"] and (clock.repeats or not counts["falls"] or not log.has_labels)
    if clock.kind != "number":
        if in_order:  # Rows that share a date, such as a day's hours, say nothing of gaps.
            return clock.tie_share <= 0.2
        if re.fullmatch("date|date_?time", name) and not (clock.repeats and log.has_labels):
            return True
    elif in_order:
        return not counts["ties"] and clock.is_regular
    elif clock.repeats or not (has_counter_name or is_observed_time):
        return False
    elif clock.is_counter and log.has_labels and not has_counter_name:
        return True
    raise BadData(
        f"{clock.name!r} looks like the time, and is out of order at {first_fall}",
        f"Pass `--time {clock.name}` to sort the rows by it, or `--time none` if it is not their time.",
    )


def _require_one_series(rows: RowFile, clock: Clock, counts: collections.Counter[str], first_fall: str) -> None:
    """In sorting, late rows and misplaced files move whole. Series that run side by side are dealt together."""
    moves = ties = 0
    for block in rows.overlapping_blocks():
        moves += int((abs(np.diff(block["row"])) > 3).sum())
        ties += int((np.diff(clock.times(block)) == 0).sum())
    turns = min(counts["falls"] + counts["set back"], counts["rises"])
    if moves - 2 * ties > 4 * turns + len(rows.files) + 1 and turns * 5 < len(rows):
        fault = f"{clock.name!r} goes back at {first_fall}, and the later rows overlap the earlier ones in time"
        raise BadData(fault, different_series_fix(rows))


def different_series_fix(rows: RowFile) -> str:
    file_hint = " (`file` is each row's file)" if len(rows.files) > 1 else ""
    return f"If the rows belong to different series, name the column that tells them apart with --episode{file_hint}."


def _label_runs(rows: RowFile) -> Iterator[np.ndarray]:
    """For each block, the label of each run of rows with one label that begins in it."""
    for number, block in enumerate(rows.overlapping_blocks()):
        yield block["episode"][np.append(not number, np.diff(block["episode"]) != 0)]


def _is_interleaved(rows: RowFile) -> bool:
    runs = []
    for labels in _label_runs(rows):
        if len(np.unique(labels)) < len(labels):
            return True
        runs.append(labels)
    labels = np.sort(np.concatenate(runs))
    return bool((labels[1:] == labels[:-1]).any())


def _sort_by_label(rows: RowFile, clock: Clock | None) -> RowFile:
    """The labels keep the order of their first rows."""
    in_order: dict[int, None] = {}
    for run in _label_runs(rows):
        in_order |= dict.fromkeys(run.tolist())
    labels = np.fromiter(in_order, np.int64)
    by_hash = labels.argsort()
    hashes = labels[by_hash]

    def rank(records: np.ndarray) -> np.ndarray:
        return by_hash[hashes.searchsorted(records["episode"])]

    return _sort(rows, "by-label-and-time", rank, clock.times) if clock else _sort(rows, "by-label", rank)


def _sort(rows: RowFile, name: str, *keys: Key) -> RowFile:
    """A stable sort in two passes: by the first key into buckets that each fit in memory, then within each by all."""
    record_bytes = rows.dtype.itemsize
    bucket_rows = max(min(BUCKET_BYTES // record_bytes, 8 * rows_per_chunk(record_bytes)), 1)
    stride = max(bucket_rows // 64, 1)
    edges = np.sort(np.concatenate([keys[0](block)[::stride].copy() for block in rows.blocks()]))[::64]
    counts = np.zeros(len(edges) + 1, np.int64)
    for block in rows.blocks():
        counts += np.bincount(edges.searchsorted(keys[0](block)), minlength=len(counts))
    starts = (counts.cumsum() - counts) * record_bytes
    ends = starts.copy()
    path = rows.path.with_name(name)
    with path.open("w+b") as file:
        for block in rows.blocks():
            buckets = edges.searchsorted(keys[0](block))
            order = buckets.argsort(kind="stable")
            present, firsts = np.unique(buckets[order], return_index=True)
            for bucket, records in zip(present, np.split(block[order], firsts[1:]), strict=True):
                file.seek(ends[bucket])
                ends[bucket] += file.write(records.tobytes())
        for start, end in zip(starts, ends, strict=True):
            file.seek(start)
            records = np.frombuffer(file.read(end - start), rows.dtype)
            file.seek(start)
            file.write(records[np.lexsort([key(records) for key in reversed(keys)])].tobytes())
    return dataclasses.replace(rows, path=path)
