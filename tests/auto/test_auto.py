"""The preset auto, the settings that it relies on, and what a run says of its data and of itself."""

import dataclasses
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl import algorithms
from offline_rl._auto.batch_use import BatchUse
from offline_rl._auto.preset import resolve_on_data
from offline_rl._auto.rules import SIZED_BY_QUICK, choices_for
from offline_rl._auto.survey import survey_of
from offline_rl._launch.study import expand, read_study
from offline_rl._replay.returns import extreme_rewards, value_limits
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._settings.registry import find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._sources.fetch import fetch
from offline_rl._train import lifecycle, trainer
from offline_rl.algorithms.base import backup
from tests.support import oracle
from tests.support.commands import SMALL, TINY
from tests.support.datasets import ID, box, episode, record_random, write_minari
from tests.support.runs import learner_of, slow_after_the_first
from tests.support.sweeps import prepare

RUN = Path("run")
AUTO = ["--preset", "auto"]


def write_log(
    name=ID, noise=0.1, spread=1.0, scale=1.0, steps=20, episodes=60, end="terminated", sparse=False, early_end=False
):
    """The action is half of the first observed number plus noise, or with `noise` None, uniform."""
    rng = np.random.default_rng(0)
    logs = []
    for _ in range(episodes):
        seen = rng.uniform(-1, 1, (steps + 1, 2))
        actions = (
            rng.uniform(-1, 1, (steps, 1)) if noise is None else seen[:-1, :1] / 2 + rng.normal(0, noise, (steps, 1))
        )
        rewards = (
            scale * (1 + spread * rng.uniform(-1, 1)) * (np.arange(steps) == steps - 1 if sparse else np.ones(steps))
        )
        logs.append(episode(steps, end=end, observations=seen, actions=actions.astype("f"), rewards=rewards))
    if early_end:
        logs.append(episode(1, rewards=np.full(1, steps * scale)))
    write_minari(logs, name)
    return name


def chosen(cli, algorithm, dataset, *words):
    return cli("settings", algorithm, *AUTO, f"dataset={dataset}", *words, "--json").json()


def test_a_flow_gets_more_updates_and_its_own_weight(cli):
    fql, iql = (chosen(cli, name, dataset) for dataset in [write_log()] for name in ("fql", "iql"))
    assert (iql["steps"], fql["steps"]) == (4000, 8000)
    assert fql["distillation_weight"] != resolve("fql").distillation_weight


def test_survey_measures_what_the_log_was_made_with():
    survey = survey_of(fetch(write_log(episodes=200)))
    assert survey.predictability == pytest.approx((1 / 12) / (1 / 12 + 0.01), abs=0.01)
    assert survey.action_variety == pytest.approx(0.1 * 3**0.5, rel=0.05)
    assert survey.return_spread == pytest.approx(3**-0.5, rel=0.1)
    means = fetch(ID).array("episodes/return")[:, None] / 20 - survey.reward_zero
    assert survey.value_size(0.5) == pytest.approx(np.sqrt(np.mean((means * 2 * (1 - 0.5 ** np.arange(1, 21))) ** 2)))


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ({}, {"n_step": 10, "discount": 0.99}),
        ({"noise": None}, {"n_step": 1}),
        ({"spread": 0, "early_end": True}, {"trust_radius": 0.1}),
        ({"end": "truncated"}, {"discount": 0.95}),
        ({"sparse": True, "steps": 400, "episodes": 3}, {"discount": 0.997, "return_weighting": 0}),
        ({"scale": 0, "steps": 1, "episodes": 1}, {"reward_scale": 1}),
    ],
    ids=["mixed", "random", "narrow", "short", "sparse", "one row"],
)
def test_choices_follow_the_data(cli, log, expected):
    assert expected.items() <= chosen(cli, "iql", write_log(**{"episodes": 100} | log)).items()


@pytest.mark.parametrize(
    ("name", "shortfall", "persistence", "n_step"),
    [("cql", 0.9, 0.15, 1), ("cql", 0.55, 0, 3), ("cql", 0.9, 1, 5), ("cql", 0.05, 0, 5), ("iql", 0.9, 0.15, 10)],
    ids=["a wandering log", "halfway", "a mix of policies", "one steady policy", "values of logged actions"],
)
def test_backups_do_not_follow_a_log_that_meets_its_rewards_by_luck(name, shortfall, persistence, n_step):
    survey = dataclasses.replace(survey_of(fetch(write_log())), shortfall=shortfall, persistence=persistence)
    choices = choices_for(find_algorithm(name), survey, {}, BatchUse())
    assert [values["n_step"] for values, _ in choices if "n_step" in values] == [n_step]


