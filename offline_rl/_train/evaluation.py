"""What a run measures of itself while it trains: returns, errors on held-out episodes, and its model's predictions."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from offline_rl._core.batch import BatchSpec, Rows, as_tensordict
from offline_rl._core.console import amount, warn
from offline_rl._core.random import Stream
from offline_rl._envs.agents import PolicyAgent, evaluation_mode, stacked
from offline_rl._envs.evaluator import Evaluation, Evaluator
from offline_rl._envs.make import NoEnvironment, make_environment
from offline_rl._envs.rollout import Rollout
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.online_buffer import OnlineBuffer
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._runs.predictions import Frames, Predictions, Series, write_predictions
from offline_rl._runs.rows import Row
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import CriticSettings, Settings
from offline_rl._train.learner import Learner
from offline_rl._train.lent_environment import is_lent
from offline_rl._train.online import as_step
from offline_rl.algorithms import Algorithm

MOST_VALIDATION_STEPS = 2048
STEPS_AT_ONCE = 256
STEPS_SHOWN = 30
FRAMES_SHOWN = 8
MOST_STEPS_PLAYED = 1000
"""Rewards after these hardly count in a discounted return."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """All that an evaluation needs of a run."""

    settings: Settings
    dataset: Manifest
    algorithm: Algorithm
    policy: PolicyModule
    options: BatchOptions

    @classmethod
    def of(cls, learner: Learner) -> "Subject":
        return cls(learner.settings, learner.run.record.dataset, learner.algorithm, learner.policy, learner.options)


@contextlib.contextmanager
def _evaluator(subject: Subject) -> Iterator[Evaluator]:
    """There is only one of an environment that the user lent, so its episodes are played in turn."""
    dataset = subject.dataset
    with make_environment(dataset) if is_lent(dataset) else contextlib.nullcontext() as lent:
        yield Evaluator(dataset, subject.settings.eval_episodes, subject.settings.eval_seed, lent)


def can_evaluate(learner: Learner) -> bool:
    if not learner.settings.eval_episodes:
        return False
    try:
        with _evaluator(Subject.of(learner)) as evaluator:
            evaluator.check(learner.policy)
    except NoEnvironment as error:
        warn(f"{error} Training goes on without evaluation.")
        return False
    return True


@torch.no_grad()
def evaluate(subject: Subject, check_stop: Callable[[], None]) -> Row:
    settings = subject.settings.group(CriticSettings)
    dataset = subject.dataset
    with evaluation_mode(subject.algorithm), _evaluator(subject) as evaluator:
        result = evaluator.run(subject.policy, on_step=check_stop)
        predicted = _predicted_value(subject, result)
    scores = {"eval/return": float(result.returns.mean()), "eval/return_std": float(result.returns.std())}
    scores["eval/length"] = result.mean_length
    if result.success_rate is not None:
        scores["eval/success_rate"] = result.success_rate

    # Both are in the environment's units, plus `reward_shift`. What `reward_zero` took from the critics is given back.
    scale = subject.options.reward_scale
    earned = result.discounted_return(settings.discount, settings.reward_shift / scale)
    if predicted is not None:
        taken = earned - result.discounted_return(settings.discount, subject.options.reward_shift / scale)
        scores["eval/predicted_q"] = predicted.mean().item() / scale + taken
    scores["eval/discounted_return"] = earned
    if dataset.reference:
        scores["eval/normalized_score"] = dataset.reference.score(scores["eval/return"])
    return scores


def _predicted_value(subject: Subject, result: Evaluation) -> Tensor | None:
    """Of the policy's first action in each episode."""
    policy = subject.policy
    count = len(result.episodes)
    observations = stacked(policy, [episode.first_observation for episode in result.episodes])
    starts, _ = policy.observe(observations, policy.initial_state(count))
    memory = {name: tensor.to(policy.device) for name, tensor in policy.actor.initial_state(count).items()}
    no_reward = torch.zeros(count, device=policy.device)
    actions, _ = policy.actor.step(starts, no_reward, memory, Stream(0, policy.device).at(0), False)
    subject.algorithm.random = Stream(0, policy.device).at(1)
    return subject.algorithm.predicted_value(starts, actions)


def summary(scores: Row, dataset: Manifest) -> str:
    line = f"return {amount(scores['eval/return'])} ± {amount(scores['eval/return_std'])}"
    if "eval/success_rate" in scores:
        line += f", success {scores['eval/success_rate']:.0%}"
    if dataset.reference:
        line += f", normalised {amount(scores['eval/normalized_score'])} against {dataset.reference.name}"
    return line


