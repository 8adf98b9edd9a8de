import itertools

import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl._core.paths import bundled
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID, box, episode, stores, write_minari

NUMBERS = itertools.count()


def stored(values):
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64)


def assert_equals_minari(dataset_id):
    episodes = list(minari.load_dataset(dataset_id).iterate_episodes())
    steps = offline_rl.load(dataset_id)[:]
    expected = {
        "observation": [stored(e.observations[:-1]) for e in episodes],
        ("next", "observation"): [stored(e.observations[1:]) for e in episodes],
        "action": [e.actions.astype(np.float32) for e in episodes],
        ("next", "reward"): [e.rewards.astype(np.float32)[:, None] for e in episodes],
        ("next", "terminated"): [e.terminations[:, None] for e in episodes],
        ("next", "truncated"): [e.truncations[:, None] for e in episodes],
        ("next", "done"): [(e.terminations | e.truncations)[:, None] for e in episodes],
        "episode": [np.full(len(e), number) for number, e in enumerate(episodes)],
    }
    for key, parts in expected.items():
        np.testing.assert_array_equal(steps[key].numpy(), np.concatenate(parts), strict=True)


@given(
    ends=st.lists(
        st.tuples(st.integers(1, 30), st.sampled_from(["terminated", "truncated", "both"])), min_size=1, max_size=13
    ),
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=2),
    dtype=st.sampled_from([np.float32, np.float64, np.int32]),
)
def test_every_value_equals_minaris(ends, shape, dtype):
    rng = np.random.default_rng(0)
    dataset_id = f"test/random-v{next(NUMBERS)}"
    episodes = [
        episode(
            steps,
            end=end,
            observations=rng.normal(0, 99, (steps + 1, *shape)).astype(dtype),
            rewards=rng.normal(size=steps),
        )
        for steps, end in ends
    ]
    write_minari(episodes, dataset_id, observation_space=box(*shape, bound=1000, dtype=dtype))

    assert_equals_minari(dataset_id)
    assert fetch(dataset_id).manifest.reward_sum == pytest.approx(sum(e.rewards.sum() for e in episodes))


def test_embedded_dataset_is_small_and_equals_minaris_reading(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(bundled("datasets")))
    assert_equals_minari(EMBEDDED_ID)
    assert sum(path.stat().st_size for path in (bundled("datasets") / EMBEDDED_ID).rglob("*.*")) < 3_000_000


def test_no_transition_crosses_an_episodes_end():
    write_minari([episode(3, 0), episode(3, 1)])
    steps = offline_rl.load(ID)[:]
    assert steps["observation"].tolist() == [[e, t] for e in (0, 1) for t in (0, 1, 2)]
    assert steps["next", "observation"].tolist() == [[e, t] for e in (0, 1) for t in (1, 2, 3)]


def test_nested_infos_of_uneven_length_convert():
    write_minari([episode(infos={"a": {"b": np.zeros(3), "c": np.zeros((4, 2))}}), episode(infos={"d": np.ones(4)})])
    assert fetch(ID).manifest.transitions == 6


def test_episode_with_no_flag_is_truncated_with_a_note(cli):
    write_minari([episode(), episode(end=None)])
    assert "episode_1: ends with neither flag" in cli("fetch", ID).ok().err
    assert fetch(ID).array("steps/next/truncated")[:, 0].tolist() == [0, 0, 0, 0, 0, 1]


def test_episode_without_its_last_observation_loses_only_its_last_transition(cli):
    write_minari([episode(3, 0), episode(3, 1, observations=episode(3, 1).observations[:-1]), episode(3, 2)])

    assert "episode_1: the last observation is missing" in cli("fetch", ID).ok().err

    steps = offline_rl.load(ID)[:]
    assert steps["observation"].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [2, 0], [2, 1], [2, 2]]
    assert steps["next", "truncated"][:, 0].tolist() == [0, 0, 0, 0, 1, 0, 0, 0]
    assert steps["next", "terminated"][:, 0].tolist() == [0, 0, 1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rewards": np.array([0, np.nan, 0])}, "nan in rewards at step 1"),
        (
            {"observations": np.array([[0, 0], [0, 0], [0, 1e300], [0, 0]])},
            "1e+300 in observations at step 2, element 1",
        ),
        ({"actions": np.array([[0], [0], [-np.inf]])}, "-inf in actions at step 2"),
        ({"observations": np.zeros((4, 3))}, "observations of shape (3,)"),
        ({"observations": np.zeros((2, 2))}, "2 observations for 3 rewards"),
        ({"actions": np.zeros((4, 1))}, "4 actions for 3 rewards"),
        ({"truncations": np.array([0, 1, 0])}, "truncated at step 1"),
        ({"terminations": np.array([0, 0, 2])}, "terminations other than 0 and 1"),
        ({"actions": ["a", "b", "c"]}, "not numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused_by_episode_and_field(cli, fields, words):
    write_minari([episode(), episode(**fields)])
    cli("fetch", ID).refused(ID, "episode_1", words)
    assert stores() == []


def test_rewards_that_float32_would_round_keep_their_digits():
    rewards = 1e9 + np.array([0.25, 1.5, -3])
    write_minari([episode(rewards=rewards)])

    copy = offline_rl.mix(ID, "lab/copy")

    assert fetch("lab/copy").rewards().tolist() == rewards.tolist()
    assert offline_rl.load(copy)[:]["next", "exact_reward"][:, 0].tolist() == rewards.tolist()
    assert minari.load_dataset(offline_rl.export_dataset(copy).dataset_id)[0].rewards.tolist() == rewards.tolist()
    assert not any("constant reward" in fault for fault in copy.faults)


def test_ordinary_rewards_are_stored_once():
    write_minari([episode(rewards=np.array([0.1, 5000.3, -2]))])
    assert fetch(ID).rewards().dtype == np.float32