def test_no_small_change_in_the_survey_moves_a_weight_far():
    """The rules have no cliff: each measure is swept from 0 to 1 in steps of 1%."""
    survey = dataclasses.replace(survey_of(fetch(write_log())), action_variety=1, length=400)
    for name in ("cql", "iql", "td3bc", "fql"):
        for measure in ("predictability", "shortfall", "persistence", "terminated_share", "usual_reward_share"):
            weights = []
            for value in np.arange(0, 1, 0.01):
                changed = dataclasses.replace(survey, **{measure: float(value)})
                choices = choices_for(find_algorithm(name), changed, {"discount": 0.9}, BatchUse())
                values = {key: value for choice in choices for key, value in choice.values.items()}
                values["discount"] = 1 / (1 - values["discount"])
                weights.append([value + 0.3 for key, value in values.items() if key not in ("n_step", "reward_zero")])
            assert np.abs(np.diff(np.log(weights), axis=0)).max() < 0.5, (name, measure)


def test_rarely_active_features_do_not_make_a_policy_look_random():
    random = np.random.default_rng(0)
    logs = []
    for _ in range(60):
        contacts = random.exponential(size=(101, 90)) * (random.random((101, 90)) < 0.001)
        seen = np.hstack([random.uniform(-1, 1, (101, 20)), contacts])
        actions = (0.6 * seen[:-1, :1] + random.normal(0, 0.35, (100, 1))).clip(-1, 1)
        logs.append(episode(100, observations=seen, actions=actions.astype("f"), rewards=np.ones(100)))
    write_minari(logs, observation_space=box(110))
    assert survey_of(fetch(ID)).predictability == pytest.approx(0.5, abs=0.05)


def test_it_is_the_default_unless_a_preset_or_a_runs_config_says_otherwise(cli):
    dataset = write_log()
    assert offline_rl.settings("cql", dataset=dataset) == chosen(cli, "cql", dataset)
    published = offline_rl.train("iql", dataset, preset="published", steps=1)
    assert published.settings["hidden_width"] == 256

    stored = yaml.safe_load((published.path / "config.yaml").read_text())
    of_release = {key: value for key, value in stored.items() if not key.startswith(("trust_", "return_weighting"))}
    Path("whole.yaml").write_text(yaml.safe_dump(of_release))
    Path("part.yaml").write_text(yaml.safe_dump({"dataset": dataset, "expectile": 0.8}))
    assert offline_rl.settings("iql", config="whole.yaml") == published.settings
    assert offline_rl.settings("iql", config="part.yaml")["trust_region"]


@pytest.mark.parametrize("name", sorted(SIZED_BY_QUICK))
def test_other_algorithms_get_the_sizes_of_quick(name):
    automatic = offline_rl.settings(name, dataset=write_log())
    quick = resolve(name, presets=["quick"])
    assert (automatic["hidden_width"], automatic["steps"]) == (quick.hidden_width, quick.steps)


def test_study_gets_it_from_version_2(cli):
    study = {"datasets": [write_log()], "methods": {"IQL": "iql"}}
    for version, width in (({}, 256), ({"format_version": 1}, 256), ({"format_version": 2}, 64)):
        Path("study.yaml").write_text(yaml.safe_dump(study | version))
        (spec,) = expand(read_study(Path("study.yaml")), {}, [])
        assert spec.settings.hidden_width == width


def test_choices_depend_neither_on_the_name_nor_on_the_rewards_unit(cli):
    plain, scaled = (
        chosen(cli, "cql", write_log(name, scale=n)) for name, n in (("lab/hopper-v0", 1), ("other/x-v0", 1000))
    )
    assert scaled.pop("reward_scale") == pytest.approx(plain.pop("reward_scale") / 1000, rel=1e-5)
    assert scaled.pop("reward_zero") == pytest.approx(plain.pop("reward_zero") * 1000)
    assert scaled | {"dataset": None} == plain | {"dataset": None}


