"""The table and figures that papers print, with their scales and the published scores beside them."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pypdf
import pytest
from rliable import metrics

from offline_rl._core.paths import bundled
from offline_rl._report.comparisons import comparison_blocks
from offline_rl._report.printing import as_precise_as, number
from offline_rl._report.study import Study
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.datasets import record_random
from tests.support.results import compiled, dataset, make_run, make_seeds, markdown, scores

A, B = dataset("lab/a-v0", (0, 200)), dataset("lab/b-v0", (-100, 0))
D4RL = dataset("mine/hop-v0", (-20.272305, 3234.3), source={"kind": "import", "d4rl": "hopper-medium-v2"})
FIVE = np.arange(-2.0, 3)  # Their standard deviation is 1.58.


def test_best_is_bold_with_those_not_told_apart_from_it(cli):
    for algorithm, on_a, on_b in (("bc", 20, -80), ("cql", 100, -50), ("iql", 101, -20)):
        make_seeds(on_a + 2 * FIVE, algorithm, data=A)
        make_seeds(on_b + FIVE, algorithm, data=B)

    table, below = markdown(cli)

    assert table["lab/a-v0"] == {"bc": "10.0 ± 1.6", "cql": "**50.0** ± 1.6", "iql": "**50.5** ± 1.6"}
    assert table["lab/b-v0"] == {"bc": "20.0 ± 1.6", "cql": "50.0 ± 1.6", "iql": "**80.0** ± 1.6"}
    assert [cell.split()[0] for cell in table["Mean"].values()] == ["15.0", "50.0", "**65.2**"]
    assert "mean ± standard deviation over 5 seeds" in below and "normalised by a paper" in below
    table, below = markdown(cli, "--scale", "return", "--spread", "interval")
    assert table["lab/b-v0"]["iql"] == "**-20.0** [-21.2, -18.8]" and "Mean, normalised" in table
    assert "Seeds" in markdown(cli, "--long")[0]["lab/a-v0"]


def test_aggregates_of_a_report_equal_rliables(cli):
    returns = np.random.default_rng(0).uniform((0, -100), (260, 10), (6, 2))
    make_seeds(returns[:, 0], data=A)
    make_seeds(returns[:, 1], data=B)
    normalised = (returns - (0, -100)) / (200, 100)

    (found,) = cli("report", "runs", "--out", "t.csv", "--json").json()["aggregates"]

    for name in ("iqm", "mean", "median", "optimality_gap"):
        assert found[name] == pytest.approx(100 * getattr(metrics, f"aggregate_{name}")(normalised))


@pytest.mark.parametrize("seeds", [1, 4])
def test_too_few_seeds_give_no_bold_and_no_probability(cli, seeds):
    for data in (A, B):
        make_seeds(FIVE, "bc", data=data)
        make_seeds(100 + FIVE[:seeds], "iql", data=data)

    table, below = markdown(cli)

    assert "**" not in str(table) and "No best is marked where a method has fewer than 5 seeds" in below
    assert table["lab/a-v0"]["iql"].endswith(f"(n={seeds})") and "iql on lab/a-v0 lacks" in below
    _, explanation = comparison_blocks(Study([Path("runs")], "final"))
    assert "None is given where either has fewer than 5 seeds" in explanation.text


def test_method_tuned_for_each_dataset_is_one_method(cli):
    make_seeds([100], method="IQL", data=A, tuned={"expectile": 0.9})
    make_seeds([-10], method="IQL", data=B)
    make_seeds([50], method="Plain", data=A)
    make_seeds([-10], method="Plain", data=B)

    table, below = markdown(cli, "--out", "report.html")

    assert table["Mean"] == {"IQL": "70.0", "Plain": "57.5"}
    assert "IQL is tuned for each dataset (expectile)" in below and "Warning" not in below
    page = Path("report.html").read_text()
    assert 'lab/a-v0</td><td class="number">0.9<' in page and 'lab/b-v0</td><td class="number">0.7<' in page


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        ({"data": B, "discount": 0.9}, ["M discount=0.9 expectile=0.7", "M discount=0.99 expectile=tuned"]),
        ({"data": A, "tuned": {"expectile": 0.8}}, ["M expectile=0.7", "M expectile=0.8", "M expectile=0.9"]),
        ({"data": dataset("c"), "expectile": 0.8}, ["M expectile=0.7", "M expectile=0.8", "M expectile=0.9"]),
        ({"data": A, "algorithm": "bc"}, ["M algorithm=bc", "M algorithm=iql"]),
    ],
)
def test_runs_of_one_name_that_differ_in_anything_else_are_kept_apart(cli, other, labels):
    make_run([0, 1], method="M", data=A, tuned={"expectile": 0.9})
    make_run([0, 2], method="M", data=B)
    make_run([0, 3], method="M", seed=1, **other)

    rows = scores(cli)

    assert sorted({row["method"] for row in rows}) == labels and [row["seeds"] for row in rows] == [1, 1, 1]
    assert "Runs named M differ in more than what was tuned" in markdown(cli)[1]


def test_name_that_an_unnamed_method_has_too_gives_two_columns(cli):
    make_run([0, 1], method="iql")
    make_run([0, 2], expectile=0.9)
    assert markdown(cli)[0][EMBEDDED_ID] == {"iql": "1.00", "iql (unnamed)": "2.00"}


def test_without_references_the_range_seen_serves_negative_returns_and_skewed_data(cli):
    negative, skewed = dataset("negative", returns=[-1000, -600]), dataset("skewed", returns=[0] * 99 + [1000])
    for algorithm, finals in (("bc", (-800, 10)), ("iql", (-200, 500))):
        for data, final in zip((negative, skewed), finals, strict=True):
            make_run([0, final], algorithm, data=data)
    make_run([0, 0], data=dataset("flat", returns=[0, 0]))

    table, below = markdown(cli)
    normalised, _ = markdown(cli, "--scale", "normalized")

    assert table["negative"] == {"bc": "-800", "iql": "-200"}
    assert table["Mean, normalised †"] == normalised["Mean †"] == {"bc": "13.0", "iql": "75.0"}
    assert normalised["negative †"] == {"bc": "25.0", "iql": "100.0"}
    assert "no reference returns for any dataset" in below and "Aggregates leave out flat" in below
    assert "0 is -1,000 and 100 is -200, the range of returns seen" in below
    assert {row["normalized_score"] for row in scores(cli)} == {None}


def test_data_is_compared_over_the_evaluations_horizon(cli):
    run = make_run([0, 100], data=dataset("door", returns=[700, 900]))
    record = json.loads((run.path / "run.json").read_text()) | {"data_return": {"mean": 174, "horizon": 200}}
    (run.path / "run.json").write_text(json.dumps(record))

    assert scores(cli)[0]["dataset_mean_return"] == 174
    assert "over the first 200 of each episode. Normalised 0 is 100 and 100 is 174" in markdown(cli)[1]


def test_small_numbers_keep_their_digits(cli):
    make_seeds([0.012, 0.014], data=A)
    assert markdown(cli)[0]["lab/a-v0"]["iql"] == "0.007 ± 0.001"
    assert markdown(cli, "--scale", "return")[0]["lab/a-v0"]["iql"] == "0.0130 ± 0.0014"
    assert (number(1e-7), as_precise_as("1,200", 0.2), as_precise_as("5.0", -0.0)) == ("1.00e-07", "0.2", "0.0")


@pytest.mark.parametrize(
    "content",
    [
        b"dataset,low,high,source\nlab/a-v0,-10.5,989.5,Smith\n",
        "Our references\r\n\r\nSource;High;Low;Dataset\r\nSmith;989,5;\u221210,5;lab/a-v0\r\n;;;\r\n".encode("utf-16"),
        b"\xef\xbb\xbfDataset\tlow\thigh\tsource\t\n# random and expert\nlab/a-v0 \t-10.5\t9.895e2\tSmith\t",
    ],
)
def test_users_references_win_over_the_datasets(cli, content):
    make_run([0, 239.5], data=A)
    Path("refs.csv").write_bytes(content)

    (row,) = scores(cli, "--references", "refs.csv")

    assert (row["normalized_score"], row["reference"]) == (25, "Smith")


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--references", "dataset,low\nlab/a-v0,0", "no header with the columns dataset, low, high"),
        ("--references", "dataset,low,high\nlab/a-v1,0,1", "Did you mean 'lab/a-v0'"),
        ("--references", "dataset,low,high\nlab/a-v0,1,1", "line 2: high must be above low"),
        ("--references", "dataset,low,high\nlab/a-v0,0,1\nlab/a-v0,0,2", "line 3: lab/a-v0 is given twice"),
        ("--references", "dataset;low;high\nlab/a-v0;0;3,234", "decimals or thousands"),
        ("--references", "dataset,low,high\nlab/a-v0,0,3,234", "no column name"),
        ("--references", "dataset,low,high\nlab/a-v0,0,inf", "line 2: high is 'inf'"),
        ("--published", "dataset,method,score,return\nlab/a-v0,X,1,1", "either `score`"),
        ("--published", "dataset,method,score\nlab/a-v0,X,1\nlab/a-v0,X,2", "twice"),
        ("--published", "dataset,method,score\nother,X,1", "no scores for lab/a-v0"),
    ],
)
def test_faulty_files_are_refused(cli, flag, content, words):
    make_run([0, 1], data=A)
    Path("given.csv").write_text(content)
    cli("report", "runs", flag, "given.csv").refused("given.csv", words)


def test_corls_scores_stand_beside_ours_only_on_d4rls_own_file(cli):
    make_run([0, 3234.3], data=D4RL)
    make_run([0, 1], data=dataset("mujoco/walker2d/medium-v0", (0, 1)))
    make_run([0, 1], data=dataset("halfcheetah-medium-v2", (0, 1)))  # D4RL's name, on other data.

    table, below = markdown(cli, "--published", "corl")

    assert table["mine/hop-v0"] == {"iql": "100.0", "IQL (published, CORL)": "*67.5* ± 3.8"}
    assert [row["IQL (published, CORL)"] for row in table.values()].count("n/a") == 4
    assert "| walker2d-medium-v2 (normalised) | *80.9* ± 3.2 |" in below and "*48.3* ± 0.2" in below
    assert "cannot be compared with ours" in below
    Path("refs.csv").write_text("dataset,low,high\nmine/hop-v0,0,1000")
    table, _ = markdown(cli, "--published", "corl", "--references", "refs.csv")
    assert table["mine/hop-v0"]["IQL (published, CORL)"] == "*217.8* ± 12.3"  # 67.53% of D4RL's range is 2,177.5.
    cli("report", "runs", "--published", "corl", "--best").refused("last policies")


def test_bundled_scores_give_the_averages_that_corl_states():
    rows = list(csv.DictReader((bundled("configs") / "published/corl.csv").read_text().splitlines()[1:]))
    stated = {"BC": (50.40, 17.21), "TD3+BC": (76.45, 19.33), "CQL": (78.28, 50.71), "IQL": (81.63, 57.17)}
    for method, averages in stated.items():
        for tasks, average in zip((("hopper", "halfcheetah", "walker2d"), "antmaze"), averages, strict=True):
            found = [float(r["score"]) for r in rows if r["method"] == method and r["dataset"].startswith(tasks)]
            assert np.mean(found) == pytest.approx(average, abs=0.011)


def test_users_published_scores_are_converted_marked_and_never_bold(cli):
    for data in (A, B):
        make_seeds(FIVE, "bc", data=data)
        make_seeds(FIVE, "iql", data=data)
    Path("smith.csv").write_text(
        "dataset,method,score,return,std,fingerprint,sorce\n"
        f"lab/a-v0,X,,400,20,{A['fingerprint'][:8]}\nlab/b-v0,X,150,,,\nlab/a-v0,Y,7,,,00000000\nlab/c-v0,X,1,,,"
    )

    table, below = markdown(cli, "--published", "smith.csv")

    assert [row["X (published, smith)"] for row in table.values()] == ["*200.0* ± 10.0", "*150.0*", "*175.0*", "n/a"]
    assert table["lab/a-v0"]["bc"].startswith("**") and "Y (published, smith)" not in table["lab/a-v0"]
    assert "Their lab/a-v0 has another fingerprint" in below
    warnings = cli("report", "runs", "--out", "t.csv", "--published", "smith.csv").ok().err
    assert "names lab/c-v0, which no run" in warnings and "is not used. Did you mean 'source'?" in warnings


def test_study_file_gives_a_table_and_figures_that_pdflatex_compiles(cli):
    names = [r"[IQL] & co_1 50% #2 {$\x$} ~^", 'Bç--β=0.9 <"Größe"> | 学 `a`']
    other = record_random("Pendulum-v1")
    Path("study.yaml").write_text(json.dumps({
        "datasets": [EMBEDDED_ID, other],
        "seeds": "0",
        "settings": {"steps": 4, "hidden_width": 16, "batch_size": 16, "eval_episodes": 1},
        "methods": {
            names[0]: {"algorithm": "iql", "tuned": {other: {"inverse_temperature": 1}}},
            names[1]: {"algorithm": "bc"},
        },
    }))  # fmt: skip
    cli("submit", "study.yaml", "--local", "--out", "runs").ok()

    done = cli("report", "runs", "--out", "table.tex", "--figures", "figures", "--title", "R&D_1", "--json")

    assert {row["method"] for row in done.json()["scores"]} == set(names) and "(U+5B66)" in done.err
    figures = ("aggregates", "profiles", "curves")
    text = compiled(
        r"\input{table}" + "".join(rf"\par\includegraphics[width=\linewidth]{{figures/{f}}}" for f in figures)
    )
    for words in ("R&D", "50% #2", "is tuned for each dataset", "Mean, normalised", "Performance profiles", "Updates"):
        assert words in text
    for name in figures:
        (page,) = pypdf.PdfReader(f"figures/{name}.pdf").pages
        assert not page.images and "50% #2" in " ".join(page.extract_text().split())
        assert all(font.get_object()["/Subtype"] != "/Type3" for font in page["/Resources"]["/Font"].values())
        assert not ElementTree.parse(f"figures/{name}.svg").findall(".//{*}image")


@pytest.mark.parametrize("flags", [[], ["--long"]])
def test_long_tables_and_any_character_compile_with_booktabs_alone(cli, flags):
    characters = [chr(code) for code in (*range(33, 0x180), *range(0x391, 0x3CA), *range(0x2010, 0x2027), 0x1F600)]
    for index in range(45):
        make_seeds([-index, 1e-9], method="*["[index % 2] + "".join(characters[10 * index : 10 * index + 10]))
    cli("report", "runs", "--out", "table.tex", *flags).ok()

    assert Path("table.tex").read_text().isascii()
    assert compiled(r"\input{table}", "booktabs").count(EMBEDDED_ID) >= (45 if flags else 2)
