"""Where episodes begin and end, which rows are steps, and which row really follows which."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from offline_rl._importer.jumps import Jumps, Moves, as_matrix
from offline_rl._importer.options import Layout, Options
from offline_rl._importer.ordering import Ordering, changes_file, differ
from offline_rl._importer.spool import end_to_end
from offline_rl._store.source import BadData, Notes


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each array has an element for each record. The last record is only there as what follows, unless `is_whole`."""

    records: np.ndarray
    is_whole: bool
    ends: np.ndarray
    """The last row of each episode."""
    is_cut: np.ndarray
    """Ends of our own making, after which the process went on."""
    is_step: np.ndarray
    """Whether an action was taken on the row's observation."""
    follows: np.ndarray
    """Whether the following row holds what happened next."""
    terminated: np.ndarray
    truncated: np.ndarray
    source: np.ndarray
    """The row that holds this step's action and reward."""
    gaps: np.ndarray
    jumps: np.ndarray
    unchained: np.ndarray
    """Where the row's next observation is not the following row's observation."""
    linked: np.ndarray
    """Whether labels and flags put the following row in the same episode."""

    def head(self, count: int) -> "Rows":
        arrays = {name: value[: count + 1] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return Rows(**arrays | {"source": np.minimum(arrays["source"], count)}, is_whole=False)

    @property
    def count(self) -> int:
        return len(self.records) - (not self.is_whole)

    @property
    def starts(self) -> np.ndarray:
        return later(self.ends, True)


def later(marks: np.ndarray, first: bool = False) -> np.ndarray:
    """The marks, each moved to the row after it."""
    return np.append(first, marks[:-1])


def earlier(marks: np.ndarray) -> np.ndarray:
    return np.append(marks[1:], False)


def moved_up(values: np.ndarray) -> np.ndarray:
    """Each row's following one. The last keeps its own."""
    return np.concatenate([values[1:], values[-1:]])


def _between(marks: np.ndarray) -> np.ndarray:
    """From a mark for each pair of rows to one for the first row of each pair."""
    return np.append(marks, False)


class Splitter:
    """Reads rows in the standard way, until `habits.py` has told it what is particular to this log."""

    def __init__(self, ordering: Ordering, options: Options) -> None:
        self.ordering, self.options, self.spool, self.clock = ordering, options, ordering.spool, ordering.clock
        self.roles = self.spool.roles
        self.layout: Layout = options.row_layout or "standard"
        self.has_final_rows = False
        """Whether an episode's last row holds an observation and no action."""
        self.splits_where_unchained = False
        self.jumps: Jumps | None = None
        self.has_next = "next_observation" in self.roles
        self.is_one_series = not self.spool.columns.marks_episodes and self.layout != "one-step"
        self.cut = options.cut or (options.time_limit if self.is_one_series and not self.has_next else None)
        if isinstance(self.cut, str) and not self.clock:
            raise BadData(f"`--cut {self.cut}` needs dates", "Name their column with --time, or cut by length.")

    def batches(self, notes: Notes | None = None) -> Iterator[Rows]:
        """Whole episodes, a block or so at a time."""
        pending: list[np.ndarray] = []
        wanted = size = 0
        for block in self.ordering.blocks(notes):
            pending.append(block)
            if (size := size + len(block)) < wanted:
                continue
            rows = self.rows(end_to_end(pending))
            # What the last rows are depends on those that come after them.
            ends = np.flatnonzero(rows.ends[:-3] & (rows.is_step[1:-2] | ~rows.is_cut[:-3]))
            count = int(ends[-1]) + 1 if len(ends) else 0
            if count:
                yield rows.head(count)
            pending = [rows.records[count:]]
            size, wanted = len(pending[0]), 2 * len(pending[0])
        yield self.rows(end_to_end(pending))

    def rows(self, records: np.ndarray) -> Rows:
        count, nowhere = len(records), np.zeros(len(records), bool)
        unchained = _between(self.is_unchained(records)) if self.has_next else nowhere
        linked = self._same_series(records, unchained)
        terminated, truncated, ending = self._flags(records)

        if self.layout == "autoreset":
            is_final = later(ending & (linked | (self.has_next & ~unchained)))
        else:
            is_final = self.spool.lacks_action(records) & later(linked) if self.has_final_rows else nowhere
            is_final = is_final & (later(ending) | ending | ~linked)
        linked = earlier(is_final) | (linked & ~ending & ~is_final & (self.layout != "one-step"))

        gaps = jumps = nowhere
        if self.clock:
            gaps = _between(self.clock.gaps(self.clock.ticks(records))[0]) & linked
            gaps &= ~earlier(is_final & self.has_next)
        if self.jumps:
            jumps = self.jumps.among(self.moves(records), ~is_final if self.has_next else linked & ~gaps) & ~terminated
            if self.has_next and self.jumps.smooth.sum() < 2:  # One feature is too little against the log's own word.
                jumps &= ~linked & ~unchained
        is_counter = bool(self.clock and self.clock.is_counter)
        resets = jumps & self.options.split_at_jumps
        if self.splits_where_unchained:
            resets = resets | (unchained & ~gaps & ~earlier(is_final))
        # With no labels and no flags, a stretch between gaps is all the episode there is.
        is_cut = gaps & (self.is_one_series and not is_counter)
        ends = ~linked | resets | is_cut

        is_step = ~ends if self.layout == "arrival" else ~is_final
        source = np.minimum(np.arange(count) + (self.layout == "arrival"), count - 1)
        if self.layout == "arrival":
            terminated, truncated = earlier(terminated), earlier(truncated)
        else:
            terminated, truncated = (flags | earlier(flags & is_final) for flags in (terminated, truncated))
        follows = ~ends & ~gaps & ~unchained
        if self.cut:
            cuts = self._cuts(records, ends) & ~ends & earlier(is_step)
            ends, is_cut = ends | cuts, is_cut | cuts
        return Rows(
            records,
            True,
            ends,
            is_cut,
            is_step,
            follows,
            terminated & is_step,
            truncated & is_step,
            source,
            gaps,
            jumps,
            unchained & linked,
            linked,
        )

    def moves(self, records: np.ndarray) -> Moves:
        """Each row's measurements, its action, and the measurements that come after them."""

        def matrix(role: str) -> np.ndarray:
            pairs = zip(self.roles[role], self.spool.values(records, role), strict=True)
            measured = [v for n, v in pairs if v.dtype.kind == "f" and (role == "action" or not readers[n].is_text)]
            return as_matrix(measured, len(records))

        readers = self.spool.readers
        before, actions = matrix("observation"), matrix("action")
        after = matrix("next_observation") if self.has_next else moved_up(before)
        return Moves(before, moved_up(actions) if self.layout == "arrival" else actions, after)

    def is_unchained(self, records: np.ndarray) -> np.ndarray:
        pairs = zip(
            self.spool.values(records, "next_observation"), self.spool.values(records, "observation"), strict=True
        )
        return functools.reduce(
            np.logical_or, (differ(after[:-1], now[1:].reshape(after[:-1].shape)) for after, now in pairs)
        )

    def _same_series(self, records: np.ndarray, unchained: np.ndarray) -> np.ndarray:
        same = (np.diff(records["episode"]) == 0) & ~self.spool.flag(records, "start")[1:]
        if self.clock:
            ticks = self.clock.ticks(records)
            starts_again = changes_file(records) & (self.clock.kind != "date") & (not self.ordering.is_sorted)
            return _between(same & ~(ticks < 0) & ~(starts_again & (ticks == 0)))
        # With no time, only a next observation can show that an episode runs on in the next file.
        return _between(same & (~changes_file(records) | (self.has_next & ~unchained[:-1])))

    def _flags(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Terminations, truncations, and the flags that end an episode."""
        flag = functools.partial(self.spool.flag, records)
        truncated, done, end = flag("truncated"), flag("done"), flag("end")
        terminated = flag("terminated") if "terminated" in self.roles else done & ~truncated
        terminated = terminated | flag("continues", 0)
        # d3rlpy sets `terminals` on an episode's last two rows, and robomimic on every row after a success.
        if self.spool.table.episodic:
            ending = truncated
        elif "end" in self.roles or self.layout == "goal-flags":
            ending = truncated | end
        else:
            ending = truncated | terminated | done
        return terminated, truncated | ((done | end) & ~terminated), ending

    def _cuts(self, records: np.ndarray, ends: np.ndarray) -> np.ndarray:
        if isinstance(self.cut, str):
            assert self.clock
            periods = self.clock.periods(records, self.cut)
            return _between(periods[1:] > periods[:-1])
        rows = np.arange(len(records))
        return (rows + 1 - np.maximum.accumulate(np.where(later(ends), rows, 0))) % (self.cut or 1) == 0