@pytest.mark.parametrize(
    ("name", "discrete"), slow_after_the_first([form for form in oracle.OFFLINE if form[0] not in SIZED_BY_QUICK])
)
def test_every_offline_form_trains_with_it_prints_its_reasons_and_stores_plain_values(cli, name, discrete):
    dataset = record_random("CartPole-v1") if discrete else write_log()
    said = cli("train", name, "--dataset", dataset, *AUTO, "steps=2", "eval_episodes=0", "--out", RUN).ok().err
    stored = yaml.safe_load((RUN / "config.yaml").read_text())
    assert "do nothing" not in said
    assert "Sized for" in said
    assert " steps=" not in said
    for key in Run.open(RUN).record.automatic:
        assert f" {key}=" in said
        assert stored[key] != "auto"
    assert stored["steps"] == 2
    assert stored["hidden_width"] == 64


def test_later_layers_win_and_mistakes_are_named_before_any_fetch(cli):
    assert chosen(cli, "iql", write_log(), "--preset", "quick")["hidden_width"] == 128
    assert offline_rl.train("iql", ID, preset=["quick", "AUTO"], steps=1).settings["hidden_width"] == 64
    cli("train", "iql", "--dataset", "no/such-v0", *AUTO, "stepz=1").refused("no setting 'stepz'")
    cli("train", "sac", *AUTO).refused("reads a dataset")
    cli("train", "iql", "--preset", "atuo").refused("Did you mean 'auto'")


def test_it_is_one_method_across_datasets_in_a_sweep_and_in_a_study(cli):
    names = [write_log("lab/mixed-v0"), write_log("lab/random-v0", noise=None)]
    study = {
        "datasets": names,
        "presets": ["auto"],
        "methods": {"IQL": {"algorithm": "iql", "settings": {"n_step": 3}}},
    }
    Path("study.yaml").write_text(yaml.safe_dump(study))
    grid = ["iql", *AUTO, *(word for name in names for word in ("--dataset", name)), "--out", "grid"]
    for arguments, method, n_steps in ((grid, "iql (auto)", [10, 2]), (["study.yaml"], "IQL", [3, 3])):
        results = offline_rl.results(prepare(cli, *arguments)["sweep"]).to_pydict()
        assert (results["method"], results["settings/n_step"]) == ([method] * 2, n_steps)
        assert not any(run["start"] for run in prepare(cli, *arguments)["runs"])


def test_normalised_advantages_are_free_of_the_scale():
    algorithm = oracle.build("iql", normalize_advantages=True, inverse_temperature=2)
    advantage = torch.tensor([-1.0, 3])
    for scale in (1e-3, 1e3):
        torch.testing.assert_close(algorithm.advantage_weight(scale * advantage), torch.tensor([-1.0, 3]).exp())


def test_cloning_term_adds_the_distance_to_cqls_actor_loss():
    batch = oracle.batches()[0]
    losses = []
    for weight in (None, 7):
        algorithm = oracle.build("cql", cloning_weight=weight)
        losses.append(oracle.backward(algorithm, batch, oracle.drawn_noise(algorithm, batch))["actor_loss"])
    distance = torch.nn.functional.mse_loss(algorithm.actor.act(batch["observation"]), batch["action"])
    torch.testing.assert_close(losses[1] - losses[0], 7 * distance.detach())


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=1, max_size=6), st.sampled_from([0, 0.5, 0.9]))
def test_value_limits_are_the_extremes_of_all_possible_returns(steps, discount):
    rewards, ends = map(torch.tensor, zip(*steps, strict=True))
    returns = [last + 0.0 for last, end in steps if end]
    for reward in (reward for reward, end in steps if not end):
        forever = reward / (1 - discount)
        returns += [forever, *(forever + discount**n * (last - forever) for last, end in steps if end for n in (1, 3))]
    limits = value_limits(*extreme_rewards(rewards.double(), ends), discount)
    assert limits.tolist() == pytest.approx([min(returns), max(returns)])


def test_bounded_targets_follow_each_members_discount_and_scale(cli):
    write_minari([episode(3, rewards=np.array([1.0, 2, -7]))])
    words = [
        "--dataset",
        ID,
        *SMALL,
        "--preset",
        "published",
        "steps=3",
        "bounded_targets=true",
        "reward_scale=10",
        "reward_shift=1",
    ]
    found = cli("train", "iql", *words, "discount=0.5,0.75,0.9", "--json")
    assert "in a population of 3" in found.err
    for result, horizon in zip(found.json(), (2, 4, 10), strict=True):
        batch = oracle.as_tensordict(learner_of(Run.open(Path(result["run"]))).data.batch(torch.arange(3)))
        discount = 1 - 1 / horizon
        target = backup(batch, torch.tensor([1e6, -1e6, 1e6]))
        assert target.tolist() == pytest.approx([11 + discount * 21 * horizon, 21 - discount * 69, -69])


