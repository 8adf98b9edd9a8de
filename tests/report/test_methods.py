"""Which runs are one method, and what it is called."""

from pathlib import Path

import pytest

import offline_rl
from offline_rl._report import provenance
from offline_rl._report.blocks import Table
from offline_rl._report.results import Results
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.results import A, B, dataset, make_run, make_seeds, markdown, scores, write_namesakes


def settings_section():
    """The rows of its tables, and its sentence on what is the same."""
    _, *blocks, same = provenance.settings(Results([Path("runs")]))
    return [list(row) for block in blocks if isinstance(block, Table) for row in block.rows], same.text


def test_method_tuned_for_each_dataset_is_one_method():
    make_seeds([100], method="IQL", data=A, tuned={"expectile": 0.9})
    make_seeds([-10], method="IQL", data=B)
    make_seeds([50], method="Plain", data=A)
    make_seeds([-10], method="Plain", data=B)

    table, below = markdown()

    assert table["Mean"] == {"IQL": "70.0", "Plain": "57.5"}
    assert "IQL is tuned for each dataset (expectile)" in below
    assert "Warning" not in below
    *_, tuned = provenance.tuned_settings(Results([Path("runs")]))
    assert tuned.rows == [["lab/a-v0", "0.9"], ["lab/b-v0", "0.7"]]


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        ({"data": B, "discount": 0.9}, ["M discount=0.9 expectile=0.7", "M discount=0.99 expectile=tuned"]),
        ({"data": A, "tuned": {"expectile": 0.8}}, ["M expectile=0.7", "M expectile=0.8", "M expectile=0.9"]),
        ({"data": dataset("c"), "expectile": 0.8}, ["M expectile=0.7", "M expectile=0.8", "M expectile=0.9"]),
        ({"data": A, "algorithm": "bc"}, ["M algorithm=bc", "M algorithm=iql"]),
    ],
)
def test_runs_of_one_name_that_differ_in_anything_else_are_kept_apart(other, labels):
    make_run([0, 1], method="M", data=A, tuned={"expectile": 0.9})
    make_run([0, 2], method="M", data=B)
    make_run([0, 3], method="M", seed=1, **other)

    rows = scores()

    assert sorted({row.method for row in rows}) == labels
    assert [row.seeds for row in rows] == [1, 1, 1]
    assert "Runs named M differ in more than what was tuned" in markdown()[1]


def test_name_that_an_unnamed_method_has_too_gives_two_columns():
    make_run([0, 1], method="iql")
    make_run([0, 2], expectile=0.9)
    assert markdown()[0][EMBEDDED_ID] == {"iql": "1.00", "iql (unnamed)": "2.00"}


def test_methods_are_compared_on_the_values_that_auto_chose():
    make_run([0, 1], method="IQL", automatic=("n_step", "expectile"), n_step=10, expectile=0.7)
    make_run([0, 1], method="Other", automatic=("n_step",), n_step=5, expectile=0.7)

    rows, same = settings_section()

    assert rows == [["n_step", "10", "5"]]
    assert "expectile=0.7" in same
    assert "n_step" not in same


def test_value_that_auto_chose_for_each_dataset_is_listed_without_splitting_the_method():
    for method in ("One", "Two"):
        make_run([0, 1], method=method, data=A, automatic=("n_step",), n_step=10)
        make_run([0, 1], method=method, data=B, automatic=("n_step",), n_step=5)

    rows, same = settings_section()

    assert rows == [
        ["lab/a-v0", "One", "n_step=10"],
        ["lab/a-v0", "Two", "n_step=10"],
        ["lab/b-v0", "One", "n_step=5"],
        ["lab/b-v0", "Two", "n_step=5"],
    ]
    assert "n_step" not in same


def test_runs_for_which_auto_chose_differently_on_the_same_data_are_not_pooled():
    make_run([0, 1], seed=0, automatic=("n_step",), n_step=10)
    make_run([0, 2], seed=1, automatic=("n_step",), n_step=5)
    assert {row.method: row.mean for row in scores()} == {"iql (auto) n_step=10": 1, "iql (auto) n_step=5": 2}


def test_runs_whose_data_was_scaled_as_the_last_release_did_are_kept_apart():
    make_run([0, 1], seed=0).save_record(legacy_preprocessing=True)
    make_run([0, 2], seed=1)
    assert {row.method: row.mean for row in scores()} == {"iql preprocessing=0.1.0": 1, "iql": 2}


def test_two_classes_of_one_name_are_two_methods():
    one, two = write_namesakes()
    make_run([0, 1], one)
    make_run([0, 2], two)

    table = offline_rl.results("runs")

    assert len(set(table["method"].to_pylist())) == 2
    assert table["repeat"].to_pylist() == [False, False]
