"""An algorithm joined to its data and its random streams: all that decides the next update."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl._algorithms import ALGORITHMS, build
from offline_rl._algorithms.base import CriticAlgorithm, Due
from offline_rl._algorithms.prioritised import scores_of, td_rows
from offline_rl._config.settings import CriticSettings
from offline_rl._data.store import Store
from offline_rl._nets.scalers import shapes_of
from offline_rl._nets.tensor_files import below
from offline_rl._policy import PolicyModule
from offline_rl._replay.columns import Columns
from offline_rl._replay.experience import Experience
from offline_rl._replay.feed import Feed, Pool, PrioritisedFeed
from offline_rl._replay.holdout import split_rows
from offline_rl._replay.transitions import Recipe, Transitions
from offline_rl._replay.units import Units
from offline_rl._runs.folder import Run
from offline_rl._training.exploring import Explorer, env_steps_before
from offline_rl._training.hardware import fits_on
from offline_rl._training.means import Means
from offline_rl._training.requirements import held_out_episodes
from offline_rl._training.updates import Update


class Learner:
    def __init__(self, run: Run, store: Store | None, device: torch.device) -> None:
        self.run, self.device = run, device
        self.settings = settings = run.settings
        weights_seed, rows_seed, self._noise_seed, acting_seed = (
            np.random.SeedSequence(settings.seed).generate_state(4).tolist()
        )
        n_step = settings.n_step if isinstance(settings, CriticSettings) else 1
        recipe = Recipe(settings.discount, n_step, settings.random_shift, ALGORITHMS[settings.algorithm].needs)
        self.data: Transitions | None = None
        self.held_out: Tensor | None = None
        self.units = self._read(store, recipe) if store else Units.fitted(settings, run.record.dataset, None, None)
        self.units.to(device)
        shapes = shapes_of(self.units.observations, self.units.actions)
        self.algorithm = build(settings, shapes, torch.Generator().manual_seed(weights_seed)).to(device)
        self.policy = PolicyModule(self.algorithm.actor, self.units.observations, self.units.actions)

        self.explorer: Explorer | None = None
        if run.is_online and isinstance(settings, CriticSettings):
            experience = Experience(
                self.units, recipe, min(settings.replay_size, env_steps_before(settings.steps, settings))
            )
            self.explorer = Explorer(settings, run.record.dataset, self.policy, experience, acting_seed)
        self.feed = self._feed(torch.Generator().manual_seed(rows_seed))
        # A CUDA graph advances the device's default generator on each replay, and no other.
        self._noise = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.Generator()
        self._noise.manual_seed(self._noise_seed)
        self._updates: dict[Due, Update] = {}
        self.means, self.step = Means(), 0

    def _read(self, store: Store, recipe: Recipe) -> Units:
        columns, allowed = Columns.of(store), None
        if count := held_out_episodes(self.settings, store.manifest):
            allowed, self.held_out = split_rows(store, count)
        units = Units.fitted(self.settings, store.manifest, columns, allowed)
        columns.expect_random_access()
        if fits_on(self.device, columns.bytes):
            columns.move_to(self.device)
        self.data = Transitions(columns, units, recipe, allowed)
        return units

    def _feed(self, generator: torch.Generator) -> Feed:
        size, pools = self.settings.batch_size, []
        if self.data:
            logged = int(size * self.explorer.settings.offline_fraction) if self.explorer else size
            pools.append(Pool(self.data, logged, self.data.count))
            size -= logged
        if self.explorer:
            pools.append(Pool(self.explorer.experience, size, self.explorer.experience.window))
        if isinstance(self.algorithm, CriticAlgorithm) and self.algorithm.settings.priority:
            return PrioritisedFeed(pools, generator, self.algorithm.settings, self.algorithm.critics.members)
        return Feed(pools, generator)

    def explore(self, on_step: Callable[[], None]) -> None:
        """Take the environment steps that come before the next update."""
        explorer = self.explorer
        while explorer and explorer.experience.rows < env_steps_before(self.step + 1, explorer.settings):
            on_step()
            for priorities in self.feed.pools[-1].priorities:
                priorities.admit(np.array([explorer.experience.rows % explorer.experience.window]))
            if (episode_return := explorer.step()) is not None:
                self.means.add(("episode_return",), torch.tensor([episode_return], device=self.device))

    def update(self) -> None:
        algorithm, feed, due = self.algorithm, self.feed, self.algorithm.due(self.step + 1)
        columns = list(feed.uniform())
        if isinstance(algorithm, CriticAlgorithm) and algorithm.settings.sampler != "uniform":
            due = due._replace(td=False)
            columns += self._candidates(algorithm)
        if due not in self._updates:
            self._updates[due] = Update(algorithm, due, self._noise, self.device)
        metrics, *scores = self._updates[due](*columns)
        if isinstance(feed, PrioritisedFeed):
            feed.refresh(*scores)
        self.means.add(self._updates[due].names, metrics)
        self.step += 1

    def _candidates(self, algorithm: CriticAlgorithm) -> list[Tensor]:
        if not isinstance(self.feed, PrioritisedFeed):
            candidates = self.feed.uniform(algorithm.settings.laber_factor)
            return [*candidates, torch.ones_like(candidates.reward)[None]]
        if self.step == 0 and self.data:
            self.feed.score_all(
                self.data, lambda batch: scores_of(algorithm, td_rows(algorithm, batch, 1, self._noise))
            )
        candidates, importance = self.feed.candidates(progress=(self.step + 1) / self.settings.steps)
        return [*candidates, importance]

    def non_finite(self, weights: bool) -> str | None:
        """The name of a metric that is no longer finite, or with `weights` of such a tensor; None if all is well."""
        tensors = [*self.means.totals(), *(self.algorithm.state_dict().items() if weights else ())]
        return next((name for name, tensor in tensors if not tensor.isfinite().all()), None)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = self.algorithm.state_dict(prefix="algorithm.") | {
            f"noise.{self.device.type}": self._noise.get_state()
        }
        tensors |= {f"feed.{name}": tensor for name, tensor in self.feed.state().items()}
        record = {"step": self.step, "means": self.means.state()}
        if self.explorer:
            tensors["acting"] = self.explorer.generator.get_state()
            record["env_steps"] = self.explorer.experience.rows
        return tensors, record

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(below("algorithm.", tensors))
        self.step = record["step"]
        self.means.restore(record["means"], self.device)
        self.feed.restore(below("feed.", tensors))
        if (noise := tensors.get(f"noise.{self.device.type}")) is not None:
            self._noise.set_state(noise)
        else:  # Saved on another kind of device, whose generator is another algorithm.
            self._noise.manual_seed(self._noise_seed + self.step)
        if self.explorer:
            self.explorer.generator.set_state(tensors["acting"])
            self.explorer.experience.load(self.run.experience_path, record["env_steps"])
            self.explorer.catch_up()

    def start_from(self, tensors: dict[str, Tensor]) -> None:
        """Take another run's weights and Adam's moments. Schedules start again."""
        weights = below("algorithm.", tensors) | {"optimiser.steps": self.algorithm.optimiser.steps}
        self.algorithm.load_state_dict(weights, strict=False)  # A Lagrange multiplier may have come or gone.

    def close(self) -> None:
        if self.explorer:
            self.explorer.environment.close()
