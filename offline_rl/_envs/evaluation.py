# ALIAS: use `_envs/evaluator.py`.

import contextlib
from collections.abc import Callable

import gymnasium as gym

from offline_rl._envs.agents import PolicyAgent, evaluation_mode
from offline_rl._envs.evaluator import Evaluation, ScoredEpisode
from offline_rl._envs.make import make_environment
from offline_rl._envs.rollout import MOST_ENVIRONMENTS, Rollout
from offline_rl._policy.policy import PolicyModule
from offline_rl._schema.manifest import Manifest


class Evaluator(contextlib.AbstractContextManager["Evaluator"]):
    """Runs the same episodes every time: episode i resets with `seed + i`."""

    def __init__(self, dataset: Manifest, episodes: int, seed: int, render_mode: str | None = None) -> None:
        self.dataset, self.render_mode, self.seeds = dataset, render_mode, range(seed, seed + episodes)
        self.environments = self._built()
        self._used = False

    def _built(self) -> list[gym.Env]:
        count = 1 if self.render_mode else min(len(self.seeds), MOST_ENVIRONMENTS)
        return [make_environment(self.dataset, self.render_mode) for _ in range(count)]

    def __exit__(self, *_: object) -> None:
        for environment in self.environments:
            environment.close()

    def require_goals(self, policy: PolicyModule) -> None:
        if policy.actor.takes_goal:
            self._used = True
            Rollout(self.environments, PolicyAgent(policy), self.seeds[:1])

    def run(self, policy: PolicyModule, on_step: Callable[[], None] = lambda: None) -> Evaluation:
        if self._used:  # Some keep state across a reset, such as a sticky action, which a resumed run would lack.
            self.__exit__()
            self.environments = self._built()
        self._used, count, episodes = True, len(self.environments), list[ScoredEpisode]()
        with evaluation_mode(policy):
            for start in range(0, len(self.seeds), count):
                rollout = Rollout(self.environments, PolicyAgent(policy), self.seeds[start : start + count])
                episodes += map(ScoredEpisode, rollout.observations.values())
                while rollout.running:
                    on_step()
                    for number, outcome in rollout.step().items():
                        episodes[start + number].add(outcome.reward, outcome.info)
        return Evaluation(episodes)
