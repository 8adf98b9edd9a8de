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
from offline_rl.algorithms.efficientzero import planning
from offline_rl.algorithms.efficientzero.model import squashed, unsquashed
from offline_rl.algorithms.efficientzero.tree import Trees
from offline_rl.nets import Spaces
from tests.support import oracle
from tests.support.commands import tiny
from tests.support.oracle import ACTIONS, DISCOUNT, STATES

RUN = Path("run")
UNROLL, PREFIX, SLOTS = 3, 2, 4


def test_search_gives_mctxs_visits_and_values():
    """A table of transitions, whose action numbers stand for fixed samples. mctx is told how we rescale Q."""
    generator, count, states, simulations = np.random.default_rng(0), 16, 60, 40
    following, rewards = generator.integers(states, size=(states, SLOTS)), generator.normal(size=(states, SLOTS))
    values, priors = generator.normal(size=states), generator.dirichlet(np.ones(SLOTS), size=states)
    table = {"following": following, "rewards": rewards, "values": values, "priors": priors}
    np.savez("table.npz", roots=count, simulations=simulations, discount=DISCOUNT, **table)
    subprocess.run([sys.executable, "-P", Path(__file__).parents[1] / "support" / "mctx_search.py"], check=True)
    expected, reached = np.load("found.npz"), np.tile(np.arange(count), (simulations + 1, 1))

    def expand(parent, slot, node):
        before = reached[parent, np.arange(count)]
        reached[node] = after = following[before, slot]
        return rewards[before, slot], values[after], priors[after]

    for index, by_siblings in enumerate((False, True)):
        visits, means = Trees(values[:count], priors[:count], simulations, DISCOUNT, by_siblings).search(expand)
        np.testing.assert_array_equal(visits, expected["visits"][index])
        np.testing.assert_allclose(means, expected["values"][index], rtol=1e-9)
        assert len(np.unique(visits)) > 10


def test_value_transform_is_torchrls_and_its_inverse_is_precise():
    values = torch.tensor([-5e4, -3, -1e-2, 0, 0.5, 333])
    torch.testing.assert_close(squashed(values), SignedHyperbolicValueTransform()(values))
    torch.testing.assert_close(unsquashed(squashed(values)), values)


def built(discrete, **overrides):
    values = {"unroll_steps": UNROLL, "prefix_steps": PREFIX, "sampled_actions": SLOTS, "simulations": 7, "bins": 11}
    values |= {"prefix_size": 6, "projection_size": 10, "value_limit": 20, "dataset": "any-v0", "value_target": "td"}
    return oracle.build("efficientzero", discrete, **values | overrides)


def windows(discrete):
    """A whole window, one that terminates after two steps, and one that is cut off after two."""
    generator, shape = torch.Generator().manual_seed(1), (3, UNROLL + 1)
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


