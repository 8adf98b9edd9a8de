"""The sizes of observations and actions as networks see them, and which actions are legal."""

import dataclasses
import itertools
import math

import torch
from torch import Tensor

# Far below any value or logit, yet finite, so that multiplying it by zero gives zero.
_ILLEGAL = -1e9


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An observation is one flat row: its normalised numbers, then the pixels of each image, from 0 to 1.

    A continuous action is a row of numbers in [-1, 1]. A discrete action is one number, from 0.
    """

    vector_size: int
    """How many numbers come before the pixels."""
    action_size: int
    """The dimensions of a continuous action, or the choices of a discrete one."""
    discrete: bool = False
    images: tuple[tuple[int, int, int], ...] = ()
    """The height, width and channels of each image. Stacked frames count as channels."""
    frames: int = 1
    vector_fields: tuple[tuple[str, int], ...] = ()
    """The name and size of each field within one frame of the vector."""
    image_names: tuple[str, ...] = ()
    action_parts: tuple[int, ...] = ()
    """The choices of each discrete part of the action. A discrete action numbers their combinations. A continuous one
    ends with a one-hot code, in -1 and 1, for each."""
    mask_start: int | None = None
    """Where the flags for legal choices start in an observation, if it has any."""
    last_action_start: int | None = None
    """With a limit on change, where the last action's amounts start. A flag for whether they are known follows."""

    @property
    def observation_size(self) -> int:
        return self.vector_size + sum(map(math.prod, self.images))

    def parts(self, observation: Tensor) -> list[Tensor]:
        """The numbers, of which there may be none, and then each image as [..., height, width, channels]."""
        vector, *pixels = observation.split([self.vector_size, *map(math.prod, self.images)], dim=-1)
        return [vector, *(flat.unflatten(-1, shape) for flat, shape in zip(pixels, self.images, strict=True))]

    def split(self, observation: Tensor) -> dict[str, Tensor]:
        """The fields by name: [..., frames * size] for numbers, and [..., height, width, channels] for images."""
        vector, *images = self.parts(observation)
        fields = {}
        if self.vector_fields:
            names, sizes = zip(*self.vector_fields, strict=True)
            parts = vector.unflatten(-1, (self.frames, -1)).split(list(sizes), dim=-1)
            fields = {name: part.flatten(-2) for name, part in zip(names, parts, strict=True)}
        return fields | dict(zip(self.image_names, images, strict=True))

    def one_hot(self, action: Tensor) -> Tensor:
        """A discrete action [...] as flags [..., N]. Unlike torch's own, this works under `vmap` and in ONNX."""
        return action[..., None] == torch.arange(self.action_size, device=action.device)

    def legal_only(self, observation: Tensor, scores: Tensor) -> Tensor:
        """Scores [..., N] of a discrete action's choices, with the illegal ones put far below the others."""
        if self.mask_start is None:
            return scores
        legal, *others = self._legal_choices(observation)
        for part in others:
            legal = (legal[..., :, None] & part[..., None, :]).flatten(-2)
        return torch.where(legal, scores, _ILLEGAL)

    def snap(self, observation: Tensor, action: Tensor) -> Tensor:
        """A continuous action with each one-hot part moved to its highest legal choice. Gradients pass unchanged."""
        if self.discrete or not self.action_parts:
            return action
        numbers, *parts = action.split([self.action_size - sum(self.action_parts), *self.action_parts], dim=-1)
        masks = itertools.repeat(None) if self.mask_start is None else self._legal_choices(observation)
        codes = []
        for part, legal in zip(parts, masks, strict=False):
            best = (part if legal is None else torch.where(legal, part, _ILLEGAL)).argmax(dim=-1, keepdim=True)
            code = 2 * (best == torch.arange(part.shape[-1], device=part.device)).to(part.dtype) - 1
            codes.append(code + (part - part.detach()))
        return torch.cat([numbers, *codes], dim=-1)

    def _legal_choices(self, observation: Tensor) -> list[Tensor]:
        """The flags of each part of the action. Where none is legal, as after an episode's end, all count."""
        assert self.mask_start is not None
        flags = observation[..., self.mask_start : self.mask_start + sum(self.action_parts)] > 0.5
        return [part | ~part.any(dim=-1, keepdim=True) for part in flags.split(list(self.action_parts), dim=-1)]
