import itertools

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss

from tests.support import oracle
from tests.support.oracle import ACTIONS


@pytest.mark.parametrize(("name", "critics"), [("sac", 2), ("sacn", 7)])
def test_sac_equals_torchrls(name, critics):
    algorithm = oracle.build(name, initial_entropy_weight=0.7, critics=critics, hidden_width=128)
    batch, tensordict = oracle.batches()
    head = TensorDictModule(oracle.PlainGaussian(algorithm.actor.body), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal)
    options = {"loss_function": "l2", "target_entropy": -ACTIONS, "num_qvalue_nets": critics}
    loss = SACLoss(actor, oracle.critic_modules(algorithm), **options).double()
    oracle.copy_targets(algorithm, oracle.prepared(loss))
    loss.log_alpha.data.copy_(algorithm.log_entropy_weight)

    ours = oracle.backward(algorithm, batch, oracle.next_normal_draws(2))

    names = {"td_loss": "loss_qvalue", "actor_loss": "loss_actor", "entropy_weight_loss": "loss_alpha"}
    oracle.assert_same_losses(ours, loss(tensordict), **names)
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.actor.body, loss.actor_network_params)
    oracle.assert_same(algorithm.log_entropy_weight.grad, loss.log_alpha.grad)


def gradients_of(algorithm):
    return [weight.grad for weight in algorithm.parameters() if weight.requires_grad]


def test_edac_is_sacn_plus_the_double_sum_over_finite_differences():
    batch, _ = oracle.batches()
    edac = oracle.build("edac", critics=4, activation="tanh", diversity_weight=0.6)
    sacn = oracle.build("sacn", critics=4, activation="tanh")
    of_edac = oracle.backward(edac, batch, oracle.next_normal_draws(2))
    of_sacn = oracle.backward(sacn, batch, oracle.next_normal_draws(2))

    def q(step):
        return sacn.critics(batch["observation"], batch["action"] + step)

    slopes = torch.stack([(q(step) - q(-step)) / 2e-5 for step in 1e-5 * torch.eye(ACTIONS).double()], dim=-1)
    diversity = 0.6 / 3 * sum(torch.cosine_similarity(*pair).mean() for pair in itertools.permutations(slopes, 2))
    diversity.backward()
    torch.testing.assert_close(of_edac, of_sacn | {"diversity_loss": diversity.detach()}, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(gradients_of(edac), gradients_of(sacn), rtol=1e-6, atol=1e-7)


def test_rlpd_backs_up_two_drawn_critics_and_follows_the_mean_of_all():
    algorithm = oracle.build("sac", critics=5, backup_critics=2, initial_entropy_weight=0.7)
    batch, _ = oracle.batches()
    noise = [*oracle.next_normal_draws(2), torch.tensor([0.1, 0.9, 0.3, 0.8, 0.2])]
    weight = algorithm.log_entropy_weight.exp()

    def drawn(state, normal):
        mean, scale = oracle.PlainGaussian(algorithm.actor.body)(state)
        action = (mean + scale * normal).tanh()
        return action, TanhNormal(mean, scale).log_prob(action)

    def values(critics, state, action):
        return torch.stack([oracle.Plain(critics.body, member)(state, action)[:, 0] for member in range(5)])

    ours = oracle.backward(algorithm, batch, noise)

    following = batch["next", "observation"]
    action, log_density = drawn(following, noise[0])
    targets = values(algorithm.target_critics, following, action)
    soft_value = torch.minimum(targets[1], targets[3]) - weight * log_density
    target = batch["next", "reward"][:, 0] + batch["next", "discount"][:, 0] * soft_value
    errors = values(algorithm.critics, batch["observation"], batch["action"]) - target
    action, log_density = drawn(batch["observation"], noise[1])
    expected = {
        "td_loss": (errors**2).mean(dim=1).sum(),
        "actor_loss": (weight * log_density - values(algorithm.critics, batch["observation"], action).mean(0)).mean(),
    }
    oracle.assert_same({name: ours[name] for name in expected}, expected)
