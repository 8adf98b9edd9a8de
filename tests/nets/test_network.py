import cv2
import numpy as np
import torch

from offline_rl.nets import Spaces
from offline_rl.nets.network import ImageEncoder


def test_shrinking_equals_opencvs_atari_preprocessing():
    frames = np.random.default_rng(0).random((2, 210, 160, 3), dtype=np.float32)
    encoder = ImageEncoder(Spaces(0, 3, images=((210, 160, 6),), frames=2), None, image_size=84)
    stacked = torch.from_numpy(np.concatenate(frames, axis=-1)).permute(2, 0, 1)[None]

    shrunk = encoder.towers[0][0](stacked)[0]

    greys = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    np.testing.assert_allclose(
        shrunk, [cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA) for grey in greys], atol=1e-4
    )


def test_small_grey_frames_are_not_changed():
    encoder = ImageEncoder(Spaces(0, 3, images=((40, 36, 3),), frames=3), None, image_size=84)
    stacked = torch.rand(2, 3, 40, 36)
    torch.testing.assert_close(encoder.towers[0][0](stacked), stacked)
