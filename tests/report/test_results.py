"""Which runs count, and what a report says of those that do not."""

from pathlib import Path

import pytest

import offline_rl
from tests.support.results import make_run, markdown, opened, pdf_text, scores


def test_final_scores_are_the_default():
    for seed, final in enumerate([1, 2, 3, 4, 90]):
        make_run([100 + seed, final], seed=seed)

    (row,) = scores()

    assert (row.score, row.seeds, row.mean, row.iqm) == ("final", 5, 20, 3)
    assert row.mean_low < 20 < row.mean_high


def test_best_scores_are_labelled():
    make_run([100, 1])
    (row,) = scores(best=True)
    assert (row.score, row.mean) == ("best-checkpoint", 100)
    assert "Mean best-checkpoint return" in markdown(best=True)[1]


@pytest.fixture
def uneven_runs():
    make_run([5, 10], seed=0)
    make_run([5, 10], seed=0, threads=2)
    make_run([999], seed=1, state="running")
    make_run([float("nan")], seed=2, state="failed", reason="Training diverged")
    make_run([], "cql", seed=3, state="new")


def test_unfinished_failed_absent_and_repeated_seeds_are_not_counted(uneven_runs):
    iql, cql = scores()
    assert (iql.seeds, iql.mean, iql.missing_seeds) == (1, 10, "1 (killed), 2 (failed), 3 (absent)")
    assert (cql.seeds, cql.mean) == (0, None)


def test_page_says_why_a_run_is_not_counted(uneven_runs, browser):
    offline_rl.report("runs", pdf=True)
    text = opened(browser)
    assert "failed at update 10: Training diverged" in text
    assert "a repeat, left out" in text
    assert "nan" not in text


def test_other_content_or_evaluation_is_not_pooled():
    make_run([0, 1], seed=0)
    make_run([0, 2], seed=1, data={"fingerprint": "f" * 64})
    make_run([0, 3], seed=2, eval_episodes=50)

    table, below = markdown()

    assert sorted(row["iql"] for row in table.values()) == ["1.00", "2.00", "3.00"]
    assert "content=ffffffff" in str(table)
    assert "no aggregate, since one dataset is here more than once" in below
    assert "50 episodes of Hopper-v5, reset seeds from 1000000" in below


def test_runs_scored_in_another_maze_or_simulator_are_flagged():
    def maze(row):
        return {"id": "AntMaze_UMaze-v4", "kwargs": {"maze_map": [[1, 1, 1, 1], row, [1, 0, 0, 1], [1, 1, 1, 1]]}}

    data = {"environment": maze([1, 0, 1, 1]), "eval_environment": maze([1, 1, 0, 1])}
    make_run([0, 1], seed=0, data=data)
    for seed, version in ((1, "3.2.3"), (2, "3.11.0")):
        make_run([0, 5], seed=seed, data=data, attempt={"simulators": {"mujoco": version}})

    _, below = markdown()

    assert {row.dataset.split()[1]: row.mean for row in scores()} == {"(maze=other)": 1, "(maze=data's)": 5}
    assert "An earlier release scored" in below
    assert "different versions of mujoco" in below


@pytest.mark.parametrize("file", ["run.json", "config.yaml", "method.json", "metrics.jsonl", "status.json"])
@pytest.mark.parametrize("suffix", ["md", "tex", "csv"])
def test_damaged_run_is_named_in_the_table(file, suffix):
    make_run([1, 2], name="sound")
    damaged = make_run([1, 50], seed=1, name="broken-one")
    (damaged.path / file).write_text("{\n")

    report = offline_rl.report("runs", out=f"table.{suffix}")

    assert "broken-one" in Path(f"table.{suffix}").read_text()
    assert report.scores[0].mean == 2


def test_run_that_lost_its_record_is_named():
    make_run([1, 2])
    (make_run([1, 2], seed=1, name="broken").path / "run.json").unlink()
    assert "The run broken cannot be read" in markdown()[1]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["run.json", "estimates.json", "predictions.json"])
def test_every_damaged_run_is_named_in_the_document(file):
    make_run([1, 2])
    for number in range(6):
        (make_run([1, 2], seed=number + 1, name=f"sweep{number}/broken").path / file).write_text("{")

    offline_rl.report("runs", pdf=True)

    for number in range(6):
        assert f"run sweep{number}/broken" in Path("report.html").read_text()
        assert f"run sweep{number}/broken" in pdf_text()


def test_lone_damaged_run_is_refused(cli):
    (make_run([1, 2]).path / "method.json").write_text("{")
    cli("report", "runs").refused("method.json")
