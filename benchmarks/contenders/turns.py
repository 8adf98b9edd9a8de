"""What every contender shares: the sizes, and taking turns when `speed.py` asks."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

NAME, VARIANT, DEVICE = sys.argv[1:]
KIND, _, ALGORITHM = NAME.rpartition("-")
KIND = KIND or ("discrete" if ALGORITHM == "dqn" else "continuous")
BATCH_SIZE = 256
WIDTH = 256
LAYERS = 2
PROPOSALS = 10
LOG_EVERY = 100
CRITICS, SEQUENCES, SEQUENCE_LENGTH = 10, 16, 64  # For SAC-N, and for Dreamer.
clock = time.process_time if os.environ.get("CONTENDERS_TIME_CPU") else time.perf_counter

# Libraries print to stdout, so the answers keep a copy of it to themselves.
_answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


def logged(update: Callable[[], dict]) -> Callable[[], None]:
    """Add the cheapest logging that a peer could have: one update's metrics, now and then."""
    steps = 0

    def step() -> None:
        nonlocal steps
        metrics = update()
        steps = steps + 1
        if steps % LOG_EVERY == 0:
            with Path(f"metrics-{os.getpid()}.jsonl").open("a") as file:
                print(json.dumps({name: float(value) for name, value in metrics.items()}), file=file)

    return step


def serve(step: Callable[[], float | None]) -> None:
    """For each line of input, update for that many seconds and answer with the rate.

    `step` may return how many updates it made.
    """
    for _ in range(5 if DEVICE == "cpu" else 50):
        step()
    for line in sys.stdin:
        count = 0
        start = clock()
        while clock() - start < float(line):
            count += step() or 1
        if DEVICE != "cpu":
            torch.cuda.synchronize()
        print(count / (clock() - start), file=_answers)
