"""Fitting a guard to the rows that a run trains on."""

import math

import torch
from torch import Tensor

from offline_rl._core.random import Stream
from offline_rl._policy.guard import Guard
from offline_rl._replay.transitions import Transitions

FALSE_ALARM_RATE = 0.005
HELD_OUT_EVERY = 4
FEWEST_BLOCKS = 20
FEWEST_ROWS = 100
MOST_ROWS = 16_000
MOST_VALUES = 2**23
MOST_GAUSSIANS = 16
MOST_WEIGHTS = 2**16
MOST_FEATURES = 1024
ROWS_A_FEATURE = 20
ROUNDS = 10
LEAST_VARIANCE = 1e-3
IMAGE_SLACK = 0.1
"""Images' ranges come from a sample, and are widened by this share."""


@torch.no_grad()
def fit_guard(data: Transitions) -> Guard:
    """A quarter of the episodes is kept from the Gaussians, and sets how far from them an observation may be."""
    fields = data.scalers.observations.fields
    guard = Guard(fields)
    size = len(guard.low)
    rows_at_once = max(MOST_VALUES // sum(field.flat_size for field in fields), FEWEST_ROWS)
    count = min(data.count, MOST_ROWS, rows_at_once)
    rows = data.rows_at(torch.arange(count) * data.count // count)
    features = guard.features(data.columns.observation(rows, 1))
    is_held_out = _held_out(data.columns.chains(rows))
    fitted = features[~is_held_out]
    held_out = features[is_held_out]

    gaussians = min(len(fitted) // (ROWS_A_FEATURE * size), MOST_GAUSSIANS, MOST_WEIGHTS // size**2)
    guard = Guard(fields, max(gaussians, 1) if count >= FEWEST_ROWS and size <= MOST_FEATURES else 0)
    std, guard.mean[:] = torch.std_mean(features.double(), dim=0, correction=0)
    guard.std[:] = torch.where(std > 0, std, 1)
    guard.low[:], guard.high[:] = fitted.aminmax(dim=0)
    if len(guard.centres):
        _fit_gaussians(guard, fitted)
        is_inside = guard.in_range(held_out).all(dim=1)
        distances = guard.distances(held_out).amin(dim=0)
        # The ranges' own alarms count against the rate, but leave at least a fifth of it.
        share = max(FALSE_ALARM_RATE - float((~is_inside).float().mean()), FALSE_ALARM_RATE / 5)
        among = distances[is_inside] if is_inside.any() else distances
        guard.farthest.copy_(1.001 * among.quantile(1 - share, interpolation="higher"))
        guard.false_alarm_rate = float((~is_inside | (distances > guard.farthest)).float().mean())
        guard.held_out_steps = len(held_out)

    # The ranges then take in every row, which can only lower the rate.
    guard.low[:], guard.high[:] = features.aminmax(dim=0)
    numbers = slice(guard.scaler.size)
    for positions in torch.arange(data.count).split(rows_at_once) if guard.scaler.size else ():
        arrays = [
            column[data.rows_at(positions)] if field.kind != "image" else column
            for field, column in zip(fields, data.columns.observations, strict=True)
        ]
        low, high = guard.scaler.flatten(arrays).aminmax(dim=0)
        guard.low[numbers] = guard.low[numbers].minimum(low)
        guard.high[numbers] = guard.high[numbers].maximum(high)
    of_images = slice(guard.scaler.size, None)
    slack = IMAGE_SLACK * (guard.high - guard.low)[of_images] + 1e-5 * guard.high[of_images]
    guard.low[of_images] -= slack
    guard.high[of_images] += slack
    return guard


def _held_out(chains: Tensor) -> Tensor:
    """By whole episodes, or with few of those by stretches of rows."""
    _, blocks = chains.unique_consecutive(return_inverse=True)
    if blocks[-1] + 1 < FEWEST_BLOCKS:
        blocks = torch.arange(len(chains)) * min(FEWEST_BLOCKS, len(chains)) // len(chains)
    order = Stream(0).at(0).uniform(int(blocks[-1]) + 1).argsort()
    return order[blocks] % HELD_OUT_EVERY == HELD_OUT_EVERY - 1


def _fit_gaussians(guard: Guard, features: Tensor) -> None:
    """By expectation maximisation with hard assignments. A small cluster leans on the covariance of all the rows."""
    standard = (features - guard.mean) / guard.std
    count, size = standard.shape
    gaussians = len(guard.centres)
    identity = torch.eye(size, dtype=torch.float64)
    overall = standard.double().T.cov(correction=0).reshape(size, size)
    first_centres = standard[Stream(1).at(0).integers(count, gaussians)]
    nearest = torch.cdist(standard, first_centres).argmin(dim=1)
    for _ in range(ROUNDS if gaussians > 1 else 1):
        costs = torch.zeros(gaussians, 1)
        for number in range(gaussians):
            members = standard[nearest == number].double()
            centre = members.mean(dim=0) if len(members) else first_centres[number]
            scatter = (members - centre).T @ (members - centre)
            covariance = (scatter + size * overall) / (len(members) + size) + LEAST_VARIANCE * identity
            root = torch.linalg.cholesky(covariance)
            guard.centres[number, 0] = centre
            guard.whitening[number] = torch.linalg.solve_triangular(root, identity, upper=False).T
            costs[number] = 2 * (root.diagonal().log().sum() - math.log(len(members) + 1))
        nearest = (guard.distances(features) + costs).argmin(dim=0)
