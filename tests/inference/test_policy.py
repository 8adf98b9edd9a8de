"""A loaded policy and a loaded algorithm, called with raw values."""

import numpy as np
import pandas as pd
import pytest
import torch

import offline_rl
from offline_rl import OfflineRLError
from tests.support.commands import sizes
from tests.support.datasets import ID, episode, record_random, write_minari

FAST = {"hidden_width": 32, "batch_size": 64, "keep_policies": 1, "eval_episodes": 0}
LEARNING = FAST | {"steps": 200, "critic_learning_rate": 0.01, "target_update_rate": 0.5}


@pytest.fixture
def log():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=["obs_b", "obs_a", "action", "reward"])
    offline_rl.import_log(ID, table.assign(episode=0))
    return table


def test_policy_takes_columns_by_name(log):
    policy = offline_rl.load_policy(offline_rl.train("bc", ID, steps=1))
    np.testing.assert_array_equal(policy(log), policy(log[["obs_a", "obs_b"]].to_numpy()))
    np.testing.assert_array_equal(policy({"obs_a": 1, "obs_b": 2}), policy([1, 2]))


def test_policy_remembers_frames_until_a_reset(log):
    policy = offline_rl.load_policy(offline_rl.train("bc", ID, steps=1, frame_stack=3))
    rows = log[["obs_a", "obs_b"]].to_numpy()
    expected = policy(rows[np.array([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]])])
    for _ in range(2):
        np.testing.assert_allclose([policy(row) for row in rows[:4]], expected, atol=1e-6)
        policy.reset()


@pytest.mark.parametrize(
    ("observation", "words"), [([1, 2, 3], r"Pass \(2,\)"), ({"obs_a": 1}, "obs_a, obs_b"), ([1, np.nan], "finite")]
)
def test_wrong_observation_is_explained(log, observation, words):
    policy = offline_rl.load_policy(offline_rl.train("bc", ID, steps=1))
    with pytest.raises(OfflineRLError, match=words):
        policy(observation)


def test_codes_that_look_missing_or_alike_stay_apart():
    codes = ["NA", "250.1", "250.10"]
    log = pd.DataFrame({"code": codes * 20, "action": [-0.5, 0.0, 0.5] * 20, "reward": 1})
    offline_rl.import_log(
        ID, log, observation="code", categorical="code", action_type="continuous", row_layout="one-step"
    )
    policy = offline_rl.load_policy(offline_rl.train("bc", ID, steps=100, actor_learning_rate=0.01, **FAST))
    np.testing.assert_allclose(policy({"code": codes})[:, 0], [-0.5, 0, 0.5], atol=0.05)


def test_q_is_the_reward_of_a_one_step_log_in_its_own_codes():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"state": rng.choice(["mild", "severe"], 400), "dose": rng.choice([0, 250], 400)})
    log["reward"] = np.where(log["state"] == "severe", log["dose"] - 100, -log["dose"] / 5)
    options = {"observation": "state", "action": "dose", "action_type": "discrete", "row_layout": "one-step"}
    offline_rl.import_log(ID, log, **options)
    run = offline_rl.train("iql", ID, reward_scale=0.01, reward_shift=2, expectile=0.95, **LEARNING)

    model = offline_rl.load_algorithm(run)

    for actions in (log, log["dose"], log["dose"].tolist(), log[["dose"]].to_numpy()):
        np.testing.assert_allclose(model.q(log, actions), log["reward"], atol=5)
    assert model.q({"state": "severe"}, 250) == pytest.approx(150, abs=5)
    np.testing.assert_allclose(model.q({"state": "mild"}, [0, 250]), [0, -50], atol=5)
    assert model.v({"state": "severe"}) == pytest.approx(0.95 * 150 - 0.05 * 100, abs=10)
    with pytest.raises(OfflineRLError, match="which the log never did"):
        model.q({"state": "mild"}, 1)


def test_values_of_an_endless_task_are_unscaled_and_unshifted():
    """Every step pays 30, so at a discount of 0.5 every value is 60."""
    observations = np.random.default_rng(0).normal(size=(21, 2))
    write_minari([episode(20, end="truncated", observations=observations, rewards=np.full(20, 30.0))] * 3)
    model = offline_rl.load_algorithm(
        offline_rl.train("iql", ID, discount=0.5, reward_scale=0.1, reward_shift=-4, preset="published", **LEARNING)
    )
    actions = np.linspace(-0.5, 0.5, 20)
    np.testing.assert_allclose(model.q(observations[:-1], actions), 60, rtol=0.03)
    np.testing.assert_allclose(model.v(observations[:-1]), 60, rtol=0.03)
    np.testing.assert_allclose(model.q(observations[:-1], actions, steps_left=0), -20, rtol=0.1)


def test_shift_is_undone_before_a_termination_only_with_the_steps_left():
    """Each of three steps pays 1."""
    write_minari([episode(3)] * 3)
    model = offline_rl.load_algorithm(
        offline_rl.train("iql", ID, discount=0.5, reward_scale=1, reward_shift=-2, **LEARNING)
    )
    observations = [[0, 0], [0, 1], [0, 2]]
    np.testing.assert_allclose(model.v(observations, steps_left=[3, 2, 1]), [1.75, 1.5, 1], atol=0.05)
    with pytest.raises(OfflineRLError, match="Pass steps_left"):
        model.v(observations)


def test_q_is_the_lowest_critic_at_the_rescaled_action():
    dataset = record_random("Pendulum-v1", episodes=2)
    model = offline_rl.load_algorithm(
        offline_rl.train("td3bc", dataset, steps=2, reward_scale=4, preset="published", **FAST)
    )
    steps = offline_rl.load(dataset)[:50]
    critics = model.critics(model.encode(steps["observation"]), steps["action"] / 2)
    np.testing.assert_allclose(model.q(steps["observation"], steps["action"]), critics.amin(dim=0) / 4, atol=1e-6)
    own_actions = model.policy(steps["observation"])
    np.testing.assert_allclose(model.v(steps["observation"]), model.q(steps["observation"], own_actions), atol=1e-6)
    for actions, words in ((torch.full((50, 1), 2.5), "outside the bounds"), (steps["action"][:3], "3 actions")):
        with pytest.raises(OfflineRLError, match=words):
            model.q(steps["observation"], actions)


@pytest.mark.parametrize(("name", "options"), [("dreamer", {}), ("efficientzero", {}), ("fql", {"action_chunk": 2})])
def test_learner_with_no_q_of_one_action_gives_only_v(log, name, options):
    model = offline_rl.load_algorithm(offline_rl.train(name, ID, steps=1, **FAST, **sizes(name), **options))
    assert model.v(log).shape == (30,)
    with pytest.raises(OfflineRLError, match=r"Use v\(\)"):
        model.q(log, log)


def test_cloning_has_networks_but_no_values(log):
    model = offline_rl.load_algorithm(offline_rl.train("bc", ID, steps=1))
    assert model.actor(model.encode(log)).shape == (30, 1)
    with pytest.raises(OfflineRLError, match="learned no value"):
        model.v(log)
