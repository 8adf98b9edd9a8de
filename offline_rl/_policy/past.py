"""What a policy sees of earlier steps: a dataset's `prev()`, and its last action if that may change only so much.

A step is remembered as F numbers in training units: its observation, a flag, its action, and a flag. The flags are 1
where those are known. What is unknown, as before an episode's start, is all 0.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._schema.manifest import Lag
from offline_rl._schema.spaces import SpaceField, choices_of


class Past(nn.Module):
    places: Tensor
    """Of what the policy sees, in a history [steps, F] with the newest step first."""

    def __init__(
        self, lags: Sequence[Lag], with_last_action: bool, observed: Sequence[SpaceField], chosen: Sequence[SpaceField]
    ) -> None:
        """`with_last_action` adds the last action's amounts and its flag, at the end."""
        super().__init__()
        self.lags = tuple(lags)
        self.with_last_action = with_last_action
        self.steps = max((lag.steps for lag in lags), default=1)

        count = itertools.count()
        features = {}  # For each root and field, the positions in F of each of its elements.
        for position, field in enumerate(observed):
            widths = [] if field.kind == "image" else list(map(len, field.categories)) or [1] * field.size
            features["observation", position] = [list(itertools.islice(count, width)) for width in widths]
        flags = {"observation": next(count)}
        for position, field in sorted(enumerate(chosen), key=lambda pair: bool(choices_of(pair[1]))):  # Amounts first.
            widths = list(map(len, choices_of(field))) or [1] * field.size
            features["action", position] = [list(itertools.islice(count, width)) for width in widths]
        flags["action"] = next(count)
        self.observation_size = flags["observation"]
        self.width = next(count)

        seen = []
        for lag in lags:
            elements = features[lag.root, lag.field][slice(*lag.elements)]
            seen += [(lag.steps, place) for place in (*itertools.chain(*elements), flags[lag.root])]
        seen = list(dict.fromkeys(seen))
        self.lagged_size = len(seen)
        if with_last_action:
            amounts = sum(field.size for field in chosen if not choices_of(field))
            seen += [(1, flags["observation"] + 1 + element) for element in range(amounts)] + [(1, flags["action"])]
        self.size = len(seen)
        self.register_buffer("places", torch.tensor([(steps - 1) * self.width + place for steps, place in seen]))

    def remembered(self, observation: Tensor, is_seen: Tensor, action: Tensor, is_taken: Tensor) -> Tensor:
        """A flat observation, an action's features, and whether each is known, [B] -> [B, F]."""
        return torch.cat([flagged(observation[:, : self.observation_size], is_seen), flagged(action, is_taken)], dim=1)

    def forward(self, observation: Tensor, history: Tensor) -> Tensor:
        """The flat observation, with the past between its numbers and its pixels. history [B, steps, F]."""
        size = self.observation_size
        past = history.flatten(1).index_select(1, self.places)
        pixels = [observation[:, size:]] if observation.shape[1] > size else []
        return torch.cat([observation[:, :size], past, *pixels], dim=1)


def flagged(values: Tensor, is_known: Tensor) -> Tensor:
    """[B, N] and [B] -> [B, N + 1]."""
    return torch.cat([torch.where(is_known[:, None], values, 0), is_known[:, None].to(values.dtype)], dim=1)
