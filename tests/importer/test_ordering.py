"""Clocks, gaps, and rows that are out of order."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl._importer.readers import table
from tests.support.logs import (
    LOGS,
    NAME,
    column,
    counts,
    faults,
    imported,
    moves,
    series,
    stored,
)

NUMBERS = itertools.count()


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
    assert column("observation") == [0, 1, 5, 6]
    assert column("next/observation") == [1, 2, 6, 7]
    assert "split at 1 gaps" in cli("export-dataset", NAME).ok().err
    assert stored(offline_rl.fetch(f"{NAME}-v0").dataset_id).array("steps/next/observation")[:, 0].tolist() == [
        1,
        2,
        6,
        7,
    ]


@given(labels=st.lists(st.integers(0, 4), min_size=1, max_size=30), chunk=st.integers(1, 7), data=st.data())
def test_interleaved_rows_are_put_in_order_whatever_the_chunk_size(monkeypatch, labels, chunk, data):
    monkeypatch.setattr(table, "CHUNK_ROWS", chunk)
    rows = np.arange(len(labels), dtype=float)
    name = f"lab/n{next(NUMBERS)}"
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

    store = stored(name)
    assert (
        store.array("steps/observation")[:, 0].tolist()
        == order
        == (-store.array("steps/next/observation")[:, 0]).tolist()
    )
    assert store.array("steps/next/done")[:, 0].tolist() == (ends[order] | last).tolist()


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


def test_long_pause_of_an_irregular_clock_is_a_fault(cli):
    minutes = np.cumsum([0, *np.random.default_rng(0).integers(10, 60, 30), 400, 20, 99_000, 30])
    log = series(pd.to_datetime(minutes, unit="m"))
    imported(cli, log).refused("says where episodes end")
    assert "after line 32 (6.667 h): a long pause" in faults(imported(cli, log, "--episode", "none"))
    assert (30, 31) in moves()
    assert (32, 33) not in moves()
    assert counts(imported(cli, log, "--episode", "none", "--max-gap", "2h")) == (3, 32)


def test_slower_rate_of_logging_loses_nothing(cli):
    result = imported(cli, series(pd.to_datetime(np.cumsum([5] * 20 + [15] * 6), unit="m")))
    assert counts(result) == (1, 25)
    assert "a long pause" in faults(result)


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
def test_time_of_day_is_joined_to_its_date(cli, form):
    times = pd.date_range("2025-03-01 20:00", periods=9, freq="4h")
    log = series(times.strftime("%H:%M"), Date=times.strftime(form)).replace("timestamp", "Time")
    assert counts(imported(cli, log)) == (1, 8)


def test_rows_logged_twice_count_once(cli):
    header, *rows = series(pd.date_range("2025-01-01", periods=9, freq="h")).splitlines()
    assert "repeats the row before it" in imported(cli, "\n".join([header, *rows[:6], *rows[3:]])).ok().err
    assert moves() == [(n, n + 1) for n in range(8)]
