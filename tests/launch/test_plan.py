"""Submitting a sweep again."""

from pathlib import Path

import pytest

from offline_rl._launch.grid import expand
from offline_rl._launch.plan import make_plan, runs_in
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.commands import SMALL, TINY
from tests.support.sweeps import dry_run, plan_of, prepare


def test_same_grid_has_the_same_folder_whatever_its_seeds(cli):
    folder = dry_run(cli, "cql")["sweep"]
    assert dry_run(cli, "cql", "--seeds", "0-9")["sweep"] == folder
    assert dry_run(cli, "cql", "steps=5")["sweep"] != folder


def import_log(cli, reward):
    rows = [f"{step},{step / 10},{reward},{int(step % 3 == 2)}" for step in range(9)]
    Path("log.csv").write_text("\n".join(["observation,action,reward,terminated", *rows]))
    cli("import", "log.csv", "--name", "log-v0", "--force", "--yes").ok()


def test_changed_dataset_is_not_called_finished(cli):
    arguments = ["bc", "--dataset", "log-v0", *SMALL, "steps=1"]
    import_log(cli, reward=1)
    prepare(cli, *arguments)
    import_log(cli, reward=2)

    for more in (["--local"], ["--dry-run"], ["--local", "--seeds", "7"], ["--dry-run", "--seeds", "7"]):
        cli("submit", *arguments, *more).refused("content of log-v0 changed", "another --out")

    assert prepare(cli, *arguments, "--out", "new")["runs"][0]["start"]
    import_log(cli, reward=1)
    assert plan_of(cli, *arguments) == [("finished", False, None)]


def test_default_folder_is_found_by_its_runs_when_a_release_adds_a_setting(cli):
    arguments = ["iql", *TINY, "expectile=0.6,0.8"]
    old = Path(prepare(cli, *arguments)["sweep"]).rename("runs/sweep-iql-0123abcd")  # As another release hashed it.
    broken = Path("runs/sweep-iql-00000000/run")
    broken.mkdir(parents=True)
    (broken / "run.json").write_text("{")

    facts = dry_run(cli, *arguments, "--seeds", "0-1")

    assert facts["sweep"] == str(old)
    assert [run["found"] for run in facts["runs"]] == ["finished", "new"] * 2
    assert dry_run(cli, *arguments, "discount=0.5")["sweep"] != str(old)


def test_more_steps_extend_runs_unless_the_grid_compares_lengths(cli):
    arguments = ["iql", *TINY]
    folder = prepare(cli, *arguments, "steps=100")["sweep"]

    assert plan_of(cli, *arguments, "steps=200", "--seeds", "0-1") == [("finished", True, 100), ("new", True, None)]
    assert "follow a schedule" in cli("submit", *arguments, "steps=200", "--dry-run").err
    assert plan_of(cli, *arguments, "steps=100,200") == [("finished", False, None), ("new", True, None)]
    assert plan_of(cli, *arguments, "steps=200,300") == [("new", True, None)] * 2
    assert dry_run(cli, *arguments, "steps=50")["sweep"] != folder

    facts = prepare(cli, *arguments, "steps=200")
    assert facts["sweep"] == folder
    assert Run.open(Path(facts["runs"][0]["run"])).settings.steps == 200
    assert plan_of(cli, *arguments, "steps=200") == [("finished", False, None)]
    assert "start afresh" in cli("submit", *arguments, "steps=100", "--dry-run").err


@pytest.mark.slow
def test_extended_sweep_equals_one_that_was_long_from_the_start(cli):
    arguments = ["bc", *TINY, "--preset", "published", "log_every=2", "eval_episodes=0", "keep_policies=1"]
    arguments.remove("eval_episodes=2")
    cli("train", *arguments, "steps=8", "--out", "whole").ok()
    (first,) = cli("submit", *arguments, "steps=4", "--local", "--json").json()["runs"]

    (second,) = cli("submit", *arguments, "steps=8", "--local", "--json").json()["runs"]

    assert (second["run"], second["extends_from"]) == (first["run"], 4)
    path = Path(second["run"])
    assert [attempt["step"] for attempt in Run.open(path).attempts.read()] == [0, 4]
    for name in ("metrics.jsonl", "policies/last.safetensors"):
        assert (path / name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.parametrize(("automatic", "n_steps"), [(("n_step",), [3, 3]), ((), [5, 5])], ids=["chosen", "given"])
def test_sweep_keeps_what_auto_chose_for_its_earlier_runs(cli, automatic, n_steps):
    folder = Path(prepare(cli, "iql", *TINY, "n_step=3")["sweep"])
    (run,) = runs_in(folder)
    run.save_record(automatic=automatic)
    overrides = dict(word.split("=") for word in SMALL) | {"dataset": EMBEDDED_ID, "n_step": 5, "seed": "0-1"}
    specs = [spec._replace(automatic=("n_step",)) for spec in expand(["iql"], overrides, [], None)]

    plan = make_plan(specs, folder, runs_in(folder))

    assert [planned.spec.settings.n_step for planned in plan] == n_steps
    assert [planned.to_start for planned in plan] == [not automatic, True]
