"""From rows to transitions: the values of each step, and whether it is sure to have happened."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from offline_rl._importer.clock import Clock
from offline_rl._importer.columns import is_clock, measure_role
from offline_rl._importer.episodes import (
    Layout,
    MarkedRows,
    at_next,
    at_previous,
    before_each,
    next_values,
    split_episodes,
)
from offline_rl._importer.formula import Convert
from offline_rl._importer.layout import ARRIVAL
from offline_rl._importer.options import measure_of
from offline_rl._importer.ordering import Log, different_series_fix
from offline_rl._importer.rows import MOST_NAMED, as_matrix, name_cells, per_row
from offline_rl._importer.spaces import Encoder
from offline_rl._importer.survey import FLOAT32_MAX, HUGE
from offline_rl._schema.codec import filled_forward, listed_codes
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.source import DROP_HINT, BadData, Notes, Transitions
from offline_rl._store.store import measure_path
from offline_rl._store.validation import as_stored

Values = Mapping[str, np.ndarray]
"""The observation's columns, by name."""


def make_transitions(log: Log, layout: Layout, encoder: Encoder, notes: Notes) -> Iterator[Transitions]:
    lost_rows = kept_rows = 0
    lost_reward = kept_reward = 0.0
    for marked in split_episodes(log, layout):
        transitions, lost = _Block(log, layout, encoder, marked, notes).convert()
        lost_rows += len(lost)
        lost_reward += np.nansum(abs(lost))
        if transitions:
            kept_rows += len(transitions.rewards)
            kept_reward += abs(transitions.rewards).sum()
            yield transitions
    total = lost_reward + kept_reward
    if not log.options.ends and lost_reward > 0.2 * total and lost_reward * kept_rows > 3 * kept_reward * lost_rows:
        notes.add_fault(
            f"the episodes' last rows hold {lost_reward / total:.0%} of the reward, and training never sees them; "
            "if a column marks where the task ends, import again with it as --terminated; if the task ends with every "
            "episode, as with a patient's outcome, with `--ends terminal`"
        )


