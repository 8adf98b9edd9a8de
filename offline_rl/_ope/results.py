"""The results of off-policy evaluation, their order, and the file in which a run keeps them. It needs no torch."""

import dataclasses
import json
import math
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
CANNOT_TELL = "cannot tell"
WORSE = "worse"
BREAKS_LIMIT = "breaks a limit"


@dataclasses.dataclass(frozen=True)
class Interval:
    """A figure with its 95% interval. An end is None where the log sets no bound."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def between(cls, value: float, low: float, high: float) -> "Interval":
        return cls(value, low if math.isfinite(low) else None, high if math.isfinite(high) else None)

    @classmethod
    def around(cls, value: float, margin: float) -> "Interval":
        return cls.between(value, value - margin, value + margin)

    @property
    def ends(self) -> tuple[float, float]:
        """Infinite where there is no bound."""
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high


@dataclasses.dataclass(frozen=True)
class ImportanceEstimate:
    """A policy's return, from the logged episodes that agree with it. Under 30 effective episodes there is none."""

    importance_sampling: Interval | None
    doubly_robust: Interval | None
    effective_sample_size: float
    """The least at any step."""
    propensities: Literal["logged", "fitted"]


@dataclasses.dataclass(frozen=True)
class BehaviourEstimate:
    """What the policy that made the log really earned in an episode."""

    real: Interval
    episodes: int | None = None
    horizon: int | None = None
    """The most steps that a policy is followed for."""


