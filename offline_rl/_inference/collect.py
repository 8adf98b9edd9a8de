"""Recording a dataset from a random policy or a trained one."""

import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import build_environment, description_of, make_environment
from offline_rl._envs.rollout import MOST_ENVIRONMENTS, Agent, Outcome, Rollout, episode_generator
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Description
from offline_rl._store.source import Episode


class RandomAgent:
    def __init__(self, space: gym.Space) -> None:
        self.space = space

    def start(self, seeds: Sequence[int], infos: Sequence[Mapping[str, Any]]) -> None:
        (seed,) = seeds
        self.space.seed(int(episode_generator(seed).integers(2**31)))

    def act(self, observations: Mapping[int, Any], rewards: Mapping[int, float]) -> list[Any]:
        return [self.space.sample()]


class Recording:
    """A source of whole episodes, until there are enough of them or of steps. Episode i resets with `seed + i`."""

    def __init__(
        self,
        environments: list[gym.Env],
        agent: Agent,
        episodes: int | None,
        steps: int | None,
        seed: int,
        /,
        **facts: Any,
    ) -> None:
        self.environments, self.agent, self.seed = environments, agent, seed
        self.count, self.expected_steps = episodes, steps or 0
        self.description = description_of(environments[0], **facts)

    def episodes(self) -> Generator[Episode, None, None]:
        steps, seeds = 0, itertools.islice(itertools.count(self.seed), self.count)
        try:
            while group := list(itertools.islice(seeds, len(self.environments))):
                rollout, taken = Rollout(self.environments, self.agent, group), [list[Outcome]() for _ in group]
                while rollout.running:
                    for number, outcome in rollout.step().items():
                        taken[number].append(outcome._replace(info={}))
                for seed, outcomes in zip(group, taken, strict=True):
                    yield self._episode(seed - self.seed, outcomes)
                    if 0 < self.expected_steps <= (steps := steps + len(outcomes)):
                        return
        finally:
            for environment in self.environments:
                environment.close()

    def _episode(self, number: int, outcomes: list[Outcome]) -> Episode:
        observations, actions, rewards, terminations, truncations, following, _ = zip(*outcomes, strict=True)
        return Episode(
            f"episode {number}",
            [
                np.array([field.pick(one) for one in (*observations, following[-1])])
                for field in self.description.observations
            ],
            [np.array([field.pick(one) for one in actions]) for field in self.description.actions],
            np.array(rewards),
            np.array(terminations),
            np.array(truncations),
        )


def random_recording(spec: dict[str, Any], episodes: int | None, steps: int | None, seed: int) -> Recording:
    environment, origin = build_environment(spec), {"kind": "collect", "policy": "random", "seed": seed}
    agent = RandomAgent(environment.action_space)
    return Recording([environment], agent, episodes, steps, seed, environment=spec, source=origin)


def policy_recording(
    run: Run, which: str, noise: float, episodes: int | None, steps: int | None, seed: int
) -> Recording:
    path = run.saved_policy(which)
    from offline_rl._envs.agents import NoisyAgent
    from offline_rl._train.building import saved_policy

    (policy, step), dataset = saved_policy(run, path), run.record.dataset
    # Whole episodes wait in memory until their group ends, which is too much for images.
    count = 1 if policy.spaces.images else min(episodes or MOST_ENVIRONMENTS, MOST_ENVIRONMENTS)
    environments, agent = [make_environment(dataset) for _ in range(count)], NoisyAgent(policy, noise)
    origin = {"kind": "collect", "run": run.record.id, "policy": which, "step": step, "noise": noise, "seed": seed}
    return Recording(environments, agent, episodes, steps, seed, environment=dataset.scoring_environment, source=origin)


class Replay:
    """A source of what an online run saw, up to its last checkpoint: whole episodes, from its first."""

    def __init__(self, run: Run, episodes: int | None, steps: int | None) -> None:
        if not run.is_online or not run.checkpoints():
            raise OfflineRLError(f"{run.path} has not acted in an environment. Pass an online or fine-tuning run.")
        dataset = run.record.dataset
        if texts := [field.label("observation") for field in dataset.observations if field.kind == "text"]:
            raise OfflineRLError(f"{run.path} did not keep the text in {texts[0]}. Record its policy with --run.")
        from offline_rl._train.checkpoints import read_checkpoint

        self.run, self.count, self.rows = run, episodes, read_checkpoint(run.checkpoints()[-1])[1]["env_steps"]
        self.expected_steps = min(steps or self.rows, self.rows)
        if (steps or 0) > self.rows:
            warn(f"{run.path} has taken only {self.rows:,} steps, so the dataset has no more.")
        origin = {"kind": "collect", "run": run.record.id, "policy": "replay"}
        self.description = Description.model_validate(dataset.model_dump() | {"source": origin, "notes": ()})

    def episodes(self) -> Generator[Episode, None, None]:
        from offline_rl._replay.experience_files import saved_steps

        done, groups = 0, itertools.groupby(saved_steps(self.run.experience_path, self.rows), key=lambda row: row[1])
        for number, group in itertools.islice(groups, self.count):
            observations, actions, rewards, terminations, truncations, following = zip(
                *(step for *_, step in group), strict=True
            )
            fields = [np.array(values) for values in zip(*observations, following[-1], strict=True)]
            taken = [np.array(values) for values in zip(*actions, strict=True)]
            flags = np.array(terminations), np.array(truncations)
            yield Episode(f"episode {number}", fields, taken, np.array(rewards), *flags)
            if (done := done + len(rewards)) >= self.expected_steps:
                if done >= self.rows and number + 1 < (self.count or 0):
                    warn(f"{self.run.path} has only {number + 1:,} episodes, so the dataset has no more.")
                return
