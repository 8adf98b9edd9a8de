import csv
import re
import shlex
from pathlib import Path

import pypdf
import pytest

from offline_rl._report import diagnostics
from offline_rl._report.blocks import Heading, Table, Text
from offline_rl._report.pdf import as_pdf
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Reference
from tests.support.commands import TINY
from tests.support.results import dataset, make_run, markdown, opened, pdf_text, scores
from tests.support.runs import outcome

HOSTILE = """=1+1 <script>alert(1)<!-- "a" 'b' $(x) $\\y$ & _z_ | 50%"""


def test_real_run_gives_a_page_whose_command_reproduces_it(cli, browser):
    cli("train", "cql", *TINY, "steps=8", "eval_every=4", "target_gap=2", "--seed", 3, "--out", "run").ok()

    cli("report", "run", "--pdf").ok()

    text, fingerprint = opened(browser), Run.open(Path("run")).record.dataset.fingerprint
    for words in ("Final scores", "Learning curves", "Predicted and real value", "Losses", fingerprint):
        assert words in text and words in pdf_text()
    assert "[" not in browser.inner_text("table >> nth=0")
    assert browser.locator("img").count() == 3
    cli(*shlex.split(browser.inner_text("td.code >> nth=-1"))[1:], "--out", "again").ok()
    assert outcome(Path("again")) == outcome(Path("run"))


def test_final_scores_are_the_default_and_best_ones_are_labelled(cli):
    for seed, final in enumerate([1, 2, 3, 4, 90]):
        make_run([100 + seed, final], seed=seed)

    (final,), (best,) = scores(cli), scores(cli, "--best", "--out", "best.md")

    assert (final["score"], final["seeds"], final["mean"], final["iqm"]) == ("final", 5, 20, 3)
    assert final["mean_low"] < 20 < final["mean_high"]
    assert (best["score"], best["mean"]) == ("best-checkpoint", 102)
    assert "Mean best-checkpoint return" in Path("best.md").read_text()


def test_unfinished_failed_absent_and_repeated_seeds_are_flagged_not_counted(cli, browser):
    make_run([5, 10], seed=0)
    make_run([5, 10], seed=0, threads=2)
    make_run([999], seed=1, state="running")
    make_run([float("nan")], seed=2, state="failed", reason="Training diverged")
    make_run([], "cql", seed=3, state="new")

    iql, cql = scores(cli, "--out", "report.html", "--out", "report.pdf")

    assert (iql["seeds"], iql["mean"], iql["missing_seeds"]) == (1, 10, "1 (killed), 2 (failed), 3 (absent)")
    assert (cql["seeds"], cql["mean"]) == (0, None)
    text = opened(browser)
    assert "failed at update 10: Training diverged" in text and "a repeat, left out" in text and "nan" not in text


def test_other_content_or_evaluation_is_not_pooled_and_the_protocol_is_stated(cli):
    make_run([0, 1], seed=0)
    make_run([0, 2], seed=1, data={"fingerprint": "f" * 64})
    make_run([0, 3], seed=2, eval_episodes=50)

    rows = scores(cli, "--out", "table.md")

    assert sorted((row["mean"], row["seeds"]) for row in rows) == [(1, 1), (2, 1), (3, 1)]
    assert len({row["dataset"] for row in rows}) == 3
    table, _, protocol = Path("table.md").read_text().partition("\n\n")
    assert "no aggregate, since one dataset is here more than once" in protocol
    assert "content=ffffffff" in table and "50 episodes of Hopper-v5, reset seeds from 1000000" in protocol


