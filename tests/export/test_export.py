import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import offline_rl
from offline_rl._policy.files import card_of, read_policy, save_policy
from offline_rl._runs.run import Run
from offline_rl._train.loop import Loop
from tests.conftest import require
from tests.support.commands import SMALL, TINY, run, tiny
from tests.support.datasets import ID, box, episode, record_random, write_minari
from tests.support.oracle import FORMS, STATEFUL, random, tensors_of
from tests.support.runs import outcome

RUN = Path("run")
TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
WITHOUT_TORCH = """
import importlib.util, json, sys
sys.path.append("packages")
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("offline_rl")
import numpy as np, onnxruntime
card, inputs = json.load(open("policy.json")), np.load("inputs.npz")
session, names = onnxruntime.InferenceSession("policy.onnx"), [port["name"] for port in card["outputs"]]
for rows in (1, 37):
    feed = {port["name"]: inputs[f"arr_{n}"][:rows] for n, port in enumerate(card["inputs"])}
    np.savez(f"outputs{rows}.npz", **dict(zip(names, session.run(names, feed))))
"""


def through_onnxruntime(inputs):
    """In a Python that can see NumPy and onnxruntime, and nothing else."""
    (packages := Path("packages")).mkdir()
    for found in map(importlib.metadata.distribution, ("numpy", "onnxruntime")):
        for top in {file.parts[0] for file in found.files} - {".."}:
            (packages / top).symlink_to(found.locate_file(top))
    np.savez("inputs.npz", *inputs)
    subprocess.run([sys.executable, "-I", "-S", "-c", WITHOUT_TORCH], check=True)
    one, many = (dict(np.load(f"outputs{rows}.npz")) for rows in (1, 37))
    np.testing.assert_allclose(one["action"], many["action"][:1], atol=1e-5)
    return many


def stir(path, inputs):
    """A policy that has barely trained gives nearly the same action everywhere, which would hide a fault."""
    policy, step = read_policy(file := path / "policies/last.safetensors")
    weight, bias = tensors_of(policy.actor.body)[-2:]
    weight.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    bias -= policy.actor.outputs(policy.observation_scaler(list(map(torch.tensor, inputs)))).mean(dim=1, keepdim=True)
    save_policy(file, policy.state_dict(), card_of(policy, step))


def assert_exports_agree(cli, inputs, raw, *flags):
    stir(RUN, inputs)
    card = cli("export-policy", RUN, "--out", "policy.onnx", "--json", *flags).json()
    expected, found = offline_rl.load_policy(RUN)(raw), through_onnxruntime(inputs)
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(found["action"], expected, rtol=0, atol=1e-5)
    program = torch.export.load("policy.pt2").module()
    for rows in (1, 37):
        outputs = program(*(torch.tensor(array[:rows]) for array in inputs))
        np.testing.assert_allclose((outputs[0] if flags else outputs).detach(), expected[:rows], rtol=0, atol=1e-5)
    assert not any(
        os.fsencode(offline_rl.__path__[0]) in Path(f"policy.{kind}").read_bytes() for kind in ("onnx", "pt2")
    )
    return card, found


# `test_stateful_exports.py` has the others, and SAC-N's actor is EDAC's.
@pytest.mark.parametrize(("name", "discrete"), [form for form in FORMS if form[0] not in (*STATEFUL, "sacn")])
def test_every_algorithm_exports_the_same_actions(cli, name, discrete):
    cli("train", *tiny(name, discrete), "steps=2", "--out", RUN).ok()
    size = Run.open(RUN).record.dataset.observations[0].size
    observations = np.random.default_rng(0).normal(size=(37, size)).astype(np.float32)
    assert_exports_agree(cli, [observations], observations)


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
        return {key: np.array([one[key] for one in draws]).reshape(*shape, *parts[key].shape) for key in parts}

    log = episode(30, observations=(sampled(31), ["text"] * 31), actions=np.zeros((30, 2, 1), "f"))
    write_minari([log], observation_space=space, action_space=box(2, 1, bound=2, dtype=np.float32), jpeg_encoding=False)
    cli(
        "train", "cql", "--dataset", ID, *SMALL, "steps=2", f"frame_stack={frames}", "sampler=laber_ger", "--out", RUN
    ).ok()
    raw, fields = sampled(*[37, frames][:frames]), Run.open(RUN).record.dataset.observations[:-1]

    card, _ = assert_exports_agree(cli, [field.pick([raw]).astype(field.dtype) for field in fields], [raw])

    assert [port["name"] for port in card["inputs"]] == [f"observation/0/{key}" for key in sorted(parts)]


@pytest.mark.parametrize(("name", "discrete"), [("cql", False), ("iql", False), ("bc", True)])
def test_stochastic_export_gives_the_distribution_that_the_actor_samples(cli, name, discrete):
    dataset = record_random("CartPole-v1" if discrete else "Pendulum-v1")
    cli("train", name, "--dataset", dataset, *SMALL, "steps=2", "--out", RUN).ok()
    observations = offline_rl.load(dataset)[:37]["observation"].numpy()

    card, found = assert_exports_agree(cli, [observations], observations, "--stochastic")

    policy, rng, count = read_policy(RUN / "policies/last.safetensors")[0], np.random.default_rng(0), 20_000
    scaled = policy.observation_scaler([torch.tensor(observations[:1]).expand(count, -1)])
    ours = policy.action_scaler.from_unit(policy.actor.sample(scaled, random()))[0].numpy()
    names = {key: values[0] for key, values in found.items()} | {key: np.array(card[key]) for key in ("low", "high")}
    names |= {"clip": np.clip, "tanh": np.tanh, "normal": lambda: rng.normal(size=count)}
    theirs = eval(card["sampling"], names | {"choice": lambda p: rng.choice(len(p), count, p=p)})
    assert [theirs.mean(), theirs.std()] == pytest.approx([ours.mean(), ours.std()], abs=0.04)
    assert (card["low"], card["high"]) == (([0], [1]) if discrete else ([-2], [2]))


