"""The results of off-policy evaluation, their ranking, and the file in which a run keeps them. It needs no torch."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from offline_rl._core.console import amount, warn
from offline_rl._core.errors import OfflineRLError, check_format_version
from offline_rl._core.files import write_json
from offline_rl._runs.run import Run

FORMAT_VERSION = 3
FILE_NAME = "estimates.json"
BETTER = "better"
WORSE = "worse"
CANNOT_TELL = "cannot tell"


@dataclasses.dataclass(frozen=True)
class Interval:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, margin: float) -> "Interval":
        return cls(value, value - margin, value + margin)

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    def overlaps(self, other: "Interval") -> bool:
        return self.low <= other.high and other.low <= self.high


@dataclasses.dataclass(frozen=True)
class ModelEstimate:
    """A policy's returns in a learned model, over the log's horizon. Only `discounted` is discounted."""

    expected: Interval
    pessimistic: float
    """The mean return if each rollout went as badly as the log allows, from the step at which it leaves the log."""
    bad_tail: float
    """The mean of the worst tenth of the rollouts."""
    discounted: float
    gain: Interval
    """`expected` less the logging policy's real return."""
    pessimistic_gain: Interval
    leaving_share: float
    """The share of rollouts that leave the states that the log covers."""
    steps_until_leaving: int | None
    """The median, among the rollouts that leave."""


@dataclasses.dataclass(frozen=True)
class ImportanceEstimate:
    """A policy's undiscounted return, from the logged episodes that agree with it."""

    importance_sampling: Interval
    doubly_robust: Interval
    effective_sample_size: float
    propensities: Literal["logged", "fitted"]


@dataclasses.dataclass(frozen=True)
class BehaviourEstimate:
    """What the estimators say of the policy that made the log. Its real return is known, so it checks them."""

    real: Interval
    discounted: float
    episodes: int
    horizon: int
    action_variety: float
    """How much its actions vary for one observation, as a share of how much random ones do."""
    simulated: ModelEstimate | None
    model_passes: bool
    prediction_error: float | None
    why_no_model: str | None
    fitted_q: Interval
    fitted_q_passes: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyEstimate:
    """All that the log says of one policy, in the reward's own units."""

    step: int
    verdict: str | None = None
    """`better` or `worse` than the logging policy, or `cannot tell`."""
    reason: str | None = None
    expected_return: Interval | None = None
    """The model's undiscounted return. Without a model it is the doubly robust one, if enough episodes support it."""
    warnings: tuple[str, ...]
    """Reasons to distrust every figure."""
    discount: float
    fitting_steps: int
    fitted_q: Interval | None
    """The discounted return by fitted Q evaluation, which cannot follow a policy with memory."""
    fitted_q_warnings: tuple[str, ...] = ()
    action_distance: float
    """From the logged actions: the root mean square in half-ranges, or the share of discrete actions that differ."""
    unsupported_share: float
    """The share of logged states where it takes an action that the logging policy hardly would."""
    simulated: ModelEstimate | None = None
    reweighted: ImportanceEstimate | None = None
    logger: BehaviourEstimate | None = dataclasses.field(default=None, repr=False)
    notes: tuple[str, ...] = dataclasses.field(repr=False)

    @property
    def horizon(self) -> int | None:
        return self.logger.horizon if self.logger else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankedPolicy(PolicyEstimate):
    """A policy's estimate, with its run and its rank. Policies whose intervals overlap share a rank."""

    rank: int
    run: Path


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The policies of one dataset, best first, beside the policy that made the log."""

    dataset: str
    discount: float
    verdict: str
    """The conclusion, in a sentence or two."""
    policies: tuple[RankedPolicy, ...]
    logger: BehaviourEstimate
    notes: tuple[str, ...]


def read_estimates(run: Run) -> list[PolicyEstimate]:
    path = run.path / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        check_format_version(path, version, FORMAT_VERSION)
        records = content["estimates"] if version == FORMAT_VERSION else map(_upgraded, content["estimates"])
        return TypeAdapter(list[PolicyEstimate]).validate_python(list(records))
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedEstimates(f"{path} is damaged. Make it again with `offline-rl eval --offline`.") from None


class DamagedEstimates(OfflineRLError):
    pass


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 kept fitted Q's figures at the top level, and its warnings among the others."""
    fitted_q = {"value": old["estimate"], "low": old["low"], "high": old["high"]}
    warnings = [text for text in old["warnings"] if text not in old.get("fitted_q_warnings", ())]
    notes = old["notes"]
    if not old.get("logger"):
        notes = [f"The logged policy's real discounted return is {amount(old['logged_return'])}.", *notes]
    return old | {"fitted_q": fitted_q, "warnings": warnings, "notes": notes}


def save_estimate(run: Run, new: PolicyEstimate) -> None:
    try:
        kept = [old for old in read_estimates(run) if (old.step, old.discount) != (new.step, new.discount)]
    except DamagedEstimates:
        kept = []
    records = [dataclasses.asdict(estimate) for estimate in sorted([*kept, new], key=lambda estimate: estimate.step)]
    try:
        write_json(run.path / FILE_NAME, {"format_version": FORMAT_VERSION, "estimates": records})
    except OSError as error:
        warn(f"Cannot keep the estimates in {run.path} ({error.strerror}), so a report will not show them.")


def ranked_by(estimates: Sequence[PolicyEstimate]) -> list[Interval]:
    """The return over the real horizon if every policy has one, and otherwise the discounted one."""
    returns = [estimate.expected_return for estimate in estimates if estimate.expected_return]
    if len(returns) == len(estimates):
        return returns
    return [estimate.fitted_q for estimate in estimates if estimate.fitted_q]


def rank_of(interval: Interval, among: Sequence[Interval]) -> int:
    """Only an interval that lies wholly above another counts as better, so ranks are often shared."""
    return 1 + sum(other.low > interval.high for other in among)


def conclusion(estimates: Sequence[PolicyEstimate]) -> str:
    sentences = []
    if any(estimate.verdict for estimate in estimates):
        better = sum(estimate.verdict == BETTER for estimate in estimates)
        verb = "is" if better == 1 else "are"
        subject = f"{better} of {len(estimates)} policies {verb}" if better else "No policy is"
        sentences.append(f"{subject} shown to be better than the logging policy.")
    intervals = ranked_by(estimates)
    tied = sum(rank_of(interval, intervals) == 1 for interval in intervals)
    if tied > 1:
        sentences.append(f"Rank 1 is shared by {tied} policies: their intervals overlap, so they cannot be told apart.")
    elif len(estimates) > 1:
        sentences.append("The first is ahead of the others by more than their intervals.")
    return " ".join(sentences)