def test_runs_scored_in_another_maze_or_simulator_are_flagged(cli):
    def maze(row):
        return {"id": "AntMaze_UMaze-v4", "kwargs": {"maze_map": [[1, 1, 1, 1], row, [1, 0, 0, 1], [1, 1, 1, 1]]}}

    data = {"environment": maze([1, 0, 1, 1]), "eval_environment": maze([1, 1, 0, 1])}
    make_run([0, 1], seed=0, data=data)
    for seed, version in ((1, "3.2.3"), (2, "3.11.0")):
        make_run([0, 5], seed=seed, data=data, attempt={"simulators": {"mujoco": version}})

    table, below = markdown(cli)

    assert {name.split()[1]: row["iql"][:4] for name, row in table.items()} == {
        "(maze=other)": "1.00",
        "(maze=data's)": "5.00",
    }
    assert "An earlier release scored" in below and "different versions of mujoco" in below


def test_page_opens_with_the_table_and_figures_and_compares_methods(cli, browser):
    for name, high in (("d4rl/hopper", 200), ("minari/hopper", 400)):
        for seed, other in enumerate([40, 40, 100, 100, 160]):
            make_run([0, 100], "cql", seed=seed, data=dataset(name, (0, high)))
            make_run([0, other], "iql", seed=seed, data=dataset(name, (0, high)))

    cli("report", "runs").ok()

    text = opened(browser)
    assert "Mean\t37.5 [37.5, 37.5]" in browser.inner_text("table >> nth=0")  # The mean of 50 and 25.
    assert "d4rl/hopper\tcql\tiql\t0.60 [" in text and "all 2 shared\tcql\tiql\t0.60 [" in text
    assert "100 is 400, from a paper" in text and "d4rl/hopper\tcql\t30.0\t50.0\t-20.0" in text
    assert browser.get_by_alt_text("Performance profile").bounding_box()["y"] < 600
    assert browser.get_by_alt_text("Return of each method on each dataset").count() == 1
    browser.set_viewport_size({"width": 360, "height": 700})
    opened(browser)


