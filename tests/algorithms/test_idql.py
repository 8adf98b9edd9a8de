import gymnasium as gym
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl._export.programs import GivenRandom
from tests.support import oracle
from tests.support.datasets import ID, episode, write_minari
from tests.support.oracle import ACTIONS, ROWS, Plain


def lowest(critics, state, action):
    return torch.minimum(*(Plain(critics.body, member)(state, action)[..., 0] for member in (0, 1)))


def test_losses_equal_their_formulas():
    algorithm = oracle.build("idql", expectile=0.8)
    batch, _ = oracle.batches()
    noise = oracle.drawn_noise(algorithm, batch)
    state, action, (start, time) = batch["observation"], batch["action"], noise
    value, flow = Plain(algorithm.state_value.body), Plain(algorithm.actor.flow.body)
    critics = [Plain(algorithm.critics.body, member) for member in (0, 1)]

    ours = oracle.backward(algorithm, batch, noise)

    target = batch["next", "reward"] + batch["next", "discount"] * value(batch["next", "observation"]).detach()
    gap = lowest(algorithm.target_critics, state, action).detach() - value(state)[:, 0]
    expected = {
        "td_loss": sum(((critic(state, action) - target) ** 2).mean() for critic in critics),
        "value_loss": torch.where(gap > 0, 0.8 * gap**2, 0.2 * gap**2).mean(),
        "flow_loss": ((flow(state, (1 - time) * start + time * action, time) - action + start) ** 2).mean(),
    }
    oracle.assert_same({name: ours[name] for name in expected}, expected)
    sum(expected.values()).backward()
    networks = [(algorithm.state_value, 0, value), (algorithm.actor.flow, 0, flow)]
    for network, member, plain in [*networks, *((algorithm.critics, k, critics[k]) for k in (0, 1))]:
        gradients = oracle.as_linear_layers([tensor.grad for tensor in oracle.tensors_of(network.body)], member)
        oracle.assert_same(gradients, [weight.grad for weight in plain.layers.parameters()])


def test_policy_takes_the_best_of_the_flows_actions():
    algorithm = oracle.build("idql", candidates=6, flow_steps=3)
    states = oracle.batches()[0]["observation"]
    noise = torch.randn(ROWS, 6, ACTIONS, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    flow = Plain(algorithm.actor.flow.body)

    ours, _ = algorithm.actor.step(states, states[:, 0], {}, GivenRandom([noise]), explore=False)

    for state, starts, chosen in zip(states, noise, ours, strict=True):
        actions = []
        for action in starts:
            for time in (0, 1 / 3, 2 / 3):
                action = action + flow(state, action, state.new_tensor([time])) / 3
            actions.append(action.clamp(-1, 1))
        oracle.assert_same(chosen, max(actions, key=lambda action: lowest(algorithm.critics, state, action)))


@pytest.mark.slow
def test_policy_keeps_both_good_modes_and_drops_a_bad_one():
    rng = np.random.default_rng(0)
    actions = rng.choice([-0.7, 0, 0.7], (40, 50, 1)) + rng.normal(0, 0.02, (40, 50, 1))
    episodes = [
        episode(50, observations=rng.normal(size=(51, 2)), actions=taken, rewards=1.0 * (abs(taken[:, 0]) > 0.5))
        for taken in actions
    ]
    write_minari(episodes, action_space=gym.spaces.Box(-1, 1, (1,), np.float64))
    run = offline_rl.train("idql", ID, steps=1500, discount=0, candidates=4, flow_steps=10)

    taken = offline_rl.load_policy(run)(rng.normal(size=(2000, 2)))

    assert (abs(taken + 0.7) < 0.15).mean() > 0.25
    assert (abs(taken - 0.7) < 0.15).mean() > 0.25
    assert (abs(taken) < 0.5).mean() < 0.05
