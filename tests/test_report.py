import csv
import shlex
from pathlib import Path

import pypdf
import pytest

from offline_rl._config.dataset_ids import EMBEDDED_ID
from offline_rl._config.manifest import Reference
from offline_rl._config.resolve import resolve
from offline_rl._data.fetch import fetch
from offline_rl._runs.folder import Run
from tests.support.commands import TINY
from tests.support.runs import outcome

HOSTILE = """=1+1 <script>alert(1)<!-- "a" 'b' $(x) $\\y$ & _z_ | 50%"""


@pytest.fixture
def make_run():
    """A run folder with chosen returns, at updates 10, 20 and so on."""
    embedded, count = fetch(EMBEDDED_ID).manifest, iter(range(1000))

    def make(returns, algorithm="iql", state="finished", name=None, data=None, reason=None, **overrides):
        dataset = embedded.model_copy(update=data or {})
        settings = resolve(algorithm, {"steps": 20, "dataset": dataset.dataset_id} | overrides)
        run = Run.create(Path("runs") / (name or f"r{next(count):03}"), settings, dataset)
        values = {"train/td_loss": 1.0, "eval/predicted_q": 30.0, "eval/discounted_return": 50.0}
        run.metrics.replace([{"step": 10 * n, "eval/return": value} | values for n, value in enumerate(returns, 1)])
        run.set_status(state=state, step=10 * len(returns), reason=reason)

    return make


def scores(cli, *arguments):
    return cli("report", "runs", "--out", "scores.csv", "--json", *arguments).json()["scores"]


def opened(browser, path="report.html"):
    """The page's text, after checking that it loads cleanly and needs nothing outside itself."""
    faults = []
    browser.on("console", lambda message: faults.append(message.text))
    browser.on("pageerror", faults.append)
    browser.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    browser.on("request", lambda r: r.is_navigation_request() or r.url.startswith("data:") or faults.append(r.url))
    browser.goto(Path(path).absolute().as_uri())
    assert faults == []
    assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert browser.evaluate("document.scripts.length === 0 && document.documentElement.scrollWidth <= innerWidth")
    return browser.inner_text("body")


def pdf_text(path="report.pdf"):
    return " ".join(" ".join(page.extract_text() for page in pypdf.PdfReader(path).pages).split())


def test_real_run_gives_a_page_whose_command_reproduces_it(cli, browser):
    cli("train", "cql", *TINY, "steps=8", "eval_every=4", "target_gap=2", "--seed", 3, "--out", "run").ok()

    cli("report", "run", "--pdf").ok()

    text, fingerprint = opened(browser), Run.open(Path("run")).record.dataset.fingerprint
    for words in ("Final scores", "Learning curves", "Predicted and real value", "Losses", fingerprint):
        assert words in text and words in pdf_text()
    assert "[" not in browser.inner_text("table >> nth=0")
    assert browser.locator("img").count() == 2
    cli(*shlex.split(browser.inner_text("td.code >> nth=-1"))[1:], "--out", "again").ok()
    assert outcome(Path("again")) == outcome(Path("run"))


def test_final_scores_are_the_default_and_best_ones_are_labelled(cli, make_run):
    for seed, final in enumerate([1, 2, 3, 4, 90]):
        make_run([100 + seed, final], seed=seed)

    (final,), (best,) = scores(cli), scores(cli, "--best", "--out", "best.md")

    assert (final["score"], final["seeds"], final["mean"], final["iqm"]) == ("final", 5, 20, 3)
    assert final["mean_low"] < 20 < final["mean_high"]
    assert (best["score"], best["mean"]) == ("best-checkpoint", 102)
    assert "Mean best-checkpoint return" in Path("best.md").read_text()


def test_unfinished_failed_absent_and_repeated_seeds_are_flagged_not_counted(cli, make_run, browser):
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


def test_other_content_or_evaluation_is_not_pooled_and_the_protocol_is_stated(cli, make_run):
    make_run([0, 1], seed=0)
    make_run([0, 2], seed=1, data={"fingerprint": "f" * 64})
    make_run([0, 3], seed=2, eval_episodes=50)

    rows = scores(cli, "--out", "table.md")

    assert sorted((row["mean"], row["seeds"]) for row in rows) == [(1, 1), (2, 1), (3, 1)]
    assert len({row["dataset"] for row in rows}) == 3
    table, _, protocol = Path("table.md").read_text().partition("\n\n")
    assert "content=ffffffff" in table and "50 episodes of Hopper-v5, reset seeds from 1000000" in protocol


def test_methods_are_compared_within_and_across_datasets(cli, make_run, browser):
    for name, high in (("d4rl/hopper", 200), ("minari/hopper", 400)):
        data = {"dataset_id": name, "fingerprint": name, "reference": Reference(low=0, high=high, name="a paper")}
        for seed in range(2):
            make_run([0, 100], "cql", seed=seed, data=data)
            make_run([0, 40 + 60 * seed], "iql", seed=seed, data=data)

    cli("report", "runs").ok()

    text = opened(browser)
    assert "cql\t37.5 [37.5, 37.5]" in text  # The mean of 50 and 25.
    assert "d4rl/hopper\tcql\tiql\t0.75 [0.50, 1.00]" in text
    assert "100 is 400, from a paper" in text and "d4rl/hopper\tcql\t30.0\t50.0\t-20.0" in text
    assert browser.get_by_alt_text("Return of cql on each dataset").count() == 1


def test_two_hundred_runs_give_a_page_of_modest_size(cli, make_run, browser):
    for number in range(200):
        make_run([number, 2 * number], seed=number % 5, inverse_temperature=number // 5)

    rows = scores(cli, "--out", "report.html", "--pdf")

    assert [row["method"] for row in rows] == [f"iql inverse_temperature={n}" for n in reversed(range(40))]
    assert "Runs: 200, of which 200 finished" in opened(browser)
    assert Path("report.html").stat().st_size < 2_000_000
    assert "r199" in pdf_text("scores.pdf")


def test_hostile_text_stays_text_in_every_format(cli, make_run, browser):
    reference = Reference(low=0, high=1, name=HOSTILE)
    make_run([1, -2], name=HOSTILE, data={"reference": reference, "environment": {"id": HOSTILE}})
    make_run([1], state="failed", reason=HOSTILE, seed=1, data={"reference": reference, "environment": {"id": HOSTILE}})

    outputs = [word for suffix in ("html", "pdf", "csv", "md", "tex") for word in ("--out", f"report.{suffix}")]
    cli("report", "runs", "--title", HOSTILE, *outputs).ok()

    assert opened(browser).count(HOSTILE) == 5 and browser.title() == HOSTILE
    assert HOSTILE in pdf_text()
    (row,) = csv.DictReader(Path("report.csv").read_text().splitlines())
    assert (row["reference"], row["mean"]) == (f"'{HOSTILE}", "-2.0")
    assert r"\<script\>alert(1)\<!--" in Path("report.md").read_text()
    assert r"\$\textbackslash{}y\$ \& \_z\_ \textbar{} 50\%" in Path("report.tex").read_text()


def test_bad_paths_are_refused_and_a_damaged_run_is_passed_over(cli, make_run):
    cli("report", "absent").refused("No runs in absent")
    make_run([1, 2])
    make_run([1, 2], seed=1, name="damaged")
    cli("report", "runs", "--out", "report.docx").refused(".html, .pdf")
    Path("runs/damaged/run.json").write_text("{")
    assert "Passing over runs/damaged" in cli("report", "runs", "--out", "t.csv").ok().err
