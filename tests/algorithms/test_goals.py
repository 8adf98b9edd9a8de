from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Normal
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import IQLLoss

import offline_rl
from offline_rl._core.batch import as_tensordict
from offline_rl._envs.make import make_environment
from offline_rl._replay.columns import Columns
from offline_rl._replay.dataset import fit_scalers
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._runs.run import Run
from offline_rl._sources.fetch import fetch
from offline_rl._train.building import saved_policy
from offline_rl.nets import Spaces
from tests.support import oracle
from tests.support.commands import SMALL, tiny
from tests.support.datasets import ID, episode, record_random, write_minari
from tests.support.oracle import DISCOUNT, ROWS, STATES, Plain, assert_same

RUN = Path("run")
NAME = "pointmaze-medium-navigate-v0"


def with_goals(discrete=False):
    ours, theirs = oracle.batches(discrete=discrete)
    ours["goal"], ours["value_goal"] = torch.randn(2, ROWS, STATES, generator=torch.Generator().manual_seed(2)).double()
    ours["value_goal_distance"] = torch.arange(ROWS)[:, None] % 4 - 1
    ours["steps_to_next_obs"] = torch.ones(ROWS, 1).long()
    reached = ours["value_goal_distance"] == 0
    for key in ("observation", ("next", "observation")):
        theirs[key] = torch.cat([ours[key], ours["value_goal"]], dim=1)
    theirs["next"].update({"reward": reached.double() - 1, "terminated": reached, "done": reached})
    return ours, theirs


def assert_same_loss(actual, expected, ours, plain):
    oracle.assert_same(actual, expected.detach())
    expected.backward()
    gradients = oracle.as_linear_layers([weight.grad for weight in oracle.tensors_of(ours.body)], 0)
    assert_same(gradients, [weight.grad for weight in plain.parameters()])


@pytest.mark.parametrize("discrete", [False, True])
def test_gcbc_is_the_log_likelihood_given_the_goal(discrete):
    algorithm = oracle.build("gcbc", discrete, activation="relu")
    batch, _ = with_goals(discrete)
    plain = Plain(algorithm.actor.body)
    outputs = plain(batch["observation"], batch["goal"])
    spread = torch.distributions.Categorical(logits=outputs) if discrete else Normal(outputs, 1)
    expected = -spread.log_prob(batch["action"]).sum() / ROWS
    assert_same_loss(oracle.backward(algorithm, batch, None)["actor_loss"], expected, algorithm.actor, plain)


def test_gciql_is_torchrls_iql_with_ogbenchs_actor():
    algorithm = oracle.build("gciql", activation="relu", expectile=0.75)
    batch, tensordict = with_goals()
    oracle.tensors_of(algorithm.state_value.body)[-1].data -= 0.5
    plain = Plain(algorithm.actor.body)
    head = TensorDictModule(lambda seen: (seen[:, :3], seen[:, :3].exp()), ["observation"], ["loc", "scale"])
    value = ValueOperator(Plain(algorithm.state_value.body), ["observation"])
    idle = ProbabilisticActor(head, ["loc", "scale"], distribution_class=IndependentNormal)
    algorithm.target_critics.load_state_dict(algorithm.critics.state_dict())  # With their normalisations.
    critics = oracle.critic_modules(algorithm)
    loss = IQLLoss(idle, critics, value, loss_function="l2", expectile=0.75)
    theirs = {"q": oracle.prepared(loss).qvalue_loss(tensordict)[0], "v": loss.value_loss(tensordict)[0]}

    ours = oracle.backward(algorithm, batch, None)
    oracle.assert_same_losses(ours, theirs, td_loss="q", value_loss="v")
    oracle.assert_same_gradients(algorithm.critics.body, loss.qvalue_network_params)
    oracle.assert_same_gradients(algorithm.state_value.body, loss.value_network_params)

    mean = plain(batch["observation"], batch["goal"])
    q = torch.minimum(*(critic.module(batch["observation"], batch["goal"], mean.clamp(-1, 1)) for critic in critics))
    cloning = -Normal(mean, 1).log_prob(batch["action"]).sum() / ROWS
    expected = -q.mean() / (q.abs().mean().item() + 1e-6) + 0.3 * cloning
    assert_same_loss(ours["actor_loss"], expected, algorithm.actor, plain)


def test_longer_backup_stops_at_a_goal_on_its_way():
    write_minari([episode(6, number) for number in range(2)])
    algorithm = oracle.build("gciql", spaces=Spaces(2, 1), n_step=3)
    store = fetch(ID)
    columns = Columns.of(store)
    options = BatchOptions.of(algorithm.settings, store.manifest, algorithm.needs)
    batch = Transitions(columns, fit_scalers(store.manifest, None, None), options).sample(300, oracle.random())
    targets = algorithm._td_target(as_tensordict(batch), torch.full((300,), -7.0))
    for (number, t), goal, target in zip(batch["observation"], batch["value_goal"], targets, strict=True):
        expected = -7
        for step in reversed(range(int(t), min(int(t) + 3, 6))):
            expected = 0 if (number, step) == tuple(goal) else -1 + DISCOUNT * expected
        assert target == pytest.approx(expected, abs=1e-5)


