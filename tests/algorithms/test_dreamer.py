import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.trainers.algorithms import DreamerV3Optimizer

from offline_rl._core.batch import as_tensordict
from offline_rl._runs.predictions import read_predictions
from offline_rl._runs.run import Run
from offline_rl._settings.resolve import resolve
from offline_rl.algorithms.base import warmup
from offline_rl.algorithms.dreamer.algorithm import LaProp, Noise
from offline_rl.algorithms.dreamer.networks import features_of
from offline_rl.algorithms.dreamer.settings import BLOCKS, TRANSLATIONS
from offline_rl.nets import Spaces
from tests.support import oracle, torchrl_dreamer
from tests.support.commands import SIZES, SMALL, sizes, tiny
from tests.support.datasets import ID, box, episode, write_minari
from tests.support.oracle import ACTIONS, STATES

RUN = Path("run")
ROWS = 4
LENGTH = 7
VARIABLES = 6
CLASSES = 2
RECURRENT = 24
TINY = [*SMALL, *SIZES["dreamer"].split(), "warmup_env_steps=20", "updates_per_env_step=0.5"]


def built(discrete=False, **overrides):
    values = {"sequence_length": LENGTH, "latent_variables": VARIABLES, "latent_classes": CLASSES}
    values |= {"recurrent_size": RECURRENT, "imagination_steps": 3, "entropy_weight": 0.1, "free_nats": 0.9}
    ours = oracle.build("dreamer", discrete, **values | overrides).float()
    with torch.no_grad():
        for head in (ours.reward, ours.critic, ours.slow_critic):  # Most mass on bins of an ordinary size.
            head[-1].bias -= (torch.linspace(-20, 20, 255) - 3).square()
            head[-1].weight *= 10
        ours.return_range += torch.tensor([-1, 3])
    return ours


def sequences(discrete):
    generator = torch.Generator().manual_seed(0)
    ends = torch.zeros(ROWS, LENGTH, 1, dtype=torch.bool)
    ends[0, 2] = ends[1, 4] = ends[2, 6] = True
    rows = {"is_last": ends, "terminated": ends & (torch.arange(ROWS) != 1)[:, None, None]}
    rows["is_first"] = ends.roll(1, dims=1) | (torch.arange(LENGTH) == 0)[:, None]
    for name, size in {"observation": STATES, "action": ACTIONS, "reward": 1}.items():
        rows[name] = 3 * torch.randn(ROWS, LENGTH, size, generator=generator)
    return as_tensordict(rows | {"action": rows["action"].argmax(dim=-1) if discrete else rows["action"].tanh()})


def in_their_layout(ours, of):
    """Our weights, or their gradients, in the order and layout of each of TorchRL's networks."""
    latent = torch.arange(VARIABLES * CLASSES).view(CLASSES, VARIABLES).T.flatten()
    features = torch.cat([latent, len(latent) + torch.arange(RECURRENT)])

    def listed(network, inputs=slice(None), outputs=None):
        tensors = [of(weight) for weight in network.parameters()]
        tensors[0] = tensors[0][inputs]
        if outputs is not None:
            tensors[-2:] = [tensor[..., outputs] for tensor in tensors[-2:]]
        return [tensor.T if tensor.dim() == 2 else tensor for tensor in tensors]

    dynamics = ours.actor.dynamics
    gru = dynamics.recurrence
    hidden = torch.cat([of(gru.own), of(gru.shared).unflatten(1, (BLOCKS, -1)).transpose(0, 1)], dim=1)
    heads = {name: getattr(ours, name) for name in ("reward", "continuation", "critic")}
    heads |= {"decoder": ours.decoder.vector, "policy": ours.actor.policy}
    return {name: listed(head, features) for name, head in heads.items()} | {
        "encoder": listed(ours.actor.encoder.vector),
        "prior": [
            *listed(gru.of_recurrent),
            *listed(gru.of_latent, latent),
            *listed(gru.of_action),
            *(hidden, of(gru.bias), of(gru.activation.gain), of(gru.gates), of(gru.gate_bias).flatten()),
            *listed(dynamics.priors[0], outputs=latent),
        ],
        "posterior": [
            torch.cat([of(dynamics.of_recurrent), of(dynamics.of_embedding.weight)]).T,
            of(dynamics.of_embedding.bias),
            *listed(dynamics.posterior, outputs=latent),
        ],
    }