@dataclasses.dataclass(frozen=True)
class _Block:
    """Some whole episodes."""

    log: Log
    layout: Layout
    encoder: Encoder
    marked: MarkedRows
    notes: Notes

    def convert(self) -> tuple[Transitions | None, np.ndarray]:
        """The transitions, if there are any; and the rewards of the last rows that are none."""
        marked = self.marked
        is_step = marked.is_step & (np.arange(len(marked.records)) < marked.count)
        is_last = is_step & (marked.ends | at_next(marked.ends & ~marked.is_step))
        episodes = marked.starts.cumsum() - 1
        step_counts = np.bincount(episodes, is_step).astype(np.int64)
        if self.log.clock:
            self._require_rising_time(self.log.clock)
        terminated, truncated = self._endings(is_last, step_counts[episodes])

        now = {name: self._filled(name) for name in self.log.rows.roles["observation"]}
        after, has_after = self._next_observations(now)
        rewards = self._rewards(now, after, has_after)
        actions = [marked.of_step(values) for values in self._values("action")]
        # Nothing is bootstrapped from a termination, so its own observation can stand in for an unknown successor.
        after_is_finite = _finite(*after.values())
        stands_in = terminated & (is_last | self.log.has_next) & ~(has_after & after_is_finite)
        if stands_in.any():
            after = {name: np.where(per_row(stands_in, now[name]), now[name], after[name]) for name in now}
        has_after = has_after | stands_in

        formula = self.log.columns.formulas.get("reward")
        reward_is_unseen = ~marked.follows & ~np.isfinite(rewards) & bool(formula and formula.looks_ahead)
        is_valid = _finite(*now.values(), *actions) & (_finite(rewards) | reward_is_unseen)
        is_valid &= after_is_finite | stands_in | ~has_after
        is_lost = is_last & ~has_after & ~marked.gaps
        self._note_episodes(is_lost, "the last observation is missing, so the last transition is dropped")
        self._drop_or_refuse(is_step & ~is_valid, rewards)
        self._note_breaks(is_step & is_valid)
        text = (
            "terminates, and next() in the reward finds no row after it, so training never sees this termination; "
            "add a last row with the observation and no action, or write the reward without next()"
        )
        self._note_rows(is_step & reward_is_unseen & terminated, text, fault=True)
        keep = is_step & is_valid & has_after & ~reward_is_unseen
        if self.log.has_next and self.log.options.split_at_jumps:
            keep &= ~marked.jumps
        masks, next_masks, keep = self._masks(actions, terminated, keep)

        lengths = np.bincount(episodes[keep], minlength=len(step_counts))
        is_stored = lengths > 0
        self._note_episodes(~is_stored[episodes], "has no transition, and is left out")
        if not keep.any():
            return None, rewards[is_lost]
        truncated = (truncated & is_last)[keep]
        last_kept = lengths[is_stored].cumsum() - 1
        truncated[last_kept] |= ~terminated[keep][last_kept]
        is_earned = is_step & _finite(rewards)
        returns = _sums(rewards[is_earned], np.bincount(episodes[is_earned], minlength=len(lengths)))
        stored_actions = self._encode_actions(actions, keep)
        info_columns = zip(self.log.rows.roles.get("info", ()), self._values("info"), strict=True)
        infos = {tuple(name.split("/")[1:] or [name]): values[keep] for name, values in info_columns}
        for name, _ in map(measure_of, self.log.options.measure):
            values = self._evaluate(measure_role(name), now, after, has_after)
            self._note_rows(keep & ~_finite(values), f"the measure {name!r} has no value, and its mean leaves it out")
            infos[measure_path(name)] = np.where(_finite(values), values, np.nan)[keep]
        transitions = Transitions(
            self._encode_observations([*now.values(), *masks], keep),
            self._encode_observations([*after.values(), *next_masks], keep),
            stored_actions,
            rewards[keep],
            terminated[keep],
            truncated,
            lengths=lengths[is_stored],
            logged_steps=step_counts[is_stored],
            logged_returns=returns[is_stored],
            infos=infos,
            propensities=self._propensities(keep, stored_actions) if "propensity" in self.log.rows.roles else None,
        )
        return transitions, rewards[is_lost]

    def _endings(self, is_last: np.ndarray, episode_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Terminations and truncations, after --ends and --time-limit."""
        marked = self.marked
        options = self.log.options
        terminated = marked.terminated.copy()
        truncated = marked.truncated.copy()
        is_cut = marked.is_cut | at_next(marked.is_cut & ~marked.is_step)
        unflagged = is_last & ~terminated & ~truncated & ~is_cut
        if options.ends == "truncated":
            terminated &= ~is_last
            truncated |= is_last
        elif options.ends == "terminal" or self.layout.row_layout == "one-step":
            terminated |= unflagged
        else:
            self._note_episodes(unflagged, "ends with neither flag, and is stored as truncated")
        if options.time_limit:
            timed_out = is_last & (episode_steps >= options.time_limit)
            terminated &= ~timed_out
            truncated |= timed_out
            too_long = is_last & (episode_steps > options.time_limit)
            self._note_episodes(too_long, "is longer than --time-limit; --cut would cut it")
        text = "terminated before its last step; the flags are kept, so those steps do not bootstrap"
        self._note_episodes(terminated & ~is_last, text)
        return terminated, truncated

    def _filled(self, name: str) -> np.ndarray:
        values = np.ascontiguousarray(self.marked.records["values"][name])
        limit = self.log.options.fill_forward
        if not limit or values.dtype.kind != "f" or not np.isnan(values).any():
            return values
        filled = filled_forward(values, self.marked.starts | at_previous(~self.marked.follows), limit)
        changed = (np.isnan(values) & ~np.isnan(filled)).reshape(len(values), -1).any(axis=1)
        self._note_rows(changed, f"{name!r} is missing, and keeps its last value")
        return filled

    def _next_observations(self, now: Values) -> tuple[Values, np.ndarray]:
        """Each row's next observation, and whether it is known."""
        if not self.log.has_next:
            return {name: next_values(values) for name, values in now.items()}, self.marked.follows
        after = {}
        for name, logged in zip(now, self._values("next_observation"), strict=True):
            after[name] = logged.reshape(now[name].shape)
            if self.log.options.fill_forward and logged.dtype.kind == "f":
                after[name] = np.where(np.isnan(after[name]), self._one_step_later(now[name]), after[name])
        if not self.log.table.inferred:
            return after, np.ones(len(self.marked.records), bool)
        # Where an episode ends within its array, the array's next row is the start of another.
        records = self.marked.records
        is_inside = before_each((np.diff(records["row"]) == 1) & (np.diff(records["episode"]) == 0))
        return after, ~(is_inside & ~self.marked.linked)

    def _one_step_later(self, values: np.ndarray) -> np.ndarray:
        return np.where(per_row(self.marked.follows, values), next_values(values), np.nan)

    def _evaluate(self, role: str, now: Values, after: Values, has_after: np.ndarray) -> np.ndarray:
        def lookup(name: str, is_next: bool, convert: Convert) -> np.ndarray:
            column = self.log.rows.columns[name]
            values = now.get(name, self.marked.records["values"][name])
            if not is_next:
                return column.logged(values, convert)
            if name in after:
                return np.where(has_after, column.logged(after[name], convert), np.nan)
            return self._one_step_later(column.logged(values, convert))

        return self.marked.of_step(self.log.columns.formulas[role].evaluate(lookup, len(self.marked.records)))

    def _rewards(self, now: Values, after: Values, has_after: np.ndarray) -> np.ndarray:
        marked = self.marked
        if "reward" in self.log.columns.formulas:
            return self._evaluate("reward", now, after, has_after)
        if "reward" not in self.log.rows.roles:
            return np.zeros(len(marked.records))
        logged = self._values("reward")[0].ravel()
        rewards = marked.of_step(logged).copy()
        is_nonzero = np.nan_to_num(logged) != 0
        if self.layout.row_layout != "arrival":
            outcomes = ~marked.is_step & is_nonzero
            self._note_rows(outcomes, "has a reward and no action; the reward is added to the step before it")
            rewards[at_next(outcomes)] += logged[1:][outcomes[1:]]
        elif not self.log.cut:
            self._note_rows(
                marked.starts & is_nonzero, "holds a reward that no logged action led to, which is left out"
            )
        return rewards

    def _masks(
        self, actions: Sequence[np.ndarray], terminated: np.ndarray, keep: np.ndarray
    ) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """The mask's columns, the next mask's, and `keep` without the steps that those rule out."""
        masks = self._values("action_mask")
        if not masks:
            return [], [], keep
        next_masks = self._values("next_action_mask") or list(map(self._one_step_later, masks))
        part_starts = np.cumsum([0, *self.encoder.choice_counts[:-1]])
        is_legal_next = as_matrix(next_masks, len(keep)) == 1
        has_choice = np.logical_or.reduceat(is_legal_next, part_starts, axis=1)
        unknown = ~np.asarray(has_choice.all(axis=1))
        self._note_rows(keep & unknown & ~terminated, "no legal next action is known; its transition is dropped")
        keep = keep & (~unknown | terminated)

        places = self.encoder.chosen(self._encode_actions(actions, keep)) + part_starts
        illegal = np.zeros_like(keep)
        illegal[keep] = (np.take_along_axis(as_matrix(masks, len(keep))[keep], places, axis=1) == 0).any(axis=1)
        if illegal.any() and not self.log.options.drop_invalid:
            named = [codes for name in self.log.rows.roles["action"] for codes in self.encoder.choices.get(name, ())]
            order = "; ".join(map(listed_codes, named or map(range, self.encoder.choice_counts)))
            raise BadData(
                f"the action on {self._place(illegal.argmax())} is one that its mask rules out "
                f"({illegal.sum():,} of {keep.sum():,} such steps)",
                f"A mask holds 1 for a legal action, in the order {order}; --action-codes sets that order. "
                "If only a few steps broke the rules, --drop-invalid leaves them out.",
            )
        self._note_rows(illegal, "its mask rules out its action; its transition is dropped")
        return masks, [np.where(per_row(unknown, mask), 1.0, mask) for mask in next_masks], keep & ~illegal

    def _encode_observations(self, columns: Sequence[np.ndarray], keep: np.ndarray) -> list[np.ndarray]:
        arrays = self.encoder.observations([values[keep] for values in columns])
        return self._in_stored_types(arrays, self.encoder.description.observations, keep)

    def _encode_actions(self, columns: Sequence[np.ndarray], keep: np.ndarray) -> list[np.ndarray]:
        arrays = self.encoder.actions([values[keep] for values in columns])
        return self._in_stored_types(arrays, self.encoder.description.actions, keep)

    def _in_stored_types(
        self, arrays: Sequence[np.ndarray], fields: Sequence[SpaceField], keep: np.ndarray
    ) -> list[np.ndarray]:
        stored = []
        for array, field in zip(arrays, fields, strict=True):
            cast, wrong = as_stored(array, field)
            if wrong.any():
                place = self._place(np.flatnonzero(keep)[wrong.argmax()])
                raise BadData(f"{place} has a value that its {field.kind} space does not allow", "Check --env.")
            stored.append(cast)
        return stored

    def _propensities(self, keep: np.ndarray, actions: Sequence[np.ndarray]) -> np.ndarray:
        options = self.log.options
        if "propensity" in self.log.columns.formulas:
            values = self._evaluate("propensity", {}, {}, self.marked.follows)[keep]
        else:
            lists = self.marked.of_step(self._values("propensity")[0])[keep].reshape(keep.sum(), -1)
            values = lists[:, 0] if lists.shape[1] == 1 else self._of_taken_action(lists, actions)
        is_discrete = all(field.kind != "box" for field in self.encoder.description.actions)
        wrong = (values <= 0) | np.isinf(values) | (is_discrete & (values > 1 + 1e-4))
        positions = np.flatnonzero(keep)[wrong] + self.marked.action_offset
        if wrong.any() and options.propensity and not options.drop_invalid:
            raise BadData(
                f"{self._place(positions[0])} has the propensity {values[wrong][0]:g}, which no logged action can",
                "For a log-probability, pass `--propensity 'exp(COLUMN)'`; to do without, `--propensity none`.",
            )
        self.notes.add_each(
            positions, self._place, "its propensity is impossible, and is stored as unknown", fault=True
        )
        return np.where(wrong, np.nan, values)

    def _of_taken_action(self, lists: np.ndarray, actions: Sequence[np.ndarray]) -> np.ndarray:
        """From a value for each choice, [rows, choices], that of the logged one; NaN where that is unclear."""
        roles = self.log.rows.roles
        width = lists.shape[1]
        counts = self.encoder.choice_counts
        if len(actions) == len(counts) == 1:
            codes = self.encoder.choices.get(roles["action"][0], [[]])[0]
            chosen = self.encoder.chosen(actions)
            if width == counts[0] and (self.log.options.action_codes or not any(isinstance(c, str) for c in codes)):
                return np.take_along_axis(lists, chosen, axis=1)[:, 0]
            if codes and set(codes) <= set(range(width)):
                return np.take_along_axis(lists, np.array(codes)[chosen], axis=1)[:, 0]
        fault = f"{roles['propensity'][0]!r} has {width} values a row, and nothing says which is whose"
        if self.log.options.propensity:
            raise BadData(
                fault, "List the actions in its order with --action-codes, or name a column of single values."
            )
        self.notes.add_fault(f"{fault}, so the propensities are stored as unknown")
        return np.full(len(lists), np.nan)

    def _drop_or_refuse(self, invalid: np.ndarray, rewards: np.ndarray) -> None:
        options = self.log.options
        may_drop = options.drop_invalid or options.missing or options.fill_forward or self.log.table.is_joined
        if may_drop or not invalid.any():
            self._note_rows(invalid, "has or leads to missing, NaN or infinite values; its transition is dropped")
            return
        acting = at_previous(invalid) if self.marked.action_offset else invalid
        observed = invalid | at_previous(invalid & self.marked.follows)
        faulty_rows = {"observation": observed, "next_observation": invalid, "action": acting, "reward": acting}
        cells = []
        huge_cells = []
        for role, where in faulty_rows.items():
            for name, values in zip(self.log.rows.roles.get(role, ()), self._values(role), strict=True):
                fits = abs(values) <= FLOAT32_MAX
                cells += name_cells(name, values, per_row(where, values) & ~fits, self._place)
                huge_cells += name_cells(name, values, fits & (abs(values) >= np.float64(HUGE)), self._place)
        cells = cells or [f"the reward's formula gives {rewards[invalid][0]} on {self._place(invalid.argmax())}"]
        if self.layout.suspects_arrival:
            raise BadData(f"{cells[0]}; {ARRIVAL}", "If not, mend those rows.")
        fix = f"Mend them. {DROP_HINT} To carry an observation's last value on for N rows, add --fill-forward N."
        if self.log.clock and invalid.mean() > 0.5:
            fix += " If its columns are logged at different times, join them, as in `--step 1min --hold 10min`."
        raise BadData("; ".join(dict.fromkeys(cells[:MOST_NAMED] + huge_cells[:MOST_NAMED])), fix)

    def _require_rising_time(self, clock: Clock) -> None:
        """Refuse two rows of one episode at one time, unless a coarse clock stands still between rows in order."""
        log = self.log
        records = self.marked.records
        linked = (self.marked.linked & at_next(self.marked.is_step))[:-1]
        ties = np.flatnonzero(linked & (clock.steps(records) == 0))
        if not len(ties):
            return
        episodes = np.append(0, (~linked).cumsum())
        was_sorted = np.isin(episodes[ties], episodes[:-1][linked & (np.diff(records["row"]) < 0)])
        may_stand_still = (is_clock(clock.name) or clock.kind != "number") and not was_sorted.any()
        if may_stand_still and (log.marks_episodes or log.options.terminated or log.options.episode):
            text = (
                f"shares its {clock.name!r} with the row before; such rows keep the file's order; if they belong "
                "to different series, import again with their column in --episode"
            )
            self.notes.add_each(ties + 1, self._place, text, fault=True)
            return
        first = ties[was_sorted.argmax()]
        second = self._place(first + 1).partition(" ")[2]
        fault = f"{clock.name!r} does not rise from {self._place(first)} to {second}, in one episode"
        if clock.is_change_night(clock.times(records)[first : first + 1]).any():
            fix = "Write the times in UTC or with their offset, or put the rows in the order in which they were logged."
            raise BadData(f"{fault}; the clock change at the end of summer time repeats an hour", fix)
        fix = different_series_fix(log.rows)
        if may_stand_still:
            fix += " If each stands alone, pass `--row-layout one-step`; if they are one series, `--episode none`."
        raise BadData(fault, f"{fix} If one corrects the other, remove the wrong one.")

    def _note_breaks(self, is_step: np.ndarray) -> None:
        """Note where the following row is not what happened next."""
        marked = self.marked
        if not self.log.has_next:
            for clock in filter(None, (self.log.clock, self.log.second_clock)):
                self._note_gaps(clock)
        elif self.layout.splits_where_unchained:
            self._note_rows(
                marked.unchained & marked.ends, "the following row begins elsewhere, so an episode ends here"
            )
        else:
            self._note_rows(marked.unchained & is_step, "the following row begins elsewhere, within one episode")
        if self.log.options.split_at_jumps:
            text = "the observation jumps after it, so an episode ends here; a reset to a nearby state shows no jump"
            self._note_rows(marked.jumps, text)
        else:
            text = (
                "the observation jumps after it, far more than in a usual step; if those are resets that no flag "
                "marks, import again with --split-at-jumps"
            )
            self._note_rows(marked.jumps & is_step, text, fault=True)

    def _note_gaps(self, clock: Clock) -> None:
        marked = self.marked
        steps = clock.steps(marked.records)
        usual = f"{clock.name!r} usually moves by {clock.describe(clock.usual_step)}"

        def name_gap(index: int) -> str:
            return f"after {self._place(index)} ({clock.describe(steps[index])})"

        is_main = clock is self.log.clock
        if is_main:
            gap = "its step counter jumps" if clock.is_counter and clock.kind == "number" else f"a gap, where {usual}"
            text = f"{gap}; the transitions across the gaps are dropped (--max-gap sets the limit)"
            self.notes.add_each(np.flatnonzero(marked.gaps[:-1]), name_gap, text)
            change = "passes midnight" if clock.kind == "time of day" else "goes back an hour at a clock change"
            text = f"{clock.name!r} {change} after it; the rows keep the file's order"
            self._note_rows(before_each(clock.is_set_back(marked.records)) & marked.linked, text)
        if is_main or clock.is_regular:
            cure = "--max-gap" if is_main else f"`--time {clock.name}`"
            text = f"a long pause, where {usual}, kept as one step; if rows are missing, import again with {cure}"
            _, pauses = clock.gaps(steps)
            self.notes.add_each(np.flatnonzero(pauses & marked.follows[:-1]), name_gap, text, fault=True)

    def _values(self, role: str) -> list[np.ndarray]:
        return self.log.rows.values(self.marked.records, role)

    def _place(self, index: int | np.integer) -> str:
        return self.log.rows.place(self.marked.records["row"][index])

    def _note_rows(self, where: np.ndarray, text: str, fault: bool = False) -> None:
        self.notes.add_each(np.flatnonzero(where[: self.marked.count]), self._place, text, fault=fault)

    def _note_episodes(self, where: np.ndarray, text: str) -> None:
        marked_rows = np.flatnonzero(where[: self.marked.count])
        starts = np.flatnonzero(self.marked.starts)
        firsts = np.unique(starts[starts.searchsorted(marked_rows, side="right") - 1])
        self.notes.add_each(firsts, lambda index: f"episode at {self._place(index)}", text)


def _finite(*arrays: np.ndarray) -> np.ndarray:
    """Whether each row's values all fit in float32."""
    fits = np.ones(len(arrays[0]), bool)
    for values in arrays:
        if values.dtype.kind == "f":
            fits &= (abs(values) <= FLOAT32_MAX).all(axis=tuple(range(1, values.ndim)))
    return fits


def _sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each episode's sum on its own, since the order of adding shows in the fingerprint."""
    edges = itertools.pairwise([0, *counts.cumsum().tolist()])
    return np.array([np.add.reduce(values[start:stop], dtype=np.float64) for start, stop in edges])
