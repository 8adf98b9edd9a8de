"""Recognising, from a log's first rows, the conventions that it was written in.

What is certain is applied, and noted. What is only likely is a fault that names the flag.
"""

import dataclasses

import numpy as np

from offline_rl._importer.episodes import (
    Layout,
    MarkedRows,
    at_next,
    at_previous,
    before_each,
    begins_elsewhere,
    lacks_action,
    mark_rows,
    moves_of,
)
from offline_rl._importer.jumps import JumpDetector
from offline_rl._importer.options import RowLayout
from offline_rl._importer.ordering import Log
from offline_rl._importer.readers.table import listed, plain_name
from offline_rl._importer.rows import as_matrix
from offline_rl._store.source import BadData, Notes

CHANCE = 0.01
"""A pattern counts if chance alone would give it less often than this."""
ARRIVAL = (
    "each episode's first row has no action or reward of its own, so a row may hold those that led to it; if so, "
    "import with `--row-layout arrival`"
)


def detect_layout(log: Log, sample: np.ndarray, stored: RowLayout | None, notes: Notes) -> Layout:
    """`stored` is the row layout of the store that the log is added to, which holds for it too."""
    _require_clear_flags(log, sample)
    told = log.options.row_layout or log.table.row_layout
    layout = Layout(told or "standard")
    if layout.row_layout in ("standard", "goal-flags") and _has_final_rows(log, layout, sample):
        layout = dataclasses.replace(layout, has_final_rows=True)
        notes.add("", "an episode's last row has no action, and is read as its last observation")

    marked = mark_rows(log, layout, sample)
    moves = moves_of(log, layout, sample)
    jumps = JumpDetector(moves.where(marked.is_step & ~marked.terminated & (log.has_next | marked.follows)))
    if not told:
        sizes = jumps.sizes(moves) if jumps.usual.any() else np.full(len(sample), np.nan)
        layout = dataclasses.replace(layout, row_layout=_row_layout(log, marked, sizes, stored, notes))
        marked = mark_rows(log, layout, sample)
        may_arrive = layout.row_layout == "standard" and not log.has_next and not log.table.is_joined
        if may_arrive and _first_rows_are_idle(log, marked):
            layout = dataclasses.replace(layout, suspects_arrival=True)
            notes.add_fault(f"{ARRIVAL}, and if not, with `--row-layout standard`")
    if not stored:
        _require_ends(log)
    if layout.row_layout == "one-step":
        return layout
    splits = _splits_where_unchained(log, marked, notes)
    may_hide_resets = jumps.smooth.any() and (log.options.split_at_jumps or not _logs_true_successors(log, marked))
    return dataclasses.replace(layout, splits_where_unchained=splits, jumps=jumps if may_hide_resets else None)


def _require_clear_flags(log: Log, sample: np.ndarray) -> None:
    """`done` beside `terminal` usually marks every end. If it does not, either may be the task's own."""
    rows = log.rows
    if "done" not in rows.roles or "terminated" not in rows.roles or log.options.terminated or log.options.truncated:
        return
    (terminal,) = rows.roles["terminated"]
    (done,) = rows.roles["done"]
    is_vague = plain_name(terminal) in ("terminal", "terminals") and "truncated" not in rows.roles
    unmatched = rows.flag(sample, "terminated") & ~rows.flag(sample, "done")
    if is_vague and unmatched.any() and not log.options.row_layout:
        raise BadData(
            f"{terminal!r} is set on {rows.place(sample['row'][unmatched.argmax()])}, where {done!r} is not",
            f"Pass `--terminated {done} --truncated {terminal}` if {terminal!r} marks the step limit, as in SCOPE-RL; "
            f"or `--terminated {terminal} --truncated {done}` if it marks the task's end.",
        )


