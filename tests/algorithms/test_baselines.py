"""Each further loss against TorchRL's, or against the paper's formula in plain torch where TorchRL has none."""

import math

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import smooth_l1_loss
from torchrl.modules import (
    FlowMatchingPolicy,
    OneStepPolicy,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import BCLoss, DiscreteCQLLoss, DiscreteIQLLoss, DQNLoss, FQLLoss, SACLoss, TD3BCLoss

from offline_rl.algorithms.fql import Noise
from tests.support import oracle
from tests.support.oracle import ACTIONS, DISCOUNT, PROPOSALS, ROWS, Plain, assert_same, assert_same_gradients


def compared(ours, theirs, **names):
    sum(theirs[key] for key in names.values()).backward()
    assert_same({name: ours[name] for name in names}, {name: theirs[key].detach() for name, key in names.items()})


def normal(seed, count):
    torch.manual_seed(seed)
    draws = torch.stack([torch.randn(ROWS, ACTIONS, dtype=torch.float64) for _ in range(count)])
    torch.manual_seed(seed)
    return draws


@pytest.mark.parametrize("discrete", [False, True])
def test_bc_equals_torchrls(discrete):
    algorithm, (batch, tensordict) = oracle.build("bc", discrete), oracle.batches(discrete=discrete)
    network = (Plain if discrete else oracle.PlainTanh)(algorithm.actor.body)
    loss = BCLoss(
        TensorDictModule(network, ["observation"], ["action"]), loss_function="cross_entropy" if discrete else "l2"
    )
    compared(oracle.backward(algorithm, batch, None), loss(tensordict), actor_loss="loss_bc")
    assert_same_gradients(algorithm.actor.body, loss.actor_network_params)


def test_td3bc_equals_torchrls():
    algorithm, (batch, tensordict) = oracle.build("td3bc", backup_noise=0.5), oracle.batches()
    oracle.tensors_of(algorithm.target_actor.body)[-1].data += 0.5  # So that some backed-up actions are clipped.
    actor = TensorDictModule(oracle.PlainTanh(algorithm.actor.body), ["observation"], ["action"])
    loss = TD3BCLoss(actor, oracle.critic_modules(algorithm), bounds=(-1, 1), policy_noise=0.5, loss_function="l2")
    oracle.copy_targets(algorithm, oracle.prepared(loss))
    oracle.copy_weights(algorithm.target_actor.body, loss.target_actor_network_params)

    ours = oracle.backward(algorithm, batch, normal(3, 1)[0])

    compared(ours, loss(tensordict), td_loss="loss_qvalue", actor_loss="loss_actor")
    assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    assert_same_gradients(algorithm.actor.body, loss.actor_network_params)


@pytest.mark.parametrize(("name", "critics"), [("sac", 2), ("sacn", 7)])
def test_sac_equals_torchrls(name, critics):
    algorithm, (batch, tensordict) = (
        oracle.build(name, initial_entropy_weight=0.7, critics=critics, hidden_width=128),
        oracle.batches(),
    )
    head = TensorDictModule(oracle.PlainGaussian(algorithm.actor.body), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal)
    options = {"loss_function": "l2", "target_entropy": -ACTIONS, "num_qvalue_nets": critics}
    loss = SACLoss(actor, oracle.critic_modules(algorithm), **options).double()
    oracle.copy_targets(algorithm, oracle.prepared(loss))
    loss.log_alpha.data.copy_(algorithm.log_entropy_weight)

    ours = oracle.backward(algorithm, batch, normal(3, 2))

    compared(ours, loss(tensordict), td_loss="loss_qvalue", actor_loss="loss_actor", entropy_weight_loss="loss_alpha")
    assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    assert_same_gradients(algorithm.actor.body, loss.actor_network_params)
    assert_same(algorithm.log_entropy_weight.grad, loss.log_alpha.grad)


def test_edac_is_sacn_plus_the_double_sum_over_finite_differences():
    options, (batch, _) = {"critics": 4, "activation": "tanh"}, oracle.batches()
    edac, sacn = oracle.build("edac", diversity_weight=0.6, **options), oracle.build("sacn", **options)
    ours, plain = (oracle.backward(algorithm, batch, normal(3, 2)) for algorithm in (edac, sacn))

    def q(step):
        return sacn.critics(batch["observation"], batch["action"] + step)

    slopes = torch.stack([(q(step) - q(-step)) / 2e-5 for step in 1e-5 * torch.eye(ACTIONS).double()], dim=-1)
    pairs = [torch.cosine_similarity(slopes[i], slopes[j]).mean() for i in range(4) for j in range(4) if i != j]
    (term := 0.6 / 3 * sum(pairs)).backward()
    torch.testing.assert_close(ours, plain | {"diversity_loss": term.detach()}, rtol=1e-6, atol=1e-7)
    gradients = ([weight.grad for weight in one.parameters() if weight.requires_grad] for one in (edac, sacn))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("backup", "normalize_q"), [("mean", False), ("min", True)])
