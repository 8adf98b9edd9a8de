"""Telling from a run's metrics that its return or its Q has collapsed. Each finding says what to try."""

import math
from collections.abc import Sequence

from offline_rl._core.console import amount
from offline_rl._core.errors import OfflineRLError
from offline_rl._runs.rows import Row
from offline_rl._runs.run import Run
from offline_rl._settings.schema import CriticSettings

# Before this many updates, a poor return is a policy that has not learned yet.
FEWEST_UPDATES = 2000
STANDARD_ERRORS = 3
WILD_VALUE_RATIO = 10


def collapse_of(run: Run) -> str | None:
    """As of the newest row. Whatever reads the metrics for their own sake names any damage to them."""
    try:
        rows = run.metrics.read()
        return _of_values(run, rows) or _of_returns(run, rows)
    except OfflineRLError:
        return None


def _remedy(run: Run, otherwise: str) -> str:
    if run.is_online:
        return f"Try {otherwise}."
    return "Try `offline-rl tune`." if run.record.automatic else f"Try --preset auto, or {otherwise}."


def _of_values(run: Run, rows: Sequence[Row]) -> str | None:
    dataset = run.record.dataset
    settings = run.settings.group(CriticSettings)
    attempts = run.attempts.read()
    values = [row["train/q"] for row in rows if isinstance(row.get("train/q"), float)]
    if not (values and attempts and dataset.episodes) or run.is_online or rows[-1]["step"] < FEWEST_UPDATES:
        return None
    if run.labels_path.exists():  # Its rewards are not the logged ones.
        return None
    scale = attempts[-1].get("reward_scale", 1)
    horizon = 1 / max(1 - settings.discount, 1 / dataset.steps)
    zero = settings.reward_zero * dataset.steps / dataset.episodes
    # A truncated episode bootstraps, so a value may hold more steps than any episode does.
    largest = max(abs(dataset.returns.min - zero), abs(dataset.returns.max - zero))
    largest *= max(horizon * dataset.episodes / dataset.steps, 1)
    largest += abs(settings.reward_shift) / scale * horizon
    if not 0 < WILD_VALUE_RATIO * largest < abs(values[-1]) / scale:
        return None
    return (
        f"its mean Q is {amount(values[-1] / scale)}, where the logged returns suggest a size of {amount(largest)} at "
        f"most. {_remedy(run, 'critic_layer_norm=true and bounded_targets=true')}"
    )


def _of_returns(run: Run, rows: Sequence[Row]) -> str | None:
    scored = [row for row in rows if math.isfinite(row.get("eval/return", math.nan))]
    if not scored or scored[-1]["step"] < FEWEST_UPDATES:
        return None
    last = scored[-1]
    best = max(scored, key=lambda row: row["eval/return"])
    now = last["eval/return"]

    def far_below(level: float, std: float) -> bool:
        noise = (
            STANDARD_ERRORS
            * math.hypot(std, last.get("eval/return_std", 0))
            / math.sqrt(run.settings.eval_episodes or 1)
        )
        return level - now > max(abs(level) / 2, abs(now) / 2, noise)

    remedy = _remedy(run, "lower learning rates" if run.is_online else "a setting that keeps nearer to the data")
    if far_below(best["eval/return"], best.get("eval/return_std", 0)):
        return (
            f"its return fell from {amount(best['eval/return'])} at update {best['step']:,} to {amount(now)}. "
            f"`--policy best` is the earlier policy. {remedy}"
        )
    # A run that is still climbing may only need longer.
    settled = last["step"] == run.settings.steps or last is not best
    data = run.data_return if settled and not run.is_online else None
    if data and not data.cut_off_after and far_below(data.mean, 0):
        return f"its return is {amount(now)}, far below the data's {amount(data.mean)}. {remedy}"
    return None
