"""A submission that is refused changes nothing."""

from pathlib import Path

import pytest

from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.commands import TINY
from tests.support.sweeps import prepare, put_on_path, snapshot


@pytest.fixture
def refusing_slurm(monkeypatch):
    put_on_path(monkeypatch, "sbatch", "echo 'sbatch: error: invalid account' >&2; exit 1")
    for name in ("srun", "squeue"):
        put_on_path(monkeypatch, name, "true")


def test_refused_first_submission_leaves_no_folder(cli, refusing_slurm):
    before = snapshot()
    cli("submit", "bc", *TINY, "--seeds", "0-1").refused("invalid account")
    assert snapshot() == before


def test_refused_submission_neither_extends_renames_nor_revives_runs(cli, refusing_slurm):
    study = f"datasets: [{EMBEDDED_ID}]\nseeds: 0-1\nsettings: {{steps: 2}}\n"
    Path("s.yaml").write_text(study + "methods: {A: bc, B: iql}")
    cancelled = Run.open(Path(prepare(cli, "s.yaml")["runs"][0]["run"]))
    cancelled.set_status(state="stopped")
    cancelled.cancel_marker.touch()
    Path("s.yaml").write_text(study + "methods: {Renamed: bc, B: {algorithm: iql, settings: {expectile: 0.9}}}")
    before = snapshot()

    cli("submit", "s.yaml", "steps=5", "threads=1").refused("invalid account")

    assert snapshot() == before
