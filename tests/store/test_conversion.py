import itertools
import json
import os
import subprocess
import sys

import h5py
import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl._core.paths import bundled
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID, box, edit_metadata, episode, stores, write_minari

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
    rng, dataset_id = np.random.default_rng(0), f"test/random-v{next(NUMBERS)}"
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


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"total_episodes": 1}, "total_episodes is 1, but the data holds 2"),
        ({"total_steps": 7}, "total_steps is 7, but the data holds 6"),
        ({"observation_space": "{"}, "observation_space cannot be read"),
        ({"observation_space": "[" * 100_000}, "observation_space cannot be read"),
        ({"action_space": '{"type": "Graph"}'}, "Graph"),
        ({"action_space": '{"type": "Box", "shape": [100000, 100000]}'}, "over the limit"),
    ],
    ids=range(6),
)
def test_bad_metadata_is_refused(cli, changes, words):
    edit_metadata(write_minari(), **changes)
    cli("fetch", ID).refused(words)


def test_unknown_minari_version_and_a_byte_order_mark_convert():
    folder = write_minari()
    edit_metadata(folder, minari_version="0.9.0")
    (folder / "metadata.json").write_text((folder / "metadata.json").read_text(), encoding="utf-8-sig")
    assert fetch(ID).manifest.episodes == 2


def test_entry_point_in_metadata_never_runs(cli, tmp_path):
    folder, marker = write_minari(), tmp_path / "ran"
    spec = {"id": "Mine-v0", "entry_point": "os:mkdir", "kwargs": {"path": str(marker)}}
    edit_metadata(folder, env_spec=json.dumps(spec))
    assert "not a registered" in cli("train", "iql", "--dataset", ID, "steps=1").ok().err
    edit_metadata(folder, observation_space=None)
    cli("fetch", ID, "--force").refused("no observation_space", "OFFLINE_RL_ALLOW_CODE=os")
    assert not marker.exists()


@pytest.mark.parametrize("kind", ["external link", "soft link", "external storage", "virtual"])
def test_data_outside_the_file_is_not_followed(cli, tmp_path, kind):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = np.ones(3)
    with h5py.File(write_minari() / "main_data.hdf5", "a") as file:
        group = file["episode_1"]
        del group["rewards"]
        if kind == "external link":
            group["rewards"] = h5py.ExternalLink(tmp_path / "other.h5", "x")
        elif kind == "soft link":
            file["door"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
            group["rewards"] = h5py.SoftLink("/door/x")
        elif kind == "external storage":
            group.create_dataset("rewards", (3,), "f8", external=[(tmp_path / "other.h5", 0, 24)])
        else:
            layout = h5py.VirtualLayout((3,), "f8")
            layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "x", (3,))
            group.create_virtual_dataset("rewards", layout)
    cli("fetch", ID).refused("rewards", "not followed")


def test_file_that_a_writer_holds_is_named(cli):
    path = write_minari() / "main_data.hdf5"
    hold = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hold, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        cli("fetch", ID).refused("Another process is writing")


@pytest.mark.parametrize(
    "dataset_id", ["../x-v0", "/etc/x-v0", "a//b-v0", "a/./b", "a b", "", "a\\b", "a+b", "x" * 201, "a\n"]
)
def test_id_never_leads_outside_the_store(cli, dataset_id):
    cli("fetch", dataset_id).refused("not a dataset ID")
    assert not os.path.lexists(os.environ["OFFLINE_RL_HOME"])
