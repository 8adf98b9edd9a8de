"""What the page and the PDF hold."""

import re
import shlex
from pathlib import Path

import pytest

import offline_rl
from offline_rl._auto.preset import resolve_on_data
from offline_rl._report import figures, provenance, sections
from offline_rl._report.methods import without
from offline_rl._report.provenance import reproducing_command
from offline_rl._report.results import Results
from offline_rl._runs.run import Run
from offline_rl._settings.resolve import parse_overrides
from offline_rl._settings.schema import OPERATIONAL
from offline_rl._train.lifecycle import create_run
from tests.support.commands import TINY
from tests.support.datasets import write_minari
from tests.support.results import dataset, make_run, opened, pdf_text
from tests.support.runs import outcome


def test_real_run_gives_a_page_whose_command_reproduces_it(cli, browser):
    cli("train", "cql", *TINY, "steps=8", "eval_every=4", "target_gap=2", "--seed", 3, "--out", "run").ok()

    cli("report", "run", "--pdf").ok()

    text = opened(browser)
    fingerprint = Run.open(Path("run")).record.dataset.fingerprint
    for words in ("Final scores", "Learning curves", "Predicted and real value", "Losses", fingerprint):
        assert words in text
        assert words in pdf_text()
    assert "[" not in browser.inner_text("table >> nth=0")
    assert browser.locator("img").count() == 3
    cli(*shlex.split(browser.inner_text("td.code >> nth=-1"))[1:], "--out", "again").ok()
    assert outcome(Path("again")) == outcome(Path("run"))


@pytest.mark.parametrize("presets", [["defaults"], ["published"], ["auto"]])
@pytest.mark.parametrize("name", ["test/plain-v0", "D4RL/antmaze/umaze-v1"])
def test_command_gives_the_runs_settings_whatever_its_preset(name, presets):
    write_minari(dataset_id=name)
    settings, _ = resolve_on_data("iql", {"dataset": name, "discount": 0.99}, presets)
    _, _, algorithm, _, dataset_id, _, preset, _, seed, *words = shlex.split(
        reproducing_command(create_run(settings, Path("run")))
    )
    again, _ = resolve_on_data(algorithm, parse_overrides(words, dataset=dataset_id, seed=seed), [preset])
    assert without(OPERATIONAL, again.model_dump()) == without(OPERATIONAL, settings.model_dump())


def test_page_compares_methods_across_datasets(browser):
    for name, high in (("d4rl/hopper", 200), ("minari/hopper", 400)):
        for seed, other in enumerate([40, 40, 100, 100, 160]):
            make_run([0, 100], "cql", seed=seed, data=dataset(name, (0, high)))
            make_run([0, other], "iql", seed=seed, data=dataset(name, (0, high)))

    offline_rl.report("runs")

    text = opened(browser)
    assert "Mean\t37.5 [37.5, 37.5]" in browser.inner_text("table >> nth=0")  # The mean of 50 and 25.
    assert "d4rl/hopper\tcql\tiql\t0.60 [" in text
    assert "all 2 shared\tcql\tiql\t0.60 [" in text
    assert "100 is 400, from a paper" in text
    assert "d4rl/hopper\tcql\t30.0\t50.0\t-20.0" in text
    assert browser.get_by_alt_text("Performance profile").bounding_box()["y"] < 600
    assert browser.get_by_alt_text("Return of each method on each dataset").count() == 1
    browser.set_viewport_size({"width": 360, "height": 700})
    opened(browser)


def test_two_hundred_runs_give_a_page_of_modest_size(browser):
    for number in range(200):
        make_run([number, 2 * number], seed=number % 5, name=f"r{number}", inverse_temperature=number // 5)

    report = offline_rl.report("runs", pdf=True)

    assert [row.method for row in report.scores] == [f"iql inverse_temperature={n}" for n in reversed(range(40))]
    text = opened(browser)
    assert "Runs: 200, of which 200 finished" in text
    assert "won all 25 pairs" in text
    assert browser.locator("table >> nth=0").locator("tr").count() == 41
    assert Path("report.html").stat().st_size < 2_000_000
    assert "r199" in pdf_text()


def test_any_logged_metric_is_drawn(monkeypatch):
    make_run([1, 2], metrics={"train/my/own_$loss": 1, "validation/other": 2, "eval/success_rate": 0.2})
    texts = set()
    draw = figures.curves_figure

    def spy(*arguments, **options):
        figure = draw(*arguments, **options)
        texts.update(text for axes in figure.axes for text in (axes.get_title("left"), axes.get_ylabel()))
        return figure

    monkeypatch.setattr(sections.figures, "curves_figure", spy)

    offline_rl.report("runs")

    assert {"my/own_$loss", "other", "Success rate"} <= {text.replace("\n", "") for text in texts}
    assert "Predicted" not in Path("report.html").read_text()


@pytest.fixture
def extended_run():
    run = make_run([1, 2, 3])
    run.extend(30)
    run.set_status(state="finished")
    return run


def test_extended_run_is_repeated_in_the_same_stages(extended_run):
    pattern = r"offline-rl train iql .* --out (\S+) steps=20 && offline-rl resume \1 steps=30"
    assert re.fullmatch(pattern, reproducing_command(extended_run))


def test_page_says_that_a_run_was_extended(extended_run, browser):
    offline_rl.report("runs")
    assert "finished; extended from 20 to 30 updates" in opened(browser)


def test_one_command_stands_for_a_methods_seeds_and_datasets(cli):
    for name in ("test/a-v0", "test/b-v0"):
        write_minari(dataset_id=name)
    settings = {"preset": "defaults", "steps": 1, "hidden_width": 8}
    for name in ("test/a-v0", "test/b-v0"):
        offline_rl.train("bc", name, seeds=range(3), out="runs", **settings)

    _, table = provenance.commands(Results([Path("runs")]))

    ((_, command),) = table.rows
    plan = cli(*shlex.split(command)[1:], "--out", "runs", "--dry-run", "--json").json()
    assert [run["found"] for run in plan["runs"]] == ["finished"] * 6
