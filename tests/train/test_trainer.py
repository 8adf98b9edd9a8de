import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import offline_rl
from offline_rl._core.tensor_files import load_tensors
from offline_rl._runs.run import Run
from tests.support.commands import SMALL, TINY, tiny
from tests.support.datasets import ID, box, edit_metadata, episode, flip_byte, write_minari
from tests.support.oracle import FORMS
from tests.support.runs import read_policy, slow_after_the_first

RUN = Path("run")
LARGER = ("sacn", "edac", "dt", "fql", "idql", "gcbc", "gciql", "dreamer", "efficientzero")


def write_pendulum(**options):
    observations = np.random.default_rng(0).normal(size=(21, 3)).astype(np.float32)
    return write_minari([episode(20, observations=observations)], env=gym.make("Pendulum-v1"), **options)


@pytest.mark.parametrize(
    ("name", "discrete"),
    slow_after_the_first(
        [(name, discrete) for name, discrete in FORMS if name not in LARGER or (discrete and "gc" not in name)]
    ),
)
def test_run_folder_holds_everything_and_can_be_moved(cli, name, discrete):
    result = cli("train", *tiny(name, discrete), "--steps", 25, "log_every=10", "eval_every=8", "--json").json()
    shutil.move(result["run"], RUN)
    shutil.rmtree("../home", ignore_errors=True)
    run = Run.open(RUN)

    rows = run.metrics.read()
    assert [row["step"] for row in rows if any(key.endswith("_loss") for key in row)] == [10, 20, 25]
    returns = {row["step"]: row["eval/return"] for row in rows if "eval/return" in row}
    assert list(returns) == [8, 16, 24, 25]
    assert yaml.safe_load((RUN / "config.yaml").read_text())["steps"] == 25
    assert run.attempts.read()[0]["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    last, best = (cli("eval", RUN, "--policy", which, "--json").json() for which in ("last", "best"))
    assert last["mean_return"] == returns[25] == result["mean_return"]
    assert (best["step"], best["mean_return"]) == max(returns.items(), key=lambda item: item[1])
    assert last["normalized_score"] is None
    assert "eval/normalized_score" not in rows[-1]
    kept = cli("eval", RUN, "--policy", "all", "--json").json()
    assert [one["step"] for one in kept] == [7, 13, 19, 25]
    cli("eval", RUN, "--policy", 8).refused("Choose from last, best, 7, 13, 19")


@pytest.mark.parametrize("name", slow_after_the_first(["cql", "td3bc"]))
def test_metrics_are_means_over_the_interval(cli, name):
    for every in (1, 6):
        cli("train", name, *TINY, "steps=6", f"log_every={every}", "--out", every).ok()
    single, (pooled,) = (Run.open(Path(name)).metrics.read() for name in "16")
    for key in (key for key in pooled if key.startswith("train/")):
        assert pooled[key] == pytest.approx(np.mean([row[key] for row in single if key in row]), rel=1e-12)


@pytest.mark.slow
def test_config_file_of_a_run_reproduces_it_and_a_seed_changes_it(cli):
    cli("train", "cql", *TINY, "steps=5", "--out", "first").ok()
    cli("train", "cql", "--config", "first/config.yaml", "--out", "again").ok()
    cli("train", "cql", "--config", "first/config.yaml", "--seed", 1, "--out", "other").ok()
    first, again, other = (Path(name, "policies/last.safetensors").read_bytes() for name in ("first", "again", "other"))
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cql", "iql", "bc"])
def test_policy_recovers_a_known_function_in_the_datas_units(cli, name):
    def function(observations):
        return 3 + np.tanh((observations[:, :1] - 100) / 10 - observations[:, 1:])

    rng = np.random.default_rng(0)
    observations = rng.normal([100, 0], [10, 0.5], (10, 101, 2))
    episodes = [episode(100, observations=o, actions=function(o[:-1]), rewards=np.zeros(100)) for o in observations]
    write_minari(episodes, action_space=spaces.Box(1, 5, (1,), np.float64))
    options = [
        "hidden_width=32",
        "batch_size=64",
        "actor_learning_rate=3e-3",
        "cql.critic_learning_rate=3e-3",
        "cosine_schedule=true",
        "cql.proposals=4",
    ]

    result = cli("train", name, "--dataset", ID, "steps=1200", *options, "--out", RUN).ok()

    assert "names no environment. Training goes on without evaluation" in result.err
    fresh = rng.normal([100, 0], [10, 0.5], (200, 2))
    actions = read_policy(RUN / "policies/last.safetensors")[0](torch.tensor(fresh)).numpy()
    assert np.abs(actions - function(fresh)).mean() < 0.1 * function(fresh).std()


@pytest.mark.slow
def test_evaluation_equals_a_plain_gymnasium_loop(cli):
    write_pendulum(ref_min_score=-2000, ref_max_score=0)
    cli("train", "iql", "--dataset", ID, *SMALL, "steps=3", "reward_scale=4", "eval_seed=7", "--out", RUN).ok()
    policy, _ = read_policy(RUN / "policies/last.safetensors")
    environment = gym.make("Pendulum-v1")
    rewards = np.zeros((12, 200))
    for number, t in np.ndindex(rewards.shape):
        if t == 0:
            observation, _ = environment.reset(seed=7 + number)
        observation, rewards[number, t], *_ = environment.step(policy(torch.tensor(observation)[None])[0].numpy())

    result = cli("eval", RUN, "--episodes", 12, "--json").json()

    assert result["returns"] == pytest.approx(rewards.sum(1), rel=1e-3)
    assert result["normalized_score"] == pytest.approx((result["mean_return"] + 2000) / 20)
    assert "0 is -2,000.0 and 100 is 0.0, from the dataset's Minari metadata" in cli("eval", RUN).out
    row = Run.open(RUN).metrics.read()[-1]
    assert row["eval/discounted_return"] == pytest.approx((rewards[:2] @ 0.99 ** np.arange(200)).mean(), rel=1e-3)


def test_evaluation_environment_wins_over_the_recording_one(cli):
    write_pendulum(eval_env=gym.make("Pendulum-v1", max_episode_steps=7))
    cli("train", "iql", "--dataset", ID, *SMALL, "steps=1", "--out", RUN).ok()
    assert cli("eval", RUN, "--json").json()["mean_length"] == 7


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"id": "Hopper-v5"}, "but the data has (3,)"),
        ({"id": "os:Pendulum-v1"}, "not a registered"),
        ({"kwargs": {"nonsense": 1}}, "cannot be built here"),
        ({"additional_wrappers": [{"entry_point": "__main__:Mine"}]}, "__main__:Mine"),
    ],
    ids=range(4),
)
def test_unusable_environment_is_explained_and_training_goes_on(cli, changes, words):
    spec = json.loads(gym.spec("Pendulum-v1").to_json()) | changes
    edit_metadata(write_pendulum(), env_spec=json.dumps(spec))
    assert words in cli("train", "iql", "--dataset", ID, *SMALL, "steps=1").ok().err