def recording(draw, draws):
    def recorded(*shape, **options):
        draws.append(draw(*shape, **options))
        return draws[-1]

    return recorded


@pytest.mark.parametrize("discrete", [False, True])
def test_dreamer_equals_torchrls(discrete, monkeypatch):
    ours = built(discrete)
    batch = sequences(discrete)
    theirs, networks = torchrl_dreamer.build(ours.settings, STATES, ACTIONS, discrete)
    with torch.no_grad():
        for name, weights in in_their_layout(ours, lambda weight: weight).items():
            for their_weight, weight in zip(networks[name].parameters(), weights, strict=True):
                their_weight.copy_(weight)
        swapped = copy.deepcopy(ours)
        swapped.critic = swapped.slow_critic
        slow_weights = in_their_layout(swapped, lambda weight: weight)["critic"]
        slow = dict(zip(dict(networks["critic"].named_parameters()), slow_weights, strict=True))
        for key, weight in theirs.value_loss.target_value_model_params.items(True, True):
            weight.copy_(slow[".".join(key[3:])])
        theirs.actor_loss.retnorm.low[:], theirs.actor_loss.retnorm.high[:] = ours.return_range

    draws = []
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "rand", recording(torch.rand, draws))
    monkeypatch.setattr(torch, "randn", recording(torch.randn, draws))
    following = batch.select("observation", "reward", "terminated").set("done", batch["is_last"])
    starts = {"state": torch.zeros(ROWS, LENGTH, VARIABLES * CLASSES), "belief": torch.zeros(ROWS, LENGTH, RECURRENT)}
    data = starts | {
        "next": following,
        "action": ours.actor.action_input(batch["action"]),
        "is_init": batch["is_first"],
    }
    expected = theirs(TensorDict(data, batch.shape))
    sum(value for key, value in expected.items() if key.startswith("loss_")).backward()

    # Their imagined rows go sequence by sequence, and ours step by step.
    actions, priors = (torch.stack(draws[n::2]).unflatten(1, batch.shape).transpose(1, 2).flatten(1, 2) for n in (1, 2))
    losses = oracle.backward(ours, batch, Noise(draws[0][:, 1, :, None], priors[:, :, None], actions, None))
    names = {"reconstruction": "model_reco", "reward": "model_reward", "continuation": "model_continue"}
    names |= {"dynamics": "model_dynamic", "representation": "model_representation"}
    for name in (*names, "actor", "value", "replay_value"):
        torch.testing.assert_close(losses[f"{name}_loss"], expected[f"loss_{names.get(name, name)}"], rtol=1e-4, atol=0)
    assert losses["divergence"] != losses["dynamics_loss"] > 0.9, "the floor must hold some rows, and not all"
    for name, gradients in in_their_layout(ours, lambda weight: weight.grad).items():
        for their_weight, gradient in zip(networks[name].parameters(), gradients, strict=True):
            assert (gradient - their_weight.grad).norm() < 1e-3 * their_weight.grad.norm(), name


def test_optimiser_equals_torchrls():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(3, 4, generator=generator), torch.zeros(5)]
    theirs = [weight.clone() for weight in ours]
    optimisers = [LaProp(ours, 0.1, warmup(3)), DreamerV3Optimizer(theirs, lr=0.1, warmup_steps=3)]
    for step in range(6):
        for pair in zip(ours, theirs, strict=True):
            gradient = torch.randn(pair[0].shape, generator=generator) * 10 ** (step - 4)
            for weight in pair:
                weight.grad = gradient.clone()
        (group,) = optimisers[0].param_groups
        group["lr"] = 0.1 * group["schedule"](torch.tensor(step))
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs)


