"""Rows count once, however a log's exports overlap, and an append gives what one import of them all would."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_rl
from offline_rl import OfflineRLError
from tests.support.logs import LOGS, NAME, appended, as_logged, column, counts, fingerprint, imported, plant, stored

DAYS = sorted((LOGS / "daily").iterdir())
NUMBERS = itertools.count()
FORMS = {
    "labels and steps": ["episode", "step"],
    "labels and dates": ["episode", "timestamp"],
    "labels and flags": ["episode", "step", "terminated"],
    "labels alone": ["episode"],
    "flags and steps": ["step", "terminated"],
    "flags and dates": ["timestamp", "terminated"],
    "flags alone": ["terminated"],
    "a series of dates": ["timestamp"],
    "a series of ticks": ["t"],
}


def log_in_form(form, lengths, seed=0):
    log = plant(lengths, seed)
    log["terminated"] = (log["episode"] != log["episode"].shift(-1)).astype(int)
    log["t"] = log.index
    log["timestamp"] = pd.date_range("2025-01-06", periods=len(log), freq="15min")
    return log[[*FORMS[form], "obs_x", "action", "reward"]]


def episodes_of(name):
    """Each episode's logged values, in an order that does not depend on the store's."""
    store = stored(name)
    keys = ("observation", "action", "next/observation", "next/reward", "next/terminated", "next/truncated")
    steps = np.hstack([store.array(f"steps/{key}") for key in keys])
    episodes = np.split(steps, store.array("episodes/start")[1:])
    totals = zip(store.array("episodes/steps").tolist(), store.array("episodes/return").tolist(), strict=True)
    return sorted(zip((episode.tolist() for episode in episodes), totals, strict=True))


@pytest.fixture
def no_kept_rows(monkeypatch):
    """Stores are made as release 0.1.0 made them, without the log's rows."""
    monkeypatch.setattr("offline_rl._importer.appending.files_to_keep", lambda _: {})


@pytest.mark.slow
@settings(max_examples=80)
@given(form=st.sampled_from(list(FORMS)), in_order=st.booleans(), seed=st.integers(0, 10_000))
def test_exports_appended_in_any_order_give_the_whole_log_or_are_refused(form, in_order, seed):
    rng = np.random.default_rng(seed)
    log = log_in_form(form, rng.integers(3, 8, rng.integers(3, 7)), seed)
    cuts = sorted(rng.choice(np.arange(8, len(log)), min(3, len(log) - 8), replace=False))
    # With no time, nothing but shared rows shows that an export takes up an episode, or which of two came first.
    is_placed = "timestamp" in log or "t" in log or {"episode", "step"} <= set(log)
    spans = []
    for start, stop in itertools.pairwise([0, *cuts, len(log)]):
        overlap = rng.choice([0 if is_placed else 1, 1, 4, start])
        spans += [(max(start - overlap, 0), stop)] * rng.integers(1, 3)
    if not in_order:
        spans = [spans[index] for index in rng.permutation(len(spans))]
    name = f"lab/n{next(NUMBERS)}"
    whole = offline_rl.import_log(f"{name}-whole", log, action_type="continuous")

    held = set()
    for start, stop in spans:
        if held and not is_placed and held.isdisjoint(range(start, stop)):
            continue
        log[start:stop].to_csv("export.csv", index=False)
        before = stored(name).manifest.fingerprint if held else None
        try:
            offline_rl.import_log(name, "export.csv", action_type="continuous", append=bool(held))
            held.update(range(start, stop))
        except OfflineRLError:
            assert not in_order or held.issuperset(range(start, stop))
            assert not held or stored(name).manifest.fingerprint == before

    if in_order:
        assert stored(name).manifest.fingerprint == whole.fingerprint
    elif held:
        offline_rl.import_log(f"{name}-held", log.loc[sorted(held)], action_type="continuous")
        assert episodes_of(name) == episodes_of(f"{name}-held")


