"""DQN, and the discrete CQL that is built on it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.functional import smooth_l1_loss
from torchrl.modules import QValueActor
from torchrl.objectives import DiscreteCQLLoss, DQNLoss

import offline_rl
from tests.support import oracle
from tests.support.datasets import ID, episode, write_minari
from tests.support.oracle import Plain


def torchrl_dqn(algorithm, double):
    network = QValueActor(Plain(algorithm.critics.body), action_space="categorical")
    loss = DQNLoss(network, action_space="categorical", loss_function="smooth_l1", double_dqn=double)
    oracle.copy_weights(algorithm.target_critics.body, oracle.prepared(loss).target_value_network_params)
    return loss


@pytest.mark.parametrize("double", [False, True])
def test_dqn_equals_torchrls(double):
    algorithm = oracle.build("dqn", True, double_backup=double)
    batch, tensordict = oracle.batches(discrete=True)
    following = batch["next", "observation"]
    assert not torch.equal(algorithm.critics.act(following), algorithm.target_critics.act(following))
    loss = torchrl_dqn(algorithm, double)
    oracle.assert_same_losses(oracle.backward(algorithm, batch, None), loss(tensordict), td_loss="loss")
    oracle.assert_same_gradients(algorithm.critics.body, loss.value_network_params)


def test_huber_score_is_its_slope():
    error = torch.tensor([-3, -0.5, 0.2, 7], requires_grad=True)
    smooth_l1_loss(error, torch.zeros(4), reduction="sum").backward()
    oracle.assert_same(oracle.build("dqn", True).td_priority(error.detach()), error.grad.abs())


@pytest.mark.parametrize(("setting", "weight"), [("auto", 1), (4, 4)])
def test_discrete_cql_is_torchrls_double_dqn_plus_its_penalty(setting, weight):
    """TorchRL's DiscreteCQLLoss never reads its target network, so only its penalty can serve."""
    algorithm = oracle.build("cql", True, conservative_weight=setting)
    batch, tensordict = oracle.batches(discrete=True)
    dqn = torchrl_dqn(algorithm, double=True)
    network = QValueActor(Plain(algorithm.critics.body), action_space="categorical")
    cql = oracle.prepared(DiscreteCQLLoss(network, action_space="categorical"))
    theirs = {"td": dqn(tensordict.clone())["loss"], "penalty": weight * cql(tensordict)["loss_cql"]}

    ours = oracle.backward(algorithm, batch, None)

    oracle.assert_same_losses(ours, theirs, td_loss="td", conservative_loss="penalty")
    penalty_layers = oracle.layers_of(cql.value_network_params)
    for total, penalty in zip(oracle.layers_of(dqn.value_network_params), penalty_layers, strict=True):
        total.grad += penalty.grad
    oracle.assert_same_gradients(algorithm.critics.body, dqn.value_network_params)


@pytest.mark.slow
def test_atari_preset_gives_raw_frames_to_dqns_network():
    frames = np.random.default_rng(0).integers(0, 255, (7, 210, 160, 3), dtype=np.uint8)
    screen = spaces.Box(0, 255, frames.shape[1:], np.uint8)
    log = episode(6, observations=frames, actions=np.arange(6))
    write_minari([log], observation_space=screen, action_space=spaces.Discrete(6))
    run = offline_rl.train("cql", ID, preset="atari", steps=1, batch_size=2)

    shapes = [tuple(weight.shape) for weight in offline_rl.load_algorithm(run).critics.parameters()]
    assert shapes[::2] == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (1, 3136, 512), (1, 6, 512)]
    assert offline_rl.export_policy(run).details["inputs"][0]["shape"] == ["batch", 4, 210, 160, 3]
