"""Reference returns and published scores."""

import csv
from pathlib import Path

import numpy as np
import pytest

from offline_rl._core.paths import bundled
from tests.support.results import FIVE, A, B, dataset, make_run, make_seeds, markdown, scores

D4RL = dataset("mine/hop-v0", (-20.272305, 3234.3), source={"kind": "import", "d4rl": "hopper-medium-v2"})
CORLS_IQL = "IQL (published, CORL)"


@pytest.mark.parametrize(
    "content",
    [
        "dataset,low,high,source\nlab/a-v0,-10.5,989.5,Süd\n",
        "Our references\r\n\r\nSource;High;Low;Dataset\r\nSüd;989,5;\u221210,5;lab/a-v0\r\n;;;\r\n",
        "\ufeffDataset\tlow\thigh\tsource\t\n# random and expert\nlab/a-v0 \t-10.5\t9.895e2\tSüd\t",
        'dataset,low,high,source\nlab/a-v0,-760.5,"3,239.5",Süd',
        "dataset;low;high;source\nlab/a-v0;-760,5;3.239,5;Süd",
    ],
)
def test_users_references_win_over_the_datasets(content):
    make_run([0, 239.5], data=A)
    Path("refs.csv").write_bytes(content.encode())

    (row,) = scores(references="refs.csv")

    assert (row.normalized_score, row.reference) == (25, "Süd")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("flag", "content"),
    [
        ("--references", "dataset,low,high,source\nlab/a-v0,0,1,Süd"),
        ("--published", "dataset,method,score\nlab/a-v0,Süd,1"),
    ],
)
def test_file_that_is_not_utf8_is_refused(cli, flag, content, encoding):
    make_run([0, 1], data=A)
    Path("given.csv").write_bytes(content.encode(encoding))
    cli("report", "runs", flag, "given.csv").refused("given.csv", "UTF-8")


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--references", "dataset,low\nlab/a-v0,0", "no header with the columns dataset, low, high"),
        ("--references", "dataset,low,high\nlab/a-v1,0,1", "Did you mean 'lab/a-v0'"),
        ("--references", "dataset,low,high\nlab/a-v0,1,1", "line 2: high must be above low"),
        ("--references", "dataset,low,high\nlab/a-v0,0,1\nlab/a-v0,0,2", "line 3: lab/a-v0 is given twice"),
        ("--references", "dataset;low;high\nlab/a-v0;0;3,234", "decimals or thousands"),
        ("--references", "dataset;low;high\nlab/a-v0;0,5;3.25", "line 2: high is '3.25'"),
        ("--references", "dataset,low,high\nlab/a-v0,0,3,234", "no column name"),
        ("--references", "dataset,low,high\nlab/a-v0,0,inf", "line 2: high is 'inf'"),
        ("--published", "dataset,method,score,return\nlab/a-v0,X,1,1", "either `score`"),
        ("--published", "dataset,method,score\nlab/a-v0,X,1\nlab/a-v0,X,2", "twice"),
        ("--published", "dataset,method,score\nother,X,1", "no scores for lab/a-v0"),
    ],
)
def test_faulty_file_is_refused(cli, flag, content, words):
    make_run([0, 1], data=A)
    Path("given.csv").write_text(content)
    cli("report", "runs", flag, "given.csv").refused("given.csv", words)


def test_corls_scores_stand_beside_ours_only_on_d4rls_own_file():
    make_run([0, 3234.3], data=D4RL)
    make_run([0, 1], data=dataset("mujoco/walker2d/medium-v0", (0, 1)))
    make_run([0, 1], data=dataset("halfcheetah-medium-v2", (0, 1)))  # D4RL's name, on other data.

    table, below = markdown(published="corl")

    assert table["mine/hop-v0"] == {"iql": "100.0", CORLS_IQL: "*67.5* ± 3.8"}
    assert [row[CORLS_IQL] for row in table.values()].count("n/a") == 4
    assert "| walker2d-medium-v2 (normalised) | *80.9* ± 3.2 |" in below
    assert "*48.3* ± 0.2" in below
    assert "cannot be compared with ours" in below


def test_corls_scores_are_converted_to_the_users_references():
    make_run([0, 3234.3], data=D4RL)
    Path("refs.csv").write_text("dataset,low,high\nmine/hop-v0,0,1000")
    table, _ = markdown(published="corl", references="refs.csv")
    assert table["mine/hop-v0"][CORLS_IQL] == "*217.8* ± 12.3"  # 67.53% of D4RL's range is 2,177.5.


def test_best_checkpoints_are_not_set_beside_corls_last_ones(cli):
    make_run([0, 1], data=D4RL)
    cli("report", "runs", "--published", "corl", "--best").refused("last policies")


@pytest.mark.parametrize(
    ("method", "locomotion", "antmaze"),
    [("BC", 50.40, 17.21), ("TD3+BC", 76.45, 19.33), ("CQL", 78.28, 50.71), ("IQL", 81.63, 57.17)],
)
def test_bundled_scores_give_the_averages_that_corl_states(method, locomotion, antmaze):
    lines = (bundled("configs") / "published/corl.csv").read_text().splitlines()[1:]
    rows = [row for row in csv.DictReader(lines) if row["method"] == method]
    for prefixes, average in ((("hopper", "halfcheetah", "walker2d"), locomotion), ("antmaze", antmaze)):
        published = [float(row["score"]) for row in rows if row["dataset"].startswith(prefixes)]
        assert np.mean(published) == pytest.approx(average, abs=0.011)


def test_users_published_scores_are_converted_and_never_bold(cli):
    for data in (A, B):
        make_seeds(FIVE, "bc", data=data)
        make_seeds(FIVE, "iql", data=data)
    Path("smith.csv").write_text(
        "dataset,method,score,return,std,fingerprint,sorce\n"
        f"lab/a-v0,X,,400,20,{A['fingerprint'][:8]}\nlab/b-v0,X,150,,,\nlab/a-v0,Y,7,,,00000000\nlab/c-v0,X,1,,,"
    )

    table, below = markdown(published=Path("smith.csv"))

    assert [row["X (published, smith)"] for row in table.values()] == ["*200.0* ± 10.0", "*150.0*", "*175.0*", "n/a"]
    assert table["lab/a-v0"]["bc"].startswith("**")
    assert "Y (published, smith)" not in table["lab/a-v0"]
    assert "Their lab/a-v0 has another fingerprint" in below
    warnings = cli("report", "runs", "--out", "t.csv", "--published", "smith.csv").ok().err
    assert "names lab/c-v0, which no run" in warnings
    assert "is not used. Did you mean 'source'?" in warnings
