"""Files and names as each release had them. They are never rewritten: a new format adds a folder."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl._core.random import GeneratorRandom
from offline_rl._core.tensor_files import load_tensors
from offline_rl._launch.profile import Profile
from offline_rl._runs.migrations import without_removed
from offline_rl._runs.run import Run
from offline_rl._train.building import read_checkpoint
from offline_rl._train.learner import Learner
from tests.algorithms.test_presets import ATARI, RECIPES
from tests.support import surface
from tests.support.runs import slow_after_the_first

RELEASED = Path(__file__).parents[1] / "released"
STORE = "released/sample-v0"
# `stopped/` holds runs at update 5 of 12, and `resumed/` the last checkpoints that the release took them to.
RUNS = json.loads((RELEASED / "v1-runs/expected.json").read_text())
SURFACE = json.loads((RELEASED / "v1-runs/surface.json").read_text())


@pytest.fixture
def released(monkeypatch):
    def copy(name):
        shutil.copytree(RELEASED / name, ".", dirs_exist_ok=True)
        monkeypatch.setenv("OFFLINE_RL_HOME", str(Path("home").absolute()))
        return json.loads(Path("expected.json").read_text())

    return copy


def test_store_and_policy_give_the_same_values(cli, released):
    expected = released("v1")
    cli("verify", STORE).ok()
    steps = offline_rl.load(STORE)[:]
    assert steps["next", "observation", "grid"].sum().item() == expected["next_pixel_sum"]
    policy = offline_rl.load_policy("offline")
    actions = [policy(step["next", "observation"].to_dict()) for step in steps.unbind(0)]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


@pytest.mark.slow
def test_stopped_runs_go_on_and_report(cli, released):
    expected = released("v1")
    seen = cli("collect", "--replay", "online", "--name", "test/seen-v0", "--json").json()
    assert seen["steps"] == expected["env_steps"]
    for name in ("offline", "online"):
        result = cli("resume", name, "--json")
        assert "Resuming at update 4" in result.err
        assert result.json()["step"] == 8
    cli("report", "offline", "online").ok()
    assert "Verdicts from the data" in Path("report.html").read_text()


def assert_acts(path, observations, actions):
    for which, expected in actions.items():
        policy = offline_rl.load_policy(path, which)
        np.testing.assert_allclose([policy(one) for one in observations], expected, atol=1e-5)


def draw_as_format_1(monkeypatch, checkpoint):
    """A resumed run now draws other batches. With the generators that it saved, it must end where the release did."""
    saved, _ = load_tensors(checkpoint, 1)
    rows, noise = (GeneratorRandom(torch.Generator().set_state(saved[key])) for key in ("feed.generator", "noise.cpu"))
    update = Learner.update

    def with_saved_generators(learner, *arguments):
        learner._batches_at_once = 1
        learner.row_stream.at = lambda _: rows
        learner.updater.noise.in_sequence = lambda _: noise
        update(learner, *arguments)

    monkeypatch.setattr(Learner, "update", with_saved_generators)


@pytest.mark.parametrize("name", slow_after_the_first(RUNS["runs"]))
def test_every_form_acts_the_same_and_resumes_to_the_released_weights(cli, released, monkeypatch, name):
    expected = released("v1-runs")["runs"][name]
    path = Path("stopped", name)
    assert_acts(path, expected["observations"], expected["actions"])
    draw_as_format_1(monkeypatch, Run.open(path).checkpoints()[-1])

    assert "Resuming at update 5" in cli("resume", path).ok().err

    run = Run.open(path)
    ours, theirs = (
        {key: tensor for key, tensor in read_checkpoint(file)[0].items() if key.startswith("algorithm.")}
        for file in (run.checkpoints()[-1], Path("resumed", f"{name}.safetensors"))
    )
    assert len(theirs) >= 6
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert_acts(path, expected["observations"], {"last": expected["resumed_actions"]["last"]})
    for row, released_row in zip(run.metrics.read(), expected["metrics"], strict=True):
        # An evaluation depends on the simulator's version too.
        learned = {key: value for key, value in released_row.items() if not key.startswith("eval/")}
        assert {key: row[key] for key in learned} == pytest.approx(learned, rel=1e-3, abs=1e-5)
        assert set(released_row) <= set(row)


def test_sweep_is_found_in_its_default_folder(cli, released):
    expected = released("v1-runs")
    found = cli(*shlex.split(expected["sweep"]), "--preset", "published", "--json").json()
    assert found["sweep"] == expected["sweep_folder"]
    assert [run["found"] for run in found["runs"]] == ["finished"] * 4


def test_names_arguments_and_flags_stay():
    signatures = surface.signatures()
    flags = surface.flags()
    for name, arguments in SURFACE["signatures"].items():
        # A new argument may only be a keyword with a default.
        assert [one for one in signatures[name] if one in arguments or one[1] != "KEYWORD_ONLY"] == arguments
        assert not [one for one in signatures[name] if one not in arguments and "_empty" in one[2]]
    for command, expected in SURFACE["flags"].items():
        removed = {"--discount"} if command == "eval" else set()
        assert set(expected) - removed <= set(flags[command])
    assert set(SURFACE["profile_keys"]) <= set(Profile.model_fields)


def test_settings_and_presets_keep_their_values(cli):
    """Only a setting that never acted may go, and only a value that differed from its source may change."""
    for pair, changes in ({name: {} for name in SURFACE["settings"]} | SURFACE["presets"]).items():
        name, _, preset = pair.partition(" ")
        expected = without_removed(SURFACE["settings"][name] | changes | {"algorithm": name})
        if preset:
            expected |= {key: value for key, value in RECIPES.get(preset, {}).get(name, {}).items() if key in expected}
        if preset == "atari" and "target_update_every" in expected:
            expected["target_update_every"] = ATARI["target_update_every"]
        words = ["--preset", preset] if preset else []
        assert expected.items() <= cli("settings", name, *words, "--json").json().items(), pair


# These went with fitted Q evaluation, as did `eval --discount`. CHANGELOG.md gives the upgrade step.
FITTED_Q_KEYS = {".discount", ".logged_return"}
FITTED_Q_KEYS |= {f".policies[].{key}" for key in ("estimate", "low", "high", "fitting_steps", "action_distance")}


@pytest.mark.slow
def test_json_keys_stay(cli, released, short_fits):
    released("v1-runs")
    for command, keys in SURFACE["json_keys"].items():
        preset = ["--preset", "published"] if command.startswith("submit") else []  # Its dataset is on the hub.
        found = cli(*shlex.split(command), *preset, "--json").json()
        assert set(keys) - FITTED_Q_KEYS <= surface.key_paths(found), command
