"""A run's off-policy estimates, kept in its folder for the report, and their ranking."""

import json
from collections.abc import Sequence

from offline_rl._config.errors import too_new
from offline_rl._config.files import write_json
from offline_rl._config.manifest import Record
from offline_rl._config.messages import warn
from offline_rl._runs.folder import Run

FORMAT_VERSION = 1
FILE_NAME = "estimates.json"


class Estimate(Record):
    """One policy's discounted return from the logged first states, in the reward's own units."""

    step: int
    discount: float
    fitting_steps: int
    estimate: float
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


def rank_of(one: Estimate, among: Sequence[Estimate]) -> int:
    """Only an interval that lies wholly above another counts as better, so ranks are often shared."""
    return 1 + sum(other.low > one.high for other in among)


def verdict(among: Sequence[Estimate]) -> str:
    if len(among) < 2:
        return ""
    if (tied := sum(rank_of(one, among) == 1 for one in among)) == 1:
        return "The first is ahead of the others by more than their intervals."
    return f"Rank 1 is shared by {tied} policies: their intervals overlap, so this estimate cannot tell them apart."
