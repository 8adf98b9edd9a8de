"""A policy takes its log's own values and answers in its own codes, in Python and as an export."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import offline_rl
from tests.support.logs import NAME

FAST = {"hidden_width": 32, "batch_size": 64, "keep_policies": 1}
DOSES = {"mild": 0, "severe": 250, "critical": 500}
EAST = 5.4e6


def cloned(steps=300):
    return offline_rl.train("bc", NAME, steps=steps, actor_learning_rate=0.01, out="run", **FAST)


def exported(cli, *flags):
    card = cli("export-policy", "run", "--out", "policy.onnx", "--json", *flags).json()
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [port["name"] for port in card["outputs"]]
    assert card["inputs"] == json.loads(Path("policy.json").read_text())["inputs"]
    return card, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def test_imports_recoding_travels_with_the_policy(cli):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"state": rng.choice(list(DOSES), 600), "ward": rng.choice([7, 30], 600)})
    log["east"] = EAST + rng.uniform(-0.01, 0.01, 600)
    log["drug"] = np.where(log["ward"] == 7, "none", "insulin")
    log["dose"] = log["state"].map(DOSES)
    log["target"] = log["east"] + 0.001
    offline_rl.import_log(
        NAME,
        log,
        observation="state,ward,east",
        action="drug,dose,target",
        categorical="ward,dose",
        reward="none",
        row_layout="one-step",
        missing=["Bad Input", -9999],
        fill_forward=1,
    )
    policy = offline_rl.load_policy(cloned())

    action = policy({"state": "Severe", "ward": "30", "east": EAST + 0.004, "remark": "unused"})
    assert action == {"drug": "insulin", "dose": 250, "target": pytest.approx(EAST + 0.005, abs=0.002, rel=0)}
    assert policy({"state": "", "ward": -9999, "east": "Bad Input"}) == action
    assert policy(["severe", 30, EAST + 0.004]) == action
    policy.reset()
    with pytest.raises(offline_rl.OfflineRLError, match="'east' is missing"):
        policy(["mild", 7, -9999])
    with pytest.raises(offline_rl.OfflineRLError, match="one of 'critical', 'mild', 'severe'"):
        policy(["cured", 7, EAST])
    rows = log[:20]
    batch = policy(rows)
    assert batch["drug"].tolist() == rows["drug"].tolist()
    assert batch["dose"].tolist() == rows["dose"].tolist()

    card, run = exported(cli)
    inputs = {
        "observation": rows[["east"]].to_numpy(),
        "observation/state": rows["state"].to_numpy(),
        "observation/ward": rows["ward"].to_numpy(),
    }
    outputs = run(inputs)
    assert outputs["action/drug"].tolist() == batch["drug"].tolist()
    assert outputs["action/dose"].tolist() == batch["dose"].tolist()
    np.testing.assert_allclose(outputs["action/target"][:, 0], batch["target"], rtol=0, atol=1e-6)
    assert "last value" in " ".join(card["caller_must"])
    for name, value in (("observation/state", "cured"), ("observation/ward", 8), ("observation", -9999.0)):
        blind = run(inputs | {name: np.full_like(inputs[name], value)})
        assert not blind["in_support"].any()
        assert np.isnan(blind["action/target"]).all()
        assert set(blind["action/drug"]) == {""}

    words = card["inputs"][1]["codes"][0]
    inputs["observation/state"] = np.array([words.index(word) for word in rows["state"]])
    drug, dose, *_ = torch.export.load("policy.pt2").module()(*map(torch.tensor, inputs.values()))
    assert [card["outputs"][0]["codes"][0][position] for position in drug] == rows["drug"].tolist()
    assert dose.tolist() == rows["dose"].tolist()


@pytest.mark.slow
def test_single_action_comes_as_one_of_its_own_codes(cli):
    levels = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    columns = {
        "obs_0": levels[:, 0],
        "obs_1": levels[:, 1],
        "action": np.where(levels[:, 0] > 0, 4, 1),
        "reward": levels[:, 0],
    }
    offline_rl.import_log(NAME, columns, row_layout="one-step")
    policy = offline_rl.load_policy(cloned(100))
    assert policy([0.8, 0]) == 4
    assert policy({"obs_0": -0.8, "obs_1": 0}) == 1
    assert policy([[0.8, 0], [-0.8, 0]]).tolist() == [4, 1]

    card, run = exported(cli, "--stochastic")
    outputs = run({"observation": np.array([[0.8, 0], [-0.8, 0]], np.float32)})
    assert outputs["action"].tolist() == [4, 1]
    assert outputs["probabilities"].argmax(axis=1).tolist() == [1, 0]
    assert card["outputs"][0]["codes"] == [[1, 4]]
    assert card["sampling"] == "codes[0][choice(probabilities)]"


class Levers(gym.Env):
    """Five steps. Each lever earns its position, but one position of each is locked, and ends the run with an error."""

    def __init__(self, form):
        parts = {"amount": spaces.Box(-1, 1, (1,)), "first": spaces.Discrete(3), "second": spaces.Discrete(2)}
        self.form = form
        self.action_space = {
            "MultiDiscrete": spaces.MultiDiscrete([3, 2]),
            "Dict": spaces.Dict(parts),
            "Tuple": spaces.Tuple([parts["first"], parts["second"]]),
        }[form]
        self.observation_space = spaces.Dict(observation=spaces.Box(0, 5, (1,)), action_mask=spaces.MultiBinary(5))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def _observe(self):
        self.mask = np.ones(5, np.int8)
        self.mask[[self.np_random.integers(3), 3 + self.np_random.integers(2)]] = 0
        return {"observation": np.float32([self.steps]), "action_mask": self.mask.copy()}

    def step(self, action):
        assert action in self.action_space
        first, second = (action["first"], action["second"]) if self.form == "Dict" else action
        assert self.mask[[first, 3 + second]].all(), "an illegal action"
        self.steps += 1
        return self._observe(), float(first + second), self.steps == 5, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("form", "algorithm"), [("MultiDiscrete", "cql"), ("Tuple", "bc"), ("Dict", "iql")])
def test_actions_of_several_parts_obey_their_mask_from_import_to_export(cli, monkeypatch, form, algorithm):
    spec = gym.envs.registration.EnvSpec("Levers-v0", f"{__name__}:Levers", kwargs={"form": form})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    environment = Levers("Tuple")
    rng = np.random.default_rng(0)
    rows = []
    for seed in range(60):
        seen, _ = environment.reset(seed=seed)
        ended = False
        while not ended:
            first, second = (rng.choice(np.flatnonzero(part)) for part in np.split(seen["action_mask"], [3]))
            after, reward, ended, *_ = environment.step((first, second))
            rows.append(
                seen | {"first": first, "second": second, "amount": rng.uniform(-1, 1), "r": reward, "terminal": ended}
            )
            seen = after
    columns = ["first", "second", "amount"] if form == "Dict" else ["first", "second"]
    log = pd.DataFrame(rows)
    offline_rl.import_log(NAME, log, action=columns, env=spec.id)
    offline_rl.train(algorithm, NAME, steps=30, eval_episodes=2, out="run", **FAST)

    cli("eval", "run", "--episodes", 5).ok()
    policy = offline_rl.load_policy("run")
    environment = Levers(form)
    environment.step(policy(environment.reset(seed=0)[0]))

    _, run = exported(cli)
    masks = np.stack(log["action_mask"])
    outputs = run({"observation/action_mask": masks, "observation/observation": np.stack(log["observation"])})
    first, second = outputs["action"].T if form == "MultiDiscrete" else list(outputs.values())[-3:-1]
    assert masks[np.arange(len(masks)), first].all()
    assert masks[np.arange(len(masks)), 3 + second].all()


@pytest.mark.slow
def test_policy_of_a_log_never_answers_with_a_masked_word(cli):
    rng = np.random.default_rng(0)
    can_boost = rng.random(400) < 0.5
    boosts = can_boost & (rng.random(400) < 0.5)
    log = pd.DataFrame({"obs": rng.random(400), "can_boost": can_boost, "can_hold": True, "reward": 1.0 * boosts})
    log["mode"] = np.where(boosts, "boost", "hold")
    log["fan"] = rng.choice([10, 20], 400)
    log["can_10"] = log["can_20"] = True
    choices = {"action_mask": "can_boost,can_hold,can_10,can_20", "row_layout": "one-step", "action_type": "discrete"}
    offline_rl.import_log(NAME, log, action="mode,fan", **choices)
    run = offline_rl.train("cql", NAME, steps=300, critic_learning_rate=0.01, reward_scale=10, out="run", **FAST)

    actions = offline_rl.load_policy(run)(log)
    assert actions["mode"].tolist() == np.where(can_boost, "boost", "hold").tolist()
    masks = log[choices["action_mask"].split(",")].to_numpy(np.int8)
    outputs = exported(cli)[1]({"observation/action_mask": masks, "observation": log[["obs"]].to_numpy(np.float32)})
    assert [outputs[f"action/{name}"].tolist() for name in actions] == [values.tolist() for values in actions.values()]
