"""Joining readings by time: long tables of tag, time and value, and files on different clocks.

The readings are dealt into buckets of time on disk. A joined row takes each tag's latest reading, and is then read as a
row of any CSV file is.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl._importer.cells import as_numpy
from offline_rl._importer.clock import duration
from offline_rl._importer.columns import Columns, assign_roles, is_identifier, time_columns
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.table import Chunk, Reading, Table, Tables, listed, plain_name, rows_per_chunk
from offline_rl._importer.readings import (
    TAG,
    VALUE,
    Readings,
    column_like,
    column_of_tags,
    from_numpy,
    timed_pairs,
)
from offline_rl._schema.codec import code_key
from offline_rl._store.source import BadData

BUCKET_READINGS = 2**16
MAX_BUCKET_ROWS = 2**23
TIME = "time"
_BLANK = pa.Array.from_buffers(pa.string(), 1, [None, pa.py_buffer(bytes(8)), pa.py_buffer(b"")])
"""One empty cell. `pa.array` would import pandas."""
_SERIES = "machine|device|asset|site|plant|line|patient|batch|run|room|zone|building|location|station"


def joined_if_needed(open_tables: Callable[[], Tables], reading: Reading) -> tuple[Tables, Columns]:
    """The log's tables and their roles. They are joined if the options ask, or if no one table has every role."""
    options = reading.options
    tables = open_tables()
    if not (options.step or options.hold or options.tag or options.value or _has_several_clocks(tables.first, options)):
        try:
            return tables, assign_roles(tables.first, options)
        except BadData:
            if not _looks_joinable(tables, options):
                raise
        tables = open_tables()
    joined = JoinedTable(Readings.gather(tables, options, reading.scratch / "readings"), options, tables.first.obeys)
    columns = assign_roles(joined, dataclasses.replace(options, time=TIME))
    joined.observed = columns.roles["observation"]
    joined.labelling = columns.roles.get("episode", [])
    return Tables(["the joined files"], joined, iter(())), columns


def _has_several_clocks(table: Table, options: ImportOptions) -> bool:
    """Whether each signal has a column of times that is named after it, and those times differ."""
    pairs = timed_pairs(table)
    if options.time or not pairs or not all(_share_a_word(*pair) for pair in pairs):
        return False
    times = [time for time, _ in pairs]
    columns = (list(chunk.columns.values()) for chunk in table.chunks(times, times))
    return any(not np.array_equal(first, other) for first, *others in columns for other in others)


def _share_a_word(first: str, second: str) -> bool:
    return not set(plain_name(first).split("_")).isdisjoint(plain_name(second).split("_"))


def _looks_joinable(tables: Tables, options: ImportOptions) -> bool:
    first = tables.first
    if not time_columns(first, options):
        return False
    if column_like(first, VALUE) and (column_like(first, TAG) or len(tables.names) > 1):
        return True
    if column_of_tags(first, options):
        return True
    return any(not set(table.names) <= set(first.names) for table in tables.others)


