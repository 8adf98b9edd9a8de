import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import offline_rl
from offline_rl._core.importance import LEAST_SCORE, downsample
from offline_rl._replay.priorities import Priorities, SumTree
from offline_rl._settings.resolve import resolve
from offline_rl._train.lifecycle import create_run
from offline_rl._train.prioritised import prioritised_losses, scores_of, td_rows
from offline_rl.nets import Spaces
from offline_rl.samplers import GERSampler, LaBERSampler, PERSampler, gradient_norms
from tests.support import oracle
from tests.support.datasets import ID, episode, write_minari
from tests.support.oracle import ROWS, assert_same
from tests.support.runs import learner_of

SCORES = torch.tensor([0.1, 3, 0.5, 1, 8, 0.02, 2, 1])


@given(size=st.sampled_from([1, 17, 4096, 4097, 70_001]), seed=st.integers(0, 999))
def test_tree_draws_what_a_cumulative_sum_does(size, seed):
    rng = np.random.default_rng(seed)
    tree = SumTree(size)
    plain = np.zeros(size)
    for _ in range(3):
        positions = rng.integers(size, size=200)
        values = 10 ** rng.uniform(-6, 6, 200)
        tree.set(positions, values)
        plain[positions] = values
    uniforms = rng.random(300)

    found, probabilities = tree.draw(uniforms)

    np.testing.assert_array_equal(found, plain.cumsum().searchsorted(uniforms * plain.sum(), side="right"))
    np.testing.assert_allclose(probabilities, plain[found] / plain.sum())
    assert plain[tree.draw(np.array([0, np.nextafter(1, 0)]))[0]].all()
    for one in (rebuilt := copy.deepcopy(tree), tree):
        one.set(positions[:5], 3.0)
    np.testing.assert_array_equal(rebuilt.draw(uniforms), tree.draw(uniforms))


def buffer_with(sampler, batch_size=1000):
    generator = torch.Generator().manual_seed(0)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(20), sampler=sampler, batch_size=batch_size, generator=generator
    )
    buffer.extend(TensorDict(score=SCORES, batch_size=[8]))
    return buffer


def assert_frequencies(buffer, proportions, batches=40):
    counts = sum(buffer.sample()["index"].bincount(minlength=len(proportions)) for _ in range(batches))
    assert chisquare(counts, counts.sum() * proportions.double() / proportions.double().sum()).pvalue > 0.001


@pytest.mark.parametrize(("kind", "exponent", "correction"), [(PERSampler, 0.6, 0.4), (GERSampler, 1, 1)])
def test_frequencies_and_weights_follow_the_priorities(kind, exponent, correction):
    buffer = buffer_with(kind())
    assert_frequencies(buffer, torch.ones(8))
    buffer.update_tensordict_priority(TensorDict(index=torch.arange(8), td_error=SCORES, batch_size=[8]))
    assert_frequencies(buffer, SCORES**exponent)
    batch = buffer.sample()
    expected = (batch["score"] + LEAST_SCORE) ** (-exponent * correction)
    torch.testing.assert_close(batch["priority_weight"], expected / expected.max())
    buffer.extend(TensorDict(score=torch.zeros(1), batch_size=[1]))
    assert_frequencies(buffer, torch.cat([SCORES, SCORES.max()[None]]) ** exponent)


@pytest.mark.parametrize("over", [None, PERSampler(importance_exponent=1), GERSampler()], ids=["uniform", "per", "ger"])
def test_laber_draws_by_fresh_scores_and_its_weights_undo_that(over):
    buffer = buffer_with(LaBERSampler(lambda data: data["score"], factor=64, over=over), batch_size=500)
    assert_frequencies(buffer, SCORES, batches=20)
    batches = torch.cat([buffer.sample() for _ in range(40)])
    assert (batches["priority_weight"] * batches["score"].sqrt()).mean().item() == pytest.approx(
        SCORES.sqrt().mean().item(), rel=0.02
    )


def test_lazy_and_max_scaling():
    for scaling, factor in (("lazy", 1), ("max", 2)):
        _, weights = downsample(torch.tensor([2.0, 8]), torch.ones(2), torch.tensor([0.1, 0.9]), scaling)
        assert weights.tolist() == [factor / 2, factor / 8]


