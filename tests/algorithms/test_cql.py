import itertools
import math

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import CQLLoss

from offline_rl.algorithms import cql
from tests.support import oracle
from tests.support.oracle import ACTIONS, DISCOUNT, PROPOSALS, ROWS, assert_same


def torchrl_loss(algorithm):
    settings = algorithm.settings
    head = TensorDictModule(oracle.PlainGaussian(algorithm.actor.body), ["observation"], ["loc", "scale"])
    loss = CQLLoss(
        ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal),
        oracle.critic_modules(algorithm),
        loss_function="l2",
        target_entropy=-ACTIONS,
        min_q_weight=settings.conservative_weight,
        num_random=PROPOSALS,
        deterministic_backup=not settings.soft_backup,
        with_lagrange=settings.target_gap is not None,
        lagrange_thresh=settings.conservative_weight * (settings.target_gap or 0),
    ).double()
    oracle.copy_targets(algorithm, oracle.prepared(loss))
    loss.log_alpha.data.copy_(algorithm.log_entropy_weight)
    if settings.target_gap is not None:
        loss.log_alpha_prime.data.copy_(algorithm.log_multiplier)
    return loss


def torchrl_noise(seed):
    """The numbers that CQLLoss draws from this seed, in its order."""
    torch.manual_seed(seed)
    with oracle.in_float64():
        backup = torch.randn(ROWS, ACTIONS)
        uniform = torch.empty(ROWS * PROPOSALS, ACTIONS).uniform_(-1, 1)
        here = torch.randn(ROWS * PROPOSALS, ACTIONS)
        following = torch.randn(ROWS * PROPOSALS, ACTIONS)
        warm_start = torch.randn(ROWS, ACTIONS)
        actor = torch.randn(ROWS, ACTIONS)
    policy = torch.stack([here, following]).view(2, ROWS, PROPOSALS, ACTIONS)
    noise = cql.Noise(backup[:, None], uniform.view(ROWS, PROPOSALS, ACTIONS), policy, actor, torch.zeros(2, ROWS))
    return noise, warm_start


@pytest.mark.parametrize("chunk_pairs", [10_000, 30])
@pytest.mark.parametrize("options", [{}, {"soft_backup": True}, {"target_gap": 0.5}, {"warm_start_steps": 1}], ids=str)
def test_exact_penalty_equals_torchrls(options, chunk_pairs, monkeypatch):
    monkeypatch.setattr(cql, "CHUNK_PAIRS", chunk_pairs)
    algorithm = oracle.build("cql", penalty="exact", initial_entropy_weight=0.7, conservative_weight=3, **options)
    algorithm.log_multiplier.data.fill_(0.4)
    batch, tensordict = oracle.batches()
    loss = torchrl_loss(algorithm)
    noise, warm_start_noise = torchrl_noise(5)
    names = {
        "td_loss": "loss_qvalue",
        "conservative_loss": "loss_cql",
        "actor_loss": "loss_actor",
        "entropy_weight_loss": "loss_alpha",
    }
    if "target_gap" in options:
        names["multiplier_loss"] = "loss_alpha_prime"
    if "warm_start_steps" in options:
        # TorchRL draws the entropy term of its cloning loss apart from the entropy weight's.
        noise = noise._replace(actor=warm_start_noise)
        names["actor_loss"] = "loss_actor_bc"
        del names["entropy_weight_loss"]

    torch.manual_seed(5)
    theirs = loss(tensordict)
    ours = oracle.backward(algorithm, batch, noise)

    oracle.assert_same_losses(ours, theirs, **names)
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.actor.body, loss.actor_network_params)
    if "entropy_weight_loss" in names:
        assert_same(algorithm.log_entropy_weight.grad, loss.log_alpha.grad)
    if "multiplier_loss" in names:
        assert_same(algorithm.log_multiplier.grad, loss.log_alpha_prime.grad)


def critic_gradient(algorithm, batch, noise):
    algorithm.zero_grad()
    metrics = oracle.backward(algorithm, batch, noise)
    return torch.cat([weight.grad.flatten() for weight in algorithm.critics.parameters()]), metrics


