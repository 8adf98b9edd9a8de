"""Which policies can be judged, on which data, and how the answer is shown."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import offline_rl
from offline_rl import OfflineRLError
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL
from tests.support.datasets import ID

pytestmark = pytest.mark.usefixtures("short_fits")
RULES = """
def high(row):
    return 0.8 if row["door"] == "open" else 0.7

def broken(row):
    return row["absent"]

def pair(row):
    return [0.1, 0.2]

def nothing(row):
    return float("nan")

calls = []

def counting(row):
    calls.append(1)
    return len(calls) / 1000

class Ramp:
    def __init__(self):
        self.power = 0.0

    def __call__(self, row):
        self.power += 0.2
        return self.power
"""


def month(seed, name=ID, observation="heat,damp,door", **options):
    """Each of three steps pays 1000 times the action."""
    rng = np.random.default_rng(seed)
    log = {"episode": np.arange(60).repeat(3) + 100 * seed, "heat": rng.normal(size=180), "damp": rng.normal(size=180)}
    log |= {"door": rng.choice(["open", "shut"], 180), "power": rng.uniform(0, 1, 180)}
    log |= {"reward": 1000 * log["power"], "terminated": np.arange(180) % 3 == 2}
    offline_rl.import_log(name, log, **options or {"observation": observation, "action": "power"})
    Path("rules.py").write_text(RULES)


def train(cli, out, *words):
    cli("train", "iql", "--dataset", ID, *SMALL, "steps=2", "keep_policies=1", *words, "--out", out).ok()


@pytest.mark.slow
def test_command_leads_with_the_verdict_on_a_rule(cli, monkeypatch):
    monkeypatch.setattr("offline_rl._ope.estimator.usual_steps", lambda _: 200)
    month(0)
    lines = cli("eval", "rules.py:Ramp", "rules.py:high", "--dataset", ID).ok().out.splitlines()
    assert lines[0].startswith("rules.py:high is better than the logging policy, by +")
    gains = [float(re.search(r"([-+][\d.]+) \[", line)[1]) for line in lines[3:5]]
    logged = fetch(ID).manifest.returns.mean
    assert gains == pytest.approx([2250 - logged, 200 + 400 + 600 - logged], abs=100)


def test_verdict_depends_on_no_other_policy_and_on_no_discount(cli):
    month(0)
    train(cli, "plain", "discount=0.9")
    train(cli, "stacked", "frame_stack=4", "discount=1")
    (alone,) = offline_rl.estimate("plain").policies
    together = offline_rl.estimate(["stacked", "rules.py:high", "plain"]).policies
    (same,) = [policy for policy in together if policy.name == alone.name]
    assert vars(same) == vars(alone) | {"rank": same.rank}


@pytest.mark.slow
def test_run_and_its_export_are_judged_alike_on_other_data(cli):
    month(0)
    train(cli, "run", "frame_stack=2")
    offline_rl.export_policy("run", "policy.onnx")
    Path("policy.json").unlink()
    month(1, "test/next-v0", observation="door,damp,heat")

    first, second = offline_rl.estimate(["run", "policy.onnx"], dataset="test/next-v0").policies

    assert first.gain.value == pytest.approx(second.gain.value, abs=0.01)
    month(2, "test/fewer-v0", observation="door,damp")
    for policy in ("run", "policy.onnx"):
        cli("eval", policy, "--dataset", "test/fewer-v0").refused("reads heat")


def test_run_is_judged_after_its_store_has_grown(cli):
    month(0)
    train(cli, "run")
    month(1, append=True)
    assert cli("eval", "run", "--json").json()["logger"]["episodes"] == 120


def write_onnx(path, inputs):
    """A file from elsewhere. Its action is 0.7, plus a tenth of its noise."""
    text = f"""<ir_version: 8, opset_import: ["" : 18]>
    policy (float[N, {inputs}] observations, float[N, 1] noise) => (float[N, 1] action)
    <float mean = {{0.7}}, float scale = {{0.1}}> {{
        scaled = Mul(noise, scale)
        action = Add(scaled, mean)
    }}"""
    onnx.save(onnx.parser.parse_model(text), path)


def test_onnx_file_from_elsewhere_is_judged(cli):
    month(0, observation="heat,damp")
    write_onnx("theirs.onnx", inputs=2)
    (policy,) = offline_rl.estimate("theirs.onnx", dataset=ID, noise="zero").policies
    assert policy.expected_return.value == pytest.approx(2100, rel=0.1)
    write_onnx("wide.onnx", inputs=5)
    cli("eval", "wide.onnx", "--dataset", ID).refused("takes observations [any, 5]")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rules.py:broken"], "KeyError: 'absent'"),
        (["rules.py:pair"], "action of shape"),
        (["rules.py:nothing"], "gives an action that"),
        (["rules.py:counting"], "make it a class"),
        (["rules.py:hihg"], "high"),
        (["rules.py"], "rules.py:function"),
        (["absent.py:high"], "no file absent.py"),
        (["absent.onnx"], "no file absent.onnx"),
        (["empty.onnx"], "cannot read empty.onnx"),
        (["rules.py:high", "--noise", "zero"], "no policy has one"),
        (["rules.py:high", "--policy", "best"], "no run is named"),
        (["rules.py:high", "--episodes", 3], "Leave out --episodes"),
    ],
)
def test_policy_that_cannot_be_judged_is_refused(cli, words, message):
    month(0)
    Path("empty.onnx").touch()
    cli("eval", *words, "--dataset", ID).refused(message)


def test_conflicting_options_are_refused(cli):
    month(0)
    train(cli, "run")
    cli("eval", "rules.py:high").refused("--dataset")
    cli("eval", "run", "--offline", "--video", "a.gif").refused("Keep one")
    cli("eval", "run", "--env", "CartPole-v1", "--horizon", 5).refused("Add --offline")
    with pytest.raises(OfflineRLError, match="its run's folder"):
        offline_rl.estimate(offline_rl.load_policy("run"), dataset=ID)


def test_model_that_is_hardly_fitted_sets_no_bounds():
    month(0)
    (policy,) = offline_rl.estimate("rules.py:high", dataset=ID, steps=2).policies
    assert (policy.gain.low, policy.gain.high) == (None, None)
    assert "--steps" in policy.reason


def test_report_leads_with_the_verdicts(cli, browser):
    month(0)
    train(cli, "run")
    (policy,) = offline_rl.estimate("run").policies

    printed = cli("report", "run", "--pdf").ok().out

    assert "the logging policy" in printed.splitlines()[0]
    assert "no scores" not in printed
    browser.goto(Path("report.html").absolute().as_uri())
    assert browser.inner_text("h2") == "Verdicts from the data"
    assert policy.reason in browser.inner_text("table")
    assert "estimated gain over the logging" in browser.content()
