import pytest
import torch
from torchrl.modules import FlowMatchingPolicy, OneStepPolicy
from torchrl.objectives import FQLLoss

from offline_rl.algorithms.fql import Noise
from tests.support import oracle
from tests.support.oracle import ACTIONS, Plain


@pytest.mark.parametrize(("backup", "normalize_q"), [("mean", False), ("min", True)])
def test_fql_equals_torchrls(backup, normalize_q):
    options = {"activation": "relu", "critic_layer_norm": False, "actor_layers": 2, "flow_steps": 4}
    algorithm = oracle.build("fql", backup=backup, normalize_q=normalize_q, **options)
    batch, tensordict = oracle.batches()
    policy = OneStepPolicy(Plain(algorithm.one_step.body), ACTIONS)
    flow = FlowMatchingPolicy(Plain(algorithm.flow.body), ACTIONS, 4)
    critics = oracle.critic_modules(algorithm)
    loss = FQLLoss(flow, policy, critics, alpha=10, q_aggregation=backup, normalize_q_loss=normalize_q)
    oracle.copy_targets(algorithm, oracle.prepared(loss))

    torch.manual_seed(0)
    action = batch["action"]
    # In the order of TorchRL's draws.
    noise = Noise(
        flow=torch.randn_like(action),
        time=torch.rand_like(action[:, :1]),
        policy=torch.randn_like(action),
        backup=torch.randn_like(action),
    )
    ours = oracle.backward(algorithm, batch, noise)
    torch.manual_seed(0)

    names = {"td_loss": "loss_qvalue", "actor_loss": "loss_actor", "flow_loss": "loss_flow"}
    oracle.assert_same_losses(ours, loss(tensordict), **names)
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.one_step.body, loss.actor_network_params)
    oracle.assert_same_gradients(algorithm.flow.body, loss.flow_policy_params)
