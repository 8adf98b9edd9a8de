"""Users' algorithms, from files outside the checkout."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import offline_rl
from offline_rl import algorithms, nets
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._settings import registry
from offline_rl._settings.resolve import resolve
from tests.support import oracle
from tests.support.commands import TINY, ended, run, started, wait_until
from tests.support.datasets import record_random
from tests.support.runs import outcome, rows_in, slow_after_the_first, stopping_at_evaluation

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
REFERENCES = ["awac.py:AWAC", "residual.py:ResidualIQL", "torchrl_td3bc.py:TorchRLTD3BC"]
IDEA = """
from helper import FACTOR
from offline_rl.algorithms import IQL, IQLSettings

class Settings(IQLSettings):
    floor: float = 0.5
    '''Least weight.'''

class Idea(IQL):
    settings: Settings

    def advantage_weight(self, advantage):
        return FACTOR * super().advantage_weight(advantage).clamp(min=self.settings.floor)
"""


@pytest.fixture(autouse=True)
def files(monkeypatch):
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)
    Path("idea.py").write_text(IDEA)
    Path("helper.py").write_text("FACTOR = 1\n")
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


def forget_loaded_code():
    """As in a new process."""
    registry._loaded.clear()
    for name in [name for name in sys.modules if name.startswith("_offline_rl_algorithm_")]:
        del sys.modules[name]


def test_examples_are_short_and_import_only_public_names():
    for path in EXAMPLES.glob("*.py"):
        assert len(path.read_text().splitlines()) <= 100
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("offline_rl"):
                assert {alias.name for alias in node.names} <= set(sys.modules[node.module].__all__)


def test_awac_equals_its_formula():
    algorithm = oracle.build("awac.py:AWAC", temperature=0.005)
    (batch, _) = oracle.batches()
    s = batch["observation"]
    a = batch["action"]
    s2 = batch["next", "observation"]
    std = algorithm.actor.log_std.exp()
    actor = oracle.PlainTanh(algorithm.actor.body)
    critics, targets = (
        [oracle.Plain(n.body, k) for k in range(2)] for n in (algorithm.critics, algorithm.target_critics)
    )
    with oracle.in_float64():
        ours, _ = algorithm.losses(batch, oracle.random())
        backed_up = (random := oracle.random()).normal(*a.shape)
        own = random.normal(*a.shape)

    def least(networks, state, action):
        return torch.minimum(*(network(state, action.clamp(-1, 1))[:, 0] for network in networks))

    y = batch["next", "reward"][:, 0] + batch["next", "discount"][:, 0] * least(
        targets, s2, actor(s2) + std * backed_up
    )
    weight = ((least(critics, s, a) - least(critics, s, actor(s) + std * own)) / 0.005).exp().clamp(max=100)
    assert weight.min() < 1
    assert weight.max() == 100
    expected = {
        "td_loss": sum(((critic(s, a)[:, 0] - y) ** 2).mean() for critic in critics),
        "actor_loss": -(weight * torch.distributions.Normal(actor(s), std).log_prob(a).sum(1)).mean(),
    }
    oracle.assert_same(ours, expected)


def test_examples_sweep_on_slurm_resume_bit_for_bit_and_outlive_their_files(cli, cluster):
    settings = [*TINY, "--preset", "published", "steps=150", "log_every=7", "checkpoint_every=23"]
    Path("cluster.yaml").write_text("cpus: 1\nmemory: 1G\n")
    facts = cli("submit", *REFERENCES, *settings, "--cluster", "cluster.yaml", "--out", "sweep", "--json").json()
    for number, reference in enumerate(REFERENCES):
        with started("train", reference, *settings, "threads=1", "--out", killed := Path(f"killed{number}")) as process:
            wait_until(lambda killed=killed: rows_in(killed) >= 5, every=0.005)
            process.send_signal(signal.SIGKILL)
            assert ended(process).code == -signal.SIGKILL
        Path(reference.partition(":")[0]).unlink()
    cluster.drain()
    forget_loaded_code()

    assert [one["state"] for one in cli("status", "sweep", "--json").json()] == ["finished"] * 3
    scores = cli("report", "sweep", "--json").json()["scores"]
    assert sorted(one["method"] for one in scores) == ["AWAC", "ResidualIQL", "TorchRLTD3BC"]
    assert not registry._loaded
    observations = np.random.default_rng(0).normal(size=(5, 11)).astype(np.float32)
    for number, swept in enumerate(Path(one["run"]) for one in facts["runs"]):
        assert "Resuming at" in cli("resume", f"killed{number}").ok().err
        assert outcome(Path(f"killed{number}")) == outcome(swept)
        session = onnxruntime.InferenceSession(cli("export-policy", swept, "--json").json()["onnx"])
        (actions,) = session.run(["action"], {"observation": observations})
        np.testing.assert_allclose(actions, offline_rl.load_policy(swept)(observations), atol=1e-5)


def test_torchrl_loss_trains_the_actor_that_is_saved_and_moves_its_targets():
    algorithm = oracle.build(REFERENCES[2])
    batch = oracle.batches()[1]
    target = next(iter(algorithm.loss.target_qvalue_network_params.values(True, True)))
    before = algorithm.actor.act(batch["observation"]), target.clone()
    oracle.updater_of(algorithm)(1, batch)
    assert not torch.equal(algorithm.actor.act(batch["observation"]), before[0])
    critic = next(iter(algorithm.loss.qvalue_network_params.values(True, True)))
    oracle.assert_same(target, before[1].lerp(critic, 0.005))


def test_settings_are_typed_and_a_subclass_reads_its_parents_sections(cli):
    found = cli(
        "settings", "idea.py:Idea", "--preset", "quick", "iql.expectile=0.8", "idea.floor=1e-1", "--json"
    ).json()
    assert [found[key] for key in ("inverse_temperature", "expectile", "floor")] == [0.3, 0.8, 0.1]
    cli("train", "idea.py:Idea", "floor=low").refused("floor=low", "Least weight")
    cli("train", "idea.py:Ideas").refused("Did you mean 'Idea'")
    cli("train", "idea.py:Settings").refused("not a subclass of offline_rl.algorithms.Algorithm")
    cli("train", "idea.py").refused("FILE.py:Class")
    cli("train", "absent.py:Idea").refused("no file absent.py")
    cli("train", "absent.module:Idea").refused("no module absent.module")
    Path("broken.py").write_text("x = 1\nimport nothing_by_this_name\n")
    cli("train", "broken.py:Idea").refused("nothing_by_this_name", "broken.py, line 2")
    Path("script.py").write_text("import offline_rl\noffline_rl.train('bc', preset='published')\n")
    cli("train", "script.py:Idea").refused("__name__ == '__main__'")


def test_inherited_settings_that_the_algorithm_ignores_are_named(cli):
    words = [*TINY, "--preset", "published", "steps=1", "activation=gelu", "critics=3"]
    assert "do nothing in this run: activation=gelu." in cli("train", REFERENCES[1], *words).ok().err
    assert "do nothing in this run: activation=gelu, critics=3." in cli("train", REFERENCES[2], *words).ok().err


@pytest.mark.slow
def test_changed_idea_is_another_method_and_a_stopped_run_keeps_its_own_code(cli):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "idea.py", "helper.py"], ["commit", "-qm", "Idea"]):
        subprocess.run([*git, *words], check=True)
    command = ["train", "idea.py:Idea", *TINY, "--preset", "published", "steps=6", "eval_every=3"]
    cli(*command, "--out", "runs/first").ok()
    with stopping_at_evaluation():
        cli(*command, "--out", "stopped")
    Path("helper.py").write_text("FACTOR = 0\n")
    cli(*command, "--seed", 1, "--out", "runs/second").ok()
    forget_loaded_code()

    assert "uses its own copy" in cli("resume", "stopped").ok().err

    assert outcome(Path("stopped")) == outcome(Path("runs/first"))
    first, second = (Run.open(Path("runs", name)) for name in ("first", "second"))
    assert second.metrics.read()[-1]["train/advantage_weight"] == 0
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert [(one.record.code.git_commit, one.record.code.git_dirty) for one in (first, second)] == [
        (commit, False),
        (commit, True),
    ]
    methods = {one["method"] for one in cli("report", "runs", "--json").json()["scores"]}
    assert methods == {f"Idea code={one.record.code.digest[:8]}" for one in (first, second)}


@pytest.mark.slow
def test_someone_elses_run_imports_nothing_without_consent(cli, monkeypatch):
    Path("residual.py").write_text(Path("residual.py").read_text() + "\nopen('imported', 'w').close()\n")
    cli("train", REFERENCES[1], *TINY, "steps=1", "--out", "theirs").ok()
    cli("train", "awac.py:AWAC", *TINY, "steps=1", "--out", "plain").ok()
    for path in ("imported", "residual.py", "awac.py"):
        Path(path).unlink()
    shutil.rmtree(Path(os.environ["OFFLINE_RL_HOME"], "trusted"))
    forget_loaded_code()

    for command in ("status", "report"):
        cli(command, "theirs").ok()
    cli("eval", "plain").ok()  # Its actor is one of ours.
    for command in (["eval"], ["export-policy"], ["finetune"], ["resume"]):
        message = cli(*command, "theirs").refused("is not run")
    assert not Path("imported").exists()

    monkeypatch.setenv(*message.rpartition(" ")[2].rstrip(".").split("="))
    copy = Path("theirs/code/residual.py")
    original = copy.read_text()
    copy.write_text(original + "\n# Something else.\n")
    cli("eval", "theirs").refused("missing or was edited")
    copy.write_text(original)
    cli("eval", "theirs").ok()


def test_module_and_entry_point(cli, monkeypatch):
    (package := Path("site/lab")).mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "idea.py").write_text(IDEA.replace("from helper", "from .helper"))
    shutil.move("helper.py", package)
    (info := Path("site/lab-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[offline_rl.algorithms]\nfloored = lab.idea:Idea\n")
    monkeypatch.syspath_prepend("site")

    for name, out in (("lab.idea:Idea", "module"), ("floored", "point")):
        cli("train", name, *TINY, "steps=2", "--out", out).ok()

    assert outcome(Path("module")) == outcome(Path("point"))
    assert set(Run.open(Path("point")).record.code.files) == {"lab/idea.py", "lab/__init__.py", "lab/helper.py"}
    (package / "helper.py").write_text("FACTOR = 2\n")
    forget_loaded_code()
    cli("resume", "point", "steps=4").refused("lab.idea has changed")


def test_class_with_no_file_and_its_own_encoder():
    def defined(factor):
        class Squares(nn.Module):
            def __init__(self, spaces):
                super().__init__()
                self.spaces = spaces

            def forward(self, observation):
                return torch.cat([observation, factor * self.spaces.split(observation)["observation"] ** 2], dim=1)

        class SquaredBC(algorithms.BC):
            encoder = Squares

        return SquaredBC

    options = {"hidden_width": 8, "eval_episodes": 0, "preset": "published"}
    short, whole = (offline_rl.train(defined(1), EMBEDDED_ID, steps=steps, **options) for steps in (2, 4))
    forget_loaded_code()
    with pytest.raises(offline_rl.OfflineRLError, match="a class with no file"):
        offline_rl.load_policy(short)
    with pytest.raises(offline_rl.OfflineRLError, match="other code"):
        offline_rl.resume(short, algorithm=defined(2), steps=4)

    offline_rl.resume(short, algorithm=defined(1), steps=4)

    actions = [offline_rl.load_policy(one, algorithm=defined(1))([1] * 11) for one in (short, whole)]
    assert short.metrics == whole.metrics
    assert actions[0].tolist() == actions[1].tolist()


class Recurrent(nets.Actor):
    """It also reads the last reward, and draws noise."""

    def __init__(self, spaces):
        super().__init__()
        self.cell = nn.Linear(spaces.observation_size + 5, 4)
        self.head = nn.Linear(4, spaces.action_size)

    def initial_state(self, count):
        return {"hidden": torch.ones(count, 4)}

    def step(self, observation, reward, state, random, explore):
        hidden = self.cell(torch.cat([observation, reward[:, None] / 10, state["hidden"]], dim=1)).tanh()
        mean = self.head(hidden).tanh()
        return mean + 1e-6 * random.normal(*mean.shape), {"hidden": hidden}


class RecurrentSettings(algorithms.ActorSettings, algorithms.OnlineSettings, algorithms.OfflineSettings):
    DEFAULTS: ClassVar = {"warmup_env_steps": 5}


class RecurrentBC(algorithms.Algorithm):
    settings: RecurrentSettings
    needs = algorithms.BatchSpec(window=3)

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.actor = Recurrent(spaces)

    def losses(self, batch, noise):
        reward = torch.zeros_like(batch["next", "reward"][:, 0, 0])
        errors = []
        state = {"hidden": reward.new_ones(len(reward), 4)}
        for step in batch.unbind(1):
            action, state = self.actor.step(step["observation"], reward, state, noise, False)
            reward = step["next", "reward"][:, 0]
            errors.append(step["mask"] * (action - step["action"]).square().sum(dim=1))
        return {"actor_loss": torch.stack(errors).mean()}, {}


@pytest.mark.slow
def test_policy_with_memory_evaluates_exports_and_explores(cli, short_fits):
    import gymnasium as gym

    trained = offline_rl.train(RecurrentBC, record_random("Pendulum-v1", 2), steps=3, batch_size=4, eval_episodes=2)
    card = cli("export-policy", trained, "--json").json()
    session = onnxruntime.InferenceSession(card["onnx"])
    policy = offline_rl.load_policy(trained)
    returns = []
    assert [port["name"] for port in card["inputs"]] == ["observation", "reward", "state/hidden", "noise/0"]
    for seed in (1_000_000, 1_000_001):
        environment = gym.make("Pendulum-v1")
        rewards = [0]
        observation = environment.reset(seed=seed)[0]
        hidden = np.full((1, 4), card["inputs"][2]["initial"], "f")
        policy.reset()
        for _ in range(200):
            given = observation[None], np.float32(rewards[-1:]), hidden, np.zeros((1, 1), "f")
            action, hidden, _ = session.run(
                None, {port["name"]: one for port, one in zip(card["inputs"], given, strict=True)}
            )
            np.testing.assert_allclose(policy(observation, rewards[-1]), action[0], atol=1e-4)
            observation, reward, *_ = environment.step(action[0])
            rewards.append(reward)
        returns.append(sum(rewards))
    assert trained.metrics[-1]["eval/return"] == pytest.approx(np.mean(returns), rel=1e-3)
    (judged,) = cli("eval", trained, "--offline", "--policy", "last", "--steps", 2, "--json").json()["policies"]
    assert 0 > judged["expected_return"]["value"] > -16.3 * 200

    command = ["finetune", trained, "steps=12", "eval_every=6", "eval_episodes=1", "frame_stack=1"]
    cli(*command, "--out", "whole").ok()
    with stopping_at_evaluation():
        cli(*command, "--out", "stopped")
    cli("resume", "stopped").ok()
    assert outcome(Path("stopped")) == outcome(Path("whole"))


def mistaken(mistake):
    class Mistaken(algorithms.BC):
        actions = ("continuous",)

        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.calls = 0
            self.unreached = nn.Linear(1, 1) if mistake is None else None
            self.register_buffer("average", torch.zeros(()))

        def losses(self, batch, noise):
            losses, metrics = super().losses(batch, noise)
            return {
                "actor_loss": losses["actor_loss"] * (mistake(self, losses["actor_loss"]) if mistake else 1)
            }, metrics

    return Mistaken


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda self, loss: setattr(self, "calls", self.calls + 1) or self.calls, "`calls` changes in training"),
        (lambda self, loss: np.random.rand(), "NumPy's generator"),
        (lambda self, loss: setattr(self, "average", loss.detach()) or 1, "`average` is replaced"),
        (lambda self, loss: 1 if loss > 1e9 else 2, "reads a tensor's value"),
        (lambda self, loss: torch.ones(3).sum(), "a tensor on the CPU"),
        (lambda self, loss: torch.rand_like(loss), "cannot train as a population (test_user_code.py, line"),
        (None, "`unreached` did not change"),
    ],
    ids=range(7),
)
def test_check_names_each_mistake(mistake, words):
    assert words in " ".join(offline_rl.check_algorithm(mistaken(mistake), hidden_width=4))


@pytest.mark.parametrize("algorithm", slow_after_the_first([*REFERENCES, RecurrentBC]), ids=str)
def test_check_finds_nothing_in_the_examples(algorithm):
    assert offline_rl.check_algorithm(algorithm, hidden_width=4) == []


def test_status_imports_no_torch(cli):
    cli("train", "awac.py:AWAC", *TINY, "steps=1").ok()
    result = run("status", "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(result.out)[0]["state"] == "finished"
    assert " torch\n" not in result.err


def test_class_with_the_name_of_a_built_in_one_does_not_read_its_presets():
    class EDAC(algorithms.IQL):
        pass

    class Child(algorithms.EDAC):
        pass

    assert [resolve(kind, presets=["quick"]).hidden_width for kind in (EDAC, Child)] == [128, 64]
