"""A search: short trials that Optuna proposes, the best of them at full length, and a confirmation on fresh seeds."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from offline_rl._core.console import amount, note
from offline_rl._launch.grid import Point, identity, run_name
from offline_rl._runs.methods import NamedMethod
from offline_rl._runs.run import Run
from offline_rl._settings.registry import entry_of
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import Settings, as_text
from offline_rl._tune.journal import Journal, Trial
from offline_rl._tune.judges import Judge
from offline_rl._tune.running import Runner
from offline_rl._tune.space import Parameters, Space

ROUND_SIZE = 8
# A trial stops after this share of the updates. Only the best share of the trials are then trained in full.
SHORT_SHARE, PROMOTED_SHARE = 1 / 3, 1 / 4
CONFIRMATION_SEEDS = 3


@dataclasses.dataclass(frozen=True)
class Candidate:
    name: str
    settings: Settings
    automatic: tuple[str, ...]


@dataclasses.dataclass
class Search:
    folder: Path
    spaces: dict[str, Space]
    judge: Judge
    runner: Runner
    journal: Journal
    seed: int

    def try_settings(self, count: int) -> None:
        """Until the journal holds this many scored trials."""
        trials = self.journal.trials
        while len(trials) < count or not all(trial.scored for trial in trials):
            if all(trial.scored for trial in trials):
                trials += [Trial(parameters=one) for one in self._proposals(min(ROUND_SIZE, count - len(trials)))]
                self.journal.save(self.folder)
            waiting = [number for number, trial in enumerate(trials) if not trial.scored]
            note(f"Trials {waiting[0] + 1} to {waiting[-1] + 1} of {max(count, len(trials))}")
            scores = self._scores([self._candidate(number, short=True) for number in waiting], "trials")
            for number, score in zip(waiting, scores, strict=True):
                trials[number] = trials[number].model_copy(update={"scored": True, "score": score})
                note(f"  trial {number + 1}: {score_text(score)}  {self.described(number)}")
            self.journal.save(self.folder)

    def _proposals(self, count: int) -> list[Parameters]:
        """Optuna's study is built anew from the journal, so a search that was interrupted goes on the same way."""
        trials, names = self.journal.trials, list(self.spaces)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=ROUND_SIZE, seed=(self.seed + len(trials)) % 2**32)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in trials:
            space = self.spaces[trial.parameters["algorithm"]]
            ranges: dict[str, Any] = {f"{space.entry.name}.{key}": one for key, one in space.ranges.items()}
            ranges["algorithm"] = CategoricalDistribution(names)
            # The sampler counts a pruned trial with no value among the worst.
            state = TrialState.PRUNED if trial.score is None else TrialState.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(params=trial.parameters, distributions=ranges, value=trial.score, state=state)
            )
        for name in names[len(trials) :]:
            study.enqueue_trial(self.spaces[name].first_values())
        proposals = []
        for _ in range(count):
            asked = study.ask()
            self.spaces[asked.suggest_categorical("algorithm", names)].suggest(asked)
            proposals.append(asked.params)
        return proposals

    def _candidate(self, number: int, short: bool = False) -> Candidate:
        parameters = self.journal.trials[number].parameters
        space = self.spaces[parameters["algorithm"]]
        steps = space.start.settings.steps
        settings = space.settings(parameters, steps=math.ceil(SHORT_SHARE * steps) if short else steps)
        automatic = tuple(key for key in space.start.automatic if key not in (*space.ranges, "steps"))
        return Candidate(f"trial {number + 1}", settings, automatic)

    def described(self, number: int) -> str:
        settings = self._candidate(number).settings
        keys = self.spaces[settings.algorithm].ranges
        return " ".join([settings.algorithm, *(f"{key}={as_text(getattr(settings, key))}" for key in keys)])

    def finalists(self) -> dict[int, tuple[Candidate, float | None]]:
        """The best trials at full length, by number. Short runs favour fast starters, so `auto` is among them."""
        trials = self.journal.trials
        ranked = sorted((-trial.score, number) for number, trial in enumerate(trials) if trial.score is not None)
        numbers = [number for _, number in ranked]
        firsts = [number for number in numbers if number < len(self.spaces)]
        chosen = list(dict.fromkeys([*firsts[:1], *numbers[: math.ceil(PROMOTED_SHARE * len(trials))]]))
        note(f"Training {len(chosen)} of {len(trials)} trials in full")
        candidates = list(map(self._candidate, chosen))
        return dict(zip(chosen, zip(candidates, self._scores(candidates, "finalists"), strict=True), strict=True))

    def confirm(self, candidates: Sequence[Candidate]) -> list[list[dict[str, Any]]]:
        """For each candidate and fresh seed, its `run` and what the judge found."""
        seeds = [(self.seed + offset) % 2**32 for offset in range(1, CONFIRMATION_SEEDS + 1)]
        note(f"Confirming {', '.join(one.name for one in candidates)} on seeds {', '.join(map(str, seeds))}")
        runs = self._runs([(one, seed) for one in candidates for seed in seeds], "confirmation")
        finished = list(dict.fromkeys(run for run in runs if run.is_finished()))
        found = dict(zip(finished, self.judge.confirm(finished), strict=True))
        results = [{"run": str(run.path)} | found.get(run, {"score": None}) for run in runs]
        return [results[start : start + len(seeds)] for start in range(0, len(results), len(seeds))]

    def _scores(self, candidates: Sequence[Candidate], stage: str) -> list[float | None]:
        runs = self._runs([(one, self.seed) for one in candidates], stage)
        finished = list(dict.fromkeys(run for run in runs if run.is_finished()))
        found = dict(zip(finished, self.judge.scores(finished), strict=True))
        return [found[run] if math.isfinite(found.get(run, math.nan)) else None for run in runs]

    def _runs(self, wanted: Sequence[tuple[Candidate, int]], stage: str) -> list[Run]:
        """Candidates with equal settings share a run."""
        confirming, keys, points = stage == "confirmation", [], dict[str, Point]()
        for candidate, seed in wanted:
            changes = self.judge.settings(confirming) | {"seed": seed, "keep_policies": 1}
            settings = resolve(entry_of(candidate.settings), changes, base=candidate.settings.model_dump())
            method = NamedMethod(name=candidate.name) if confirming else None
            keys.append(identity(settings))
            automatic = tuple(key for key in candidate.automatic if key not in changes)
            name = run_name(candidate.name.replace(" ", "-"), settings)
            points.setdefault(keys[-1], Point(name, settings, method, automatic))
        runs = dict(zip(points, self.runner.finished(list(points.values()), self.folder / stage), strict=True))
        return [runs[key] for key in keys]


def score_text(score: float | None) -> str:
    return "diverged" if score is None else amount(score)