def test_penalty_is_the_priors_mean_distance_from_their_mean():
    batch = sequences(False)
    rewards = []
    for weight in (0, 2):
        ours = built(priors=3, disagreement_weight=weight, imagination_steps=1)
        noise = ours.draw_noise(batch, oracle.random())
        rewards.append(ours.losses(batch, noise)[1]["imagined_reward"])
    steps = {name: values.transpose(0, 1) for name, values in batch.items()}
    reached = ours._imagine(features_of(*ours._observe(steps, noise.posterior)[:2]).flatten(0, 1), noise)[0][1]
    logits = [prior(reached[:, -RECURRENT:]).view(-1, CLASSES, VARIABLES) for prior in ours.actor.dynamics.priors]
    priors = [0.99 * values.softmax(dim=1) + 0.01 / CLASSES for values in logits]
    distance = sum((prior - sum(priors) / 3).square().sum(dim=(1, 2)).sqrt() for prior in priors) / 3
    torch.testing.assert_close(rewards[0] - rewards[1], 2 * distance.mean(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("discrete", [False, True])
def test_acting_follows_the_states_of_training(discrete):
    ours = built(discrete)
    steps = {name: values[3, :, None] for name, values in sequences(discrete).items()}
    uniforms = torch.stack([oracle.random(step).uniform(1, 1, VARIABLES) for step in range(LENGTH)])
    state = ours.actor.initial_state(1)
    for step, recurrent in enumerate(ours._observe(steps, uniforms)[0]):
        state = ours.actor.remember_action(state, steps["action"][step]) if step else state
        _, state = ours.actor.step(steps["observation"][step], torch.zeros(1), state, oracle.random(step), True)
        torch.testing.assert_close(state["recurrent"], recurrent)


@pytest.mark.parametrize("discrete", [False, True])
def test_evaluation_draws_actions_as_exploring_does(discrete):
    observations = sequences(discrete)["observation"].flatten(0, 1)

    def actions(explore, **settings):
        actor = built(discrete, **settings).actor
        state = actor.initial_state(len(observations))
        return actor.step(observations, torch.zeros(len(observations)), state, oracle.random(), explore)[0]

    assert torch.equal(actions(explore=False), actions(explore=True))
    assert not torch.equal(actions(explore=False, sample_actions=False), actions(explore=True))


@pytest.mark.slow
def test_atari_recipe_learns_from_colour_frames_with_whole_rewards(cli):
    words = [word for word in TINY if not word.startswith("eval_episodes")] + ["steps=1", "eval_episodes=0"]
    cli("train", "dreamer", "--env", "ALE/Pong-v5", "--preset", "atari", *words, "--out", RUN).ok()
    dataset = Run.open(RUN).record.dataset
    assert dataset.observations[0].shape == (64, 64, 3)
    assert [wrapper["name"] for wrapper in dataset.environment["additional_wrappers"]] == ["AtariPreprocessing"]


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("run.train_ratio=32", "updates_per_env_step=0.03125"),
        ("train_ratio=32 batch_size=8 sequence_length=16", "updates_per_env_step=0.25"),
        ("samples_per_insert=0.5", "updates_per_env_step=0.03125"),
        ("algo.replay_ratio=0.5", "updates_per_env_step=0.5"),
        (
            "buffer.size=1e6 deter=512",
            "replay_size=1000000. For the authors' agent.dyn.rssm.deter=512, write recurrent_size=512",
        ),
        ("horizon=100", "discount=0.99. For sheeprl's algo.horizon=100, write imagination_steps=100"),
        ("run.steps=33024", "write steps=1000."),
        ("imag_last=0", "imagination_starts=auto"),
        ("classes=many", "write latent_classes."),
        ("nonsense=1", "has no setting 'nonsense'"),
    ],
)
def test_their_key_gets_ours_with_the_converted_value(cli, given, advice):
    cli("settings", "dreamer", *given.split()).refused(advice)


def test_their_config_file_is_translated(cli):
    Path("theirs.yaml").write_text("batch_size: 32\nrun:\n  train_ratio: 64\n")
    cli("settings", "dreamer", "--config", "theirs.yaml").refused("updates_per_env_step=0.03125")


def test_docs_list_every_translation():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()
    for names in TRANSLATIONS.values():
        for theirs, ours in names.items():
            assert any(f"`{theirs}`" in line for line in page if line.startswith(f"| `{ours}`")), theirs