@pytest.mark.parametrize(
    ("name", "presets"),
    [
        ("D4RL/antmaze/umaze-v1", ["maze"]),
        ("D4RL/kitchen/mixed-v2", ["adroit"]),
        ("atari/pong/expert-v0", ["atari"]),
        ("D4RL/pointmaze/umaze-dense-v2", []),
        ("mujoco/hopper/expert-v0", []),
    ],
)
def test_published_is_the_recipe_of_the_datas_family(name, presets):
    settings, automatic = resolve_on_data("cql", {"dataset": name}, ["published"])
    assert (settings, automatic) == (resolve("cql", {"dataset": name}, presets=presets), ())


def test_long_run_says_so_once(cli, monkeypatch):
    command = ["train", "bc", "--dataset", write_log(), *SMALL, "--preset", "published", "steps=30"]
    monkeypatch.setattr(trainer, "TIMED_SECONDS", 0)
    assert "more hours" not in cli(*command).ok().err
    monkeypatch.setattr(trainer, "LONG_SECONDS", 0)
    assert cli(*command).ok().err.count("start a run with --preset auto") == 1


@pytest.mark.parametrize(
    ("returns", "std", "q", "said"),
    slow_after_the_first(
        [
            ([1100, 1200], 50, 300, None),
            ([100, 300], 50, 300, None),
            ([1500, 400], 50, 300, "fell from 1,500.0 at update 2,000 to 400.0"),
            ([1500, 700], 900, 300, None),
            ([30, 25], 1, 300, "far below the data's 1,151"),
            ([1100, 1200], 50, -1e6, "mean Q is -1,000,000.0"),
        ]
    ),
    ids=["sound", "climbing", "fallen", "noisy", "never learned", "wild values"],
)
def test_collapse_is_told_from_noise_and_shown_in_status_and_the_report(cli, returns, std, q, said):
    run = lifecycle.create_run(resolve("td3bc", {"dataset": EMBEDDED_ID}), RUN)
    run.attempts.append({"step": 0, "device": "cpu", "threads": 1, "versions": {}, "reward_scale": 2})
    for step, value in zip((2000, 4000), returns, strict=True):
        run.metrics.append({"step": step, "eval/return": value, "eval/return_std": std, "train/q": 2.0 * q})

    found = cli("status", RUN, "--json").json()[0]["collapse"]

    assert found is None if said is None else said in found and "--preset auto" in found
    assert ("collapsed" in cli("status", RUN).ok().out) == bool(said)
    assert ("collapsed" in " ".join(offline_rl.report(RUN, out=()).warnings)) == bool(said)


def test_train_flags_a_collapse_as_it_happens_and_at_its_end(cli, monkeypatch):
    monkeypatch.setattr("offline_rl._runs.collapse.FEWEST_UPDATES", 1)
    result = cli("train", "iql", *TINY, "steps=2", "eval_every=1").ok()
    assert result.err.count("has collapsed") == 1
    assert "It has collapsed: its return is" in result.out


def test_a_users_own_setting_is_left_alone_whatever_its_name():
    class Settings(algorithms.BCSettings):
        expectile: float = 5

    class Mine(algorithms.BC):
        settings: Settings

    settings, automatic = resolve_on_data(Mine, {"dataset": write_log()}, ["auto"])
    assert (settings.expectile, settings.hidden_width) == (5, 64)
    assert "expectile" not in automatic


def test_a_default_that_a_users_class_changes_is_left_alone():
    class Settings(algorithms.BCSettings):
        DEFAULTS: ClassVar = {"hidden_width": 512}

    class Wide(algorithms.BC):
        settings: Settings

    settings = offline_rl.settings(Wide, dataset=write_log())
    assert (settings["hidden_width"], settings["steps"]) == (512, 4000)


@pytest.mark.slow
def test_discrete_cql_takes_the_choice_with_the_higher_mean_and_the_lower_median():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(200, 20))
    rewards = np.where(actions, 10.0 * (rng.random(actions.shape) < 0.3), 1)
    episodes = [
        episode(20, observations=rng.normal(size=(21, 2)), actions=taken, rewards=earned)
        for taken, earned in zip(actions, rewards, strict=True)
    ]
    write_minari(episodes, action_space=spaces.Discrete(2))

    run = offline_rl.train("cql", ID, steps=400, discount=0)

    assert offline_rl.load_policy(run)(rng.normal(size=(200, 2))).mean() > 0.95