class JoinedTable(Table):
    """A row's key is a complex number, since those sort as pairs: its label, and its time or the number of its step."""

    row_word = "joined row"
    typed = False
    is_joined = True
    observed: Collection[str] = ()
    labelling: Collection[str] = ()

    def __init__(self, readings: Readings, options: ImportOptions, obeys: Collection[str]) -> None:
        self.readings = readings
        self.options = options
        self.label_names = readings.label_names or []
        self.names = [TIME, *self.label_names, *readings.tags]
        if len(set(self.names)) < len(self.names):
            raise BadData(f"a tag has the name of its time or its label ({listed(self.names)})", "Rename the tag.")
        self.format = f"the readings of {len(readings.tags):,} tags, joined by time"
        self.obeys = (*obeys, *["good_quality"] * (len(readings.qualities) > 1))
        self.time_field = f"time {readings.time.reading()}"
        self.latest = readings.time.latest[readings.time.reading()]
        self.rounding = 4 * np.spacing(max(abs(self.latest), 1))
        self.hold = duration("hold", options.hold, readings.time) if options.hold else None
        step = duration("step", options.step, readings.time) if options.step else math.inf
        if step < 100 * self.rounding:
            raise BadData(f"--step {options.step} is too short", "Give a length of time, such as 1min.")
        self.step = step if step < math.inf else None
        self.is_good = _good_qualities(list(readings.qualities), options.good_quality)

        rows = f"every {options.step}" if self.step else "each time that has a reading"
        held = f", from up to {options.hold} before" if options.hold else ""
        self.notes = (f"there is a row for {rows}, with each tag's latest reading{held}",)
        bad = [quality for quality, is_good in zip(readings.qualities, self.is_good, strict=True) if not is_good]
        self.notes += (f"readings of the quality {listed(bad)} count as missing",) * bool(bad)
        self.notes += (f"the join does not read {listed(readings.unused)}",) * bool(readings.unused)
        self.faults = tuple(
            f"{name!r} is not used; if it tells series apart, import again with `--episode '{name}'`"
            for name in (() if self.label_names else readings.unused)
            if re.fullmatch(f"({_SERIES})(_?(id|name))?", plain_name(name))
            or (is_identifier(name) and not re.fullmatch(f"(row_)?id|{TAG}", plain_name(name)))
        )

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        tags = {name: self.readings.tags[name] for name in names if name in self.readings.tags}
        spellings = dict(zip(self.label_names, map(pa.array, zip(*self.readings.labels, strict=True)), strict=True))
        latest: list[Any] = []
        usual_step = self.step
        start = 0
        for parts, next_key in self._buckets(list(tags.values())):
            unsorted = pa.Table.from_batches([*latest, *parts]).combine_chunks().to_batches()[0]
            bucket = unsorted[sum(map(len, latest)) :]
            keys = self._keys(bucket)
            keys = np.sort(keys) if self.label_names else 1j * np.sort(keys.imag)
            keys = keys[np.append(True, keys[1:] != keys[:-1])]
            usual_step = usual_step or self._usual_step(bucket, keys)
            holds = {name: self._hold_of(name, usual_step) for name in tags}
            rows = self._rows(keys, next_key, max(holds.values()))
            batch = self._by_tag(unsorted)
            sorted_tags = as_numpy(batch["tag"])
            columns = {}
            for name, tag in tags.items():
                first, stop = sorted_tags.searchsorted([tag, tag + 1])
                columns[name] = self._cells(name, batch[first:stop], rows, holds[name])
            last_of_each = np.flatnonzero(np.append(np.diff(sorted_tags), 1))
            latest = [batch.take(from_numpy(last_of_each))]

            columns |= {name: texts.take(from_numpy(rows.real.astype(int))) for name, texts in spellings.items()}
            times = self._times(rows)
            is_kept = np.ones(len(rows), bool)
            for name in tags.keys() & set(self.labelling):
                is_kept &= as_numpy(pc.binary_length(columns[name])) > 0
            kept = np.flatnonzero(is_kept)
            if len(kept) < len(rows):
                columns = {name: cells.take(from_numpy(kept)) for name, cells in columns.items()}
            columns[TIME] = times[kept]
            size = rows_per_chunk(8 * len(names))
            for first in range(0, len(kept), size):
                cells = {name: columns[name][first : first + size] for name in names}
                yield Chunk(start + kept[first : first + size], cells, self.readings.decimal)
            start += len(rows)

    def _keys(self, batch: Any) -> np.ndarray:
        times = as_numpy(batch[self.time_field])
        if self.step:
            times = np.ceil((times - self.rounding) / self.step)
        keys = np.empty(len(times), complex)
        keys.real = as_numpy(batch["label"])
        keys.imag = times
        return keys

    def _times(self, keys: np.ndarray) -> np.ndarray:
        seconds = keys.imag * (self.step or 1)
        return (seconds * 1e6).round().astype("datetime64[us]") if self.readings.time.kind == "date" else seconds

    def _buckets(self, tags: list[int]) -> Iterator[tuple[list[Any], complex]]:
        """These tags' readings in order of key, a bucket at a time, each with the first key of the next."""
        is_used = np.isin(np.arange(len(self.readings.tags)), tags)
        stride = max(BUCKET_READINGS // 64, 1)
        samples = []
        for number in range(len(self.readings.offsets)):
            batch = self.readings.batch(number)
            samples.append(
                self._keys(batch.take(from_numpy(np.flatnonzero(is_used[as_numpy(batch["tag"])])[::stride])))
            )
        if not any(map(len, samples)):
            raise BadData("the tags that are used have no readings")
        edges = np.unique(np.sort(np.concatenate(samples))[64::64])

        # A batch whose readings are all used, and in order, is read where it lies. Any other is first written again.
        pieces = collections.defaultdict(list)
        for number in range(len(samples)):
            batch = self.readings.batch(number)
            buckets = self._search(edges, self._keys(batch))
            rows = np.flatnonzero(is_used[as_numpy(batch["tag"])])
            if not len(rows):
                continue
            place = number
            if len(rows) < len(batch) or (np.diff(buckets) < 0).any():
                rows = rows[buckets[rows].argsort(kind="stable")]
                place = self.readings.add(batch.take(from_numpy(rows)))
                buckets = buckets[rows]
            firsts = np.flatnonzero(np.diff(buckets, prepend=-1)).tolist()
            for first, stop in itertools.pairwise([*firsts, len(buckets)]):
                pieces[buckets[first]].append((place, first, stop))
        fields = ["label", self.time_field, "tag", "quality", "value"]
        for number in sorted(pieces):
            parts = [self.readings.batch(place).select(fields)[first:stop] for place, first, stop in pieces[number]]
            yield parts, edges[number] if number < len(edges) else -1

    def _search(self, ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """How many of the ordered keys are at or before each key. Real numbers compare faster."""
        if self.label_names:
            return ordered.searchsorted(keys, "right")
        return ordered.imag.searchsorted(keys.imag, "right")

    def _by_tag(self, batch: Any) -> Any:
        """Sorted by tag, label and time."""
        times, labels, tags = (as_numpy(batch[field]) for field in (self.time_field, "label", "tag"))
        order = tags.argsort(kind="stable")
        if self.label_names or ((np.diff(times[order]) < 0) & (np.diff(tags[order]) == 0)).any():
            order = np.lexsort([times, labels, tags])
        return batch.take(from_numpy(order))

    def _usual_step(self, bucket: Any, keys: np.ndarray) -> float:
        """With no step, the rows are at the times of the readings. One tag must then have nearly all of those."""
        if not self.options.step and np.bincount(as_numpy(bucket["tag"])).max() < 0.9 * len(keys):
            fix = "Give the time between rows, and how long a reading stays valid, as in `--step 1min --hold 10min`."
            raise BadData("its tags are logged at different times", fix)
        steps = np.diff(keys.imag)[np.diff(keys.real) == 0]
        return float(np.median(steps)) if len(steps) else 0.0

    def _hold_of(self, name: str, usual_step: float) -> float:
        if self.hold is not None:
            return self.hold
        # --fill-forward fills the observations later, as the policy will.
        rows = self.options.fill_forward if name not in self.observed else None
        return (rows + (0 if self.step else 0.5)) * usual_step if rows else 0.0

    def _rows(self, keys: np.ndarray, next_key: complex, hold: float) -> np.ndarray:
        """The keys that have readings, and the steps after each that a reading may still cover."""
        if not self.step:
            return keys
        following = np.append(keys[1:], next_key)
        distances = np.where(following.real == keys.real, following.imag - keys.imag, 1)
        counts = np.minimum(distances, np.floor((hold + self.rounding) / self.step) + 1)
        if counts.sum() > MAX_BUCKET_ROWS:
            raise BadData(f"--step {self.options.step} gives too many rows for each reading", "Give a longer one.")
        counts = counts.astype(np.int64)
        rows = keys.repeat(counts) + 1j * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))
        # The step in which a series' export was made is not over, and a later export would change its row.
        return rows if self.label_names else rows[rows.imag * self.step <= self.latest + self.rounding]

    def _cells(self, name: str, readings: Any, rows: np.ndarray, hold: float) -> Any:
        """One tag's value in each row, as text. It is empty where no reading covers the row, or a bad one does."""
        if not len(readings):
            return _BLANK.take(from_numpy(np.zeros(len(rows), np.int64)))
        keys = self._keys(readings)
        times = as_numpy(readings[self.time_field])
        is_good = self.is_good[as_numpy(readings["quality"])] & ~self._conflicts(name, readings, keys, times)
        spare = len(keys) - len(rows)
        if spare >= 0 and is_good.all() and np.array_equal(keys[spare:], rows):  # Each row has a reading of its own.
            return readings["value"][spare:]
        latest = self._search(keys, rows) - 1
        has_begun = (latest >= 0) & (keys.real[latest] == rows.real)
        ages = rows.imag * (self.step or 1) - times[latest]
        is_covered = has_begun & ((keys[latest] == rows) | (ages <= hold + self.rounding))
        options = self.options
        lacking = has_begun & ~is_covered
        if lacking.any() and not (options.hold or options.fill_forward or options.drop_invalid or options.missing):
            fix = "Say how long a reading stays valid, as in `--hold 10min`; or pass --drop-invalid to drop such rows."
            raise BadData(f"{name!r} has no reading at {self._time_text(rows[lacking][:1])}", fix)
        values = pa.concat_arrays([readings["value"], _BLANK])
        return values.take(from_numpy(np.where(is_covered & is_good[latest], latest, len(readings))))

    def _conflicts(self, name: str, readings: Any, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Which readings have the time of the one before, and another value."""
        ties = np.flatnonzero((np.diff(times) == 0) & (np.diff(keys.real) == 0))
        conflicts = np.zeros(len(keys), bool)
        if not len(ties):
            return conflicts
        pairs = (readings["value"].take(from_numpy(ties + offset)).to_pylist() for offset in (0, 1))
        conflicts[ties + 1] = [a != b and code_key(a) != code_key(b) for a, b in zip(*pairs, strict=True)]
        if conflicts.any() and not self.options.drop_invalid:
            raise BadData(
                f"{name!r} has two values at one time, near {self._time_text(keys[conflicts][:1])}",
                "If they belong to different series, name the column that tells them apart with --episode. If a clock "
                "change repeats that hour, export the times in UTC. --drop-invalid leaves both values out.",
            )
        return conflicts

    def _time_text(self, keys: np.ndarray) -> str:
        return str(self._times(keys).item())


def _good_qualities(qualities: list[str], given: Sequence[str]) -> np.ndarray:
    """Words say whether a reading is good. Numbers do not: 0 is good in one historian, and bad in another."""
    if given:
        return np.array([given == ("all",) or not text or code_key(text) in map(code_key, given) for text in qualities])
    is_good = np.array([re.match("good|ok|valid|normal|$", text, re.IGNORECASE) is not None for text in qualities])
    if is_good[1:].any() or len(qualities) == 1:
        return is_good
    if len(qualities) > 2 or "bad" in qualities[1].lower():
        fix = "List those of usable readings, as in `--good-quality 192`; or pass `--good-quality all`."
        raise BadData(f"its readings have the qualities {listed(qualities[1:])}", fix)
    return np.ones(len(qualities), bool)
