"""One episode as a video, on a machine that may have no display."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.files import write_atomically
from offline_rl._envs.make import make_environment
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest

MOST_FRAMES_A_SECOND = 30
SMALLEST_SIDE = 160
_NO_OPENGL = (
    "MuJoCo cannot draw here without a display. Install OSMesa (Debian: libosmesa6; conda-forge: mesalib), or EGL on a "
    "GPU, and leave MUJOCO_GL unset."
)
_DRAW = """
import mujoco
(context := mujoco.GLContext(8, 8)).make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
"""


def require_writable(out: Path) -> None:
    if out.suffix.lower() not in (".mp4", ".gif"):
        raise OfflineRLError(f"Cannot tell what to write to {out}. End its name with .mp4 or .gif.")
    if out.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise OfflineRLError("MP4 needs imageio-ffmpeg: install the extra offline-rl[video], or name a .gif file.")


def record(run: Run, dataset: Manifest, policy_path: Path, seed: int, out: Path, acting: Mapping[str, Any]) -> None:
    with make_environment(dataset) as plain:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise OfflineRLError(f"The environment of {dataset.dataset_id} cannot draw itself. Leave out --video.")
        uses_mujoco = any(
            hasattr(plain.unwrapped, name) for name in ("mujoco_renderer", "point_env", "ant_env", "robot_env")
        )
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # It would go to stdout.
    if uses_mujoco:
        os.environ["MUJOCO_GL"] = working_opengl()

    from offline_rl._envs.evaluation import Evaluator
    from offline_rl._train.building import saved_policy

    policy, _ = saved_policy(run, policy_path, acting=acting)
    out.parent.mkdir(parents=True, exist_ok=True)
    with Evaluator(dataset, 1, seed, render_mode="rgb_array") as evaluator:
        (environment,) = evaluator.environments
        rate = environment.metadata.get("render_fps") or 10
        every, steps = max(round(rate / MOST_FRAMES_A_SECOND), 1), 0
        with _writer(out, rate / every) as write:

            def on_step() -> None:
                nonlocal steps
                if steps % every == 0:
                    write(_picture(environment))
                steps += 1

            evaluator.run(policy, on_step)
            write(_picture(environment))


def working_opengl() -> str:
    """Tried in another process, because a failure can abort it."""
    chosen = os.environ.get("MUJOCO_GL")
    for backend in [chosen] if chosen else ["egl", "osmesa", "glfw"]:
        variables = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run([sys.executable, "-P", "-c", _DRAW], env=variables, capture_output=True).returncode == 0:
            return backend
    raise OfflineRLError(_NO_OPENGL)


def _picture(environment: Any) -> Image.Image:
    try:
        frame = np.asarray(environment.render())
    except Exception as error:
        fix = "Install pygame: the extra offline-rl[video] has it." if "pygame" in str(error) else "Leave out --video."
        raise OfflineRLError(f"The environment cannot draw here ({first_line(error)}). {fix}") from None
    picture = Image.fromarray((255 * frame if frame.dtype.kind == "f" else frame).astype(np.uint8)).convert("RGB")
    zoom = -(-SMALLEST_SIDE // min(picture.size))
    # H.264 needs even sides.
    width, height = (zoom * side // 2 * 2 for side in picture.size)
    return picture.resize((width, height), Image.Resampling.NEAREST)


@contextlib.contextmanager
def _writer(out: Path, rate: float) -> Iterator[Callable[[Image.Image], None]]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, f"video{out.suffix.lower()}")
        if scratch.suffix == ".gif":
            pictures: list[Image.Image] = []
            yield lambda picture: pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))
            pictures[0].save(scratch, save_all=True, append_images=pictures[1:], duration=1000 / rate, loop=0)
        else:
            import imageio.v2

            with imageio.v2.get_writer(scratch, fps=rate, macro_block_size=2) as video:
                yield lambda picture: video.append_data(np.asarray(picture))
        write_atomically(out, scratch.read_bytes())
