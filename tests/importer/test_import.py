import gzip
import itertools
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl._importer.readers import table
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL
from tests.support.datasets import stores
from tests.support.logs import NAME, column, imported
from tests.support.runs import read_policy

NUMBERS = itertools.count()
LOG = """episode,step,obs_0,obs_1,action,reward,terminated
a,0,0.5,1000.25,0.1,1,false
a,1,1.5,-2.5,0.2,2,false
a,2,2.5,-3.5,0.3,3,true
b,0,3.5,-4.5,0.4,4,false
b,1,4.5,-5.5,0.5,5,false
"""
HEADER, *ROWS = LOG.splitlines()


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return Path(path)


def test_csv_rows_become_the_right_transitions(cli):
    result = imported(cli, LOG)

    facts = result.json()
    assert [facts[key] for key in ("episodes", "steps", "transitions", "reward_sum")] == [2, 5, 4, 15]
    assert "observation      obs_0, obs_1" in result.err
    assert column("observation") == [[0.5, 1000.25], [1.5, -2.5], [2.5, -3.5], [3.5, -4.5]]
    assert column("next/observation") == [[1.5, -2.5], [2.5, -3.5], [2.5, -3.5], [4.5, -5.5]]
    assert (column("next/terminated"), column("next/truncated")) == ([0, 0, 1, 0], [0, 0, 0, 1])


