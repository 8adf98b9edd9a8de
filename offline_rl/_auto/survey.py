"""What a dataset is like, as far as that decides how to train on it. It reads a sample, and needs no torch."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from offline_rl._schema.spaces import SpaceField, choices_of, is_discrete, numeric
from offline_rl._store.store import STEPS, Store, column_names

ROWS = 6000
FEATURES = 128
MOST_INPUTS = 256
MOST_IMAGE_ROWS = 1000
MOST_REWARDS = 2**22
MOST_CODES = 64
# With a weak ridge alone, a few rows of a rarely active feature can outweigh all that the regression explains.
RIDGES = (0.01, 3, 100)


@dataclasses.dataclass(frozen=True)
class Survey:
    transitions: int
    episodes: int
    inputs: int
    """How many numbers an observation and an action hold together."""
    action_size: int
    discrete: bool
    has_images: bool
    has_environment: bool
    predictability: float
    """The share of the actions' variance that follows from the observation."""
    action_variety: float
    """The standard deviation of the rest, over that of uniformly random actions."""
    return_spread: float
    """The standard deviation of the episodes' returns, over their mean size. Both count from `reward_zero`."""
    shortfall: float
    """How far the return of a good episode, at the third quartile, lies below the best, as a share of their size."""
    persistence: float
    """How well an episode's first half predicts its second half's reward. Skill lasts, and luck does not."""
    start_share: float
    """The share of the returns' variance that follows from an episode's first observation."""
    reward_zero: float
    """The reward that counts as nothing. It is 0 wherever that matters to the task."""
    length: float
    """That of the episode in which the median step lies."""
    terminated_share: float
    usual_reward_share: float
    """The share of steps that earn the commonest reward."""
    returns: np.ndarray = dataclasses.field(repr=False)
    """Of every episode, with `all_lengths`. They are per step, unless episodes can terminate early."""
    all_lengths: np.ndarray = dataclasses.field(repr=False)
    rewards: np.ndarray = dataclasses.field(repr=False)
    """Less `reward_zero`, of the first episodes, with their `lengths`."""
    lengths: np.ndarray = dataclasses.field(repr=False)

    @property
    def coverage(self) -> float:
        """1 if actions are uniform whatever the state, and near 0 if they follow from it or hardly vary."""
        return min(self.action_variety**2, 1) * (1 - self.predictability)

    def value_size(self, discount: float) -> float:
        """The root mean square of the discounted returns to go."""
        ends = self.lengths.cumsum()
        remaining = ends.repeat(self.lengths) - 1 - np.arange(ends[-1])
        values = self.rewards.copy()
        for reach in (2**power for power in range(math.ceil(math.log2(self.lengths.max())))):
            values[:-reach] += discount**reach * values[reach:] * (remaining[:-reach] >= reach)
        return float(np.sqrt(np.mean(values**2)))


_surveys: dict[tuple[str, bool], Survey] = {}


def survey_of(store: Store) -> Survey:
    key = store.manifest.fingerprint, store.manifest.names_environment
    if key not in _surveys:
        _surveys.clear()
        _surveys[key] = _measured(store)
    return _surveys[key]


def _measured(store: Store) -> Survey:
    dataset = store.manifest
    random = np.random.default_rng(0)
    fields = numeric(dataset.observations)
    has_images = any(field.kind == "image" for field in fields)
    count = MOST_IMAGE_ROWS if has_images else ROWS
    lengths, steps, terminated = (store.array(f"episodes/{name}") for name in ("length", "steps", "terminated"))

    rows = random.choice(dataset.transitions, min(count, dataset.transitions), replace=False)
    actions, uniform_variance = _actions(store, rows)
    left, total = _unexplained(_observations(store, fields, rows), actions, random)

    ordered = np.sort(lengths)
    first_lengths = np.diff(np.unique(np.append(0, lengths.cumsum()).clip(max=MOST_REWARDS)))
    rewards = store.rewards()[: int(first_lengths.sum())].astype(float)
    ends_early = np.any(steps[terminated] < steps.max())
    zero = 0.0 if ends_early else _reward_zero(rewards)
    returns = store.array("episodes/return") - zero * steps
    comparable = returns if ends_early else returns / steps
    episodes = random.choice(len(lengths), min(count, len(lengths)), replace=False)
    starts = _observations(store, fields, (lengths.cumsum() - lengths)[episodes])
    return Survey(
        transitions=dataset.transitions,
        episodes=dataset.episodes,
        inputs=sum(field.flat_size for field in (*fields, *dataset.actions)),
        action_size=sum(field.flat_size for field in dataset.actions),
        discrete=is_discrete(dataset.actions),
        has_images=has_images,
        has_environment=dataset.names_environment,
        predictability=1 - left / total if total else 1,
        action_variety=math.sqrt(left / uniform_variance) if uniform_variance else 0,
        return_spread=float(returns.std() / (np.abs(returns).mean() or 1)),
        shortfall=_shortfall(comparable, lengths),
        persistence=1.0 if ends_early else _persistence(rewards, first_lengths),
        start_share=_start_share(starts, comparable[episodes], random),
        reward_zero=zero,
        length=float(ordered[ordered.cumsum().searchsorted(ordered.sum() / 2)]),
        terminated_share=float(terminated.mean()),
        usual_reward_share=float(np.unique(rewards, return_counts=True)[1].max() / len(rewards)),
        returns=comparable,
        all_lengths=np.array(lengths),
        rewards=rewards - zero,
        lengths=first_lengths,
    )


