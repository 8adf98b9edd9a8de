"""Exports of policies with memory, noise or a goal, run by onnxruntime along an episode."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import offline_rl
from offline_rl._export.programs import GivenRandom
from offline_rl._policy.files import card_of, save_policy, weights_of
from offline_rl._runs.run import Run
from offline_rl._train.building import saved_policy
from tests.support.commands import tiny

RUN = Path("run")
ROWS = 6


def stirred_policy(generator):
    """A policy that has barely trained gives nearly the same action everywhere, which would hide a fault."""
    file = RUN / "policies/last.safetensors"
    policy, step = saved_policy(Run.open(RUN), file)
    for weight in policy.actor.parameters():
        if weight.dim() > 1:
            weight += 0.3 * torch.randn(weight.shape, generator=generator)
    save_policy(file, weights_of(policy), card_of(policy, step))
    return policy


def random_input(port, generator):
    shape = (ROWS, *port["shape"][1:])
    if "initial" in port:
        return torch.from_numpy(np.full(shape, port["initial"], port["dtype"]))
    draw = torch.rand if port.get("distribution") == "uniform" else torch.randn
    return draw(shape, generator=generator)


@pytest.mark.parametrize(
    ("name", "discrete", "options"),
    [
        ("bc", False, ["action_chunk=3"]),
        pytest.param("dreamer", False, [], marks=pytest.mark.slow),
        pytest.param("dt", False, [], marks=pytest.mark.slow),
        pytest.param("idql", False, [], marks=pytest.mark.slow),
        pytest.param("fql", False, ["action_chunk=2"], marks=pytest.mark.slow),
        pytest.param("gciql", False, [], marks=pytest.mark.slow),
        pytest.param("gcbc", True, [], marks=pytest.mark.slow),
    ],
)
def test_export_follows_the_policy_through_an_episode(cli, name, discrete, options):
    cli("train", *tiny(name, discrete), *options, "steps=1", "--out", RUN).ok()
    generator = torch.Generator().manual_seed(0)
    policy = stirred_policy(generator)
    export = offline_rl.export_policy(RUN)
    session = onnxruntime.InferenceSession(export.onnx)

    state = policy.initial_state(ROWS)
    carried = {}
    actions = []
    for step in range(5):
        given = {port["name"]: random_input(port, generator) for port in export.details["inputs"]}
        if "goal" in given and step == 0:
            state = policy.with_goal(state, [given["goal"]])
            carried["goal"] = given["goal"].numpy()
        feed = {key: value.numpy() for key, value in given.items()} | carried
        exported_action, *next_state, _ = session.run(None, feed)
        for port, value in zip(export.details["outputs"][1:-1], next_state, strict=True):
            carried[port["name"].removeprefix("next_")] = value
        noise = GivenRandom([value for key, value in given.items() if key.startswith("noise/")])
        (action,), state = policy.step([given["observation"]], given["reward"], state, noise)
        np.testing.assert_allclose(exported_action, action, rtol=0, atol=1e-4)
        actions.append(action)
    assert len(torch.stack(actions).unique()) > 1

    if name == "gciql":
        loaded = offline_rl.load_policy(RUN)
        loaded.reset(goal=carried["goal"][0])
        np.testing.assert_allclose(loaded(given["observation"][0].numpy()), action[0], atol=1e-5)
