"""The table that papers print."""

import json
from pathlib import Path

import numpy as np
import pytest
from rliable import metrics

import offline_rl
from offline_rl._report.blocks import as_precise_as, number
from offline_rl._report.results import Results
from offline_rl._report.sections import comparisons
from tests.support.results import FIVE, A, B, dataset, make_run, make_seeds, markdown, scores


@pytest.fixture
def three_methods():
    for algorithm, on_a, on_b in (("bc", 20, -80), ("cql", 100, -50), ("iql", 101, -20)):
        make_seeds(on_a + 2 * FIVE, algorithm, data=A)
        make_seeds(on_b + FIVE, algorithm, data=B)


def test_best_is_bold_with_those_not_told_apart_from_it(three_methods):
    table, below = markdown()

    assert table["lab/a-v0"] == {"bc": "10.0 ± 1.6", "cql": "**50.0** ± 1.6", "iql": "**50.5** ± 1.6"}
    assert table["lab/b-v0"] == {"bc": "20.0 ± 1.6", "cql": "50.0 ± 1.6", "iql": "**80.0** ± 1.6"}
    assert [cell.split()[0] for cell in table["Mean"].values()] == ["15.0", "50.0", "**65.2**"]
    assert "mean ± standard deviation over 5 seeds" in below
    assert "normalised by a paper" in below


def test_table_can_show_returns_with_intervals(three_methods):
    table, _ = markdown(scale="return", spread="interval")
    assert table["lab/b-v0"]["iql"] == "**-20.0** [-21.2, -18.8]"
    assert "Mean, normalised" in table


def test_long_table_has_a_row_for_each_method():
    make_seeds(FIVE, data=A)
    assert markdown(long=True)[0]["lab/a-v0"]["Seeds"] == "5"


def test_aggregates_equal_rliables(cli):
    returns = np.random.default_rng(0).uniform((0, -100), (260, 10), (6, 2))
    make_seeds(returns[:, 0], data=A)
    make_seeds(returns[:, 1], data=B)
    normalised = (returns - (0, -100)) / (200, 100)

    (aggregate,) = cli("report", "runs", "--out", "t.csv", "--json").json()["aggregates"]

    for name in ("iqm", "mean", "median", "optimality_gap"):
        assert aggregate[name] == pytest.approx(100 * getattr(metrics, f"aggregate_{name}")(normalised))


@pytest.mark.parametrize("seeds", [1, 4])
def test_too_few_seeds_give_no_claim_of_a_winner(seeds):
    for data in (A, B):
        make_seeds(FIVE, "bc", data=data)
        make_seeds(100 + FIVE[:seeds], "iql", data=data)

    table, below = markdown()

    assert "**" not in str(table)
    assert "No best is marked where a method has fewer than 5 seeds" in below
    assert table["lab/a-v0"]["iql"].endswith(f"(n={seeds})")
    assert "iql on lab/a-v0 lacks" in below
    _, explanation = comparisons(Results([Path("runs")]))
    assert "None is given where either has fewer than 5 seeds" in explanation.text


def test_range_seen_normalises_negative_returns_and_skewed_data():
    negative = dataset("negative", returns=[-1000, -600])
    skewed = dataset("skewed", returns=[0] * 99 + [1000])
    for algorithm, on_negative, on_skewed in (("bc", -800, 10), ("iql", -200, 500)):
        make_run([0, on_negative], algorithm, data=negative)
        make_run([0, on_skewed], algorithm, data=skewed)
    make_run([0, 0], data=dataset("flat", returns=[0, 0]))

    table, below = markdown()
    normalised, _ = markdown(scale="normalized")

    assert table["negative"] == {"bc": "-800", "iql": "-200"}
    assert table["Mean, normalised †"] == normalised["Mean †"] == {"bc": "13.0", "iql": "75.0"}
    assert normalised["negative †"] == {"bc": "25.0", "iql": "100.0"}
    assert "no reference returns for any dataset" in below
    assert "Aggregates leave out flat" in below
    assert "0 is -1,000 and 100 is -200, the range of returns seen" in below
    assert {row.normalized_score for row in scores()} == {None}


def test_data_is_compared_over_the_evaluations_horizon():
    run = make_run([0, 100], data=dataset("door", returns=[700, 900]))
    record = json.loads((run.path / "run.json").read_text()) | {"data_return": {"mean": 174, "horizon": 200}}
    (run.path / "run.json").write_text(json.dumps(record))

    assert scores()[0].dataset_mean_return == 174
    assert "over the first 200 of each episode. Normalised 0 is 100 and 100 is 174" in markdown()[1]


def test_small_numbers_keep_their_digits():
    make_seeds([0.012, 0.014], data=A)
    assert markdown()[0]["lab/a-v0"]["iql"] == "0.007 ± 0.001"
    assert markdown(scale="return")[0]["lab/a-v0"]["iql"] == "0.0130 ± 0.0014"
    assert number(1e-7) == "1.00e-07"
    assert as_precise_as("1,200", 0.2) == "0.2"
    assert as_precise_as("5.0", -0.0) == "0.0"


def test_success_rates_get_a_table():
    for seed, rate in enumerate([0.2, 0.6]):
        make_run([1, 2], seed=seed, metrics={"eval/success_rate": rate})
    assert "40.0 ± 28.3" in offline_rl.report("runs", out=()).text
    assert "40.0%" in offline_rl.report("runs", out=(), long=True).text