@pytest.mark.parametrize("form", FORMS)
def test_grown_export_counts_once(cli, form):
    log = log_in_form(form, [6] * 7)
    expected = fingerprint(imported(cli, log))
    imported(cli, log[:20]).ok()
    assert fingerprint(appended(cli, log)) == expected


def test_series_of_20_rows_that_grows_to_40_has_39_transitions(cli):
    series = plant([40]).drop(columns="episode")
    imported(cli, series[:20]).ok()
    assert counts(appended(cli, series)) == (1, 39)


@pytest.mark.parametrize("form", FORMS)
def test_overlapping_files_of_one_import_count_once(cli, form):
    log = log_in_form(form, [6] * 7)
    log[25:].to_csv("later.csv", index=False)
    assert fingerprint(imported(cli, log[:28], "later.csv")) == fingerprint(imported(cli, log))


@pytest.mark.parametrize("form", ["labels and steps", "labels and dates", "labels alone"])
def test_episode_that_spans_two_appends_terminates_once(cli, form):
    log = log_in_form(form, [6] * 4)
    imported(cli, log[:9], "--ends", "terminal").ok()
    assert counts(appended(cli, log[9:])) == (4, 24)
    assert sum(column("next/terminated")) == 4


def test_export_may_surround_the_stored_rows(cli):
    log = log_in_form("flags and dates", [4, 4, 5, 5])
    expected = fingerprint(imported(cli, log))
    imported(cli, log[7:13]).ok()
    assert fingerprint(appended(cli, log)) == expected


def test_export_that_is_sorted_by_label_may_grow_in_the_middle(cli):
    log = plant([6] * 4)
    expected = fingerprint(imported(cli, log.drop(columns="step")))
    imported(cli, log[log["step"] < 3].drop(columns="step")).ok()
    assert fingerprint(appended(cli, log.drop(columns="step"))) == expected


def test_grown_log_of_a_grid_world_counts_once(cli):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.integers(0, 2, (300, 4)), columns=["obs", "action", "reward", "done"])
    expected = fingerprint(imported(cli, log, "--action-type", "discrete"))
    imported(cli, log[:150], "--action-type", "discrete").ok()
    assert fingerprint(appended(cli, log[100:])) == expected


def test_rows_that_are_alike_by_chance_all_count(cli):
    rng = np.random.default_rng(0)
    weeks = [plant([4] * 30).assign(obs_x=0, action=rng.integers(0, 2, 120), reward=1) for _ in range(2)]
    imported(cli, weeks[0], "--action-type", "discrete").ok()
    assert counts(appended(cli, weeks[1])) == (60, 180)


def test_export_that_numbers_its_episodes_anew_adds_them(cli):
    imported(cli, plant([5] * 3, seed=1)).ok()
    second = plant([5] * 4, seed=2)
    assert counts(appended(cli, second[:15])) == (6, 24)
    assert counts(appended(cli, second)) == (7, 28)


@pytest.mark.parametrize("form", ["labels and steps", "a series of dates", "flags alone"])
def test_export_that_changes_a_stored_row_is_refused(cli, form):
    log = log_in_form(form, [6] * 7)
    before = fingerprint(imported(cli, log[:20]))
    log.loc[10, "reward"] = 99
    appended(cli, log).refused("added.csv", "earlier file")
    assert stored().manifest.fingerprint == before


@pytest.mark.parametrize("form", ["labels and steps", "a series of ticks"])
def test_same_rows_rounded_otherwise_are_refused(cli, form):
    log = log_in_form(form, [6] * 7)
    imported(cli, log[:20]).ok()
    appended(cli, log.round(3)).refused("nearly those of an earlier file")


def test_same_rows_in_another_format_are_already_held(cli):
    log = plant([5] * 3)
    imported(cli, log).ok()
    log.astype(np.float32).to_parquet("log.parquet")
    appended(cli, Path("log.parquet")).refused("already holds")


def test_frames_may_be_appended_from_python():
    log = plant([5] * 4)
    offline_rl.import_log(NAME, log[:12].astype(np.float32))
    assert offline_rl.import_log(NAME, log[7:], append=True).transitions == 16


