"""Checks of this machine, each with how to mend what it finds."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Literal

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.locks import lock_fault
from offline_rl._core.paths import home
from offline_rl._core.process import usable_cores

SLURM_SECONDS = 5
LITTLE_SPACE = 5 * 10**9
NO_SPACE = 10**8
# One environment shows that a package works with the installed Gymnasium. MinAtar is too slow to import.
_SAMPLES = {
    "gymnasium_robotics": "FrankaKitchen-v1",
    "minigrid": "MiniGrid-FourRooms-v0",
    "ale_py": "ALE/Pong-v5",
    "ogbench": "pointmaze-medium-v0",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """The result of one check. The message says how to mend what was found."""

    check: str
    status: Literal["ok", "note", "problem"]
    """A note is something optional that is missing. A problem is something that is there and does not work."""
    message: str


def doctor() -> list[Finding]:
    """Check torch and the GPUs, the simulators, rendering, SLURM, W&B and the folder that holds stores."""
    findings: list[Finding] = []
    for check in (_torch, _compiler, _simulators, _rendering, _slurm, _wandb, _home):
        try:
            findings += check()
        except Exception as error:  # A broken install is what this command is for.
            message = f"{type(error).__name__}: {first_line(error)}. Install offline-rl again."
            findings.append(Finding(check.__name__.lstrip("_"), "problem", message))
    return findings


def _torch() -> Iterator[Finding]:
    import torch

    from offline_rl._train.device import why_gpu_is_unusable

    yield Finding("torch", "ok", f"{torch.__version__} on Python {platform.python_version()}, {usable_cores()} cores.")
    if not torch.cuda.is_available() and not why_gpu_is_unusable():
        hint = " On a cluster, run this in a GPU job too." if shutil.which("sbatch") else ""
        yield Finding("gpu", "note", f"None is visible here, so training uses the CPU.{hint}")
        return
    for index in range(max(torch.cuda.device_count(), 1)):
        fault = why_gpu_is_unusable(index)
        if fault:
            yield Finding("gpu", "problem", fault)
        else:
            yield Finding("gpu", "ok", f"cuda:{index}, {torch.cuda.get_device_name(index)}, runs a matrix product.")


def _compiler() -> Iterator[Finding]:
    from offline_rl._train.compiled.compiler import cache_folder, why_no_compiler

    reason = why_no_compiler()
    if reason:
        yield Finding("engine", "note", f"Runs train eagerly, which is slower, because {reason}.")
    else:
        yield Finding("engine", "ok", f"Long runs compile their update, and keep the result in {cache_folder()}.")


def _simulators() -> Iterator[Finding]:
    from offline_rl._envs.packages import SIMULATORS, allowed_modules, import_or_explain

    yield _simulator("mujoco", "mujoco", "Hopper-v5")
    for package, (extra, distribution) in SIMULATORS.items():
        if not importlib.util.find_spec(package):
            yield Finding(extra, "note", f"Not installed. To evaluate in it, install the extra offline-rl[{extra}].")
        elif package in _SAMPLES:
            yield _simulator(extra, distribution, f"{package}:{_SAMPLES[package]}")
        else:
            yield Finding(extra, "ok", f"{distribution} is installed.")
    for module in allowed_modules():
        try:
            import_or_explain(module)
            yield Finding("allowed code", "ok", f"{module} imports.")
        except OfflineRLError as error:
            yield Finding("allowed code", "problem", str(error))


def _simulator(check: str, distribution: str, name: str) -> Finding:
    from offline_rl._envs.make import build_environment, registered_spec

    try:
        with build_environment(registered_spec(name)) as environment:
            environment.reset(seed=0)
            environment.step(environment.action_space.sample())
    except OfflineRLError as error:
        return Finding(check, "problem", f"{error} Try `pip install --upgrade {distribution}`.")
    version = importlib.metadata.version(distribution)
    return Finding(check, "ok", f"{distribution} {version} runs {name.rpartition(':')[2]}.")


def _rendering() -> Iterator[Finding]:
    from offline_rl._inference.video import working_opengl

    try:
        yield Finding("rendering", "ok", f"MuJoCo draws with {working_opengl()}.")
    except OfflineRLError as error:
        yield Finding("rendering", "problem" if os.environ.get("MUJOCO_GL") else "note", str(error))
    if not all(map(importlib.util.find_spec, ("imageio_ffmpeg", "pygame"))):
        yield Finding("video", "note", "For MP4 files and 2D environments, install the extra offline-rl[video].")


def _slurm() -> Iterator[Finding]:
    from offline_rl._launch import scheduler

    if not scheduler.available():
        yield Finding("slurm", "note", "Its commands are not on PATH. `submit --local` runs a sweep without it.")
        return
    try:
        command = ["sinfo", "--all", "--noheader", "--format=%P"]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=SLURM_SECONDS)
        fault = first_line(OSError(answer.stderr.strip() or "sinfo failed")) if answer.returncode else None
    except subprocess.TimeoutExpired:
        fault = f"no reply in {SLURM_SECONDS} s"
    if fault:
        fix = "Try on a login node, or use `submit --local`."
        yield Finding("slurm", "problem", f"Its commands are here, but it does not answer ({fault}). {fix}")
    else:
        yield Finding("slurm", "ok", f"It answers, with the partitions {', '.join(answer.stdout.split())}.")


def _wandb() -> Iterator[Finding]:
    from offline_rl._runs import wandb_logger

    try:
        if not wandb_logger.has_key():
            yield Finding("wandb", "note", "There is no API key. To use --wandb, run `wandb login`.")
            return
        obstacle = wandb_logger.obstacle()
        if obstacle:
            fix = "Check the network and WANDB_BASE_URL, or upload from another machine with `offline-rl sync`."
            yield Finding("wandb", "problem", f"There is an API key, but {obstacle}. {fix}")
        else:
            yield Finding("wandb", "ok", "There is an API key, and the server answers.")
    finally:
        wandb_logger.end_service()


def _home() -> Iterator[Finding]:
    folder = home()
    move = "set OFFLINE_RL_HOME to another folder"
    existing = next(level for level in (folder, *folder.parents) if os.path.lexists(level))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        yield Finding("home", "problem", f"Cannot write to {folder} ({error.strerror}). Mend that, or {move}.")
        return
    yield Finding("home", "ok", f"Stores go in {folder}.")
    fault = lock_fault(folder)
    yield Finding("locks", "problem", fault) if fault else Finding("locks", "ok", "File locks work there.")
    free = shutil.disk_usage(existing).free
    message = f"{free / 1e9:,.1f} GB is free there."
    if free >= LITTLE_SPACE:
        yield Finding("space", "ok", message)
    else:
        message += f" An official dataset can take 3 GB, and its store as much again. Free some space, or {move}."
        yield Finding("space", "problem" if free < NO_SPACE else "note", message)
