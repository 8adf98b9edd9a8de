"""Whether this torch can really run on this machine's GPU, and which build can."""

import os
import shlex
import subprocess
import sys
import warnings
from typing import NamedTuple

import torch

from offline_rl._core.errors import first_line

# The oldest NVIDIA driver that runs each major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    driver: int


class Build(NamedTuple):
    version: str
    cuda: str | None
    architectures: list[str]
    """As torch lists them: `sm_80` is machine code, and `compute_80` is compiled for any later GPU when first run."""


def why_gpu_is_unusable(index: int = 0) -> str | None:
    """The cause and the fix. None if the GPU works, and also if there is none, or none that this job may use."""
    with warnings.catch_warnings(action="ignore"):  # torch's own warnings say the same at length.
        if torch.cuda.is_available():
            if index >= torch.cuda.device_count() or not (failure := _trial(index)):
                return None
        else:
            failure = "torch cannot start CUDA"
        build = Build(torch.__version__, torch.version.cuda, torch.cuda.get_arch_list())
    if not (gpus := visible_gpus()[index : index + 1]):
        return f"GPU {index} does not work: {failure}. Check it with nvidia-smi." if torch.cuda.is_available() else None
    return mismatch(build, gpus[0]) or f"The {gpus[0].name} does not work: {failure}. Check it with nvidia-smi."


def mismatch(build: Build, gpu: Gpu) -> str | None:
    if build.cuda is None:
        cause = f"torch {build.version} is a CPU build, so it cannot use the {gpu.name}"
    elif build.architectures and not any(_runs_on(code, gpu) for code in build.architectures):
        capability = ".".join(map(str, gpu.capability))
        cause = f"torch {build.version} has no kernels for the {gpu.name} (compute capability {capability})"
    elif gpu.driver < (oldest := _OLDEST_DRIVER.get(int(build.cuda.partition(".")[0]), 0)):
        cause = f"torch {build.version} needs NVIDIA driver {oldest} or later, and this machine has {gpu.driver}"
    else:
        return None
    return f"{cause}. {_fix(gpu)}"


def visible_gpus() -> list[Gpu]:
    """What the driver reports, which needs no working torch."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=15, check=True).stdout
        rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines() if line.strip()]
        found = {
            (index, uuid): Gpu(name, divmod(round(10 * float(capability)), 10), int(driver.partition(".")[0]))
            for index, uuid, name, capability, driver in rows
        }
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(found.values())
    wanted = chosen.replace(",", " ").split()
    return [gpu for one in wanted for (index, uuid), gpu in found.items() if one == index or uuid.startswith(one)]


def _trial(index: int) -> str | None:
    """A build without kernels for a GPU still calls it available, and fails at the first operation."""
    try:
        ones = torch.ones(2, 2, device=torch.device("cuda", index))
        (ones @ ones).sum().item()
    except RuntimeError as error:
        return first_line(error)
    return None


def _runs_on(code: str, gpu: Gpu) -> bool:
    kind, _, number = code.partition("_")
    built_for = divmod(int(number.rstrip("af") or 0), 10)
    return built_for <= gpu.capability and (kind == "compute" or built_for[0] == gpu.capability[0])


def _fix(gpu: Gpu) -> str:
    """The CUDA 12.6 build covers compute capabilities 5.0 to 9.0, and the CUDA 13.0 build 7.5 and later."""
    if gpu.capability < (5, 0):
        return "No current torch supports it. Use device=cpu."
    if gpu.capability >= (7, 5) and gpu.driver >= _OLDEST_DRIVER[13]:
        cuda = "13.0"
    elif gpu.capability < (10, 0) and gpu.driver >= _OLDEST_DRIVER[12]:
        cuda = "12.6"
    else:
        newer = _OLDEST_DRIVER[13 if gpu.capability >= (7, 5) else 12]
        return f"Ask for NVIDIA driver {newer} or later, or use device=cpu."
    options = (
        f"--python {shlex.quote(sys.executable)} --torch-backend cu{cuda.replace('.', '')} --reinstall-package torch"
    )
    return f"Install its CUDA {cuda} build with `pip install uv && uv pip install {options} 'torch>=2.11'`."