@pytest.mark.parametrize(
    "options", [{"penalty_draws": 1}, {}, {"penalty_temperature": 0.3}, {"gap_floor": 3.77}, {"name": "calql"}], ids=str
)
def test_sampled_penalty_is_exact_on_average(options):
    options = {"name": "cql"} | options
    exact = oracle.build(**options, penalty="exact")
    sampled = oracle.build(**options, penalty="sampled")
    batch, _ = oracle.batches(rows=3)
    noise = oracle.drawn_noise(exact, batch, 2)
    expected, expected_metrics = critic_gradient(exact, batch, noise)

    # The draws change only where an offset crosses a boundary, so the mean over offsets is a finite sum.
    rows = exact.critic_rows(batch, *exact.actor(batch["observation"]), noise)
    q_proposed = exact.critics.score(rows.observation, rows.proposals)
    logits = cql.proposal_logits(q_proposed, rows, exact.settings.penalty_temperature)
    boundaries = (logits.softmax(-1).cumsum(-1) * exact.settings.penalty_draws).detach().flatten() % 1
    edges = torch.cat([boundaries, torch.tensor([0.0, 1.0])]).sort().values
    mean = torch.zeros_like(expected)
    furthest = 0.0
    for low, high in itertools.pairwise(edges):
        offsets = torch.full_like(noise.resampling, (low + high) / 2)
        gradient, metrics = critic_gradient(sampled, batch, noise._replace(resampling=offsets))
        assert_same(metrics, expected_metrics)
        mean += (high - low) * gradient
        furthest = max(furthest, (gradient - expected).norm())

    assert furthest > 0.01 * expected.norm()
    assert_same(mean, expected)


@pytest.mark.parametrize("name", ["cql", "calql"])
@pytest.mark.parametrize("penalty", ["sampled", "exact"])
def test_penalty_on_a_third_of_the_batch_has_the_whole_batchs_mean_gradient(name, penalty):
    whole = oracle.build(name, penalty=penalty)
    third = oracle.build(name, penalty=penalty, penalty_fraction=0.33)
    batch, _ = oracle.batches()
    noise = oracle.drawn_noise(whole, batch)
    expected_gradient, expected_metrics = critic_gradient(whole, batch, noise)
    thirds = []
    for shift in (0, 3, 6):
        rows = torch.arange(ROWS).roll(shift)
        first = rows[:3]
        draws = noise.backup[rows], noise.uniform[first], noise.policy[:, first], noise.actor[rows]
        thirds.append(critic_gradient(third, batch[rows], cql.Noise(*draws, noise.resampling[:, first])))
    assert len(oracle.drawn_noise(third, batch).uniform) == 3
    assert_same(sum(gradient for gradient, _ in thirds) / 3, expected_gradient)
    assert_same({key: sum(metrics[key] for _, metrics in thirds) / 3 for key in expected_metrics}, expected_metrics)


def test_draws_never_pick_an_impossible_or_missing_proposal():
    probabilities = torch.tensor([[[0.0, 0.5, 0.0, 0.4999999]]]).expand(1, 2, 4)
    draws = cql.systematic_draws(probabilities, torch.tensor([[0.0, 0.9999999]]), count=2)
    assert draws.tolist() == [[[1, 3], [1, 3]]]


def test_each_loss_reaches_only_its_own_weights():
    algorithm = oracle.build("cql", target_gap=1, soft_backup=True)
    batch, _ = oracle.batches()
    noise = oracle.drawn_noise(algorithm, batch)
    policy = algorithm.actor(batch["observation"])
    rows = algorithm.critic_rows(batch, *policy, noise)

    for values in (algorithm.exact_values(rows), algorithm.sampled_values(rows, noise.resampling)):
        losses = (
            algorithm.td_part(values[0], rows, ROWS)
            | algorithm.penalty_losses(*values)[0]
            | algorithm.actor_losses(batch, *policy, noise.actor)[0]
        )
        assert {name: oracle.reached_by(loss, algorithm) for name, loss in losses.items()} == {
            "td_loss": {"critics"},
            "conservative_loss": {"critics"},
            "multiplier_loss": {"log_multiplier"},
            "actor_loss": {"actor"},
            "entropy_weight_loss": {"log_entropy_weight"},
        }


