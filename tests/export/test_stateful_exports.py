"""Exports of policies with memory, noise or a goal, run by onnxruntime along an episode."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import offline_rl
from offline_rl._export.programs import _GivenRandom
from offline_rl._policy.files import card_of, save_policy, weights_of
from offline_rl._runs.run import Run
from offline_rl._train.building import saved_policy
from tests.support.commands import tiny

RUN = Path("run")
ROWS = 6


@pytest.mark.parametrize(
    ("name", "discrete", "options"),
    [
        ("dreamer", False, ""),
        ("efficientzero", True, ""),
        ("dt", False, ""),
        ("fql", False, "action_chunk=2"),
        ("bc", False, "action_chunk=3"),
        ("gciql", False, ""),
    ],
)
def test_export_follows_the_policy_through_an_episode(cli, name, discrete, options):
    cli("train", *tiny(name, discrete), *options.split(), "steps=1", "--out", RUN).ok()
    policy, step = saved_policy(Run.open(RUN), file := RUN / "policies/last.safetensors")
    generator = torch.Generator().manual_seed(0)
    for weight in policy.actor.parameters():  # Or it would give nearly the same action everywhere.
        weight += 0.3 * torch.randn(weight.shape, generator=generator) * (weight.dim() > 1)
    save_policy(file, weights_of(policy), card_of(policy, step))

    card = cli("export-policy", RUN, "--json").json()
    assert ("policy network alone" in card.get("note", "")) == (name == "efficientzero")
    policy.actor = (policy.actor.for_export() or [policy.actor])[0]
    session, state, carried, actions = onnxruntime.InferenceSession(card["onnx"]), policy.initial_state(ROWS), {}, []
    for step in range(5):
        given = {}
        for port in card["inputs"]:
            shape, kind = (ROWS, *port["shape"][1:]), port.get("distribution")
            drawn = (torch.rand if kind == "uniform" else torch.randn)(shape, generator=generator)
            given[port["name"]] = (
                torch.from_numpy(np.full(shape, port["initial"], port["dtype"])) if "initial" in port else drawn
            )
        if "goal" in given and not step:
            state, carried["goal"] = policy.with_goal(state, [given["goal"]]), given["goal"].numpy()
        outputs = session.run(None, {key: value.numpy() for key, value in given.items()} | carried)
        carried |= {
            port["name"].removeprefix("next_"): one for port, one in zip(card["outputs"][1:], outputs[1:], strict=True)
        }
        noise = _GivenRandom([value for key, value in given.items() if key.startswith("noise/")])
        (action,), state = policy.step([given["observation"]], given.get("reward"), state, noise)
        np.testing.assert_allclose(outputs[0], action, rtol=0, atol=1e-4)
        actions.append(action)
    assert len(torch.stack(actions).unique()) > 1

    if name == "gciql":
        (loaded := offline_rl.load_policy(RUN)).reset(goal=carried["goal"][0])
        np.testing.assert_allclose(loaded(given["observation"][0].numpy()), action[0], atol=1e-5)