def test_discrete_gciql_weighs_cloning_by_the_advantage():
    algorithm = oracle.build("gciql", True, activation="relu")
    batch, _ = with_goals(discrete=True)
    inputs = (batch["observation"], batch["goal"])
    rows = torch.arange(ROWS)
    plain = Plain(algorithm.actor.body)
    q = torch.minimum(*(Plain(algorithm.critics.body, member)(*inputs)[rows, batch["action"]] for member in range(2)))
    weight = (3 * (q - Plain(algorithm.state_value.body)(*inputs)[:, 0])).exp().clamp(max=100).detach()
    expected = -(weight * plain(*inputs).log_softmax(dim=1)[rows, batch["action"]]).mean()
    assert_same_loss(oracle.backward(algorithm, batch, None)["actor_loss"], expected, algorithm.actor, plain)


@pytest.mark.parametrize("name", ["gcbc", "gciql"])
def test_discrete_policy_draws_at_ogbenchs_temperature(name):
    count = 20_000
    observation, goal = torch.randn(2, 1, STATES, generator=torch.Generator().manual_seed(0)).double()

    def shares(**settings):
        actor = oracle.build(name, True, **settings).actor
        state = {"goal": goal.expand(count, -1)}
        actions, _ = actor.step(observation.expand(count, -1), torch.zeros(count), state, oracle.random(), False)
        return actions.bincount(minlength=3).double() / count

    actor = oracle.build(name, True).actor
    (logits,) = actor(actor.joined(observation, goal)).detach()
    torch.testing.assert_close(shares(), (logits / 0.3).softmax(dim=0), rtol=0, atol=0.01)
    assert shares(action_temperature=0)[logits.argmax()] == 1


def test_robotics_goal_is_in_the_same_units_when_acting_as_in_training(cli):
    dataset = record_random("PointMaze_UMaze-v3", episodes=3)
    cli("train", "gciql", "--dataset", dataset, *SMALL, "steps=2", "normalize_observations=true", "--out", RUN).ok()
    run = Run.open(RUN)
    assert "eval/success_rate" in run.metrics.read()[-1]
    policy, _ = saved_policy(run, run.saved_policy("last"))
    here, there, other, body = torch.randn(5, 10, generator=torch.Generator().manual_seed(0)).split([2, 2, 2, 4], dim=1)
    # The fields are the achieved goal, the desired one, and the rest.
    asked = policy.observation_scaler([here, there, body])
    logged = policy.observation_scaler([here, other, body])
    goal = policy.observation_scaler([there, other, body])
    torch.testing.assert_close(policy.actor.act(asked), policy.actor.likeliest(policy.actor.joined(logged, goal)))


def write_ogbench(name=NAME):
    generator = np.random.default_rng(0)
    observations, actions = generator.uniform(-1, 1, (2, 63, 2)).astype(np.float32)
    np.savez(name, observations=observations.cumsum(axis=0), actions=actions, terminals=np.arange(63) % 21 == 20)
    return f"{name}.npz"


def test_ogbench_files_import_under_their_names_as_its_own_loader_reads_them(cli):
    import ogbench

    for name in (NAME, f"{NAME}-val"):
        file = write_ogbench(name)
        assert cli("import", file, "--json").json()["dataset_id"] == f"ogbench/{name}"
    expected = ogbench.load_dataset(file)
    actual = offline_rl.load(f"ogbench/{NAME}-val")[:]
    keys = {"observations": "observation", "actions": "action", "next_observations": ("next", "observation")}
    for theirs, ours in keys.items():
        np.testing.assert_array_equal(actual[ours], expected[theirs])
    assert not actual["next", "terminated"].any()
    cli("import", write_ogbench("pointmaze-v0")).refused("--name")


@pytest.mark.slow
def test_ogbench_is_scored_by_its_own_protocol(cli):
    cli("import", write_ogbench()).ok()
    environment = make_environment(fetch(f"ogbench/{NAME}").manifest)
    maze = environment.unwrapped
    before = np.random.get_state()[1].copy()
    starts = [(*environment.reset(seed=seed), maze.cur_task_id) for seed in (5, 6, 7, 8, 9, 10, 5)]
    assert [task for *_, task in starts] == [1, 2, 3, 4, 5, 1, 1]
    assert np.array_equal(np.random.get_state()[1], before)
    assert np.array_equal(starts[0][1]["goal"], starts[-1][1]["goal"])
    assert (starts[0][0] != starts[-2][0]).all()
    assert environment.spec.max_episode_steps == gym.spec("pointmaze-medium-v0").max_episode_steps
    assert "success" not in environment.step(np.zeros(2))[-1]
    maze.set_xy(np.array(maze.cur_goal_xy))
    assert environment.step(np.zeros(2))[-1]["success"] == 1

    cli("train", "gciql", "--dataset", f"ogbench/{NAME}", *SMALL, "steps=2", "--out", RUN).ok()
    assert offline_rl.evaluate(RUN).success_rate == 0
    assert Run.open(RUN).metrics.read()[-1]["eval/success_rate"] == 0


def test_policy_that_needs_a_goal_is_never_scored_or_called_without_one(cli):
    assert "gives no `goal`" in cli("train", *tiny("gcbc"), "steps=2", "--out", RUN).ok().err
    cli("eval", RUN).refused("gives no `goal`")
    cli("eval", RUN, "--offline").refused("needs a goal")
    cli("train", *tiny("gcbc"), "frame_stack=2").refused("frame_stack=1")
    policy = offline_rl.load_policy(RUN)
    with pytest.raises(offline_rl.OfflineRLError, match="needs a goal"):
        policy(np.zeros(11))
    with pytest.raises(offline_rl.OfflineRLError, match="shape"):
        policy.reset(np.zeros(3))
