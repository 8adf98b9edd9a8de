from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offline_rl
from tests.support.commands import TINY
from tests.support.logs import NAME
from tests.support.tank import SMALL, imported, tank_log


@pytest.fixture
def run():
    tank_log().to_csv("january.csv", index=False)
    imported("january.csv", "level,echo,mode,prev(order, 2),prev(level)", missing="Bad Input")
    return offline_rl.train("bc", NAME, steps=20, max_action_change=1.0, out="run", **SMALL)


@pytest.fixture
def february():
    log = tank_log(4, 20, seed=1, level=27).astype({"level": object})
    log.loc[5, "level"] = "Bad Input"
    log.loc[30, "mode"] = "=dusk"
    log.drop(columns="spill").to_csv("february.csv", index=False, sep=";")
    return log


def test_table_holds_what_the_policy_would_do_after_the_logged_steps(cli, run, february):
    result = cli("shadow", run, "february.csv", "--out", "shadow.csv", "--json").json()

    policy = offline_rl.load_policy(run)
    decisions = []
    for _, episode in february.groupby("run"):
        policy.reset()
        for row in episode.to_dict("records"):
            decisions.append(policy.act(row))
            policy.took(row["order"])
    table = pd.read_csv("shadow.csv")
    np.testing.assert_allclose(table["policy order"], [decision.action.item() for decision in decisions], atol=1e-4)
    np.testing.assert_allclose(table["logged order"], february["order"])
    assert table["in_support"].tolist() == [decision.in_support for decision in decisions]
    assert table.loc[[5, 30], "alarm"].tolist() == ["a value is missing or unknown"] * 2
    assert table.loc[30, ["place", "mode"]].tolist() == ["line 32", "'=dusk"]
    assert result["alarm_rate"] == pytest.approx(1 - table["in_support"].mean())
    assert {drift["name"] for drift in result["drift"][:2]} == {"level", "echo"}
    assert result["drift"][0]["shift"] == pytest.approx(7 / tank_log()["level"].std(), rel=0.3)


def test_stored_log_gives_the_same_actions_as_its_file(run):
    stored, read = (offline_rl.shadow(run, log, out=()).table.to_pandas() for log in ((), "january.csv"))
    np.testing.assert_allclose(stored["policy order"], read["policy order"][read.index % 30 < 29], atol=1e-5)


def test_no_log_is_overwritten(cli, run, february):
    for out in ("february.csv", "january.csv"):
        cli("shadow", run, "february.csv", "--out", out).refused("may be a log")
    cli("shadow", run, "february.csv", "--dataset", NAME).refused("Keep one")
    february.drop(columns="echo").to_csv("march.csv")
    cli("shadow", run, "march.csv").refused("no column 'echo'")
    assert not list(Path().glob("shadow.*"))


@pytest.mark.slow
def test_policy_of_a_simulator_with_stacked_frames(cli):
    cli("train", "bc", *TINY, "steps=1", "frame_stack=2", "--out", "run").ok()
    table = offline_rl.shadow("run", out=["shadow.parquet", "shadow.pdf"]).table.to_pandas()
    policy = offline_rl.load_policy("run")
    expected = [policy(observation)[2] for observation in offline_rl.load(TINY[1])[:5]["observation"].numpy()]
    np.testing.assert_allclose(table["policy action[2]"][:5], expected, atol=1e-6)


def test_page_shows_the_differences_the_alarms_and_the_drift(run, february, browser):
    offline_rl.shadow(run, "february.csv")
    browser.goto(Path("shadow.html").absolute().as_uri())
    headings = ["Over time", "The response to each feature", "The guard's alarms", "Drift from the training data"]
    assert browser.locator("h2").all_inner_texts() == headings
    assert browser.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert "is above its range" in browser.inner_text("body")
