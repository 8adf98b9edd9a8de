import math

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import DiscreteIQLLoss, IQLLoss

from tests.support import oracle
from tests.support.oracle import Plain, assert_same

THEIR_NAMES = {"td_loss": "loss_qvalue", "value_loss": "loss_value", "actor_loss": "loss_actor"}


class PlainActor(Plain):
    def __init__(self, actor):
        super().__init__(actor.body)
        self.log_std = torch.nn.Parameter(actor.log_std.detach().clone())

    def forward(self, observation):
        mean = super().forward(observation).tanh()
        return mean, self.log_std.exp().expand_as(mean)


@pytest.mark.parametrize("inverse_temperature", [3, 60], ids=["ordinary weights", "capped weights"])
def test_iql_equals_torchrls(inverse_temperature):
    algorithm = oracle.build("iql", expectile=0.75, inverse_temperature=inverse_temperature)
    oracle.tensors_of(algorithm.state_value.body)[-1].data -= 0.06
    batch, tensordict = oracle.batches()
    head = TensorDictModule(PlainActor(algorithm.actor), ["observation"], ["loc", "scale"])
    loss = IQLLoss(
        ProbabilisticActor(head, ["loc", "scale"], distribution_class=IndependentNormal),
        oracle.critic_modules(algorithm),
        ValueOperator(Plain(algorithm.state_value.body), ["observation"]),
        loss_function="l2",
        expectile=0.75,
        temperature=inverse_temperature,
    )
    oracle.copy_targets(algorithm, oracle.prepared(loss))

    ours = oracle.backward(algorithm, batch, [])

    target_q = algorithm.target_critics(batch["observation"], batch["action"]).amin(0)
    advantage = target_q - algorithm.state_value(batch["observation"]).view(-1)
    assert advantage.min() < 0 < math.log(100) / 60 < advantage.max()
    oracle.assert_same_losses(ours, loss(tensordict), **THEIR_NAMES)
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.state_value.body, loss.value_network_params)
    oracle.assert_same_gradients(algorithm.actor.body, loss.actor_network_params)
    assert_same(algorithm.actor.log_std.grad, loss.actor_network_params["module", "0", "module", "log_std"].grad)


def test_discrete_iql_equals_torchrls():
    algorithm = oracle.build("iql", True, expectile=0.75)
    batch, tensordict = oracle.batches(discrete=True)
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

    oracle.assert_same_losses(ours, loss(tensordict), **THEIR_NAMES)
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.state_value.body, loss.value_network_params)
    oracle.assert_same_gradients(algorithm.actor.body, loss.actor_network_params)


def test_each_loss_reaches_only_its_own_weights():
    algorithm = oracle.build("iql")
    losses, _ = algorithm.losses(oracle.batches()[0], [])
    assert {name: oracle.reached_by(loss, algorithm) for name, loss in losses.items()} == {
        "td_loss": {"critics"},
        "value_loss": {"state_value"},
        "actor_loss": {"actor"},
    }


def test_actor_rate_follows_torchs_cosine_schedule():
    algorithm = oracle.build("iql", steps=6, actor_learning_rate=0.01)
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=6)
    update = oracle.updater_of(algorithm)
    for number in range(1, 7):
        update(number, oracle.batches()[0])
        rate = update.updater.optimiser.param_groups[0]["lr"]
        assert rate.item() == pytest.approx(schedule.get_last_lr()[0], rel=1e-5)
        optimiser.step()
        schedule.step()


def test_dropout_keeps_the_mean_activation():
    algorithm = oracle.build("iql", actor_dropout=0.2)
    factors = torch.stack(oracle.drawn_noise(algorithm, oracle.batches(rows=2000)[0]))
    assert factors.unique().tolist() == [0, 1.25]
    assert factors.mean().item() == pytest.approx(1, abs=0.01)
