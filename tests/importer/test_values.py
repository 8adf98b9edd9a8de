"""Categories, action codes, masks, missing values, formulas and precision."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offline_rl
from offline_rl._schema.codec import filled_forward
from tests.support.commands import SMALL
from tests.support.datasets import ID, box, episode, write_minari
from tests.support.logs import LOG, LOGS, NAME, appended, as_logged, column, faults, imported, moves, plant, stored

DISCRETE = "--action-type", "discrete"
PLANT = """ep,obs_temp,obs_mode,valve,fan,power,cost
1,20.5,auto,shut,0,1.5,2
1,21.5,Manual,open,2,2.5,4
1,22.5,AUTO ,none,5,3.5,8
1,19.5,off,open,2,4.5,16
"""
PLANT_FLAGS = "--reward", "cost", "--ends", "terminal"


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
def test_actions_may_have_several_parts(cli, flags, kinds, first):
    assert "reads 'AUTO' as 'auto'" in imported(cli, PLANT, *PLANT_FLAGS, *flags).ok().err
    assert [field.kind for field in stored().manifest.actions] == kinds
    assert as_logged("action")[0] == first
    assert "none" in as_logged("action")[2]
    assert as_logged("observation") == [("auto", 20.5), ("Manual", 21.5), ("auto", 22.5), ("off", 19.5)]


@pytest.mark.parametrize(
    "spellings", [["0250.1", "250.1", "250.10", "401", "V10"], ["250", "250.0", "250.00"], ["007", "7"]]
)
def test_codes_that_are_equal_only_as_numbers_stay_apart(cli, spellings):
    imported(
        cli, plant([len(spellings)]).assign(obs_code=spellings), "--categorical", "obs_code", "--ends", "terminal"
    ).ok()
    assert [code for code, _ in as_logged("observation")] == spellings


def test_formula_tells_codes_apart_that_are_equal_as_numbers(cli):
    imported(cli, plant([3]).assign(code=["250.1", "250.10", "401"]), "--reward", "code == '250.10'").ok()
    assert column("next/reward") == [0, 1]


def test_whole_codes_are_the_same_with_a_decimal_point(cli):
    imported(cli, plant([3]).assign(obs_code=[7, 9, 7]), "--categorical", "obs_code").ok()
    appended(cli, plant([3], first_label=1).assign(obs_code=[9.0, 7.0, 7.0])).ok()
    assert stored().manifest.coding.observations[0].codes == ((7, 9),)


@pytest.mark.parametrize("word", ["NA", "N/A", "null", "None"])
def test_word_that_looks_missing_is_a_category_unless_the_user_names_it(cli, word):
    log = plant([4]).assign(obs_region=["EU", word, "", "EU"])
    imported(cli, log, "--fill-forward", 2).ok()
    assert [region for region, _ in as_logged("observation")] == ["EU", word, word]
    imported(cli, log, "--fill-forward", 2, "--missing", word).ok()
    assert [region for region, _ in as_logged("observation")] == ["EU"] * 3


def test_na_among_numbers_is_missing(cli):
    imported(cli, plant([3]).assign(obs_x=["1.5", "NA", "2.5"]), "--fill-forward", 1).ok()
    assert moves() == [(1.5, 1.5), (1.5, 2.5)]


def test_words_among_amounts_are_no_categories(cli):
    imported(cli, "ep,obs,action,reward\n1,12 kg,.5,1\n1,13 kg,.5,1").refused("'12 kg', which is not a number")
    imported(cli, LOGS / "bad-input.csv", "--drop-invalid").refused("line 3", "--missing 'Bad Input'")


@pytest.mark.slow
def test_policy_answers_in_the_units_of_whole_set_points(cli):
    levels = np.random.default_rng(0).uniform(0, 1, 500)
    frame = pd.DataFrame({"obs": levels, "action": (100 * levels).round().astype(int), "reward": 0, "done": 1})
    assert "is read as continuous" in imported(cli, frame.to_csv()).ok().err

    cli("train", "iql", "--dataset", NAME, *SMALL, "steps=600", "actor_learning_rate=0.01", "--out", "run").ok()

    actions = offline_rl.load_policy("run", "last")(np.array([[0.2], [0.7]]))
    assert actions.flatten().tolist() == pytest.approx([20, 70], abs=4)


@pytest.mark.parametrize(
    ("name", "token"), [("bad-input.csv", "bad input"), ("sentinel.csv", "-9999.0"), ("sentinel.csv", "obs=-9999")]
)
def test_missing_values_are_dropped_or_filled_by_the_users_word(cli, name, token):
    imported(cli, LOGS / name, f"--missing={token}").ok()
    assert moves() == [(20.3, 20.4)]
    imported(cli, LOGS / name, f"--missing={token}", "--fill-forward", 1).ok()
    assert moves() == [(20.1, 20.1), (20.1, 20.3), (20.3, 20.4)]


def test_faulty_cells_are_each_named_by_their_place(cli):
    log = LOG.replace("-4.5", "1e30").replace("a,2,2.5", "a,2,NaN")
    imported(cli, log).refused("line 4, column 'obs_0' is empty or NaN", "line 5, column 'obs_1' holds 1e+30")

    imported(cli, log, "--drop-invalid").ok()

    assert column("action") == pytest.approx([0.1, 0.4])
    for said in (cli("info", NAME).out, cli("train", "iql", "--dataset", NAME, *SMALL, "steps=1").err):
        assert "NaN or infinite" in said
        assert "wildly scaled features: obs_1" in said


def test_sentinel_is_suspected(cli):
    assert "--missing=-9999" in faults(imported(cli, LOGS / "sentinel.csv"))
    assert "--missing" not in faults(imported(cli, "ep,obs,action,reward\n1,90,.5,1\n1,99,.6,1\n1,110,.7,1"))


def test_filling_stops_at_its_limit_or_at_a_break(cli):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((60, 3)) < 0.6, np.nan, rng.random((60, 3)))
    first = rng.random(60) < 0.15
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
def test_faulty_formula_is_refused_without_being_run(cli, formula, words):
    imported(cli, PLANT, "--action", "valve", f"--reward={formula}").refused(words)
    assert not Path("ran").exists()


MASKED = """ep,obs,action,reward,can_stay,can_left,can_right,p
1,0,left,1,1,1,0,0.5
1,1,stay,1,1,0,0,1
1,2,left,1,0,1,1,0.25
"""


def test_mask_is_tied_to_its_actions_by_name(cli):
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
    assert "precision lost in obs_2" in said
    assert "without --env" in said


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


def bandit(**columns):
    rows = np.arange(80)
    return pd.DataFrame({"obs": 20 + rows % 7, "reward": (rows % 10 == 0) * 1, "done": 1} | columns)


def test_item_ids_are_discrete_actions(cli):
    facts = imported(cli, bandit(item_id=np.arange(80) % 40), "--action", "item_id").json()
    assert (facts["episodes"], facts["reward_sum"]) == (80, 8)
    assert stored().manifest.actions[0].categories == [range(40)]


def test_observed_ids_are_categories_unless_the_user_says_otherwise(cli):
    log = bandit(obs_store_id=np.arange(80) % 4 * 100, action=np.arange(80) / 7)
    imported(cli, log, "--observation", "obs_store_id").ok()
    assert stored().manifest.coding.observations[0].codes == ((0, 100, 200, 300),)
    imported(cli, log, "--observation", "obs_store_id", "--categorical", "none").ok()
    assert stored().manifest.observations[0].kind == "box"


@pytest.mark.parametrize("values", [(0, 1), (-1, 1), (0, 100)])
def test_two_values_are_a_choice(cli, values):
    imported(cli, bandit(action=values * 40)).ok()
    assert stored().manifest.actions[0].kind == "discrete"
    assert as_logged("action")[:2] == [(value,) for value in values]


def test_flag_may_be_a_formula(cli):
    log = plant([3, 3]).assign(status=["ok", "ok", "died", "ok", "ok", "left"])
    imported(cli, log, "--terminated", "status == 'died'").ok()
    assert column("next/terminated") == [0, 0, 1, 0, 0]
    appended(cli, log.assign(episode=log["episode"] + 2, obs_x=log["obs_x"] + 1)).ok()
    assert sum(column("next/terminated")) == 2


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("success", "--terminated 'success'"),
        ("discount", "--terminated 'discount == 0'"),
        ("valid", "remove those rows"),
        ("env_id", "--episode 'env_id'"),
    ],
)
def test_unused_column_that_may_change_the_meaning_of_rows_is_a_fault(cli, name, advice):
    log = plant([8]).drop(columns="episode").assign(**{name: [1, 1, 1, 0] * 2})
    assert advice in faults(imported(cli, log))
