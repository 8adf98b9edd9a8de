"""Every run's settings, scores and curves, as a tidy table and in TensorBoard."""

import csv
import sys
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as PlainReader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServersReader

from offline_rl._core.errors import OfflineRLError
from offline_rl._report.tidy import read_results
from offline_rl._runs import tensorboard_logger as tensorboard_mirror
from offline_rl._runs.tensorboard_logger import mirrored, require_tensorboard
from tests.support.commands import wait_until
from tests.support.results import dataset, make_run


def test_tidy_table_has_every_runs_settings_scores_and_curves(cli):
    make_run([150, 100], data=dataset("a", (0, 200)), method="=IQL", tuned={"expectile": 0.9}, seed=7)
    make_run([3], "cql", state="stopped", metrics={"train/own": 0.1 + 0.2})
    make_run([], "bc", state="new")

    runs = read_results([Path("runs")], curves=False).to_pydict()
    cli("report", "runs", "--out", "t.csv", "--data", "all.parquet").ok()
    cli("report", "runs", "--out", "t.csv", "--data", "all.csv").ok()

    assert (runs["method"], runs["seed"]) == (["=IQL", "cql", "bc"], [7, 0, 0])
    assert runs["state"] == ["finished", "stopped", "waiting"]
    assert [runs[key][0] for key in ("final_return", "best_return", "normalized_score")] == [100, 150, 50]
    assert (runs["settings/expectile"], runs["settings/reward_scale"]) == ([0.9, None, None], ["auto", "1", None])
    curves = parquet.read_table("all.parquet")
    assert curves.equals(read_results([Path("runs")], curves=True))
    assert curves.to_pandas().groupby("method")["eval/return"].max().dropna().to_dict() == {"=IQL": 150, "cql": 3}
    assert curves["step"].to_pylist() == [10, 20, 10, None]
    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    assert (len(rows), rows[0]["method"], float(rows[2]["train/own"])) == (4, "'=IQL", 0.1 + 0.2)


def in_tensorboard(run, metric="eval/return"):
    reader = PlainReader(str(run.path / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in reader.Scalars(metric)] if metric in reader.Tags()["scalars"] else []


def test_no_step_is_lost_or_doubled_when_a_run_goes_back_to_its_checkpoint(monkeypatch):
    monkeypatch.setattr(tensorboard_mirror, "POLL_SECONDS", 0.01)
    run = make_run([1], tensorboard=True)
    with mirrored(run):
        run.metrics.append({"step": 20, "eval/return": 999})
        wait_until(lambda: (run.path / "tensorboard").exists() and in_tensorboard(run) == [(10, 1), (20, 999)])
    left_open = ServersReader(str(run.path / "tensorboard")).Reload()
    (file,) = (run.path / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes() + b"\x30\0\0")  # A record that a kill cut short.

    run.metrics.drop_after(10)
    with mirrored(run):
        run.metrics.append({"step": 20, "eval/return": 2})
        run.metrics.append({"step": 30, "eval/return": 0.1})

    assert in_tensorboard(run) == [(10, 1), (20, 2), (30, np.float32(0.1))]
    events = left_open.Reload().Tensors("eval/return")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == in_tensorboard(run)


def test_fault_of_the_mirror_is_a_warning(capfd):
    run = make_run([1], tensorboard=True)
    (run.path / "tensorboard").write_text("not a folder")
    with mirrored(run):
        run.metrics.append({"step": 20})
    assert "TensorBoard mirror stopped" in capfd.readouterr().err


def test_missing_tensorboard_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(OfflineRLError, match="pip install tensorboard"):
        require_tensorboard()
