"""Where a log's episodes begin and end, and the order of their rows."""

from collections.abc import Iterator

import numpy as np

from offline_rl._data.episodes import BadData
from offline_rl._data.tables.mapping import is_clock
from offline_rl._data.tables.spool import Spool
from offline_rl._data.tables.table import plain_name


class Splitter:
    def __init__(self, spool: Spool, time_was_named: bool) -> None:
        self.spool, self.time_was_named = spool, time_was_named
        self.time = "".join(spool.columns.get("time", []))

    def episodes(self) -> Iterator[np.ndarray]:
        sorts = bool(self.time) and "episode" in self.spool.columns
        for group in self._groups(by_flags=not sorts):
            ordered = self._in_time_order(group) if sorts else group
            self._require_rising_time(ordered)
            yield from np.split(ordered, np.flatnonzero(self._beginnings(ordered)) + 1) if sorts else [ordered]

    def notes(self, records: np.ndarray) -> tuple[str, ...]:
        found = {
            f"its rows were out of order, and are sorted by {self.time!r}": (np.diff(records["row"]) < 0).any(),
            f"some rows share a {self.time!r}, and keep the file's order": self.time and not self._ticks(records).all(),
        }
        return tuple(text for text, applies in found.items() if applies)

    def before_gaps(self, records: np.ndarray) -> np.ndarray | None:
        """Where a step counter jumps, the following row is not the next observation."""
        ticks = self._ticks(records)
        is_counter = len(ticks) and (ticks % 1 == 0).all() and np.median(ticks) == 1
        return np.append(ticks > 1, False) if is_counter else None

    def _ticks(self, records: np.ndarray) -> np.ndarray:
        return np.diff(self.spool.column(records, "time").astype(float))

    def _beginnings(self, records: np.ndarray) -> np.ndarray:
        """Whether each row but the first begins an episode."""
        # d3rlpy sets `terminals` on an episode's last two rows, and robomimic on every row after a success.
        roles = [] if self.spool.table.episodic else ["end"] if "end" in self.spool.columns else ["terminated", "done"]
        ends = np.logical_or.reduce([self.spool.column(records, role) for role in (*roles, "truncated")])
        return ends[:-1] | self.spool.column(records, "start")[1:] | (np.diff(records["episode"]) != 0)

    def _groups(self, by_flags: bool) -> Iterator[np.ndarray]:
        pending: list[np.ndarray] = []
        for block in self.spool.blocks():
            joined = np.concatenate([pending[-1][-1:] if pending else block[:1], block])
            begins = self._beginnings(joined) if by_flags else np.diff(joined["episode"]) != 0
            begins[0] &= bool(pending)
            first, *others = np.split(block, np.flatnonzero(begins))
            pending.append(first)
            for part in others:
                yield np.concatenate(pending)
                pending = [part]
        yield np.concatenate(pending)

    def _in_time_order(self, records: np.ndarray) -> np.ndarray:
        ticks = self._ticks(records)
        if (ticks >= 0).all():
            return records
        if plain_name(self.time) == "t" and not self.time_was_named and (ticks % 1).any():
            fix = f"Pass `--time {self.time}` to sort the rows by it, or `--time none`."
            raise BadData(f"{self.time!r} is out of order, so it may be a measurement and not the time", fix)
        return records[self.spool.column(records, "time").argsort(kind="stable")]

    def _require_rising_time(self, records: np.ndarray) -> None:
        if not self.time:
            return
        # A coarse clock can stand still between rows that are in order; a counter cannot.
        may_tie = is_clock(self.time) and (np.diff(records["row"]) > 0).all()
        if (stuck := self._ticks(records) < 0 if may_tie else self._ticks(records) <= 0).any():
            before, after = records["row"][stuck.argmax() :][:2]
            raise BadData(
                f"{self.time!r} does not rise from {self.spool.table.row_word} {before} to {after}, in one episode",
                "Remove repeated rows, name the episodes' column with --episode, or pass `--time none`.",
            )
