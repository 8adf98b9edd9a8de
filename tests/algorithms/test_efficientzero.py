import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torchrl.modules import SignedHyperbolicValueTransform

import offline_rl
from offline_rl._core.batch import as_tensordict
from offline_rl._runs.predictions import read_predictions
from offline_rl._runs.run import Run
from offline_rl.algorithms.efficientzero import search
from offline_rl.algorithms.efficientzero.model import squashed, unsquashed
from offline_rl.algorithms.efficientzero.search import Trees
from offline_rl.nets import Spaces
from tests.support import oracle
from tests.support.commands import tiny
from tests.support.oracle import ACTIONS, DISCOUNT, STATES

RUN = Path("run")
UNROLL = 3
PREFIX = 2
SLOTS = 4


@pytest.mark.slow
def test_search_equals_mctxs():
    """A table of transitions, whose action numbers stand for fixed samples. mctx is told how we rescale Q."""
    count = 16
    states = 60
    simulations = 40
    generator = np.random.default_rng(0)
    following = generator.integers(states, size=(states, SLOTS))
    rewards = generator.normal(size=(states, SLOTS))
    values = generator.normal(size=states)
    priors = generator.dirichlet(np.ones(SLOTS), size=states)
    table = {"following": following, "rewards": rewards, "values": values, "priors": priors}
    np.savez("table.npz", roots=count, simulations=simulations, discount=DISCOUNT, **table)
    subprocess.run([sys.executable, "-P", Path(__file__).parents[1] / "support" / "mctx_search.py"], check=True)
    expected = np.load("searched.npz")
    reached = np.tile(np.arange(count), (simulations + 1, 1))

    def expand(parent, slot, node):
        before = reached[parent, np.arange(count)]
        reached[node] = after = following[before, slot]
        return rewards[before, slot], values[after], priors[after]

    for index, by_siblings in enumerate((False, True)):
        visits, means = Trees(values[:count], priors[:count], simulations, DISCOUNT, by_siblings).search(expand)
        np.testing.assert_array_equal(visits, expected["visits"][index])
        np.testing.assert_allclose(means, expected["values"][index], rtol=1e-9)
        assert len(np.unique(visits)) > 10


def test_value_transform_is_torchrls_with_a_precise_inverse():
    values = torch.tensor([-5e4, -3, -1e-2, 0, 0.5, 333])
    torch.testing.assert_close(squashed(values), SignedHyperbolicValueTransform()(values))
    torch.testing.assert_close(unsquashed(squashed(values)), values)


def built(discrete, **overrides):
    values = {"unroll_steps": UNROLL, "prefix_steps": PREFIX, "sampled_actions": SLOTS, "simulations": 7, "bins": 11}
    values |= {"prefix_size": 6, "projection_size": 10, "value_limit": 20, "dataset": "any-v0", "value_target": "td"}
    return oracle.build("efficientzero", discrete, **values | overrides)


def windows(discrete):
    """A whole window, one that terminates after two steps, and one that is cut off after two."""
    generator = torch.Generator().manual_seed(1)
    shape = (3, UNROLL + 1)
    sizes = {"observation": STATES, "next.observation": STATES, "action": ACTIONS, "reward": 1, "next.reward": 1}
    rows = {name: torch.randn(*shape, size, generator=generator).double() for name, size in sizes.items()}
    rows["action"] = rows["action"].argmax(dim=-1) if discrete else 0.9 * rows["action"].tanh()
    rows["mask"] = torch.arange(UNROLL + 1) < torch.tensor([[9], [2], [2]])
    rows["next.terminated"] = torch.tensor([False, True, False]).view(3, 1, 1).expand(*shape, 1)
    rows["next.discount"] = 0.7 * (~rows["next.terminated"]).double()
    return as_tensordict(rows | {"weight": torch.tensor([[1], [0.5], [0.2]]).double().expand(shape)})


