"""Which episodes a run trains on."""

from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import algorithms
from offline_rl._runs.run import Run
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL, TINY
from tests.support.datasets import ID, episode, write_minari
from tests.support.runs import learner_of

RUN = Path("run")


def test_whole_episodes_are_held_out_where_there_is_no_environment(cli):
    rng = np.random.default_rng(0)
    write_minari(
        [episode(5, n, actions=rng.uniform(-1, 1, (5, 1)).astype("f"), rewards=rng.random(5)) for n in range(20)]
    )
    options = ["--dataset", ID, *SMALL, "steps=4", "log_every=2", "sampler=per"]

    assert "2 of 20 episodes held out" in cli("train", "iql", *options, "--out", RUN).ok().err

    run = Run.open(RUN)
    learner = learner_of(run)
    episode_of = torch.tensor(np.array(fetch(ID).array("steps/episode")))
    held = episode_of[learner.held_out].unique()
    trained = episode_of[learner.data.rows_at(torch.arange(learner.data.count))].unique()
    assert len(learner.held_out) == 10
    assert sorted([*held.tolist(), *trained.tolist()]) == list(range(20))
    assert learner.policy.observation_scaler.mean[0].item() == pytest.approx(trained.float().mean().item())
    steps = offline_rl.load(ID)[learner.held_out]
    error = ((offline_rl.load_policy(RUN)(steps["observation"]) - steps["action"].numpy()) ** 2).mean()
    row = run.metrics.read()[-1]
    assert row["validation/action_error"] == pytest.approx(error, rel=1e-4)
    assert {"train/action_error", "train/td_error", "validation/td_error"} < set(row)

    for arguments in ([*options, "validation_fraction=0"], [*TINY, "steps=1"]):
        other = Run.open(Path(cli("train", "iql", *arguments, "--json").json()["run"]))
        assert "validation/td_error" not in other.metrics.read()[-1]


def test_one_episode_cannot_be_split(cli):
    write_minari([episode(9)])
    assert "none of its 1 episodes held out" in cli("train", "bc", "--dataset", ID, *SMALL, "steps=1").ok().err
    cli("train", "bc", "--dataset", ID, "validation_fraction=0.2").refused("is one episode")


@pytest.mark.parametrize(("fraction", "best"), [(0.01, [1]), (0.2, [1]), (0.21, [1, 3]), (0.6, [0, 1, 3])])
def test_best_fraction_keeps_the_fewest_best_episodes_that_hold_it(fraction, best):
    lengths = [3, 2, 4, 1]
    returns = [0, 9, -5, 4]
    write_minari([episode(n, i, rewards=np.full(n, returns[i] / n)) for i, n in enumerate(lengths)])
    run = offline_rl.train("bc", ID, steps=1, hidden_width=4, best_fraction=fraction)
    data = learner_of(Run.open(run.path)).data
    assert np.unique(fetch(ID).array("steps/episode")[data.rows_at(torch.arange(data.count))]).tolist() == best


def test_best_episodes_never_include_held_out_ones_and_need_rewards(cli):
    write_minari([episode(2, n, rewards=np.full(2, float(n))) for n in range(20)])
    run = offline_rl.train("bc", ID, steps=1, hidden_width=4, best_fraction=0.5, validation_fraction=0.5)
    learner = learner_of(Run.open(run.path))
    others = sorted(set(range(40)) - set(learner.held_out.tolist()))
    assert learner.data.allowed.tolist() == others[10:]
    offline_rl.import_arrays(
        "test/demos", observations=np.eye(4), actions=np.eye(4) / 2, rewards=None, episode_ids=[0, 0, 1, 1]
    )
    cli("train", "bc", "--dataset", "test/demos", "best_fraction=0.5").refused("no episode is better")


def test_validation_of_sequences_is_sized_in_steps():
    seen = []

    class Windowed(algorithms.BC):
        needs = algorithms.BatchSpec(window=64)

        def validation_errors(self, batch, random):
            seen.append(batch.batch_size.numel())
            return {"error": batch["mask"].float()}

    write_minari([episode(300, number) for number in range(10)])
    offline_rl.train(Windowed, ID, steps=1, hidden_width=4, batch_size=2)
    assert max(seen) == 256
    assert sum(seen) == 2 * 2048
