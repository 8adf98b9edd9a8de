import inspect
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from offline_rl._runs.run import Run
from tests.support.commands import SMALL, TINY, ended, started, wait_until
from tests.support.datasets import ID, write_minari
from tests.support.runs import outcome, rows_in, slowing_folder
from tests.support.wandb_server import offline_rows

SWEEP = Path("sweep")
SETTINGS = [*TINY, "log_every=7", "eval_every=400", "checkpoint_every=53"]


def profile(**values):
    Path("cluster.yaml").write_text(yaml.safe_dump({"cpus": 1, "memory": "1G", "time": 60} | values))
    return ["--cluster", "cluster.yaml"]


def slow_at_first(**values):
    """A job that crawls until it is requeued, so that it is sure to be interrupted."""
    return profile(setup=[f'[ -n "$SLURM_RESTART_COUNT" ] || export PYTHONPATH={slowing_folder()}'], **values)


def submit(cli, *arguments, out=SWEEP):
    facts = cli("submit", *arguments, "--out", out, "--json").json()
    return [Path(run["run"]) for run in facts["runs"]], facts["job_ids"]


def states(cli, path=SWEEP):
    return [(run["state"], run["reason"]) for run in cli("status", path, "--json").json()]


def test_array_runs_to_its_end_under_an_awkward_name_and_from_inside_another_job(cli, cluster, monkeypatch, tmp_path):
    sweep = Path("""=a b 'c' "d" $(touch pwned) `touch pwned` #<script>;""")
    for name, value in {"SLURM_MEM_PER_CPU": "99999", "SLURM_NTASKS": "5", "SBATCH_PARTITION": "absent"}.items():
        monkeypatch.setenv(name, value)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    setup = [f"export NODE_DISK={scratch}", f"env > {tmp_path}/environment"]
    options = profile(partition="low", cpus=2, runs_per_job=2, throttle=1, stage_to="$NODE_DISK", setup=setup)
    arguments = ["cql", "iql", *TINY, "steps=5", *options]

    runs, jobs = submit(cli, *arguments, "--seeds", "0-1", out=sweep)

    assert len(runs) == 4
    assert [job.partition("_")[2] for job in jobs] == ["0", "1"]
    wait_until(lambda: states(cli, sweep)[-1] == ("queued", "JobArrayTaskLimit"), every=0.5)
    assert submit(cli, *arguments, "--seeds", "0-1", out=sweep)[1] == []
    cluster.drain()
    assert states(cli, sweep) == [("finished", None)] * 4
    assert [cluster.job(job)["JobState"] for job in jobs] == ["COMPLETED"] * 2
    assert {Run.open(run).attempts.read()[0]["threads"] for run in runs} == {1}
    assert f"Staged the data in {scratch}" in cli("logs", runs[0]).ok().out
    assert list(scratch.iterdir()) == []
    assert "99999" not in (tmp_path / "environment").read_text()
    assert not list(tmp_path.rglob("pwned"))
    again = cli("submit", *arguments, "--seeds", "0-2", "--out", sweep, "--dry-run").ok().out
    assert "Would start 2 of 6 runs (4 already finished)" in again


