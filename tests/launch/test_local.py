"""Sweeps on this machine."""

import os
import signal
from pathlib import Path

import pytest

from offline_rl._launch.local import gpu_variables
from offline_rl._runs.run import Run
from tests.support.commands import TINY, ended, started, wait_until
from tests.support.runs import outcome, rows_in
from tests.support.sweeps import prepare, put_on_path, snapshot


@pytest.mark.slow
def test_local_sweep_equals_single_runs_and_is_one_wandb_group(cli, wandb_server):
    arguments = ["submit", "iql", *TINY, "steps=9", "log_every=3", "--local", "--out", "study"]
    cli(*arguments, "reward_scale=1,1e30", "--seeds", "3").refused("1 of 2 runs failed", "offline-rl status study")
    cli("train", "iql", *TINY, "steps=9", "log_every=3", "reward_scale=1", "seed=3", "--out", "single").ok()

    facts = cli(*arguments, "reward_scale=1", "--seeds", "3-4", "--json").json()

    assert [(run["found"], run["start"]) for run in facts["runs"]] == [("finished", False), ("new", True)]
    assert outcome(Path(facts["runs"][0]["run"])) == outcome(Path("single"))
    assert sorted(result["rows"] for result in cli("sync", "study", "--json").json()) == [0, 3, 3]
    assert [run["groupName"] for run in wandb_server.runs.values()] == ["study"] * 2


@pytest.mark.slow
def test_local_sweep_can_be_watched_killed_and_cancelled(cli):
    arguments = ["submit", "iql", *TINY, "log_every=5", "--seeds", "0-2", "--local", "--parallel", 1, "--out", "s"]
    arguments.append("sampler=laber")  # So that they form no population.

    def states():
        return [(run["state"], run["reason"]) for run in cli("status", "s", "--json").json()]

    with started(*arguments) as process:
        first = Path("s/iql-builtin-hopper-medium-v0-seed0")
        second = Path("s/iql-builtin-hopper-medium-v0-seed1")
        wait_until(lambda: rows_in(first))
        assert [state for state, _ in states()] == ["running", "queued", "queued"]
        assert "Ran 0 of 3 runs" in cli(*arguments).ok().out
        os.kill(Run.open(first).attempts.read()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: rows_in(second))
        cli("cancel", "s").ok()
        followed = cli("logs", second, "--follow").ok().out
        ended(process).refused("1 of 3 runs failed")

    assert states() == [("failed", "killed by SIGKILL; it may have run out of memory"), *[("cancelled", None)] * 2]
    assert "Training iql" in followed
    assert "Stopped at update" in followed


def test_local_runs_spread_over_the_gpus_and_know_their_share(cli, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    listing = "GPU 0: A100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)\n  MIG 3g.20gb     Device  0: (UUID: MIG-c)"
    put_on_path(monkeypatch, "nvidia-smi", f"echo '{listing}'")
    Path("python").write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $OFFLINE_RL_GPU_SHARE"')
    Path("python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(Path("python").absolute()))

    cli("submit", "iql", *TINY, "sampler=per", "--seeds", "0-2", "--local", "--parallel", 3, "--out", "s")
    cli("submit", "iql", *TINY, "--seeds", "0-3", "--local", "--parallel", 3, "--out", "batched")

    logs = [log.read_text().strip() for log in sorted(Path("s").glob("*/train.log"))]
    assert logs == ["GPU-a 2", "MIG-c 1", "GPU-a 2"]
    assert [log.read_text().strip() for log in sorted(Path("batched").glob("*/train.log"))] == ["GPU-a 1", "MIG-c 1"]


def test_run_that_names_its_gpu_is_not_moved():
    assert gpu_variables(["3", "5"], "cuda:1", slot=0, slots=4) == {"OFFLINE_RL_GPU_SHARE": "4"}


def test_train_on_a_busy_folder_is_refused_and_changes_nothing(cli):
    (facts,) = prepare(cli, "bc", *TINY, "steps=2", "--out", "s")["runs"]
    run = Run.open(Path(facts["run"]))
    run.set_status(state="running")
    before = snapshot()

    with run.locked():
        cli("train", "bc", *TINY, "steps=2", "--seeds", "0-1", "--out", "s").refused("already running")

    assert snapshot() == before