def test_priorities_are_saved_with_the_buffer_and_work_on_a_store():
    buffer = buffer_with(PERSampler())
    buffer.update_priority(torch.arange(8), SCORES)
    buffer.dumps(Path("saved"))
    (again := buffer_with(PERSampler())).loads(Path("saved"))
    assert_frequencies(again, SCORES**0.6)
    with pytest.raises(offline_rl.OfflineRLError, match="finite score"):
        buffer.update_priority(torch.arange(2), torch.tensor([1, torch.nan]))

    write_minari([episode(8)])
    stored = offline_rl.load(ID, sampler=GERSampler(), generator=torch.Generator().manual_seed(0))
    stored.update_priority(torch.arange(8), SCORES)
    assert_frequencies(stored, SCORES)


def gradient_of(algorithm):
    gradient = torch.cat([weight.grad.flatten() for weight in algorithm.critics.parameters()])
    algorithm.zero_grad()
    return gradient


def without_backup_noise(algorithm, batch):
    """Targets then depend on the row alone. Returns the uniform TD gradient."""
    algorithm.next_value = lambda batch, _: batch["next", "observation"][:, 0]
    uniform_td_loss(algorithm, batch, None).backward()
    return gradient_of(algorithm)


def uniform_td_loss(algorithm, batch, noise):
    error = algorithm.critics(batch["observation"], batch["action"]) - algorithm.td_target(batch, noise)
    return algorithm.td_loss(error).sum(dim=0).mean()


def prioritised_backward(algorithm, batch, importance):
    with oracle.in_float64():
        (losses, _), scores = prioritised_losses(
            algorithm, oracle.rows_of(batch) | {"importance": importance}, oracle.random()
        )
    losses["td_loss"].backward()
    return scores


def all_td_rows(algorithm, batch):
    with oracle.in_float64():
        return td_rows(algorithm, oracle.rows_of(batch), 1, oracle.random())


@pytest.mark.parametrize("sampler", ["laber", "laber_ger"])
@pytest.mark.parametrize(("name", "discrete"), [("cql", False), ("rebrac", False), ("iql", True), ("dqn", True)])
def test_laber_mean_gradient_averages_to_the_uniform_one(name, discrete, sampler):
    algorithm = oracle.build(name, discrete, sampler=sampler, batch_size=100_000, **{"cql.proposals": 1})
    batch, _ = oracle.batches(discrete=discrete)
    expected = without_backup_noise(algorithm, batch)
    prioritised_backward(algorithm, batch, torch.ones(1, ROWS))
    assert (gradient_of(algorithm) - expected).norm() < 0.02 * expected.norm()


def test_per_gradient_at_full_correction_averages_to_the_uniform_one():
    algorithm = oracle.build("td3bc", sampler="per")
    (batch, _) = oracle.batches()
    rng = np.random.default_rng(0)
    expected = without_backup_noise(algorithm, batch)
    draws = []
    for _ in range(2):
        (priorities := Priorities(ROWS, 0.6)).update(np.arange(ROWS), rng.uniform(0.1, 5, ROWS))
        draws.append(priorities.draw((np.arange(50_000) + 0.5) / 50_000, ROWS, importance_exponent=1))
    rows, importance = (torch.tensor(np.array(part)) for part in zip(*draws, strict=True))
    # Training divides each critic's weights by their largest, which changes only the length of its gradient.
    largest = importance.amax(dim=1).view(2, 1, 1)

    scores = prioritised_backward(algorithm, batch[rows.flatten()], importance)

    for weight in algorithm.critics.parameters():
        weight.grad *= largest
    assert (gradient_of(algorithm) - expected).norm() < 1e-3 * expected.norm()
    assert_same(scores, scores_of(algorithm, all_td_rows(algorithm, batch)).gather(1, rows))


