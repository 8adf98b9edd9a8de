"""What is trained, saved and reported is what a user's algorithm really does."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import offline_rl
from offline_rl import algorithms, nets
from offline_rl._runs.run import Run
from offline_rl._settings import registry
from offline_rl._train.building import read_checkpoint
from tests.support import oracle
from tests.support.datasets import ID, episode, write_minari
from tests.support.runs import learner_of, outcome, read_policy

SMALL = {"hidden_width": 8, "batch_size": 8, "steps": 2}
OBSERVATIONS = torch.linspace(-3, 9, 24).view(12, 2)
WEIGHTED = """
{top}
from offline_rl.algorithms import BC

class Idea(BC):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        {building}

    def losses(self, batch, noise):
        losses, metrics = super().losses(batch, noise)
        {training}
        return losses, metrics | {{"w": 0 * losses["actor_loss"].detach() + {weight}}}
"""


@pytest.fixture(autouse=True)
def small_log(monkeypatch):
    write_minari([episode(6, number, rewards=np.arange(6.0) + number) for number in range(3)] + [episode(2)])
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("helper", "idea"):
        sys.modules.pop(name, None)


def train(algorithm, **settings):
    return offline_rl.train(algorithm, ID, **SMALL | settings)


def write_idea(path="idea.py", top="", building="pass", training="pass", weight="0"):
    Path(path).write_text(WEIGHTED.format(top=top, building=building, training=training, weight=weight))
    return f"{path}:Idea"


def weight_in(run):
    return run.metrics[-1]["train/w"]


@pytest.mark.parametrize(
    "change",
    [
        "self.actor.body.activation = torch.sin",
        "self.actor.body.register_forward_pre_hook(lambda _, inputs: (inputs[0] * torch.tensor([1, 0]),))",
        "self.actor.body.register_forward_pre_hook(lambda _, inputs: (inputs[0].clamp(max=9.9),))",
        "self.actor.act = lambda observation: -self.actor.outputs(observation)[0].tanh()",
        "self.actor.body.layers[0].register_buffer('extra', torch.ones(1))",
    ],
    ids=["activation", "hook", "rare hook", "method", "buffer"],
)
def test_changed_built_in_actor_is_loaded_as_it_was_trained(change):
    run = train(write_idea(top="import torch", building=change))
    live = learner_of(Run.open(run.path))
    live.restore(*read_checkpoint(live.run.checkpoints()[-1]))
    registry._loaded.clear()
    assert torch.equal(read_policy(Path(run, "policies/last.safetensors"))[0](OBSERVATIONS), live.policy(OBSERVATIONS))


def test_actor_whose_class_the_users_file_patches_is_loaded_with_that_file(monkeypatch):
    monkeypatch.setattr(nets.DeterministicActor, "act", nets.DeterministicActor.act)
    original = nets.DeterministicActor.act
    patch = "from offline_rl import nets\nnets.DeterministicActor.act = lambda self, seen: self.outputs(seen)[0] + 0.5"
    run = train(write_idea(top=patch))
    expected = offline_rl.load_policy(run)(OBSERVATIONS.numpy())
    nets.DeterministicActor.act = original  # As in a new process.
    registry._loaded.clear()
    assert offline_rl.load_policy(run)(OBSERVATIONS.numpy()).tolist() == expected.tolist()


class Drifting(nets.DeterministicActor):
    offset = 0

    def act(self, observation):
        return super().act(observation) + self.offset


class WithUnsavedState(algorithms.BC):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.actor = Drifting(spaces, self.actor_architecture)

    def after_update(self):
        self.actor.offset += 0.1


def test_policy_that_cannot_be_rebuilt_as_it_was_is_refused():
    with pytest.raises(offline_rl.OfflineRLError, match="does not act as it did"):
        offline_rl.load_policy(train(WithUnsavedState))


@pytest.mark.parametrize("place", ["top", "training"])
def test_file_trains_with_the_helper_that_is_saved_and_not_one_imported_before(place):
    Path("helper.py").write_text("W = 1.0\n")
    importlib.import_module("helper")
    Path("helper.py").write_text("W = 22.0\n")
    run = train(write_idea(**{place: "import helper"}, weight="helper.W"))
    assert weight_in(run) == 22
    assert Path(run, "code/helper.py").read_text() == "W = 22.0\n"


def test_class_that_was_imported_before_an_edit_resumes_with_the_value_that_ran():
    Path("helper.py").write_text("W = 1.0\n")
    write_idea(top="import helper", weight="helper.W")
    idea = importlib.import_module("idea")
    Path("helper.py").write_text("W = 22.0\n")
    run = train(idea.Idea)
    registry._loaded.clear()
    assert weight_in(offline_rl.resume(run, steps=3)) == 1


def test_class_whose_helper_function_was_edited_is_not_saved_as_that_file():
    Path("helper.py").write_text("def weight():\n    return 1\n")
    write_idea(top="from helper import weight", weight="weight()")
    idea = importlib.import_module("idea")
    Path("helper.py").write_text("def weight():\n    return 22\n")
    assert Run.open(train(idea.Idea).path).record.code.kind == "memory"


def test_two_algorithms_each_import_their_own_helper():
    entries = []
    for folder, weight in (("one", 1), ("two", 2)):
        Path(folder).mkdir()
        Path(folder, "helper.py").write_text(f"W = {weight}\n")
        entries.append(
            registry.find_algorithm(write_idea(f"{folder}/idea.py", training="import helper", weight="helper.W"))
        )
    assert [weight_in(train(entry)) for entry in entries] == [1, 2]


@pytest.mark.parametrize(
    "idea",
    [
        {"top": "import json\nW = json.load(open('w.json'))", "weight": "W"},
        {"top": "import numpy\nW = numpy.loadtxt('w.json', ndmin=1)", "weight": "W[0]"},
        {"building": "self.weight = float(open('w.json').read())", "weight": "self.weight"},
    ],
    ids=["number", "array", "while building"],
)
def test_runs_that_read_different_data_files_are_different_methods(idea):
    runs = []
    for seed, weight in enumerate((1, 1, 2)):
        Path("w.json").write_text(str(weight))
        runs.append(train(write_idea(**idea), seed=seed))
    assert list(map(weight_in, runs)) == [1, 1, 2]
    first, second, third = (Run.open(run.path).method_values() for run in runs)
    assert first == second != third

    registry._loaded.clear()
    if idea["weight"] == "W":
        assert weight_in(offline_rl.resume(runs[0], steps=3)) == 1
    else:
        with pytest.raises(offline_rl.OfflineRLError, match=r"another value|has changed"):
            offline_rl.resume(runs[0], steps=3)


class Judged(nets.DeterministicActor):
    def __init__(self, spaces, architecture, *judges):
        super().__init__(spaces, architecture)
        self.judges = nn.ModuleList(judges)


class HoldingItsCritics(algorithms.IQL):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.actor = Judged(spaces, self.actor_architecture, self.critics, self.state_value, self.target_critics)


def test_critics_that_the_actor_holds_train_at_their_own_rate():
    algorithm = oracle.build(HoldingItsCritics, actor_learning_rate=0.1, critic_learning_rate=0.2)
    of_actor, others = algorithm.optimiser().param_groups
    assert (of_actor["lr"], others["lr"], others.get("schedule")) == (0.1, 0.2, None)
    assert set(of_actor["params"]) == set(algorithm.actor.body.parameters())
    assert set(others["params"]) == {*algorithm.critics.parameters(), *algorithm.state_value.parameters()}


class InPhases(algorithms.IQL):
    """The actor starts frozen. After three updates it is freed, and the value network is frozen."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.actor.requires_grad_(False)

    def after_update(self):
        if self.every(3):
            self.actor.requires_grad_(True)
            self.state_value.eval()
            for weight in self.state_value.parameters():
                weight.requires_grad = False


