"""Runs of earlier releases, beside new ones. `tests/end_to_end` checks that each of them acts and resumes as it did."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import offline_rl
from offline_rl._runs.migrations import REMOVED
from offline_rl._runs.run import Run
from tests.support.runs import read_policy

RELEASED = Path(__file__).parents[1] / "released/v2"


@pytest.fixture(autouse=True)
def released_home(monkeypatch):
    monkeypatch.setenv("OFFLINE_RL_HOME", str(shutil.copytree(RELEASED / "home", Path("home").absolute())))


@pytest.mark.parametrize("name", ["bc", "dt", "td3bc", "sac"])
def test_released_config_repeats_its_run_without_the_settings_that_were_removed(name):
    config = RELEASED / "stopped" / name / "config.yaml"
    kept = {key: value for key, value in yaml.safe_load(config.read_text()).items() if key not in REMOVED[name]}
    assert kept.items() <= offline_rl.settings(name, config=config).items()


def test_fine_tuning_of_a_released_run_keeps_its_scalers():
    start = shutil.copytree(RELEASED / "stopped/iql", Path("start"))
    tuned = offline_rl.finetune(start, steps=1, warmup_env_steps=1, eval_episodes=0)
    before, after = (
        read_policy(Path(run, "policies/last.safetensors"))[0].observation_scaler for run in (start, tuned)
    )
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_released_run_and_a_new_one_have_the_same_settings_in_effect():
    old = Run.open(RELEASED / "stopped/bc")
    new = offline_rl.train("bc", config=old.path / "config.yaml")
    assert Run.open(new.path).method_values() == old.method_values()
