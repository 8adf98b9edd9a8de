"""The report of shadow mode: where a policy differs from a log, and why."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from offline_rl._report.blocks import Block, Chart, Heading, Table, Text, number
from offline_rl._report.figures import COLOURS, GREY, PAGE_INCHES, PHONE_INCHES, Legend, figure_with_legend, wrapped
from offline_rl._shadow.comparison import ActionColumn, Comparison

MOST_ACTIONS = 3
MOST_FEATURES = 9
MOST_TRIED_FEATURES = 200
MOST_ROWS = 20
POINTS = 240
CLOSE_UP_STEPS = 120
BINS = 12
_LOG: dict[str, Any] = {"color": GREY, "linewidth": 1}
_POLICY: dict[str, Any] = {"color": COLOURS[0], "linewidth": 1.3}
_ALONE: dict[str, Any] = {"color": COLOURS[0], "linewidth": 1, "linestyle": "--"}
_ALARM: dict[str, Any] = {"color": COLOURS[1]}


def conclusion(comparison: Comparison) -> str:
    in_support = comparison.replayed.in_support
    usual = comparison.replay.guard.false_alarm_rate
    text = f"The guard hands back control in {1 - in_support.mean():.1%} of {len(in_support):,} steps"
    text += "." if usual is None else f", against {usual:.1%} on held-out episodes of the training data."
    for drift in comparison.drift[:1]:
        if drift.shift is not None:
            text += f" {drift.name} has moved most, by {drift.shift:+.2f} standard deviations."
    return text


def differences_table(comparison: Comparison) -> Table:
    rows = []
    for action in comparison.actions[:MOST_ROWS]:
        sizes = action.differences[np.isfinite(action.differences)]
        if action.codes:
            rows.append([action.name, "", "", f"another choice in {sizes.mean():.1%}", ""])
        else:
            figures = np.nanmean(action.logged), np.nanmean(action.policy), sizes.mean(), sizes.max()
            rows.append([action.name, *(number(float(figure)) for figure in figures)])
    header = ["Action", "Logged mean", "Policy's mean", "Mean difference", "Largest"]
    return Table(header, rows, number_columns=[1, 2, 3, 4])


def page(comparison: Comparison, title: str) -> Iterator[Block]:
    yield Heading(title, level=1)
    yield Text(conclusion(comparison), warning=comparison.replayed.in_support.mean() < 0.98)
    yield Text(
        "At each step the policy is given what the log saw and did until then. Its own actions would have led "
        "elsewhere, so this shows what it would do, and not what it would earn."
    )
    yield differences_table(comparison)
    ranked = sorted(enumerate(comparison.actions), key=lambda pair: -_relative_difference(pair[1]))
    shown = sorted(ranked[:MOST_ACTIONS], key=lambda pair: pair[0])
    yield Heading("Over time")
    if len(ranked) > MOST_ACTIONS:
        yield Text(f"The figures show the {MOST_ACTIONS} of {len(ranked)} actions that differ most.")
    for _, action in shown:
        wide, narrow = (_over_time(comparison, action, width) for width in (PAGE_INCHES, PHONE_INCHES))
        yield Chart(wide, f"The logged and the policy's {action.name} over time, with the guard's alarms", narrow)
    yield from _responses(comparison, shown)
    yield from _alarms(comparison)
    yield from _drift(comparison)


def _relative_difference(action: ActionColumn) -> float:
    return float(np.nanmean(action.differences) / (1 if action.codes else np.nanstd(action.logged) or 1))


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """NaN for a group with no finite value."""
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, np.nan_to_num(values)) / np.bincount(groups, np.isfinite(values))


def _over_time(comparison: Comparison, action: ActionColumn, width: float) -> Figure:
    figure = figure_with_legend(
        width, 5, {"Logged": _LOG, "Policy": _POLICY, "Alarms": _ALARM | {"linewidth": 5, "alpha": 0.4}}
    )
    whole, alarms, close_up = figure.subplots(3, height_ratios=[3, 1.3, 3])
    steps = np.arange(len(action.logged))
    is_alarm = ~comparison.replayed.in_support
    size = math.ceil(len(steps) / POINTS)
    groups = steps // size
    middles = _means(steps, groups)
    whole.set_title(f"The whole log, in means of {size:,} steps" if size > 1 else "The whole log")
    if action.codes:
        whole.plot(middles, _means(action.differences, groups), **_POLICY)
        whole.set_ylabel(wrapped(f"Another {action.name}", 1.6))
        whole.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        _draw_both(whole, middles, action, _means(action.logged, groups), _means(action.policy, groups))
    alarms.sharex(whole)
    alarms.fill_between(middles, _means(is_alarm, groups), step="mid", alpha=0.4, **_ALARM)
    alarms.set(ylabel="Alarms", ylim=(0, None if is_alarm.any() else 1))
    alarms.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    length = min(CLOSE_UP_STEPS, len(steps))
    sums = np.append(0, np.nan_to_num(action.differences).cumsum())
    start = int((sums[length:] - sums[:-length]).argmax())
    part = slice(start, start + length)
    place = comparison.steps.labels.get("place")
    close_up.set_title(
        wrapped("Where they differ most" + ("" if place is None else f", from {place[start]}"), width - 1)
    )
    _draw_both(close_up, steps[part], action, action.logged[part], action.policy[part], drawstyle="steps-mid")
    for step in steps[part][is_alarm[part]]:
        close_up.axvspan(step - 0.5, step + 0.5, alpha=0.25, linewidth=0, **_ALARM)
    close_up.set_xlabel("Row of the table")
    if action.codes and len(action.codes) <= 12:
        close_up.set_yticks(range(len(action.codes)), [wrapped(str(code), 1) for code in action.codes])
    return figure


def _draw_both(
    axes: Axes, x: np.ndarray, action: ActionColumn, logged: np.ndarray, own: np.ndarray, **style: Any
) -> None:
    axes.plot(x, logged, **_LOG | style)
    axes.plot(x, own, **_POLICY | style)
    axes.set_ylabel(wrapped(action.name, 1.6))


class _Response(NamedTuple):
    """To one feature, by bins of it."""

    name: str
    values: np.ndarray
    bins: np.ndarray
    """Of each step that was seen."""
    alone: np.ndarray | None
    """The policy's actions with only this feature changed, [bins, sampled steps, elements]. None for a category."""


