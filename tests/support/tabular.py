"""Small problems whose values have closed forms, and policies that are set by hand."""

import numpy as np
import torch
from gymnasium import spaces

import offline_rl
from offline_rl._policy.files import card_of, save_policy
from tests.support.datasets import ID, episode, write_minari
from tests.support.oracle import tensors_of
from tests.support.runs import read_policy


def write_tabular(moves, rewards, behaviour, episodes=60, steps=40):
    """moves[s, a] is a distribution over next states. Every episode starts in state 0."""
    rng = np.random.default_rng(0)
    logs = []
    for _ in range(episodes):
        states = [0]
        actions = rng.choice(len(behaviour), steps, p=behaviour)
        for action in actions:
            states.append(rng.choice(len(moves), p=moves[states[-1], action]))
        logged = {"observations": np.array(states), "actions": actions, "rewards": rewards[states[:-1], actions]}
        logs.append(episode(steps, end="truncated", **logged))
    write_minari(logs, observation_space=spaces.Discrete(len(moves)), action_space=spaces.Discrete(len(behaviour)))
    return logs


def run_with_policy(name, outputs, **settings):
    """A run whose policy gives `outputs[i]` for the i-th unit vector, or a single row of them everywhere."""
    small = {"steps": 1, "hidden_width": 8, "actor_layers": 1, "normalize_observations": False}
    run = offline_rl.train("bc", ID, out=name, **small, **settings)
    path = run.path / "policies/last.safetensors"
    policy, step = read_policy(path)
    first, _, last, last_bias = (tensor.zero_() for tensor in tensors_of(policy.actor.body))
    if len(outputs) == 1:
        last_bias[0, 0] = torch.tensor(outputs[0])
    else:
        first[0] = torch.eye(len(outputs), 8)
        last[0, :, : len(outputs)] = torch.tensor(outputs).T
    save_policy(path, policy.state_dict(), card_of(policy, step))
    return name


def exact_return(moves, rewards, actions, steps, discount=1):
    """From state 0, by backward induction."""
    values = np.zeros(len(moves))
    states = range(len(moves))
    for _ in range(steps):
        values = rewards[states, actions] + discount * moves[states, actions] @ values
    return values[0]
