"""Recording a dataset from a random policy or a trained one."""

import copy
import itertools
from collections.abc import Callable, Generator
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Description
from offline_rl._data.environment import build_environment, make_environment
from offline_rl._data.episodes import Episode
from offline_rl._data.space_fields import described
from offline_rl._runs.folder import Run

Act = Callable[[list[Any], np.random.Generator], Any]
"""From the episode's observations so far."""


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
            action = self.act(observations, rng)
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
    run: Run, which: str, noise: float, episodes: int | None, steps: int | None, seed: int
) -> Recording:
    path = run.saved_policy(which)
    import torch

    from offline_rl._policy import read_policy
    from offline_rl._training.evaluation import as_action

    policy, step = read_policy(path)
    dataset, shapes = run.record.dataset, policy.actor.shapes

    @torch.no_grad()
    def act(observations: list[Any], rng: np.random.Generator) -> Any:
        first, *others = observations[-policy.observation_scaler.frames :]
        history = policy.new_history(first)
        for observation in others:
            history.add(policy.arrays_of(observation))
        action = policy.actor.act(policy.observation_scaler(policy.stack([history])))
        if not shapes.discrete:
            action += torch.from_numpy(rng.normal(0, noise, action.shape)).float()
        elif rng.random() < noise:
            action[0] = int(rng.integers(shapes.actions))
        return as_action(policy.action_scaler.from_unit(action)[0].numpy())

    origin = {"kind": "collect", "run": run.record.id, "policy": which, "step": step, "noise": noise, "seed": seed}
    spec = dataset.scoring_environment
    return Recording(make_environment(dataset), act, episodes, steps, seed, environment=spec, source=origin)


class Replay:
    """A source of what an online run saw, up to its last checkpoint: whole episodes, from its first."""

    def __init__(self, run: Run, episodes: int | None, steps: int | None) -> None:
        if not run.is_online or not run.checkpoints():
            raise OfflineRLError(f"{run.path} has not acted in an environment. Pass a sac, dqn or fine-tuning run.")
        dataset = run.record.dataset
        if texts := [field.label("observation") for field in dataset.observations if field.kind == "text"]:
            raise OfflineRLError(f"{run.path} did not keep the text in {texts[0]}. Record its policy with --run.")
        from offline_rl._training.checkpoints import read_checkpoint

        self.run, self.count, self.rows = run, episodes, read_checkpoint(run.checkpoints()[-1])[1]["env_steps"]
        self.expected_steps = min(steps or self.rows, self.rows)
        origin = {"kind": "collect", "run": run.record.id, "policy": "replay"}
        self.description = Description.model_validate(dataset.model_dump() | {"source": origin, "notes": ()})

    def episodes(self) -> Generator[Episode, None, None]:
        from offline_rl._replay.experience import saved_steps

        done, groups = 0, itertools.groupby(saved_steps(self.run.experience_path, self.rows), key=lambda pair: pair[0])
        for number, group in itertools.islice(groups, self.count):
            observations, actions, rewards, terminations, truncations, following = zip(
                *(s for _, s in group), strict=True
            )
            fields = [np.array(values) for values in zip(*observations, following[-1], strict=True)]
            flags = np.array(terminations), np.array(truncations)
            yield Episode(f"episode {number}", fields, [np.array(actions)], np.array(rewards), *flags)
            if (done := done + len(rewards)) >= self.expected_steps:
                return