def _responses(comparison: Comparison, shown: list[tuple[int, ActionColumn]]) -> Iterator[Block]:
    scaler = comparison.replay.policy.observation_scaler
    amounts = {index for field, span in scaler.spans() if field.kind == "box" for index in range(scaler.size)[span]}
    responses = []
    for index, values in enumerate(comparison.replayed.features[comparison.steps.is_seen].T[:MOST_TRIED_FEATURES]):
        edges = np.unique(np.quantile(values, np.linspace(0, 1, BINS + 1), method="lower"))
        _, bins = np.unique(
            edges[1 : None if len(edges) < BINS else -1].searchsorted(values, side="right"), return_inverse=True
        )
        middles = _means(values, bins)
        if len(middles) > 1:
            actions = comparison.replay.response(index, middles) if index in amounts else []
            alone = np.array(list(map(comparison.as_numbers, actions))) if actions else None
            responses.append(
                _Response(comparison.feature_names[index], middles + comparison.offsets[index], bins, alone)
            )
    if not responses:
        return
    yield Heading("The response to each feature")
    yield Text(
        "Solid lines are means over the steps at which a feature had that value, so they include whatever moves with "
        "it. The dashed line changes that feature alone. The features that best explain the difference come first."
    )
    for element, action in shown:
        signed = action.differences if action.codes else action.policy - action.logged
        difference = signed[comparison.steps.is_seen]
        first = sorted(responses, key=lambda response: -np.nanstd(_means(difference, response.bins)))[:MOST_FEATURES]
        wide, narrow = (
            _response_figure(comparison, first, element, *layout) for layout in ((PAGE_INCHES, 3), (PHONE_INCHES, 2))
        )
        yield Chart(wide, f"The logged and the policy's {action.name} against each feature", narrow)


def _response_figure(
    comparison: Comparison, responses: list[_Response], element: int, width: float, columns: int
) -> Figure:
    """For a choice, the lines are the share of the one that the policy is keenest to add or to drop."""
    action = comparison.actions[element]
    choice = None
    if action.codes:
        counts = (
            np.bincount(side[np.isfinite(side)].astype(int), minlength=len(action.codes))
            for side in (action.logged, action.policy)
        )
        choice = int(np.abs(np.subtract(*counts)).argmax())
        action = action._replace(name=f"Share of {action.name} = {action.codes[choice]}")

    def plotted(values: np.ndarray) -> np.ndarray:
        return values if choice is None else np.where(np.isnan(values), np.nan, values == choice)

    legend: Legend = {"Logged": _LOG, "Policy": _POLICY, "Policy, changing this alone": _ALONE}
    rows = math.ceil(len(responses) / columns)
    figure = figure_with_legend(width, 2 * rows + 0.2, legend)
    for place, response in enumerate(responses):
        axes = figure.add_subplot(rows, columns, place + 1, sharey=figure.axes[0] if place else None)
        logged, own = (
            _means(plotted(side[comparison.steps.is_seen]), response.bins) for side in (action.logged, action.policy)
        )
        _draw_both(axes, response.values, action, logged, own, marker=".")
        if response.alone is not None:
            axes.plot(response.values, plotted(response.alone[..., element]).mean(axis=1), **_ALONE)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        if response.values.tolist() == [0, 1]:
            axes.set_xticks([0, 1], ["0", "1"] if response.alone is not None else ["No", "Yes"])
        axes.set_xlabel(wrapped(response.name, width / columns - 0.7))
        if place % columns:
            axes.set_ylabel("")
    return figure


def _alarms(comparison: Comparison) -> Iterator[Block]:
    yield Heading("The guard's alarms")
    causes = collections.Counter(filter(None, comparison.alarms.tolist())).most_common(MOST_ROWS)
    if not causes:
        yield Text("There are none.")
        return
    place = comparison.steps.labels.get("place")
    rows = []
    for cause, count in causes:
        first = int((comparison.alarms == cause).argmax())
        where = f"row {first:,}" if place is None else place[first]
        rows.append([cause, f"{count:,}", f"{count / len(comparison.alarms):.2%}", where])
    yield Table(["Cause", "Steps", "Share", "First at"], rows, number_columns=[1, 2])


def _drift(comparison: Comparison) -> Iterator[Block]:
    if not comparison.drift:
        return
    yield Heading("Drift from the training data")
    rows = []
    for drift in comparison.drift[:MOST_ROWS]:
        shift = "" if drift.shift is None else f"{drift.shift:+.2f}"
        spread = "" if drift.spread_ratio is None else f"{drift.spread_ratio:.2f}"
        rows.append(
            [drift.name, number(drift.trained_mean), number(drift.mean), shift, spread, f"{drift.outside_share:.2%}"]
        )
    header = ["Feature", "Mean in training", "Mean here", "Shift", "Spread", "Out of range"]
    caption = "The shift and the spread are in standard deviations of the training data."
    if len(comparison.drift) > MOST_ROWS:
        caption += f" These are the {MOST_ROWS} of {len(comparison.drift)} features that moved most."
    yield Table(header, rows, number_columns=range(1, 6), caption=caption)
