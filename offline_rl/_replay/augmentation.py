"""Random shifts of images (Kostrikov, Yarats and Fergus 2021)."""

import torch
from torch import Tensor

from offline_rl._policy.scalers import image_layout
from offline_rl._schema.spaces import SpaceField


def shifted(images: Tensor, field: SpaceField, moves: Tensor) -> Tensor:
    """Each row's frames moved together by `moves` [2, B, 1], down and across, with the edges repeated."""
    channels_last, height, width = image_layout(field.shape)
    planes = images.reshape(len(images), -1, height, width, field.shape[-1] if channels_last else 1)
    for axis, side, move in ((2, height, moves[0]), (3, width, moves[1])):
        index = (torch.arange(side, device=images.device) + move).clamp(0, side - 1)
        shape = [len(images), 1, 1, 1, 1]
        shape[axis] = side
        planes = planes.gather(axis, index.view(shape).expand_as(planes))
    return planes.view(images.shape)