def cross_entropy(logits, target, limit=20):
    def squash(x):
        return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x

    place = (squash(float(target)) / squash(limit) + 1) * (len(logits) // 2)
    logs = logits.log_softmax(dim=0)
    return -(1 - place % 1) * logs[int(place)] - place % 1 * logs[int(place) + 1]


def policy_terms(model, policy, step):
    """The losses of the policy at one step, by torch's own distributions."""
    discrete = model.spaces.discrete
    slots = ACTIONS if discrete else SLOTS
    searched = step["notes"][: -slots - 1]
    shares = step["notes"][-slots - 1 : -1]
    assert float(shares.sum()) == pytest.approx(1)
    base = Categorical(logits=policy) if discrete else Normal(*model.gaussian(policy))
    distribution = base if discrete else TransformedDistribution(base, TanhTransform())
    actions = searched.long() if discrete else searched.view(slots, -1).clamp(-0.999, 0.999)
    followed = sum(share * distribution.log_prob(action).sum() for share, action in zip(shares, actions, strict=True))
    yield "policy_loss", -followed - 0.005 * base.entropy().sum()
    yield "cloning_loss", -0.3 * distribution.log_prob(step["action"]).sum()


def value_target(ours, step):
    if not step["mask"]:
        return 0
    return step["next", "reward"] + step["next", "discount"] * ours.target.value(step["next", "observation"][None])


def window_terms(ours, window, any_actions):
    """Each term of one window's loss, with its name."""
    model = ours.actor.model
    state = model.body.encode(window["observation"][:1])
    for time, step in enumerate(window.unbind(0)):
        is_known = step["mask"] or window["next", "terminated"][0]
        policy, value_logits = model.predict(state)
        if is_known:
            yield "value_loss", 0.25 * cross_entropy(value_logits[0], value_target(ours, step))
        if step["mask"]:
            yield from policy_terms(model, policy[0], step)
        if step["mask"] and time:
            real = ours.project(model.body.encode(step["observation"][None]))[0].detach()
            predicted = ours.predict_projection(ours.project(state))[0]
            yield "consistency_loss", -2 * predicted @ real / predicted.norm() / real.norm()
        if time % PREFIX == 0:
            prefix = 0
            memory = torch.zeros(1, 12).double()
        if time:
            state = 0.5 * state + 0.5 * state.detach()
        action = step["action"] if step["mask"] else any_actions[time]
        state = model.advance(state, action[None])
        logits, memory = model.prefix(state, memory)
        prefix = prefix + step["reward"] * step["mask"]
        if is_known and time < UNROLL:
            yield "reward_loss", cross_entropy(logits[0], prefix)


@pytest.mark.parametrize("discrete", [False, True])
def test_efficientzero_equals_its_formulas_row_by_row(discrete):
    ours = built(discrete, cloning_weight=0.3)
    batch = windows(discrete)
    with torch.no_grad(), oracle.in_float64():
        batch.update(ours.annotate_batch(batch, oracle.random()))
    noise = oracle.drawn_noise(ours, batch)
    losses, metrics = ours.losses(batch, noise)

    expected = dict.fromkeys(losses, 0)
    priorities = []
    for window, any_actions in zip(batch.unbind(0), noise, strict=True):
        for name, term in window_terms(ours, window, any_actions):
            expected[name] += term * window["weight"][0] / UNROLL / len(batch)
        priorities.append((ours.actor.model.value(window["observation"][:1]) - value_target(ours, window[0])).abs())

    weights = [weight for weight in ours.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(sum(side.values()), weights) for side in (losses, expected)]
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(metrics["priority"], torch.cat(priorities).detach())


@pytest.mark.parametrize(("drop", "updates"), [("auto", [49, 50, 74, 75]), (10, [9, 10, 19, 20])])
def test_stepped_rate_falls_to_a_tenth_twice(drop, updates):
    (group,) = built(True, steps=100, rate_schedule="stepped", rate_drop_updates=drop).optimiser().param_groups
    assert group["schedule"](torch.tensor(updates)).tolist() == pytest.approx([1, 0.1, 0.1, 0.01])


def test_rewards_in_the_tree_are_differences_of_prefixes_until_a_reset(monkeypatch):
    ours = built(True)
    observation = windows(True)["observation"][:1, 0]
    rewards = []

    def down_one_branch(self, expand):
        rewards.extend(expand(np.array([node]), np.array([1]), node + 1)[0][0] for node in range(5))
        return np.ones((1, ACTIONS)), np.zeros(1)

    monkeypatch.setattr(Trees, "search", down_one_branch)
    search.plan(ours.actor.model, ours.settings, observation, oracle.random(), noisy=False)
    a, b, c, d, e = ours.actor.model.number(ours._unroll(observation, torch.ones(1, 5).long())[1][0]).tolist()
    assert rewards == pytest.approx([a, b - a, c, d - c, e])


def test_prior_of_a_sampled_choice_is_how_often_it_was_drawn():
    model = built(True, spaces=Spaces(STATES, 6, True)).actor.model
    probabilities = torch.tensor([0, 0.5, 0.3, 0, 0.15, 0.05])
    logits = probabilities.log().clamp(min=-1e9).expand(4000, -1)
    actions, prior = search.proposals(model, logits, oracle.random().uniform(4000, SLOTS))
    total = torch.zeros(4000, 6).scatter_add(1, actions, prior.float())
    assert torch.equal((total > 0).sum(dim=1), (prior > 0).sum(dim=1))
    assert not total[:, [0, 3]].any()
    torch.testing.assert_close(total.mean(dim=0), probabilities, rtol=0, atol=0.015)


@torch.no_grad()
def searched_notes(notes=None, seed=0):
    ours = built(False, reanalyse_fraction=0)
    batch = windows(False)
    batch["notes"] = torch.zeros(*batch.shape, ours.needs.notes) if notes is None else notes
    with oracle.in_float64():
        return ours.annotate_batch(batch, oracle.random(seed))["notes"]


def test_logged_action_is_among_the_roots():
    batch = windows(False)
    torch.testing.assert_close(searched_notes()[..., :ACTIONS], batch["action"] * batch["mask"][..., None])


def test_without_reanalysis_only_new_rows_are_searched():
    first = searched_notes()
    second = searched_notes(first * torch.tensor([0, 1, 1]).view(3, 1, 1), seed=1)
    assert torch.equal(second[1:], first[1:])
    assert second[0].any(dim=-1).all()
    assert not torch.equal(second[0], first[0])


def test_offline_run_is_fine_tuned_without_cloning(cli):
    cli("train", *tiny("efficientzero", discrete=True), "steps=2", "--out", RUN).ok()
    assert list(read_predictions(Run.open(RUN)).series) == ["reward", "discounted return"]
    cli("finetune", RUN, "steps=2", "warmup_env_steps=5", "environments=2", "--out", "tuned").ok()
    assert Run.open(Path("tuned")).metrics.read()[-1]["train/cloning_loss"] == 0


def test_loaded_policy_searches(cli, monkeypatch):
    cli("train", *tiny("efficientzero", discrete=True), "steps=2", "--out", RUN).ok()
    simulations = []
    real_search = Trees.search

    def counted_search(trees, expand):
        simulations.append(trees.simulations)
        return real_search(trees, expand)

    monkeypatch.setattr(Trees, "search", counted_search)
    assert offline_rl.load_policy(RUN)(np.zeros(4)) in (0, 1)
    assert offline_rl.load_policy(RUN, settings={"simulations": 9})(np.zeros((5, 4))).shape == (5,)
    assert simulations == [3, 9]


@pytest.mark.slow
def test_atari_recipe_clips_rewards_only_in_training(cli):
    small = ["batch_size=2", "simulations=2", "latent_channels=2", "prefix_size=4", "projection_size=4", "steps=2"]
    brief = ["environments=1", "warmup_env_steps=20", "eval_episodes=0"]
    cli("train", "efficientzero", "--env", "ALE/Pong-v5", "--preset", "atari", *small, *brief, "--out", RUN).ok()
    dataset = Run.open(RUN).record.dataset
    assert dataset.observations[0].shape == (96, 96, 1)
    assert dataset.environment["kwargs"]["frameskip"] == 1
    assert wrappers_of(dataset.environment) == ["AtariPreprocessing", "ClipReward"]
    assert wrappers_of(dataset.eval_environment) == ["AtariPreprocessing"]
    assert offline_rl.load_policy(RUN)(np.zeros((96, 96, 1), np.uint8)) in range(6)


def wrappers_of(spec):
    return [wrapper["name"] for wrapper in spec["additional_wrappers"]]


def test_grid_of_channels_needs_an_image(cli):
    cli("train", *tiny("efficientzero"), "latent_channels=2").refused("one image")
