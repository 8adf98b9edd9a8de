"""A run's metrics in TensorBoard."""

import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as PlainReader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServersReader

from offline_rl._core.errors import OfflineRLError
from offline_rl._runs import tensorboard_logger as tensorboard_mirror
from offline_rl._runs.tensorboard_logger import mirrored, require_tensorboard
from tests.support.commands import wait_until
from tests.support.results import make_run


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
