"""The pass over a dataset in which an algorithm gives its steps other rewards and weights."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offline_rl._core.batch import BatchSpec, Rows, as_tensordict
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Stream
from offline_rl._core.tensor_files import load_tensors, save_tensors
from offline_rl._envs.agents import evaluation_mode
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._schema.manifest import Manifest, Spread
from offline_rl.algorithms.base import Algorithm

FORMAT_VERSION = 1
_SPEC = BatchSpec(fields=("next", "return_score", "episode_return_to_go", "step_count"))


@dataclasses.dataclass(frozen=True)
class Labels:
    """A reward and a weight for each row of a store, and the returns that the rewards add up to."""

    reward: Tensor
    weight: Tensor
    returns: Spread

    def save(self, path: Path) -> None:
        save_tensors(path, {"reward": self.reward, "weight": self.weight}, self.returns.model_dump(), FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path) -> "Labels":
        tensors, record = load_tensors(path, FORMAT_VERSION)
        del record["format_version"]
        return cls(tensors["reward"], tensors["weight"], Spread(**record))

    def manifest(self, dataset: Manifest) -> Manifest:
        return dataset.model_copy(update={"returns": self.returns})

    def transitions(self, logged: Transitions, options: BatchOptions) -> Transitions:
        rows = _kept_rows(logged, self.weight)
        weights = self.weight[rows]
        running_total = None if weights.min() == weights.max() else weights.cumsum(dim=0)
        columns = dataclasses.replace(logged.columns, reward=self.reward)
        return Transitions(columns, logged.scalers, options, rows, running_total)


def _kept_rows(logged: Transitions, weight: Tensor) -> Tensor:
    rows = logged.rows_at(torch.arange(logged.count))
    return rows[weight[rows] > 0]


@torch.no_grad()
def relabel(algorithm: Algorithm, logged: Transitions, seed: int) -> Labels:
    """Held-out episodes get labels too, so that their errors can be compared."""
    device = algorithm.updates.device
    plain = logged.with_options(BatchOptions(discount=1, spec=_SPEC))
    stream = Stream(seed, device)
    lengths = logged.columns.bounds.diff()
    labels = {"reward": logged.columns.reward.to(torch.float64, copy=True)}
    labels["weight"] = torch.ones_like(labels["reward"])
    with evaluation_mode(algorithm), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for number, rows in enumerate(torch.arange(len(labels["reward"])).split(lengths.tolist())):
            episode = as_tensordict({name: values.to(device) for name, values in _episode(plain, rows).items()})
            algorithm.random = stream.at(number)
            entries = algorithm.relabel_episode(episode)
            if not isinstance(entries, dict) or entries.keys() - labels.keys():
                raise OfflineRLError('`relabel_episode` must return a dict, with the keys "reward", "weight" or both.')
            for name, values in entries.items():
                labels[name][rows] = _checked(name, values, len(rows))

    kept = _kept_rows(logged, labels["weight"])
    if not len(kept):
        raise OfflineRLError("`relabel_episode` gives every step the weight 0. Keep some to train on.")
    returns = torch.segment_reduce(labels["reward"], "sum", lengths=lengths)
    trained_on = returns[logged.columns.chains(kept).unique()]
    return Labels(labels["reward"], labels["weight"], Spread.of(trained_on.numpy()))


def _episode(plain: Transitions, rows: Tensor) -> Rows:
    episode = plain.batch(rows)
    scaler = plain.scalers.observations
    if scaler.size:
        episode["logged_observation"] = scaler.flatten(plain.columns.observation(rows, 1))
        episode["next.logged_observation"] = scaler.flatten(plain.columns.next_observation(rows, 1))
    return episode


def _checked(name: str, given: Any, steps: int) -> Tensor:
    values = torch.as_tensor(given, dtype=torch.float64).cpu()
    if values.shape not in ((), (1,), (steps,), (steps, 1)):
        raise OfflineRLError(
            f"`relabel_episode` gives a {name} of shape {list(values.shape)} for {steps:,} steps. Give one number, or "
            "one for each step."
        )
    if not values.isfinite().all() or (name == "weight" and values.min() < 0):
        raise OfflineRLError(f"`relabel_episode` gives a {name} that is not finite, or a weight below 0. Replace it.")
    return values.reshape(-1)