AS_SAVED = {
    "semicolons and decimal commas": LOG.replace(",", ";")
    .replace("1000.25", "1_000.25")
    .replace(".", ",")
    .replace("_000", ".000"),
    "tabs in UTF-16": LOG.replace(",", "\t").encode("utf-16"),
    "mark and CRLF": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac lines": LOG.replace("\n", "\r"),
    "title and blank rows": f"Robot log, caf\xe9, 2024\n\n{HEADER}\n,,,,,,\n{LOG.partition(chr(10))[2]}\n\n".encode(
        "cp1252"
    ),
    "spaces": LOG.replace(",", "   "),
    "padding and case": LOG.replace(",", " , ").upper(),
    "quotes and thousands": "\n".join(",".join(f'"{c}"' for c in line.split(",")) for line in LOG.split()).replace(
        "1000.", "1,000."
    ),
    "units and an index": "\n".join(
        [",Episode ID,Step,Obs[0] (m),Obs[1] (m),Action,Reward [$],Terminal", *(f"{n},{r}" for n, r in enumerate(ROWS))]
    ),
    "trailing separators": LOG.replace("\n", ",\n"),
    "typographic minus": LOG.replace("-", "\u2212"),
    "joined files": "\n".join([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "interleaved and shuffled": "\n".join([HEADER, *(ROWS[n] for n in (2, 4, 0, 3, 1))]),
    "columns reversed": "\n".join(",".join(line.split(",")[::-1]) for line in LOG.split()),
    "numpy header": f"# {LOG}",
    "gzip": gzip.compress(LOG.encode()),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_csv_as_people_save_it_reads_like_a_clean_one(cli, form):
    assert imported(cli, AS_SAVED[form]).json()["fingerprint"] == imported(cli, LOG).json()["fingerprint"]


UNCLEAR = {
    "is empty": "",
    "no line of column names": "\n".join(ROWS),
    "line 6 has 4 values for 7 columns": LOG[:-13],
    "line 3, column 'reward' holds 'two'": LOG.replace(",2,false", ",two,false"),
    "a flag is 0, 1": LOG.replace("true", "2"),
    "line 3, column 'episode' names no episode": LOG.replace("a,1", ",1"),
    "does not rise from line 3 to 7": LOG + ROWS[1].replace("1.5", "1.75"),
    "could be [obs_0] or [state_1]": LOG.replace("obs_1", "state_1"),
    "could be [action_mean] or [action]": LOG.replace("step", "action_mean"),
    "is clearly the reward": LOG.replace("reward", "cost"),
    "two columns named": LOG.replace("obs_1", "obs_0"),
    "says where episodes end": "obs,action,reward\n1,0.5,1\n2,0.5,1",
    "decimals or thousands": "obs;action;reward;done\n1,234;0;1;0\n2;1;1;1",
    "mixes decimal marks": "obs;action;reward;done\n1,5;0.5;1;1",
    "classes or amounts": "obs,action,reward,done\n1,0,1,0\n2,1,1,1",
    "over the limit": "x" * 2**22,
    "pickle": pickle.dumps({}),
}


@pytest.mark.parametrize("words", UNCLEAR)
def test_unclear_file_is_refused_with_its_cause(cli, words):
    imported(cli, UNCLEAR[words]).refused("log.csv", words)
    assert stores() == []


def test_flags_name_columns_and_settle_doubts(cli):
    log = "run;x2;x10;x1;valve;gain\n7;2;10;1;-1;1,250\n7;2;10;1;1;2"
    flags = "--observation", "x*", "--action", "valve", "--reward", "Gain", "--episode", "run", "--decimal", ","
    assert imported(cli, log, *flags, "--action-type", "discrete").json()["reward_sum"] == 3.25
    assert column("observation") == [1, 2, 10]
    assert fetch(NAME).manifest.coding.actions[0].codes == ((-1, 1),)
    imported(cli, log, "--reward", "gian").refused("Did you mean 'gain'")


def test_single_done_column_states_its_convention_and_shows_the_first_transitions(cli):
    log = "obs,action,reward,done\n1,0.5,7,0\n2,0.25,8,1\n3,0.75,9,1"
    said = imported(cli, log).ok().err
    assert "'done' is read as a termination" in said
    assert "[1], action [0.5] -> reward 7, next [2]\n  [2], action [0.25] -> reward 8, next [2], terminated" in said
    imported(cli, log, "--time-limit", 2).ok()
    assert (column("observation"), column("next/terminated")) == ([1, 3], [0, 1])


def test_huge_and_missing_cells_are_each_named_by_line_and_column(cli):
    log = LOG.replace("-4.5", "1e30").replace("a,2,2.5", "a,2,NaN")
    imported(cli, log).refused("line 4, column 'obs_0' is empty or NaN", "line 5, column 'obs_1' holds 1e+30")

    imported(cli, log, "--drop-invalid").ok()

    assert column("action") == pytest.approx([0.1, 0.4])
    for said in (cli("info", NAME).out, cli("train", "iql", "--dataset", NAME, *SMALL, "steps=1").err):
        assert "NaN or infinite" in said and "wildly scaled features: obs_1" in said


def test_set_points_are_not_classes_and_the_policy_answers_in_their_units(cli):
    levels = np.random.default_rng(0).uniform(0, 1, 500)
    frame = pd.DataFrame({"obs": levels, "action": (100 * levels).round().astype(int), "reward": 0, "done": 1})
    assert "is read as continuous" in imported(cli, frame.to_csv()).ok().err

    cli("train", "iql", "--dataset", NAME, *SMALL, "steps=600", "actor_learning_rate=0.01", "--out", "run").ok()

    actions = read_policy(Path("run/policies/last.safetensors"))[0](torch.tensor([[0.2], [0.7]]))
    assert actions.flatten().tolist() == pytest.approx([20, 70], abs=4)


def test_log_that_never_terminates_is_one_truncated_episode_with_a_note(cli):
    facts = imported(cli, "obs,action,reward,terminated\n1,.5,1,0\n2,.6,1,0\n3,.7,1,0").json()
    assert [facts[key] for key in ("episodes", "steps", "transitions")] == [1, 3, 2]
    assert "stored as truncated" in facts["notes"][0] and "last transition is dropped" in facts["notes"][1]


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y", "%d %b %Y"])
def test_dates_put_rows_in_order_unless_they_are_ambiguous(cli, form):
    def log(*days):
        times = pd.to_datetime([f"2024-{day}" for day in days]).strftime(form)
        return "ep,timestamp,obs,action,reward\n" + "".join(f"0,{t},{n},.5,1\n" for n, t in enumerate(times))

    imported(cli, log("04-01", "03-14", "05-02")).ok()
    assert column("observation") == [1, 0]
    if "/" in form:
        imported(cli, log("04-01", "03-02")).refused("the day or the month first")


def test_rows_are_never_sorted_silently_or_by_a_doubtful_column(cli):
    log = "ep,T,obs,action,reward\n0,21.5,1,.5,1\n0,20.25,2,.5,1\n0,22.5,3,.5,1"
    imported(cli, log).refused("'T' is out of order", "--time none")
    assert "sorted by 'T'" in imported(cli, log, "--time", "T").ok().err
    assert column("observation") == [2, 1]

    assert "keep the file's order" in imported(cli, log.replace("T", "time").replace("20.25", "21.5")).ok().err
    assert column("observation") == [1, 2]


def test_no_transition_crosses_missing_rows(cli):
    log = "ep,t,obs,action,reward\n" + "".join(f"0,{t},{t},.5,1\n" for t in (0, 1, 2, 5, 6, 7))
    assert "step counter jumps" in imported(cli, log).ok().err
    assert (column("observation"), column("next/observation")) == ([0, 1, 5, 6], [1, 2, 6, 7])
    assert "split at 1 gaps" in cli("export-dataset", NAME).ok().err
    assert fetch(f"{NAME}-v0").array("steps/next/observation")[:, 0].tolist() == [1, 2, 6, 7]


@given(labels=st.lists(st.integers(0, 4), min_size=1, max_size=30), chunk=st.integers(1, 7), data=st.data())
def test_interleaved_rows_are_put_in_order_whatever_the_chunk_size(monkeypatch, labels, chunk, data):
    monkeypatch.setattr(table, "CHUNK_ROWS", chunk)
    rows, name = np.arange(len(labels), dtype=float), f"lab/n{next(NUMBERS)}"
    ends = np.array(data.draw(st.lists(st.booleans(), min_size=len(rows), max_size=len(rows))))
    order = [row for label in dict.fromkeys(labels) for row in range(len(rows)) if labels[row] == label]
    last = [row == max(r for r in order if labels[r] == labels[row]) for row in order]

    offline_rl.import_arrays(
        name,
        observations=rows,
        next_observations=-rows,
        actions=rows + 0.5,
        rewards=rows,
        terminations=ends,
        episode_ids=labels,
    )

    store = fetch(name)
    assert (
        store.array("steps/observation")[:, 0].tolist()
        == order
        == (-store.array("steps/next/observation")[:, 0]).tolist()
    )
    assert store.array("steps/next/done")[:, 0].tolist() == (ends[order] | last).tolist()


OBSERVATIONS = np.arange(14, dtype=np.float32).reshape(7, 2)
ACTIONS, REWARDS = np.linspace(-0.5, 0.5, 7, dtype=np.float32)[:, None], np.arange(7, dtype=np.float32)
TERMINALS, TIMEOUTS = np.arange(7) == 2, np.arange(7) == 6
FLAT = {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": REWARDS, "terminals": TERMINALS}


def d3rlpy_2():
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 2, "version": "2.1"}
    for n, rows in enumerate([slice(3), slice(3, 7)]):
        arrays |= {
            f"observations_{n}": OBSERVATIONS[rows],
            f"actions_{n}": ACTIONS[rows],
            f"rewards_{n}": REWARDS[rows, None],
            f"terminated_{n}": n == 0,
        }
    return write_hdf5("file", arrays)


def npz(**arrays):
    np.savez_compressed("file.npz", **arrays)
    return Path("file.npz")


def frame():
    return pd.DataFrame(
        {
            "obs": list(OBSERVATIONS),
            "act": ACTIONS[:, 0],
            "r": REWARDS,
            "done": TERMINALS | TIMEOUTS,
            "truncated": TIMEOUTS,
        }
    )


WRITERS = {
    "D4RL": lambda: write_hdf5("file", FLAT | {"timeouts": TIMEOUTS, "metadata/policy/weight": np.ones((3, 3))}),
    "d3rlpy 1": lambda: write_hdf5(
        "file", FLAT | {"episode_terminals": 1.0 * (TERMINALS | TIMEOUTS), "discrete_action": False}
    ),
    "d3rlpy 2": d3rlpy_2,
    "NPZ": lambda: npz(
        **FLAT | {"observations": np.asfortranarray(OBSERVATIONS)},
        episode_starts=np.isin(np.arange(7), [0, 3]),
        extra=np.array([{}]),
    ),
    "Parquet": lambda: frame().to_parquet("file", row_group_size=2) or Path("file"),
    "CSV of arrays": lambda: frame().to_csv("file") or Path("file"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_same_store_as_arrays(cli, form):
    expected = offline_rl.import_arrays(
        "lab/arrays",
        observations=OBSERVATIONS,
        actions=ACTIONS,
        rewards=REWARDS,
        terminations=TERMINALS,
        truncations=TIMEOUTS,
    )
    assert imported(cli, WRITERS[form]()).json()["fingerprint"] == expected["fingerprint"]
    assert (column("next/reward"), expected["reward_sum"]) == ([0, 1, 2, 3, 4, 5], 21)


def test_robomimic_keeps_its_keys_its_images_and_its_episodes(cli):
    arrays = {}
    for n in (2, 10):
        demo = {"actions": ACTIONS, "rewards": REWARDS + n, "dones": np.arange(7) > 4, "states": OBSERVATIONS}
        for root, shift in (("obs", 0), ("next_obs", 1)):
            demo |= {
                f"{root}/eef_pos": OBSERVATIONS + shift,
                f"{root}/camera": np.full((7, 4, 4, 3), n + shift, np.uint8),
            }
        arrays |= {f"data/demo_{n}/{key}": values for key, values in demo.items()}

    assert imported(cli, write_hdf5("demo.hdf5", arrays)).json()["episodes"] == 2

    steps = offline_rl.load(NAME)[:]
    assert steps["next", "observation", "camera"].dtype == torch.uint8
    assert steps["next", "observation", "camera"][::7, 0, 0, 0].tolist() == [3, 11]
    assert steps["observation", "eef_pos"][:7].tolist() == OBSERVATIONS.tolist()
    imported(cli, write_hdf5("raw.hdf5", {"data/demo_1/states": OBSERVATIONS})).refused("no obs and no rewards")


def test_d4rl_file_with_irregular_timeouts_and_no_terminals(cli):
    arrays = FLAT | {"terminals": np.zeros(7), "timeouts": np.isin(np.arange(7), [1, 6]), "infos/qpos": OBSERVATIONS}
    imported(cli, write_hdf5("log.hdf5", arrays), "--infos").ok()

    facts = cli("info", NAME, "--json").json()
    assert (facts["lengths"]["min"], facts["lengths"]["max"], facts["reference"]) == (2, 5, None)
    assert "nothing terminates" in cli("info", NAME).out
    assert column("info/qpos") == column("observation")


def test_d4rl_references_apply_to_d4rl_files_alone(cli):
    arrays = FLAT | {"observations": np.tile(OBSERVATIONS, 6)[:, :11], "actions": np.tile(ACTIONS, 3)}
    path = write_hdf5("hopper_medium_replay-v2.hdf5", arrays)
    cli("import", path, "--name", "hopper-medium-replay-v2").ok()
    cli("train", "iql", "--dataset", "hopper-medium-replay-v2", *SMALL, "steps=1", "--out", "run").ok()

    reference = cli("eval", "run", "--json").json()["reference"]
    assert reference == {"low": -20.272305, "high": 3234.3, "name": "D4RL's reference scores for hopper"}
    imported(cli, path, "--d4rl", "none").ok()
    assert fetch(NAME).manifest.reference is None
    imported(cli, path, "--d4rl", "walker2d-medium-v2").refused("shape (11,)")


def test_pickles_links_and_uneven_arrays_are_refused(cli):
    imported(cli, npz(**FLAT | {"actions": np.array([{}] * 7)})).refused("'actions' holds pickled objects")
    imported(cli, npz(**FLAT | {"actions": ACTIONS[:6]})).refused("differ in length", "actions 6")
    imported(cli, write_hdf5("a.h5", FLAT | {"actions": h5py.ExternalLink("other.h5", "x")})).refused("not followed")
    imported(cli, npz(**FLAT).read_bytes()[:300]).refused("cut short")


def test_own_data_is_never_replaced_by_accident_or_given_an_official_name(cli):
    fingerprint = imported(cli, LOG).json()["fingerprint"]
    cli("import", "log.csv", "--name", NAME).refused("already a store", "--force")
    cli("import", "log.csv", "--name", "mujoco/hopper/expert-v0").refused("kept for published")
    cli("fetch", NAME, "--force").refused("your own data")
    cli("remove", NAME).refused("only copy", "--yes")
    imported(cli, LOG[:-13]).refused("line 6")
    assert fetch(NAME).manifest.fingerprint == fingerprint


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_arrays_of_images_stay_images(dtype):
    frames = np.random.default_rng(0).integers(0, 2, (6, 4, 4, 2)).astype(dtype)
    steps = {"actions": np.arange(6) % 2, "rewards": np.arange(6.0), "episode_ids": np.zeros(6, int)}
    offline_rl.import_arrays(NAME, observations=frames, **steps)
    assert fetch(NAME).manifest.observations[0].kind == "image"
    np.testing.assert_array_equal(offline_rl.load(NAME)[:]["next", "observation"], frames[1:])
