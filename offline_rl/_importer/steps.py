"""From rows to transitions: the values of each step, and whether it is sure to have happened."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from offline_rl._importer.encoding import Encoding
from offline_rl._importer.habits import ARRIVAL, Habits
from offline_rl._importer.splitting import Rows, earlier, later, moved_up
from offline_rl._importer.tally import FLOAT32_MAX, MOST_NAMED, named_cells
from offline_rl._schema.codec import filled_forward
from offline_rl._store.source import DROP_HINT, BadData, Notes, Transitions
from offline_rl._store.validation import as_stored

MISSING_HINT = f"Mend them. {DROP_HINT} To carry an observation's last value on for N rows, add --fill-forward N."
UNSEEN_TERMINATION = (
    "terminates, and next() in the reward finds no row after it, so training never sees this termination; add a last "
    "row with the observation and no action, or write the reward without next()"
)


class Steps:
    """Turns one batch of rows after another into transitions, and notes what it leaves out."""

    def __init__(self, habits: Habits, encoding: Encoding, notes: Notes) -> None:
        self.habits, self.encoding, self.notes = habits, encoding, notes
        self.splitter, self.spool, self.options = habits.splitter, habits.spool, habits.options
        self.roles = self.spool.roles
        self._lost, self._kept = np.zeros(2), np.zeros(2)
        """How many last rows were dropped and how many steps were kept, each with the size of their rewards."""

    def transitions(self, rows: Rows) -> Transitions | None:
        self.rows = rows
        own = np.arange(len(rows.records)) < rows.count
        is_step = rows.is_step & own
        episodes = rows.starts.cumsum() - 1
        counts = np.bincount(episodes[own], is_step[own]).astype(np.int64)
        last = is_step & (rows.ends | earlier(~rows.is_step & rows.ends))
        self.splitter.ordering.require_rising(rows.records, (rows.linked & earlier(rows.is_step))[:-1], self.notes)
        terminated, truncated = self._endings(last, counts, episodes)

        now = {name: self._filled(name) for name in self.roles["observation"]}
        after, has_next = self._following(now)
        rewards = self._rewards(now, after, has_next)
        # Nothing is bootstrapped from a termination, so its own observation can stand in for an unknown successor.
        is_known = _finite(list(after.values()))
        stands_in = terminated & (last | self.splitter.has_next) & ~(has_next & is_known)
        if stands_in.any():
            after = {name: _where(stands_in, now[name], after[name]) for name in now}
        has_next = has_next | stands_in
        actions = [values[rows.source] for values in self.spool.values(rows.records, "action")]

        formula = self.spool.columns.formulas.get("reward")
        unknown_reward = ~rows.follows & ~np.isfinite(rewards) & bool(formula and formula.looks_ahead)
        valid = _finite([*now.values(), *actions]) & (_finite([rewards]) | unknown_reward)
        valid &= is_known | stands_in | ~has_next
        if (invalid := is_step & ~valid).any() and not self.options.drops_missing:
            raise self._refusal(invalid, now, rewards)
        self._note_losses(is_step, last & ~has_next, invalid, rewards)
        self._note_rows(is_step & unknown_reward & terminated, UNSEEN_TERMINATION, fault=True)
        keep = is_step & valid & has_next & ~unknown_reward
        if self.splitter.has_next and self.options.split_at_jumps:
            keep &= ~rows.jumps

        masks, next_masks = self._masks(terminated, keep)
        observations = self.encoding.observations([values[keep] for values in (*now.values(), *masks)])
        following = self.encoding.observations([values[keep] for values in (*after.values(), *next_masks)])
        stored_actions = self.encoding.actions([values[keep] for values in actions])
        observations, following, stored_actions = self._in_stored_types(keep, observations, following, stored_actions)
        lengths = np.bincount(episodes[keep], minlength=len(counts))
        self._note_episodes((lengths == 0)[np.minimum(episodes, len(counts) - 1)], "has no transition, and is left out")
        if not keep.any():
            return None

        terminated, truncated, ends = terminated[keep], (truncated & last)[keep], lengths[lengths > 0].cumsum() - 1
        truncated[ends] |= ~terminated[ends]
        self._kept += keep.sum(), abs(rewards[keep]).sum()
        earned = is_step & _finite([rewards])
        infos = zip(self.roles.get("info", ()), self.spool.values(rows.records, "info"), strict=True)
        return Transitions(
            observations,
            following,
            stored_actions,
            rewards[keep],
            terminated,
            truncated,
            lengths=lengths[lengths > 0],
            logged_steps=counts[lengths > 0],
            logged_returns=_sums(rewards[earned], np.bincount(episodes[earned], minlength=len(counts)))[lengths > 0],
            infos={tuple(name.split("/")[1:] or [name]): values[keep] for name, values in infos},
            propensities=self._propensities(keep, stored_actions) if "propensity" in self.roles else None,
        )

    def finish(self) -> None:
        (lost_rows, lost), (kept_rows, kept) = self._lost, self._kept
        if not self.options.ends and lost > 0.2 * (lost + kept) and lost * kept_rows > 3 * kept * lost_rows:
            self.notes.add_fault(
                f"the episodes' last rows hold {lost / (lost + kept):.0%} of the reward, and training never sees them; "
                "if the task ends there, as with a patient's outcome, import again with `--ends terminal`"
            )

    def _endings(self, last: np.ndarray, counts: np.ndarray, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, options = self.rows, self.options
        terminated, truncated = rows.terminated.copy(), rows.truncated.copy()
        unflagged = last & ~terminated & ~truncated & ~rows.is_cut & ~earlier(rows.is_cut & ~rows.is_step)
        if options.ends == "terminal" or (self.splitter.layout == "one-step" and not options.ends):
            terminated |= unflagged
        elif options.ends == "truncated":
            terminated, truncated = terminated & ~last, truncated | last
        else:
            self._note_episodes(unflagged, "ends with neither flag, and is stored as truncated")
        if options.time_limit:
            steps = counts[np.minimum(episodes, len(counts) - 1)]
            timed_out = last & (steps >= options.time_limit)
            terminated, truncated = terminated & ~timed_out, truncated | timed_out
            self._note_episodes(last & (steps > options.time_limit), "is longer than --time-limit; --cut would cut it")
        self._note_episodes(
            terminated & ~last, "terminated before its last step; the flags are kept, so those steps do not bootstrap"
        )
        return terminated, truncated

    def _filled(self, name: str) -> np.ndarray:
        values = np.ascontiguousarray(self.rows.records[self.spool.fields[name]])
        if not self.options.fill_forward or values.dtype.kind != "f" or not np.isnan(values).any():
            return values
        filled = filled_forward(values, self.rows.starts | later(~self.rows.follows), self.options.fill_forward)
        changed = (np.isnan(values) & ~np.isnan(filled)).reshape(len(values), -1).any(axis=1)
        self._note_rows(changed, f"{name!r} is missing, and keeps its last value")
        return filled

    def _following(self, now: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each row's next observation, and whether it is known."""
        rows = self.rows
        if not self.splitter.has_next:
            return {name: moved_up(values) for name, values in now.items()}, rows.follows
        after = {}
        for name, values in zip(now, self.spool.values(rows.records, "next_observation"), strict=True):
            after[name] = values.reshape(now[name].shape)
            if self.options.fill_forward and values.dtype.kind == "f":
                after[name] = np.where(
                    np.isnan(after[name]), _where(rows.follows, moved_up(now[name]), np.nan), after[name]
                )
        return after, np.ones(len(rows.records), bool)

    def _evaluated(
        self, role: str, now: dict[str, np.ndarray], after: dict[str, np.ndarray], has_next: np.ndarray
    ) -> np.ndarray:
        rows = self.rows

        def values(name: str, is_later: bool, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            read, found = self.spool.readers[name].logged, now.get(name, rows.records[self.spool.fields[name]])
            if not is_later:
                return read(found, convert)
            known, found = (has_next, after[name]) if name in after else (rows.follows, moved_up(found))
            return np.where(known, read(found, convert), np.nan)

        return self.spool.columns.formulas[role](values, len(rows.records))

    def _rewards(self, now: dict[str, np.ndarray], after: dict[str, np.ndarray], has_next: np.ndarray) -> np.ndarray:
        rows = self.rows
        if "reward" in self.spool.columns.formulas:
            return self._evaluated("reward", now, after, has_next)[rows.source]
        if "reward" not in self.roles:
            return np.zeros(len(rows.records))
        logged = self.spool.values(rows.records, "reward")[0].ravel()
        rewards = logged[rows.source]
        if self.splitter.layout == "arrival":
            unearned = rows.starts & (not self.splitter.cut) & (np.nan_to_num(logged) != 0)
            self._note_rows(unearned, "holds a reward that no logged action led to, which is left out")
        elif (outcomes := ~rows.is_step & (np.nan_to_num(logged) != 0)).any():
            self._note_rows(outcomes, "has a reward and no action; the reward is added to the step before it")
            rewards[earlier(outcomes)] += logged[outcomes]
        return rewards

    def _masks(self, terminated: np.ndarray, keep: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each row's mask columns and the next ones. Steps whose next mask is unknown are taken out of `keep`."""
        if "action_mask" not in self.roles:
            return [], []
        rows = self.rows
        masks, following = (self.spool.values(rows.records, role) for role in ("action_mask", "next_action_mask"))
        following = following or [_where(rows.follows, moved_up(values), np.nan) for values in masks]
        unknown = ~self.encoding.offers_a_choice(following)
        self._note_rows(keep & unknown & ~terminated, "no legal next action is known; its transition is dropped")
        keep &= ~unknown | terminated
        return masks, [_where(unknown, 1.0, values) for values in following]

    def _in_stored_types(self, keep: np.ndarray, *parts: list[np.ndarray]) -> list[list[np.ndarray]]:
        """Casts the kept observations, next observations and actions. Illegal actions are taken out of `keep`."""
        description, at = self.encoding, np.flatnonzero(keep)
        cast = []
        for arrays, fields in zip(
            parts, (description.observation_fields,) * 2 + (description.action_fields,), strict=True
        ):
            pairs = [as_stored(array, field) for array, field in zip(arrays, fields, strict=True)]
            for (_, wrong), field in zip(pairs, fields, strict=True):
                if wrong.any():
                    place = self.spool.place(self.rows.records["row"][at[wrong.argmax()]])
                    raise BadData(f"{place} has a value that its {field.kind} space does not allow", "Check --env.")
            cast.append([array for array, _ in pairs])
        if not (illegal := description.illegal(cast[0], cast[2])).any():
            return cast
        if not self.options.drop_invalid:
            raise BadData(
                f"the action on {self.spool.place(self.rows.records['row'][at[illegal.argmax()]])} is one that its "
                f"mask rules out ({illegal.sum():,} of {len(at):,} such steps)",
                f"A mask holds 1 for a legal action, in the order {description.mask_order()}; --action-codes sets "
                "that order. If only a few steps broke the rules, --drop-invalid leaves them out.",
            )
        keep[at[illegal]] = False
        self.notes.add_each(
            self.rows.records["row"][at[illegal]],
            self.spool.place,
            "its mask rules out its action; its transition is dropped",
        )
        return [[array[~illegal] for array in arrays] for arrays in cast]

    def _propensities(self, keep: np.ndarray, actions: Sequence[np.ndarray]) -> np.ndarray:
        rows = self.rows
        if "propensity" in self.spool.columns.formulas:
            found = self._evaluated("propensity", {}, {}, rows.follows)[rows.source][keep]
        else:
            found = self.spool.values(rows.records, "propensity")[0][rows.source][keep].reshape(keep.sum(), -1)
            found = found[:, 0] if found.shape[1] == 1 else self.encoding.of_taken_action(found, actions)
        is_discrete = all(field.kind != "box" for field in self.encoding.action_fields)
        if (wrong := (found <= 0) | np.isinf(found) | (is_discrete & (found > 1 + 1e-4))).any():
            places = rows.records["row"][rows.source][keep][wrong]
            fix = "For a log-probability, pass `--propensity 'exp(COLUMN)'`; to do without, `--propensity none`."
            if self.options.propensity and not self.options.drop_invalid:
                raise BadData(
                    f"{self.spool.place(places[0])} has the propensity {found[wrong][0]:g}, which no logged action can",
                    fix,
                )
            self.notes.add_each(
                places, self.spool.place, "its propensity is impossible, and is stored as unknown", fault=True
            )
        return np.where(wrong, np.nan, found)

    def _refusal(self, invalid: np.ndarray, now: dict[str, np.ndarray], rewards: np.ndarray) -> BadData:
        rows, cells = self.rows, []
        acting = np.zeros_like(invalid)
        acting[rows.source[invalid]] = True
        seen = invalid | later(invalid & rows.follows)

        def place(at: int) -> str:
            return self.spool.place(rows.records["row"][at])

        for role, where in (
            ("observation", seen),
            ("next_observation", invalid),
            ("action", acting),
            ("reward", acting),
        ):
            for name, values in zip(self.roles.get(role, ()), self.spool.values(rows.records, role), strict=True):
                cells += named_cells(
                    name, values, _where(where, ~(abs(values) <= np.float64(FLOAT32_MAX)), False), place
                )
        cells = list(dict.fromkeys(cells))[:MOST_NAMED] or [
            f"the reward's formula gives {rewards[invalid][0]} on {place(int(invalid.argmax()))}"
        ]
        huge = [cell for tally in self.spool.tallies.values() for cell in tally.huge][:MOST_NAMED]
        if self.habits.suspects_arrival:
            return BadData(f"{cells[0]}; {ARRIVAL}", "If not, mend those rows.")
        return BadData("; ".join(cells + huge), MISSING_HINT)

    def _note_losses(
        self, is_step: np.ndarray, without_next: np.ndarray, invalid: np.ndarray, rewards: np.ndarray
    ) -> None:
        rows, splitter = self.rows, self.splitter
        lost = without_next & ~rows.gaps
        self._note_episodes(lost, "the last observation is missing, so the last transition is dropped")
        self._lost += lost.sum(), np.nansum(abs(rewards[lost]))
        self._note_rows(invalid, "has or leads to missing, NaN or infinite values; its transition is dropped")
        if not splitter.has_next:
            self._note_gaps()
        elif splitter.splits_where_unchained:
            self._note_rows(rows.unchained & rows.ends, "the following row begins elsewhere, so an episode ends here")
        else:
            self._note_rows(rows.unchained & is_step, "the following row begins elsewhere, within one episode")
        if self.options.split_at_jumps:
            self._note_rows(
                rows.jumps,
                "the observation jumps after it, so an episode ends here; a reset to a nearby state shows no jump",
            )
        else:
            text = (
                "the observation jumps after it, far more than in a usual step; if those are resets that no flag "
                "marks, import again with --split-at-jumps"
            )
            self._note_rows(rows.jumps & is_step & ~invalid, text, fault=True)

    def _note_gaps(self) -> None:
        rows, ordering = self.rows, self.splitter.ordering
        for clock in filter(None, (ordering.clock, ordering.second_clock)):
            ticks, is_main = clock.ticks(rows.records), clock is ordering.clock
            name = functools.partial(self._gap_name, clock.span, ticks)
            usual = f"{clock.name!r} usually moves by {clock.span(clock.usual)}"
            sure, suspected = (found & rows.follows[:-1] for found in clock.gaps(ticks))
            if is_main:
                gap = (
                    "its step counter jumps" if clock.is_counter and clock.kind == "number" else f"a gap, where {usual}"
                )
                text = f"{gap}; the transitions across the gaps are dropped (--max-gap sets the limit)"
                self.notes.add_each(np.flatnonzero(rows.gaps[:-1]), name, text)
                set_back = "passes midnight" if clock.kind == "time of day" else "goes back an hour at a clock change"
                text = f"{clock.name!r} {set_back} after it; the rows keep the file's order"
                self._note_rows(np.append(clock.set_back(rows.records), False) & rows.linked, text)
            cure = "--max-gap" if is_main else f"`--time {clock.name}`"
            text = f"a long pause, where {usual}, kept as one step; if rows are missing, import again with {cure}"
            if is_main or clock.is_regular:
                self.notes.add_each(np.flatnonzero(suspected | sure), name, text, fault=True)

    def _gap_name(self, span: Callable[[float], str], ticks: np.ndarray, at: int) -> str:
        return f"after {self.spool.place(self.rows.records['row'][at])} ({span(ticks[at])})"

    def _note_rows(self, where: np.ndarray, text: str, fault: bool = False) -> None:
        rows = self.rows.records["row"][: self.rows.count]
        self.notes.add_each(rows[where[: len(rows)]], self.spool.place, text, fault=fault)

    def _note_episodes(self, where: np.ndarray, text: str) -> None:
        if (where := where[: self.rows.count]).any():
            starts = self.rows.starts
            firsts = self.rows.records["row"][starts][np.unique(starts.cumsum()[: len(where)][where]) - 1]
            self.notes.add_each(firsts, lambda row: f"episode at {self.spool.place(row)}", text)


def _finite(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each row's values all fit in float32."""
    found = np.ones(len(arrays[0]), bool)
    for values in arrays:
        if values.dtype.kind == "f":
            found &= (abs(values) <= np.float64(FLOAT32_MAX)).all(axis=tuple(range(1, values.ndim)))
    return found


def _where(rows: np.ndarray, yes: np.ndarray | float, no: np.ndarray | float) -> np.ndarray:
    return np.where(rows.reshape(-1, *[1] * (max(np.ndim(yes), np.ndim(no)) - 1)), yes, no)


def _sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each episode's sum on its own, since the order of adding shows in the fingerprint."""
    edges = itertools.pairwise([0, *counts.cumsum().tolist()])
    return np.array([np.add.reduce(values[start:stop], dtype=np.float64) for start, stop in edges])