class TorchCritic(nn.Module):
    """One member of our critics, in torch's own layers."""

    def __init__(self, critics, member):
        super().__init__()
        self.encoder = critics.encoder
        self.body = oracle.Plain(critics.body, member)
        self.spaces = critics.spaces

    def forward(self, observation, action):
        features = self.encoder(observation[None])[0] if self.encoder else observation
        return (
            self.body(features).gather(0, action[None])[0] if self.spaces.discrete else self.body(features, action)[0]
        )


def torch_func_norms(network, loss, *rows):
    def of_one(weights, *row):
        return loss(lambda *inputs: torch.func.functional_call(network, weights, inputs), *row)

    weights = dict(network.named_parameters())
    gradients = torch.func.vmap(torch.func.grad(of_one), (None, *[0] * len(rows)))(weights, *rows)
    return sum(gradient.flatten(1).square().sum(1) for gradient in gradients.values()).sqrt().detach()


@pytest.mark.parametrize("images", [(), ((17, 16, 2), (4, 4, 1))], ids=["vectors", "images"])
@pytest.mark.parametrize(("name", "discrete"), [("td3bc", False), ("rebrac", False), ("iql", True), ("dqn", True)])
def test_ger_scores_equal_torch_funcs_gradient_norms(name, discrete, images):
    algorithm = oracle.build(name, spaces=Spaces(oracle.STATES, oracle.ACTIONS, discrete, images), sampler="ger")
    batch, _ = oracle.batches(discrete=discrete, states=oracle.STATES + sum(map(np.prod, images)))
    rows = all_td_rows(algorithm, batch)

    def loss(critic, observation, action, target):
        return algorithm.td_loss(critic(observation, action) - target)

    members = (TorchCritic(algorithm.critics, member) for member in range(algorithm.critics.members))
    expected = [
        torch_func_norms(critic, loss, batch["observation"], batch["action"], rows.target[0]) for critic in members
    ]
    assert_same(scores_of(algorithm, rows), torch.stack(expected) + LEAST_SCORE)


def test_gradient_norms_of_a_users_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3, 2, padding=1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(27, 4, bias=False)
    network = nn.Sequential(*layers).double()
    images = torch.randn(6, 2, 5, 5, dtype=torch.float64)
    expected = torch_func_norms(network, lambda call, image: call(image[None]).square().sum(), images)
    assert_same(gradient_norms(network, lambda: network(images).square().sum(1)), expected)
    for other in (network.append(nn.LayerNorm(4).double()), nn.Sequential(*layers, *[nn.Linear(4, 4).double()] * 2)):
        with pytest.raises(offline_rl.OfflineRLError, match="runs once"):
            gradient_norms(other, lambda other=other: other(images).sum(1))


@pytest.mark.parametrize(("name", "discrete"), oracle.WITH_CRITIC)
def test_a_sampler_takes_the_td_term_and_leaves_the_rest_on_uniform_rows(name, discrete):
    (batch, _) = oracle.batches(discrete=discrete)
    found = []
    for sampler in ("uniform", "per"):
        algorithm = oracle.build(name, discrete, sampler=sampler)
        noise = oracle.drawn_noise(algorithm, batch)
        assert ("td_loss" in oracle.backward(algorithm, batch, noise)) == (sampler == "uniform")
        if sampler != "uniform":
            uniform_td_loss(algorithm, batch, noise).backward()
        found.append({name: weight.grad for name, weight in algorithm.named_parameters() if weight.grad is not None})
    assert_same(*found)


def test_offline_priorities_start_from_a_pass_over_the_data_and_follow_the_errors():
    rewards = np.zeros(200)
    rewards[7] = 50
    write_minari([episode(200, rewards=rewards)])
    run = create_run(resolve("td3bc", {"dataset": ID, "sampler": "per", "batch_size": 4, "hidden_width": 8}), None)
    learner = learner_of(run)
    learner.update(learner.step + 1)
    first, second = (priorities.tree.leaves.copy() for priorities in learner.sampler.pools[0].priorities)
    assert first.argmax() == second.argmax() == 7
    assert first.all()
    assert not np.array_equal(first, second)
    for _ in range(5):
        learner.update(learner.step + 1)
    assert 0 < (learner.sampler.pools[0].priorities[0].tree.leaves != first).sum() <= 20
