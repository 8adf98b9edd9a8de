import csv
from pathlib import Path

import pytest
from pyarrow import parquet

import offline_rl
from tests.support.results import A, make_run


@pytest.fixture(autouse=True)
def runs(isolated):
    make_run([150, 100], data=A, method="=IQL", tuned={"expectile": 0.9}, seed=7)
    make_run([3], "cql", state="stopped", metrics={"train/own": 0.1 + 0.2})
    make_run([], "bc", state="new")


def test_tidy_table_has_each_runs_settings_and_scores():
    table = offline_rl.results("runs").to_pydict()

    assert table["method"] == ["=IQL", "cql", "bc"]
    assert table["seed"] == [7, 0, 0]
    assert table["state"] == ["finished", "stopped", "waiting"]
    assert [table[key][0] for key in ("final_return", "best_return", "normalized_score")] == [100, 150, 50]
    assert table["settings/expectile"] == [0.9, None, None]
    assert table["settings/reward_scale"] == ["auto", "1", None]


def test_parquet_file_has_the_curves():
    offline_rl.report("runs", out=(), data="all.parquet")

    curves = parquet.read_table("all.parquet")

    assert curves.equals(offline_rl.results("runs", curves=True))
    assert curves["step"].to_pylist() == [10, 20, 10, None]
    assert curves["eval/return"].to_pylist() == [150, 100, 3, None]


def test_csv_file_is_exact_and_holds_no_formula():
    offline_rl.report("runs", out=(), data="all.csv")
    first, _, stopped, _ = csv.DictReader(Path("all.csv").read_text().splitlines())
    assert first["method"] == "'=IQL"
    assert float(stopped["train/own"]) == 0.1 + 0.2


@pytest.mark.parametrize("curves", [False, True])
def test_damaged_run_has_a_row(curves):
    (make_run([1], name="z").path / "method.json").write_text("{")
    row = offline_rl.results("runs", curves=curves).to_pylist()[-1]
    assert (row["run"], row["state"], row["final_return"]) == ("runs/z", "damaged", None)