def test_smallest_size_has_the_authors_weights():
    values = {key: value for key, value in resolve("dreamer", presets=["size1m"]) if key != "algorithm"}
    weights = sum(weight.numel() for weight in oracle.build("dreamer", **values).parameters() if weight.requires_grad)
    assert weights == pytest.approx(640_000, rel=0.03)


def test_torchrls_image_networks_keep_the_names_that_saved_runs_have():
    """If TorchRL renames them, checkpoints and policies need a migration."""
    ours = oracle.build("dreamer", spaces=Spaces(0, ACTIONS, images=((16, 16, 1),)), **sizes("dreamer"))
    names = [" ".join(dict(part.images[0].named_parameters())) for part in (ours.actor.encoder, ours.decoder)]
    assert names == [
        "layers.0.weight layers.0.bias layers.1.weight layers.3.weight layers.3.bias layers.4.weight",
        "projection.weight projection.bias projection_norm.weight layers.0.weight layers.0.bias layers.1.weight "
        "layers.3.weight layers.3.bias",
    ]


def test_it_needs_exactly_one_source_of_data(cli):
    cli("train", "dreamer").refused("--dataset ID, or --env ID")
    cli("train", *tiny("dreamer"), "--env", "Pendulum-v1").refused("both given")
    cli("train", *tiny("dreamer"), "action_repeat=2").refused("action_repeat goes with --env")
    cli("train", "dreamer", "--env", "Pendulum-v1", "best_fraction=0.5").refused("best_fraction goes with --dataset")
    cli("train", "dreamer", "--env", "Pendulum-v1", "atari_screen=64").refused("no Atari game")
    cli("train", "dreamer", "--env", "Pendulum-v1", "--preset", "auto").refused("reads a dataset")


def test_each_run_of_a_sweep_has_its_own_action_repeat(cli):
    said = cli("train", "dreamer", "--env", "Pendulum-v1", *TINY, "steps=5", "action_repeat=1,4", "--out", RUN).ok().err
    assert "30 agent steps, which are 120 environment steps; 32 replayed steps for each agent step" in said
    runs = [Run.open(path.parent) for path in RUN.glob("*/run.json")]
    assert {run.settings.action_repeat: run.metrics.read()[-1]["eval/length"] for run in runs} == {1: 200, 4: 50}


def test_offline_run_is_fine_tuned_without_its_penalty(cli):
    cli("train", *tiny("dreamer", discrete=True), "steps=2", "validation_fraction=0.2", "--out", RUN).ok()
    assert {"train/disagreement", "validation/model_error"} <= set(Run.open(RUN).metrics.read()[-1])
    cli("finetune", RUN, "latent_variables=5", "latent_classes=3").refused("latent_variables cannot change")
    cli("finetune", RUN, "steps=2", "warmup_env_steps=5", "--out", "tuned").ok()
    assert Run.open(Path("tuned")).settings.disagreement_weight == 0


@pytest.mark.slow
def test_report_sets_predictions_beside_what_happened(cli):
    parts = {"camera": spaces.Box(0, 255, (18, 21, 3), np.uint8), "joints": box(2)}
    seen = {name: np.array([space.sample() for _ in range(41)]) for name, space in parts.items()}
    write_minari([episode(40, observations=seen)], observation_space=spaces.Dict(parts), jpeg_encoding=False)
    cli("train", "dreamer", "--dataset", ID, *TINY, "steps=2", "random_shift=1", "--out", RUN).ok()
    predictions = read_predictions(Run.open(RUN))
    assert "trained on" in predictions.episode
    assert len(predictions.series["observation 1"].predicted) == 30
    (frames,) = predictions.frames.values()
    assert torch.tensor(frames.predicted).shape == torch.tensor(frames.real).shape == (8, 18, 21)
    cli("report", RUN, "--out", "report.html").ok()
    assert Path("report.html").read_text().count("Predicted and real steps of dreamer") == 1

    (RUN / "predictions.json").write_text(json.dumps({"format_version": 2}))
    assert "Upgrade" in cli("report", RUN, "--out", "report.html").ok().err