def _shortfall(returns: np.ndarray, lengths: np.ndarray) -> float:
    good, best = np.quantile(returns, [0.75, 0.99], weights=lengths, method="inverted_cdf")
    size = max(abs(good), abs(best))
    return float(min((best - good) / size, 1)) if size else 0.0


def _start_share(starts: np.ndarray, returns: np.ndarray, random: np.random.Generator) -> float:
    """In all episodes or in their better half, where weak policies cannot hide it, whichever is more."""
    groups = (slice(None), returns >= np.median(returns))
    variances = [_unexplained(starts[group], returns[group, None], random) for group in groups]
    return max(1 - left / total if total else 0 for left, total in variances)


def _persistence(rewards: np.ndarray, lengths: np.ndarray) -> float:
    """The correlation of the halves' mean rewards over episodes, or 0 where it is negative or unknown."""
    sums = np.append(0, (rewards - rewards.mean()).cumsum())
    ends = lengths.cumsum()[lengths > 1]
    halves = lengths[lengths > 1] // 2
    first = (sums[ends - halves] - sums[ends - 2 * halves]) / halves
    second = (sums[ends] - sums[ends - halves]) / halves
    if len(halves) < 3 or min(first.std(), second.std()) <= 1e-6 * rewards.std():
        return 0.0
    return max(float(np.corrcoef(first, second)[0, 1]), 0)


def _reward_zero(rewards: np.ndarray) -> float:
    """For a log in which no episode terminates early, so that adding a constant to every reward changes no choice.

    It is the end of their range that they lie nearer to: no cost if they are costs, and no prize if prizes are rare.
    """
    mean = rewards.mean()
    return float(rewards.min() if mean - rewards.min() <= (rewards.max() - mean) * (1 + 1e-4) else rewards.max())


def _one_hot(values: np.ndarray, choices: range) -> np.ndarray:
    """Past MOST_CODES choices, several share a column."""
    return np.eye(min(len(choices), MOST_CODES))[(values - choices.start) % MOST_CODES]


def _observations(store: Store, fields: Sequence[SpaceField], rows: np.ndarray) -> np.ndarray:
    parts = [np.zeros((len(rows), 1))]
    for field, name in zip(fields, column_names(f"{STEPS}/observation", fields), strict=True):
        stride = math.ceil(field.size / MOST_INPUTS)
        values = store.array(name).reshape(-1, field.size)[:, ::stride][rows]
        parts += list(map(_one_hot, values.T, field.categories[::stride])) or [values.astype(float)]
    joined = np.hstack(parts)
    return joined[:, :: math.ceil(joined.shape[1] / (2 * MOST_INPUTS))]


def _actions(store: Store, rows: np.ndarray) -> tuple[np.ndarray, float]:
    """In half-ranges or one-hot, with the variance that uniformly random actions would have in all."""
    parts = [np.zeros((len(rows), 1))]
    variance = 0.0
    fields = [field for field in store.manifest.actions if field.kind not in ("text", "image")]
    for field, name in zip(fields, column_names(f"{STEPS}/action", fields), strict=True):
        values = store.array(name).reshape(-1, field.size)[rows, :MOST_INPUTS]
        if choices_of(field):
            codes = list(map(_one_hot, values.T, choices_of(field)))
            parts += codes
            variance += sum(1 - 1 / code.shape[1] for code in codes)
            continue
        low, high = (np.array(side[:MOST_INPUTS], dtype=float) for side in (field.low, field.high))
        low = np.where(np.isnan(low), values.min(0), low)
        high = np.where(np.isnan(high), values.max(0), high)
        parts.append(2 * (values.clip(low, high) - low) / np.where(high > low, high - low, 1))
        variance += (high > low).sum() / 3
    return np.hstack(parts), variance


def _unexplained(inputs: np.ndarray, targets: np.ndarray, random: np.random.Generator) -> tuple[float, float]:
    """The targets' variance that a ridge regression on random features leaves, and all of it.

    Each row is predicted from the others, so that few rows do not pass for predictable ones.
    """
    targets = targets - targets.mean(axis=0)
    total = float(np.sum(targets**2)) / len(targets)
    spread = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
    inputs = ((inputs - inputs.mean(axis=0)) / spread).clip(-10, 10)
    size = min(FEATURES, len(inputs) // 10)
    hidden = inputs @ random.normal(size=(inputs.shape[1], size)) / math.sqrt(inputs.shape[1])
    features = np.hstack([inputs, np.maximum(hidden + random.normal(size=size), 0), np.ones((len(inputs), 1))])
    errors = [_leave_one_out_error(features, targets, ridge) for ridge in RIDGES]
    return min(*errors, total), total


def _leave_one_out_error(features: np.ndarray, targets: np.ndarray, ridge: float) -> float:
    solved = np.linalg.solve(features.T @ features + ridge * np.eye(features.shape[1]), features.T)
    leverage = np.einsum("ij,ji->i", features, solved)
    errors = (targets - features @ (solved @ targets)) / np.maximum(1 - leverage, 1e-6)[:, None]
    return float(np.sum(errors**2)) / len(targets)
