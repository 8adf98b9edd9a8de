import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import offline_rl
from offline_rl._policy.files import card_of, save_policy
from offline_rl._runs.run import Run
from offline_rl.algorithms import BC
from offline_rl.nets import DeterministicActor
from tests.support.commands import SMALL, TINY, sizes, tiny
from tests.support.datasets import ID, box, episode, record_random, write_minari
from tests.support.oracle import FORMS, STATEFUL, random, tensors_of
from tests.support.runs import read_policy

RUN = Path("run")
ROWS = 37
WITHOUT_TORCH = """
import importlib.util, json, sys
sys.path.append("packages")
assert not importlib.util.find_spec("torch")
assert not importlib.util.find_spec("offline_rl")
import numpy as np, onnxruntime
card = json.load(open("policy.json"))
inputs = np.load("inputs.npz")
session = onnxruntime.InferenceSession("policy.onnx")
names = [port["name"] for port in card["outputs"]]
for name, rows in (("one", 1), ("many", None)):
    feed = {port["name"]: inputs[f"arr_{index}"][:rows] for index, port in enumerate(card["inputs"])}
    np.savez(name, **dict(zip(names, session.run(names, feed))))
"""


def through_onnxruntime(inputs):
    """In a Python that can see NumPy and onnxruntime, and nothing else."""
    Path("packages").mkdir()
    for package in map(importlib.metadata.distribution, ("numpy", "onnxruntime")):
        for top in {file.parts[0] for file in package.files} - {".."}:
            Path("packages", top).symlink_to(package.locate_file(top))
    np.savez("inputs.npz", *inputs)
    subprocess.run([sys.executable, "-I", "-S", "-c", WITHOUT_TORCH], check=True)
    outputs = dict(np.load("many.npz"))
    np.testing.assert_allclose(np.load("one.npz")["action"], outputs["action"][:1], atol=1e-5)
    return outputs


def stir(inputs):
    """A policy that has barely trained gives nearly the same action everywhere, which would hide a fault."""
    file = RUN / "policies/last.safetensors"
    policy, step = read_policy(file)
    weight, bias = tensors_of(policy.actor.body)[-2:]
    weight.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    bias -= policy.actor.outputs(policy.observation_scaler(list(map(torch.tensor, inputs)))).mean(dim=1, keepdim=True)
    save_policy(file, policy.state_dict(), card_of(policy, step))


def assert_exports_agree(cli, inputs, raw, *flags):
    stir(inputs)
    card = cli("export-policy", RUN, "--out", "policy.onnx", "--json", *flags).json()
    expected = offline_rl.load_policy(RUN)(raw)
    assert len(np.unique(expected)) > 1
    outputs = through_onnxruntime(inputs)
    np.testing.assert_allclose(outputs["action"], expected, rtol=0, atol=1e-5)
    assert outputs["in_support"].tolist() == offline_rl.load_policy(RUN).act(raw).in_support.tolist()
    program = torch.export.load("policy.pt2").module()
    for rows in (1, ROWS):
        result = program(*(torch.tensor(array[:rows]) for array in inputs))
        np.testing.assert_allclose(result[0].detach(), expected[:rows], rtol=0, atol=1e-5)
    for file in ("policy.onnx", "policy.pt2"):
        assert os.fsencode(offline_rl.__path__[0]) not in Path(file).read_bytes()
    return card, outputs


# The others of these have the same kind of actor as one here, and `test_programs.py` has those with a state.
PLAIN_FORMS = [form for form in FORMS if form[0] not in (*STATEFUL, "calql", "sacn", "edac", "rebrac")]


@pytest.mark.parametrize(
    ("name", "discrete"),
    [form if form == ("cql", False) else pytest.param(*form, marks=pytest.mark.slow) for form in PLAIN_FORMS],
)
def test_every_algorithm_exports_the_same_actions(cli, name, discrete):
    cli("train", *tiny(name, discrete), "steps=2", "--out", RUN).ok()
    size = Run.open(RUN).record.dataset.observations[0].size
    observations = np.random.default_rng(0).normal(size=(ROWS, size)).astype(np.float32)
    assert_exports_agree(cli, [observations], observations)


@pytest.mark.slow
@pytest.mark.parametrize("frames", [1, 2])
def test_every_kind_of_observation_exports_the_same_actions(cli, frames):
    parts = {
        "camera": spaces.Box(0, 255, (40, 36, 3), np.uint8),
        "count": spaces.Box(0, 9, (1,), np.int64),
        "dials": spaces.MultiDiscrete([2, 3]),
        "grid": spaces.Box(0, 1, (2, 5, 6), bool),
        "Joint angles": box(2, 2, bound=50),
        "mode": spaces.Discrete(3, start=-1),
        "switches": spaces.MultiBinary(2),
    }
    space = spaces.Tuple([spaces.Dict(parts, seed=0), spaces.Text(4, seed=0)])

    def sampled(*shape):
        draws = [space[0].sample() for _ in range(np.prod(shape))]
        return {key: np.array([draw[key] for draw in draws]).reshape(*shape, *parts[key].shape) for key in parts}

    log = episode(30, observations=(sampled(31), ["text"] * 31), actions=np.zeros((30, 2, 1), "f"))
    write_minari([log], observation_space=space, action_space=box(2, 1, bound=2, dtype=np.float32), jpeg_encoding=False)
    options = "steps=2", f"frame_stack={frames}", "sampler=laber_ger"
    cli("train", "cql", "--dataset", ID, *SMALL, *options, "--out", RUN).ok()
    raw = sampled(ROWS, frames) if frames > 1 else sampled(ROWS)
    fields = Run.open(RUN).record.dataset.observations[:-1]

    card, _ = assert_exports_agree(cli, [field.pick([raw]).astype(field.dtype) for field in fields], [raw])

    assert [port["name"] for port in card["inputs"]] == [f"observation/0/{key}" for key in sorted(parts)]