@torch.no_grad()
def validation_errors(learner: Learner) -> Row:
    """On held-out episodes and on those trained on, with the same rows and noise every time."""
    data = learner.data
    if data is None or learner.held_out is None:
        return {}
    steps_a_row = learner.options.spec.length
    most = math.ceil(MOST_VALIDATION_STEPS / steps_a_row)
    splits = {
        "train": data.rows_at(_spread_evenly(data.count, most)),
        "validation": learner.held_out[_spread_evenly(len(learner.held_out), most)],
    }
    errors = Row()
    for split, rows in splits.items():
        parts = []
        for number, block in enumerate(rows.split(math.ceil(STEPS_AT_ONCE / steps_a_row))):
            batch = as_tensordict(learner.on_device(data.batch(block)))
            learner.algorithm.random = Stream(0, learner.device).at(number)
            with evaluation_mode(learner.algorithm):
                parts.append(learner.algorithm.validation_errors(batch, learner.algorithm.random))
        errors |= {f"{split}/{name}": torch.cat([part[name] for part in parts]).mean().item() for name in parts[0]}
    return errors


def _spread_evenly(count: int, most: int) -> Tensor:
    return torch.arange(min(count, most)) * count // min(count, most)


@torch.no_grad()
def save_model_predictions(learner: Learner, can_play: bool, check_stop: Callable[[], None]) -> None:
    """Set what the algorithm's model, if it has one, predicts of one episode beside what happened."""
    algorithm = learner.algorithm
    if type(algorithm).predictions_for_report is Algorithm.predictions_for_report:
        return
    with evaluation_mode(algorithm):
        rows, which = _episode(learner, can_play, check_stop)
        algorithm.random = Stream(0, learner.device).at(0)
        pairs = algorithm.predictions_for_report(as_tensordict(learner.on_device(rows)), algorithm.random)
    series = {name: _series(*pair) for name, pair in pairs.items() if pair[1].dim() == 1}
    frames = {name: _frames(*pair) for name, pair in pairs.items() if pair[1].dim() > 1}
    write_predictions(learner.run, Predictions(step=learner.step, episode=which, series=series, frames=frames))


def _episode(learner: Learner, can_play: bool, check_stop: Callable[[], None]) -> tuple[Rows, str]:
    """One that the model has not trained on, where there is any."""
    data = learner.explorer.buffer if learner.explorer else learner.data
    assert data
    first = data.rows_at(torch.tensor([0]))
    which = "an episode that it trained on"
    if can_play:
        data = _played(learner, check_stop)
        first = torch.tensor([0])
        which = "an episode that it had never seen"
    elif learner.data and learner.held_out is not None:
        data = learner.data
        first = learner.held_out[:1]
        which = "a held-out episode"
    steps = torch.arange(int(first), int(data.columns.last_rows(first)) + 1)[:MOST_STEPS_PLAYED]
    plain = dataclasses.replace(data.options, n_step=1, longest_n_step=1, spec=BatchSpec())
    returns = plain.scaled(data.columns.take(data.columns.reward, steps)).tolist()
    for step in reversed(range(len(returns) - 1)):
        returns[step] += plain.discount * returns[step + 1]
    rows = data.with_options(plain).batch(steps[:STEPS_SHOWN])
    return rows | {"return_to_go": torch.tensor(returns[:STEPS_SHOWN])[:, None]}, which


def _played(learner: Learner, check_stop: Callable[[], None]) -> Transitions:
    buffer = OnlineBuffer(learner.scalers, learner.options, MOST_STEPS_PLAYED, learner.run.experience_path)
    with make_environment(learner.run.record.dataset, recording=True) as environment:
        rollout = Rollout([environment], PolicyAgent(learner.policy), [learner.settings.eval_seed])
        while rollout.running and buffer.rows < MOST_STEPS_PLAYED:
            check_stop()
            buffer.remember(as_step(rollout.step()[0], learner.policy))
    return buffer


def _series(predicted: Tensor, real: Tensor) -> Series:
    def finite(values: Tensor) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in values.tolist()]

    return Series(predicted=finite(predicted), real=finite(real))


def _frames(predicted: Tensor, real: Tensor) -> Frames:
    """Channels need not be colours, so a pixel is their mean, brightened alike on both sides."""
    steps = list(range(0, len(real), math.ceil(len(real) / FRAMES_SHOWN)))
    greys = torch.stack([predicted, real]).mean(dim=-1).cpu()
    greys = (greys[:, steps] * (255 / greys[1].max().clamp(min=1e-6))).nan_to_num().clamp(0, 255).long()
    return Frames(steps=[step + 1 for step in steps], predicted=greys[0].tolist(), real=greys[1].tolist())
