"""Recording a dataset from a random policy or a trained one, or from what an online run saw."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.agents import NoisyAgent
from offline_rl._envs.make import build_environment, description_of, make_environment
from offline_rl._envs.rollout import MOST_ENVIRONMENTS, Agent, Outcome, Rollout, episode_generator
from offline_rl._replay.online_buffer import saved_steps
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Description
from offline_rl._schema.specs import Spec
from offline_rl._store.source import Episode
from offline_rl._train.building import saved_policy
from offline_rl._train.checkpoints import read_checkpoint


class RandomAgent:
    def __init__(self, space: gym.Space) -> None:
        self.space = space

    def start(self, seeds: Sequence[int], infos: Sequence[Mapping[str, Any]]) -> None:
        self.space.seed(int(episode_generator(seeds[0]).integers(2**31)))

    def act(self, observations: Mapping[int, Any], rewards: Mapping[int, float]) -> list[Any]:
        return [self.space.sample()]


@dataclasses.dataclass
class Recording:
    """A source of whole episodes, until there are enough of them or of steps. Episode i resets with `seed + i`."""

    description: Description
    build: Callable[[], gym.Env]
    agent: Agent
    together: int
    most_episodes: int | None
    expected_steps: int
    seed: int

    def episodes(self) -> Generator[Episode, None, None]:
        steps = 0
        seeds = itertools.islice(itertools.count(self.seed), self.most_episodes)
        with contextlib.ExitStack() as stack:
            environments = [stack.enter_context(self.build()) for _ in range(self.together)]
            while group := list(itertools.islice(seeds, self.together)):
                rollout = Rollout(environments, self.agent, group)
                played: list[list[Outcome]] = [[] for _ in group]
                while rollout.running:
                    for number, outcome in rollout.step().items():
                        played[number].append(outcome._replace(info={}))
                for seed, outcomes in zip(group, played, strict=True):
                    yield self._episode(seed - self.seed, outcomes)
                    steps += len(outcomes)
                    if 0 < self.expected_steps <= steps:
                        return

    def _episode(self, number: int, outcomes: list[Outcome]) -> Episode:
        observations, actions, rewards, terminations, truncations, following, _ = zip(*outcomes, strict=True)
        observations += following[-1:]
        return Episode(
            f"episode {number}",
            [np.array(list(map(field.pick, observations))) for field in self.description.observations],
            [np.array(list(map(field.pick, actions))) for field in self.description.actions],
            np.array(rewards),
            np.array(terminations),
            np.array(truncations),
        )


def random_recording(spec: Spec, episodes: int | None, steps: int | None, seed: int) -> Recording:
    origin = {"kind": "collect", "policy": "random", "seed": seed}
    with build_environment(spec) as environment:
        description = description_of(environment, environment=spec, source=origin)
        agent = RandomAgent(environment.action_space)
    return Recording(description, lambda: build_environment(spec), agent, 1, episodes, steps or 0, seed)


def policy_recording(
    run: Run, which: str, noise: float, episodes: int | None, steps: int | None, seed: int
) -> Recording:
    policy, step = saved_policy(run, run.saved_policy(which))
    dataset = run.record.dataset
    origin = {"kind": "collect", "run": run.record.id, "policy": which, "step": step, "noise": noise, "seed": seed}
    with make_environment(dataset) as environment:
        description = description_of(environment, environment=dataset.scoring_environment, source=origin)
    # Whole episodes wait in memory until their group ends, which is too much for images.
    together = 1 if policy.spaces.images else min(episodes or MOST_ENVIRONMENTS, MOST_ENVIRONMENTS)
    agent = NoisyAgent(policy, noise)
    return Recording(description, lambda: make_environment(dataset), agent, together, episodes, steps or 0, seed)


class Replay:
    """A source of what an online run saw, up to its last checkpoint: whole episodes, from its first."""

    def __init__(self, run: Run, episodes: int | None, steps: int | None) -> None:
        if not run.is_online or not run.checkpoints():
            raise OfflineRLError(f"{run.path} has not acted in an environment. Pass an online or fine-tuning run.")
        dataset = run.record.dataset
        for field in dataset.observations:
            if field.kind == "text":
                label = field.label("observation")
                raise OfflineRLError(f"{run.path} did not keep the text in {label}. Record its policy with --run.")
        self.run = run
        self.most_episodes = episodes
        self.saved_steps = read_checkpoint(run.checkpoints()[-1])[1]["env_steps"]
        self.expected_steps = min(steps or self.saved_steps, self.saved_steps)
        if steps and steps > self.saved_steps:
            warn(f"{run.path} has taken only {self.saved_steps:,} steps, so the dataset has no more.")
        origin = {"kind": "collect", "run": run.record.id, "policy": "replay"}
        self.description = Description.model_validate(
            dataset.model_dump() | {"source": origin, "notes": (), "measures": {}}
        )

    def episodes(self) -> Generator[Episode, None, None]:
        done = 0
        by_episode = itertools.groupby(saved_steps(self.run.experience_path, self.saved_steps), key=lambda row: row[1])
        for number, rows in itertools.islice(by_episode, self.most_episodes):
            steps = [step for *_, step in rows]
            observations, actions, rewards, terminations, truncations, following = zip(*steps, strict=True)
            yield Episode(
                f"episode {number}",
                [np.array(values) for values in zip(*observations, following[-1], strict=True)],
                [np.array(values) for values in zip(*actions, strict=True)],
                np.array(rewards),
                np.array(terminations),
                np.array(truncations),
            )
            done += len(steps)
            if done >= self.saved_steps and number + 1 < (self.most_episodes or 0):
                warn(f"{self.run.path} has only {number + 1:,} episodes, so the dataset has no more.")
            if done >= self.expected_steps:
                return
