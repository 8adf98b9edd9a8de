"""Choosing the device and the threads, and setting the process up for small, fast updates."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.paths import usable_cores

MOST_DEFAULT_THREADS = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise OfflineRLError(f"device={name}, but torch {torch.__version__} sees {count} GPUs. Use device=auto.")
    return torch.device("cuda", index)


def choose_threads(wanted: int | None, most: int | None = None) -> int:
    return min(wanted or min(torch.get_num_threads(), MOST_DEFAULT_THREADS), most or usable_cores())


def fits_on(device: torch.device, size: int) -> bool:
    """Whether a dataset of this many bytes leaves half the GPU's free memory for everything else."""
    return device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] // 2


@contextlib.contextmanager
def tuned(device: torch.device, threads: int) -> Iterator[None]:
    _keep_freed_memory()
    before = torch.get_num_threads()
    # Denormals, which Adam's moments decay into, are many times slower to multiply. Threads inherit this flag, so it
    # is set before any work starts them.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        torch.set_num_threads(before)
        torch.set_flush_denormal(False)


def _keep_freed_memory() -> None:
    """Stop glibc from handing each update's activations back to the kernel, only to fault them in again."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