@pytest.mark.parametrize("event", ["time limit", "pre-emption", "node death"])
def test_interrupted_job_requeues_and_ends_bit_for_bit_the_same(cli, cluster, monkeypatch, event):
    monkeypatch.setenv("WANDB_MODE", "offline")
    # SLURM sends a one-minute job its warning after about 20 s.
    options = slow_at_first(time=1 if event == "time limit" else 60)
    (run,), (job,) = submit(cli, "iql", *SETTINGS, "steps=1000", "--wandb", *options)
    cli("train", "iql", *SETTINGS, "steps=1000", "--out", "whole").ok()
    wait_until(lambda: rows_in(run) > 8 or len(Run.open(run).attempts.read()) > 1)

    if event == "pre-emption":
        (facts,) = cli("status", SWEEP, "--json").json()
        assert (facts["state"], facts["job_id"]) == ("running", job)
        assert facts["eta_seconds"] > 0
        cluster("sbatch", "--partition=high", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")
    elif event == "node death":
        os.kill(Run.open(run).attempts.read()[0]["pid"], signal.SIGSTOP)  # It gets no chance to save.
        cluster("scontrol", "update", f"nodename={cluster.host}", "state=down", "reason=test")
        cluster("scontrol", "update", f"nodename={cluster.host}", "state=resume")
    cluster.drain()

    assert states(cli) == [("finished", None)]
    assert int(cluster.job(job)["Restarts"]) >= 1
    assert outcome(run) == outcome(Path("whole"))
    assert ("Stopped at update" in Run.open(run).log_path.read_text()) or event == "node death"
    assert [row["step"] for row in offline_rows(run)] == [row["step"] for row in Run.open(run).metrics.read()]
    assert {path.name.rpartition("-")[2] for path in run.glob("wandb/offline-run-*")} == {Run.open(run).record.id}


def test_scancel_means_stop_and_a_new_submission_goes_on(cli, cluster):
    arguments = ["iql", *SETTINGS, "steps=1000"]
    (run,), (job,) = submit(cli, *arguments, *slow_at_first())
    wait_until(lambda: rows_in(run))

    cluster("scancel", job)
    cluster.drain()

    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("CANCELLED", "0")
    assert states(cli) == [("cancelled", None)]
    stopped_at = Run.open(run).status().step
    assert submit(cli, *arguments, *profile())[0] == [run]
    cluster.drain()
    assert [attempt["step"] for attempt in Run.open(run).attempts.read()] == [0, stopped_at]
    assert stopped_at > 0
    assert states(cli) == [("finished", None)]


def test_cancelling_one_run_spares_the_other_in_its_job(cli, cluster):
    runs, jobs = submit(cli, "iql", *SETTINGS, "--seeds", "0-2", *profile(runs_per_job=2, throttle=1))
    wait_until(lambda: rows_in(runs[0]) and rows_in(runs[1]))

    assert cli("cancel", runs[0], "--json").json() == {"cancelled": [str(runs[0])]}

    wait_until(lambda: [state for state, _ in states(cli)] == ["cancelled", "running", "queued"], every=0.5)
    cli("cancel", SWEEP).ok()
    cluster.drain()
    assert states(cli) == [("cancelled", None)] * 3
    assert [cluster.job(job)["JobState"] for job in jobs] == ["CANCELLED"] * 2


def test_failures_are_explained(cli, cluster):
    (diverging,), (job,) = submit(cli, "iql", *TINY, "reward_scale=1e30", *profile())
    submit(cli, "iql", *TINY, *profile(setup="echo no such module; exit 3"), out="broken")
    cluster.drain()

    assert cluster.job(job)["JobState"] == "FAILED"
    ((state, reason),) = states(cli)
    assert state == "failed"
    assert "diverged" in reason
    assert "diverged" in cli("logs", diverging).out
    ((state, reason),) = states(cli, "broken")
    assert state == "failed"
    assert "ended as FAILED" in reason
    assert "no such module" in reason


def test_refusal_shows_sbatchs_message_and_blocks_nothing(cli, cluster):
    cli("submit", "iql", *TINY, "--out", SWEEP, *profile(partition="absent")).refused("invalid partition")
    assert not SWEEP.exists()
    submit(cli, "iql", *TINY, *profile(cpus=64))
    wait_until(lambda: states(cli) == [("queued", "PartitionConfig")], every=0.5)


def test_job_that_never_advances_stops_requeueing(cli, cluster):
    # Holding the run's lock keeps the worker from its first update.
    (path,), (job,) = submit(cli, "iql", *TINY, *profile(directives={"hold": True}))
    with Run.open(path).locked():
        cluster("scontrol", "release", job)
        for stretch in (1, 2, 3):
            log = SWEEP / "jobs" / f"{job}_0_log.out"
            wait_until(lambda n=stretch, log=log: log.exists() and log.read_text().count(": started") == n)
            cluster("scancel", "--signal=USR2", job)
        cluster.drain()

    ((state, reason),) = states(cli)
    assert state == "failed"
    assert "Raise `time`" in reason
    assert cluster.job(job)["Restarts"] == "2"


def test_eight_jobs_on_a_cold_store_convert_it_once(cli, cluster):
    write_minari()
    options = profile(directives={"hold": True})
    runs, jobs = submit(cli, "iql", "--dataset", ID, *SMALL, "steps=1", "--seeds", "0-7", *options)
    shutil.rmtree(os.environ["OFFLINE_RL_HOME"])

    cluster("scontrol", "release", jobs[0].partition("_")[0])
    cluster.drain()

    assert states(cli) == [("finished", None)] * 8
    assert sum(Run.open(run).log_path.read_text().count("Converting") for run in runs) == 1


def test_submission_killed_just_after_sbatch_leaves_jobs_that_are_found_and_run(cli, cluster):
    wrapper = Path("bin/sbatch").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@" > answer\nkill -KILL $PPID\n')
    wrapper.chmod(0o755)
    options = profile(directives={"hold": True, "job-name": "same for all"})
    arguments = ["bc", *TINY, "steps=1", "--seeds", "0-1", *options]
    path = f"{wrapper.parent}:{os.environ['PATH']}"
    with started("submit", *arguments, "--out", SWEEP, env=os.environ | {"PATH": path}) as process:
        assert ended(process).code == -signal.SIGKILL
    array = Path("answer").read_text().split()[-1]

    assert states(cli) == [("queued", "JobHeldUser")] * 2
    runs, jobs = submit(cli, *arguments)
    assert jobs == []
    assert "under way with fewer steps" in cli("submit", "bc", *TINY, "steps=2", *options, "--out", SWEEP).ok().err
    cli("cancel", runs[1]).ok()
    assert cluster("squeue", "--noheader", "--array", "--format=%i") == f"{array}_0"
    cluster("scontrol", "release", f"{array}_0")
    cluster.drain()

    assert states(cli) == [("finished", None), ("cancelled", None)]
    assert f'"{array}_0"' in (runs[0] / "job.json").read_text()


def test_job_in_a_hidden_partition_is_seen(cli, cluster, monkeypatch):
    cluster("scontrol", "update", "partitionname=low", "hidden=yes")
    arguments = ["bc", *TINY, *profile(directives={"hold": True})]
    submit(cli, *arguments)
    # SLURM hides nothing from root, so squeue asks as another user.
    cluster.folder.chmod(0o755)
    wrapper = Path("bin/squeue").absolute()
    wrapper.parent.mkdir()
    as_nobody = f"setpriv --reuid=65534 --regid=65534 --clear-groups {shutil.which('squeue')}"
    wrapper.write_text(f'#!/bin/sh\nexec {as_nobody} "$@"\n')
    wrapper.chmod(0o755)
    assert cluster(wrapper, "--noheader") == ""
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")

    assert states(cli) == [("queued", "JobHeldUser")]
    assert submit(cli, *arguments)[1] == []


def test_job_that_the_last_release_queued_can_still_be_loaded():
    run_job = pickle.loads(b"coffline_rl._launch.job\nrun_job\n.")
    assert list(inspect.signature(run_job).parameters) == ["paths", "home", "stage_to"]
