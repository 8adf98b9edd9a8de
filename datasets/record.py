"""Record a Hopper dataset in MuJoCo, in Minari's format, with the behaviour policies in `policies/`.

    python datasets/record.py local/hopper/medium-v0 medium --steps 200000
    python datasets/record.py local/hopper/mixed-v0 weak strong --steps 200000

The embedded dataset is made by:

    MINARI_DATASETS_PATH=$PWD/datasets python datasets/record.py builtin/hopper/medium-v0 medium --steps 40000 --compact
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from offline_rl._schema.dataset_ids import RESERVED_GROUPS

POLICIES = Path(__file__).parent / "policies"


def sample_action(weights: dict[str, np.ndarray], observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each policy is a tanh-Gaussian with two ReLU layers."""
    hidden = observation
    for layer in "01":
        hidden = np.maximum(hidden @ weights[f"w{layer}"] + weights[f"b{layer}"], 0)
    mean, log_std = np.split(hidden @ weights["w2"] + weights["b2"], 2)
    return np.tanh(mean + np.exp(log_std.clip(-5, 2)) * rng.standard_normal(len(mean))).astype(np.float32)


def record(environment: gym.Env, policy: str, steps: int, seed: int) -> Iterator[EpisodeBuffer]:
    """Whole episodes, until there are at least `steps` steps."""
    weights = dict(np.load(POLICIES / f"hopper-{policy}.npz"))
    while steps > 0:
        rng = np.random.default_rng(seed)
        observation, _ = environment.reset(seed=seed)
        observations = [observation]
        rows = []
        terminated = truncated = False
        while not (terminated or truncated):
            action = sample_action(weights, observation, rng)
            observation, reward, terminated, truncated, _ = environment.step(action)
            observations.append(observation)
            rows.append((action, reward, terminated, truncated))
        actions, rewards, terminations, truncations = map(np.array, zip(*rows, strict=True))
        yield EpisodeBuffer(
            seed=seed,
            observations=np.array(observations),
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            infos={},
        )
        steps -= len(rows)
        seed += 1


def compact(path: Path) -> None:
    """Rewrite as float32 without chunks, which is a third of the size."""
    smaller = path.with_suffix(".compact")
    with h5py.File(path) as source, h5py.File(smaller, "w", libver=("v110", "v110")) as target:
        for name, episode in source.items():
            group = target.create_group(name)
            group.attrs.update(episode.attrs)
            for key in ("observations", "actions", "rewards", "terminations", "truncations"):
                values = episode[key][()]
                group[key] = values.astype(np.float32) if values.dtype == np.float64 else values
    smaller.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset_id")
    parser.add_argument(
        "policies", nargs="+", choices=["weak", "medium", "strong"], help="they share the steps equally"
    )
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=100_000, help="the first episode's reset seed")
    parser.add_argument("--compact", action="store_true", help="store float32")
    args = parser.parse_args()
    if args.dataset_id.partition("/")[0] in set(RESERVED_GROUPS) - {"builtin"}:
        parser.error("a recorded dataset must not take an official ID; start it with local/")

    environment = gym.make("Hopper-v5")
    episodes = []
    for policy in args.policies:
        episodes += record(environment, policy, args.steps // len(args.policies), args.seed + len(episodes))
    description = f"Recorded by offline-rl's datasets/record.py with the policies: {', '.join(args.policies)}."
    with warnings.catch_warnings(action="ignore"):  # Minari warns of each optional field left empty.
        dataset = minari.create_dataset_from_buffers(
            args.dataset_id, episodes, env=environment, algorithm_name="SAC", description=description
        )
    if args.compact:
        compact(dataset.storage.data_path / "main_data.hdf5")
        dataset.storage.update_metadata({"dataset_size": dataset.storage.get_size()})
    returns = [episode.rewards.sum() for episode in episodes]
    print(
        f"{len(episodes)} episodes, {dataset.total_steps} steps, return {np.mean(returns):.0f} ± {np.std(returns):.0f}"
    )


if __name__ == "__main__":
    main()
