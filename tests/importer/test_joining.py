"""Long tables, and files on different clocks."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offline_rl import import_log
from offline_rl._importer import joining
from offline_rl._importer.readers import csv
from tests.support.logs import appended, as_logged, column, counts, faults, fingerprint, imported, moves

NUMBERS = itertools.count()
START = pd.Timestamp("2025-03-01")
ROLES = "--observation", "temp", "--action", "valve", "--reward=-power"


def wide(minutes=6):
    steps = np.arange(minutes)
    times = START + pd.to_timedelta(steps, "min")
    return pd.DataFrame({"time": times, "temp": 20.0 + steps, "valve": 0.5 + steps / 8, "power": 2.0})


def long(minutes=6):
    return wide(minutes).melt("time", var_name="tag")


def test_tags_become_columns(cli):
    result = imported(cli, long(), *ROLES)
    assert counts(result) == (1, 5)
    assert result.json()["reward_sum"] == -12
    assert fingerprint(result) == fingerprint(imported(cli, wide(), *ROLES))


def test_long_table_may_have_any_names_and_decimal_commas(cli):
    text = long().set_axis(["Zeit", "Messstelle", "Wert"], axis=1).to_csv(sep=";", decimal=",", index=False)
    expected = fingerprint(imported(cli, wide(), *ROLES))
    assert fingerprint(imported(cli, text, *ROLES, "--tag", "Messstelle", "--value", "Wert")) == expected
    assert fingerprint(imported(cli, text, *ROLES)) == expected


def as_influxdb(log):
    annotations = "#datatype,string,long,dateTime:RFC3339,double,string\n#group,false,false,false,false,true\n"
    columns = {"": "", "result": "", "table": 0, "_time": log["time"], "_value": log["value"], "_field": log["tag"]}
    return "\n".join(annotations + part.to_csv(index=False) for _, part in pd.DataFrame(columns).groupby("_field"))


def as_wincc(log):
    columns = {"VarName": log["tag"], "TimeString": log["time"], "VarValue": log["value"], "Validity": 1}
    return pd.DataFrame(columns).to_csv(sep=";", decimal=",", index=False) + '"$RT_COUNT$";20;;\n'


def as_home_assistant(log):
    return pd.DataFrame({"entity_id": log["tag"], "state": log["value"], "last_changed": log["time"]})


@pytest.mark.parametrize("export", [as_influxdb, as_wincc, as_home_assistant])
def test_historians_export_is_read_as_it_comes(cli, export):
    assert fingerprint(imported(cli, export(long()), *ROLES)) == fingerprint(imported(cli, wide(), *ROLES))


def test_signals_with_a_time_column_each_are_not_paired_by_row(cli):
    log = wide(9)
    slow = log[::3].reset_index()
    columns = {"temp time": log["time"], "temp": log["temp"], "valve time": slow["time"], "valve": slow["valve"]}
    flags = "--observation", "temp", "--action", "valve", "--reward=-temp", "--missing", "none"
    assert counts(imported(cli, pd.DataFrame(columns), *flags)) == (1, 3)
    assert column("action") == [0.5, 0.875, 1.25]
    assert moves() == [(20, 21), (23, 24), (26, 27)]


def test_tag_may_change_its_letter_case(cli):
    log = long()
    log.loc[3:5, "tag"] = "TEMP "
    assert fingerprint(imported(cli, log, *ROLES, "--hold", "1h")) == fingerprint(imported(cli, wide(), *ROLES))


def test_each_file_may_hold_one_tag(cli):
    Path("tags").mkdir()
    for tag, readings in long().groupby("tag"):
        readings.drop(columns="tag").to_csv(f"tags/{tag}.csv", index=False)
    assert fingerprint(imported(cli, Path("tags"), *ROLES)) == fingerprint(imported(cli, wide(), *ROLES))


@pytest.mark.parametrize("flags", [("--fill-forward", 3), ("--hold", "2min"), ("--step", "1min", "--hold", "3min")])
def test_slower_files_action_is_held(cli, flags):
    wide(9)[["time", "valve"]][::3].to_csv("valve.csv", index=False)
    command = wide(9).drop(columns="valve"), "valve.csv", *ROLES
    imported(cli, *command).refused("'valve' has no reading at 2025-03-01 00:01:00", "--hold")
    assert counts(imported(cli, *command, *flags)) == (1, 8)
    assert column("action") == [0.5] * 3 + [0.875] * 3 + [1.25] * 2


def test_tags_on_their_own_clocks_need_a_step(cli):
    log = long()
    log["time"] -= pd.to_timedelta(log["tag"].map({"temp": 0, "valve": 7, "power": 31}), "s")
    imported(cli, log, *ROLES, "--fill-forward", 2).refused("different times", "--step")
    assert fingerprint(imported(cli, log, *ROLES, "--step", "1min")) == fingerprint(imported(cli, wide(), *ROLES))


def test_bad_reading_is_missing_and_ends_the_hold(cli):
    log = long().assign(quality="Good")
    log.loc[2, ["value", "quality"]] = -1, "Bad"
    imported(cli, log, *ROLES, "--hold", "10min").ok()
    assert moves() == [(20, 21), (23, 24), (24, 25)]


def test_numbered_qualities_are_asked_about(cli):
    log = long().assign(quality=[192, 192, 0] + [192] * 15)
    imported(cli, log, *ROLES).refused("192, 0", "--good-quality")
    assert counts(imported(cli, log, *ROLES, "--good-quality", 192))[1] == 3


def test_words_of_one_tag_are_categories_or_missing_as_in_a_wide_table(cli):
    log = long().astype({"value": object})
    log.loc[log["tag"] == "valve", "value"] = ["open", "shut"] * 3
    log.loc[0, "value"] = "I/O Timeout"
    imported(cli, log, *ROLES).refused("--missing 'I/O Timeout'")
    imported(cli, log, *ROLES, "--missing", "I/O Timeout").ok()
    assert as_logged("action")[:2] == [("shut",), ("open",)]


def test_series_in_one_long_table_are_never_mixed(cli):
    log = pd.concat([long().assign(machine="a"), long().assign(machine="b", value=long()["value"] + 50)])
    imported(cli, log, *ROLES).refused("two values at one time", "--episode")
    assert counts(imported(cli, log, *ROLES, "--episode", "machine")) == (2, 10)
    log["time"] += pd.to_timedelta((log["machine"] == "b") * 1, "s")
    assert "--episode 'machine'" in faults(imported(cli, log, *ROLES, "--step", "1min"))


def test_grown_long_table_is_appended(cli):
    expected = fingerprint(imported(cli, long(12), *ROLES, "--step", "2min"))
    imported(cli, long(6), *ROLES, "--step", "2min").ok()
    assert fingerprint(appended(cli, long(12))) == expected


@pytest.mark.slow
@settings(max_examples=25)
@given(
    seed=st.integers(0, 10_000), machines=st.integers(1, 3), hold=st.sampled_from([10, 25, 600]), shuffled=st.booleans()
)
def test_join_is_pandas_merge_asof(monkeypatch, seed, machines, hold, shuffled):
    monkeypatch.setattr(joining, "BUCKET_READINGS", 64)
    monkeypatch.setattr(csv, "BLOCK_CHARACTERS", 900)
    rng = np.random.default_rng(seed)
    parts = []
    expected = []
    for machine in range(machines):
        grid = pd.DataFrame({"t": np.arange(0, 601, 10)})
        for tag, count in (("obs", 150), ("action", 40), ("reward", 80)):
            times = np.union1d(rng.choice(600, count, replace=False), [600])
            readings = pd.DataFrame({"t": times, tag: rng.normal(size=len(times)).astype(np.float32)})
            parts.append(readings.rename(columns={tag: "value"}).assign(tag=tag, episode=machine))
            grid = pd.merge_asof(grid, readings, on="t", tolerance=hold)
        expected += grid.assign(after=grid["obs"].shift(-1)).dropna()[["obs", "action", "after"]].values.tolist()
    log = pd.concat(parts).drop(columns=["episode"] * (machines == 1))
    (log.sample(frac=1, random_state=seed) if shuffled else log).to_csv("long.csv", index=False)
    name = f"lab/n{next(NUMBERS)}"

    import_log(name, "long.csv", step=10, hold=hold)

    joined = np.hstack([as_logged(root, name) for root in ("observation", "action", "next/observation")])
    assert sorted(joined.tolist()) == sorted(expected)
