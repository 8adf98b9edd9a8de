"""A run's off-policy estimates, kept in its folder for the report, and their ranking."""

import json
from collections.abc import Sequence
from typing import Literal

from offline_rl._core.console import warn
from offline_rl._core.errors import too_new
from offline_rl._core.files import write_json
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Record

FORMAT_VERSION = 2
FILE_NAME = "estimates.json"
BETTER, WORSE, CANNOT_TELL = "better", "worse", "cannot tell"


class Interval(Record):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, margin: float) -> "Interval":
        return cls(value=value, low=value - margin, high=value + margin)

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    def overlaps(self, other: "Interval") -> bool:
        return self.low <= other.high and other.low <= self.high


class Simulated(Record):
    """Returns in a learned model, over the log's horizon. Only `discounted` is discounted."""

    expected: Interval
    pessimistic: float
    """If every rollout went as badly as the log allows from the step at which it leaves the log's states."""
    bad_tail: float
    """The mean of the worst tenth of the rollouts."""
    discounted: float
    gain: Interval
    """Over the logging policy's real return, as is the next."""
    pessimistic_gain: Interval
    leaving_share: float
    steps_until_leaving: int | None
    """The median, among the rollouts that leave."""


class Reweighted(Record):
    """The undiscounted return, from the logged episodes that agree with the policy."""

    importance_sampling: Interval
    doubly_robust: Interval
    effective_sample_size: float
    propensities: Literal["logged", "fitted"]


class Logger(Record):
    """The policy that made the log. Its return is known, and so checks each estimator."""

    real: Interval
    discounted: float
    episodes: int
    horizon: int
    action_variety: float
    """How much its actions vary, given the observation, beside random ones."""
    simulated: Simulated | None
    model_passes: bool
    prediction_error: float | None
    why_no_model: str | None
    fitted_q: Interval
    fitted_q_passes: bool


class Estimate(Record):
    """All that is known of one policy, in the reward's own units. Format 1 has only what has no default here."""

    step: int
    discount: float
    fitting_steps: int
    estimate: float
    """The discounted return by fitted Q evaluation; for a policy with memory, by the model."""
    low: float
    high: float
    logged_return: float
    """The logged episodes' real discounted return."""
    action_distance: float
    """Root mean square, in half-ranges; for discrete actions, the share that differ."""
    unsupported_share: float
    """Of logged states, those where the policy takes an action that the logging policy hardly would."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    """Of the dataset, and so the same for each of its policies."""
    expected_return: Interval | None = None
    """Undiscounted: the model's, or without one the doubly robust estimate if enough episodes stand behind it."""
    simulated: Simulated | None = None
    reweighted: Reweighted | None = None
    fitted_q_warnings: tuple[str, ...] = ()
    """Those of the warnings that concern `estimate` alone."""
    verdict: str | None = None
    reason: str | None = None
    logger: Logger | None = None

    @property
    def horizon(self) -> int | None:
        return self.logger.horizon if self.logger else None


class _File(Record):
    format_version: int = FORMAT_VERSION
    estimates: list[Estimate]


def read_estimates(run: Run) -> list[Estimate]:
    path = run.path / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise too_new(path, content["format_version"], FORMAT_VERSION)
        return _File.model_validate(content).estimates
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        warn(f"{path} is damaged. Make it again with `offline-rl eval --offline`.")
        return []


def save_estimate(run: Run, new: Estimate) -> None:
    others = [old for old in read_estimates(run) if (old.step, old.discount) != (new.step, new.discount)]
    try:
        write_json(run.path / FILE_NAME, _File(estimates=sorted([*others, new], key=lambda e: e.step)).model_dump())
    except OSError as error:
        warn(f"Cannot keep the estimates in {run.path} ({error.strerror}), so a report will not show them.")


def ranked_by(among: Sequence[Estimate]) -> list[Interval]:
    """The return over the real horizon if every policy has one, and otherwise the discounted one."""
    returns = [one.expected_return for one in among if one.expected_return]
    if len(returns) == len(among):
        return returns
    return [Interval(value=one.estimate, low=one.low, high=one.high) for one in among]


def rank_of(one: Interval, among: Sequence[Interval]) -> int:
    """Only an interval that lies wholly above another counts as better, so ranks are often shared."""
    return 1 + sum(other.low > one.high for other in among)


def conclusion(among: Sequence[Estimate]) -> str:
    sentences, intervals = [], ranked_by(among)
    if any(one.verdict for one in among):
        count = sum(one.verdict == BETTER for one in among)
        shown = f"{count} of {len(among)} policies {'is' if count == 1 else 'are'}" if count else "No policy is"
        sentences.append(f"{shown} shown to be better than the logging policy.")
    if (tied := sum(rank_of(one, intervals) == 1 for one in intervals)) > 1:
        sentences.append(
            f"Rank 1 is shared by {tied} policies: their intervals overlap, so this cannot tell them apart."
        )
    elif len(among) > 1:
        sentences.append("The first is ahead of the others by more than their intervals.")
    return " ".join(sentences)
