"""Categories, action codes, masks, missing values, formulas and precision."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import offline_rl
from offline_rl._schema.codec import filled_forward
from tests.support.datasets import ID, box, episode, record_random, write_minari
from tests.support.logs import LOGS, NAME, as_logged, column, faults, imported, moves, stored

DISCRETE = "--action-type", "discrete"
PLANT = """ep,obs_temp,obs_mode,valve,fan,power,cost
1,20.5,auto,shut,0,1.5,2
1,21.5,Manual,open,2,2.5,4
1,22.5,AUTO ,none,5,3.5,8
1,19.5,off,open,2,4.5,16
"""
PLANT_FLAGS = "--reward", "cost", "--ends", "terminal"


def version():
    return json.loads((stored().path / "manifest.json").read_text())["format_version"]


def test_store_is_version_1_unless_an_older_release_would_misread_it(cli):
    # The fingerprint is the one that the first release gives.
    assert imported(cli, LOGS / "steps.jsonl", "--next-observation", "none").ok() and version() == 1
    assert imported(cli, LOGS / "flags-out-of-step.hdf5").json()["fingerprint"].startswith("d5bbfb11a27f76f9")
    for flags in (("--reward", "none"), DISCRETE):
        assert imported(cli, LOGS / "doses.csv", *flags).ok() and version() == 2


@pytest.mark.parametrize(("name", "codes"), [("doses.csv", (0, 50, 250, 500)), ("never-logged-action.csv", (1, 2, 4))])
def test_discrete_actions_keep_the_logs_own_codes(cli, name, codes):
    imported(cli, LOGS / name, *DISCRETE).ok()
    assert stored().manifest.actions[0].categories == [range(len(codes))]
    logged = pd.read_csv(LOGS / name)["action"].tolist()
    assert [action for (action,) in as_logged("action")] == logged[: stored().manifest.transitions]
    assert ", ".join(map(str, codes)) in cli("info", NAME).out


@pytest.mark.parametrize(
    ("flags", "kinds", "first"),
    [
        (("--action", "valve"), ["discrete"], ("shut",)),
        (("--action", "valve,fan", *DISCRETE), ["multi_discrete"], ("shut", 0)),
        (("--action", "power,valve,fan", "--categorical", "fan"), ["box", "discrete", "discrete"], (1.5, "shut", 0)),
    ],
)
def test_words_are_categories_and_actions_may_have_several_parts(cli, flags, kinds, first):
    assert "reads 'AUTO' as 'auto'" in imported(cli, PLANT, *PLANT_FLAGS, *flags).ok().err
    assert [field.kind for field in stored().manifest.actions] == kinds
    assert as_logged("action")[0] == first and "none" in as_logged("action")[2]
    assert as_logged("observation") == [("auto", 20.5), ("Manual", 21.5), ("auto", 22.5), ("off", 19.5)]


def test_amounts_with_units_and_words_among_numbers_are_no_categories(cli):
    imported(cli, "ep,obs,action,reward\n1,12 kg,.5,1\n1,13 kg,.5,1").refused("'12 kg', which is not a number")
    imported(cli, LOGS / "bad-input.csv", "--drop-invalid").refused("line 3", "--missing 'Bad Input'")


@pytest.mark.parametrize(
    ("name", "token"), [("bad-input.csv", "bad input"), ("sentinel.csv", "-9999.0"), ("sentinel.csv", "obs=-9999")]
)
def test_missing_values_are_dropped_or_filled_by_the_users_word(cli, name, token):
    imported(cli, LOGS / name, f"--missing={token}").ok()
    assert moves() == [(20.3, 20.4)]
    imported(cli, LOGS / name, f"--missing={token}", "--fill-forward", 1).ok()
    assert moves() == [(20.1, 20.1), (20.1, 20.3), (20.3, 20.4)]


def test_sentinel_is_suspected(cli):
    assert "--missing=-9999" in faults(imported(cli, LOGS / "sentinel.csv"))
    assert "--missing" not in faults(imported(cli, "ep,obs,action,reward\n1,90,.5,1\n1,99,.6,1\n1,110,.7,1"))


def test_filling_stops_at_its_limit_at_an_episodes_start_and_at_a_gap(cli):
    rng = np.random.default_rng(0)
    values, first = np.where(rng.random((60, 3)) < 0.6, np.nan, rng.random((60, 3))), rng.random(60) < 0.15
    expected = pd.DataFrame(values).groupby(first.cumsum()).ffill(limit=2)
    np.testing.assert_array_equal(filled_forward(values, first, 2), expected)

    log = "ep,t,obs,action,reward\n" + "".join(f"0,{t},{'' if t == 7 else t},.5,1\n" for t in (0, 1, 2, 7, 8, 9))
    imported(cli, log, "--fill-forward", 9).ok()
    assert moves() == [(0, 1), (1, 2), (8, 9)]


@pytest.mark.parametrize(
    ("formula", "rewards"),
    [
        ("-cost", [-2, -4, -8]),
        ("cost*power", [3, 10, 28]),
        ("-abs(next(obs_temp) - 21) - cost / 2 ** 2", [-1, -2.5, -3.5]),
        ("where(obs_mode == 'auto', 1, -1) + (21 < `obs_temp` <= 22 or not fan)", [2, 0, 1]),
        ("clip(log(COST), 1, max(2, 0)) * (next(valve) != 'open')", [0, math.log(4), 0]),
    ],
)
def test_reward_may_be_a_formula(cli, formula, rewards):
    imported(cli, PLANT, "--action", "valve", f"--reward={formula}").ok()
    assert column("next/reward") == pytest.approx(rewards)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("open('ran', 'w')", "cannot hold"),
        ("cost.real", "no column 'cost.real'"),
        ("cost ^ 2", "Write a power as **"),
        ("cots + 1", "Did you mean 'cost'"),
        ("cost +", "neither a column nor a formula"),
        ("1 / fan", "gives inf on line 2"),
        ("9 ** 9 ** 9 ** 9", "gives inf"),
        ("valve + 1", "holds words"),
        ("valve == 'opne'", "never holds"),
        ("-" * 500 + "cost", "over the limit"),
    ],
    ids=range(10),
)
def test_formula_is_never_run_and_its_faults_are_named(cli, formula, words):
    imported(cli, PLANT, "--action", "valve", f"--reward={formula}").refused(words)
    assert not Path("ran").exists()


def test_log_without_rewards_imports_for_cloning(cli):
    assert imported(cli, LOGS / "demos-without-rewards.hdf5").json()["transitions"] == 6
    assert not stored().manifest.has_rewards and "only for cloning" in cli("info", NAME).out
    imported(cli, "ep,obs,action\n1,1,.5\n1,2,.6").refused("--reward none")
    assert not faults(imported(cli, "obs,action\n1,.5\n2,.6\n3,.7", "--reward", "none", "--episode", "none"))


MASKED = """ep,obs,action,reward,can_stay,can_left,can_right,p
1,0,left,1,1,1,0,0.5
1,1,stay,1,1,0,0,1
1,2,left,1,0,1,1,0.25
"""


def test_mask_is_tied_to_its_actions_by_name_and_checked(cli):
    assert "--action-mask" in imported(cli, MASKED.replace("can_", "legal_")).ok().err
    imported(cli, MASKED, "--action-mask", "can_*", "--ends", "terminal").ok()
    manifest = stored().manifest
    assert manifest.coding.actions[0].codes == (("left", "right", "stay"),)
    assert [field.is_action_mask for field in manifest.observations] == [True, False]
    assert column("observation/action_mask") == [[1, 0, 1], [0, 0, 1], [1, 1, 0]]
    assert column("next/observation/action_mask") == [[0, 0, 1], [1, 1, 0], [1, 1, 1]]

    flags = "--action-mask", "can_stay,can_left,can_right", "--action-codes"
    imported(cli, MASKED, *flags, "left,stay,right").refused("line 3 is one that its mask rules out")
    imported(cli, MASKED, *flags, "stay,left,right").ok()
    assert column("action") == [1, 0]


def test_propensities_are_kept_beside_their_steps(cli):
    plain = imported(cli, MASKED).json()["fingerprint"]
    assert imported(cli, MASKED, "--propensity", "p").json()["fingerprint"] == plain
    assert column("propensity") == [0.5, 1]
    imported(cli, MASKED, "--propensity", "p - 1").refused("line 2 has the propensity -0.5", "exp(COLUMN)")

    log = 'ep,obs,action,reward,all_action_probabilities\n1,0,2,1,"[.2,.3,.5]"\n1,1,0,1,"[.1,.2,.7]"\n1,2,,,'
    imported(cli, log, *DISCRETE).ok()
    assert column("propensity") == [0.5, 0.1]


LARGE = {
    "coordinate": 5.4e6 + np.arange(1253) / 1000,
    "counter": 9e7 + np.arange(1253),
    "time": 1.7e9 + np.arange(1253),
}


@pytest.mark.parametrize("kind", LARGE)
def test_large_numbers_keep_their_digits(cli, kind):
    values = LARGE[kind]
    log = pd.DataFrame({"ep": 0, "obs_0": values, "obs_1": 1013 + np.sin(values), "action": values + 0.5, "reward": 1})
    assert "precision" not in faults(imported(cli, log.to_csv()))
    np.testing.assert_allclose([row[0] for row in as_logged("observation")], values[:-1], rtol=0, atol=1e-6)
    np.testing.assert_allclose(np.ravel(as_logged("action")), values[:-1] + 0.5, rtol=0, atol=1e-6)
    assert stored().manifest.coding.observations[1].offsets == ()


@pytest.mark.parametrize("kind", LARGE)
def test_lost_digits_are_named_where_an_environment_fixes_the_values(cli, kind):
    values = np.stack([np.zeros(1253), LARGE[kind]], axis=1)
    write_minari([episode(1252, observations=values)])
    assert "precision lost in observation[1]" in cli("fetch", ID).ok().err

    log = pd.DataFrame({"ep": 0, "obs_0": 0, "obs_1": 1, "obs_2": LARGE[kind], "action": 0.5, "reward": 1})
    said = faults(imported(cli, log.to_csv(), "--env", "Pendulum-v1"))
    assert "precision lost in obs_2" in said and "without --env" in said


def test_bounds_far_wider_than_the_actions_are_a_fault_with_a_cure(cli):
    log = pd.DataFrame(
        {"ep": 0, "obs": np.arange(50), "action": np.linspace(-2, 2, 50), "reward": np.arange(50)}
    ).to_csv()
    assert "bounds far wider" in faults(imported(cli, log, "--action-bounds=-1e6,1e6"))
    assert not faults(imported(cli, log, "--action-bounds=-3,3"))

    folder = write_minari(action_space=box(1, bound=1e6, dtype=np.float32)).parent
    assert "`--action-bounds data`" in cli("fetch", ID).ok().err
    assert "bounds far wider" not in faults(imported(cli, folder, "--action-bounds", "data"))
    assert stored().manifest.actions[0].high == (None,)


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


def test_arrays_may_hold_several_discrete_actions_and_no_rewards():
    actions = np.array([[0, 5], [1, 7], [2, 5]])
    arrays = {"observations": np.arange(3.0), "actions": actions, "rewards": None, "terminations": [0, 0, 1]}
    offline_rl.import_arrays(NAME, **arrays, action_type="discrete")
    assert as_logged("action") == list(map(tuple, actions))
    assert json.loads(stored().manifest.action_space)["type"] == spaces.MultiDiscrete.__name__
