"""One run's algorithm, joined to its data and its random streams: all that decides the next update."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.batch import Rows
from offline_rl._core.random import Random, Stream
from offline_rl._core.tensor_files import with_prefix
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.columns import Columns
from offline_rl._replay.experience import Experience
from offline_rl._replay.holdout import best_mask, held_out_mask, rows_of
from offline_rl._replay.sampling import Pool, PrioritisedSampler, RememberingSampler, UniformSampler
from offline_rl._replay.transitions import MOST_VALUES_AHEAD, BatchOptions, Transitions
from offline_rl._replay.units import Scalers
from offline_rl._runs.run import Run
from offline_rl._settings.registry import Entry
from offline_rl._settings.schema import OnlineSettings, Settings
from offline_rl._store.store import Store
from offline_rl._train.building import Seeds, build_algorithm, moved
from offline_rl._train.cuda_graphs import Graphs
from offline_rl._train.online import Explorer, env_steps_before, explorer_for, most_env_steps
from offline_rl._train.prioritised import scores_of, td_rows
from offline_rl._train.requirements import held_out_episodes
from offline_rl._train.updater import Updater
from offline_rl.algorithms import CriticAlgorithm, DataSummary


class TrainingData:
    """A store as runs train on it. Runs that hold out the same episodes and scale alike share one."""

    def __init__(self, store: Store, settings: Settings) -> None:
        columns, held = Columns.of(store), held_out_mask(store, held_out_episodes(settings, store.manifest))
        trained_on = best_mask(store, ~held, getattr(settings, "best_fraction", 1))
        allowed = None if trained_on.all() else torch.from_numpy(rows_of(store, trained_on))
        self.held_out = torch.from_numpy(rows_of(store, held)) if held.any() else None
        scalers = Scalers.fitted(
            store.manifest, columns, allowed, settings.frame_stack, settings.normalize_observations
        )
        columns.expect_random_access()
        self.transitions = Transitions(columns, scalers, BatchOptions(settings.discount), allowed)


class Learner:
    """Batches are built on the host, whatever the algorithm's device."""

    def __init__(self, run: Run, entry: Entry, data: TrainingData | None, device: torch.device) -> None:
        self.run, self.entry, self.device, self.step = run, entry, device, 0
        self.settings = settings = run.settings_as(entry.settings_class)
        self.seeds, dataset = Seeds.of(settings.seed), run.record.dataset
        scalers = data.transitions.scalers if data else Scalers.fitted(dataset, None, None, settings.frame_stack)
        self.scalers = scalers
        self.algorithm = moved(build_algorithm(entry.algorithm, settings, scalers.spaces), device)
        if data:
            statistics = scalers.observations.mean, scalers.observations.std
            with torch.no_grad():
                self.algorithm.fit_to_data(DataSummary(dataset.returns.min, dataset.returns.max, *statistics))
        on_device = scalers if device.type == "cpu" else scalers.on(device)
        self.policy = PolicyModule(self.algorithm.actor, on_device.observations, on_device.actions)
        self.options = BatchOptions.of(settings, dataset, self.algorithm.needs, run.is_online)
        self.data = data.transitions.with_options(self.options) if data else None
        self.held_out = data.held_out if data else None

        self.explorer: Explorer | None = None
        if run.is_online:
            online = cast(OnlineSettings, settings)
            size = min(online.replay_size, most_env_steps(online, dataset))
            experience = Experience(scalers, self.options, size, run.experience_path)
            self.explorer = explorer_for(online)(online, dataset, self.policy, experience, self.seeds.acting)
        self.sampler, self.row_stream = self._sampler(), Stream(self.seeds.rows)
        self.updater = Updater(self.algorithm, Stream(self.seeds.noise, device))
        self._preparing = Stream(self.seeds.acting + 1, device)
        self.graphs = Graphs(device, self.updater.state)
        values = settings.batch_size * self.options.spec.length * self.policy.spaces.observation_size
        one_by_one = self.explorer or self.resamples or self.algorithm.draws_alone
        self._batches_at_once = 1 if one_by_one else min(MOST_VALUES_AHEAD // values, 64)
        self._drawn: dict[int, Rows] = {}

    @property
    def resamples(self) -> bool:
        """Whether a sampler chooses the rows of the TD loss."""
        return getattr(self.settings, "sampler", "uniform") != "uniform"

    def _sampler(self) -> UniformSampler:
        size, pools = self.settings.batch_size, []
        if self.data:
            logged = int(size * self.explorer.settings.offline_fraction) if self.explorer else size
            pools.append(Pool(self.data, logged, self.data.count))
            size -= logged
        if self.explorer:
            pools.append(Pool(self.explorer.experience, size, self.explorer.experience.size))
        if self.algorithm.needs.remembers_rows:
            return RememberingSampler(pools, self.algorithm.needs)
        if not getattr(self.settings, "priority", None):
            return UniformSampler(pools)
        algorithm = cast(CriticAlgorithm, self.algorithm)
        return PrioritisedSampler(pools, algorithm.settings, algorithm.critics.members)

    def update(self, until: int, on_env_step: Callable[[], None] = lambda: None) -> None:
        """Take the environment steps that come before the next update, and make it. One call makes one update."""
        if self.explorer:
            self._explore(self.explorer, on_env_step)
        inputs: tuple[Any, ...]
        if self._batches_at_once > 1 and not self.row_stream.generator:
            inputs = (self._batch_drawn_ahead(),)
        else:
            random = self.row_stream.at(self.step)
            inputs = self._prepared(self.sampler.uniform(random)), *(self._candidates(random) if self.resamples else ())
        number = self.step + 1
        variant = self.updater.variant(number, 1) if self.graphs.capture else None
        scores = self.graphs.run(variant, self.seeds.noise + number, self._update, *inputs)
        if any(pool.priorities for pool in self.sampler.pools):
            self.sampler.refresh(scores)
        self.step = number

    def _prepared(self, rows: Rows) -> Rows:
        if not self.algorithm.draws_alone:
            return rows
        torch.default_generator.manual_seed(self.seeds.rows + self.step)  # A user's `annotate_batch` may draw from it.
        prepared = self.updater.prepared(rows, self._preparing.at(self.step))
        if self.algorithm.needs.notes:
            cast(RememberingSampler, self.sampler).keep(rows["notes"], prepared["notes"].cpu())
        return prepared

    def _batch_drawn_ahead(self) -> Rows:
        """A batch follows from its update's number alone, so drawing many at once only spares their overhead."""
        if self.step not in self._drawn:
            assert self.data
            first = self.step - self.step % self._batches_at_once
            steps = range(first, first + self._batches_at_once)
            rows = self.data.sample(self.settings.batch_size, self.row_stream.at(torch.tensor(steps)))
            batches = zip(*(values.unbind() for values in rows.values()), strict=True)
            self._drawn = {
                step: dict(zip(rows, batch, strict=True)) for step, batch in zip(steps, batches, strict=True)
            }
        return self._drawn.pop(self.step)

    def _update(self, *inputs: Any) -> Tensor | None:
        return self.updater(self.step + 1, *inputs)

    def _explore(self, explorer: Explorer, on_step: Callable[[], None]) -> None:
        experience = explorer.experience
        while experience.rows < env_steps_before(self.step + 1, explorer.settings):
            first, returns = experience.rows, explorer.step(on_step)
            self.sampler.admit(np.arange(first, experience.rows) % experience.size)
            for episode_return in returns:
                self.updater.means.add({"episode_return": torch.tensor(episode_return, device=self.device)})

    def _candidates(self, random: Random) -> tuple[Rows, Tensor]:
        algorithm = cast(CriticAlgorithm, self.algorithm)
        if not isinstance(self.sampler, PrioritisedSampler):
            candidates = self.sampler.uniform(random, algorithm.settings.laber_factor)
            return candidates, torch.ones(1, len(candidates["action"]))
        if self.step == 0 and self.data:

            def score(rows: Rows) -> Tensor:
                on_device = {name: values.to(self.device) for name, values in rows.items()}
                return scores_of(algorithm, td_rows(algorithm, on_device, 1, self.updater.noise.at(-1)))

            torch.default_generator.manual_seed(self.seeds.noise)
            self.sampler.score_all(self.data, score)
        return self.sampler.candidates(random, progress=(self.step + 1) / self.settings.steps)

    def _streams(self) -> dict[str, Stream]:
        return {"generator.rows": self.row_stream, "generator.noise": self.updater.noise}

    @property
    def has_saved_generators(self) -> bool:
        return any(stream.generator for stream in self._streams().values())

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = self.updater.state() | {f"sampler.{name}": one for name, one in self.sampler.state().items()}
        tensors |= {name: stream.generator.get_state() for name, stream in self._streams().items() if stream.generator}
        record = {"step": self.step}
        if self.explorer:
            tensors |= self.explorer.saved_state()
            record["env_steps"] = self.explorer.experience.rows
        return tensors, record

    def restore(self, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        self.updater.restore(tensors)
        self.step = record["step"]
        self.sampler.restore(with_prefix("sampler.", tensors))
        for name, stream in self._streams().items():
            if name in tensors and self.device.type == "cpu":  # A CUDA graph cannot draw from such a generator.
                stream.generator = torch.Generator().set_state(tensors[name])
        if self.explorer:
            self.explorer.restore(tensors, record["env_steps"])

    def start_from(self, tensors: Mapping[str, Tensor]) -> None:
        """Take another run's weights and its optimiser's moments. Schedules start again."""
        kept = {name: one for name, one in tensors.items() if name.startswith(("algorithm.", "optimiser."))}
        self.updater.restore(kept | {"algorithm.updates": self.algorithm.updates})

    def close(self) -> None:
        if self.explorer:
            self.explorer.close()
