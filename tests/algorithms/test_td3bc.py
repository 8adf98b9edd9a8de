import torch
from tensordict.nn import TensorDictModule
from torchrl.objectives import TD3BCLoss

from tests.support import oracle
from tests.support.oracle import DISCOUNT, Plain, PlainTanh


def test_td3bc_equals_torchrls():
    algorithm = oracle.build("td3bc", backup_noise=0.5)
    batch, tensordict = oracle.batches()
    oracle.tensors_of(algorithm.target_actor.body)[-1].data += 0.5  # So that some backed-up actions are clipped.
    actor = TensorDictModule(PlainTanh(algorithm.actor.body), ["observation"], ["action"])
    loss = TD3BCLoss(actor, oracle.critic_modules(algorithm), bounds=(-1, 1), policy_noise=0.5, loss_function="l2")
    oracle.copy_targets(algorithm, oracle.prepared(loss))
    oracle.copy_weights(algorithm.target_actor.body, loss.target_actor_network_params)

    ours = oracle.backward(algorithm, batch, oracle.next_normal_draws(1)[0])

    oracle.assert_same_losses(ours, loss(tensordict), td_loss="loss_qvalue", actor_loss="loss_actor")
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.actor.body, loss.actor_network_params)


def test_rebrac_equals_its_formula():
    algorithm = oracle.build("rebrac", actor_cloning_weight=0.3, critic_cloning_weight=0.2, backup_noise=0.5)
    batch, _ = oracle.batches()
    (noise,) = oracle.next_normal_draws(1)
    state = batch["observation"]
    following = batch["next"]
    actor = PlainTanh(algorithm.actor.body)
    target_actor = PlainTanh(algorithm.target_actor.body)
    critics = [Plain(algorithm.critics.body, member) for member in range(2)]
    targets = [Plain(algorithm.target_critics.body, member) for member in range(2)]

    next_action = (target_actor(following["observation"]) + (0.5 * noise).clip(-0.5, 0.5)).clip(-1, 1)
    next_q = torch.minimum(*(target(following["observation"], next_action) for target in targets))
    distance = following["has_action"].double() * (next_action - following["action"]).square().sum(1, keepdim=True)
    td_target = following["reward"] + DISCOUNT * (~following["terminated"]).double() * (next_q - 0.2 * distance)
    td_loss = sum((critic(state, batch["action"]) - td_target.detach()).square().mean() for critic in critics)
    q = torch.minimum(*(critic(state, actor(state))[:, 0] for critic in critics))
    actor_loss = (0.3 * (actor(state) - batch["action"]).square().sum(1) - q / q.abs().mean().detach()).mean()

    ours = oracle.backward(algorithm, batch, noise)

    oracle.assert_same(ours["td_loss"], td_loss.detach())
    oracle.assert_same(ours["actor_loss"], actor_loss.detach())
    oracle.assert_gradients_of(td_loss, algorithm.critics.body, critics)
    oracle.assert_gradients_of(actor_loss, algorithm.actor.body, [actor])