@pytest.mark.slow
def test_divergence_ends_the_run_and_keeps_the_last_good_checkpoint(cli):
    rewards = np.zeros(2000)
    rewards[7] = 1e30  # Its square overflows, once a batch draws it.
    write_minari([episode(2000, rewards=rewards)])

    result = cli("train", "cql", "--dataset", ID, *SMALL, "--preset", "published", "checkpoint_every=5", "--out", RUN)

    run = Run.open(RUN)
    result.refused("td_loss is not finite", str(run.checkpoints()[-1]))
    tensors, record = load_tensors(run.checkpoints()[-1], 3)
    assert record["step"] > 0
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert run.status().state == "failed"
    assert "diverged" in run.status().reason


def test_existing_run_or_folder_is_never_overwritten(cli):
    first, second = (cli("train", "iql", *TINY, "steps=1", "--json").json()["run"] for _ in range(2))
    assert first != second
    cli("train", "iql", *TINY, "--out", first).refused("already holds a run", "resume")
    cli("train", "iql", *TINY, "--out", "runs").refused("not an empty folder")
    cli("train", "iql", *TINY, "--out", f"{first}/run.json/x").refused("Not a directory")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_is_refused_before_anything_is_made(cli):
    cli("train", "iql", *TINY, "device=cuda").refused("device=auto")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("name", slow_after_the_first(["cql", "iql", "bc"]))
def test_discrete_policy_learns_the_rewarded_choice_in_the_spaces_own_numbers(cli, name):
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(10, 51, 2))
    right = np.where(observations[:, :-1, 0] > 0, 7, 5)
    # Cloning needs data that is mostly right. The others must overrule data that is mostly wrong.
    actions = np.where(rng.random(right.shape) < (0.7 if name == "bc" else 0.3), right, 6)
    logs = zip(observations, actions, 5.0 * (actions == right), strict=True)
    episodes = [episode(50, observations=o, actions=a, rewards=r) for o, a, r in logs]
    write_minari(episodes, action_space=spaces.Discrete(3, start=5))
    options = [
        "hidden_width=16",
        "actor_learning_rate=1e-2",
        "cql.discount=0",
        "iql.discount=0",
        "cql.conservative_weight=0.1",
    ]
    options += ["cql.critic_learning_rate=1e-2", "iql.critic_learning_rate=1e-2", "iql.target_update_rate=0.1"]
    options += ["--preset", "published"]

    cli("train", name, "--dataset", ID, "steps=200", "iql.reward_scale=1", *options, "--out", RUN).ok()

    assert offline_rl.load_policy(RUN)([[1, 0], [-1, 0], [0.7, -1], [-0.7, 1]]).tolist() == [7, 5, 7, 5]


def test_what_an_algorithm_cannot_learn_is_refused_by_name(cli):
    write_minari([episode(actions=np.array([0, 1, 0]))], action_space=spaces.Discrete(2), observation_space=box(2))
    cli("train", "td3bc", "--dataset", ID).refused("discrete actions", "cql, iql, bc, dqn")
    cli("train", "cql", "--dataset", ID, "max_backup=true").refused("max_backup is for continuous")
    cli("train", "cql", "--dataset", ID, "random_shift=4").refused("has none")
    cli("train", "bc", "--dataset", ID, "sampler=per").refused("bc has no setting 'sampler'")
    text = {"action_space": spaces.Text(4)}
    write_minari([episode(actions=["a", "b", "c"])], "test/text-v0", **text)
    cli("train", "cql", "--dataset", "test/text-v0").refused("text", "needs numbers and choices")
    assert list(Path().iterdir()) == []


def test_eval_refuses_what_is_not_a_whole_run(cli):
    cli("eval", "nowhere").refused("No runs in nowhere")
    cli("train", "iql", *TINY, "steps=1", "--out", RUN).ok()
    flip_byte(RUN / "policies/last.safetensors", -5)
    cli("eval", RUN).refused("last.safetensors is damaged")
    (RUN / "run.json").write_text('{"format_version": 4}')
    cli("eval", RUN).refused("format version 4", "Upgrade")