def test_dates_that_overlap_the_stored_ones_count_once(cli):
    imported(cli, DAYS[0], DAYS[1]).ok()
    assert counts(appended(cli, pd.concat(map(pd.read_csv, DAYS[1:]))[3:])) == (1, 17)


@pytest.mark.parametrize("first_label", [0, 6])
def test_one_row_for_each_label_invents_no_termination_in_a_store_of_longer_episodes(cli, first_label):
    imported(cli, plant([5] * 6)).ok()
    appended(cli, plant([1] * 6, seed=1, first_label=first_label).assign(step=5)).ok()
    assert not any(column("next/terminated"))


def test_store_of_single_steps_stays_one_when_a_label_comes_again(cli):
    imported(cli, plant([1] * 20).drop(columns="step")).ok()
    assert counts(appended(cli, plant([1] * 20, seed=1, first_label=19).drop(columns="step"))) == (40, 40)


def test_store_of_first_steps_takes_the_second_ones(cli):
    log = plant([2] * 5)
    imported(cli, log[log["step"] == 0]).ok()
    assert counts(appended(cli, log[log["step"] == 1])) == (5, 5)


def test_longer_episodes_in_a_store_of_single_steps_are_asked_about(cli):
    imported(cli, plant([1] * 5)).ok()
    longer = plant([5] * 2, first_label=5)
    appended(cli, longer).refused("--row-layout one-step")
    assert counts(appended(cli, longer, "--row-layout", "one-step")) == (15, 15)


def test_week_without_the_formulas_word_is_appended(cli):
    deaths = plant([5] * 2).assign(status=["ok"] * 9 + ["died"])
    imported(cli, deaths, "--reward=-100*(status=='died')", "--ends", "terminal").ok()
    assert appended(cli, plant([5] * 2, first_label=2).assign(status="ok")).json()["reward_sum"] == -100


@pytest.mark.parametrize("separator", [",", ";"])
def test_decimal_points_are_not_read_as_thousands_under_the_stores_comma(cli, separator):
    imported(cli, plant([5] * 2).to_csv(sep=";", decimal=",", index=False), "--decimal", ",").ok()
    points = "episode,step,obs_x,action,reward\n2,0,1.131,1.908,1.324\n2,1,1.570,2.000,1.190\n".replace(",", separator)
    appended(cli, points).refused("'1.131' on line 2", "--decimal .")
    appended(cli, points, "--decimal", ".").ok()
    assert column("observation")[-1] == pytest.approx(1.131)


def test_utf8_file_is_not_garbled_by_the_stores_encoding(cli):
    weeks = [plant([3], first_label=label).assign(obs_region="Süd").to_csv(index=False) for label in (0, 1)]
    imported(cli, weeks[0].encode("cp1252"), "--encoding", "cp1252").ok()
    appended(cli, weeks[1]).refused("--encoding utf-8")
    appended(cli, weeks[1], "--encoding", "utf-8").ok()
    assert stored().manifest.coding.observations[0].codes == (("Süd",),)


def test_new_flag_column_is_not_ignored(cli):
    imported(cli, plant([5])).ok()
    appended(cli, plant([5], first_label=1).assign(terminated=0)).refused("terminated columns", "the store's none")


def write_week(number, *actions):
    rows = "".join(f"w{number},{9e7 + 10 * number + step},{action},{step}\n" for step, action in enumerate(actions))
    Path("weeks").mkdir(exist_ok=True)
    Path(f"weeks/{number}.csv").write_text(f"batch,obs,valve,cost\n{rows}")


@pytest.fixture
def first_week(cli):
    write_week(1, "shut", "open", "shut")
    imported(cli, Path("weeks"), "--episode", "batch", "--action", "valve", "--reward=-cost", "--ends", "terminal").ok()
    write_week(2, "half", "shut")


