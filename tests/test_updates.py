"""What every algorithm's update is made of."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offline_rl._algorithms import ALGORITHMS
from offline_rl._algorithms.adam import Adam
from offline_rl._batch import Batch
from offline_rl._nets.mlp import StackedMLP
from tests.support import oracle

EVERY_OPTION = {
    "cql.target_gap": 1,
    "cql.gap_floor": -5,
    "cql.soft_backup": True,
    "cql.max_backup": True,
    "cql.warm_start_steps": 2,
    "iql.actor_dropout": 0.1,
}


@pytest.mark.parametrize(("layers", "outputs", "dropout"), [(1, 1, False), (3, 1, True), (2, 4, False), (2, 4, True)])
def test_network_gradients_equal_finite_differences(layers, outputs, dropout):
    generator = torch.Generator().manual_seed(0)
    mlp = StackedMLP(2, 3, 6, layers, outputs).double()
    mlp.initialise(generator, "uniform", last_gain=1)
    inputs = torch.randn(5, 3, dtype=torch.float64, generator=generator, requires_grad=True)
    factors = list(2.0 * torch.randint(2, (layers, 5, 6), generator=generator)) if dropout else []

    assert torch.autograd.gradcheck(lambda x, *_: mlp(x, dropout=factors), (inputs, *mlp.tensors))
    assert torch.autograd.gradcheck(lambda x: mlp(x, frozen=True, dropout=factors), (inputs,))


def test_adam_equals_torchs():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape, generator=generator)) for shape in ((2, 3, 5), (), (7,))]
    theirs = copy.deepcopy(ours)
    adam = Adam(slow=(ours[:2], 0.01), fast=(ours[2:], 0.1))
    reference = torch.optim.Adam([{"params": theirs[:2], "lr": 0.01}, {"params": theirs[2:], "lr": 0.1}])
    for _ in range(20):
        for weights in (ours, theirs):
            sum(weight.sin().sum() for weight in weights).backward()
        adam.step()
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_targets_move_by_the_stated_fraction_and_every_weight_trains(name):
    algorithm = oracle.build(name, target_update_rate=0.25, **EVERY_OPTION)
    before = copy.deepcopy(algorithm)

    algorithm.update(oracle.batches()[0], None)

    pairs = zip(before.target_critics.parameters(), algorithm.critics.parameters(), strict=True)
    oracle.assert_same(list(algorithm.target_critics.parameters()), [0.75 * old + 0.25 * new for old, new in pairs])
    assert not any(map(torch.equal, before.parameters(), algorithm.parameters()))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(str(operation))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("penalty", ["exact", "sampled"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_update_can_be_a_cuda_graph(name, penalty):
    """A graph replays fixed operations on fixed memory, and cannot read a value back or make one from Python's."""
    algorithm = oracle.build(name, **EVERY_OPTION, **{"cql.penalty": penalty})
    addresses = [tensor.data_ptr() for tensor in (*algorithm.parameters(), *algorithm.buffers())]
    batch, traces = oracle.batches()[0], []
    for scale in (1, -3, 10):
        scaled = Batch(*(column * scale for column in batch))
        with Operations() as operations:
            algorithm.update(scaled, None)
        traces.append(operations.seen)

    assert traces[0] == traces[1] == traces[2]
    assert not [op for op in traces[0] if any(word in op for word in ("_local_scalar", "nonzero", "lift_fresh"))]
    assert addresses == [tensor.data_ptr() for tensor in (*algorithm.parameters(), *algorithm.buffers())]
