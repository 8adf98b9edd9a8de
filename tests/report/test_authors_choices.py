from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl._report.ablation import ablation_charts
from offline_rl._report.references import set_scales
from offline_rl._report.results import Results
from tests.support.datasets import write_minari
from tests.support.results import A, B, compiled, make_run, make_seeds, markdown, opened, scores


def test_last_evaluations_are_averaged(cli):
    for seed, returns in enumerate([[1000, 10, 20, 60], [-1000, 30, 30, 90]]):
        make_run(returns, seed=seed, steps=40, data=A)

    (score,) = scores(last=3)

    assert (score.mean, score.normalized_score, score.score) == (40, 20, "last-3")
    assert "of the last 3 evaluations, averaged" in markdown(last=3)[1]
    cli("report", "runs", "--last", 5).refused("has 4")
    cli("report", "runs", "--last", 0).refused("from 1")
    cli("report", "runs", "--last", 2, "--best").refused("Drop one")
    assert not Path("report.html").exists()


def test_methods_are_chosen_ordered_and_renamed(cli):
    make_seeds([20, 40], "cql", data=A, method="safe as houses")
    make_seeds([60, 80], "iql", data=A)
    make_seeds([1, 2, 3], "bc", data=B)

    table, below = markdown(methods=["iql as Ours", "safe as houses"])

    assert list(table) == ["lab/a-v0"]
    assert [(name, cell.split()[0]) for name, cell in table["lab/a-v0"].items()] == [
        ("Ours", "35.0"),
        ("safe as houses", "15.0"),
    ]
    assert "missing" not in below
    assert [score.method for score in scores(methods="safe as houses as CQL")] == ["CQL"]
    assert [score.method for score in scores(methods={"bc": r"$\pi$ at \$5"})] == ["π at $5"]
    (row,) = cli("report", "runs", "--method", r"bc as \$5 to \$6", "--json").json()["scores"]
    assert row["method"] == "$5 to $6"
    cli("report", "runs", "--method", "iqll as Ours").refused("Did you mean 'iql'")
    cli("report", "runs", "--method", "iql", "--method", "iql").refused("twice")
    cli("report", "runs", "--method", "iql", "--method", "bc as iql").refused("twice")
    cli("report", "runs", "--method", "iql as ").refused("empty")


@pytest.mark.latex
@pytest.mark.parametrize("long", [[], ["--long"]])
def test_maths_and_label_reach_a_paper(cli, long):
    make_seeds([20, 40], "iql", data=A)
    name = r"iql as R&D ($Q_\theta^2$) 100%"

    result = cli("report", "runs", "--method", name, "--label", "tab:main", "--out", "t.tex", "--json", *long).json()

    assert result["scores"][0]["method"] == "R&D (Q_θ^2) 100%"
    assert r"R\&D ($Q_\theta^2$) 100\%" in Path("t.tex").read_text()
    assert "R&D" in compiled(r"\input{t}")
    assert r"\newlabel{tab:main}{{1}" in Path("paper.aux").read_text()
    cli("report", "runs", "--label", r"a}\input{b").refused("no LaTeX label")


@pytest.mark.slow
def test_table_keeps_the_order_of_the_study(cli):
    for name in ("lab/z-v0", "lab/a-v0"):
        write_minari(dataset_id=name)
    Path("study.yaml").write_text(
        "format_version: 2\ndatasets: [lab/z-v0, lab/a-v0]\nsettings: {steps: 1}\n"
        "methods:\n  Zeta: bc\n  Alpha: {algorithm: bc, settings: {hidden_width: 8}}\n"
    )
    cli("submit", "study.yaml", "--local", "--out", "runs").ok()

    table, _ = markdown()

    assert {row: list(cells) for row, cells in table.items()}["lab/z-v0"] == ["Zeta", "Alpha"]
    assert list(table) == ["lab/z-v0", "lab/a-v0"]


@pytest.fixture
def ablation():
    for temperature, final in [(10, 100), (0.1, 20), (3, 60)]:
        for expectile in (0.7, 0.9):
            finals = np.array([-2, 0, 2]) + final * expectile
            make_seeds(finals, data=A, inverse_temperature=temperature, expectile=expectile)
    make_seeds([5], "bc", data=A)


def test_figure_has_a_line_for_each_value_of_the_other_settings(ablation):
    results = Results([Path("runs")])
    set_scales(results, None)

    figure = ablation_charts(results, "inverse_temperature", normalised=True)["against"].figure

    (axes,) = figure.axes
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["iql expectile=0.7", "iql expectile=0.9"]
    assert axes.get_xscale() == "log"
    for (line, _, (bars,)), expectile in zip(axes.containers, (0.7, 0.9), strict=True):
        means = np.array([10, 30, 50]) * expectile
        np.testing.assert_allclose(line.get_xydata(), np.transpose([[0.1, 3, 10], means]))
        np.testing.assert_allclose(np.array(bars.get_segments())[:, :, 1], means[:, None] + [-1, 1])


def test_figure_is_on_the_page_and_in_the_folder(cli, ablation, browser):
    cli("report", "runs", "--against", "expectil").refused("Did you mean 'expectile'")
    cli("report", "runs", "--against", "expectile", "--out", "t.tex").refused("--figures")

    offline_rl.report("runs", against="expectile", figures="figures", methods={"bc": "<b>$x$</b>"} | _iql_labels())

    assert "Scores against expectile" in opened(browser)
    assert "<b>x</b>" in opened(browser)
    assert Path("figures/against.pdf").read_bytes().startswith(b"%PDF")


def _iql_labels():
    return {score.method: score.method for score in scores() if score.method != "bc"}
