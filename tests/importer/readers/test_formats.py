"""Arrays, HDF5, Parquet, JSON lines, spreadsheets, and several files at once."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

import offline_rl
from tests.support.commands import SMALL
from tests.support.logs import LOGS, NAME, appended, column, counts, fingerprint, imported, moves, plant, stored

DAYS = sorted((LOGS / "daily").iterdir())
OBSERVATIONS = np.arange(14, dtype=np.float32).reshape(7, 2)
ACTIONS = np.linspace(-0.5, 0.5, 7, dtype=np.float32)[:, None]
REWARDS = np.arange(7, dtype=np.float32)
TERMINALS = np.arange(7) == 2
TIMEOUTS = np.arange(7) == 6
FLAT = {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": REWARDS, "terminals": TERMINALS}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return Path(path)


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
    assert column("next/reward") == [0, 1, 2, 3, 4, 5]
    assert expected["reward_sum"] == 21


def test_robomimic_keeps_its_named_observations(cli):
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


def test_d4rl_file_may_end_episodes_by_irregular_timeouts_alone(cli):
    arrays = FLAT | {"terminals": np.zeros(7), "timeouts": np.isin(np.arange(7), [1, 6]), "infos/qpos": OBSERVATIONS}
    imported(cli, write_hdf5("log.hdf5", arrays), "--infos").ok()

    facts = cli("info", NAME, "--json").json()
    assert facts["lengths"]["min"] == 2
    assert facts["lengths"]["max"] == 5
    assert facts["reference"] is None
    assert "nothing terminates" in cli("info", NAME).out
    assert column("info/qpos") == column("observation")


@pytest.mark.slow
def test_d4rl_references_apply_to_d4rl_files_alone(cli):
    arrays = FLAT | {"observations": np.tile(OBSERVATIONS, 6)[:, :11], "actions": np.tile(ACTIONS, 3)}
    path = write_hdf5("hopper_medium_replay-v2.hdf5", arrays)
    cli("import", path, "--name", "hopper-medium-replay-v2").ok()
    cli("train", "iql", "--dataset", "hopper-medium-replay-v2", *SMALL, "steps=1", "--out", "run").ok()

    reference = cli("eval", "run", "--json").json()["reference"]
    assert reference == {"low": -20.272305, "high": 3234.3, "name": "D4RL's reference scores for hopper"}
    imported(cli, path, "--d4rl", "none").ok()
    assert stored().manifest.reference is None
    imported(cli, path, "--d4rl", "walker2d-medium-v2").refused("shape (11,)")


def test_pickled_array_is_refused(cli):
    imported(cli, npz(**FLAT | {"actions": np.array([{}] * 7)})).refused("'actions' holds pickled objects")


def test_arrays_of_different_lengths_are_refused(cli):
    imported(cli, npz(**FLAT | {"actions": ACTIONS[:6]})).refused("differ in length", "actions 6")


def test_link_to_another_file_is_not_followed(cli):
    imported(cli, write_hdf5("a.h5", FLAT | {"actions": h5py.ExternalLink("other.h5", "x")})).refused("not followed")


def test_archive_that_is_cut_short_is_refused(cli):
    imported(cli, npz(**FLAT).read_bytes()[:300]).refused("cut short")


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_arrays_of_images_stay_images(dtype):
    frames = np.random.default_rng(0).integers(0, 2, (6, 4, 4, 2)).astype(dtype)
    steps = {"actions": np.arange(6) % 2, "rewards": np.arange(6.0), "episode_ids": np.zeros(6, int)}
    offline_rl.import_arrays(NAME, observations=frames, **steps)
    assert stored().manifest.observations[0].kind == "image"
    np.testing.assert_array_equal(offline_rl.load(NAME)[:]["next", "observation"], frames[1:])


def test_imitations_last_observation_is_kept(cli):
    assert counts(imported(cli, LOGS / "one-more-observation.npz")) == (3, 12)
    seen = np.load(LOGS / "one-more-observation.npz")["obs"].astype(np.float32).reshape(3, 5, 2)
    assert column("next/observation") == seen[:, 1:].reshape(12, 2).tolist()


def test_rllibs_column_names_are_known(cli):
    assert counts(imported(cli, LOGS / "rllib-columns.parquet")) == (3, 12)
    assert sum(column("next/terminated")) == 1


def test_zero_in_masks_is_a_termination(cli):
    imported(cli, LOGS / "masks.npz").ok()
    assert sum(column("next/terminated")) == 2
    assert sum(column("next/truncated")) == 3


def test_ogbenchs_terminals_are_no_terminations(cli):
    raw = np.load(LOGS / "masks.npz")
    assert counts(imported(cli, npz(**{key: raw[key] for key in ("observations", "actions", "terminals")}))) == (3, 27)
    assert not any(column("next/terminated"))
    assert not stored().manifest.has_rewards


def test_json_reads_like_parquet(cli):
    expected = fingerprint(imported(cli, LOGS / "rllib-columns.parquet"))
    rows = [json.loads(line) for line in (LOGS / "steps.jsonl").read_text().splitlines()]
    assert fingerprint(imported(cli, LOGS / "steps.jsonl")) == expected
    assert fingerprint(imported(cli, json.dumps(rows, indent=1))) == expected


def test_json_line_that_is_cut_short_is_named(cli):
    imported(cli, (LOGS / "steps.jsonl").read_text()[:-9]).refused("line 12 is not valid JSON")


def test_spreadsheet_reads_like_csv(cli):
    assert fingerprint(imported(cli, LOGS / "log.xlsx")) == fingerprint(imported(cli, DAYS[2]))


def test_unknown_sheet_is_refused_with_the_known_ones(cli):
    imported(cli, LOGS / "log.xlsx", "--sheet", "March").refused("no sheet 'March'", "Sheet1")


@pytest.mark.parametrize("cell", ["BZ1048576", "XFD5000"])
def test_stray_cell_far_from_the_table_is_refused_before_the_sheet_is_loaded(cli, cell):
    book = openpyxl.load_workbook(LOGS / "log.xlsx")
    book.active[cell] = " "
    book.save("stray.xlsx")
    imported(cli, Path("stray.xlsx")).refused("stray cell")


def write_ods(rows, below):
    def cell(value):
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    table = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    empty = '<table:table-row table:number-rows-repeated="1048000"><table:table-cell/></table:table-row>'
    last = f"<table:table-row>{cell(below)}</table:table-row>" if below else ""
    with zipfile.ZipFile("log.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Log">{table}{empty}{last}</table:table>')
    return Path("log.ods")


def test_empty_rows_of_an_opendocument_sheet_matter_only_above_a_stray_cell(cli):
    rows = [["ep", "obs", "action", "reward"], [0, 1, 0.5, 1], [0, 2, 0.6, 1]]
    assert counts(imported(cli, write_ods(rows, below=None))) == (1, 1)
    imported(cli, write_ods(rows, below="x")).refused("row 1,048,004", "stray cell")


def test_several_files_give_the_store_of_one_joined_file(cli):
    whole = pd.concat(map(pd.read_csv, DAYS))
    expected = fingerprint(imported(cli, whole.to_csv(index=False)))
    assert stored().manifest.transitions == 17

    assert fingerprint(imported(cli, LOGS / "daily")) == fingerprint(imported(cli, LOGS / "daily/*.csv")) == expected
    assert fingerprint(imported(cli, DAYS[2], DAYS[0], DAYS[1])) == expected
    frame = whole.set_index(pd.to_datetime(whole.pop("timestamp")).rename(None))[::-1]
    assert offline_rl.import_log("lab/frame", frame)["fingerprint"] == expected
    with pytest.raises(offline_rl.OfflineRLError, match="Did you mean 'observation'"):
        offline_rl.import_log("lab/other", frame, observations="obs_temp")


@pytest.fixture
def runs():
    Path("runs").mkdir()
    for number in (2, 10):
        Path(f"runs/{number}.csv").write_text(f"episode,obs,action,reward\n0,{number},.5,1\n0,{number + 1},.6,1\n")
    return Path("runs")


def test_files_that_each_number_their_episodes_stay_apart(cli, runs):
    imported(cli, runs).ok()
    assert moves() == [(2, 3), (10, 11)]


def test_files_of_a_folder_that_are_not_read_are_named(cli, runs):
    (runs / "notes.md").write_text("Two runs.")
    assert "not read: notes.md" in imported(cli, runs).ok().err


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("1.csv", "episode,obs,action,reward\n0,1,.5,1\n0,2,.6,x\n", "line 3 of 1.csv"),
        ("11.csv", "episode,obs,action,reward\n0,1,.5,1\n0,2,.6,x\n", "line 3 of 11.csv"),
        ("11.csv", "episode,obs,action\n0,1,.5\n", "in 11.csv, it has no column 'reward'"),
    ],
)
def test_fault_in_one_of_several_files_names_it(cli, runs, name, text, words):
    (runs / name).write_text(text)
    imported(cli, runs).refused(words)


def test_each_file_may_be_an_episode(cli):
    plant([3]).drop(columns="episode").to_csv("first.csv", index=False)
    imported(cli, Path("first.csv"), "--episode", "file").ok()
    assert counts(appended(cli, plant([4], seed=1).drop(columns="episode").assign(step=range(3, 7)))) == (2, 5)


def test_labels_that_two_files_share_out_of_order_are_asked_about(cli):
    log = plant([4] * 3).drop(columns="step")
    log[:6].to_csv("earlier.csv", index=False)
    imported(cli, log[6:], "earlier.csv").refused("label in common", "--time")
