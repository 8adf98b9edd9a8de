"""Recognising, from a log's first rows, the convention that it was written in.

What is certain is applied, and noted. What is only likely is a fault that names the flag.
"""

import numpy as np

from offline_rl._importer.jumps import Jumps, as_matrix
from offline_rl._importer.ordering import sample_of
from offline_rl._importer.readers.table import listed
from offline_rl._importer.splitting import Rows, Splitter, earlier, later
from offline_rl._store.source import BadData, Notes

CHANCE = 0.01
"""A pattern counts if chance alone would give it less often than this."""
ARRIVAL = (
    "each episode's first row has no action or reward of its own, so a row may hold those that led to it; if so, "
    "import with `--row-layout arrival`"
)


class Habits:
    def __init__(self, splitter: Splitter, notes: Notes) -> None:
        self.splitter, self.spool, self.options, self.notes = splitter, splitter.spool, splitter.options, notes
        self.sample = sample_of(splitter.ordering.blocks())
        self.suspects_arrival = False
        rewards = [] if "reward" in self.spool.columns.formulas else self.spool.values(self.sample, "reward")
        self.earns_nothing = ~np.nan_to_num(as_matrix(rewards, len(self.sample))).any(axis=1)

        self._find_final_rows()
        rows = self._rows()
        self.moves = splitter.moves(self.sample)
        ordinary = rows.is_step & ~rows.terminated & (splitter.has_next | rows.follows)
        self.jumps = Jumps(self.moves.where(ordinary))
        if not self.options.row_layout:
            self._find_single_steps(rows)
            if not self.spool.table.episodic:
                self._find_goal_flags(rows)
                self._find_reset_rows(self._rows())
            self._suspect_arrival(self._rows())
        self._check_chain(self._rows())
        self._require_ends()
        splitter.jumps = self.jumps if self.jumps.smooth.any() and splitter.layout != "one-step" else None

    def _rows(self) -> Rows:
        return self.splitter.rows(self.sample)

    def _find_final_rows(self) -> None:
        blank = self.spool.lacks_action(self.sample)
        if blank[0] or not blank.any() or self.splitter.layout in ("arrival", "autoreset", "one-step"):
            return
        self.splitter.has_final_rows = True
        rows = self._rows()
        last = ~rows.linked
        last[-1] = len(self.sample) == self.spool.rows
        self.splitter.has_final_rows = bool(last.any() and blank[last].mean() > max(0.5, 2 * blank[~last].mean()))
        if self.splitter.has_final_rows:
            self.notes.add("", "an episode's last row has no action, and is read as its last observation")

    def _find_single_steps(self, rows: Rows) -> None:
        roles = self.spool.roles
        has_flags = roles.keys() & {"terminated", "truncated", "done", "continues", "next_observation"}
        if (
            "episode" in roles
            and not has_flags
            and not self.options.ends
            and not rows.linked.any()
            and len(rows.ends) > 1
        ):
            if any((np.diff(block["episode"]) == 0).any() for block in self.spool.blocks()):
                return
            self.splitter.layout = "one-step"
            self.notes.add(
                "", f"each {listed(roles['episode'])!r} has one row, read as a whole episode that terminates"
            )

    def _find_goal_flags(self, rows: Rows) -> None:
        """A maze marks every step at its goal as terminal, and goes on until its time runs out."""
        same_label = np.append(np.diff(self.sample["episode"]) == 0, False)
        marked = rows.terminated & ~rows.truncated & same_label
        if "end" in self.spool.roles or not marked.any() or rows.terminated.mean() > 0.95:
            return
        in_runs = marked & earlier(rows.terminated)
        if in_runs.sum() < max(3, 0.6 * marked.sum()):
            return
        if self.splitter.has_next:
            goes_on = not self.splitter.is_unchained(self.sample)[in_runs[:-1]].any()
        else:
            goes_on = bool(np.median(self.jumps.sizes(self.moves)[in_runs]) <= 2 and self.jumps.usual.any())
        if goes_on and self.spool.flag(self.sample, "truncated").any():
            self.splitter.layout = "goal-flags"
            self.notes.add(
                "",
                "its terminal flags come in runs while the rows go on, so they mark a goal and only its timeouts end "
                "episodes; `--row-layout standard` ends one at each flag",
            )
        elif goes_on:
            self.notes.add_fault(
                f"its terminal flags come in runs (first at {self.spool.place(self.sample['row'][in_runs.argmax()])}), "
                "and each ends an episode; if they only mark a goal, import again with `--row-layout goal-flags`"
            )

    def _find_reset_rows(self, rows: Rows) -> None:
        """Gymnasium's vector environments spend a step on each reset: it earns 0, and its action is ignored."""
        flagged = (rows.terminated | rows.truncated) & ~rows.linked
        same_label = np.append(np.diff(self.sample["episode"]) == 0, False)
        if self.splitter.has_next:
            after = later(flagged & np.append(~self.splitter.is_unchained(self.sample), False))
            if after.sum() < max((flagged & same_label).sum(), 1):
                return
        elif not (after := later(flagged & same_label)).any():
            return
        if self.splitter.layout != "standard" or not self.earns_nothing[after].all() or flagged[after].any():
            return
        sizes = self.jumps.sizes(self.moves)
        is_rare = self.earns_nothing[~after].mean() ** after.sum() < CHANCE
        leaps = np.median(sizes[after]) > 3
        if self.splitter.has_next and (is_rare or leaps):
            self.splitter.layout = "autoreset"
            text = "the row after each episode is the environment's reset, not a step, and is left out"
            self.notes.add("", f"{text}; `--row-layout standard` keeps it")
        elif np.median(sizes[after]) > (1.2 if is_rare else 3) * np.median(sizes[earlier(after)]) and (
            is_rare or leaps
        ):
            self.notes.add_fault(
                f"the row after each episode earns 0 and is followed by a jump (first at "
                f"{self.spool.place(self.sample['row'][after.argmax()])}), as in a vector environment that resets "
                "itself; if so, import again with `--row-layout autoreset`"
            )

    def _suspect_arrival(self, rows: Rows) -> None:
        if self.splitter.has_next or self.splitter.layout != "standard":
            return
        names, first = self.spool.roles["action"], later(~rows.linked, True)
        actions = as_matrix(self.spool.values(self.sample, "action"), len(self.sample))
        is_text = any(self.spool.readers[name].is_text for name in names)
        blank = self.spool.lacks_action(self.sample)
        idle = self.earns_nothing & (blank if is_text else ~np.nan_to_num(actions).any(axis=1))
        if first.all() or not idle[first].all() or not (first.sum() > 1 or blank[0]):
            return
        if idle[~first].mean() ** first.sum() < CHANCE:
            self.suspects_arrival = True
            self.notes.add_fault(f"{ARRIVAL}, and if not, with `--row-layout standard`")

    def _check_chain(self, rows: Rows) -> None:
        if not self.splitter.has_next or not rows.linked.any() or self.splitter.layout == "one-step":
            return
        is_chained = rows.unchained[rows.linked].mean() < 0.5
        self.splitter.splits_where_unchained = self.splitter.is_one_series or (
            is_chained and "episode" not in self.spool.roles
        )
        if not is_chained and not self.splitter.is_one_series:
            self.notes.add_fault(
                "most rows do not begin where the row before ended, as in a shuffled buffer; each transition is sound, "
                "but episodes and returns mean little; if a column gives the order, name it with --time"
            )

    def _require_ends(self) -> None:
        options, splitter = self.options, self.splitter
        is_told = options.terminated or options.episode or options.ends or options.split_at_jumps or splitter.cut
        # Rows at uneven times may as well be the visits of many patients.
        has_signs = splitter.has_next or (
            splitter.clock.is_regular if splitter.clock else self.spool.table.file_count > 1
        )
        if splitter.is_one_series and not is_told and not has_signs:
            raise BadData(
                f"none of its columns ({listed(self.spool.table.names)}) says where episodes end",
                "Name one with --episode, --terminated or --truncated. If the rows are one series, "
                "pass `--episode none`; if each stands alone, `--row-layout one-step`.",
            )
