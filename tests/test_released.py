"""Files as each released format version wrote them. They are never rewritten: a new version adds a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import offline_rl

STORE = "released/sample-v0"


@pytest.fixture(params=sorted((Path(__file__).parent / "released").iterdir()), ids=lambda path: path.name)
def expected(request, monkeypatch):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    monkeypatch.setenv("OFFLINE_RL_HOME", str(Path("home").absolute()))
    return json.loads(Path("expected.json").read_text())


def test_store_and_policy_give_the_same_values(cli, expected):
    cli("verify", STORE).ok()
    steps = offline_rl.load(STORE)[:]
    assert steps["next", "observation", "grid"].sum().item() == expected["next_pixel_sum"]
    policy = offline_rl.load_policy("offline")
    actions = [policy(step["next", "observation"].to_dict()) for step in steps.unbind(0)]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_stopped_runs_go_on_and_report(cli, expected):
    assert (
        cli("collect", "--replay", "online", "--name", "test/seen-v0", "--json").json()["steps"]
        == expected["env_steps"]
    )
    for name in ("offline", "online"):
        result = cli("resume", name, "--json")
        assert "Resuming at update 4" in result.err and result.json()["step"] == 8
    cli("report", "offline", "online").ok()
    assert "Estimated from the data" in Path("report.html").read_text()
