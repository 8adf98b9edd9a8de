"""Making an algorithm for a run, and getting a run's saved policies back."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.tensor_files import DamagedFile, with_prefix
from offline_rl._policy.files import load_weights, read_policy, weights_of
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.transitions import BatchOptions
from offline_rl._runs.run import Run
from offline_rl._settings.registry import Entry, find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import Settings
from offline_rl.algorithms import Algorithm
from offline_rl.nets import Actor, Spaces

_OF_THE_MLP = ("activation", "actor_layer_norm", "critic_layer_norm")
_OF_ANY_NETWORK = (
    "hidden_width",
    "actor_layers",
    "critic_layers",
    "critics",
    "actor_learning_rate",
    "critic_learning_rate",
    "cosine_schedule",
)


@dataclasses.dataclass(frozen=True)
class Seeds:
    """A run's independent random streams, which all follow from its `seed`."""

    weights: int
    rows: int
    noise: int
    acting: int

    @classmethod
    def of(cls, seed: int) -> "Seeds":
        return cls(*np.random.SeedSequence(seed).generate_state(4).tolist())


def form_for(algorithm: type[Algorithm], discrete: bool) -> type[Algorithm]:
    """Only a class's own `discrete_form` counts: a parent's would lack the subclass's changes."""
    return (discrete and vars(algorithm).get("discrete_form")) or algorithm


def build_algorithm(algorithm: type[Algorithm], settings: Settings, spaces: Spaces) -> Algorithm:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(Seeds.of(settings.seed).weights)
        built = form_for(algorithm, spaces.discrete)(settings, spaces)
    if not isinstance(getattr(built, "actor", None), Actor):
        raise OfflineRLError(f"{settings.algorithm} has no policy. Set `self.actor` to an offline_rl.nets.Actor.")
    return built


def moved(algorithm: Algorithm, device: torch.device) -> Algorithm:
    """If a move untied shared weights, the optimiser would train one copy and the policy would use the other."""
    names = list(weights_of(algorithm))
    if list(weights_of(algorithm.to(device))) != names and device.type != "meta":
        raise OfflineRLError(
            f"Moving {algorithm.settings.algorithm} to {device} unties its shared weights. Set device=cpu."
        )
    return algorithm


@contextlib.contextmanager
def watched(settings: Settings) -> Iterator[tuple[Settings, set[str]]]:
    """A copy of the settings, and the set that holds, after the block, those that were read from it."""
    read: set[str] = set()

    class Watched(type(settings)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    copy = Watched(**dict(settings))
    read.clear()
    yield copy, read
    if "__dict__" in read:  # As `model_dump` does.
        read.update(dict(settings))


def ignored_settings(algorithm: type[Algorithm], settings: Settings, spaces: Spaces) -> list[str]:
    """The inherited settings of networks and their optimiser that a user's algorithm makes no use of."""
    with watched(settings) as (copy, read):
        build_algorithm(algorithm, copy, spaces).optimiser()
    if algorithm.body:
        read -= set(_OF_THE_MLP)
    return [key for key in (*_OF_THE_MLP, *_OF_ANY_NETWORK) if hasattr(settings, key) and key not in read]


def algorithm_of(run: Run, given: type | None = None) -> Entry:
    """`given` is the class as the caller has it in Python, which must be the one that the run began with."""
    if given is None:
        return run.algorithm()
    entry = find_algorithm(given)
    digests = [code and code.digest for code in (entry.code, run.record.code)]
    if digests[0] != digests[1] or (not entry.code and entry.name != run.record.algorithm):
        raise OfflineRLError(
            f"{run.path} was trained with other code than this {given.__name__}. Pass the class as it was then, or "
            "start a new run."
        )
    return entry


def _acting_settings(run: Run, entry: Entry, changes: Mapping[str, Any]) -> Settings:
    allowed = entry.settings_class.ACTING
    if fixed := [key for key in changes if key not in allowed]:
        fix = f"Only {' and '.join(allowed)} can." if allowed else f"No setting of {entry.name} can."
        raise OfflineRLError(f"{fixed[0]} cannot change after training. {fix}")
    return resolve(entry, changes, base=run.settings_as(entry.settings_class).model_dump(), given="for the policy")


def saved_policy(
    run: Run, path: Path, algorithm: type | None = None, acting: Mapping[str, Any] | None = None
) -> tuple[PolicyModule, int]:
    """A user's code is imported only if the actor is not one of ours. `acting` changes settings that allow it."""
    changed = _acting_settings(run, algorithm_of(run, algorithm), acting) if acting else None

    def custom_actor(spaces: Spaces) -> Any:
        entry = algorithm_of(run, algorithm)
        return build_algorithm(entry.algorithm, changed or run.settings_as(entry.settings_class), spaces).actor

    if algorithm:
        algorithm_of(run, algorithm)
    try:
        return read_policy(path, custom_actor)
    except DamagedFile as error:
        if path.stem not in ("last", "best") or not run.checkpoints():
            raise
        raise OfflineRLError(
            f"{path} is damaged ({error.fault}). `offline-rl resume` on the run writes it again from the checkpoint."
        ) from None


@dataclasses.dataclass(frozen=True)
class LoadedAlgorithm:
    """The critics learned `reward * reward_scale + reward_shift`, from observations and actions in `policy`'s units."""

    algorithm: Algorithm
    policy: PolicyModule
    step: int
    reward_scale: float
    reward_shift: float


def saved_algorithm(run: Run, algorithm: type | None = None) -> LoadedAlgorithm:
    """The networks of the run's newest checkpoint, on the CPU and in evaluation mode. It needs no store."""
    from offline_rl._train.checkpoints import read_checkpoint

    last_policy, _ = saved_policy(run, run.saved_policy("last"), algorithm)
    if not run.checkpoints():
        raise OfflineRLError(f"{run.path} has no checkpoint, so only its policy can be loaded. Restore checkpoints/.")
    tensors, record = read_checkpoint(run.checkpoints()[-1])
    entry = algorithm_of(run, algorithm)
    settings = run.settings_as(entry.settings_class)
    trained = build_algorithm(entry.algorithm, settings, last_policy.spaces)
    load_weights(trained, with_prefix("algorithm.", tensors))
    trained.requires_grad_(False).eval()
    policy = PolicyModule(trained.actor, last_policy.observation_scaler, last_policy.action_scaler)
    options = BatchOptions.of(settings, run.record.dataset, trained.needs)
    return LoadedAlgorithm(trained, policy, record["step"], options.reward_scale, options.reward_shift)