def test_two_hundred_runs_give_a_page_of_modest_size_and_a_pdf_with_no_stranded_heading(cli, browser):
    for number in range(200):
        make_run([number, 2 * number], seed=number % 5, name=f"r{number}", inverse_temperature=number // 5)

    rows = scores(cli, "--out", "report.html", "--pdf")

    assert [row["method"] for row in rows] == [f"iql inverse_temperature={n}" for n in reversed(range(40))]
    text = opened(browser)
    assert "Runs: 200, of which 200 finished" in text and "won all 25 pairs" in text
    assert browser.locator("table >> nth=0").locator("tr").count() == 41
    assert Path("report.html").stat().st_size < 2_000_000
    assert "r199" in pdf_text("scores.pdf")


def test_no_heading_ends_a_page_wherever_it_falls():
    section = [Heading("Section"), Text("word " * 150), Heading("Part", 3), Table(["a"], [["cell " * 200]] * 4)]
    for lines in range(40, 58, 2):
        Path("one.pdf").write_bytes(as_pdf([*[Text("filler")] * lines, *section], "title"))
        pages = [page.extract_text() for page in pypdf.PdfReader("one.pdf").pages]
        assert all(("Section" in page) == ("Part" in page) and ("Part" not in page or "cell" in page) for page in pages)


def test_table_too_wide_for_the_pdf_goes_on_below():
    names = [f"c{column}" for column in range(11)]
    Path("wide.pdf").write_bytes(as_pdf([Table(["first", *names], [], caption="Below.")], "title"))
    assert pdf_text("wide.pdf") == "1 first c0 c1 c2 c3 c4 c5 first c6 c7 c8 c9 c10 Below."


def test_any_logged_metric_is_drawn_and_success_rates_get_a_table(cli, browser, monkeypatch):
    titles, draw = [], diagnostics.curves_figure
    monkeypatch.setattr(diagnostics, "curves_figure", lambda p, *a, **k: titles.extend(p) or draw(p, *a, **k))
    for seed, rate in enumerate([0.2, 0.6]):
        make_run([1, 2], seed=seed, metrics={"train/my/own_$loss": 1, "validation/other": 2, "eval/success_rate": rate})

    cli("report", "runs").ok()

    text = opened(browser)
    assert "40.0 ± 28.3" in text and "40.0%" in text and "Predicted" not in text
    assert {"my/own_$loss", "other"} <= {panel.title for panel in titles}


def test_extended_run_is_shown_and_repeated_in_the_same_stages(cli, browser):
    run = make_run([1, 2, 3])
    run.extend(30)
    run.set_status(state="finished")

    cli("report", "runs").ok()

    assert "finished; extended from 20 to 30 updates" in opened(browser)
    assert re.fullmatch(
        r"offline-rl train iql .* --out (\S+) steps=20 && offline-rl resume \1 steps=30",
        browser.inner_text("td.code >> nth=-1"),
    )


def test_hostile_text_stays_text_in_every_format(cli, browser):
    reference = Reference(low=0, high=1, name=HOSTILE)
    make_run([1, -2], name=HOSTILE, data={"reference": reference, "environment": {"id": HOSTILE}})
    make_run([1], state="failed", reason=HOSTILE, seed=1, data={"reference": reference, "environment": {"id": HOSTILE}})

    outputs = [word for suffix in ("html", "pdf", "csv", "md", "tex") for word in ("--out", f"report.{suffix}")]
    cli("report", "runs", "--title", HOSTILE, *outputs).ok()

    assert opened(browser).count(HOSTILE) == 6 and browser.title() == HOSTILE
    assert HOSTILE in pdf_text()
    (row,) = csv.DictReader(Path("report.csv").read_text().splitlines())
    assert (row["reference"], row["mean"]) == (f"'{HOSTILE}", "-2.0")
    assert r"\<script\>alert(1)\<!--" in Path("report.md").read_text()
    assert r"\& \_z\_ \ensuremath{|} 50\%" in Path("report.tex").read_text()


def test_bad_paths_are_refused_and_a_damaged_run_is_passed_over(cli):
    cli("report", "absent").refused("No runs in absent")
    make_run([1, 2])
    make_run([1, 2], seed=1, name="damaged")
    cli("report", "runs", "--out", "report.docx").refused(".html, .pdf")
    Path("runs/damaged/run.json").write_text("{")
    assert "Passing over runs/damaged" in cli("report", "runs", "--out", "t.csv").ok().err
    make_run([1, 2], seed=2, name="misnamed").path.joinpath("method.json").write_text("{")
    assert "cannot be read are left out: misnamed" in markdown(cli)[1]
    cli("report", "runs/misnamed").refused("method.json")


@pytest.mark.parametrize("blocked", ["second.tex", "figures/curves.svg", "runs.csv"])
def test_outputs_are_written_all_or_none(cli, blocked):
    make_run([1, 2])
    Path("first.md").write_text("old")
    Path(blocked).mkdir(parents=True)
    before = sorted(Path().rglob("*"))

    outputs = ["--out", "first.md", "--out", "second.tex", "--figures", "figures", "--data", "runs.csv"]
    cli("report", "runs", *outputs).refused(blocked)

    assert Path("first.md").read_text() == "old" and sorted(Path().rglob("*")) == before


def test_no_flag_is_ignored_and_no_output_replaces_another_file_of_the_command(cli):
    make_run([1, 2])
    Path("refs.csv").write_text("dataset,low,high\nbuiltin/hopper/medium-v0,0,1\n")

    assert "--title has no effect" in cli("report", "runs", "--out", "t.csv", "--title", "T").ok().err
    assert "--spread shapes" in cli("report", "runs", "--out", "t.tex", "--long", "--spread", "interval").ok().err
    cli("report", "runs", "--out", "t.csv", "--data", "t.csv").refused("named twice")
    cli("report", "runs", "--out", "refs.csv", "--references", "refs.csv").refused("named twice")
    cli("report", "runs", "--data", "t.xlsx").refused(".csv, .parquet")
    cli("report", "runs", "--figures", "refs.csv").refused("takes a folder")
