"""Putting a log's rows in the order in which they happened."""

import collections
import re
from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl._importer.clock import Clock
from offline_rl._importer.mapping import COUNTER_NAMES, is_clock
from offline_rl._importer.options import Options
from offline_rl._importer.readers import table
from offline_rl._importer.readers.table import FILE_SHIFT, plain_name
from offline_rl._importer.spool import Spool, end_to_end
from offline_rl._store.source import BadData, Notes

SAMPLE_ROWS = 2**16
SAMPLE_BYTES = 2**24
BUCKET_BYTES = 2**23


def sample_of(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The first rows, from which a log's habits are learned."""
    parts: list[np.ndarray] = []
    for block in blocks:
        parts.append(block)
        if (rows := sum(map(len, parts))) >= SAMPLE_ROWS or (rows * block.itemsize >= SAMPLE_BYTES and rows >= 32):
            break
    return end_to_end(parts)


def overlapping(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each block, after the last row of the one before."""
    before = None
    for block in blocks:
        yield block if before is None else end_to_end([before, block])
        before = block[-1:]


def changes_file(records: np.ndarray) -> np.ndarray:
    return np.diff(records["row"] >> FILE_SHIFT) != 0


class Ordering:
    """Brings each label's rows together, in the order of the labels' first rows, and sorts them by time if need be."""

    def __init__(self, spool: Spool, options: Options, notes: Notes) -> None:
        self.spool, self.options, self.notes = spool, options, notes
        self.has_labels, self.is_sorted = "episode" in spool.roles, False
        self._bucket_rows = max(min(BUCKET_BYTES // spool.dtype.itemsize, 8 * table.CHUNK_ROWS), 1)
        if self.has_labels and self._is_interleaved():
            self._sort_by_label(None)
            notes.add("", "its episodes were interleaved, and are put in order")
        self.clock = self._clock("time")
        if self.clock and options.row_layout != "one-step":
            self._put_in_time_order(self.clock)
        self.second_clock = self._clock("clock")

    def blocks(self, notes: Notes | None = None) -> Iterator[np.ndarray]:
        """The rows in order, without those that were logged twice."""
        clock = self.clock
        # A coarse clock stands still between rows, which may then be alike by chance.
        if not clock or self.options.row_layout == "one-step" or (clock.tie_share > 0.2 and not self.is_sorted):
            yield from self.spool.blocks()
            return
        for number, block in enumerate(overlapping(self.spool.blocks())):
            is_inside = ~self._boundaries(block) | ((np.diff(block["episode"]) == 0) & clock.is_past_start(block)[1:])
            at = np.flatnonzero((np.diff(clock.times(block)) == 0) & is_inside)
            for field in self.spool.fields.values() if len(at) else ():
                at = at[~differ(block[field][at], block[field][at + 1], exactly=True)] if len(at) else at
            if notes:
                text = "repeats the row before it in time and in every value, and is left out"
                notes.add_each(block["row"][at + 1], self.spool.place, text)
            if len(kept := (np.delete(block, at + 1) if len(at) else block)[bool(number) :]):
                yield kept

    def _clock(self, role: str) -> Clock | None:
        if role not in self.spool.times:
            return None
        try:
            return Clock(
                role,
                self.spool.times[role],
                sample_of(self.spool.blocks()),
                self.options.max_gap if role == "time" else None,
            )
        except BadData:
            if role == "time":
                raise
            self.spool.forget(role)
            return None

    def _boundaries(self, records: np.ndarray) -> np.ndarray:
        """Between which rows the time may start again."""
        found = np.diff(records["episode"]) != 0
        if self.is_sorted:
            return found
        flag = self.spool.flag
        ends = np.logical_or.reduce([flag(records, role) for role in ("terminated", "truncated", "done", "end")])
        found |= ends[:-1] | flag(records, "start")[1:]
        return found | changes_file(records) if self.clock and self.clock.kind != "date" else found

    def _put_in_time_order(self, clock: Clock) -> None:
        count, first_fall = self._survey(clock)
        if self.spool.columns.time_is_guess and not self._confirm_guess(clock, count, first_fall):
            self.spool.forget("time")
            self.clock = None
            return
        if count["set back"] * 2 < count["rises"] or not count["set back"]:
            if not count["falls"] or not (count["unmarked falls"] or self.has_labels):
                return
            starts_again = clock.repeats or not (self.has_labels or clock.whole or clock.kind == "date")
            if starts_again and not count["falls part of the way"] and count["unmarked falls"] <= count["rises"]:
                return
        if plain_name(clock.name) == "t" and self.options.time is None and not clock.whole:
            fix = f"Pass `--time {clock.name}` if it is the time, or `--time none` if it is a measurement."
            raise BadData(f"{clock.name!r} is out of order, so it may be a measurement and not the time", fix)
        self._sort_by_label(clock) if self.has_labels else self._sort_by_time(clock, count, first_fall)
        self.is_sorted, self.clock = True, self._clock("time")
        assert self.clock
        self.clock.may_be_set_back = False
        self.notes.add("", f"its rows were out of order (first at {first_fall}), and are sorted by {clock.name!r}")

    def _survey(self, clock: Clock) -> tuple[collections.Counter[str], str]:
        count: collections.Counter[str] = collections.Counter()
        first_fall = ""
        for block in overlapping(self.spool.blocks()):
            ticks, same = clock.ticks(block), np.diff(block["episode"]) == 0
            unmarked = ~self._boundaries(block)
            falls, set_back = same & (ticks < 0), same & clock.set_back(block)
            found = {
                "rises": same & (ticks > 0),
                "ties": unmarked & (ticks == 0),
                "set back": set_back,
                "falls": falls,
                "unmarked falls": falls & unmarked,
                "falls part of the way": falls & (unmarked | self.has_labels) & clock.is_past_start(block)[1:],
            }
            count.update({key: int(where.sum()) for key, where in found.items()})
            if not first_fall and (falls | set_back).any():
                first_fall = self.spool.place(block["row"][(falls | set_back).argmax() + 1])
        return count, first_fall

    def _confirm_guess(self, clock: Clock, count: collections.Counter[str], first_fall: str) -> bool:
        """Whether a column that is only named like a time behaves like one. Asks where that would reorder the rows."""
        name, observed = plain_name(clock.name), clock.name in self.spool.roles["observation"]
        is_named_so = bool(re.fullmatch(COUNTER_NAMES, name)) or (observed and (clock.whole or name != "t"))
        if not count["rises"] + count["falls"]:
            return False
        in_order = not count["unmarked falls"] and (clock.repeats or not count["falls"] or not self.has_labels)
        if clock.kind != "number":
            if in_order:  # Rows that share a date, such as a day's hours, say nothing of gaps.
                return clock.tie_share <= 0.2
            if re.fullmatch("date|date_?time", name) and not (clock.repeats and self.has_labels):
                return True
        elif in_order:
            return not count["ties"] and clock.is_regular
        elif clock.repeats or not is_named_so:
            return False
        elif clock.is_counter and self.has_labels and not re.fullmatch(COUNTER_NAMES, name):
            return True
        raise BadData(
            f"{clock.name!r} looks like the time, and is out of order at {first_fall}",
            f"Pass `--time {clock.name}` to sort the rows by it, or `--time none` if it is not their time.",
        )

    def _is_interleaved(self) -> bool:
        heads = bytearray()
        for number, block in enumerate(overlapping(self.spool.blocks())):
            labels = block["episode"][np.append(not number, np.diff(block["episode"]) != 0)]
            if len(np.unique(labels)) < len(labels):
                return True
            heads += labels.tobytes()
        labels = np.frombuffer(heads, np.int64)
        labels.sort()
        return bool((labels[1:] == labels[:-1]).any())

    def _sort_by_label(self, clock: Clock | None) -> None:
        labels, counts = self._label_counts()
        by_hash = labels.argsort()
        hashes, buckets = labels[by_hash], (counts.cumsum() - counts) // self._bucket_rows

        def rank(records: np.ndarray) -> np.ndarray:
            return by_hash[hashes.searchsorted(records["episode"])]

        self.spool.sort(
            lambda records: buckets[rank(records)],
            lambda records: [rank(records), *([clock.times(records)] if clock else [])],
        )

    def _label_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each label in the order of its first row, and how many rows it has."""

        def merged(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
            labels, counts = map(np.concatenate, zip(*parts, strict=True))
            found, firsts, positions = np.unique(labels, return_index=True, return_inverse=True)
            return found[order := firsts.argsort()], np.bincount(positions, counts).astype(np.int64)[order]

        parts, pending = [], 0
        for block in self.spool.blocks():
            parts.append((block["episode"].copy(), np.ones(len(block), np.int64)))
            if (pending := pending + len(block)) > max(len(parts[0][0]), SAMPLE_ROWS):
                parts, pending = [merged(parts)], 0
        return merged(parts)

    def _sort_by_time(self, clock: Clock, count: collections.Counter[str], first_fall: str) -> None:
        stride = max(self._bucket_rows // 64, 1)
        edges = np.sort(np.concatenate([clock.times(block)[::stride].copy() for block in self.spool.blocks()]))[::64]
        self.spool.sort(lambda records: edges.searchsorted(clock.times(records)), lambda r: [clock.times(r)])
        # Late rows and misplaced files move whole. Series that run side by side are dealt together like cards.
        moves = ties = 0
        for block in overlapping(self.spool.blocks()):
            moves += int((abs(np.diff(block["row"])) > 3).sum())
            ties += int((np.diff(clock.times(block)) == 0).sum())
        turns = min(count["falls"] + count["set back"], count["rises"])
        if moves - 2 * ties > 4 * turns + self.spool.table.file_count + 1 and turns * 5 < self.spool.rows:
            raise BadData(
                f"{clock.name!r} goes back at {first_fall}, and the later rows overlap the earlier ones in time",
                f"If they are different series, name the column that tells them apart with --episode{self._or_file}.",
            )

    @property
    def _or_file(self) -> str:
        return " (`file` is each row's file)" if self.spool.table.file_count > 1 else ""

    def require_rising(self, records: np.ndarray, linked: np.ndarray, notes: Notes) -> None:
        """Refuse two rows of one episode at one time, unless a coarse clock stands still between rows in order."""
        if not self.clock or not len(at := np.flatnonzero(linked & (self.clock.ticks(records) == 0))):
            return
        clock, rows = self.clock, records["row"]
        episodes = np.append(0, (~linked).cumsum())
        reordered = np.isin(episodes[at], episodes[:-1][linked & (np.diff(rows) < 0)])
        is_coarse = is_clock(clock.name) or clock.kind != "number"
        is_one_series = self.spool.columns.marks_episodes or self.options.terminated or self.options.episode
        if is_coarse and is_one_series and not reordered.any():
            text = (
                f"shares its {clock.name!r} with the row before; such rows keep the file's order; if they belong to "
                "different series, import again with their column in --episode"
            )
            notes.add_each(rows[at + 1], self.spool.place, text, fault=True)
            return
        first = at[reordered.argmax()]
        before, after = map(self.spool.place, rows[first : first + 2])
        after = after.removeprefix(f"{self.spool.table.row_word} ")
        fault = f"{clock.name!r} does not rise from {before} to {after}, in one episode"
        if clock.on_change_night(clock.times(records)[first : first + 1]).any():
            fix = "Write the times in UTC or with their offset, or put the rows in the order in which they were logged."
            raise BadData(f"{fault}; the clock change at the end of summer time repeats an hour", fix)
        fix = f"If the rows belong to different series, name their column with --episode{self._or_file}."
        alone = ""
        if is_coarse and not is_one_series and not reordered.any():
            alone = " If each stands alone, pass `--row-layout one-step`; if they are one series, `--episode none`."
        raise BadData(fault, f"{fix}{alone} If one corrects the other, remove the wrong one.")


def differ(one: np.ndarray, other: np.ndarray, exactly: bool = False) -> np.ndarray:
    """Whether each row differs by more than rounding. A missing value differs from nothing, unless `exactly`."""
    if one.dtype.kind != "f":
        found = one != other
    elif exactly:
        found = (one != other) & ~(np.isnan(one) & np.isnan(other))
    else:
        with np.errstate(invalid="ignore"):
            found = abs(one - other) > np.minimum(1e-6 * (1 + abs(one)), 1e-4)
    return found.any(axis=tuple(range(1, found.ndim)))
