import io
import itertools
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import offline_rl
from offline_rl._policy.scalers import ObservationScaler
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL
from tests.support.datasets import ID, box, edit_metadata, episode, write_minari

NUMBERS = itertools.count()
FORMATS = ["hdf5", "arrow", "parquet"]

SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
LEAVES = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(-9, 9, shape, dtype), SHAPES, st.sampled_from([np.float32, np.float64])),
    st.builds(lambda shape: spaces.Box(-(2**40), 2**40, shape, np.int64), SHAPES),
    st.builds(lambda shape: spaces.Box(0, 255, shape, np.uint8), SHAPES),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.just(spaces.Text(6, min_length=0, charset="ab \xe9\u4e2d")),
)
KEYS = st.sampled_from(["a", "A", "shape", "device", "_type", "meta.json", "with space", "..", "next", "0", "\xe9"])
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(spaces.Dict)
        | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
    ),
    max_leaves=5,
)


def samples(space, count, rng):
    if isinstance(space, spaces.Dict):
        return {key: samples(part, count, rng) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(part, count, rng) for part in space)
    space.seed(int(rng.integers(2**31)))
    values = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Text):
        return values
    return np.array(values, dtype=np.float32 if space.dtype == np.float64 else space.dtype).astype(space.dtype)


def through_minari_and_back(dataset_id):
    return minari.load_dataset(offline_rl.export_dataset(dataset_id, name=f"back/{dataset_id}").dataset_id)


@pytest.mark.slow
@pytest.mark.parametrize("data_format", FORMATS)
@given(observation_space=SPACES, action_space=SPACES, lengths=st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_nested_spaces_come_back_with_the_same_values(data_format, observation_space, action_space, lengths):
    rng = np.random.default_rng(0)
    dataset_id = f"test/random-v{next(NUMBERS)}"
    episodes = [
        episode(
            steps,
            end=("terminated", "truncated")[steps % 2],
            observations=samples(observation_space, steps + 1, rng),
            actions=samples(action_space, steps, rng),
        )
        for steps in lengths
    ]
    write_minari(
        episodes, dataset_id, observation_space=observation_space, action_space=action_space, data_format=data_format
    )

    back = through_minari_and_back(dataset_id)

    assert (back.observation_space, back.action_space) == (observation_space, action_space)
    for ours, original in zip(back.iterate_episodes(), episodes, strict=True):
        for key in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_equal(getattr(ours, key), getattr(original, key))
    assert fetch(back.id).manifest.fingerprint == fetch(dataset_id).manifest.fingerprint
    assert len(offline_rl.load(dataset_id)[:]) == sum(lengths)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_episode_over_32768_steps_is_read_whole(data_format):
    write_minari(
        [episode(steps, rewards=np.full(steps, n)) for n, steps in enumerate([40_000, 10, 20])], data_format=data_format
    )
    assert fetch(ID).array("episodes/length").tolist() == [40_000, 10, 20]
    assert fetch(ID).array("episodes/return").tolist() == [0, 10, 40]


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("encoding", ["jpeg", "jpeg of equal sizes", "raw with no flag"])
def test_image_and_text_load_as_minari_reads_them(data_format, encoding):
    space = spaces.Dict(camera=spaces.Box(0, 255, (32, 36, 3), np.uint8), mission=spaces.Text(9), joint=box(2))
    observations = samples(space, 4, np.random.default_rng(0))
    if "equal" in encoding:
        observations["camera"][:] = observations["camera"][0]
    options = {"observation_space": space, "data_format": data_format, "jpeg_encoding": "jpeg" in encoding}
    folder = write_minari([episode(observations=observations)], **options)
    expected = minari.load_dataset(ID)[0].observations
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps({k: v for k, v in metadata.items() if k != "jpeg_encoding"}))

    steps = offline_rl.load(ID)[:]

    np.testing.assert_array_equal(steps["next", "observation", "camera"].numpy(), expected["camera"][1:], strict=True)
    np.testing.assert_equal(through_minari_and_back(ID)[0].observations, expected)


def test_old_layout_with_metadata_in_attributes_and_no_spaces():
    folder = write_minari([episode(observations=np.ones((4, 3)))], env=gym.make("Pendulum-v1"))
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").unlink()
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.attrs.update({key: metadata[key] for key in ("env_spec", "total_episodes", "total_steps")})

    manifest = fetch(ID).manifest

    assert (manifest.transitions, manifest.actions[0].high, manifest.environment["id"]) == (3, (2,), "Pendulum-v1")


@pytest.mark.parametrize("data_format", FORMATS)
def test_infos_are_kept_on_request(cli, data_format):
    def infos(n):
        return {"goal": {"xy": np.full((4, 2), n + 0.5)}, "word": ["a"] * 4, f"only{n}": np.ones((4, 1))}

    write_minari([episode(number=n, infos=infos(n)) for n in range(2)], data_format=data_format)
    plain = fetch(ID)
    assert "info" not in plain.steps()

    facts = cli("fetch", ID, "--infos", "--json").json()

    assert facts["fingerprint"] == plain.manifest.fingerprint
    assert set(facts["notes"][0].partition(": left out")[0].split(", ")) == {"word", "only0", "only1"}
    assert offline_rl.load(ID)[:]["next", "info", "goal", "xy"][:, 0].tolist() == [0.5] * 3 + [1.5] * 3
    np.testing.assert_equal(through_minari_and_back(ID)[1].infos, {"goal": infos(1)["goal"]})


