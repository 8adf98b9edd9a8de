import pytest
from tensordict.nn import TensorDictModule
from torchrl.objectives import BCLoss

from tests.support import oracle


@pytest.mark.parametrize(
    ("discrete", "plain", "function"), [(False, oracle.PlainTanh, "l2"), (True, oracle.Plain, "cross_entropy")]
)
def test_bc_equals_torchrls(discrete, plain, function):
    algorithm = oracle.build("bc", discrete)
    batch, tensordict = oracle.batches(discrete=discrete)
    loss = BCLoss(TensorDictModule(plain(algorithm.actor.body), ["observation"], ["action"]), loss_function=function)
    oracle.assert_same_losses(oracle.backward(algorithm, batch, None), loss(tensordict), actor_loss="loss_bc")
    oracle.assert_same_gradients(algorithm.actor.body, loss.actor_network_params)
