"""How a policy's actions differ from a log's, why its guard objects, and how far the log has drifted."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from offline_rl._policy.guard import feature_names
from offline_rl._schema import codec
from offline_rl._schema.manifest import Code, Manifest
from offline_rl._schema.spaces import choices_of
from offline_rl._shadow.replay import Replay

MISSING = "a value is missing or unknown"
UNLIKELY = "an unlikely combination"


@dataclasses.dataclass(frozen=True)
class FeatureDrift:
    """One feature in a log, beside the rows that the policy was trained on."""

    name: str
    trained_mean: float
    mean: float
    shift: float | None
    """The change of the mean, in the training rows' standard deviations. None if those had none."""
    spread_ratio: float | None
    outside_share: float
    """The share of the steps that lie outside the training rows' range."""


class ActionColumn(NamedTuple):
    """One element of the action, as amounts or as positions among its `codes`. NaN is no action."""

    name: str
    codes: Sequence[Code]
    logged: np.ndarray
    policy: np.ndarray

    @property
    def differences(self) -> np.ndarray:
        """Their size; for a choice, 1 if it differs."""
        sizes = np.abs(self.policy - self.logged)
        return np.sign(sizes) if self.codes else sizes


class Comparison:
    def __init__(self, replay: Replay, dataset: Manifest) -> None:
        """`dataset` is the one that the policy was trained on."""
        self.replay = replay
        self.dataset = dataset
        self.steps = replay.steps
        self.replayed = replay.run()
        self.feature_names, offsets = zip(*feature_names(dataset), strict=True)
        self.offsets = np.array(offsets)

    def as_numbers(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """From one array for each field to [rows, elements]."""
        parts = []
        for array, field in zip(actions, self.dataset.actions, strict=True):
            starts = [-choices.start for choices in choices_of(field)]
            parts.append(
                array.reshape(-1, field.size)
                + np.array(starts or codec.element_offsets(self.dataset, "action", field), float)
            )
        return np.hstack(parts)

    @functools.cached_property
    def actions(self) -> list[ActionColumn]:
        names = []
        codes: list[Sequence[Code]] = []
        for field in self.dataset.actions:
            names += codec.element_labels(self.dataset, "action", field)
            logged_codes = [one for column in codec.columns_of(self.dataset, "action", field) for one in column.codes]
            codes += logged_codes or choices_of(field) or [()] * field.size
        logged = np.where(self.steps.is_taken[:, None], self.as_numbers(self.steps.actions), np.nan)
        own = np.where(self.steps.is_seen[:, None], self.as_numbers(self.replayed.actions), np.nan)
        return list(map(ActionColumn, names, codes, logged.T, own.T))

    @functools.cached_property
    def alarms(self) -> np.ndarray:
        """For each step, why the guard objects; or nothing. Of several features, the farthest out is named."""
        guard = self.replay.guard
        features = self.replayed.features
        beyond = np.hstack([guard.low.numpy() - features, features - guard.high.numpy()])
        beyond = np.nan_to_num(beyond / np.tile(guard.std.numpy(), 2))
        causes = np.array([f"{name} is {side} its range" for side in ("below", "above") for name in self.feature_names])
        reasons = np.where(beyond.max(axis=1) > 0, causes.astype(object)[beyond.argmax(axis=1)], UNLIKELY)
        return np.where(self.replayed.in_support, "", np.where(self.steps.is_seen, reasons, MISSING))

    @functools.cached_property
    def drift(self) -> tuple[FeatureDrift, ...]:
        """The farthest moved first."""
        guard = self.replay.guard
        if not guard.is_fitted:
            return ()
        features = self.replayed.features[self.steps.is_seen].astype(float)
        low, high, mean, std = (part.double().numpy() for part in (guard.low, guard.high, guard.mean, guard.std))
        outside = ((features < low) | (features > high)).mean(axis=0)
        drifts = []
        for index, (name, values) in enumerate(zip(self.feature_names, features.T, strict=True)):
            varied = high[index] > low[index]
            drifts.append(
                FeatureDrift(
                    name=name,
                    trained_mean=float(mean[index] + self.offsets[index]),
                    mean=float(values.mean() + self.offsets[index]),
                    shift=float((values.mean() - mean[index]) / std[index]) if varied else None,
                    spread_ratio=float(values.std() / std[index]) if varied else None,
                    outside_share=float(outside[index]),
                )
            )
        return tuple(sorted(drifts, key=lambda drift: -abs(drift.shift or 0) - 3 * drift.outside_share))

    def table(self) -> pa.Table:
        """A row for each step. A cell with no value is empty."""
        columns: list[tuple[str, Any]] = list(self.steps.labels.items())
        for action in self.actions:
            logged = self.steps.logged_actions.get(action.name, _in_codes(action.logged, action.codes))
            columns += [
                (f"logged {action.name}", logged),
                (f"policy {action.name}", _in_codes(action.policy, action.codes)),
            ]
        columns += [("in_support", self.replayed.in_support), ("alarm", self.alarms)]
        return pa.table([_as_arrow(values) for _, values in columns], [name for name, _ in columns])


def _in_codes(values: np.ndarray, codes: Sequence[Code]) -> np.ndarray:
    if not codes:
        return (
            values.astype(np.float32) if np.array_equal(values, values.astype(np.float32), equal_nan=True) else values
        )
    return np.array([*codes, np.nan], object)[np.nan_to_num(values, nan=-1).astype(int)]


def _as_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype != object:
        return pa.array(values, from_pandas=True)
    cells = [None if cell != cell else cell for cell in values.tolist()]
    has_words = any(isinstance(cell, str) for cell in cells)
    return pa.array([cell if cell is None or not has_words else str(cell) for cell in cells])