def _logs_true_successors(log: Log, marked: MarkedRows) -> bool:
    """Whether the next observation at the known ends is not the reset. A reset elsewhere would then show as well."""
    ends = ~marked.linked[:-1]
    return log.has_next and bool(ends.any()) and begins_elsewhere(log, marked.records)[:-1][ends].mean() > 0.9


def _has_final_rows(log: Log, layout: Layout, sample: np.ndarray) -> bool:
    blank = lacks_action(log, sample)
    if blank[0] or not blank.any():
        return False
    last = ~mark_rows(log, dataclasses.replace(layout, has_final_rows=True), sample).linked
    last[-1] = len(sample) == len(log.rows)
    return bool(last.any() and blank[last].mean() > max(0.5, 2 * blank[~last].mean()))


def _row_layout(log: Log, marked: MarkedRows, sizes: np.ndarray, stored: RowLayout | None, notes: Notes) -> RowLayout:
    """`sizes` has each row's change of observation, in usual steps."""
    if stored in (None, "one-step") and _has_single_steps(log, marked, is_stored_so=bool(stored)):
        labels = listed(log.rows.roles["episode"])
        notes.add("", f"each {labels!r} has one row, read as a whole episode that terminates")
        return "one-step"
    # DeepMind's environments give a discount with each observation, and Dreamer and ExORL log them so.
    has_discount = plain_name("".join(log.rows.roles.get("continues", ()))).startswith("discount")
    looks_ahead = log.has_next or any(formula.looks_ahead for formula in log.columns.formulas.values())
    if has_discount and not looks_ahead and stored != "standard" and _first_rows_are_idle(log, marked, least=1):
        text = "each episode's first row is idle, so it is read with `--row-layout arrival`"
        notes.add("", f"{text}: a row holds the action and the reward that led to it")
        return "arrival"
    if log.table.episodic:
        return "standard"
    if stored == "goal-flags" or _has_goal_flags(log, marked, sizes, notes):
        notes.add(
            "",
            "its terminal flags come in runs while the rows go on, so they mark a goal and only its timeouts end "
            "episodes; `--row-layout standard` ends one at each flag",
        )
        return "goal-flags"
    if stored == "autoreset" or _has_reset_rows(log, marked, sizes, notes):
        text = "the row after each episode is the environment's reset, not a step, and is left out"
        notes.add("", f"{text}; `--row-layout standard` keeps it")
        return "autoreset"
    return "standard"


def _has_single_steps(log: Log, marked: MarkedRows, is_stored_so: bool) -> bool:
    has_flags = log.rows.roles.keys() & {"terminated", "truncated", "done", "continues", "next_observation"}
    if not log.has_labels or has_flags or log.options.ends:
        return False
    if not is_stored_so and (marked.linked.any() or marked.count == 1):
        return False
    repeats = sum(int((np.diff(block["episode"]) == 0).sum()) for block in log.rows.overlapping_blocks())
    if not is_stored_so:
        return not repeats
    if repeats < 0.1 * len(log.rows):  # As with a customer who comes again.
        return True
    if log.clock and marked.linked[0]:  # The stored episodes had only just begun.
        return False
    raise BadData(
        "the store has one row for each episode, and the added rows have several",
        "Pass `--row-layout one-step` if each row stands alone, or `--row-layout standard` if they form episodes.",
    )


def _same_label(marked: MarkedRows) -> np.ndarray:
    return before_each(np.diff(marked.records["episode"]) == 0)


def _earns_nothing(log: Log, records: np.ndarray) -> np.ndarray:
    rewards = [] if "reward" in log.columns.formulas else log.rows.values(records, "reward")
    return ~np.nan_to_num(as_matrix(rewards, len(records))).any(axis=1)


