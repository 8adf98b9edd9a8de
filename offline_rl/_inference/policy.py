"""What `offline_rl.load_policy` and `offline_rl.load_algorithm` return."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Stream
from offline_rl._inference.logged_values import ValueReader, logged_action, with_last_axis, without_action
from offline_rl._policy.guard import Guard
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.run import Run
from offline_rl._schema.spaces import describe
from offline_rl._train.building import LoadedAlgorithm, saved_guard
from offline_rl._train.requirements import store_of
from offline_rl.algorithms import IQL, Dreamer, EfficientZero
from offline_rl.algorithms.dt import DecisionActor

ROWS_AT_ONCE = 4096


class Decision(NamedTuple):
    """What `Policy.act` gives. Where `in_support` is false, the observation is unlike the log's: hand back control."""

    action: Any
    in_support: Any
    """A bool, or for a batch an array of them."""


class Policy:
    """Call it with one raw observation, or with a batch, for actions in the environment's or the log's units.

    An observation is an array, a Dict or Tuple as the environment gives it, or a mapping from the log's column names.
    A policy with memory, with `prev()` or `frame_stack`, or whose log was filled forward, remembers single observations
    until `reset()`. With `frame_stack`, a batch is [rows, frames, ...]. `reward` is that of the last step, for a policy
    that uses it.
    """

    def __init__(self, module: PolicyModule, run: Run) -> None:
        self._module = module
        self._run = run
        self._dataset = run.record.dataset
        self._reader = ValueReader(self._dataset, "observation")
        self._stream = Stream(0)
        self._calls = 0
        self.reset()

    def __repr__(self) -> str:
        return f"Policy({type(self._module.actor).__name__}, trained on {self._dataset.dataset_id})"

    def reset(self, goal: Any = None) -> None:
        """Call it at the start of each episode. `goal` is the observation to reach, for a policy that takes one."""
        module = self._module
        self._state = module.initial_state(1)
        self._lacks_goal = module.actor.takes_goal and goal is None
        if goal is not None:
            if not module.actor.takes_goal:
                raise OfflineRLError("This policy takes no goal apart from its observation. Call reset() with none.")
            arrays = self._reader.read(goal)
            if not self._reader.is_single(arrays):
                shapes = ", ".join(str(field.shape) for field in self._reader.fields)
                raise OfflineRLError(f"A goal is one observation. Give it the shape {shapes}.")
            self._state = module.with_goal(self._state, [torch.from_numpy(array)[None] for array in arrays])
        self._reader.reset()

    def __call__(self, observation: Any, reward: float | None = None) -> Any:
        """The action, with no guard. A missing or unknown value is an error."""
        arrays = self._reader.read(observation)
        return self._action(arrays, reward, None)

    @torch.no_grad()
    def act(self, observation: Any, reward: float | None = None) -> Decision:
        """The action, and whether to trust it. Where a value is missing, not finite or unknown, there is no action."""
        arrays, is_whole = self._reader.read_with_gaps(observation)
        is_single = self._reader.is_single(arrays)
        frames = 1 if is_single else self._module.observation_scaler.frames
        if not is_single:
            self._reader.require_batch(arrays, frames)
        is_seen: Any = is_whole.reshape(-1, frames).all(axis=1) & math.isfinite(reward or 0)
        in_support = is_seen & self._guard(list(map(torch.from_numpy, arrays)), frames).numpy()
        action = self._action(arrays, reward, torch.from_numpy(is_seen))
        if is_single:
            return Decision(without_action(action, is_seen[0]), bool(in_support[0]))
        return Decision(without_action(action, is_seen), in_support)

    def took(self, action: Any) -> None:
        """Say that this action was taken in place of the policy's last, as by a fallback, or before its first."""
        reader = ValueReader(self._dataset, "action")
        arrays = reader.read(action)
        if any(array.size != field.size for array, field in zip(arrays, reader.fields, strict=True)):
            raise OfflineRLError(f"took() takes one action, {describe(reader.fields)}. Give it that.")
        self._state |= self._module.after_action(list(map(torch.from_numpy, arrays)))

    @functools.cached_property
    def _guard(self) -> Guard:
        return saved_guard(self._run)

    @torch.no_grad()
    def _action(self, arrays: Sequence[np.ndarray], reward: float | None, is_seen: Tensor | None) -> Any:
        if self._lacks_goal:
            raise OfflineRLError("This policy needs a goal. Call reset(goal=OBSERVATION) first.")
        module = self._module
        is_single = self._reader.is_single(arrays)
        random = self._stream.at(self._calls)
        self._calls += 1
        if is_single:
            if reward is None and isinstance(module.actor, DecisionActor) and self._state["actor.step"].item() == 1:
                warn("This policy counts its target return down. Pass each step's reward: policy(observation, reward).")
            flat, frames = module.observe([torch.from_numpy(array)[None] for array in arrays], self._state)
            rewards = torch.tensor([float(reward or 0)])
            actions, following = module.decide(flat, rewards, self._state, random, is_seen=is_seen)
            self._state |= following | (frames if is_seen is None or is_seen.all() else {})
        else:
            self._reader.require_batch(arrays, module.observation_scaler.frames)
            if module.actor.initial_state(1) or module.past:
                raise OfflineRLError("This policy has memory, so it takes one observation at a time, in their order.")
            flat = module.observation_scaler([torch.from_numpy(array) for array in arrays])
            actions, _ = module.decide(flat, torch.zeros(len(flat)), {}, random)
        return logged_action(self._dataset, [action.numpy() for action in actions], is_single)


