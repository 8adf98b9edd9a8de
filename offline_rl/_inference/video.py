"""One episode as a video, on a machine that may have no display."""

import contextlib
import dataclasses
import importlib.util
import itertools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.files import write_atomically
from offline_rl._envs.make import make_environment

if TYPE_CHECKING:
    from offline_rl._envs.evaluator import Evaluator
    from offline_rl._policy.policy import PolicyModule

MOST_FRAMES_A_SECOND = 30
SMALLEST_SIDE = 160
_MUJOCO_ATTRIBUTES = ("mujoco_renderer", "point_env", "ant_env", "robot_env")
_DRAW = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
"""


def film(evaluator: "Evaluator", policy: "PolicyModule", out: Path) -> None:
    """Write the evaluator's first episode to an MP4 or GIF file."""
    suffix = out.suffix.lower()
    if suffix not in (".mp4", ".gif"):
        raise OfflineRLError(f"Cannot tell what to write to {out}. End its name with .mp4 or .gif.")
    if suffix == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise OfflineRLError("MP4 needs imageio-ffmpeg: install the extra offline-rl[video], or name a .gif file.")
    rate = _prepare_to_draw(evaluator)
    every = max(round(rate / MOST_FRAMES_A_SECOND), 1)
    states = itertools.count()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, f"video{suffix}")
        with _writer(scratch, rate / every) as write:

            def on_frame(environment: Any) -> None:
                if next(states) % every == 0:
                    write(_picture(environment))

            dataclasses.replace(evaluator, episodes=1).run(policy, on_frame=on_frame)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, scratch.read_bytes())


@contextlib.contextmanager
def _writer(path: Path, rate: float) -> Iterator[Callable[[Image.Image], None]]:
    if path.suffix == ".gif":
        pictures: list[Image.Image] = []
        yield lambda picture: pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=1000 / rate, loop=0)
    else:
        import imageio.v2

        with imageio.v2.get_writer(path, fps=rate, macro_block_size=2) as video:
            yield lambda picture: video.append_data(np.asarray(picture))


def _prepare_to_draw(evaluator: "Evaluator") -> float:
    """Choose drivers that need no display. Returns the environment's steps a second."""
    with make_environment(evaluator.dataset, given=evaluator.environment) as environment:
        if "rgb_array" not in environment.metadata.get("render_modes", ()):
            raise OfflineRLError("The environment cannot draw itself. Leave out --video.")
        if evaluator.environment is not None and environment.render_mode != "rgb_array":
            raise OfflineRLError('To be filmed, your environment must be built with render_mode="rgb_array".')
        if any(hasattr(environment.unwrapped, name) for name in _MUJOCO_ATTRIBUTES):
            os.environ["MUJOCO_GL"] = working_opengl()
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # It would go to stdout.
    return environment.metadata.get("render_fps") or 10


def working_opengl() -> str:
    """A backend that MuJoCo can draw with. Each is tried in another process, because a failure can abort it."""
    chosen = os.environ.get("MUJOCO_GL")
    for backend in [chosen] if chosen else ["egl", "osmesa", "glfw"]:
        variables = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run([sys.executable, "-P", "-c", _DRAW], env=variables, capture_output=True).returncode == 0:
            return backend
    raise OfflineRLError(
        "MuJoCo cannot draw here without a display. Install OSMesa (Debian: libosmesa6; conda-forge: mesalib), or EGL "
        "on a GPU, and leave MUJOCO_GL unset."
    )


def _picture(environment: Any) -> Image.Image:
    try:
        frame = np.asarray(environment.render())
    except Exception as error:
        fix = "Install pygame: the extra offline-rl[video] has it." if "pygame" in str(error) else "Leave out --video."
        raise OfflineRLError(f"The environment cannot draw here ({first_line(error)}). {fix}") from None
    picture = Image.fromarray((255 * frame if frame.dtype.kind == "f" else frame).astype(np.uint8)).convert("RGB")
    zoom = math.ceil(SMALLEST_SIDE / min(picture.size))
    width, height = (zoom * side // 2 * 2 for side in picture.size)  # H.264 needs even sides.
    return picture.resize((width, height), Image.Resampling.NEAREST)
