import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal

import offline_rl
from offline_rl.algorithms import TransitionBuffer
from offline_rl.nets import Spaces
from tests.support import oracle
from tests.support.datasets import ID, episode, write_minari
from tests.support.oracle import ACTIONS, DISCOUNT, ROWS, STATES, Plain, PlainGaussian

MODELS, SAMPLES, LOGGED = 4, 2, 3


def test_losses_equal_the_papers_formulas():
    sizes = {"models": MODELS, "model_width": 8, "penalty_samples": SAMPLES, "batch_size": ROWS, "generated_size": 20}
    algorithm = oracle.build("mobile", **sizes, logged_fraction=0.35, inconsistency_weight=0.7, rollout_length=2)
    batch, _ = oracle.batches()
    noise = oracle.drawn_noise(algorithm, batch)
    actor = PlainGaussian(algorithm.actor.body)
    critics, targets = ([Plain(net.body, k) for k in (0, 1)] for net in (algorithm.critics, algorithm.target_critics))

    def act(state, normal):
        mean, std = actor(state)
        return (mean + std * normal).tanh()

    def value(state, normal):
        return torch.minimum(*(target(state, act(state, normal))[..., 0] for target in targets))

    with oracle.in_float64():
        algorithm.random = oracle.random(5)
        with torch.no_grad():
            algorithm.roll_out(batch["observation"])
        ours = oracle.backward(algorithm, batch, noise)
        random = oracle.random(5)
        state = start = batch["observation"][:1]
        made = []
        for _ in range(2):
            action = act(state, random.normal(1, ACTIONS))
            member = random.integers(MODELS, 1).item()
            mean, std, reward, reward_std, end = (part[member] for part in algorithm.model.predict(state, action))
            following = mean + std * random.normal(1, STATES)
            reward = reward + reward_std * random.normal(1)
            ends = (random.uniform(1) < end).item()
            made.append((state[0], action[0], reward[0], following[0], torch.tensor(DISCOUNT * (not ends))))
            state = start if ends else following
        drawn = [made[index % 2] for index in random.integers(2**53, ROWS - LOGGED)]
        state, action, reward, following, discount = (torch.stack(part).detach() for part in zip(*drawn, strict=True))
        pairs = list(zip(*(random.normal(SAMPLES, len(state), size) for size in (STATES, ACTIONS)), strict=True))

    expected_values = [
        (1 - end) * sum(value(mean + std * of_state, of_action) for of_state, of_action in pairs) / SAMPLES
        for mean, std, _, _, end in zip(*algorithm.model.predict(state, action), strict=True)
    ]
    penalty = torch.stack(expected_values).std(dim=0)
    logged = batch[:LOGGED]
    state, action = torch.cat([logged["observation"], state]), torch.cat([logged["action"], action])
    reward = torch.cat([logged["next", "reward"][:, 0], reward - 0.7 * penalty])
    discount = torch.cat([logged["next", "discount"][:, 0], discount])
    target = (reward + discount * value(torch.cat([logged["next", "observation"], following]), noise[0])).detach()
    td_loss = sum((critic(state, action)[:, 0] - target).square().mean() for critic in critics)
    mean, std = actor(state)
    chosen = act(state, noise[1])
    log_density = (Normal(mean, std).log_prob(mean + std * noise[1]) - (1 - chosen**2).log()).sum(dim=-1)
    q = torch.minimum(*(critic(state, chosen)[:, 0] for critic in critics))
    actor_loss = (algorithm.log_entropy_weight.exp() * log_density - q).mean()

    expected = {"td_loss": td_loss, "actor_loss": actor_loss, "penalty": penalty.mean()}
    oracle.assert_same({name: ours[name] for name in expected}, expected)
    oracle.assert_gradients_of(td_loss, algorithm.critics.body, critics)
    oracle.assert_gradients_of(actor_loss, algorithm.actor.body, [actor])
    assert all(weight.grad is None for weight in algorithm.model.parameters())


@pytest.mark.parametrize(("termination", "restarts"), [(0, [0, 3, 6]), (1, list(range(7)))])
def test_rollout_goes_on_for_its_length_or_until_it_terminates(termination, restarts):
    algorithm = oracle.build("mobile", model_width=8, batch_size=ROWS, generated_size=20, rollout_length=3)
    predict = algorithm.model.predict
    algorithm.model.predict = lambda *inputs: predict(*inputs)._replace(termination=torch.full((5, 1), termination))
    algorithm.random = oracle.random()
    with oracle.in_float64(), torch.no_grad():
        for step in range(7):
            algorithm.roll_out(torch.full((ROWS, STATES), float(step)))
    observations, _, _, following, _ = algorithm.generated.rows.split(algorithm.generated.sizes, dim=1)
    for step in range(7):
        assert observations[step].tolist() == ([step] * STATES if step in restarts else following[step - 1].tolist())


@pytest.mark.parametrize("discrete", [False, True])
def test_buffer_gives_back_its_newest_transitions_whole(discrete):
    buffer = TransitionBuffer(Spaces(2, 20 if discrete else 1, discrete), capacity=7)
    assert buffer.sample(3, oracle.random())["observation"].isnan().all()
    for numbers in torch.arange(12).split(3):
        observation = numbers[:, None].expand(-1, 2)
        buffer.add(observation, numbers, -numbers, observation + 1, 0.5 * (numbers % 2))
        batch = buffer.sample(500, oracle.random())
        drawn = batch["observation"][:, :1]
        assert drawn.unique().tolist() == list(range(int(numbers[-1]) + 1))[-7:]
        assert torch.equal(batch["action"], drawn[:, 0].long() if discrete else drawn)
        assert torch.equal(batch["next", "reward"], -drawn)
        assert torch.equal(batch["next", "observation"], batch["observation"] + 1)
        assert torch.equal(batch["next", "terminated"], drawn % 2 == 0)


@pytest.mark.slow
def test_model_learns_the_dynamics_and_the_policy_their_optimum():
    rng = np.random.default_rng(0)
    episodes = []
    for actions in rng.uniform(-1, 1, (60, 20, 1)):
        states = np.cumsum([rng.uniform(-1, 1, 1), *(0.3 * actions)], axis=0)
        episodes.append(episode(20, observations=states, actions=actions, rewards=-abs(states[1:, 0])))
    spaces = {"observation_space": gym.spaces.Box(-9, 9, (1,), np.float64)}
    write_minari(episodes, action_space=gym.spaces.Box(-1, 1, (1,), np.float64), **spaces)
    sizes = {"model_width": 32, "model_layers": 2, "hidden_width": 32, "batch_size": 64, "generated_size": 5000}
    rates = {"actor_learning_rate": 2e-3, "critic_learning_rate": 2e-3, "target_update_rate": 0.05}
    run = offline_rl.train(
        "mobile", ID, steps=700, model_steps=500, discount=0.5, normalize_observations=False, **sizes, **rates
    )

    outcome = offline_rl.load_algorithm(run).algorithm.model.predict(torch.tensor([[0.5]]), torch.tensor([[-0.5]]))
    assert outcome.observation.flatten().tolist() == pytest.approx([0.35] * 4, abs=0.02)
    left, right = offline_rl.load_policy(run)(np.array([[-0.8], [0.8]]))[:, 0]
    assert left > 0.7 > -0.7 > right