class TrainedAlgorithm:
    """A run's trained networks, on the CPU, with their values in the log's own units.

    `algorithm` is the torch module, whose attributes, such as `actor` and `critics`, can also be read from this object.
    `policy` is its `Policy`, and `step` the update that it was saved at. Observations and actions are given as a
    `Policy` takes and gives them: one, or a batch.
    """

    def __init__(self, run: Run, loaded: LoadedAlgorithm) -> None:
        self.algorithm = loaded.algorithm
        self.policy = Policy(loaded.policy, run)
        self.step = loaded.step
        self._run = run
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "algorithm"), name)

    def __repr__(self) -> str:
        return f"TrainedAlgorithm({type(self.algorithm).__name__} at update {self.step:,}, from {self._run.path})"

    def encode(self, observations: Any) -> Tensor:
        """Raw observations as the networks take them: flat and normalised, [rows, size]."""
        return self._read_observations(observations)[0]

    def q(self, observations: Any, actions: Any, *, steps_left: Any = None) -> np.ndarray:
        """The discounted return that the critics expect after each action. One observation or action may serve all.

        `steps_left`, for all rows or for each, is needed only if the rewards were shifted and episodes terminate.
        """
        if isinstance(self.algorithm, Dreamer | EfficientZero) or self.algorithm.needs.chunk > 1:
            raise OfflineRLError(f"{self._run.record.algorithm} learned no value of a single action. Use v().")
        flat, is_one_observation = self._read_observations(observations)
        action, is_one_action = self._read_actions(actions)
        if len(flat) != len(action) and 1 not in (len(flat), len(action)):
            raise OfflineRLError(f"There are {len(flat):,} observations and {len(action):,} actions. Pass as many.")
        rows = max(len(flat), len(action))
        inputs = [flat.expand(rows, -1), action.expand(rows, *action.shape[1:])]
        values = self._values(self.algorithm.predicted_value, inputs, steps_left)
        return values[0] if is_one_observation and is_one_action else values

    def v(self, observations: Any, *, steps_left: Any = None) -> np.ndarray:
        """The value network's discounted return from each state; without one, Q of the policy's own action."""
        flat, is_single = self._read_observations(observations)
        values = self._values(self._state_value, [flat], steps_left)
        return values[0] if is_single else values

    def _state_value(self, flat: Tensor) -> Tensor | None:
        if isinstance(self.algorithm, IQL):
            return self.algorithm.state_value(flat).view(-1)
        if isinstance(self.algorithm, EfficientZero):
            return self.algorithm.actor.model.value(flat)
        actor = self.algorithm.actor
        action, _ = actor.step(flat, torch.zeros(len(flat)), actor.initial_state(len(flat)), Stream(0).at(0), False)
        return self.algorithm.predicted_value(flat, action)

    @torch.no_grad()
    def _values(self, function: Callable[..., Any], inputs: list[Tensor], steps_left: Any) -> np.ndarray:
        parts = [function(*rows) for rows in zip(*(tensor.split(ROWS_AT_ONCE) for tensor in inputs), strict=True)]
        if parts[0] is None:
            raise OfflineRLError(f"{self._run.record.algorithm} learned no value of the rewards. Train iql or cql.")
        values = torch.cat(parts).double().numpy()
        if np.shape(steps_left) not in ((), values.shape):
            raise OfflineRLError(f"steps_left has shape {np.shape(steps_left)}. Give one number, or one for each row.")
        if self._loaded.reward_shift:
            # Each step still to come added the shift once, discounted.
            steps = np.asarray(self._steps_left() if steps_left is None else steps_left, dtype=float)
            discount = self._run.settings.discount
            values -= self._loaded.reward_shift * ((1 - discount**steps) / (1 - discount) if discount < 1 else steps)
        return values / self._loaded.reward_scale

    def _steps_left(self) -> float:
        """The number of steps that follow every state, if there is such a number."""
        store = None if self._run.is_online else store_of(self._run)
        if store:
            terminated = store.array("episodes/terminated")
            if self._run.settings.discount < 1 and not terminated.any():
                return math.inf
            if terminated.all() and (store.array("episodes/steps") == 1).all():
                return 1
        raise OfflineRLError(
            f"{self._run.path} trained on shifted rewards, so its values depend on how many steps an episode has "
            "left. Pass steps_left, counting the present step; or steps_left=0, which leaves the shift in."
        )

    def _read_observations(self, observations: Any) -> tuple[Tensor, bool]:
        """A single observation counts as an episode's first, which fills a stack of frames."""
        module = self._loaded.policy
        if module.past:
            raise OfflineRLError(f"The networks of {self._run.path} also read earlier steps. Use its `policy` instead.")
        reader = ValueReader(self._run.record.dataset, "observation")
        arrays = reader.read(observations)
        if reader.is_single(arrays):
            return module.observe([torch.from_numpy(array)[None] for array in arrays], module.initial_state(1))[0], True
        frames = module.observation_scaler.frames
        if frames == 1:
            arrays = with_last_axis(arrays, reader)
        reader.require_batch(arrays, frames)
        return module.observation_scaler([torch.from_numpy(array) for array in arrays]), False

    def _read_actions(self, actions: Any) -> tuple[Tensor, bool]:
        scaler = self._loaded.policy.action_scaler
        reader = ValueReader(self._run.record.dataset, "action")
        arrays = reader.read(actions)
        is_single = reader.is_single(arrays) or not any(array.ndim for array in arrays)
        arrays = with_last_axis([array[None] for array in arrays] if is_single else arrays, reader)
        reader.require_batch(arrays)
        tensors = [torch.from_numpy(array) for array in arrays]
        if scaler.continuous_size:
            numbers = scaler.continuous(tensors)
            slack = 1e-3 * (scaler.high - scaler.low)
            if ((numbers < scaler.low - slack) | (numbers > scaler.high + slack)).any():
                raise OfflineRLError("An action lies outside the bounds that the critics learned in. Clip it to them.")
        return scaler.to_unit(tensors), is_single
