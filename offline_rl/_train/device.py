"""Choosing the device and the threads, setting torch up for them, and saying why a GPU cannot be used."""

import contextlib
import ctypes
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.process import usable_cores
from offline_rl.nets.linear import cpu_capabilities

CPU = torch.device("cpu")
MOST_DEFAULT_THREADS = 8
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The oldest NVIDIA driver that runs each major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}


def gpu_device(index: int) -> torch.device:
    return torch.device("cuda", index)


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    index = int(name.partition(":")[2] or 0)
    fault = why_gpu_is_unusable(index)
    # A job that was given a GPU must not spend its time limit on the CPU.
    if fault and (name != "auto" or os.environ.get("SLURM_JOB_GPUS")):
        raise OfflineRLError(f"{fault} Or set device=cpu.")
    if fault:
        warn(f"{fault} This run uses the CPU.")
    if name == "auto" and (fault or not torch.cuda.is_available()):
        return CPU
    count = torch.cuda.device_count()
    if index >= count:
        raise OfflineRLError(f"device={name}, but torch {torch.__version__} sees {count} GPUs. Use device=auto.")
    return gpu_device(index)


def generator_of(device: torch.device) -> torch.Generator:
    """The one that torch's own functions draw from."""
    return torch.default_generator if device == CPU else torch.cuda.default_generators[torch.cuda.current_device()]


def choose_threads(wanted: int | None, most: int | None = None) -> int:
    return min(wanted or min(torch.get_num_threads(), MOST_DEFAULT_THREADS), most or usable_cores())


def gpu_memory(device: torch.device) -> int:
    """The bytes that this process may still take: what is free, and no more than its share."""
    free, total = torch.cuda.mem_get_info(device)
    sharers = os.environ.get("OFFLINE_RL_GPU_SHARE", "")
    return min(free, total // max(int(sharers) if sharers.isdecimal() else 1, 1))


@contextlib.contextmanager
def configure_torch(device: torch.device, threads: int, precision: str = "float32") -> Iterator[None]:
    """Afterwards torch is as it was, and so is its own random generator."""
    _keep_freed_memory()
    _warn_of_precision(device, precision)
    with contextlib.ExitStack() as undo:
        # Denormals, which Adam's moments decay into, are many times slower to multiply. Threads inherit this flag, so
        # it is set before any work starts them.
        torch.set_flush_denormal(True)
        undo.callback(torch.set_flush_denormal, False)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.enter_context(torch.random.fork_rng(devices=[]))
        if device != CPU:
            undo.enter_context(torch.cuda.device(device))
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
            # Left to itself, cuDNN convolves in TF32, with kernels that add in no fixed order.
            for flag, value in {"allow_tf32": precision == "tf32", "deterministic": True, "benchmark": False}.items():
                undo.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
                setattr(torch.backends.cudnn, flag, value)
        yield


def _warn_of_precision(device: torch.device, precision: str) -> None:
    if precision == "float32":
        return
    if device != CPU:
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        flags = cpu_capabilities()
        native = precision == "bfloat16" and any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if not native:
        effect = "changes nothing" if precision == "tf32" else "is emulated, which is slower than float32"
        warn(f"This {'CPU' if device == CPU else 'GPU'} is not known to have {precision}, so it {effect}.")


def _keep_freed_memory() -> None:
    """Stop glibc from handing each update's activations back to the kernel, only to fault them in again."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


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
        available = torch.cuda.is_available()
        if available and index >= torch.cuda.device_count():
            return None
        failure = _trial(index) if available else "torch cannot start CUDA"
        if not failure:
            return None
        build = Build(torch.__version__, torch.version.cuda, torch.cuda.get_arch_list())
    gpus = visible_gpus()[index : index + 1]
    if not gpus:
        return f"GPU {index} does not work: {failure}. Check it with nvidia-smi." if available else None
    return mismatch(build, gpus[0]) or f"The {gpus[0].name} does not work: {failure}. Check it with nvidia-smi."


def mismatch(build: Build, gpu: Gpu) -> str | None:
    oldest = _OLDEST_DRIVER.get(int((build.cuda or "0").partition(".")[0]), 0)
    if build.cuda is None:
        cause = f"torch {build.version} is a CPU build, so it cannot use the {gpu.name}"
    elif build.architectures and not any(_runs_on(code, gpu) for code in build.architectures):
        capability = ".".join(map(str, gpu.capability))
        cause = f"torch {build.version} has no kernels for the {gpu.name} (compute capability {capability})"
    elif gpu.driver < oldest:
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
        gpus = {
            (index, uuid): Gpu(name, divmod(round(10 * float(capability)), 10), int(driver.partition(".")[0]))
            for index, uuid, name, capability, driver in rows
        }
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(gpus.values())
    names = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    return [gpu for name in names for (index, uuid), gpu in gpus.items() if name == index or uuid.startswith(name)]


def _trial(index: int) -> str | None:
    """A build without kernels for a GPU still calls it available, and fails at the first operation."""
    try:
        ones = torch.ones(2, 2, device=gpu_device(index))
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