def test_max_backup_takes_the_best_action_of_the_lower_critic(monkeypatch):
    algorithm = oracle.build("cql", max_backup=True)
    batch, _ = oracle.batches()
    # The critics cross: max over actions of the min is 2, where the min of the maxima would be 8.
    crossing = torch.tensor([[9.0, 1.0, 2.0, 0.0], [1.0, 8.0, 3.0, 0.0]], dtype=torch.float64)
    monkeypatch.setattr(algorithm.target_critics, "score", lambda *_: crossing[:, None].expand(2, ROWS, PROPOSALS))

    rows = algorithm.critic_rows(batch, *algorithm.actor(batch["observation"]), oracle.drawn_noise(algorithm, batch))

    assert_same(
        rows.td_target, (batch["next", "reward"] + DISCOUNT * 2 * (~batch["next", "terminated"]).double())[:, 0]
    )


@pytest.mark.parametrize("method", ["td_target", "next_value"])
def test_subclass_can_replace_the_backup(method):
    algorithm = oracle.build("cql")
    batch, _ = oracle.batches()
    noise = oracle.drawn_noise(algorithm, batch)
    usual = algorithm.td_target(batch, noise)
    algorithm.__class__ = type("Constant", (cql.CQL,), {method: lambda self, batch, noise: torch.full((ROWS,), 7.0)})

    rows = algorithm.critic_rows(batch, *algorithm.actor(batch["observation"]), noise)

    assert_same(rows.td_target, algorithm.td_target(batch, noise))
    assert not torch.allclose(rows.td_target.double(), usual)


def test_flat_critic_has_the_same_gap_at_any_height():
    algorithm = oracle.build("cql", penalty_temperature=2)
    oracle.tensors_of(algorithm.critics.body)[-2].data.zero_()
    oracle.tensors_of(algorithm.critics.body)[-1].data.copy_(torch.tensor([-3.0, 5000.0]).view(2, 1, 1))
    batch, _ = oracle.batches()
    rows = algorithm.critic_rows(batch, *algorithm.actor(batch["observation"]), oracle.drawn_noise(algorithm, batch))
    rows = rows._replace(proposals=rows.proposals[:, :PROPOSALS], log_density=rows.log_density[:, :PROPOSALS])

    q, soft_maximum = algorithm.exact_values(rows)

    assert_same(soft_maximum - q, torch.full_like(q, 2 * math.log(PROPOSALS * 2**ACTIONS)))


def test_calql_equals_its_formula():
    algorithm = oracle.build("calql", penalty="exact", conservative_weight=3)
    batch, _ = oracle.batches()
    noise = oracle.drawn_noise(algorithm, batch)
    state = batch["observation"]
    floor = batch["return_to_go"][:, 0]
    actor = oracle.PlainGaussian(algorithm.actor.body)
    critics = [oracle.Plain(algorithm.critics.body, member) for member in range(2)]
    penalty = td_loss = 0
    is_floored = []
    for critic in critics:
        terms = []
        for proposal in range(PROPOSALS):
            terms.append(critic(state, noise.uniform[:, proposal])[:, 0] + ACTIONS * math.log(2))
            for origin, draws in zip((state, batch["next", "observation"]), noise.policy, strict=True):
                mean, std = (part.detach() for part in actor(origin))
                action = (mean + std * draws[:, proposal]).tanh()
                log_density = TransformedDistribution(Normal(mean, std), TanhTransform()).log_prob(action).sum(1)
                q = critic(state, action)[:, 0]
                is_floored += (q < floor).tolist()
                terms.append(torch.where(q < floor, floor, q) - log_density)
        q = critic(state, batch["action"])[:, 0]
        penalty += 3 * (torch.stack(terms).logsumexp(0) - q).mean()
        td_loss += (q - algorithm.td_target(batch, noise)).square().mean()

    ours = oracle.backward(algorithm, batch, noise)

    assert set(is_floored) == {False, True}
    assert_same(ours["conservative_loss"], penalty.detach())
    oracle.assert_gradients_of(penalty + td_loss, algorithm.critics.body, critics)
