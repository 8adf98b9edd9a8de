import signal
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

import offline_rl
from offline_rl._train.trainer import Loop
from tests.support.runs import outcome

DATASET = "builtin/hopper/medium-v0"
OPTIONS = {"preset": "quick", "steps": np.int64(5), "threads": None}


@pytest.fixture
def by_command(cli):
    cli("train", "iql", "--dataset", DATASET, "--preset", "quick", "steps=5", "--out", "command").ok()
    return outcome(Path("command"))


def test_train_equals_the_command(by_command):
    trained = offline_rl.train("iql", DATASET, **OPTIONS)
    assert outcome(Path(trained)) == by_command
    assert trained.settings["hidden_width"] == 128
    assert trained.metrics[-1]["step"] == 5


def test_interrupted_train_can_be_resumed(by_command, cli, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "advance", lambda _: signal.raise_signal(signal.SIGINT))
        offline_rl.train("iql", DATASET, out="run", **OPTIONS)
    cli("resume", "run").ok()
    assert outcome(Path("run")) == by_command


def test_unknown_setting_is_refused():
    with pytest.raises(offline_rl.OfflineRLError, match="Did you mean 'discount'"):
        offline_rl.train("iql", gamma=0.9)


@pytest.mark.slow
def test_train_in_a_notebook():
    cells = [
        f"import offline_rl; run = offline_rl.train('bc', '{DATASET}', steps=3, eval_episodes=1)",
        "run.metrics[-1]['step'], offline_rl.load_policy(run)([0] * 11).shape",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=120)
    assert "update 3: return" in "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert notebook.cells[1].outputs[0].data["text/plain"] == "(3, (3,))"