@pytest.mark.parametrize("fixtures", [["first_week"], ["no_kept_rows", "first_week"]])
def test_append_reads_as_the_first_import_did(cli, request, fixtures):
    for fixture in fixtures:
        request.getfixturevalue(fixture)
    assert counts(appended(cli, Path("weeks"))) == (2, 5)
    assert stored().manifest.coding.actions[0].codes == (("open", "shut", "half"),)
    assert np.ravel(as_logged("action")).tolist() == ["shut", "open", "shut", "half", "shut"]
    assert (np.ravel(as_logged("observation")) - 9e7).tolist() == [10, 11, 12, 20, 21]
    assert column("next/reward") == [0, -1, -2, 0, -1]


def test_append_cannot_change_what_values_mean(cli, first_week):
    appended(cli, Path("weeks"), "--reward", "cost").refused("with --reward -cost")


def test_file_that_is_stored_already_is_refused(cli, first_week):
    appended(cli, Path("weeks/1.csv")).refused("already holds")


def test_import_file_lists_the_appended_files_too(cli, first_week):
    appended(cli, Path("weeks")).ok()
    assert counts(cli("import", "--config", stored().path / "import.yaml", "--force", "--json")) == (2, 5)


def test_damaged_rows_are_not_built_on(cli, first_week):
    rows = stored().path / "rows.bin"
    rows.chmod(0o644)
    rows.write_bytes(rows.read_bytes()[::-1])
    appended(cli, Path("weeks")).refused("damaged", "rows.bin")


def test_store_without_rows_skips_the_episodes_that_it_holds(cli, no_kept_rows):
    log = plant([5] * 4)
    expected = fingerprint(imported(cli, log))
    imported(cli, log[:15]).ok()
    assert fingerprint(appended(cli, log[5:])) == expected


@pytest.mark.parametrize(("form", "words"), [("a series of ticks", "a part of"), ("a series of dates", "overlap")])
def test_store_without_rows_refuses_an_episode_that_it_holds_in_part(cli, no_kept_rows, form, words):
    series = log_in_form(form, [40])
    imported(cli, series[:20]).ok()
    appended(cli, series).refused(words, "--force")


def test_pictures_are_not_kept_twice():
    pictures = np.random.default_rng(0).integers(0, 255, (12, 4, 4, 3), np.uint8)
    log = {"obs": pictures, "action": np.arange(12) / 7, "reward": np.ones(12), "episode": np.arange(12) // 4}
    offline_rl.import_log(NAME, {name: values[:8] for name, values in log.items()})
    assert offline_rl.import_log(NAME, log, append=True).episodes == 3
    assert not (stored().path / "rows.bin").exists()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("start", [0, 19])
def test_export_may_fill_in_the_stored_last_row(cli, form, start):
    log = log_in_form(form, [6] * 7)
    expected = fingerprint(imported(cli, log))
    early = log[:20].copy()
    early.loc[19, ["action", "reward"]] = np.nan
    imported(cli, early, "--drop-invalid").ok()
    assert fingerprint(appended(cli, log[start:])) == expected


def test_export_that_only_fills_in_each_running_episode_is_appended(cli):
    log = plant([4] * 3)
    expected = fingerprint(imported(cli, log, "--ends", "terminal"))
    imported(cli, log.assign(reward=log["reward"].where(log["step"] < 3)), "--ends", "terminal", "--drop-invalid").ok()
    assert fingerprint(appended(cli, log)) == expected


def test_export_that_changes_the_action_of_the_open_row_is_refused(cli):
    log = plant([20])
    imported(cli, log[:10].assign(reward=log["reward"].where(log["step"] < 9)), "--drop-invalid").ok()
    log.loc[9, "action"] = 7
    appended(cli, log).refused("earlier file")


def test_overlaps_are_found_when_the_hashes_are_sorted_in_parts(cli, monkeypatch):
    monkeypatch.setattr("offline_rl._importer.overlaps.PARTITION_ROWS", 5)
    log = log_in_form("flags alone", [6] * 7)
    log[25:].to_csv("later.csv", index=False)
    assert fingerprint(imported(cli, log[:26], "later.csv")) == fingerprint(imported(cli, log))
