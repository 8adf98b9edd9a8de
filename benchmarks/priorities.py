"""One draw and one update of 256 among a million priorities, beside a pure-Python segment tree and TorchRL's.

    python benchmarks/priorities.py

TorchRL's compiled tree loads only with the torch that it was built for. Elsewhere its row is left out.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torchrl.data import PrioritizedSampler, TensorStorage

from offline_rl.samplers import PERSampler

SIZE = 10**6
BATCH_SIZE = 256
ALPHA = 0.6
BETA = 0.4
ROUNDS = 21
CALLS = 100
FIRST = torch.rand(SIZE) + 0.01
NEW = torch.rand(BATCH_SIZE) + 0.01


def with_python() -> Callable[[], object]:
    """Sums only, in a list: the usual one keeps a second tree, of minima, and is slower."""
    leaves = 1 << SIZE.bit_length()
    new = NEW.tolist()
    tree = [0.0] * leaves + (FIRST**ALPHA).tolist() + [0.0] * (leaves - SIZE)
    for node in reversed(range(1, leaves)):
        tree[node] = tree[2 * node] + tree[2 * node + 1]

    def find(mass: float) -> int:
        node = 1
        while node < leaves:
            node *= 2
            if mass >= tree[node]:
                mass = mass - tree[node]
                node = node + 1
        return node

    def step() -> list[float]:
        nodes = [find(random.random() * tree[1]) for _ in range(BATCH_SIZE)]
        weights = [(SIZE * tree[node] / tree[1]) ** -BETA for node in nodes]
        for node, score in zip(nodes, new, strict=True):
            tree[node] = score**ALPHA
            while node := node // 2:
                tree[node] = tree[2 * node] + tree[2 * node + 1]
        return weights

    return step


def with_sampler(sampler: PERSampler | PrioritizedSampler) -> Callable[[], object]:
    storage = TensorStorage(torch.zeros(SIZE))
    sampler.update_priority(torch.arange(SIZE), FIRST, storage=storage)
    return lambda: sampler.update_priority(sampler.sample(storage, BATCH_SIZE)[0], NEW, storage=storage)


def microseconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        step()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    torch.set_num_threads(1)
    steps = {"offline-rl": with_sampler(PERSampler(ALPHA, BETA)), "pure Python": with_python()}
    try:
        steps["TorchRL, compiled"] = with_sampler(PrioritizedSampler(SIZE, ALPHA, BETA))
    except (ImportError, RuntimeError) as error:
        print(f"TorchRL's tree does not load with torch {torch.__version__}: {error}", file=sys.stderr)
    rounds = [{name: microseconds(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    print("| Tree | Microseconds | Times ours |\n|---|---|---|")
    for name in steps:
        ratio = statistics.median(times[name] / times["offline-rl"] for times in rounds)
        print(f"| {name} | {statistics.median(times[name] for times in rounds):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
