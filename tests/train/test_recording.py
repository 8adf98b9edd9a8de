"""The compiled engine with its recorded programs run one operation at a time, which needs no compiler."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import algorithms
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._settings.registry import find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._train.check import Trial
from offline_rl._train.compiled import compiler, engine
from offline_rl._train.compiled.rewrites import REWRITES
from tests.support.commands import TINY, sizes
from tests.support.oracle import FORMS
from tests.support.runs import outcome, slow_after_the_first, stopping_at_evaluation

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
SMALL = {"hidden_width": 8, "batch_size": 7, "cql.proposals": 2, "calql.proposals": 2}
FELL_BACK = "The update cannot be compiled"


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Those that would have been compiled."""
    seen = []

    def interpreted(self, program, check_stop):
        seen.append(repr(program))
        graph = torch.no_grad()(program.as_graph())
        return lambda arguments: graph(*arguments)

    monkeypatch.setattr(compiler.Compiler, "load", interpreted)
    return seen


def state_after(updates, name, engine_name, discrete=False, **values):
    entry = find_algorithm(name)
    trial = Trial(entry, resolve(entry, SMALL | sizes(name) | values), discrete)
    update = engine.Engine(trial.updater, engine_name)
    for number in range(1, updates + 1):
        rows = trial.batch(number)
        torch.manual_seed(number)
        update(number, rows)
    assert update.name == engine_name
    return trial.saved()


def assert_trains_as_eagerly(name, discrete=False, **values):
    """Adam's first moments are sums of the gradients. Its steps would magnify the rounding of the tiny ones."""
    eager = state_after(8, name, "eager", discrete, **values)
    recorded = state_after(8, name, "compiled", discrete, **values)
    for key in eager:
        if key.endswith("/momentum"):  # LaProp's averages steps, and its `square` the gradients.
            continue
        tolerance = 1e-4 if key.startswith("algorithm.") else 1e-5
        torch.testing.assert_close(recorded[key], eager[key], rtol=1e-3, atol=tolerance, msg=f"{key}: {{}}".format)


@pytest.mark.parametrize(("name", "discrete"), slow_after_the_first(FORMS))
def test_recorded_gradients_and_weights_equal_eager_ones(name, discrete, programs):
    assert_trains_as_eagerly(name, discrete)
    assert programs


@pytest.mark.slow
@pytest.mark.parametrize("example", ["awac.py:AWAC", "torchrl_td3bc.py:TorchRLTD3BC"])
def test_documented_algorithms_are_recorded_unchanged(example):
    assert_trains_as_eagerly(str(EXAMPLES / example))


@pytest.mark.parametrize(
    "make",
    slow_after_the_first(
        [
            lambda weights: torch.optim.Adam(weights, 0.01, (0.5, 0.6), weight_decay=0.3, amsgrad=True),
            lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.3, maximize=True),
            lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, dampening=0.5),
        ]
    ),
)
def test_other_optimisers_step_as_eagerly(make, monkeypatch):
    monkeypatch.setattr(algorithms.BC, "optimiser", lambda self: make(self.parameters()))
    assert_trains_as_eagerly("bc")