@dataclasses.dataclass(frozen=True)
class MeasureEstimate:
    """A measure's mean over the steps, for a policy and for the logging policy."""

    name: str
    formula: str
    value: Interval | None
    """None if there are no rollouts."""
    logged: Interval
    limits: tuple[str, ...] = ()
    """Those that the policy is held to."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyEstimate:
    """All that a log says of one policy. Returns are undiscounted, for an episode, and in the reward's own units."""

    verdict: str
    """`better` or `worse` than the logging policy, `cannot tell`, or `breaks a limit`."""
    reason: str
    gain: Interval | None
    """Its return less the logging policy's. None if no estimator applies."""
    expected_return: Interval | None
    pessimistic_return: float | None = None
    """The model's return if each rollout went as badly as the log allows, once it has left the log."""
    warnings: tuple[str, ...] = ()
    """Why the interval is wide, or has no end."""
    leaving_share: float | None = None
    """The share of its rollouts that leave the states and actions that the log covers."""
    unsupported_share: float | None = None
    """The share of its steps with an action that the logging policy would hardly take."""
    reweighted: ImportanceEstimate | None = None
    measures: tuple[MeasureEstimate, ...] = ()
    step: int | None = None
    """The update at which a run kept it."""
    dataset: str = dataclasses.field(repr=False)
    logger: BehaviourEstimate = dataclasses.field(repr=False)
    notes: tuple[str, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankedPolicy(PolicyEstimate):
    """A policy's estimate, with its place in the ranking. `run` is None for a file or a function."""

    name: str
    rank: int
    run: Path | None


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The policies that one dataset judged, by verdict and then by gain, beside the policy that made the log."""

    dataset: str
    verdict: str
    """The conclusion, in a sentence or two."""
    policies: tuple[RankedPolicy, ...]
    logger: BehaviourEstimate
    notes: tuple[str, ...]


def ranking_key(estimate: PolicyEstimate) -> tuple[int, float]:
    return (BETTER, CANNOT_TELL, WORSE, BREAKS_LIMIT).index(
        estimate.verdict
    ), -estimate.gain.value if estimate.gain else math.inf


def gain_text(gain: Interval | None) -> str:
    def signed(value: float) -> str:
        return ("+" if value > 0 else "") + amount(value)

    if not gain:
        return ""
    if gain.low is None and gain.high is None:
        return f"{signed(gain.value)} [no bounds]"
    low, high = ("no bound" if end is None else signed(end) for end in (gain.low, gain.high))
    return f"{signed(gain.value)} [{low}, {high}]"


def measure_text(value: Interval | None) -> str:
    if not value:
        return ""
    ends = "no bounds" if value.low is None or value.high is None else f"{value.low:.4g}, {value.high:.4g}"
    return f"{value.value:.4g} [{ends}]"


def measure_rows(ranked: Sequence[tuple[str, PolicyEstimate]]) -> list[list[str]]:
    """A header, the logging policy, and each policy with its limits. Empty if the dataset has no measures."""
    measures = ranked[0][1].measures
    if not measures:
        return []
    rows = [["Mean a step [95%]", *(measure.name for measure in measures), "Limits"]]
    rows.append(["The logging policy", *(measure_text(measure.logged) for measure in measures), ""])
    for name, estimate in ranked:
        values = {(measure.name, measure.formula): measure.value for measure in estimate.measures}
        texts = [measure_text(values.get((measure.name, measure.formula))) for measure in measures]
        rows.append([name, *texts, "; ".join(limit for measure in estimate.measures for limit in measure.limits)])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def conclusion(ranked: Sequence[tuple[str, PolicyEstimate]]) -> str:
    """From each policy's name and estimate, best first."""
    name, best = ranked[0]
    if best.verdict != BETTER:
        return "No policy is shown to be better than the logging policy."
    text = f"{name} is better than the logging policy, by {gain_text(best.gain)} an episode."
    others = sum(estimate.verdict == BETTER for _, estimate in ranked[1:])
    return f"{text} So {'is' if others == 1 else 'are'} {others} more of the {len(ranked)}." if others else text


class DamagedEstimates(OfflineRLError):
    pass


def read_estimates(run: Run) -> list[PolicyEstimate]:
    path = run.path / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        check_format_version(path, version, FORMAT_VERSION)
        records = content["estimates"]
        if version != FORMAT_VERSION:
            records = [_upgraded(record) | {"dataset": run.record.dataset.dataset_id} for record in records]
        return TypeAdapter(list[PolicyEstimate]).validate_python(records)
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedEstimates(f"{path} is damaged. Make it again with `offline-rl eval --offline`.") from None


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 keep their figures and verdicts, but not their intervals."""
    notes = ["Release 0.1.0 made these estimates, with intervals that were too narrow. Run `eval --offline` again."]
    if old.get("expected_return"):
        value = old["expected_return"]["value"]
        logged = old["logger"]["real"]["value"]
    else:
        value = old["estimate"]
        logged = old["logged_return"]
        notes.append(f"The returns are discounted by {old['discount']}.")
    return {
        "verdict": old.get("verdict") or CANNOT_TELL,
        "reason": old.get("reason") or "; ".join(old["warnings"]) or "it was given no verdict",
        "gain": {"value": value - logged},
        "expected_return": {"value": value},
        "warnings": old["warnings"],
        "step": old["step"],
        "logger": {"real": {"value": logged}},
        "notes": notes,
    }


def latest_verdict(run: Run, step: int) -> dict[str, Any] | None:
    """Of the policy that was kept at this update, for an export's card."""
    estimates = [estimate for estimate in read_estimates(run) if estimate.step == step]
    keys = "verdict", "reason", "warnings", "gain", "measures", "dataset", "notes"
    return {key: dataclasses.asdict(estimates[-1])[key] for key in keys} if estimates else None


def save_estimate(run: Run, new: PolicyEstimate) -> None:
    """It replaces the estimate of that policy from that dataset."""
    try:
        kept = [old for old in read_estimates(run) if (old.step, old.dataset) != (new.step, new.dataset)]
    except DamagedEstimates:
        kept = []
    records = [dataclasses.asdict(one) for one in sorted([*kept, new], key=lambda estimate: estimate.step or 0)]
    try:
        write_json(run.path / FILE_NAME, {"format_version": FORMAT_VERSION, "estimates": records})
    except OSError as error:
        warn(f"Cannot keep the estimates in {run.path} ({error.strerror}), so a report will not show them.")
