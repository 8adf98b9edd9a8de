"""Choosing the device and the threads, and setting the process up for small, fast updates."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import torch

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.paths import usable_cores
from offline_rl._train.gpus import why_gpu_is_unusable
from offline_rl.nets.linear import cpu_capabilities

MOST_DEFAULT_THREADS = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if fault := why_gpu_is_unusable(int(name.partition(":")[2] or 0)):
        # A job that was given a GPU must not spend its time limit on the CPU.
        if name != "auto" or os.environ.get("SLURM_JOB_GPUS"):
            raise OfflineRLError(f"{fault} Or set device=cpu.")
        warn(f"{fault} This run uses the CPU.")
    if name == "auto" and (fault or not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise OfflineRLError(f"device={name}, but torch {torch.__version__} sees {count} GPUs. Use device=auto.")
    return torch.device("cuda", index)


def choose_threads(wanted: int | None, most: int | None = None) -> int:
    return min(wanted or min(torch.get_num_threads(), MOST_DEFAULT_THREADS), most or usable_cores())


def fits_on(device: torch.device, size: int) -> bool:
    """Whether a dataset of this many bytes leaves half of this process's share of the GPU for everything else."""
    free, total = torch.cuda.mem_get_info(device)
    sharers = os.environ.get("OFFLINE_RL_GPU_SHARE", "")
    return size <= min(free, total // (int(sharers) if sharers.isdecimal() and int(sharers) else 1)) // 2


@contextlib.contextmanager
def tuned(device: torch.device, threads: int, precision: str = "float32") -> Iterator[None]:
    """Torch's own random generator is left as it was, too."""
    _keep_freed_memory()
    _warn_of_precision(device, precision)
    matmul_precision = torch.get_float32_matmul_precision()
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    before = torch.get_num_threads()
    # Denormals, which Adam's moments decay into, are many times slower to multiply. Threads inherit this flag, so it
    # is set before any work starts them.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(before)
        torch.set_flush_denormal(False)
        if device.type == "cuda":
            torch.set_float32_matmul_precision(matmul_precision)


def _warn_of_precision(device: torch.device, precision: str) -> None:
    if precision == "float32":
        return
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        flags = cpu_capabilities()
        native = precision == "bfloat16" and any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if not native:
        effect = "changes nothing" if precision == "tf32" else "is emulated, which is slower than float32"
        warn(f"This {'GPU' if device.type == 'cuda' else 'CPU'} is not known to have {precision}, so it {effect}.")


def _keep_freed_memory() -> None:
    """Stop glibc from handing each update's activations back to the kernel, only to fault them in again."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
