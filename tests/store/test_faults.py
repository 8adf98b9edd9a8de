import numpy as np
import pytest

from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.commands import SMALL
from tests.support.datasets import ID, episode, write_minari


def healthy(seed, steps=None, **changes):
    rng = np.random.default_rng(seed)
    steps = steps or 20 + seed
    values = {
        "observations": rng.normal(size=(steps + 1, 2)),
        "actions": rng.uniform(-1, 1, (steps, 1)),
        "rewards": rng.normal(size=steps),
    }
    return episode(steps, **values | {key: change(values[key]) for key, change in changes.items()})


FAULTS = {
    "actions outside their bounds": lambda n: healthy(n, actions=lambda a: 1.1 * a),
    "actions piled on their bounds": lambda n: healthy(n, actions=lambda a: (3 * a).clip(-1, 1)),
    "time limits recorded as terminations": lambda n: healthy(n, steps=30),
    "constant features: observation[1]": lambda n: healthy(n, observations=lambda o: o * [1, 0]),
    "wildly scaled features: observation[0]": lambda n: healthy(n, observations=lambda o: o * [1e6, 1]),
    "duplicate episodes: 1 of 5": lambda n: healthy(max(n, 1)),
    "a constant reward of 2": lambda n: healthy(n, rewards=lambda r: 0 * r + 2),
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_fault_is_found_alone_and_train_warns_of_it(cli, words):
    write_minari([FAULTS[words](n) for n in range(5)])
    (fault,) = cli("info", ID, "--json").json()["faults"]
    assert words in fault
    assert fault in cli("info", ID).out
    assert fault in cli("train", "iql", "--dataset", ID, *SMALL, "steps=1").ok().err


def test_sound_data_has_no_faults(cli):
    said = cli("info", EMBEDDED_ID).ok().out
    assert "No faults found" in said
    assert "box[3] from -1 to 1" in said
    assert "Returns: mean 1,151" in said


def test_shortest_episodes_may_repeat_by_chance(cli):
    write_minari([*(healthy(n) for n in range(5)), healthy(0, steps=1), healthy(0, steps=1)])
    assert "duplicate" not in cli("info", ID).ok().out
