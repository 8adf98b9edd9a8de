"""Errors on held-out episodes, beside the same errors on episodes that are trained on."""

import torch
from torch import Tensor

from offline_rl._algorithms.base import CriticAlgorithm
from offline_rl._training.learner import Learner

MOST_ROWS = 2048
ROWS_AT_ONCE = 256


def action_errors(ours: Tensor, logged: Tensor) -> Tensor:
    """For each row, the mean squared distance in half-ranges; or 1 where a discrete choice differs."""
    return (ours - logged).square().mean(dim=-1) if ours.is_floating_point() else (ours != logged).float()


def evenly(count: int, most: int) -> Tensor:
    return torch.arange(min(count, most)) * count // min(count, most)


@torch.no_grad()
def validation_errors(learner: Learner) -> dict[str, float]:
    """On the same rows and noise every time, and with no effect on training's random streams."""
    data, held_out, algorithm, found = learner.data, learner.held_out, learner.algorithm, {}
    if data is None or held_out is None:
        return {}
    splits = {
        "train": data.rows_at(evenly(data.count, MOST_ROWS)),
        "validation": held_out[evenly(len(held_out), MOST_ROWS)],
    }
    for split, rows in splits.items():
        noise, actions, values = torch.Generator(learner.device).manual_seed(0), [], []
        for batch in map(data.batch, rows.split(ROWS_AT_ONCE)):
            actions.append(action_errors(algorithm.actor.act(batch.observation), batch.action))
            if isinstance(algorithm, CriticAlgorithm):
                target = algorithm.td_target(batch, algorithm.draw_noise(batch, noise))
                values.append((algorithm.critics(batch.observation, batch.action) - target).square().mean(dim=0))
        found[f"{split}/action_error"] = torch.cat(actions).mean().item()
        if values:
            found[f"{split}/td_error"] = torch.cat(values).mean().item()
    return found
