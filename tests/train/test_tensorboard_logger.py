"""A run's metrics in TensorBoard."""

import sys

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as PlainReader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServersReader

import offline_rl
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._train.tensorboard_logger import TensorBoardLogger
from tests.support.commands import TINY
from tests.support.results import make_run


def in_tensorboard(run, metric="eval/return"):
    reader = PlainReader(str(run.path / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in reader.Scalars(metric)]


def test_training_logs_every_row():
    run = offline_rl.train("bc", EMBEDDED_ID, steps=4, log_every=2, hidden_width=4, eval_episodes=0, tensorboard=True)
    expected = [(row["step"], np.float32(row["train/actor_loss"])) for row in run.metrics]
    assert in_tensorboard(run, "train/actor_loss") == expected


def test_no_step_is_lost_or_doubled_when_a_run_goes_back_to_its_checkpoint():
    run = make_run([1], tensorboard=True)
    with TensorBoardLogger(run) as logger:
        logger.log({"step": 20, "eval/return": 999}, seconds=1)
    left_open = ServersReader(str(run.path / "tensorboard")).Reload()
    (file,) = (run.path / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes() + b"\x30\0\0")  # A record that a kill cut short.

    with TensorBoardLogger(run) as logger:
        logger.log({"step": 20, "eval/return": 2}, seconds=1)
        logger.log({"step": 30, "eval/return": 0.1}, seconds=2)

    assert in_tensorboard(run) == [(10, 1), (20, 2), (30, np.float32(0.1))]
    events = left_open.Reload().Tensors("eval/return")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == in_tensorboard(run)


def test_fault_of_the_logger_is_a_warning(capfd):
    run = make_run([1], tensorboard=True)
    (run.path / "tensorboard").write_text("not a folder")
    with TensorBoardLogger(run) as logger:
        logger.log({"step": 20, "eval/return": 2}, seconds=1)
    assert "TensorBoard mirror stopped" in capfd.readouterr().err


def test_missing_tensorboard_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    cli("train", "bc", *TINY, "tensorboard=true").refused("pip install tensorboard")
