"""This process: the cores and GPUs that it may use, and its garbage collector."""

import atexit
import gc
import itertools
import os
import re
import subprocess


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. UUIDs are used because nvidia-smi and CUDA may number GPUs differently."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        return list(itertools.takewhile(lambda name: name != "-1", names))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for card in re.split(r"^GPU ", listing, flags=re.MULTILINE):
        # A card that MIG has split is listed first, with its parts below it. Only the parts can be used.
        names = re.findall(r"UUID: ([^)\s]+)", card)
        gpus += names[1:] or names
    return gpus


def collect_garbage_less() -> None:
    """Importing torch makes a million objects that stay, and looking through them costs over a second a command."""
    gc.set_threshold(50_000, 10, 10)
    atexit.register(gc.freeze)