class Busy(algorithms.TD3BC):
    """It has a second derivative, a buffer, torch's own noise, and weights of a group that step at other times."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.extra = torch.nn.Linear(spaces.observation_size, 1)
        self.register_buffer("slope", torch.zeros(()))

    def losses(self, batch, noise):
        batch["action"].add_(0.1 * torch.randn_like(batch["action"]))
        losses, metrics = super().losses(batch, noise)
        action = batch["action"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.critics(batch["observation"], action).sum(), action, create_graph=True)
        self.slope.lerp_(slope.detach().abs().mean(), 0.1)
        losses["slope_loss"] = slope.square().mean() / (self.slope.clone() + torch.tensor(1.0))
        if self.every(3):
            losses["extra_loss"] = self.extra(batch["observation"]).square().mean()
        return losses, metrics


@pytest.mark.slow
def test_second_derivatives_buffers_and_several_periods_are_recorded(programs):
    assert_trains_as_eagerly(Busy, max_gradient_norm=0.5, critic_layer_norm=True)
    assert len(set(programs)) == 4


@pytest.mark.parametrize("name", slow_after_the_first(["bc", "iql", "cql", "td3bc", "rebrac", "edac", "fql", "gciql"]))
def test_seeds_lengths_and_real_valued_settings_share_a_program(name, programs):
    defaults = dict(resolve(name, {}))
    others = {key: 0.9 * value for key, value in defaults.items() if type(value) is float and value != 1}
    state_after(2, name, "compiled")
    first = set(programs)
    state_after(2, name, "compiled", seed=5, steps=77, **others)
    assert set(programs) == first


def test_rewritten_erfinv_is_as_exact_as_float32():
    values = (torch.arange(-(2**23), 2**23, 2**24 // 100_003).float() + 0.5) * 2.0**-23
    rewritten = REWRITES[torch.ops.aten.erfinv.default](values)
    torch.testing.assert_close(rewritten, values.double().erfinv().float(), rtol=1e-6, atol=0)


def train(algorithm, **settings):
    settings = {"steps": 6, "eval_episodes": 0, "hidden_width": 8, "batch_size": 4, "engine": "compiled"} | settings
    return offline_rl.train(algorithm, EMBEDDED_ID, **settings)


def engines_of(path):
    return [attempt["engine"] for attempt in Run.open(Path(path)).attempts.read()]


CALLS = itertools.count()


class Scaled(algorithms.BC):
    def losses(self, batch, noise):
        losses, _ = super().losses(batch, noise)
        return {"actor_loss": self.factor(losses["actor_loss"]) * losses["actor_loss"]}, {}


class Reading(Scaled):
    def factor(self, loss):
        return 2 if loss > 100 else 1


class Listing(Scaled):
    def factor(self, loss):
        return loss.tolist()


class Counting(Scaled):
    calls = 0

    def factor(self, loss):
        self.calls += 1
        return 2 if self.calls > 5 else 1


class Drawing(Scaled):
    def factor(self, loss):
        return 1 + 0 * np.random.rand()


class Drifting(Scaled):
    def factor(self, loss):
        return 1 + 1e-5 * next(CALLS)


class Halving(Scaled):
    scale = 1.0

    def factor(self, loss):
        if self.every(20):
            self.scale /= 2
        return self.scale


def test_number_that_a_seldom_update_changes_is_not_left_as_it_was_compiled(capfd):
    run = train(Halving, steps=30)
    assert "`scale` changes in training" in capfd.readouterr().err
    assert run.metrics[-1] == pytest.approx(train(Halving, steps=30, engine="eager").metrics[-1], rel=1e-3)


class Replacing(Scaled):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.register_buffer("total", torch.ones(()))

    def factor(self, loss):
        self.total = self.total + 1
        return self.total


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    slow_after_the_first(
        [
            (Counting, "`calls` changes in training"),
            (Reading, "reads a tensor's value"),
            (Listing, "reads a tensor's value"),
            (Drawing, "NumPy's generator changes"),
            (Drifting, "its operations differ each time"),
            (Replacing, "algorithm.total is replaced"),
        ]
    ),
)
def test_algorithm_that_breaks_a_rule_trains_eagerly_and_is_told_why_once(algorithm, cause, capfd):
    run = train(algorithm)
    assert capfd.readouterr().err.count(cause) == 1
    assert engines_of(run.path) == ["eager"]
    assert run.metrics[-1] == pytest.approx(train(algorithm, engine="eager").metrics[-1], rel=1e-3)


def test_wrong_compiled_code_is_dropped(monkeypatch, capfd):
    monkeypatch.setitem(REWRITES, torch.ops.aten._foreach_lerp_.Scalar, lambda *_: None)
    run = train("iql", target_update_rate=0.5)
    assert "its algorithm.target_critics differs" in capfd.readouterr().err
    assert run.metrics == train("iql", target_update_rate=0.5, engine="eager").metrics


class Freezing(algorithms.BC):
    def after_update(self):
        if self.every(4):
            self.actor.body.layers[0].requires_grad_(False)


def test_weights_that_are_frozen_later_stop_changing():
    assert_trains_as_eagerly(Freezing)


def test_seldom_updates_are_not_compiled(programs):
    state_after(20, "dqn", "compiled", discrete=True, target_update_every=20)
    assert len(programs) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["td3bc --seeds 0-0 sampler=per", "cql --seeds 0-0 sampler=laber", "iql --seeds 0-2 expectile=0.6,0.8"]
)
def test_samplers_and_populations_train_as_eagerly_and_resume_bit_for_bit(cli, words):
    command = ["train", *words.split(), *TINY, "steps=12", "eval_every=6", "keep_policies=1"]
    assert FELL_BACK not in cli(*command, "engine=compiled", "--out", "whole").ok().err
    cli(*command, "engine=eager", "--out", "eager").ok()
    with stopping_at_evaluation():
        assert cli(*command, "engine=compiled", "--out", "broken").code == 143
    cli("resume", "broken").ok()
    folders = (sorted(path.parent for path in Path(name).rglob("run.json")) for name in ("whole", "broken", "eager"))
    for whole, broken, eager in zip(*folders, strict=True):
        assert outcome(whole) == outcome(broken)
        assert Run.open(whole).metrics.read()[-1] == pytest.approx(Run.open(eager).metrics.read()[-1], rel=1e-3)


def test_auto_compiles_by_length_and_a_run_keeps_its_engine(monkeypatch):
    monkeypatch.setattr("offline_rl._settings.engines.FEWEST_LIGHT_UPDATES", 3)
    short, long = (train("bc", steps=steps, engine="auto", batch_size=256) for steps in (2, 3))
    offline_rl.resume(short, steps=5)
    offline_rl.resume(long, steps=5)
    assert engines_of(short.path) == ["eager", "eager"]
    assert engines_of(long.path) == ["compiled", "compiled"]
