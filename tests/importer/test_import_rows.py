"""Every stored transition really happened, whatever convention the log was written in."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offline_rl import OfflineRLError
from offline_rl._importer.importing import import_log
from offline_rl._importer.readers import csv as delimited
from offline_rl._importer.readers import table
from tests.support.logs import LOGS, as_logged, column, counts, faults, imported, moves, stored

DISCRETE = "--action-type", "discrete"
THREE_OF_FOUR = [(start + n, start + n + 1) for start in (0, 10, 20) for n in range(4)]
NUMBERS = itertools.count()


def series(times, **columns):
    steps = np.arange(len(times))
    return pd.DataFrame({"timestamp": times, "obs": steps, "action": steps / 7, "reward": 1.0} | columns).to_csv(
        index=False
    )


def test_no_transition_crosses_a_gap_in_the_clock(cli):
    result = imported(cli, LOGS / "gap.csv")
    assert moves() == [(20, 20.1), (5, 5.1), (5.1, 5.2), (5.2, 5.3)]
    assert "after line 3 (59.49 d): a gap" in result.err
    assert counts(imported(cli, LOGS / "gap.csv", "--max-gap", "none")) == (1, 5)
    imported(cli, LOGS / "gap.csv", "--max-gap", "3").refused("Give it a unit")
    imported(cli, LOGS / "gap.csv", "--ends", "terminal").ok()
    assert column("next/terminated") == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(("name", "unit"), [("Zeitpunkt", "m"), ("", "m"), ("sim_time", None)])
def test_clock_under_another_name_is_known_by_its_values(cli, name, unit):
    times = np.array([0, 5, 10, 15, 90, 95])
    imported(cli, series(pd.to_datetime(times, unit=unit) if unit else times).replace("timestamp", name)).ok()
    assert moves() == [(0, 1), (1, 2), (2, 3), (4, 5)]


def test_irregular_clock_gets_a_warning_and_a_slower_rate_loses_nothing(cli):
    minutes = np.cumsum([0, *np.random.default_rng(0).integers(10, 60, 30), 400, 20, 99_000, 30])
    log = series(pd.to_datetime(minutes, unit="m"))
    imported(cli, log).refused("says where episodes end")
    result = imported(cli, log, "--episode", "none")
    assert "after line 32 (6.667 h): a long pause" in faults(result)
    assert (30, 31) in moves() and (32, 33) not in moves()
    assert counts(imported(cli, log, "--episode", "none", "--max-gap", "2h")) == (3, 32)

    result = imported(cli, series(pd.to_datetime(np.cumsum([5] * 20 + [15] * 6), unit="m")))
    assert counts(result) == (1, 25) and "a long pause" in faults(result)


def test_time_may_be_an_observation_too(cli):
    assert counts(imported(cli, LOGS / "t-in-obs.csv", "--episode", "id", "--observation", "t,bp")) == (2, 6)
    assert column("observation") == [[0, 60], [1, 61], [2, 62], [0, 70], [1, 71], [2, 72]]

    imported(cli, "ep,T,action,reward\n0,21.5,.5,1\n0,20.25,.5,1\n0,22.5,.5,1", "--observation", "T").ok()
    assert column("observation") == [21.5, 20.25]


def test_rows_out_of_order_are_sorted_or_asked_about(cli):
    imported(cli, LOGS / "unsorted-day.csv", "--episode", "patient").refused("'day' looks like the time", "--time day")
    imported(cli, LOGS / "unsorted-day.csv", "--episode", "patient", "--time", "day").ok()
    assert moves() == [(60, 61), (61, 62)]
    assert "sorted by 'timestamp'" in imported(cli, LOGS / "newest-first.csv").ok().err
    assert moves() == [(1, 2), (2, 3), (3, 4)]


def test_date_that_may_not_be_the_rows_time_never_sorts_them_unasked(cli):
    log = series(["2025-03-01", "2025-01-01", "2025-02-01"], ep=0).replace("timestamp", "due_date")
    imported(cli, log).refused("'due_date' looks like the time", "--time none")


def test_series_that_overlap_in_time_are_never_dealt_together(cli):
    one = pd.date_range("2025-01-01", periods=12, freq="h")
    log = series(one.append(one[2:] + pd.Timedelta("30min")), machine=["a"] * 12 + ["b"] * 10)
    imported(cli, log).refused("overlap", "--episode")
    assert counts(imported(cli, log, "--episode", "machine")) == (2, 20)
    imported(cli, series(one.repeat(2))).refused("different series")


def test_clock_that_is_set_back_keeps_the_files_order(cli):
    assert "clock change" in imported(cli, LOGS / "dst.csv").ok().err
    assert moves() == [(1, 2), (2, 3), (3, 4), (4, 5), (5, 6)]
    header, *rows = (LOGS / "dst.csv").read_text().splitlines()
    imported(cli, "\n".join([header, *rows[::-1]])).refused("clock change", "UTC")

    assert "passes midnight" in imported(cli, series(["23:00", "23:30", "00:00", "00:30"], ep=1)).ok().err
    assert moves() == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%Y"])
def test_date_and_time_columns_are_joined_and_midnight_is_no_gap(cli, form):
    times = pd.date_range("2025-03-01 20:00", periods=9, freq="4h")
    log = series(times.strftime("%H:%M"), Date=times.strftime(form)).replace("timestamp", "Time")
    assert counts(imported(cli, log)) == (1, 8)


def test_outcome_on_the_last_row_is_warned_of_and_can_be_terminal(cli):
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
    assert (counts(result), result.json()["reward_sum"], moves()) == ((3, 12), 12, THREE_OF_FOUR)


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
    environment, rng, rows, resets = gym.make("CartPole-v1"), np.random.default_rng(0), [], set()
    for seed in range(40):
        observation, ended = environment.reset(seed=seed)[0], False
        while not ended:
            rows.append([*observation, action := int(rng.integers(2))])
            observation, _, ended, *_ = environment.step(action)
        resets.add(len(rows))
    log = pd.DataFrame(rows, columns=["s0", "s1", "s2", "s3", "action"]).to_csv()

    imported(cli, log, *DISCRETE, "--reward", "none", "--split-at-jumps").ok()

    found = set(stored().array("episodes/steps").cumsum().tolist())
    assert found <= resets and len(found) >= 38


def test_fast_swing_is_no_jump(cli):
    swing = np.concatenate([np.cos(np.linspace(0, np.pi, 8)), -1 + 1e-3 * np.sin(np.arange(90))])
    log = pd.DataFrame({"ep": np.repeat([0, 1], 98), "obs": np.tile(swing, 2), "action": np.arange(196) / 9, "r": 1})
    assert "jumps" not in faults(imported(cli, log.to_csv()))


def test_runs_of_goal_flags_end_no_episode(cli):
    result = imported(cli, LOGS / "goal-flag-runs.hdf5")
    assert stored().array("episodes/return").tolist() == [10] * 4
    assert sum(column("next/terminated")) == 40 and not faults(result)
    assert counts(imported(cli, LOGS / "goal-flag-runs.hdf5", "--row-layout", "standard"))[0] == 40


@pytest.mark.parametrize("name", ["arrival-rows.npz", "arrival-rows-nan.npz"])
def test_rows_that_hold_what_led_to_them_are_suspected_and_can_be_aligned(cli, name):
    assert "--row-layout arrival" in imported(cli, LOGS / name).err
    assert counts(imported(cli, LOGS / name, "--row-layout", "arrival")) == (2, 6)
    steps = np.subtract(column("next/observation"), column("observation"))
    assert column("action") == steps.tolist() and column("next/reward") == (10 * steps).tolist()


def test_final_row_without_an_action_is_the_last_observation(cli):
    assert counts(imported(cli, LOGS / "final-row-without-action.csv", *DISCRETE)) == (2, 6)
    assert moves()[2] == (2.5, 3.5) and not any(column("next/terminated"))

    log = "ep,t,obs,action,reward\n0,0,0,.5,-1\n0,1,1,.6,-1\n0,,2,,\n1,0,5,.7,-1\n1,,6,,9"
    imported(cli, log, "--ends", "terminal", "--time-limit", 2).ok()
    assert (column("next/terminated"), column("next/reward")) == ([0, 0, 1], [-1, -1, 8])


def test_imitation_rllib_and_ogbench_arrays(cli):
    assert counts(imported(cli, LOGS / "one-more-observation.npz")) == (3, 12)
    seen = np.load(LOGS / "one-more-observation.npz")["obs"].astype(np.float32).reshape(3, 5, 2)
    assert column("next/observation") == seen[:, 1:].reshape(12, 2).tolist()

    assert counts(imported(cli, LOGS / "rllib-columns.parquet")) == (3, 12)
    assert sum(column("next/terminated")) == 1
    imported(cli, LOGS / "masks.npz").ok()
    assert (sum(column("next/terminated")), sum(column("next/truncated"))) == (2, 3)

    raw = np.load(LOGS / "masks.npz")
    np.savez("raw.npz", **{key: raw[key] for key in ("observations", "actions", "terminals")})
    assert counts(imported(cli, Path("raw.npz"))) == (3, 27)
    assert not any(column("next/terminated")) and not stored().manifest.has_rewards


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
    assert moves() == [(n, n + 1) for n in range(199)] and not any(column("next/terminated"))


def test_rows_logged_twice_count_once(cli):
    header, *rows = series(pd.date_range("2025-01-01", periods=9, freq="h")).splitlines()
    assert "repeats the row before it" in imported(cli, "\n".join([header, *rows[:6], *rows[3:]])).ok().err
    assert moves() == [(n, n + 1) for n in range(8)]


def written(episodes, layout, has_next):
    """Rows for (steps, terminates) episodes, and the transitions that happened. No two observations are alike."""
    rows, happened, clock = [], set(), 0
    for number, (steps, terminates) in enumerate(episodes):
        for t in range(steps + 1):
            seen, last = 100.0 * number + t, t == steps - 1
            flags = {"terminated": int(last and terminates), "truncated": int(last and not terminates)}
            step = {"action": seen + 0.25, "reward": seen + 0.5, **flags}
            if t < steps:
                happened.add((seen, seen + 0.25, seen + 0.5, seen + 1, bool(last and terminates)))
            elif layout == "standard":
                continue
            elif layout == "autoreset":
                step = {"action": 0.125, "reward": 0.0, "terminated": 0, "truncated": 0}
            else:
                step = {"action": None, "reward": None, "terminated": 0, "truncated": 0}
            if layout == "arrival":
                ended = {"terminated": int(t == steps and terminates), "truncated": int(t == steps and not terminates)}
                step = {"action": seen - 0.75 if t else 0.0, "reward": seen - 0.5 if t else 0.0, **ended}
            following = {"next_obs": seen + 1 if t < steps else 100.0 * number + 100} if has_next else {}
            moment = pd.Timestamp("2025-01-06") + pd.Timedelta(minutes=15 * (clock := clock + 1))
            rows.append({"episode": f"e{number}", "step": t, "timestamp": moment, "obs": seen, **step, **following})
    return pd.DataFrame(rows), happened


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
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 40 * chunk)
    rng, name, has_next = np.random.default_rng(seed), f"lab/n{next(NUMBERS)}", has_next and layout != "arrival"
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
        store = import_log(name, paths, {"row_layout": layout} if needs_flag else {}, force=False)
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
    assert len(set(found)) == len(found) and set(found) <= happened
    unknowable = {
        one
        for one in happened
        if one[0] in gone["obs"].values
        or (not has_next and one[3] in gone["obs"].values)
        or (not has_next and layout == "standard" and not one[4] and one[3] not in frame["obs"].values)
    }
    assert set(found) == happened - unknowable