def test_export_refuses_to_overwrite_what_is_not_its_own(cli):
    cli("train", "td3bc", *TINY, "steps=1", "--out", RUN).ok()
    cli("export-policy", RUN, "--stochastic").refused("deterministic")
    cli("export-policy", RUN, "--out", RUN / "run.onnx").refused("run.json exists")
    cli("export-policy", RUN, "--policy", "nonsense").refused("Choose from last, best")


def test_policy_takes_named_columns_remembers_frames_and_explains_a_wrong_shape(cli):
    log = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=["obs_b", "obs_a", "action", "reward"])
    log.assign(episode=0).to_csv("log.csv", index=False)
    cli("import", "log.csv", "--name", ID).ok()
    plain, stacked = (offline_rl.load_policy(offline_rl.train("bc", ID, steps=1, frame_stack=n)) for n in (1, 3))
    rows = log[["obs_a", "obs_b"]].to_numpy()
    np.testing.assert_allclose(offline_rl.load(ID)[:]["observation"], rows[:-1], rtol=1e-6)

    np.testing.assert_array_equal(plain(log), plain(rows))
    np.testing.assert_array_equal(plain({"obs_a": 1, "obs_b": 2}), plain([1, 2]))
    expected = stacked(rows[np.array([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]])])
    for _ in range(2):
        np.testing.assert_allclose([stacked(row) for row in rows[:4]], expected, atol=1e-6)
        stacked.reset()
    for wrong, words in (([1, 2, 3], r"Pass \(2,\)"), ({"obs_a": 1}, "obs_a, obs_b"), ([1, np.nan], "finite")):
        with pytest.raises(offline_rl.OfflineRLError, match=words):
            plain(wrong)


def test_train_from_python_equals_the_command_and_an_interrupt_can_be_resumed(cli, monkeypatch):
    cli(
        "train", "iql", "--dataset", "builtin/hopper/medium-v0", "--preset", "quick", "steps=5", "--out", "command"
    ).ok()
    options = {"preset": "quick", "steps": np.int64(5), "threads": None}
    trained = offline_rl.train("iql", "builtin/hopper/medium-v0", **options)
    assert outcome(Path(trained)) == outcome(Path("command"))
    assert (trained.settings["hidden_width"], trained.metrics[-1]["step"]) == (128, 5)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "advance", lambda _: signal.raise_signal(signal.SIGINT))
        offline_rl.train("iql", "builtin/hopper/medium-v0", out=RUN, **options)
    cli("resume", RUN).ok()
    assert outcome(RUN) == outcome(Path("command"))
    with pytest.raises(offline_rl.OfflineRLError, match="Did you mean 'discount'"):
        offline_rl.train("iql", gamma=0.9)


def test_train_in_a_notebook():
    cells = [
        "import offline_rl; run = offline_rl.train('bc', 'builtin/hopper/medium-v0', steps=3, eval_episodes=1)",
        "run.metrics[-1]['step'], offline_rl.load_policy(run)([0] * 11).shape",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=120)
    assert "update 3: return" in "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert notebook.cells[1].outputs[0].data["text/plain"] == "(3, (3,))"


def headless(**changes):
    return {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "MUJOCO_GL")} | changes


def test_mujoco_video_needs_no_display_or_names_its_package(cli):
    cli("train", "bc", *TINY, "steps=1", "--out", RUN).ok()
    cli("eval", RUN, "--video", "film.avi").refused(".mp4 or .gif")
    run("eval", RUN, "--video", "film.mp4", env=headless(MUJOCO_GL="glfw")).refused("libosmesa6")

    result = run("eval", RUN, "--episodes", 1, "--video", "film.mp4", "--json", env=headless())

    require("libosmesa6" not in result.err, "OSMesa (Debian: libosmesa6)")
    frames = imageio.mimread("film.mp4", memtest=False)
    assert len(frames) == -(-result.json()["mean_length"] // 4) + 1
    assert frames[0].std() > 10 and np.abs(frames[0].astype(int) - frames[-1]).mean() > 1


@pytest.mark.parametrize("environment", ["CartPole-v1", "MinAtar/Breakout-v1"])
def test_gif_of_other_environments(cli, environment):
    cli("train", "dqn", "--env", environment, *SMALL, "steps=1", "warmup_env_steps=1", "--out", RUN).ok()
    assert cli("eval", RUN, "--video", "out/film.GIF", "--json").json()["video"] == "out/film.GIF"
    with Image.open("out/film.GIF") as film:
        assert film.n_frames > 2 and min(film.size) >= 160 and np.asarray(film.convert("RGB")).std() > 10


def test_tutorial_runs_as_written_and_improves_on_the_log():
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        program = ["bash", "-e"] if language == "sh" else [sys.executable]
        result = subprocess.run([*program, "-c", code], env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    card = json.loads(Path("heater.json").read_text())
    assert [port["columns"] for port in (*card["inputs"], *card["outputs"])] == [
        ["Window"],
        ["Room", "Outside"],
        ["Power"],
    ]
    cold, hot = json.loads(result.stdout.splitlines()[-1])
    assert 100 >= cold > 70 > 30 > hot >= 0
    last = json.loads(Path("runs/iql/estimates.json").read_text())["estimates"][-1]
    assert last["low"] > last["logged_return"] and not last["warnings"]
