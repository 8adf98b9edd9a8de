"""Which files a report writes, from the command line and from Python."""

from pathlib import Path

import pytest

import offline_rl
from tests.support.results import make_run
from tests.support.sweeps import snapshot


@pytest.mark.parametrize("blocked", ["second.tex", "figures/curves.svg", "runs.csv"])
def test_outputs_are_written_all_or_none(cli, blocked):
    make_run([1, 2])
    Path("first.md").write_text("old")
    Path(blocked).mkdir(parents=True)
    before = snapshot()

    outputs = ["--out", "first.md", "--out", "second.tex", "--figures", "figures", "--data", "runs.csv"]
    cli("report", "runs", *outputs).refused(blocked)

    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "No runs in absent"),
        (["--out", "report.docx"], ".html, .pdf"),
        (["--out", "t.csv", "--data", "t.csv"], "named twice"),
        (["--out", "refs.csv", "--references", "refs.csv"], "named twice"),
        (["--data", "t.xlsx"], ".csv, .parquet"),
        (["--figures", "refs.csv"], "takes a folder"),
    ],
)
def test_refused_report_changes_nothing(cli, arguments, words):
    make_run([1, 2])
    Path("refs.csv").write_text("dataset,low,high\nbuiltin/hopper/medium-v0,0,1\n")
    before = snapshot()
    cli("report", "runs", *arguments).refused(words)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--out", "t.csv", "--title", "T"], "--title has no effect"),
        (["--out", "t.tex", "--long", "--spread", "interval"], "--spread shapes"),
        (["--out", "t.csv", "--json", "--scale", "return"], "--scale shapes"),
    ],
)
def test_flag_that_does_nothing_is_named(cli, arguments, words):
    make_run([1, 2])
    assert words in cli("report", "runs", *arguments).ok().err


def test_function_takes_a_list_of_runs_and_prints_nothing(capfd):
    paths = [make_run([0, final], seed=final).path for final in (1, 3)]
    capfd.readouterr()

    report = offline_rl.report(paths, out=Path("t.md"))

    assert report.files == (Path("t.md"),)
    assert "2.00 ± 1.41" in repr(report)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("arguments", [{"scale": "percent"}, {"spread": "se"}, {"out": (), "pdf": True}])
def test_function_refuses_what_it_would_ignore(arguments):
    with pytest.raises(offline_rl.OfflineRLError):
        offline_rl.report(make_run([1, 2]).path, **arguments)
