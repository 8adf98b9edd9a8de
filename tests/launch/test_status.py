"""Watching and stopping runs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import offline_rl
from offline_rl._launch import scheduler
from offline_rl._runs.run import Run
from tests.support.commands import TINY
from tests.support.sweeps import prepare, put_on_path


def test_accounting_rows_of_folded_arrays_are_unfolded(monkeypatch):
    put_on_path(monkeypatch, "sacct", "echo '7_0|TIMEOUT|a\n7_[1,3-7:2%4]|CANCELLED by 0|a'")
    jobs = scheduler.history([f"7_{task}" for task in range(7)])
    assert [(job.id, job.state) for job in jobs] == [("7_0", "TIMEOUT"), *((f"7_{n}", "CANCELLED") for n in (1, 3, 5))]


def test_status_names_a_full_disk_and_keeps_the_digits_of_a_small_return(cli, monkeypatch):
    run = Run.open(Path(prepare(cli, "bc", *TINY)["runs"][0]["run"]))
    run.set_status(state="running", latest_return=0.013)
    full = shutil.disk_usage(".")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)

    shown = cli("status").ok().out

    assert "0.0130" in shown
    assert "is full" in shown
    assert "killed" not in shown


def test_functions_give_typed_results(cli):
    path = Path(prepare(cli, "bc", *TINY, "steps=3")["runs"][0]["run"])
    (path / "train.log").write_text("one\ntwo\nthree\n")

    (status,) = offline_rl.status([path])

    assert (status.run, status.state, status.step) == (path, "finished", 3)
    assert offline_rl.logs(path, lines=2) == [offline_rl.RunLog(path / "train.log", ("two", "three"))]
    assert offline_rl.cancel(path) == []


@pytest.mark.parametrize("way", ["directive", "variable"])
def test_jobs_on_another_cluster_are_tracked(cli, monkeypatch, way):
    """SLURM needs an accounting database to reach a second cluster, so scripts stand in for its commands."""
    Path("p.yaml").write_text(
        "directives: {clusters: far, job-name: x}" if way == "directive" else "directives: {job-name: x}"
    )
    monkeypatch.setenv("SLURM_CLUSTERS", "near" if way == "directive" else "far")
    put_on_path(monkeypatch, "srun", "true")
    put_on_path(monkeypatch, "sbatch", "grep -q -- --clusters=far \"$2\" && echo '7;far'")
    put_on_path(
        monkeypatch, "squeue", "[ $1 != --clusters=far ] || printf 'CLUSTER: far\\n7_0\\tx\\tPENDING\\tPriority\\ts\\n'"
    )
    put_on_path(monkeypatch, "scancel", "echo $@ > cancelled")
    arguments = ["submit", "bc", *TINY, "--cluster", "p.yaml", "--json"]

    assert cli(*arguments).json()["job_ids"] == ["7_0"]

    assert [(run.state, run.reason) for run in offline_rl.status()] == [("queued", "Priority")]
    assert cli(*arguments).json()["job_ids"] == []
    assert len(offline_rl.cancel("runs")) == 1
    assert Path("cancelled").read_text() == "--clusters=far 7_0\n"


@pytest.mark.slow
def test_status_imports_no_torch(cli):
    prepare(cli, "bc", *TINY)
    code = "import offline_rl, sys; offline_rl.status(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
