from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import offline_rl
from offline_rl._core.batch import as_tensordict
from offline_rl._runs.run import Run
from tests.support import oracle
from tests.support.commands import tiny
from tests.support.oracle import ACTIONS, STATES, WIDTH

RUN = Path("run")
CONTEXT = 4


def built(discrete):
    return oracle.build(
        "dt",
        discrete,
        context_length=CONTEXT,
        heads=2 if discrete else 1,
        blocks=2,
        dropout=0,
        longest_episode=8,
        target_return=9,
        return_scale=5,
    )


def steps(discrete, *shape):
    generator = torch.Generator().manual_seed(0)
    sizes = {"observation": STATES, "action": ACTIONS, "episode_return_to_go": 1}
    rows = {name: torch.randn(*shape, size, generator=generator).double() for name, size in sizes.items()}
    return rows | {"action": rows["action"].argmax(dim=-1) if discrete else rows["action"].tanh()}


def torchs_own(actor, rows):
    """The outputs for one unpadded window, through torch's transformer layers, which are given our weights."""
    action = nn.functional.one_hot(rows["action"], ACTIONS).double() if actor.spaces.discrete else rows["action"]
    returns = actor.of_return(rows["episode_return_to_go"] / 5)
    kinds = [returns, actor.of_observation(rows["observation"])[0], actor.of_action(action)]
    when = actor.of_step.weight[rows["step_count"][:, 0].clamp(max=7)]
    tokens = [kind[step] + when[step] for step in range(len(action)) for kind in kinds]
    tokens = actor.transformer.first_norm(torch.stack(tokens))
    causal = nn.Transformer.generate_square_subsequent_mask(len(tokens))
    layer = nn.TransformerEncoderLayer(WIDTH, actor.settings.heads, 4 * WIDTH, dropout=0, norm_first=True)
    for block in actor.transformer.blocks:
        parts = {"self_attn.out_proj": block.mix, "linear1": block.widen, "linear2": block.narrow}
        parts |= {"norm1": block.attention_norm, "norm2": block.mlp_norm}
        weights = {f"{name}.{kind}": getattr(part, kind) for name, part in parts.items() for kind in ("weight", "bias")}
        weights["self_attn.in_proj_weight"] = torch.cat([block.query.weight, block.key.weight, block.value.weight])
        weights["self_attn.in_proj_bias"] = torch.cat([block.query.bias, torch.zeros(WIDTH), block.value.bias])
        tokens = torch.func.functional_call(layer, weights, (tokens, causal.double()))
    return actor.head(actor.transformer.last_norm(tokens)[1::3])


@pytest.mark.parametrize("discrete", [False, True])
def test_dt_equals_torchs_transformer_without_padding(discrete):
    ours = built(discrete)
    lengths = [4, 1, 3]
    rows = steps(discrete, 3, CONTEXT) | {"mask": torch.arange(CONTEXT) < torch.tensor(lengths)[:, None]}
    batch = as_tensordict(rows | {"step_count": (torch.arange(CONTEXT) + torch.tensor([[6], [0], [2]]))[..., None]})
    outputs = torch.cat([torchs_own(ours.actor, batch[row, :length]) for row, length in enumerate(lengths)])
    logged = batch["action"][batch["mask"]]
    expected = cross_entropy(outputs, logged) if discrete else mse_loss(outputs.tanh(), logged)
    loss = ours.losses(batch, oracle.random())[0]["actor_loss"]
    weights = list(ours.parameters())
    oracle.assert_same(loss, expected)
    oracle.assert_same(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))


@pytest.mark.parametrize("discrete", [False, True])
def test_acting_sees_the_window_that_training_would(discrete):
    actor = built(discrete).actor
    rewards = torch.linspace(0, 2, 10).double()
    rows = steps(discrete, 10) | {"episode_return_to_go": 9 - rewards.cumsum(0)[:, None]}
    episode = as_tensordict(rows | {"step_count": torch.arange(10)[:, None]})
    with oracle.in_float64():
        state = actor.initial_state(1)
    for step in range(10):
        action, state = actor.step(rows["observation"][step, None], rewards[step, None], state, oracle.random(), False)
        state = actor.remember_action(state, rows["action"][step, None])
        expected = torchs_own(actor, episode[max(step + 1 - CONTEXT, 0) : step + 1])[-1]
        oracle.assert_same(action[0], expected.argmax() if discrete else expected.tanh())


def test_dropout_drops_its_share_independently():
    factors = oracle.random().dropout(0.1, 501, 403)
    assert factors.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    assert (factors == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert abs(torch.corrcoef(factors.flatten()[:200_000].view(-1, 4).T).triu(1)).max() < 0.02


def test_target_return_starts_as_the_datasets_best(cli):
    cli("train", *tiny("dt"), "steps=2", "--out", RUN).ok()

    def action(**settings):
        return offline_rl.load_policy(RUN, settings=settings)(np.ones(11)).tolist()

    assert action() == action(target_return=Run.open(RUN).record.dataset.returns.max)
    assert action() != action(target_return=1)


def test_loaded_policy_asks_for_rewards_that_it_is_not_given(cli, capfd):
    cli("train", *tiny("dt"), "steps=1", "--out", RUN).ok()
    policy = offline_rl.load_policy(RUN)
    policy(np.ones(11))
    assert capfd.readouterr().err == ""
    policy(np.ones(11))
    assert "Pass each step's reward" in capfd.readouterr().err


def test_only_the_target_return_can_change_after_training(cli):
    cli("train", *tiny("dt"), "steps=2", "--out", RUN).ok()
    changed = cli("eval", RUN, "--set", "target_return=1", "--json").json()
    assert changed["returns"] != cli("eval", RUN, "--json").json()["returns"]
    assert changed["changed_settings"] == {"target_return": "1"}
    cli("eval", RUN, "--set", "dropout=0.5").refused("dropout cannot change after training", "Only target_return")
    cli("eval", RUN, "--set", "target_return=high").refused("target_return=high")
    cli("eval", RUN, "--set", "target_return=1", "--offline").refused("--set")
