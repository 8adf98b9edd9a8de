"""Recording a dataset from a random policy or a trained one."""

import copy
import itertools
from collections.abc import Callable, Generator
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._data.environment import build_environment, make_environment
from offline_rl._data.episodes import Episode
from offline_rl._data.space_fields import described
from offline_rl._runs.folder import Run, Which

Act = Callable[[Any, np.random.Generator], Any]


class Recording:
    """A source of whole episodes, until there are enough of them or of steps. Episode i resets with `seed + i`."""

    def __init__(
        self, environment: gym.Env, act: Act, episodes: int | None, steps: int | None, seed: int, /, **facts: Any
    ) -> None:
        self.environment, self.act, self.seed = environment, act, seed
        self.count, self.expected_steps = episodes, steps or 0
        self.description = described(environment.observation_space, environment.action_space, **facts)

    def episodes(self) -> Generator[Episode, None, None]:
        steps = 0
        with self.environment:
            for number in itertools.islice(itertools.count(), self.count):
                yield (episode := self._episode(number))
                steps += len(episode.rewards)
                if 0 < self.expected_steps <= steps:
                    return

    def _episode(self, number: int) -> Episode:
        environment, rng = self.environment, np.random.default_rng([self.seed + number, 1])
        environment.action_space.seed(int(rng.integers(2**31)))
        # Some environments hand back the same array at every step.
        observations, rows = [copy.deepcopy(environment.reset(seed=self.seed + number)[0])], []
        ended = False
        while not ended:
            action = self.act(observations[-1], rng)
            observation, reward, terminated, truncated, _ = environment.step(action)
            observations.append(copy.deepcopy(observation))
            rows.append((action, reward, terminated, truncated))
            ended = terminated or truncated
        actions, rewards, terminations, truncations = zip(*rows, strict=True)
        return Episode(
            f"episode {number}",
            [np.array([field.pick(one) for one in observations]) for field in self.description.observations],
            [np.array([field.pick(one) for one in actions]) for field in self.description.actions],
            np.array(rewards),
            np.array(terminations),
            np.array(truncations),
        )


def random_recording(spec: dict[str, Any], episodes: int | None, steps: int | None, seed: int) -> Recording:
    environment, origin = build_environment(spec), {"kind": "collect", "policy": "random", "seed": seed}
    return Recording(
        environment,
        lambda *_: environment.action_space.sample(),
        episodes,
        steps,
        seed,
        environment=spec,
        source=origin,
    )


def policy_recording(
    run: Run, which: Which, noise: float, episodes: int | None, steps: int | None, seed: int
) -> Recording:
    if not run.policy_path(which).is_file():
        raise OfflineRLError(f"{run.path} has no {which} policy. Train it further, or pass the other --policy.")
    import torch

    from offline_rl._policy import read_policy

    policy, step = read_policy(run.policy_path(which))
    dataset, scaler = run.record.dataset, policy.action_scaler

    @torch.no_grad()
    def act(observation: Any, rng: np.random.Generator) -> np.ndarray:
        action = policy.actor.act(policy.observation_scaler(policy.stack([observation])))
        return scaler.from_unit(action + torch.from_numpy(rng.normal(0, noise, action.shape)).float())[0].numpy()

    origin = {"kind": "collect", "run": run.record.id, "policy": which, "step": step, "noise": noise, "seed": seed}
    spec = dataset.eval_environment or dataset.environment
    return Recording(make_environment(dataset), act, episodes, steps, seed, environment=spec, source=origin)