def weights_of(run, network):
    tensors, _ = read_checkpoint(Run.open(run.path).checkpoints()[-1])
    return [tensor.tolist() for name, tensor in tensors.items() if name.startswith(f"algorithm.{network}.")]


def test_frozen_weights_stay_frozen_and_freed_ones_train_after_a_resume():
    run = train(InPhases, steps=3, cosine_schedule=False, keep_policies=1)
    frozen = weights_of(run, "state_value")
    actor = weights_of(run, "actor")
    offline_rl.resume(run, steps=5)
    assert weights_of(run, "state_value") == frozen
    assert weights_of(run, "actor") != actor
    assert (
        outcome(run.path).items()
        >= outcome(train(InPhases, steps=5, cosine_schedule=False, keep_policies=1).path).items()
    )


def test_algorithm_that_freezes_weights_forms_no_population(capfd):
    train(InPhases, seeds=range(3))
    assert "one by one, because the algorithm freezes weights" in capfd.readouterr().err


class Negated(algorithms.IQL):
    def losses(self, batch, noise):
        batch = batch.clone()
        batch["next", "reward"] = -batch["next", "reward"]
        return super().losses(batch, noise)


class Relabelled(algorithms.IQL):
    def annotate_batch(self, batch, random):
        return {("next", "reward"): -batch["next", "reward"]}