def _has_goal_flags(log: Log, marked: MarkedRows, sizes: np.ndarray, notes: Notes) -> bool:
    """A maze marks every step at its goal as terminal, and goes on until its time runs out."""
    flagged = marked.terminated & ~marked.truncated & _same_label(marked)
    in_runs = flagged & at_next(marked.terminated)
    if "end" in log.rows.roles or marked.terminated.mean() > 0.95 or in_runs.sum() < max(3, 0.6 * flagged.sum()):
        return False
    goes_on = (
        not begins_elsewhere(log, marked.records)[in_runs].any() if log.has_next else np.median(sizes[in_runs]) <= 2
    )
    has_timeouts = log.rows.flag(marked.records, "truncated").any()
    if goes_on and not has_timeouts:
        notes.add_fault(
            f"its terminal flags come in runs (first at {log.rows.place(marked.records['row'][in_runs.argmax()])}), "
            "and each ends an episode; if they only mark a goal, import again with `--row-layout goal-flags`"
        )
    return bool(goes_on and has_timeouts)


def _has_reset_rows(log: Log, marked: MarkedRows, sizes: np.ndarray, notes: Notes) -> bool:
    """Gymnasium's vector environments spend a step on each reset: it earns 0, and its action is ignored."""
    flagged = (marked.terminated | marked.truncated) & ~marked.linked
    within_label = flagged & _same_label(marked)
    suspects = at_previous(flagged & ~begins_elsewhere(log, marked.records) if log.has_next else within_label)
    earns_nothing = _earns_nothing(log, marked.records)
    if suspects.sum() < max(within_label.sum(), 1) or not earns_nothing[suspects].all() or flagged[suspects].any():
        return False
    is_rare = earns_nothing[~suspects].mean() ** suspects.sum() < CHANCE
    leap = np.median(sizes[suspects])
    if not is_rare and not leap > 3:
        return False
    if not log.has_next and leap > (1.2 if is_rare else 3) * np.median(sizes[at_next(suspects)]):
        notes.add_fault(
            f"the row after each episode earns 0 and is followed by a jump (first at "
            f"{log.rows.place(marked.records['row'][suspects.argmax()])}), as in a vector environment that resets "
            "itself; if so, import again with `--row-layout autoreset`"
        )
    return log.has_next


def _first_rows_are_idle(log: Log, marked: MarkedRows, least: int = 2) -> bool:
    """In a log of what led to each observation, an episode's first row has a blank or zero action, and no reward."""
    records = marked.records
    first = at_previous(~marked.linked, first=True)
    blank = no_action = lacks_action(log, records)
    if not any(log.rows.columns[name].is_text for name in log.rows.roles["action"]):
        no_action = ~np.nan_to_num(as_matrix(log.rows.values(records, "action"), len(records))).any(axis=1)
    idle = no_action & _earns_nothing(log, records)
    if first.all() or not idle[first].all() or not (first.sum() >= least or blank[0]):
        return False
    return bool(idle[~first].mean() ** first.sum() < CHANCE)


def _splits_where_unchained(log: Log, marked: MarkedRows, notes: Notes) -> bool:
    """Whether an episode ends where the following row does not begin at a row's next observation."""
    if not log.has_next or not marked.linked.any():
        return False
    if log.is_one_series:
        return True
    if marked.unchained[marked.linked].mean() < 0.5:
        return not log.has_labels
    notes.add_fault(
        "most rows do not begin where the row before ended, as in a shuffled buffer; each transition is sound, "
        "but episodes and returns mean little; if a column gives the order, name it with --time"
    )
    return False


def _require_ends(log: Log) -> None:
    options = log.options
    is_told = options.terminated or options.episode or options.ends or options.split_at_jumps or log.cut
    # Rows at uneven times may as well be the visits of many patients.
    is_evident = log.has_next or (log.clock.is_regular if log.clock else len(log.rows.files) > 1)
    if log.is_one_series and not is_told and not is_evident:
        raise BadData(
            f"none of its columns ({listed(log.table.names)}) says where episodes end",
            "Name one with --episode, --terminated or --truncated. If the rows are one series, "
            "pass `--episode none`; if each stands alone, `--row-layout one-step`.",
        )
