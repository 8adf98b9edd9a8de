"""Scoring a run's saved policy."""

from pathlib import Path
from typing import Any

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.resolve import resolve
from offline_rl._config.settings import Settings
from offline_rl._runs.folder import Run

DEFAULT_EPISODES = 10


def protocol_of(run: Run, episodes: int | None, seed: int | None) -> Settings:
    """By default the run's own evaluation episodes, which reproduces its logged score."""
    protocol = {
        "eval_episodes": episodes or run.settings.eval_episodes or DEFAULT_EPISODES,
        "eval_seed": run.settings.eval_seed if seed is None else seed,
    }
    return resolve(run.record.algorithm, protocol)


def score(run: Run, path: Path, settings: Settings) -> dict[str, Any]:
    from offline_rl._data.environment import NoEnvironment
    from offline_rl._policy import read_policy
    from offline_rl._training.evaluation import Evaluator
    from offline_rl._training.hardware import choose_device, choose_threads, tuned

    dataset, attempts = run.record.dataset, run.attempts.read()
    try:
        evaluator = Evaluator(dataset, settings.eval_episodes, settings.eval_seed)
    except NoEnvironment as error:
        raise OfflineRLError(
            f"Cannot score {run.path} without its environment. {error} --offline needs none."
        ) from None
    with evaluator, tuned(choose_device("cpu"), choose_threads(attempts[-1]["threads"] if attempts else 1)):
        policy, step = read_policy(path)
        rollouts = evaluator.run(policy)
    mean = float(rollouts.returns.mean())
    return {
        "run": str(run.path),
        "policy": path.stem if path.stem in ("last", "best") else "kept",
        "step": step,
        "episodes": settings.eval_episodes,
        "seed": settings.eval_seed,
        "mean_return": mean,
        "std_return": float(rollouts.returns.std()),
        "returns": rollouts.returns.tolist(),
        "discounted_return": rollouts.discounted_return(run.settings.discount),
        "mean_length": rollouts.mean_length,
        "dataset_mean_return": dataset.mean_return,
        "normalized_score": dataset.reference.score(mean) if dataset.reference else None,
        "reference": dataset.reference.model_dump() if dataset.reference else None,
    }
