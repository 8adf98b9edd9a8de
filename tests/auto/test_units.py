"""A policy does not depend on the units or the zero point of a feature or a reward."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_rl
from offline_rl._replay.online_buffer import Step
from offline_rl._runs.run import Run
from offline_rl._train.lifecycle import create_finetuning
from tests.support.datasets import ID, box, episode, write_minari
from tests.support.runs import learner_of, read_policy

EPISODES = 12
STEPS = 10
SHORT = {"preset": "auto", "steps": 10, "hidden_width": 16, "batch_size": 32}
POWERS = st.integers(-14, 8).map(lambda power: 3.7 * 10.0**power)
OFFSETS = st.floats(-100, 100)
_names = (f"test/log-v{number}" for number in itertools.count())


def write_plant(scale=1.0, offset=0.0, reward_scale=1.0, reward_offset=0.0, end="truncated"):
    """Two features that the action moves, a rare flag and a constant. The offsets are in units of the scales."""
    random = np.random.default_rng(0)
    episodes = []
    for _ in range(EPISODES):
        actions = random.uniform(-1, 1, (STEPS, 1))
        positions = random.normal(size=2) + np.vstack([[0], actions]).cumsum(axis=0) * [0.5, -0.2]
        features = np.column_stack([positions, random.random(STEPS + 1) < 0.03, np.full(STEPS + 1, 0.7)])
        rewards = (reward_offset - positions[1:, 0] ** 2) * reward_scale
        observations = (features + offset) * scale
        episodes.append(
            episode(STEPS, end=end, observations=observations, actions=actions.astype("f"), rewards=rewards)
        )
    name = next(_names)
    write_minari(episodes, name, observation_space=box(4))
    return name


def actions_of(algorithm, end, scale=1.0, offset=0.0, **rewards):
    run = offline_rl.train(algorithm, write_plant(scale, offset, end=end, **rewards), **SHORT)
    probes = np.column_stack([np.random.default_rng(1).normal(size=(20, 2)), np.arange(20) % 2, np.full(20, 0.7)])
    return offline_rl.load_policy(run)((probes + offset) * scale)


def assert_same_policy(algorithm, end, **units):
    plain = actions_of(algorithm, end)
    np.testing.assert_allclose(actions_of(algorithm, end, **units), plain, atol=0.01 * plain.std())


def test_tiny_features_and_shifted_rewards_give_the_same_policy():
    assert_same_policy("iql", "truncated", scale=1e-6, reward_offset=100)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(["bc", "iql", "cql", "td3bc"]),
    st.sampled_from(["truncated", "terminated"]),
    POWERS,
    OFFSETS,
    POWERS,
    OFFSETS,
)
def test_any_units_give_the_same_policy(algorithm, end, scale, offset, reward_scale, reward_offset):
    assert_same_policy(
        algorithm, end, scale=scale, offset=offset, reward_scale=reward_scale, reward_offset=reward_offset
    )


def test_rewards_whose_differences_float32_would_lose_give_the_same_policy():
    assert_same_policy("iql", "truncated", reward_offset=1e9)


def test_shifted_rewards_get_the_same_advice(cli):
    plain, shifted = (cli("info", write_plant(reward_offset=offset)).ok().out for offset in (0, 100))
    assert shifted.partition("Variety: ")[2].splitlines()[0] == plain.partition("Variety: ")[2].splitlines()[0]


def test_reward_keeps_its_zero_where_episodes_can_end_early():
    write_minari([episode(steps, rewards=np.full(steps, 5.0)) for steps in (2, 9)])
    assert offline_rl.settings("iql", dataset=ID, preset="auto")["reward_zero"] == 0


def test_ending_that_the_log_never_had_is_worth_zero_raw_reward_in_fine_tuning():
    logs = [episode(4, end="truncated", observations=np.eye(5, 3), rewards=np.array([7.0, 7, 7, 9]))]
    write_minari(logs, env=gym.make("Pendulum-v1"))
    start = offline_rl.train("iql", ID, **SHORT | {"discount": 0.75, "reward_scale": 1, "eval_episodes": 0})
    buffer = learner_of(create_finetuning(Run.open(start.path), {}, None, None)).explorer.buffer
    buffer.remember(Step([np.zeros(3)], [np.zeros(1)], 7, True, False, [np.zeros(3)]))

    # Earning 7 for ever is worth 0 in shifted rewards, and 28 in raw ones. Ending after one step earns 21 less.
    assert buffer.batch(torch.tensor([0]))["next.reward"].item() == -21


def test_rare_and_unseen_values_cannot_blow_up():
    spike = np.zeros(201)
    spike[:2] = 1, 2
    flag = np.arange(201) == 5
    jitter = 1 + np.finfo("f").eps * (np.arange(201) % 2)
    observations = {"numbers": np.column_stack([spike, 3 + 4 * flag, np.zeros(201), jitter]), "site": flag.astype(int)}
    write_minari(
        [episode(200, observations=observations)],
        observation_space=spaces.Dict(numbers=box(4), site=spaces.Discrete(3)),
    )
    run = offline_rl.train("bc", ID, steps=1, hidden_width=4)
    scaler = read_policy(Path(run, "policies/last.safetensors"))[0].observation_scaler

    inputs = scaler([torch.tensor([[1000.0, 7, 1, 1.5]]), torch.tensor([2])])

    assert inputs.tolist() == [[10, 1, 0, 0, 0, 0, 1]]


def test_goal_that_never_varied_in_the_log_is_still_seen():
    observations = {"achieved_goal": np.arange(6.0)[:, None], "desired_goal": np.full((6, 1), 5.0)}
    write_minari(
        [episode(5, observations=observations)],
        observation_space=spaces.Dict(achieved_goal=box(1), desired_goal=box(1)),
    )
    scaler = learner_of(Run.open(offline_rl.train("bc", ID, steps=1, hidden_width=4).path)).policy.observation_scaler
    achieved, desired = scaler([torch.ones(1, 1), torch.ones(1, 1)])[0]
    assert desired == achieved
