"""Where a search goes, on scores that are known functions of a run's settings."""

import math
from pathlib import Path

import pytest

from offline_rl._launch.grid import find_algorithms
from offline_rl._tune.folder import Journal, SearchFolder, run_spec
from offline_rl._tune.objective import EnvironmentObjective
from offline_rl._tune.search import Search
from offline_rl._tune.space import make_spaces
from tests.support.datasets import record_random


class UntrainedFolder(SearchFolder):
    """Each spec stands for its run."""

    def train(self, specs, stage):
        self.specs[stage] += specs
        return [FinishedRun(spec.settings) for spec in specs]


class FinishedRun:
    def __init__(self, settings):
        self.settings = settings

    def is_finished(self):
        return True


def space_of(**overrides):
    (space,) = make_spaces(find_algorithms(["cql"]), overrides | {"dataset": record_random("Pendulum-v1")}, None)
    return space


def search(space, score, trials):
    """The outcome, and the specs of each stage."""
    objective = EnvironmentObjective(episodes=1)
    objective.scores = lambda runs: [score(run.settings) for run in runs]
    folder = UntrainedFolder(Path(), profile=None, parallel=1)
    folder.specs = {"trials": [], "finalists": []}
    outcome = Search({"cql": space}, objective, folder, Journal(question={}, trials=[]), seed=0).run(trials)
    return outcome, folder.specs


def test_a_move_that_gains_is_repeated_until_it_stops_gaining():
    space = space_of()
    first = space.start.settings.trust_radius

    def score(settings):
        return -abs(math.log(settings.trust_radius / (2.5 * first)))

    outcome, specs = search(space, score, trials=12)

    factors = sorted({round(spec.settings.trust_radius / first, 1) for spec in specs["trials"]})
    assert factors == [0.6, 1, 1.6, 2.4, 3.8]
    assert len({trial.settings for trial in outcome.trials}) == 12
    winner = next(iter(outcome.winners.values()))
    assert winner.settings.trust_radius == pytest.approx(6**0.5 * first, rel=1e-3)


@pytest.mark.parametrize(
    ("given", "gain", "lengths"),
    [
        ({}, 1, {"trial 1, twice as long": 8000, "trial 1": 4000}),
        ({}, -1, {"trial 1": 4000}),
        ({"steps": 4000}, 1, {"trial 1": 4000}),
    ],
    ids=["still gaining", "overfitting", "the user's length"],
)
def test_winner_gets_more_updates_if_it_gained_from_them(given, gain, lengths):
    outcome, _ = search(space_of(**given), lambda settings: gain * settings.steps, trials=1)
    assert {name: winner.settings.steps for name, winner in outcome.winners.items()} == lengths


@pytest.mark.parametrize(
    ("given", "gpus", "engine"),
    [
        ({"steps": 30_000}, "", "compiled"),
        ({"steps": 30_000, "device": "cpu"}, "0", "compiled"),
        ({"steps": 30_000}, "0", "auto"),
        ({"steps": 30_000, "engine": "eager"}, "", "eager"),
        ({"steps": 4000}, "", "auto"),
    ],
)
def test_short_trials_are_compiled_if_their_full_runs_will_be(monkeypatch, given, gpus, engine):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    _, specs = search(space_of(**given), lambda _: 0, trials=1)
    assert [spec.settings.engine for spec in specs["trials"]] == [engine]


def test_longer_candidate_leaves_the_shorter_one_as_it_was():
    space = space_of(hidden_width=8, batch_size=16)
    folder = SearchFolder(Path("search"), profile=None, parallel=1)

    def trained(name, steps):
        spec = run_spec(name, space.at({}, steps), {"eval_episodes": 0}, is_method=True)
        return folder.train([spec], "confirmation")[0]

    short = trained("trial 1", steps=2)
    long = trained("trial 1, twice as long", steps=4)

    assert long.path.name.startswith("trial-1-twice-as-long-")
    assert (short.status().step, long.status().step) == (2, 4)
