import json
import signal
from pathlib import Path

import pytest

from offline_rl._runs.run import Run
from offline_rl._runs.wandb_logger import WandbLogger
from tests.support.commands import TINY, ended, started, wait_until
from tests.support.wandb_server import offline_rows, wandb_cli

RUN = Path("run")
TRAIN = ["train", "iql", *TINY, "--wandb", "--out", RUN, "log_every=10", "inverse_temperature=1"]


def warnings_in(result):
    return [line for line in result.ok().err.splitlines() if line.startswith("warning:")]


@pytest.mark.slow
def test_without_a_key_it_goes_offline_and_says_how_to_sync(cli):
    (warning,) = warnings_in(cli(*TRAIN, "steps=30"))

    assert "no API key" in warning
    assert "offline-rl sync" in warning
    ours = [(row["step"], row["train/td_loss"]) for row in Run.open(RUN).metrics.read()]
    assert [(row["step"], row["train/td_loss"]) for row in offline_rows(RUN, "step,train/td_loss")] == ours
    (folder,) = RUN.glob("wandb/offline-run-*")
    config = json.loads(wandb_cli("leet", "summary", folder))["config"]
    assert config["expectile"] == 0.7
    assert config["dataset_fingerprint"] == Run.open(RUN).record.dataset.fingerprint


@pytest.mark.slow
def test_online_run_reaches_the_server(cli, wandb_server):
    assert warnings_in(cli(*TRAIN, "steps=30", "wandb_project=study", "wandb_group=first")) == []

    run_id = Run.open(RUN).record.id
    assert wandb_server.steps(run_id) == [10, 20, 30]
    assert (wandb_server.runs[run_id]["project"], wandb_server.runs[run_id]["groupName"]) == ("study", "first")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["closed", "hang", "hang-api", 401])
def test_a_broken_server_gives_one_warning_and_a_finished_run(cli, wandb_server, monkeypatch, fault):
    wandb_server.fault = fault
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    if fault == "closed":
        monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")

    (warning,) = warnings_in(cli(*TRAIN, "steps=30"))

    assert "offline-rl sync" in warning
    assert Run.open(RUN).status().state == "finished"
    wandb_server.fault = None
    monkeypatch.setenv("WANDB_BASE_URL", wandb_server.url)
    monkeypatch.delenv("WANDB_INIT_TIMEOUT")
    cli("sync", RUN).ok()
    assert wandb_server.steps(Run.open(RUN).record.id) == [10, 20, 30]


@pytest.mark.slow
def test_rows_that_the_server_did_not_take_are_not_called_sent(cli, wandb_server, monkeypatch):
    wandb_server.refuses_rows = True
    (warning,) = warnings_in(cli(*TRAIN, "steps=30"))
    assert "offline-rl sync" in warning

    with monkeypatch.context() as patch:
        patch.setenv("WANDB_FINISH_TIMEOUT", "1")
        cli("sync", RUN).refused("Uploading run failed")

    wandb_server.refuses_rows = False
    cli("sync", RUN).ok()
    assert wandb_server.steps(Run.open(RUN).record.id) == [10, 20, 30]


def interrupt(arguments, number, after_rows):
    with started(*arguments) as process:
        state = RUN / "wandb" / "mirror.json"
        wait_until(lambda: state.exists() and json.loads(state.read_text())["written"] > after_rows)
        process.send_signal(number)
        assert ended(process).code != 0
    with WandbLogger(Run.open(RUN)).locked():  # The mirror outlives a killed run, to send its last rows.
        return json.loads(state.read_text())["written"]


@pytest.mark.slow
@pytest.mark.parametrize("modes", [("offline",) * 4, ("online", "offline", "online", "online")], ids="-".join)
def test_run_interrupted_three_times_is_one_run_with_each_step_once(cli, wandb_server, monkeypatch, modes):
    arguments = [*TRAIN, "steps=1e6", "checkpoint_every=250", "eval_episodes=0"]
    rows = 0
    arguments.remove("eval_episodes=2")
    for mode, number in zip(modes, (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT), strict=True):
        monkeypatch.setenv("WANDB_MODE", mode)
        rows = interrupt(arguments, number, after_rows=rows)
        arguments = ["resume", RUN]
    run = Run.open(RUN)
    steps = [row["step"] for row in run.metrics.read()]
    assert steps == list(range(10, steps[-1] + 1, 10))

    if modes[-1] == "offline":
        assert [row["step"] for row in offline_rows(RUN)] == steps
        monkeypatch.delenv("WANDB_MODE")
        cli("sync", RUN).ok()
    assert list(wandb_server.runs) == [run.record.id]
    assert wandb_server.steps(run.record.id) == steps
    cli("sync", RUN).ok()
    assert wandb_server.steps(run.record.id) == steps


@pytest.mark.slow
def test_wandbs_own_sync_uploads_the_offline_files(cli, wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    cli(*TRAIN, "steps=30").ok()
    monkeypatch.delenv("WANDB_MODE")

    wandb_cli("sync", *RUN.glob("wandb/offline-run-*"))

    assert wandb_server.steps(Run.open(RUN).record.id) == [10, 20, 30]


def test_sync_without_a_key_says_so(cli):
    cli("train", "iql", *TINY, "--out", RUN, "steps=1").ok()
    assert not (RUN / "wandb").exists()
    cli("sync", RUN).refused("no API key", "wandb login")


def test_sync_waits_for_a_slow_server_as_long_as_the_user_says(cli, wandb_server, monkeypatch):
    cli("train", "bc", *TINY, "--out", RUN, "steps=1").ok()
    wandb_server.delay = 3.1
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_INIT_TIMEOUT", "1")
        cli("sync", RUN).refused("Uploading run failed", "WANDB_INIT_TIMEOUT")

    cli("sync", RUN).ok()

    assert wandb_server.steps(Run.open(RUN).record.id) == [1]


def test_sync_goes_on_after_a_run_that_fails(cli, wandb_server, monkeypatch):
    for name in ("closed", "open"):
        cli("train", "bc", *TINY, "--out", f"runs/{name}", "steps=1", f"wandb_project={name}").ok()
    wandb_server.refused_projects = {"closed"}
    monkeypatch.setenv("WANDB_PROJECT", "other")

    result = cli("sync", "runs", "--json")

    assert result.code == 1
    assert "Uploading runs/closed failed" in result.err
    assert "WANDB_PROJECT is not used" in result.err
    assert [(run["rows"], bool(run["error"])) for run in json.loads(result.out)] == [(0, True), (1, False)]
    assert wandb_server.steps(Run.open(Path("runs/open")).record.id) == [1]


def test_extended_run_reaches_the_server_with_its_new_length_and_no_step_skipped(cli, wandb_server):
    cli("train", "bc", *TINY, "--out", RUN, "steps=15", "log_every=10").ok()
    cli("sync", RUN).ok()
    run = Run.open(RUN)
    first, last = run.metrics.read()
    run.extend(30)
    run.metrics.replace([first, last | {"step": 20}, last | {"step": 30}])  # The row at the former end has gone.

    cli("sync", RUN).ok()

    assert wandb_server.steps(run.record.id) == [10, 15, 20, 30]
    assert json.loads(wandb_server.runs[run.record.id]["config"])["steps"]["value"] == 30
