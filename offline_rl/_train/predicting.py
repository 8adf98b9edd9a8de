"""At a run's end, setting what its model predicts of one episode beside what happened."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from offline_rl._core.batch import BatchSpec, Rows, as_tensordict
from offline_rl._core.random import Stream
from offline_rl._envs.agents import PolicyAgent, evaluation_mode
from offline_rl._envs.evaluation import Evaluator
from offline_rl._envs.make import make_environment
from offline_rl._envs.rollout import Rollout
from offline_rl._replay.experience import Experience
from offline_rl._replay.transitions import Transitions
from offline_rl._runs.predictions import Frames, Predictions, Series, write_predictions
from offline_rl._train.learner import Learner
from offline_rl._train.online import as_step
from offline_rl.algorithms import Algorithm

STEPS_SHOWN, FRAMES_SHOWN = 30, 8
MOST_STEPS_PLAYED = 1000
"""Rewards after these hardly count in a discounted return."""


def save_model_predictions(learner: Learner, evaluator: Evaluator | None, on_env_step: Callable[[], None]) -> None:
    algorithm = learner.algorithm
    if type(algorithm).predictions_for_report is Algorithm.predictions_for_report:
        return
    with torch.no_grad(), evaluation_mode(algorithm):
        rows, which = _episode(learner, evaluator, on_env_step)
        episode = as_tensordict({name: values.to(learner.device) for name, values in rows.items()})
        found = algorithm.predictions_for_report(episode, Stream(0, learner.device).at(0))
    series = {name: _series(*pair) for name, pair in found.items() if pair[1].dim() == 1}
    frames = {name: _frames(*pair) for name, pair in found.items() if pair[1].dim() > 1}
    write_predictions(learner.run, Predictions(step=learner.step, episode=which, series=series, frames=frames))


def _episode(learner: Learner, evaluator: Evaluator | None, on_env_step: Callable[[], None]) -> tuple[Rows, str]:
    """One that the model has not trained on, where there is any."""
    first, data = torch.zeros(1, dtype=torch.int64), learner.data
    if evaluator:
        data, which = _played(learner, evaluator.seeds[0], on_env_step), "an episode that it had never seen"
    elif data and learner.held_out is not None:
        first, which = learner.held_out[:1], "a held-out episode"
    else:
        data = learner.explorer.experience if learner.explorer else data
        assert data
        first, which = data.rows_at(first), "an episode that it trained on"
    steps = torch.arange(int(first), int(data.columns.last_rows(first)) + 1)[:MOST_STEPS_PLAYED]
    plain = dataclasses.replace(data.options, n_step=1, longest_n_step=1, spec=BatchSpec())
    returns = plain.scaled(data.columns.take(data.columns.reward, steps)).tolist()
    for step in reversed(range(len(returns) - 1)):
        returns[step] += plain.discount * returns[step + 1]
    rows = data.with_options(plain).batch(steps[:STEPS_SHOWN])
    return rows | {"return_to_go": torch.tensor(returns[:STEPS_SHOWN])[:, None]}, which


def _played(learner: Learner, seed: int, on_env_step: Callable[[], None]) -> Transitions:
    policy, scalers = learner.policy, learner.scalers
    experience = Experience(scalers, learner.options, MOST_STEPS_PLAYED, learner.run.experience_path)
    with make_environment(learner.run.record.dataset, recording=True) as environment:
        rollout = Rollout([environment], PolicyAgent(policy), [seed])
        while rollout.running and experience.rows < MOST_STEPS_PLAYED:
            on_env_step()
            experience.remember(as_step(rollout.step()[0], policy))
    return experience


def _series(predicted: Tensor, real: Tensor) -> Series:
    ours, theirs = ([value if math.isfinite(value) else None for value in one.tolist()] for one in (predicted, real))
    return Series(predicted=ours, real=theirs)


def _frames(predicted: Tensor, real: Tensor) -> Frames:
    """Channels need not be colours, so a pixel is their mean, brightened alike on both sides."""
    steps, greys = list(range(0, len(real), -(-len(real) // FRAMES_SHOWN))), torch.stack([predicted, real]).mean(dim=-1)
    ours, theirs = (greys[:, steps] * (255 / greys[1].max().clamp(min=1e-6))).nan_to_num().clamp(0, 255).long().tolist()
    return Frames(steps=[step + 1 for step in steps], predicted=ours, real=theirs)
