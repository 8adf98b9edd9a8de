"""What release 0.1.0 wrote in format 2. `stopped/` and `population/` hold runs at update 5 of 12."""

import importlib
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import offline_rl
from offline_rl._launch.profile import Profile
from offline_rl._runs.run import Run
from offline_rl._train.building import read_checkpoint
from tests.support import surface
from tests.support.runs import slow_after_the_first

RELEASED = Path(__file__).parents[1] / "released/v2"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
SURFACE = json.loads((RELEASED / "surface.json").read_text())
MEMBERS = [name for name in EXPECTED["runs"] if name.startswith("member-")]
LONE_RUNS = [name for name in EXPECTED["runs"] if name not in MEMBERS]


@pytest.fixture
def released(monkeypatch):
    """Copies the home, and the named files and folders, to the working folder."""

    def copy(*names):
        for name in ("home", *names):
            copier = shutil.copytree if (RELEASED / name).is_dir() else shutil.copy
            copier(RELEASED / name, name)
        monkeypatch.setenv("OFFLINE_RL_HOME", str(Path("home").absolute()))

    return copy


def assert_acts(expected, actions):
    for which, released_actions in actions.items():
        policy = offline_rl.load_policy(expected["path"], which)
        policy.reset(goal=expected["goal"])
        np.testing.assert_allclose([policy(one) for one in expected["observations"]], released_actions, atol=1e-5)


def weights_in(checkpoint):
    tensors, _ = read_checkpoint(checkpoint)
    return {name: tensor for name, tensor in tensors.items() if name.startswith("algorithm.")}


def assert_ends_as_released(name):
    expected = EXPECTED["runs"][name]
    run = Run.open(Path(expected["path"]))
    released_weights = weights_in(RELEASED / f"resumed/{name}.safetensors")
    torch.testing.assert_close(weights_in(run.checkpoints()[-1]), released_weights, rtol=1e-4, atol=1e-5)
    assert_acts(expected, {"last": expected["resumed_actions"]["last"]})
    for row, released_row in zip(run.metrics.read(), expected["metrics"], strict=True):
        # An evaluation depends on the simulator's version too.
        learned = {key: value for key, value in released_row.items() if not key.startswith("eval/")}
        assert {key: row[key] for key in learned} == pytest.approx(learned, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("dataset", EXPECTED["stores"])
def test_store_gives_the_same_values(cli, released, dataset):
    released()
    cli("verify", dataset).ok()
    steps = offline_rl.load(dataset)[:]
    for key, total in EXPECTED["stores"][dataset]["sums"].items():
        assert steps[tuple(key.split("/"))].double().sum().item() == pytest.approx(total)


@pytest.mark.parametrize(("name", "episodes"), [("ward", 20), ("plant", 22)])
def test_appended_store_takes_a_further_file(cli, released, name, episodes):
    released("logs")
    grown = cli("import", f"logs/{name}3.csv", "--name", f"released/{name}-v0", "--append", "--json").json()
    assert grown["episodes"] == episodes


@pytest.mark.parametrize("name", slow_after_the_first(LONE_RUNS))
def test_run_acts_the_same_and_resumes_to_the_released_weights(cli, released, name):
    expected = EXPECTED["runs"][name]
    released(expected["path"])
    assert_acts(expected, expected["actions"])
    assert "Resuming at update 5" in cli("resume", expected["path"]).ok().err
    assert_ends_as_released(name)


@pytest.mark.slow
def test_population_resumes_to_the_released_weights(cli, released):
    released("population")
    assert "in a population of 4" in cli("resume", "population").ok().err
    for name in MEMBERS:
        assert_ends_as_released(name)


@pytest.mark.parametrize("name", EXPECTED["logged"])
def test_policy_of_an_imported_log_answers_the_same(released, name):
    released("finished")
    expected = EXPECTED["logged"][name]
    policy = offline_rl.load_policy(f"finished/{name}")
    for row, action in zip(expected["rows"], expected["actions"], strict=True):
        assert np.asarray(policy(row)).tolist() == pytest.approx(action, abs=1e-5)


@pytest.mark.slow
def test_new_export_replaces_the_released_one_and_acts_the_same(cli, released):
    released("finished")
    expected = EXPECTED["logged"]["plant"]
    cli("export-policy", "finished/plant").ok()
    for folder in (Path(), RELEASED):
        card = json.loads((folder / "finished/plant/exported/policy.json").read_text())
        rows = [[row[column] for column in card["inputs"][0]["columns"]] for row in expected["rows"]]
        session = onnxruntime.InferenceSession(folder / "finished/plant/exported/policy.onnx")
        (actions,) = session.run(["action"], {"observation": np.array(rows, np.float32)})
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


@pytest.mark.slow
def test_estimates_and_predictions_reach_the_report(cli, released):
    released("finished")
    cli("report", "finished").ok()
    page = Path("report.html").read_text()
    assert "logging policy" in page
    assert "dreamer" in page


def test_study_is_found_finished_under_its_names(cli, released):
    released("runs", "paper.yaml")
    submitted = cli(*shlex.split(EXPECTED["study"]), "--json").json()
    assert [run["found"] for run in submitted["runs"]] == ["finished"] * 4
    assert set(offline_rl.results("runs/paper")["method"].to_pylist()) == {"Cloning", "IQL (tuned)"}


def test_finished_search_gives_its_answer_again(cli, released):
    released("search")
    runs = sorted(Path("search").glob("*/*/run.json"))
    answer = cli(*shlex.split(EXPECTED["search"]), "--json").json()
    assert answer["run"] == EXPECTED["search_result"]["run"]
    assert sorted(Path("search").glob("*/*/run.json")) == runs


def test_names_arguments_and_flags_stay():
    for module, names in SURFACE["names"].items():
        assert set(names) <= set(importlib.import_module(module).__all__)
    signatures = surface.signatures()
    for name, arguments in SURFACE["signatures"].items():
        assert {one[0] for one in arguments} <= {one[0] for one in signatures[name]}
    flags = surface.flags()
    for command, expected in SURFACE["flags"].items():
        removed = {"--discount"} if command == "eval" else set()  # CHANGELOG.md gives the upgrade step.
        assert set(expected) - removed <= set(flags[command])
    assert set(SURFACE["profile_keys"]) <= set(Profile.model_fields)