@pytest.mark.parametrize("discrete", [False, True])
def test_losses_and_gradients_equal_the_formulas_row_by_row(discrete):
    ours, batch = built(discrete, cloning_weight=0.3), windows(discrete)
    with torch.no_grad(), oracle.in_float64():
        batch.update(ours.annotate_batch(batch, oracle.random()))
    noise, model = oracle.drawn_noise(ours, batch), ours.actor.model
    losses, metrics = ours.losses(batch, noise)

    expected, priorities = dict.fromkeys(losses, 0), []
    for row, any_actions in zip(batch.unbind(0), noise, strict=True):
        terms, terminates, state = [], bool(row["next", "terminated"][0]), model.body.encode(row["observation"][:1])
        for step, one in enumerate(row.unbind(0)):
            policy, value_logits = (part[0] for part in model.predict(state))
            later = ours.target.number(
                ours.target.predict(ours.target.body.encode(one["next", "observation"][None]))[1]
            )
            value = one["next", "reward"] + one["next", "discount"] * later if one["mask"] else 0
            priorities += [] if step else [(model.number(value_logits) - value).abs()]
            terms += [("value_loss", 0.25 * cross_entropy(value_logits, value))] if one["mask"] or terminates else []
            if one["mask"]:
                slots = ACTIONS if discrete else SLOTS
                searched, shares = one["notes"][: -slots - 1], one["notes"][-slots - 1 : -1]
                assert float(shares.sum()) == pytest.approx(1)
                base = Categorical(logits=policy) if discrete else Normal(*model.gaussian(policy))
                spread = base if discrete else TransformedDistribution(base, TanhTransform())
                actions = searched.long() if discrete else searched.view(slots, -1).clamp(-0.999, 0.999)
                followed = sum(share * spread.log_prob(a).sum() for share, a in zip(shares, actions, strict=True))
                terms += [("policy_loss", -followed - 0.005 * base.entropy().sum())]
                terms += [("cloning_loss", -0.3 * spread.log_prob(one["action"]).sum())]
            if one["mask"] and step:
                real = ours.project(model.body.encode(one["observation"][None]))[0].detach()
                predicted = ours.predict_projection(ours.project(state))[0]
                terms += [("consistency_loss", -2 * predicted @ real / predicted.norm() / real.norm())]
            if step % PREFIX == 0:
                prefix, memory = 0, torch.zeros(1, 12).double()
            before = 0.5 * state + 0.5 * state.detach() if step else state
            state = model.advance(before, (one["action"] if one["mask"] else any_actions[step])[None])
            (logits, memory), prefix = model.prefix(state, memory), prefix + one["reward"] * one["mask"]
            terms += [("reward_loss", cross_entropy(logits[0], prefix))] * bool(
                step < UNROLL and (one["mask"] or terminates)
            )
        for name, term in terms:
            expected[name] += term * row["weight"][0] / UNROLL / len(batch)

    weights = [weight for weight in ours.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(sum(side.values()), weights) for side in (losses, expected)]
    torch.testing.assert_close((losses, gradients[0]), (expected, gradients[1]), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(metrics["priority"], torch.cat(priorities).detach())


def test_rewards_in_the_tree_are_differences_of_prefixes_until_a_reset(monkeypatch):
    ours, observation, found = built(True), windows(True)["observation"][:1, 0], []

    def down_one_branch(self, expand):
        found.extend(expand(np.array([node]), np.array([1]), node + 1)[0][0] for node in range(5))
        return np.ones((1, ACTIONS)), np.zeros(1)

    monkeypatch.setattr(Trees, "search", down_one_branch)
    planning.plan(ours.actor.model, ours.settings, observation, oracle.random(), noisy=False)
    a, b, c, d, e = ours.actor.model.number(ours._unrolled(observation, torch.ones(1, 5).long())[1][0]).tolist()
    assert found == pytest.approx([a, b - a, c, d - c, e])


def test_sampled_choices_are_legal_and_their_prior_is_how_often_each_was_drawn():
    model = built(True, spaces=Spaces(STATES, 6, True)).actor.model
    probabilities = torch.tensor([0, 0.5, 0.3, 0, 0.15, 0.05])
    logits = probabilities.log().clamp(min=-1e9).expand(4000, -1)
    actions, prior = planning.proposals(model, logits, oracle.random().uniform(4000, SLOTS))
    total = torch.zeros(4000, 6).scatter_add(1, actions, prior.float())
    assert torch.equal((total > 0).sum(dim=1), (prior > 0).sum(dim=1)) and not total[:, [0, 3]].any()
    torch.testing.assert_close(total.mean(dim=0), probabilities, rtol=0, atol=0.015)


def test_only_reanalysed_and_new_rows_are_searched_and_the_logged_action_is_tried():
    ours, batch = built(False, reanalyse_fraction=0), windows(False)
    with torch.no_grad(), oracle.in_float64():
        first = ours.annotate_batch(batch.set("notes", torch.zeros(*batch.shape, ours.needs.notes)), oracle.random())[
            "notes"
        ]
        torch.testing.assert_close(first[..., :ACTIONS], batch["action"] * batch["mask"][..., None])
        batch["notes"] = first * torch.tensor([0, 1, 1]).view(3, 1, 1)
        second = ours.annotate_batch(batch, oracle.random(1))["notes"]
    assert torch.equal(second[1:], first[1:]) and second[0].any(dim=-1).all() and not torch.equal(second[0], first[0])


def test_loaded_policy_searches_and_an_offline_run_is_fine_tuned(cli, monkeypatch):
    cli("train", *tiny("efficientzero", discrete=True), "steps=2", "--out", RUN).ok()
    assert list(read_predictions(Run.open(RUN)).series) == ["reward", "discounted return"]
    cli("finetune", RUN, "steps=2", "warmup_env_steps=5", "environments=2", "--out", "tuned").ok()
    assert Run.open(Path("tuned")).metrics.read()[-1]["train/cloning_loss"] == 0

    searches, search = [], Trees.search
    monkeypatch.setattr(Trees, "search", lambda self, expand: searches.append(self.simulations) or search(self, expand))
    assert offline_rl.load_policy(RUN)(np.zeros(4)) in (0, 1)
    assert offline_rl.load_policy(RUN, settings={"simulations": 9})(np.zeros((5, 4))).shape == (5,)
    assert searches == [3, 9]


def test_atari_recipe_preprocesses_pong_and_clips_rewards_only_in_training(cli):
    small = ["batch_size=2", "simulations=2", "latent_channels=2", "prefix_size=4", "projection_size=4", "steps=2"]
    brief = ["environments=1", "warmup_env_steps=20", "eval_episodes=0"]
    cli("train", "efficientzero", "--env", "ALE/Pong-v5", "--preset", "atari", *small, *brief, "--out", RUN).ok()
    dataset = Run.open(RUN).record.dataset
    assert dataset.observations[0].shape == (96, 96, 1) and dataset.environment["kwargs"]["frameskip"] == 1
    wrappers = [
        [one["name"] for one in spec["additional_wrappers"]] for spec in (dataset.environment, dataset.eval_environment)
    ]
    assert wrappers == [["AtariPreprocessing", "ClipReward"], ["AtariPreprocessing"]]
    assert offline_rl.load_policy(RUN)(np.zeros((96, 96, 1), np.uint8)) in range(6)
    cli("train", *tiny("efficientzero"), "latent_channels=2").refused("one image")