def test_fql_equals_torchrls(backup, normalize_q):
    options = {"activation": "relu", "critic_layer_norm": False, "actor_layers": 2, "flow_steps": 4}
    algorithm = oracle.build("fql", backup=backup, normalize_q=normalize_q, **options)
    (batch, tensordict), policy = oracle.batches(), OneStepPolicy(Plain(algorithm.one_step.body), ACTIONS)
    flow, critics = FlowMatchingPolicy(Plain(algorithm.flow.body), ACTIONS, 4), oracle.critic_modules(algorithm)
    loss = FQLLoss(flow, policy, critics, alpha=10, q_aggregation=backup, normalize_q_loss=normalize_q)
    oracle.copy_targets(algorithm, oracle.prepared(loss))

    torch.manual_seed(0)
    like = batch["action"]
    of_flow, time, of_policy, of_backup = (
        torch.randn_like(like),
        torch.rand_like(like[:, :1]),
        *map(torch.randn_like, [like] * 2),
    )
    ours = oracle.backward(algorithm, batch, Noise(of_backup, of_flow, of_policy, time))
    torch.manual_seed(0)

    compared(ours, loss(tensordict), td_loss="loss_qvalue", actor_loss="loss_actor", flow_loss="loss_flow")
    assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    assert_same_gradients(algorithm.one_step.body, loss.actor_network_params)
    assert_same_gradients(algorithm.flow.body, loss.flow_policy_params)


def torchrl_dqn(algorithm, double):
    network = QValueActor(Plain(algorithm.critics.body), action_space="categorical")
    loss = DQNLoss(network, action_space="categorical", loss_function="smooth_l1", double_dqn=double)
    oracle.copy_weights(algorithm.target_critics.body, oracle.prepared(loss).target_value_network_params)
    return loss


@pytest.mark.parametrize("double", [False, True])
def test_dqn_equals_torchrls(double):
    algorithm, (batch, tensordict) = oracle.build("dqn", True, double_backup=double), oracle.batches(discrete=True)
    choices = [network.act(batch["next", "observation"]) for network in (algorithm.critics, algorithm.target_critics)]
    assert not torch.equal(*choices)
    loss = torchrl_dqn(algorithm, double)
    compared(oracle.backward(algorithm, batch, None), loss(tensordict), td_loss="loss")
    assert_same_gradients(algorithm.critics.body, loss.value_network_params)


@pytest.mark.parametrize(("setting", "weight"), [("auto", 1), (4, 4)])
def test_discrete_cql_is_torchrls_double_dqn_plus_its_penalty(setting, weight):
    """TorchRL's DiscreteCQLLoss never reads its target network, so only its penalty can serve."""
    algorithm = oracle.build("cql", True, conservative_weight=setting)
    batch, tensordict = oracle.batches(discrete=True)
    dqn = torchrl_dqn(algorithm, double=True)
    network = QValueActor(Plain(algorithm.critics.body), action_space="categorical")
    cql = oracle.prepared(DiscreteCQLLoss(network, action_space="categorical"))
    theirs = {"td": dqn(tensordict.clone())["loss"], "penalty": weight * cql(tensordict)["loss_cql"]}

    compared(oracle.backward(algorithm, batch, None), theirs, td_loss="td", conservative_loss="penalty")

    for total, part in zip(*(oracle.layers_of(loss.value_network_params) for loss in (dqn, cql)), strict=True):
        total.grad += part.grad
    assert_same_gradients(algorithm.critics.body, dqn.value_network_params)


def test_discrete_iql_equals_torchrls():
    algorithm, (batch, tensordict) = oracle.build("iql", True, expectile=0.75), oracle.batches(discrete=True)
    head = TensorDictModule(Plain(algorithm.actor.body), ["observation"], ["logits"])
    loss = DiscreteIQLLoss(
        ProbabilisticActor(head, ["logits"], distribution_class=Categorical),
        [TensorDictModule(Plain(algorithm.critics.body, k), ["observation"], ["state_action_value"]) for k in range(2)],
        ValueOperator(Plain(algorithm.state_value.body), ["observation"]),
        action_space="categorical",
        loss_function="l2",
        expectile=0.75,
        temperature=3,
    )
    oracle.copy_targets(algorithm, oracle.prepared(loss))

    ours = oracle.backward(algorithm, batch, [])

    compared(ours, loss(tensordict), td_loss="loss_qvalue", value_loss="loss_value", actor_loss="loss_actor")
    assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    assert_same_gradients(algorithm.state_value.body, loss.value_network_params)
    assert_same_gradients(algorithm.actor.body, loss.actor_network_params)