@pytest.mark.parametrize(
    ("name", "environment", "bounds"),
    [
        ("iql", "Pendulum-v1", [-2, 2]),
        pytest.param("cql", "Pendulum-v1", [-2, 2], marks=pytest.mark.slow),
        pytest.param("bc", "CartPole-v1", [0, 1], marks=pytest.mark.slow),
    ],
)
def test_stochastic_export_gives_the_distribution_that_the_actor_samples(cli, name, environment, bounds):
    dataset = record_random(environment)
    cli("train", name, "--dataset", dataset, *SMALL, "steps=2", "--out", RUN).ok()
    observations = offline_rl.load(dataset)[:ROWS]["observation"].numpy()

    card, outputs = assert_exports_agree(cli, [observations], observations, "--stochastic")

    count = 20_000
    policy, _ = read_policy(RUN / "policies/last.safetensors")
    flat = policy.observation_scaler([torch.tensor(observations[:1]).expand(count, -1)])
    sampled = policy.action_scaler.from_unit(policy.actor.sample(flat, random()))[0].numpy()
    rng = np.random.default_rng(0)
    names = {key: values[0] for key, values in outputs.items()} | {key: np.array(card[key]) for key in ("low", "high")}
    names |= {"clip": np.clip, "tanh": np.tanh, "normal": lambda: rng.normal(size=count)}
    by_formula = eval(card["sampling"], names | {"choice": lambda p: rng.choice(len(p), count, p=p)})
    assert by_formula.mean() == pytest.approx(sampled.mean(), abs=0.04)
    assert by_formula.std() == pytest.approx(sampled.std(), abs=0.04)
    assert card["low"] + card["high"] == bounds


def test_impossible_export_is_refused(cli):
    cli("train", "td3bc", *TINY, "steps=1", "--out", RUN).ok()
    cli("export-policy", RUN, "--stochastic").refused("deterministic")
    cli("export-policy", RUN, "--network-only").refused("can be exported whole")
    cli("export-policy", RUN, "--out", RUN / "run.onnx").refused("run.json exists")
    cli("export-policy", RUN, "--policy", "nonsense").refused("Choose from last, best")


def test_searching_policy_is_not_exported_unasked(cli):
    cli("train", *tiny("efficientzero", discrete=True), "steps=1", "--out", RUN).ok()
    cli("export-policy", RUN).refused("no search", "--network-only")
    cli("export-policy", RUN, "--network-only", "--set", "simulations=4").refused("change nothing")
    assert not (RUN / "exported").exists()


@pytest.mark.slow
def test_bare_network_is_given_the_score_that_its_file_earns(cli):
    dataset = record_random("Pendulum-v1", episodes=2)
    words = [f"{key}={value}" for key, value in sizes("efficientzero").items()]
    cli("train", "efficientzero", "--dataset", dataset, *SMALL, *words, "steps=1", "--out", RUN).ok()
    assert "The network alone has a return of" in cli("export-policy", RUN, "--network-only").ok().out

    score = json.loads((RUN / "exported/policy.json").read_text())["score"]
    session = onnxruntime.InferenceSession(RUN / "exported/policy.onnx")
    environment = gym.make("Pendulum-v1")
    total = 0
    for seed in range(score["seed"], score["seed"] + score["episodes"]):
        observation, _ = environment.reset(seed=seed)
        for _ in range(200):
            (actions,) = session.run(["action"], {"observation": observation[None]})
            observation, reward, *_ = environment.step(actions[0])
            total += reward
    assert score["mean_return"] == pytest.approx(total / score["episodes"], rel=1e-4)
    assert score["mean_return"] != pytest.approx(offline_rl.evaluate(RUN).mean_return, rel=1e-3)


@pytest.mark.slow
def test_bare_network_is_judged_from_the_log_without_an_environment(cli, short_fits):
    write_minari([episode(5, number) for number in range(12)])
    offline_rl.train("efficientzero", ID, out=RUN, steps=1, hidden_width=8, batch_size=4, **sizes("efficientzero"))
    assert "with a gain of" in cli("export-policy", RUN, "--network-only").ok().out
    score = json.loads((RUN / "exported/policy.json").read_text())["score"]
    assert 1 <= score["expected_return"]["value"] <= 5
    assert not (RUN / "estimates.json").exists()


class CountingActor(DeterministicActor):
    """Remembers outside its state, which tracing cannot follow."""

    calls = 0

    def step(self, observation, reward, state, random, explore):
        self.calls += 1
        return self.act(observation) + 0.1 * self.calls, state


class Counting(BC):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.actor = CountingActor(spaces, self.actor_architecture)


@pytest.mark.slow
def test_export_that_acts_otherwise_than_the_policy_is_not_written():
    write_minari()
    offline_rl.train(Counting, ID, out=RUN, steps=1, hidden_width=8)
    with pytest.raises(offline_rl.OfflineRLError, match="gives another action"):
        offline_rl.export_policy(RUN)
    assert not (RUN / "exported").exists()
