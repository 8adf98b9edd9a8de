"""What every algorithm's update is made of."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import Due
from offline_rl._nets import products
from offline_rl._nets.mlp import StackedMLP
from offline_rl._training.updates import Update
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
@pytest.mark.parametrize("layer_norm", [False, True])
def test_network_gradients_equal_finite_differences(layers, outputs, dropout, layer_norm):
    generator = torch.Generator().manual_seed(0)
    mlp = StackedMLP(2, 3, 6, layers, outputs, layer_norm).double()
    mlp.initialise(generator, "uniform", last_gain=1)
    inputs = torch.randn(5, 3, dtype=torch.float64, generator=generator, requires_grad=True)
    factors = list(2.0 * torch.randint(2, (layers, 5, 6), generator=generator)) if dropout else []

    assert torch.autograd.gradcheck(lambda x, *_: mlp(x, dropout=factors), (inputs, *mlp.parameters()))
    assert torch.autograd.gradcheck(lambda x: mlp(x, frozen=True, dropout=factors), (inputs,))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")
@pytest.mark.parametrize(("members", "inputs"), [(1, 3), (2, 40)])
def test_both_matrix_libraries_give_the_same_values_and_gradients(monkeypatch, members, inputs):
    generator, found = torch.Generator().manual_seed(0), []
    mlp = StackedMLP(members, inputs, 24, 2, 4)
    mlp.initialise(generator, "uniform", last_gain=1)
    rows = torch.randn(13, inputs, generator=generator, requires_grad=True)
    monkeypatch.setattr(products, "LEAST_WORK", 0)
    for onednn in (False, True):
        monkeypatch.setattr(products, "prefers_onednn", lambda onednn=onednn: onednn)
        with Operations() as operations:
            outputs = mlp(rows)
            found.append([outputs, *torch.autograd.grad(outputs.sin().sum(), [rows, *mlp.tensors])])
        assert any("mkldnn" in name for name in operations.seen) == onednn
        assert mlp(rows * torch.nan).isnan().all()
    torch.testing.assert_close(*found)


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


@pytest.mark.parametrize(("name", "discrete"), oracle.WITH_CRITIC)
def test_targets_move_by_the_stated_fraction_and_every_weight_trains(name, discrete):
    algorithm = oracle.build(name, discrete, target_update_rate=0.25, **EVERY_OPTION, **{"calql.target_gap": 1})
    before = copy.deepcopy(algorithm)

    algorithm.update(oracle.batches(discrete=discrete)[0], None)

    pairs = zip(before.target_critics.parameters(), algorithm.critics.parameters(), strict=True)
    oracle.assert_same(list(algorithm.target_critics.parameters()), [0.75 * old + 0.25 * new for old, new in pairs])
    assert not any(map(torch.equal, before.parameters(), algorithm.parameters()))


@pytest.mark.parametrize("name", ["td3bc", "rebrac"])
def test_actor_and_targets_wait_for_every_second_update(name):
    algorithm, moved = oracle.build(name), []
    for step in (1, 2, 3, 4):
        before = copy.deepcopy(algorithm.state_dict())
        algorithm.update(oracle.batches()[0], None, algorithm.due(step))
        changed = [key for key, value in algorithm.state_dict().items() if not torch.equal(value, before[key])]
        moved.append({key.split(".")[0] for key in changed} - {"optimiser"})
    assert moved == [{"critics"}, {"critics", "actor", "target_critics", "target_actor"}] * 2
    assert [group.steps.item() for group in algorithm.optimiser.groups.values()] == [2, 4]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(str(operation))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("sampler", ["uniform", "per", "laber_ger"])
@pytest.mark.parametrize(("name", "discrete"), oracle.FORMS)
def test_update_can_be_a_cuda_graph(name, discrete, sampler):
    """A graph replays fixed operations on fixed memory, and cannot read a value back or make one from Python's."""
    sampler = "uniform" if name == "bc" else sampler
    options = {"cql.penalty": "exact", "batch_size": 9} | ({"sampler": sampler} if name != "bc" else {})
    algorithm = oracle.build(name, discrete, **EVERY_OPTION, **options)
    update = Update(algorithm, Due(td=sampler == "uniform"), None, torch.device("cpu"))
    addresses = [tensor.data_ptr() for tensor in (*algorithm.parameters(), *algorithm.buffers())]
    batch, traces = oracle.batches(discrete=discrete)[0], []
    for scale in (1, -3, 10):
        columns = [column * scale if column.is_floating_point() else column for column in batch]
        columns += [*columns, torch.ones(1, 9, dtype=torch.float64)] if sampler != "uniform" else []
        with Operations() as operations:
            update(*columns)
        traces.append(operations.seen)

    assert traces[0] == traces[1] == traces[2]
    assert not [op for op in traces[0] if any(word in op for word in ("_local_scalar", "nonzero", "lift_fresh"))]
    assert addresses == [tensor.data_ptr() for tensor in (*algorithm.parameters(), *algorithm.buffers())]
