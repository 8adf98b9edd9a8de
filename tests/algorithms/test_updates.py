"""What every algorithm's update is made of."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

import offline_rl
from offline_rl._core.random import NUMBERS_PER_UPDATE, Random, Stream
from offline_rl._policy.files import weights_of
from offline_rl._settings.registry import BUILT_IN
from tests.support import oracle
from tests.support.commands import sizes
from tests.support.runs import slow_after_the_first

EVERY_OPTION = {
    "cql.target_gap": 1,
    "cql.gap_floor": -5,
    "cql.soft_backup": True,
    "cql.max_backup": True,
    "cql.warm_start_steps": 2,
    "calql.target_gap": 1,
    "iql.actor_dropout": 0.1,
}


def splitmix64(state):
    while True:
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_random_numbers_are_splitmix64s_for_each_key():
    assert next(splitmix64(0)) == 0xE220A8397B1DCDAF  # The published first output.
    random = Stream([5, 2**63 + 9]).at(3)
    whole = random.integers(2**40, 2, 3).flatten(1)
    fractions = random.uniform(4)
    for member, seed in enumerate([5, 2**63 + 9]):
        outputs = splitmix64(seed + 3 * NUMBERS_PER_UPDATE * 0x9E3779B97F4A7C15)
        assert whole[member].tolist() == [next(outputs) % 2**40 for _ in range(6)]
        assert fractions[member].tolist() == [((next(outputs) >> 40) / 2**24 + 0.5) % 1 for _ in range(4)]
    assert torch.equal(Stream(5).at(torch.tensor(3)).integers(2**40, 6), whole[0])


def test_random_numbers_have_their_distributions():
    random = Random(torch.tensor(1))
    assert stats.kstest(random.normal(50_000), "norm").pvalue > 0.001
    assert stats.kstest(random.uniform(50_000, low=-1, high=3), "uniform", (-1, 4)).pvalue > 0.001
    counts = random.categorical(torch.tensor([0.1, 0, 0.6, 0.3]).expand(50_000, 4)).bincount()
    assert counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], [5000, 30_000, 15_000]).pvalue > 0.001
    assert abs(np.corrcoef(*(Stream(7).at(update).normal(50_000) for update in (0, 1)))[0, 1]) < 0.02


@pytest.mark.parametrize(("name", "discrete"), oracle.WITH_CRITIC)
def test_targets_move_by_the_stated_fraction_and_every_weight_trains(name, discrete):
    algorithm = oracle.build(name, discrete, target_update_rate=0.25, **EVERY_OPTION)
    before = copy.deepcopy(algorithm)

    oracle.updater_of(algorithm)(2, oracle.batches(discrete=discrete)[0])

    if hasattr(algorithm, "target_critics"):
        pairs = zip(before.target_critics.parameters(), algorithm.critics.parameters(), strict=True)
        expected = [0.75 * old + 0.25 * new for old, new in pairs]
        oracle.assert_same(list(algorithm.target_critics.parameters()), expected)
    assert not any(map(torch.equal, before.parameters(), algorithm.parameters()))


@pytest.mark.parametrize("name", ["td3bc", "rebrac"])
def test_actor_and_targets_wait_for_every_second_update(name):
    algorithm = oracle.build(name)
    moved = []
    update = oracle.updater_of(algorithm)
    for number in (1, 2, 3, 4):
        before = copy.deepcopy(weights_of(algorithm))
        update(number, oracle.batches()[0])
        changed = [key for key, value in weights_of(algorithm).items() if not torch.equal(value, before[key])]
        moved.append({key.split(".")[0] for key in changed} - {"updates"})
    assert moved == [{"critics"}, {"critics", "actor", "target_critics", "target_actor"}] * 2
    optimiser = update.updater.optimiser
    assert [optimiser.state[group["params"][0]]["step"].item() for group in optimiser.param_groups] == [2, 4]


def test_gradient_clipping_equals_torchs():
    ours = oracle.build("iql", max_gradient_norm=0.01)
    theirs = oracle.build("iql")
    update = oracle.updater_of(ours)
    batch = oracle.batches()[0]
    oracle.backward(theirs, batch, [])
    assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.01) > 0.1

    update(1, batch)

    moments = [update.updater.optimiser.state[weight]["exp_avg"] for weight in ours.critics.parameters()]
    oracle.assert_same(moments, [0.1 * weight.grad for weight in theirs.critics.parameters()])


@pytest.mark.parametrize("name", slow_after_the_first(BUILT_IN))
def test_update_can_be_resumed_captured_and_batched(name):
    """Among other things, each runs on a fake device, which refuses mixed devices and reads by the host."""
    options = {"hidden_width": 8, "cql.proposals": 2, "calql.proposals": 2, "iql.actor_dropout": 0.1} | sizes(name)
    assert offline_rl.check_algorithm(name, **options, **{"calql.target_gap": 1, "calql.penalty": "exact"}) == []
