"""Flags, the import file, and the Python functions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import offline_rl
from offline_rl import import_log
from tests.support.datasets import record_random, write_minari
from tests.support.logs import LOG, LOGS, NAME, as_logged, column, counts, faults, fingerprint, imported, stored

DAYS = sorted((LOGS / "daily").iterdir())
DISCRETE = "--action-type", "discrete"


def test_flags_settle_what_names_do_not(cli):
    log = "run;x2;x10;x1;valve;gain\n7;2;10;1;-1;1,250\n7;2;10;1;1;2"
    flags = "--observation", "x*", "--action", "valve", "--reward", "Gain", "--episode", "run", "--decimal", ","
    assert imported(cli, log, *flags, "--action-type", "discrete").json()["reward_sum"] == 3.25
    assert column("observation") == [1, 2, 10]
    assert stored().manifest.coding.actions[0].codes == ((-1, 1),)
    imported(cli, log, "--reward", "gian").refused("Did you mean 'gain'")


def test_single_done_column_states_its_convention(cli):
    log = "obs,action,reward,done\n1,0.5,7,0\n2,0.25,8,1\n3,0.75,9,1"
    assert "'done' is read as a termination" in imported(cli, log).ok().err
    imported(cli, log, "--time-limit", 2).ok()
    assert column("observation") == [1, 3]
    assert column("next/terminated") == [0, 1]


def test_first_transitions_are_shown(cli):
    said = imported(cli, "obs,action,reward,done\n1,0.5,7,0\n2,0.25,8,1").ok().err
    assert "[1], action [0.5] -> reward 7, next [2]\n  [2], action [0.25] -> reward 8, next [2], terminated" in said


def test_fingerprint_is_that_of_the_first_release(cli):
    assert fingerprint(imported(cli, LOGS / "flags-out-of-step.hdf5")).startswith("d5bbfb11a27f76f9")


def test_saved_choices_repeat_an_import(cli):
    first = imported(cli, LOGS / "daily", "--cut", "day", "--reward=-abs(obs_temp - 21)", "--missing", "n.a.,-99")
    saved = shutil.copy(stored().path / "import.yaml", "choices.yaml")
    cli("remove", NAME, "--yes").ok()
    assert fingerprint(cli("import", "--config", saved, "--json")) == fingerprint(first)
    assert counts(cli("import", DAYS[0], "--config", saved, "--name", "lab/one", "--cut", 2, "--json")) == (3, 5)

    Path(saved).write_text("fill-foward: 3")
    imported(cli, DAYS[0], "--config", saved).refused("choices.yaml", "Did you mean 'fill_forward'")


def test_import_file_holds_the_encoding(cli):
    first = imported(cli, LOG.encode("utf-16"), "--encoding", "utf-16")
    assert import_log(None, None, config=stored().path / "import.yaml", force=True).fingerprint == fingerprint(first)


@pytest.mark.parametrize("key", ["reward", "propensity", "observation"])
def test_huge_formula_in_an_import_file_is_refused_briefly(cli, key):
    Path("huge.yaml").write_text(f"{key}: {'obs_0 + ' * 40_000}1")
    assert len(imported(cli, LOG, "--config", "huge.yaml").refused("2,000 characters")) < 300


@pytest.mark.parametrize(
    ("flag", "value"), [("--encoding", "rot13"), ("--ends", "never"), ("--fill-forward", "0"), ("--max-gap", "soon")]
)
def test_invalid_value_is_refused_by_its_flag(cli, flag, value):
    imported(cli, LOG, flag, value).refused(f"{flag} '{value}' is not valid")


def test_no_flag_of_import_is_ignored_silently(cli):
    for flag, value in (("--decimal", ","), ("--sheet", "a"), ("--image-size", "8x8"), ("--max-gap", "1h")):
        assert f"{flag} has no effect" in imported(cli, LOGS / "masks.npz", flag, value).ok().err
    imported(cli, LOGS / "doses.csv", *DISCRETE, "--action-bounds", "0,9").refused("all discrete")
    imported(cli, write_minari().parent, "--d4rl", "none", "--decimal", ",").refused("--decimal, --d4rl")
    log = "ep,s0,s1,s2,action,reward\n0,1,0,0,1,1\n0,1,0,1,0,1"
    imported(cli, log, "--env", "Pendulum-v1", *DISCRETE).refused("Pendulum-v1's action is box")
    imported(cli, log, "--env", "Pendulum-v1", "--action-bounds=-1,1").ok()
    assert stored().manifest.actions[0].high == (1,)


def test_no_flag_of_collect_or_mix_is_ignored_silently(cli):
    cli("collect", "--name", NAME, "--env", "CartPole-v1", "--noise", 0.3).refused(
        "--noise applies to a trained policy"
    )
    cli("collect", "--name", NAME, "--replay", "run", "--policy", "best").refused(
        "--policy applies to a trained policy"
    )
    assert "--seed has no effect" in cli("mix", record_random("CartPole-v1", 2), "--name", NAME, "--seed", 1).ok().err


def test_info_keeps_the_digits_of_a_small_return(cli):
    imported(cli, "ep,obs,action,reward\n0,1,.5,0.00001\n0,2,.6,0.000003").ok()
    cli("mix", NAME, "--name", "lab/mixed").ok()
    assert "mean return 1.30e-05" in cli("info", "lab/mixed").out


def test_arrays_may_hold_several_discrete_actions():
    actions = np.array([[0, 5], [1, 7], [2, 5]])
    arrays = {"observations": np.arange(3.0), "actions": actions, "rewards": None, "terminations": [0, 0, 1]}
    offline_rl.import_arrays(NAME, **arrays, action_type="discrete")
    assert as_logged("action") == list(map(tuple, actions))
    assert json.loads(stored().manifest.action_space)["type"] == spaces.MultiDiscrete.__name__


def test_log_without_rewards_imports_for_cloning(cli):
    assert imported(cli, LOGS / "demos-without-rewards.hdf5").json()["transitions"] == 6
    assert not stored().manifest.has_rewards
    assert "only for cloning" in cli("info", NAME).out
    imported(cli, "ep,obs,action\n1,1,.5\n1,2,.6").refused("--reward none")
    assert not faults(imported(cli, "obs,action\n1,.5\n2,.6\n3,.7", "--reward", "none", "--episode", "none"))
