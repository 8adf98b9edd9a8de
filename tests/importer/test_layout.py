"""Every stored transition really happened, whatever convention the log was written in."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offline_rl import OfflineRLError, import_log
from offline_rl._importer.readers import csv, table
from tests.support.logs import (
    LOGS,
    as_logged,
    column,
    counts,
    faults,
    imported,
    moves,
    series,
    stored,
)

DISCRETE = "--action-type", "discrete"
THREE_OF_FOUR = [(start + n, start + n + 1) for start in (0, 10, 20) for n in range(4)]
NUMBERS = itertools.count()


def test_log_that_never_terminates_is_one_truncated_episode_with_a_note(cli):
    facts = imported(cli, "obs,action,reward,terminated\n1,.5,1,0\n2,.6,1,0\n3,.7,1,0").json()
    assert [facts[key] for key in ("episodes", "steps", "transitions")] == [1, 3, 2]
    assert "stored as truncated" in facts["notes"][0]
    assert "last transition is dropped" in facts["notes"][1]


def test_outcome_on_the_last_row_can_be_terminal(cli):
    flags = "--episode", "patient", *DISCRETE
    assert "last rows hold 100% of the reward" in faults(imported(cli, LOGS / "last-reward.csv", *flags))
    assert not faults(imported(cli, LOGS / "last-reward.csv", *flags, "--ends", "terminal"))
    assert column("next/reward") == pytest.approx([-0.01, -0.02, 100, -0.02, -100])
    assert column("next/terminated") == [0, 0, 1, 0, 1]


def test_one_row_for_each_label_makes_one_step_episodes(cli):
    assert counts(imported(cli, LOGS / "onestep.csv", "--episode", "customer", *DISCRETE)) == (3, 3)
    assert column("next/terminated") == [1, 1, 1]
    assert counts(imported(cli, LOGS / "onestep.csv", "--row-layout", "one-step", *DISCRETE)) == (3, 3)


@pytest.mark.parametrize("name", ["unflagged-resets.csv", "s-a-r-sp.csv", "autoreset-row.csv"])
def test_next_observations_show_resets(cli, name):
    result = imported(cli, LOGS / name, "--action-type", "continuous")
    assert counts(result) == (3, 12)
    assert result.json()["reward_sum"] == 12
    assert moves() == THREE_OF_FOUR


def test_reset_rows_without_next_observations_are_suspected(cli):
    log = pd.read_csv(LOGS / "autoreset-row.csv").drop(columns="next_obs").to_csv(index=False)
    assert "--row-layout autoreset" in faults(imported(cli, log))
    imported(cli, log, "--row-layout", "autoreset").ok()
    assert moves() == [*THREE_OF_FOUR[:-1], (23, 23)]


def test_jumps_that_no_flag_marks_are_named(cli):
    said = faults(imported(cli, LOGS / "flags-out-of-step.hdf5"))
    assert said.startswith("row 49, row 99, row 149, row 199, row 249: the observation jumps")
    assert not faults(imported(cli, LOGS / "flags-out-of-step.hdf5", "--split-at-jumps"))
    assert all(after - before == pytest.approx(0.1, abs=0.01) for before, after in moves())


def test_resets_of_a_real_cartpole_are_found_without_flags(cli):
    environment = gym.make("CartPole-v1")
    rng = np.random.default_rng(0)
    rows = []
    resets = set()
    for seed in range(40):
        observation = environment.reset(seed=seed)[0]
        ended = False
        while not ended:
            action = int(rng.integers(2))
            rows.append([*observation, action])
            observation, _, ended, *_ = environment.step(action)
        resets.add(len(rows))
    log = pd.DataFrame(rows, columns=["s0", "s1", "s2", "s3", "action"]).to_csv()

    imported(cli, log, *DISCRETE, "--reward", "none", "--split-at-jumps").ok()

    found = set(stored().array("episodes/steps").cumsum().tolist())
    assert found <= resets
    assert len(found) >= 38


def test_fast_swing_is_no_jump(cli):
    swing = np.concatenate([np.cos(np.linspace(0, np.pi, 8)), -1 + 1e-3 * np.sin(np.arange(90))])
    log = pd.DataFrame({"ep": np.repeat([0, 1], 98), "obs": np.tile(swing, 2), "action": np.arange(196) / 9, "r": 1})
    assert "jumps" not in faults(imported(cli, log.to_csv()))


def test_runs_of_goal_flags_end_no_episode(cli):
    result = imported(cli, LOGS / "goal-flag-runs.hdf5")
    assert stored().array("episodes/return").tolist() == [10] * 4
    assert sum(column("next/terminated")) == 40
    assert not faults(result)
    assert counts(imported(cli, LOGS / "goal-flag-runs.hdf5", "--row-layout", "standard"))[0] == 40


@pytest.mark.parametrize("name", ["arrival-rows.npz", "arrival-rows-nan.npz"])
def test_rows_that_hold_what_led_to_them_can_be_aligned(cli, name):
    assert "--row-layout arrival" in imported(cli, LOGS / name).err
    assert counts(imported(cli, LOGS / name, "--row-layout", "arrival")) == (2, 6)
    steps = np.subtract(column("next/observation"), column("observation"))
    assert column("action") == steps.tolist()
    assert column("next/reward") == (10 * steps).tolist()


def test_final_row_without_an_action_is_the_last_observation(cli):
    assert counts(imported(cli, LOGS / "final-row-without-action.csv", *DISCRETE)) == (2, 6)
    assert moves()[2] == (2.5, 3.5)
    assert not any(column("next/terminated"))

    log = "ep,t,obs,action,reward\n0,0,0,.5,-1\n0,1,1,.6,-1\n0,,2,,\n1,0,5,.7,-1\n1,,6,,9"
    imported(cli, log, "--ends", "terminal", "--time-limit", 2).ok()
    assert column("next/terminated") == [0, 0, 1]
    assert column("next/reward") == [-1, -1, 8]


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        (("--time-limit", 96), [96, 96, 7]),
        (("--cut", 150), [150, 49]),
        (("--cut", "day"), [48, 96, 55]),
        (("--cut", "week"), [144, 55]),
    ],
)
def test_long_series_is_cut_without_losing_a_transition(cli, flags, lengths):
    imported(cli, series(pd.date_range("2025-01-04 12:00", periods=200, freq="15min")), *flags).ok()
    assert stored().array("episodes/length").tolist() == lengths
    assert moves() == [(n, n + 1) for n in range(199)]
    assert not any(column("next/terminated"))


def written(episodes, layout, has_next):
    """Rows for (steps, terminates) episodes, and the transitions that happened. No two observations are alike."""
    rows = []
    happened = set()
    for number, (steps, terminates) in enumerate(episodes):
        for step in range(steps + (layout != "standard")):
            seen = 100.0 * number + step
            is_flagged = step == (steps if layout == "arrival" else steps - 1)
            row = {"episode": f"e{number}", "step": step, "obs": seen, "action": seen + 0.25, "reward": seen + 0.5}
            row |= {"terminated": int(is_flagged and terminates), "truncated": int(is_flagged and not terminates)}
            if step < steps:
                happened.add((seen, seen + 0.25, seen + 0.5, seen + 1, step == steps - 1 and terminates))
            if layout == "arrival":
                row |= {"action": seen - 0.75, "reward": seen - 0.5} if step else {"action": 0.0, "reward": 0.0}
            elif step == steps:
                row |= {"action": 0.125, "reward": 0.0} if layout == "autoreset" else {"action": None, "reward": None}
            if has_next:
                row["next_obs"] = seen + 1 if step < steps else 100.0 * number + 100
            rows.append(row)
    return pd.DataFrame(rows).assign(timestamp=pd.date_range("2025-01-06", periods=len(rows), freq="15min")), happened


@pytest.mark.slow
@settings(max_examples=120)
@given(
    episodes=st.lists(st.tuples(st.integers(5, 12), st.booleans()), min_size=2, max_size=5),
    layout=st.sampled_from(["standard", "final row", "arrival", "autoreset"]),
    has_next=st.booleans(),
    has_labels=st.booleans(),
    time=st.sampled_from(["step", "timestamp"]),
    order=st.sampled_from(["as logged", "newest first", "shuffled"]),
    lost=st.integers(0, 2),
    files=st.integers(1, 2),
    chunk=st.sampled_from([3, 7, 100]),
    seed=st.integers(0, 99),
)
def test_known_episodes_come_back_or_are_refused(
    monkeypatch, episodes, layout, has_next, has_labels, time, order, lost, files, chunk, seed
):
    monkeypatch.setattr(table, "CHUNK_ROWS", chunk)
    monkeypatch.setattr(csv, "BLOCK_CHARACTERS", 40 * chunk)
    rng = np.random.default_rng(seed)
    name = f"lab/n{next(NUMBERS)}"
    has_next = has_next and layout != "arrival"
    frame, happened = written(episodes, layout, has_next)
    inner = frame.index[frame["step"].isin([2, 3])]
    gone = frame.loc[rng.choice(inner, lost, replace=False)]
    frame = frame.drop(gone.index).drop(columns=[*{"step", "timestamp"} - {time}, *["episode"] * (not has_labels)])
    frame = {"as logged": frame, "newest first": frame[::-1], "shuffled": frame.sample(frac=1, random_state=seed)}[
        order
    ]
    paths = [Path(f"part{n}.csv") for n in range(files)]
    for path, rows in zip(paths, np.array_split(np.arange(len(frame)), files), strict=True):
        frame.iloc[rows].to_csv(path, index=False)
    needs_flag = layout == "arrival" or (layout == "autoreset" and not has_next)

    try:
        store = stored(import_log(name, paths, row_layout=layout if needs_flag else None).dataset_id)
    except OfflineRLError:
        assert order != "as logged" and time == "step" and not has_labels, "its order could have been known"
        return

    rewards, terminated = (store.array(f"steps/next/{key}")[:, 0].tolist() for key in ("reward", "terminated"))
    before, actions, after = (
        [row[0] for row in as_logged(root, name)] for root in ("observation", "action", "next/observation")
    )
    # A termination's next observation is never used, so its own may stand in.
    after = [b + 1 if end and a == b else a for b, a, end in zip(before, after, terminated, strict=True)]
    found = list(zip(before, actions, rewards, after, terminated, strict=True))
    assert len(set(found)) == len(found)
    assert set(found) <= happened
    unknowable = {
        one
        for one in happened
        if one[0] in gone["obs"].values
        or (not has_next and one[3] in gone["obs"].values)
        or (not has_next and layout == "standard" and not one[4] and one[3] not in frame["obs"].values)
    }
    assert set(found) == happened - unknowable
