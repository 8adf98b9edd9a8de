"""The trust region, against plain formulas and a task whose answer is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl import algorithms
from offline_rl._replay.returns import return_scores
from offline_rl.algorithms.trust_region import agreement, coverage, saturation, uphill_steps
from tests.support import oracle
from tests.support.commands import TINY
from tests.support.datasets import ID, episode, write_minari


def scored_batch():
    batch = oracle.batches()[0]
    batch["return_score"] = torch.linspace(-2, 3, oracle.ROWS, dtype=torch.float64)[:, None]
    return batch


@pytest.mark.parametrize("name", ["cql", "iql"])
def test_actors_gradient_is_that_of_cloning_minus_a_weighted_q(name):
    options = {"inverse_temperature": 0} if name == "iql" else {}
    algorithm = oracle.build(name, trust_region=True, trust_radius=1.7, return_weighting=0.6, steps=100, **options)
    algorithm.updates += 5  # Halfway up the ramp.
    for weight in algorithm.critics.parameters():  # So that they agree in part.
        weight.data[1].lerp_(weight.data[0], 0.5 if name == "iql" else 0.3)
    batch = scored_batch()
    observation, logged = batch["observation"], batch["action"]
    oracle.backward(algorithm, batch, oracle.drawn_noise(algorithm, batch))
    first_layer = algorithm.actor.body.layers[0].weight
    last_layer = algorithm.actor.body.layers[-1].weight

    weights = np.exp(0.6 * np.linspace(-2, 3, oracle.ROWS).clip(-1, 2))
    residuals = (algorithm.trust_region.clone(observation) - logged).detach().numpy()
    variance = np.average(residuals**2, axis=0, weights=weights)
    total = np.cov(logged.numpy().T, aweights=weights, ddof=0).trace()
    radius = 0.5 * 1.7 * (1 + 6 * (min(3 * variance.mean(), 1) * min(variance.sum() / total, 1)) ** 8)
    action = algorithm.actor.act(observation)
    first, second = (torch.autograd.grad(q.sum(), action)[0] for q in (
        algorithm.critics(observation, action)[member] for member in (0, 1)
    ))  # fmt: skip
    slopes = (first + second) / 2
    shared, own = (weights @ terms.numpy() @ variance for terms in (first * second, (first**2 + second**2) / 2))
    assert 0 < shared / own < 0.5
    radius *= 2 * shared / own
    squares = (slopes.numpy() ** 2 * variance).mean(axis=1)
    size = torch.from_numpy(np.maximum(squares, np.average(squares, weights=weights)) ** 0.5)
    linear_q = (action * slopes * torch.from_numpy(variance)).mean(dim=1)
    shrinkage = torch.from_numpy(np.maximum(weights / weights.mean(), 1))
    per_row = (action - logged).square().mean(dim=1) - 2 * radius / size * linear_q / shrinkage
    (expected,) = torch.autograd.grad(per_row @ torch.from_numpy(weights / weights.sum()), last_layer)

    torch.testing.assert_close(
        last_layer.grad[:, : oracle.ACTIONS], expected[:, : oracle.ACTIONS], atol=1e-6, rtol=1e-5
    )
    assert first_layer.grad.any()


def test_it_leaves_the_critics_gradients_alone():
    gradients = []
    for trust_region in (False, True):
        algorithm = oracle.build("iql", trust_region=trust_region)
        oracle.backward(algorithm, scored_batch(), [])
        gradients.append([weight.grad for weight in algorithm.critics.parameters()])
    torch.testing.assert_close(*gradients)


def test_batch_in_which_no_row_has_weight_gives_finite_losses():
    algorithm = oracle.build("iql", trust_region=True)
    algorithm.advantage_weight = torch.zeros_like
    assert all(value.isfinite() for value in oracle.backward(algorithm, scored_batch(), []).values())


def test_steps_ignore_the_units_of_q_and_never_move_what_the_log_never_varied():
    slopes = torch.tensor([[3.0, 100], [-4, 100]])
    for scale in (1e-4, 1e4):
        steps = uphill_steps(scale * slopes, noise=torch.tensor([0.2, 0]), weights=torch.ones(2, 1))
        torch.testing.assert_close(steps, 0.2 * torch.tensor([[3 / 2.5, 0], [-(2**0.5), 0]]))


@pytest.mark.parametrize(
    ("slopes", "expected"), [([2], 1), ([2, 2, 2], 1), ([2, -2], -1), ([3, 0, 0], 0), ([1, 3], 0.6)]
)
def test_agreement_is_the_critics_mean_product_over_their_mean_square(slopes, expected):
    assert agreement(torch.tensor(slopes).float()[:, None, None], torch.ones(1, 1)).item() == pytest.approx(expected)


def test_saturated_actor_is_pulled_back_as_hard_as_if_it_had_no_tanh():
    before_tanh = torch.tensor([-4.5, 0, 2.4, 3.5], requires_grad=True)
    saturation(before_tanh.tanh()).backward()
    torch.testing.assert_close(before_tanh.grad, torch.tensor([-1, 0, 0, 0.5]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("unexplained", "total", "expected"),
    [(1 / 3, 1 / 3, 1), (0.001, 0.001, 0.003), (0.1, 0.5, 0.06)],
    ids=["uniform", "a constant with jitter", "a noisy policy"],
)
def test_only_uniform_actions_cover_everything(unexplained, total, expected):
    assert coverage(torch.full((2,), unexplained), torch.full((2,), total)).item() == pytest.approx(expected)


@given(st.lists(st.tuples(st.lists(st.integers(-5, 5), min_size=1, max_size=4), st.booleans()), min_size=1, max_size=5))
def test_return_scores_are_standard_scores_over_rows(episodes):
    lengths = np.array([len(rewards) for rewards, _ in episodes])
    ends_early = any(ends and len(rewards) < lengths.max() for rewards, ends in episodes)
    returns = np.repeat([(np.sum if ends_early else np.mean)(rewards) for rewards, _ in episodes], lengths)
    expected = (returns - returns.mean()) / returns.std() if np.ptp(returns) > 1e-9 else 0 * returns
    terminated = [ends and step == len(rewards) - 1 for rewards, ends in episodes for step in range(len(rewards))]
    rewards = torch.tensor([float(reward) for rewards, _ in episodes for reward in rewards])

    scores = return_scores(rewards, torch.tensor(terminated), torch.tensor([0, *lengths.cumsum()]))

    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cql", "iql"])
def test_policy_ends_so_many_deviations_above_the_logged_action(name):
    """One step, which pays the action. The log's actions have a mean of 0 and a deviation of 0.1."""
    random = np.random.default_rng(0)
    actions = random.normal(0, 0.1, (400, 1, 1)).astype("f")
    write_minari([episode(1, observations=np.zeros((2, 2)), actions=action, rewards=action[0]) for action in actions])
    sizes = {"steps": 500, "hidden_width": 16, "trust_radius": 1.5, "return_weighting": 0, "validation_fraction": 0}
    own = {"iql": {"inverse_temperature": 0}, "cql": {"conservative_weight": 0}}[name]

    run = offline_rl.train(name, ID, critic_learning_rate=0.01, **sizes, **own)

    assert offline_rl.load_policy(run)(np.zeros(2)).item() == pytest.approx(0.15, abs=0.03)


def test_settings_of_cqls_own_actor_turn_it_off_or_are_refused(cli):
    assert offline_rl.settings("cql", dataset=TINY[1])["trust_region"]
    assert not offline_rl.settings("cql", dataset=TINY[1], cloning_weight=3)["trust_region"]
    cli("train", "cql", *TINY, "trust_region=true", "cloning_weight=3").refused("which trust_region replaces")


def test_subclass_with_its_own_actor_loss_does_not_get_it(cli):
    class Cloning(algorithms.CQL):
        def actor_losses(self, batch, mean, log_std, noise):
            return {"actor_loss": (mean.tanh() - batch["action"]).square().mean()}, {}

    class Inheriting(algorithms.CQL):
        pass

    assert not offline_rl.settings(Cloning, dataset=TINY[1])["trust_region"]
    assert offline_rl.settings(Inheriting, dataset=TINY[1])["trust_region"]
    with pytest.raises(offline_rl.OfflineRLError, match="in its own way"):
        offline_rl.train(Cloning, TINY[1], trust_region=True)
