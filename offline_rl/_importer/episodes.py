"""Where episodes begin and end, which rows are steps, and which row really follows which."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from offline_rl._importer.jumps import JumpDetector, Moves
from offline_rl._importer.options import RowLayout
from offline_rl._importer.ordering import Log
from offline_rl._importer.rows import all_missing, as_matrix, rows_differ
from offline_rl._store.source import BadData


@dataclasses.dataclass(frozen=True)
class Layout:
    """The conventions that a log was written in. `layout.detect_layout` finds them."""

    row_layout: RowLayout = "standard"
    has_final_rows: bool = False
    """Whether an episode's last row holds an observation and no action."""
    splits_where_unchained: bool = False
    suspects_arrival: bool = False
    jumps: JumpDetector | None = None


@dataclasses.dataclass(frozen=True)
class MarkedRows:
    """Each array has an element for each record."""

    records: np.ndarray
    count: int
    """How many of the records count. One more may be there, to show what follows."""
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
    gaps: np.ndarray
    jumps: np.ndarray
    unchained: np.ndarray
    """Where, within an episode, the row's next observation is not the following row's observation."""
    linked: np.ndarray
    """Whether labels and flags put the following row in the same episode."""
    action_offset: int
    """How many rows further on a step's action and reward are."""

    def head(self, count: int) -> "MarkedRows":
        arrays = {name: value[: count + 1] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return MarkedRows(**arrays, count=count, action_offset=self.action_offset)

    @property
    def starts(self) -> np.ndarray:
        return at_previous(self.ends, first=True)

    def of_step(self, values: np.ndarray) -> np.ndarray:
        """From a column that is logged with the action, the value for each row's own step."""
        return next_values(values) if self.action_offset else values


def at_previous(marks: np.ndarray, first: bool = False) -> np.ndarray:
    """Whether the row before each row is marked."""
    return np.append(first, marks[:-1])


def at_next(marks: np.ndarray) -> np.ndarray:
    """Whether the row after each row is marked."""
    return np.append(marks[1:], False)


def before_each(pairs: np.ndarray) -> np.ndarray:
    """From a mark for each pair of neighbouring rows to one for the first row of each pair."""
    return np.append(pairs, False)


def next_values(values: np.ndarray) -> np.ndarray:
    """The value in each row's following row. The last row keeps its own."""
    return np.concatenate([values[1:], values[-1:]])


def split_episodes(log: Log, layout: Layout) -> Iterator[MarkedRows]:
    """Whole episodes, a block of rows or so at a time."""
    pending = bytearray()
    enough_bytes = 0
    for block in log.rows.blocks():
        pending += block.tobytes()
        if len(pending) < enough_bytes:
            continue
        marked = mark_rows(log, layout, np.frombuffer(pending, log.rows.dtype))
        # What the last rows are depends on those that come after them.
        ends = np.flatnonzero(marked.ends[:-3] & (marked.is_step[1:-2] | ~marked.is_cut[:-3]))
        count = int(ends[-1]) + 1 if len(ends) else 0
        if count:
            yield marked.head(count)
        pending = pending[count * block.itemsize :]
        enough_bytes = 2 * len(pending)
    yield mark_rows(log, layout, np.frombuffer(pending, log.rows.dtype))


def mark_rows(log: Log, layout: Layout, records: np.ndarray) -> MarkedRows:
    is_arrival = layout.row_layout == "arrival"
    unchained = begins_elsewhere(log, records)
    same_series = _same_series(log, records, unchained)
    terminated, truncated, flagged_end = _flags(log, layout, records)

    # A final row holds an episode's last observation, and is no step.
    is_final = gaps = jumps = np.zeros(len(records), bool)
    if layout.row_layout == "autoreset":
        is_final = at_previous(flagged_end & (same_series | (log.has_next & ~unchained)))
    elif layout.has_final_rows:
        may_be_last = at_previous(flagged_end) | flagged_end | ~same_series
        is_final = lacks_action(log, records) & at_previous(same_series) & may_be_last
    linked = at_next(is_final) | (same_series & ~flagged_end & ~is_final & (layout.row_layout != "one-step"))

    if log.clock:
        sure_gaps, _ = log.clock.gaps(log.clock.steps(records))
        gaps = before_each(sure_gaps) & linked & ~at_next(is_final & log.has_next)
    if layout.jumps:
        is_move = ~is_final if log.has_next else linked & ~gaps
        jumps = layout.jumps.find(moves_of(log, layout, records), is_move) & ~terminated
        if log.has_next and layout.jumps.smooth.sum() < 2:  # One feature is too little against the log's own word.
            jumps &= ~linked & ~unchained
    resets = jumps & log.options.split_at_jumps
    if layout.splits_where_unchained:
        resets |= unchained & ~gaps & ~at_next(is_final)
    # With no labels and no flags, a stretch between gaps is all the episode there is.
    is_cut = gaps & (log.is_one_series and not (log.clock and log.clock.is_counter))
    ends = ~linked | resets | is_cut
    is_step = ~ends if is_arrival else ~is_final
    cuts = _cuts(log, records, ends) & ~ends & at_next(is_step)

    def on_its_step(flags: np.ndarray) -> np.ndarray:
        return is_step & (at_next(flags) if is_arrival else flags | at_next(flags & is_final))

    return MarkedRows(
        records,
        len(records),
        ends=ends | cuts,
        is_cut=is_cut | cuts,
        is_step=is_step,
        follows=~ends & ~gaps & ~unchained,
        terminated=on_its_step(terminated),
        truncated=on_its_step(truncated),
        gaps=gaps,
        jumps=jumps,
        unchained=unchained & linked,
        linked=linked,
        action_offset=int(is_arrival),
    )


def lacks_action(log: Log, records: np.ndarray) -> np.ndarray:
    return all_missing(log.rows.values(records, "action"))


def begins_elsewhere(log: Log, records: np.ndarray) -> np.ndarray:
    """Whether each row has a next observation that is not the following row's observation."""
    differs = np.zeros(len(records) - 1, bool)
    observations = log.rows.values(records, "observation")
    for after, now in zip(log.rows.values(records, "next_observation"), observations, strict=False):
        differs |= rows_differ(after[:-1], now[1:].reshape(after[:-1].shape))
    return before_each(differs)


def moves_of(log: Log, layout: Layout, records: np.ndarray) -> Moves:
    """Each row's measurements, its action, and the measurements that come after them."""

    def matrix(role: str) -> np.ndarray:
        names = [name for name in log.rows.roles[role] if role == "action" or not log.rows.columns[name].is_text]
        arrays = [records["values"][name] for name in names]
        return as_matrix([array for array in arrays if array.dtype.kind == "f"], len(records))

    before = matrix("observation")
    actions = next_values(matrix("action")) if layout.row_layout == "arrival" else matrix("action")
    return Moves(before, actions, matrix("next_observation") if log.has_next else next_values(before))


def _same_series(log: Log, records: np.ndarray, unchained: np.ndarray) -> np.ndarray:
    same = (np.diff(records["episode"]) == 0) & ~log.rows.flag(records, "start")[1:]
    if log.clock:
        steps = log.clock.steps(records)
        return before_each(same & ~(steps < 0) & ~(log.time_restarts(records) & (steps == 0)))
    # With no time, only a next observation can show that an episode runs on in the next batch of files.
    same_batch = np.diff(records["batch"]) == 0
    return before_each(same & (same_batch | (log.has_next & ~unchained[:-1])))


def _flags(log: Log, layout: Layout, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Terminations, truncations, and the flags that end an episode."""
    rows = log.rows
    truncated, done, end = (rows.flag(records, role) for role in ("truncated", "done", "end"))
    terminated = rows.flag(records, "terminated") if "terminated" in rows.roles else done & ~truncated
    terminated |= rows.flag(records, "continues", 0)
    # d3rlpy sets `terminals` on an episode's last two rows, and robomimic on every row after a success.
    if log.table.episodic:  # ManiSkill's demonstrations go on after the time limit, and flag every further row.
        flagged_end = truncated & ~at_next(truncated) & ~at_previous(truncated)
    elif "end" in rows.roles or layout.row_layout == "goal-flags":
        flagged_end = truncated | end
    else:
        flagged_end = truncated | terminated | done
    return terminated, truncated | ((done | end) & ~terminated), flagged_end


def _cuts(log: Log, records: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if log.cut is None:
        return np.zeros(len(records), bool)
    if isinstance(log.cut, int):
        positions = np.arange(len(records))
        episode_starts = np.maximum.accumulate(np.where(at_previous(ends), positions, 0))
        return (positions + 1 - episode_starts) % log.cut == 0
    if not log.clock:
        raise BadData(f"`--cut {log.cut}` needs dates", "Name their column with --time, or cut by length.")
    periods = log.clock.periods(records, log.cut)
    return before_each(periods[1:] > periods[:-1])