class WithABonus(algorithms.IQL):
    def td_target(self, batch, noise):
        return super().td_target(batch, noise) + batch["observation"].norm(dim=-1)


class Cloned(algorithms.IQL):
    def losses(self, batch, noise):
        return super().losses(batch.clone(), noise)


class ClippedInPlace(algorithms.CQL):
    def losses(self, batch, noise):
        batch["next", "reward"].clamp_(-1, 1)
        return super().losses(batch, noise)


class NegatedCalQL(algorithms.CalQL):
    annotate_batch = Relabelled.annotate_batch


@pytest.mark.parametrize(
    ("algorithm", "logged"),
    [(Negated, False), (Relabelled, False), (WithABonus, False), (ClippedInPlace, False), (Cloned, True)],
)
def test_auto_makes_bounds_and_multi_step_returns_only_from_rewards_that_are_used(algorithm, logged):
    chosen = offline_rl.settings(algorithm, dataset=ID, preset="auto")
    assert (chosen["bounded_targets"], chosen["n_step"] > 1) == (logged, logged)


@pytest.mark.parametrize(
    ("algorithm", "settings", "named"),
    [
        (Negated, {"n_step": 2}, "n_step"),
        (WithABonus, {"bounded_targets": True}, "bounded_targets"),
        (Relabelled, {"sampler": "per"}, "sampler"),
        (NegatedCalQL, {}, "return_to_go"),
    ],
)
def test_what_works_from_the_logged_rewards_is_refused_with_others(algorithm, settings, named):
    with pytest.raises(offline_rl.OfflineRLError, match=f"but {named} works from the logged ones"):
        train(algorithm, **settings)


def test_annotation_replaces_a_nested_entry():
    assert train(Relabelled).metrics == train(Negated).metrics != train("iql").metrics


class Augmenting(algorithms.IQL):
    def draw_noise(self, batch, random):
        return []

    def losses(self, batch, noise):
        return super().losses(batch.set("observation", noise.normal(8, 2)), noise)


class WithTwoOptimisers(algorithms.IQL):
    def optimiser(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.actor, self.critics)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Augmenting", ["Augmenting failed (test_users_algorithms.py, line", "`draw_noise`"]),
        ("WithTwoOptimisers", ["returns a list", "one torch optimiser"]),
    ],
)
def test_mistake_in_an_algorithm_gets_one_message(name, words):
    with pytest.raises(offline_rl.OfflineRLError) as refusal:
        train(globals()[name])
    for word in words:
        assert word in str(refusal.value)
    assert offline_rl.check_algorithm(globals()[name]) == [str(refusal.value)]