def assert_gradients(mlp, plain_members, loss):
    for member, plain in enumerate(plain_members):
        ours = oracle.as_linear_layers([tensor.grad for tensor in oracle.tensors_of(mlp)], member)
        ours += [tensor.grad[member, 0] for pair in oracle.norms_of(mlp) for tensor in pair]
        assert_same(ours, list(torch.autograd.grad(loss, list(plain.parameters()), retain_graph=True)))


def test_rebrac_equals_its_formula():
    algorithm = oracle.build("rebrac", actor_cloning_weight=0.3, critic_cloning_weight=0.2, backup_noise=0.5)
    batch, noise = oracle.batches()[0], normal(3, 1)[0]
    s, a, s2, a2 = batch["observation"], batch["action"], batch["next", "observation"], batch["next", "action"]
    r, m, known = batch["next", "reward"][:, 0], ~batch["next", "terminated"][:, 0], batch["next", "has_action"][:, 0]
    actor, target_actor = (oracle.PlainTanh(network.body) for network in (algorithm.actor, algorithm.target_actor))
    critics, targets = ([Plain(n.body, k) for k in range(2)] for n in (algorithm.critics, algorithm.target_critics))
    backed_up = (target_actor(s2) + (0.5 * noise).clip(-0.5, 0.5)).clip(-1, 1)
    next_q = torch.minimum(*(target(s2, backed_up)[:, 0] for target in targets))
    y = r + DISCOUNT * m.double() * (next_q - 0.2 * known.double() * ((backed_up - a2) ** 2).sum(1))
    td_loss = sum(((critic(s, a)[:, 0] - y.detach()) ** 2).mean() for critic in critics)
    q = torch.minimum(*(critic(s, actor(s))[:, 0] for critic in critics))
    actor_loss = (0.3 * ((actor(s) - a) ** 2).sum(1) - q / q.abs().mean().detach()).mean()

    ours = oracle.backward(algorithm, batch, noise)

    assert_same([ours["td_loss"], ours["actor_loss"]], [td_loss.detach(), actor_loss.detach()])
    assert_gradients(algorithm.critics.body, critics, td_loss)
    assert_gradients(algorithm.actor.body, [actor], actor_loss)


def test_calql_equals_its_formula():
    algorithm, (batch, _) = oracle.build("calql", penalty="exact", conservative_weight=3), oracle.batches()
    noise = oracle.drawn_noise(algorithm, batch)
    actor, critics = oracle.PlainGaussian(algorithm.actor.body), [Plain(algorithm.critics.body, k) for k in range(2)]
    y, penalty, td_loss, bounded = algorithm.td_target(batch, noise), 0, 0, []
    for critic in critics:
        terms = []
        for j in range(PROPOSALS):
            terms.append(critic(batch["observation"], noise.uniform[:, j])[:, 0] + ACTIONS * math.log(2))
            for state, draws in zip((batch["observation"], batch["next", "observation"]), noise.policy, strict=True):
                mean, std = (part.detach() for part in actor(state))
                action = (mean + std * draws[:, j]).tanh()
                log_density = TransformedDistribution(Normal(mean, std), TanhTransform()).log_prob(action).sum(1)
                q = critic(batch["observation"], action)[:, 0]
                bounded += (q < batch["return_to_go"][:, 0]).tolist()
                terms.append(torch.where(q < batch["return_to_go"][:, 0], batch["return_to_go"][:, 0], q) - log_density)
        q = critic(batch["observation"], batch["action"])[:, 0]
        penalty, td_loss = penalty + 3 * (torch.stack(terms).logsumexp(0) - q).mean(), td_loss + ((q - y) ** 2).mean()

    ours = oracle.backward(algorithm, batch, noise)

    assert any(bounded) and not all(bounded)
    assert_same(ours["conservative_loss"], penalty.detach())
    assert_gradients(algorithm.critics.body, critics, penalty + td_loss)


def test_huber_score_is_its_slope():
    algorithm, error = oracle.build("dqn", True), torch.tensor([-3, -0.5, 0.2, 7], requires_grad=True)
    smooth_l1_loss(error, torch.zeros(4), reduction="sum").backward()
    assert_same(algorithm.td_priority(error.detach()), error.grad.abs())
