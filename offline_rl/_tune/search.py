"""The search strategy: short trials, then the best of them at full length, and the winner for longer if it still gains.

A random point among ten settings is nearly always worse than `auto`. So the first trials each change one setting of
the best trial so far, and Optuna proposes the rest, with those to learn from.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from offline_rl._auto.preset import Resolved
from offline_rl._core.console import amount, note
from offline_rl._settings.schema import as_text
from offline_rl._tune.folder import Journal, SearchFolder, Trial, run_spec
from offline_rl._tune.objective import Objective
from offline_rl._tune.space import Space

ROUND_SIZE = 4
LOCAL_TRIALS = 12
"""For each algorithm, so many trials change one setting at a time."""
SHORT_SHARE = 1 / 3
"""A trial stops after this share of the updates."""
PROMOTED_SHARE = 1 / 4
"""This share of the trials is then trained in full."""
LONG_SHARE = 2
"""A winner that gained from its full length is confirmed with this share of the updates."""


@dataclasses.dataclass(frozen=True)
class TuneTrial:
    """One trial of a search. A score is None if the run diverged, or if the trial was not trained in full."""

    trial: int
    settings: str
    short_score: float | None
    full_score: float | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    trials: tuple[TuneTrial, ...]
    stopped_early: int
    winners: dict[str, Resolved]
    """The candidates to confirm, by name."""


@dataclasses.dataclass
class Search:
    spaces: dict[str, Space]
    objective: Objective
    folder: SearchFolder
    journal: Journal
    seed: int

    def run(self, trial_count: int) -> Outcome:
        """Trials are numbered from 0 here, and the first are each algorithm's `auto`."""
        self._run_short_trials(trial_count)
        trials = self.journal.trials
        ranked = _best_first({number: trial.score for number, trial in enumerate(trials)})
        # Short runs favour fast starters, so the best `auto` is always promoted.
        best_auto = [number for number in ranked if number < len(self.spaces)][:1]
        finalists = list(dict.fromkeys(best_auto + ranked[: math.ceil(PROMOTED_SHARE * len(trials))]))
        note(f"Training {len(finalists)} of {len(trials)} trials in full")
        full_scores = self._scores(finalists, "finalists", share=1)

        summaries = tuple(
            TuneTrial(number + 1, self._described(number), trial.score, full_scores.get(number))
            for number, trial in enumerate(trials)
        )
        return Outcome(summaries, len(trials) - len(finalists), self._winners(full_scores))

    def _winners(self, full_scores: dict[int, float | None]) -> dict[str, Resolved]:
        """One seed can crown a fragile trial, so `auto` gets its chance in the confirmation too."""
        ranked = _best_first(full_scores)
        autos = {f"trial {number + 1}": self._candidate(number) for number in ranked if number < len(self.spaces)}
        if not ranked:
            return autos
        best = ranked[0]
        if self._gains_from_length(best, full_scores[best]):
            return {f"trial {best + 1}, twice as long": self._candidate(best, LONG_SHARE)} | autos
        return {f"trial {best + 1}": self._candidate(best)} | autos

    def _gains_from_length(self, number: int, full_score: float | None) -> bool:
        """A length that the user gave stays as it is."""
        short_score = self.journal.trials[number].score
        is_open = "steps" in self._space_of(number).start.automatic
        return is_open and short_score is not None and full_score is not None and full_score > short_score

    def _run_short_trials(self, count: int) -> None:
        trials = self.journal.trials
        while len(trials) < count or not all(trial.scored for trial in trials):
            if all(trial.scored for trial in trials):
                trials += self._propose(min(ROUND_SIZE, count - len(trials)))
            waiting = [number for number, trial in enumerate(trials) if not trial.scored]
            note(f"Trials {waiting[0] + 1} to {waiting[-1] + 1} of {max(count, len(trials))}")
            for number, score in self._scores(waiting, "trials", SHORT_SHARE).items():
                trials[number] = Trial(parameters=trials[number].parameters, scored=True, score=score)
                note(
                    f"  trial {number + 1}: {'diverged' if score is None else amount(score)}  {self._described(number)}"
                )
            self.folder.save(self.journal)

    def _propose(self, count: int) -> list[Trial]:
        """Optuna's study is built anew from the journal, so an interrupted search proposes the same trials again."""
        trials = self.journal.trials
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=(self.seed + len(trials)) % 2**32)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        algorithms = CategoricalDistribution(list(self.spaces))
        for trial in trials:
            space = self.spaces[trial.parameters["algorithm"]]
            ranges = {"algorithm": algorithms} | _prefixed(space, space.ranges)
            # The sampler counts a pruned trial with no value among the worst.
            state = TrialState.PRUNED if trial.score is None else TrialState.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(params=trial.parameters, distributions=ranges, value=trial.score, state=state)
            )
        for parameters in self._local_trials()[:count]:
            study.enqueue_trial(parameters)
        return [self._suggest(study.ask()) for _ in range(count)]

    def _local_trials(self) -> list[dict[str, Any]]:
        """The next ones, with the algorithms taking turns: each `auto`, and then moves that have not been tried."""
        queues = []
        for space in self.spaces.values():
            earlier = [trial for trial in self.journal.trials if trial.parameters["algorithm"] == space.name]
            earlier_values = [_unprefixed(space, trial.parameters) for trial in earlier]
            start = space.first_values()
            scored = {number: trial.score for number, trial in enumerate(earlier)}
            best = next((earlier_values[number] for number in _best_first(scored)), start)
            moves = space.moves(best)
            tried = [start, *earlier_values]
            untried = [{key: value} for key, value in moves if not any(_is_same(one[key], value) for one in tried)]
            queue = ([] if earlier else [start]) + [best | move for move in untried]
            proposals = [{"algorithm": space.name} | _prefixed(space, values) for values in queue]
            queues.append(list(enumerate(proposals, len(earlier))))
        in_turn = sorted(itertools.chain(*queues), key=lambda numbered: numbered[0])
        return [parameters for number, parameters in in_turn if number < LOCAL_TRIALS]

    def _suggest(self, trial: optuna.Trial) -> Trial:
        space = self.spaces[trial.suggest_categorical("algorithm", list(self.spaces))]
        for name, allowed in _prefixed(space, space.ranges).items():
            if isinstance(allowed, CategoricalDistribution):
                trial.suggest_categorical(name, allowed.choices)
            elif isinstance(allowed, IntDistribution):
                trial.suggest_int(name, allowed.low, allowed.high, log=allowed.log)
            else:
                trial.suggest_float(name, allowed.low, allowed.high, log=allowed.log)
        return Trial(parameters=trial.params)

    def _space_of(self, number: int) -> Space:
        return self.spaces[self.journal.trials[number].parameters["algorithm"]]

    def _candidate(self, number: int, share: float = 1) -> Resolved:
        space = self._space_of(number)
        values = _unprefixed(space, self.journal.trials[number].parameters)
        return space.at(values, steps=math.ceil(share * space.start.settings.steps))

    def _described(self, number: int) -> str:
        space = self._space_of(number)
        settings = self._candidate(number).settings
        algorithm = space.entry.reference if space.has_namesake else space.entry.name
        return " ".join([algorithm, *(f"{key}={as_text(getattr(settings, key))}" for key in space.ranges)])

    def _scores(self, numbers: Sequence[int], stage: str, share: float) -> dict[int, float | None]:
        changes = self.objective.search_settings | {"seed": self.seed}
        specs = []
        for number in numbers:
            engine = {"engine": self.folder.trial_engine(self._candidate(number).settings)} if share < 1 else {}
            specs.append(run_spec(f"trial {number + 1}", self._candidate(number, share), changes | engine))
        runs = self.folder.train(specs, stage)
        finished = list(dict.fromkeys(run for run in runs if run.is_finished()))
        scores = zip(finished, self.objective.scores(finished) if finished else [], strict=True)
        finite = {run: score for run, score in scores if math.isfinite(score)}
        return {number: finite.get(run) for number, run in zip(numbers, runs, strict=True)}


def _prefixed(space: Space, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{space.name}.{key}": value for key, value in values.items()}


def _unprefixed(space: Space, parameters: dict[str, Any]) -> dict[str, Any]:
    return {key: parameters[f"{space.name}.{key}"] for key in space.ranges}


def _is_same(one: Any, other: Any) -> bool:
    """A move there and back ends at its start only to within rounding."""
    return math.isclose(one, other) if isinstance(one, float) and isinstance(other, float) else one == other


def _best_first(scores: dict[int, float | None]) -> list[int]:
    ranked = sorted((-score, number) for number, score in scores.items() if score is not None)
    return [number for _, number in ranked]
