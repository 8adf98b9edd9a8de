"""One run's algorithm, joined to its data and its random streams: all that decides the next update."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.batch import Rows
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random, Stream
from offline_rl._core.tensor_files import with_prefix
from offline_rl._envs.agents import evaluation_mode
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.dataset import TrainingData, fit_scalers
from offline_rl._replay.online_buffer import OnlineBuffer
from offline_rl._replay.sampling import Pool, PrioritisedSampler, RememberingSampler, UniformSampler
from offline_rl._replay.transitions import MOST_VALUES_AHEAD, BatchOptions
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.limits import amounts_of
from offline_rl._settings.populations import why_alone
from offline_rl._settings.registry import RegisteredAlgorithm
from offline_rl._settings.schema import CriticSettings, OnlineSettings, Settings
from offline_rl._train.building import Seeds, build_algorithm
from offline_rl._train.compiled.engine import Engine
from offline_rl._train.cuda_graphs import Graphs
from offline_rl._train.device import CPU
from offline_rl._train.online import Explorer, env_steps_before, most_env_steps
from offline_rl._train.prioritised import scores_of, td_rows
from offline_rl._train.relabelling import Labels
from offline_rl._train.updater import Updater
from offline_rl.algorithms.base import CriticAlgorithm, DataSummary, annotated

MOST_BATCHES_AHEAD = 64


class Learner:
    """Batches are built on the host, whatever the algorithm's device."""

    def __init__(
        self,
        run: Run,
        entry: RegisteredAlgorithm,
        data: TrainingData | None,
        device: torch.device,
        phase: Settings | None = None,
    ) -> None:
        """With `phase`, it trains one of the run's phases, which has those settings."""
        dataset = run.record.dataset
        settings = phase or run.settings_as(entry.settings_class)
        self.is_online = run.is_online and not phase
        self.run = run
        self.entry = entry
        self.settings = settings
        self.device = device
        self.seeds = Seeds.of(settings.seed)
        self.step = 0

        self.scalers = data.transitions.scalers if data else fit_scalers(dataset, None, None, settings.frame_stack)
        self.algorithm = build_algorithm(entry.algorithm, settings, self.scalers.spaces, device)
        on_device = self.scalers if device.type == "cpu" else self.scalers.on(device)
        self.policy = PolicyModule(self.algorithm.actor, on_device, self.algorithm.action_limits)
        limits = self.algorithm.action_limits
        if limits:
            limits.change.copy_(on_device.actions.in_half_ranges(amounts_of(settings, "max_action_change", dataset)))
            limits.distance.copy_(
                on_device.actions.in_half_ranges(amounts_of(settings, "max_action_distance", dataset))
            )
        if data and not self.needs_preparing:
            self._fit_to(dataset)
        self.updater = Updater(self.algorithm, Stream(self.seeds.noise, device))
        self.engine = Engine(self.updater)
        self.graphs = Graphs(device, self.updater.state)

        self.options = BatchOptions.of(settings, dataset, self.algorithm.needs, self.is_online)
        self.data = data.transitions.with_options(self.options) if data else None
        self.guard = data.guard if data else None
        self.held_out = data.held_out if data else None
        self.explorer = self._explorer(cast(OnlineSettings, settings)) if self.is_online else None
        self.sampler = self._sampler()
        self.row_stream = Stream(self.seeds.rows)
        self._annotation_stream = Stream(self.seeds.acting + 1, device)
        self._resamples = settings.group(CriticSettings).sampler != "uniform"
        self._batches_at_once = 1
        if not (self.explorer or self._resamples or self.algorithm.draws_alone):
            values = settings.batch_size * self.options.spec.length * self.policy.spaces.observation_size
            self._batches_at_once = min(MOST_VALUES_AHEAD // values, MOST_BATCHES_AHEAD)
        self._drawn: dict[int, Rows] = {}

    @property
    def needs_preparing(self) -> bool:
        """Whether it has phases or labels, which must be made before `meet_data` and any update."""
        return bool(self.algorithm._phases) or self.algorithm.relabels

    def meet_data(self, labels: Labels | None) -> None:
        dataset = self.run.record.dataset
        if labels and self.data:
            dataset = labels.manifest(dataset)
            self.options = BatchOptions.of(self.settings, dataset, self.algorithm.needs)
            self.data = labels.transitions(self.data, self.options)
            self.sampler = self._sampler()
            if self.data.running_weight is not None and type(self.sampler) is not UniformSampler:
                raise OfflineRLError(
                    "Rows that are drawn by priority, or with notes, cannot also be drawn by the weights of "
                    "`relabel_episode`. Give only weights of 0 and 1, or set sampler=uniform."
                )
        if self.needs_preparing:
            self._fit_to(dataset)

    @torch.no_grad()
    def _fit_to(self, dataset: Manifest) -> None:
        scaler = self.policy.scalers.observations
        self.algorithm.fit_to_data(DataSummary(dataset.returns.min, dataset.returns.max, scaler.mean, scaler.std))

    def _explorer(self, settings: OnlineSettings) -> Explorer:
        # A reward's zero point is free only while nothing terminates. If new episodes do, an ending is charged all
        # that would have been subtracted after it, which keeps the task what it was.
        ending_reward = 0.0
        if self.data and not self.data.columns.terminated.any():
            steps_after = settings.discount / max(1 - settings.discount, 1e-3)
            ending_reward = -settings.group(CriticSettings).reward_zero * steps_after
        size = min(settings.replay_size, most_env_steps(settings, self.run.record.dataset))
        buffer = OnlineBuffer(self.scalers, self.options, size, self.run.experience_path, ending_reward)
        return Explorer(settings, self.run.record.dataset, self.policy, buffer, self.seeds.acting)

    def _sampler(self) -> UniformSampler:
        size = self.settings.batch_size
        pools = []
        if self.data:
            logged = int(size * self.explorer.settings.offline_fraction) if self.explorer else size
            pools.append(Pool(self.data, logged, self.data.count))
            size -= logged
        if self.explorer:
            pools.append(Pool(self.explorer.buffer, size, self.explorer.buffer.size))
        if self.algorithm.needs.remembers_rows:
            return RememberingSampler(pools, self.algorithm.needs)
        if not self.settings.group(CriticSettings).priority:
            return UniformSampler(pools)
        algorithm = cast(CriticAlgorithm, self.algorithm)
        return PrioritisedSampler(pools, algorithm.settings, algorithm.critics.members)

    def update(self, until: int, check_stop: Callable[[], None] = lambda: None) -> None:
        """Take the environment steps that come before the next update, and make it. One call makes one update."""
        if not self.algorithm.needs.remembers_rows:  # Otherwise drawing the batch has already changed the state.
            self.engine.check_stop = check_stop
        if self.explorer:
            self._explore(self.explorer, check_stop)
        if self._batches_at_once > 1:
            inputs = [self._batch_drawn_ahead()]
        else:
            random = self.row_stream.at(self.step)
            inputs = [self._annotated(self.sampler.uniform(random))]
            inputs += [self._candidates(random)] if self._resamples else []
        number = self.step + 1
        variant = self.updater.variant(number, 1) if self.graphs.enabled else None
        scores = self.graphs.run(
            variant, self.seeds.noise + number, lambda *batch: self.engine(number, *batch), *inputs
        )
        if any(pool.priorities for pool in self.sampler.pools):
            self.sampler.refresh(scores)
        self.step = number

    def _explore(self, explorer: Explorer, check_stop: Callable[[], None]) -> None:
        buffer = explorer.buffer
        while buffer.rows < env_steps_before(self.step + 1, explorer.settings):
            first = buffer.rows
            for episode_return in explorer.play(check_stop):
                self.updater.means.add({"episode_return": torch.tensor(episode_return, device=self.device)})
            self.sampler.admit(np.arange(first, buffer.rows) % buffer.size)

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

    def _annotated(self, rows: Rows) -> Rows:
        if not self.algorithm.draws_alone:
            return rows
        torch.default_generator.manual_seed(self.seeds.rows + self.step)  # A user's `annotate_batch` may draw from it.
        with torch.no_grad(), evaluation_mode(self.algorithm):
            result = annotated(self.algorithm, self.on_device(rows), self._annotation_stream.at(self.step))
        if self.algorithm.needs.notes:
            cast(RememberingSampler, self.sampler).keep(rows["notes"], result["notes"].cpu())
        return result

    def _candidates(self, random: Random) -> Rows:
        """The rows that a sampler offers the TD loss, with their `importance` weights."""
        algorithm = cast(CriticAlgorithm, self.algorithm)
        if not isinstance(self.sampler, PrioritisedSampler):
            candidates = self.sampler.uniform(random, algorithm.settings.laber_factor)
            return candidates | {"importance": torch.ones(1, len(candidates["action"]))}

        def score(rows: Rows) -> Tensor:
            return scores_of(algorithm, td_rows(algorithm, self.on_device(rows), 1, self.updater.noise.at(-1)))

        if self.step == 0 and self.data:
            torch.default_generator.manual_seed(self.seeds.noise)
            self.sampler.score_all(self.data, score)
        candidates, importance = self.sampler.candidates(random, progress=(self.step + 1) / self.settings.steps)
        return candidates | {"importance": importance}

    def on_device(self, rows: Rows) -> Rows:
        return {name: values.to(self.device) for name, values in rows.items()}

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = self.updater.state() | {f"sampler.{name}": value for name, value in self.sampler.state().items()}
        record = {"step": self.step, "switches": self.updater.switches()}
        if self.explorer:
            tensors |= self.explorer.saved_state()
            record["env_steps"] = self.explorer.buffer.rows
        return tensors, record

    def restore(self, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        self.step = record["step"]
        self.updater.restore(tensors, record.get("switches"))
        self.sampler.restore(with_prefix("sampler.", tensors))
        if self.explorer:
            self.explorer.restore(tensors, record["env_steps"])

    def start_from(self, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        """Take another run's weights and its optimiser's moments. Schedules start again."""
        kept = {name: tensor for name, tensor in tensors.items() if name.startswith(("algorithm.", "optimiser."))}
        self.updater.restore(kept | {"algorithm.updates": self.algorithm.updates}, record.get("switches"))

    def close(self) -> None:
        self.engine.close()
        if self.explorer:
            self.explorer.close()


def learner_for(
    run: Run, entry: RegisteredAlgorithm, data: TrainingData | None, device: torch.device, phase: Settings | None = None
) -> Learner:
    """Wherever it can, a population does the training on a GPU, even of one run. The learner then stays on the CPU."""
    if not why_alone(phase or run.settings, run.is_online and not phase):
        learner = Learner(run, entry, data, CPU, phase)
        if device == CPU or not learner.algorithm.draws_alone:
            return learner
    return Learner(run, entry, data, device, phase)