def test_damaged_arrow_file_is_named(cli):
    (write_minari(data_format="arrow") / "1/part-0.arrow").write_bytes(b"ARROW1")
    cli("fetch", ID).refused("1/part-0.arrow is damaged")


def test_keys_never_lead_outside_the_store(tmp_path):
    keys = ["../../../../../escape", "/etc/escape"]
    space = spaces.Dict({key: box(1) for key in keys})
    write_minari(
        [episode(observations={key: np.ones((4, 1)) for key in keys})], observation_space=space, data_format="arrow"
    )
    store = fetch(ID)
    assert {path.parent for path in tmp_path.rglob("*escape*")} == {
        store.path / "steps/observation",
        store.path / "steps/next/observation",
    }


def test_nested_observations_train_flattened_as_gymnasium_does(cli):
    numbers = spaces.Dict(
        b=spaces.Tuple([spaces.Discrete(3, start=-1), box(2, 2)]),
        a=spaces.MultiDiscrete([2, 3]),
        c=spaces.MultiBinary(2),
    )
    space = spaces.Dict({**numbers.spaces, "mission": spaces.Text(4)})
    observations = samples(space, 4, np.random.default_rng(0))
    write_minari([episode(observations=observations)], observation_space=space)

    assert (
        "does not see the text in observation/mission"
        in cli("train", "cql", "--dataset", ID, *SMALL, "steps=2").ok().err
    )

    fields = fetch(ID).manifest.observations[:-1]
    ours = ObservationScaler(fields).flatten([torch.tensor(field.pick(observations)) for field in fields])
    first = {"a": observations["a"][0], "b": tuple(part[0] for part in observations["b"]), "c": observations["c"][0]}
    np.testing.assert_array_equal(ours[0], spaces.flatten(spaces.Dict(sorted(numbers.items())), first))


def test_missing_simulator_names_its_extra_as_training_begins(capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    edit_metadata(write_minari(), env_spec=json.dumps({"id": "MiniGrid-X-v0", "entry_point": "minigrid.envs:X"}))
    said = []

    offline_rl.train("iql", ID, steps=2, log_every=1, callback=lambda *_: said.append(capfd.readouterr().err))

    assert "offline-rl[minigrid]" in said[0]


def test_datasets_own_environment_runs_only_when_allowed(cli, monkeypatch):
    Path("my_lab.py").write_text("from gymnasium.envs.classic_control import PendulumEnv as Arm")
    monkeypatch.syspath_prepend(Path.cwd())
    folder = write_minari([episode(observations=np.ones((4, 3)))], env=gym.make("Pendulum-v1"))
    edit_metadata(folder, env_spec=json.dumps({"id": "Arm-v0", "entry_point": "my_lab:Arm", "max_episode_steps": 5}))
    cli("train", "iql", "--dataset", ID, *SMALL, "steps=1", "--out", "run").ok()

    cli("eval", "run").refused("OFFLINE_RL_ALLOW_CODE=my_lab")
    assert "my_lab" not in sys.modules
    monkeypatch.setenv("OFFLINE_RL_ALLOW_CODE", "my_lab")
    assert cli("eval", "run", "--json").json()["mean_length"] == 5


def code_rows_as_jpeg(folder, name):
    """As Minari 0.5.3 did to every uint8 array of two or three dimensions."""
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        frames = []
        for row in file["episode_0"].pop(name)[()]:
            buffer = io.BytesIO()
            Image.fromarray(row).save(buffer, format="JPEG")
            frames.append(np.frombuffer(buffer.getvalue(), np.uint8))
        ragged = len(set(map(len, frames))) > 1
        file["episode_0"].create_dataset(name, data=frames, dtype=h5py.vlen_dtype(np.uint8) if ragged else None)


@pytest.mark.parametrize("highest", [1, 256], ids=["equal sizes", "ragged"])
def test_vectors_saved_as_jpeg_are_refused_for_that_reason(cli, highest):
    observations = np.random.default_rng(0).integers(highest, size=(4, 24), dtype=np.uint8)
    folder = write_minari([episode(observations=observations)], observation_space=spaces.Box(0, 255, (24,), np.uint8))
    code_rows_as_jpeg(folder, "observations")
    cli("fetch", ID).refused("observations that Minari 0.5.3", "JPEG", "Record the dataset again")


def test_small_grids_and_infos_saved_as_jpeg_are_named(cli):
    grids = np.ones((4, 7, 7, 3), np.uint8)
    infos = {"labels": np.ones((4, 5), np.uint8)}
    space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    folder = write_minari([episode(observations=grids, infos=infos)], observation_space=space)
    for name in ("observations", "infos/labels"):
        code_rows_as_jpeg(folder, name)

    said = cli("fetch", ID, "--infos").ok().err

    assert "observations were saved as JPEG" in said
    assert "labels: left out" in said


def test_reference_scores_in_the_wrong_order_are_not_used(cli):
    edit_metadata(write_minari(), ref_min_score=9, ref_max_score=0)
    assert "no score is normalised" in cli("fetch", ID).ok().err
    assert fetch(ID).manifest.reference is None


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
    folder = write_minari()
    marker = tmp_path / "ran"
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


def test_text_that_is_not_utf8_is_refused(cli):
    space = spaces.Text(9)
    folder = write_minari([episode(observations=["a"] * 4)], observation_space=space)
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = np.array([b"S\xfcd", b"S\xf8d"] * 2)
    cli("fetch", ID).refused("episode_0 has observations that are not UTF-8")
