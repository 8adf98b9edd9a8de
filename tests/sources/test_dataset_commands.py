import resource
from pathlib import Path

import minari
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources import d4rl
from offline_rl._sources.catalogue import official_ids
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL, run
from tests.support.datasets import ID, episode, flip_byte, stores, write_minari


@pytest.mark.parametrize("environment", ["Pendulum-v1", "PointMaze_UMaze-v3"])
def test_collected_data_trains_evaluates_and_opens_in_minari(cli, environment):
    facts = cli("collect", "--env", environment, "--name", "lab/random", "--steps", 301, "--json").json()
    assert facts["episodes"] == 2
    for name in ("cql", "bc", "td3bc", "rebrac", "calql", "iql"):
        result = cli("train", name, "--dataset", "lab/random", *SMALL, "steps=3", "--out", name, "--json").json()
        assert cli("eval", name, "--json").json()["mean_return"] == result["mean_return"] is not None

    replay = cli(
        "collect", "--run", "iql", "--noise", 0, "--seed", 1_000_000, "--episodes", 2, "--name", "lab/own", "--json"
    )
    assert replay.json()["returns"]["mean"] == pytest.approx(result["mean_return"], rel=1e-4)

    dataset = minari.load_dataset(cli("export-dataset", "lab/random", "--json").json()["dataset_id"])
    assert "lab/random-v0" in minari.list_local_datasets() and dataset.total_steps == facts["transitions"]
    simulator = dataset.recover_environment()
    simulator.reset(seed=0)
    assert [simulator.step(action)[1] for action in dataset[0].actions] == pytest.approx(dataset[0].rewards, rel=1e-6)
    assert abs(dataset[0].actions).max() == pytest.approx(simulator.action_space.high[0], rel=0.05)
    cli("export-dataset", "lab/random").refused("already exists")


def graded(dataset_id, returns):
    write_minari([episode(2, value, rewards=np.full(2, value / 2)) for value in returns], dataset_id)
    return fetch(dataset_id).manifest.fingerprint


def test_mix_lists_its_sources_and_takes_subsets(cli):
    medium, expert = graded("lab/medium-v0", range(20)), graded("lab/expert-v0", [100, 300])

    cli("mix", "lab/medium-v0", "lab/expert-v0", "--name", "lab/both").ok()

    assert fetch("lab/both").array("episodes/return").tolist() == [*range(20), 100, 300]
    said = cli("info", "lab/both").out
    assert f"lab/medium-v0: 40 rows, mean return 9.50, fingerprint {medium}" in said
    assert f"lab/expert-v0: 4 rows, mean return 200.0, fingerprint {expert}" in said
    assert cli("mix", "lab/medium-v0", "--name", "lab/all", "--json").json()["fingerprint"] == medium
    cli("mix", "lab/medium-v0", "--best", "10%", "--name", "lab/top").ok()
    assert fetch("lab/top").array("steps/observation")[::2, 0].tolist() == [18, 19]
    cli("mix", "lab/medium-v0", "--episodes", 15, "--name", "lab/some").ok()
    assert len(set(fetch("lab/some").array("episodes/return"))) == 15
    cli("mix", "lab/medium-v0", "--episodes", 21, "--name", "lab/x").refused("offers 20 episodes")
    cli("mix", "lab/medium-v0", "--best", "10", "--name", "lab/x").refused("10% or 0.1")
    cli("mix", "lab/medium-v0", EMBEDDED_ID, "--name", "lab/x").refused("differ in their observations")


def healthy(seed, steps=None, **changes):
    rng, steps = np.random.default_rng(seed), steps or 20 + seed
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
    assert words in fault and fault in cli("info", ID).out
    assert fault in cli("train", "iql", "--dataset", ID, *SMALL, "steps=1").ok().err


def test_sound_data_has_no_faults(cli):
    said = cli("info", EMBEDDED_ID).ok().out
    assert "No faults found" in said and "box[3] from -1 to 1" in said and "Returns: mean 1,151" in said


def test_verify_finds_a_flipped_byte_in_any_file_and_names_the_fix(cli):
    write_minari()
    files = [path for path in fetch(ID).path.rglob("*") if path.is_file()]
    assert len(files) > 15
    for path in files:
        flip_byte(path)
        cli("verify", ID).refused(f"offline-rl fetch {ID} --force")
        flip_byte(path)
    assert cli("verify", ID, "--json").json()["whole"]


def test_list_and_remove(cli):
    folder = write_minari()
    write_minari(dataset_id="test/other-v0")
    cli("fetch", ID).ok()
    listed = {entry["dataset_id"]: (entry["where"], entry["transitions"]) for entry in cli("list", "--json").json()}
    assert listed == {ID: ("store", 6), EMBEDDED_ID: ("embedded", 40_000), "test/other-v0": ("Minari folder", 6)}

    assert cli("remove", ID, "--json").json()["bytes"] > 0

    assert stores() == [] and folder.exists()
    for command in ("info", "verify", "remove"):
        cli(command, "test/dta-v0").refused(f"Did you mean '{ID}'")
        cli(command, "../home").refused("not a dataset ID")
    cli("info", "mujoco/hoper/expert-v0").refused("Did you mean 'mujoco/hopper/expert-v0'")


def test_d4rl_name_gets_its_successor_and_a_plain_word(cli):
    write_minari(dataset_id="mujoco/hopper/medium-v0")

    result = cli("fetch", "hopper-medium-v2", "--json")

    assert result.json()["dataset_id"] == "mujoco/hopper/medium-v0" and "not the same data" in result.err
    assert fetch("hopper-medium-v2").manifest.reference is None
    cli("fetch", "hopper-medium-replay-v2").refused("no Minari successor", "offline-rl import")
    cli("fetch", "hoper-medium-v2").refused("Did you mean 'hopper-medium-v2'")
    assert {entry.successor for entry in d4rl.entries().values()} - {None} <= set(official_ids())


@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build of torch needs more than the limit by itself")
def test_store_larger_than_the_memory_limit_trains():
    """Its two observation columns take 512 MiB each, which a copy or a private map would add to the process."""
    rows, limit = 2**15, 900 * 2**20
    observations = np.broadcast_to(np.arange(rows, dtype=np.float32)[:, None], (rows, 4096))
    facts = offline_rl.import_arrays(
        ID,
        observations=observations,
        actions=observations[:, :1] + 0.5,
        rewards=np.ones(rows),
        terminations=np.arange(rows) % 64 == 63,
    )
    assert sum(path.stat().st_size for path in Path(facts["path"]).rglob("*.memmap")) > limit

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    assert (
        run("train", "iql", "--dataset", ID, *SMALL, "steps=5", "--json", preexec_fn=limit_memory).json()["step"] == 5
    )
    run("remove", ID, "--yes").ok()
