"""Building an algorithm's networks, for a new run or from what a run saved."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._core.random import Stream
from offline_rl._core.tensor_files import DamagedFile, load_tensors, with_prefix
from offline_rl._policy import files
from offline_rl._policy.guard import Guard, load_guard
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.dataset import TrainingData
from offline_rl._replay.transitions import BatchOptions
from offline_rl._runs import migrations
from offline_rl._runs.run import Run
from offline_rl._schema.spaces import numeric
from offline_rl._settings.registry import RegisteredAlgorithm, find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import Settings
from offline_rl._settings.user_code import has_consent
from offline_rl._train.relabelling import Labels
from offline_rl._train.requirements import held_out_episodes, store_of
from offline_rl.algorithms.base import Algorithm, form_for
from offline_rl.nets import Actor, Spaces

CHECKPOINT_VERSION = 3
# A built-in actor stands in for a user's only if it repeats every stored action. The user's own class may meet other
# hardware, whose rounding changes some close choices.
EXACT_TOLERANCE = 1e-4
LOOSE_TOLERANCE = 0.02
MOST_OTHER_ACTIONS = 0.25
_LIBRARY_FOLDERS = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "/proc", "/sys", "/etc")
_opened: list[set[str]] = []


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


def build_algorithm(
    algorithm: type[Algorithm], settings: Settings, spaces: Spaces, device: torch.device | None = None
) -> Algorithm:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(Seeds.of(settings.seed).weights)
        built = form_for(algorithm, spaces.discrete)(settings, spaces)
    if not isinstance(getattr(built, "actor", None), Actor):
        raise OfflineRLError(f"{settings.algorithm} has no policy. Set `self.actor` to an offline_rl.nets.Actor.")
    names = list(files.weights_of(built))
    # If a move untied shared weights, the optimiser would train one copy and the policy would use the other.
    if device and list(files.weights_of(built.to(device))) != names:
        raise OfflineRLError(f"Moving {settings.algorithm} to {device} unties its shared weights. Set device=cpu.")
    return built


@contextlib.contextmanager
def settings_read(settings: Settings) -> Iterator[tuple[Settings, set[str]]]:
    """A copy of the settings, and the set that holds, after the block, those that were read from it."""
    read: set[str] = set()

    class Recording(type(settings)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    copy = Recording(**dict(settings))
    read.clear()
    yield copy, read
    if "__dict__" in read:  # As `model_dump` does.
        read.update(dict(settings))


@contextlib.contextmanager
def data_files_read() -> Iterator[dict[str, str]]:
    """After the block, the hash of each file that was read in it and is no source code or library's."""
    _listen_for_opened_files()
    hashes: dict[str, str] = {}
    _opened.append(set())
    try:
        yield hashes
    finally:
        paths = sorted(map(Path, _opened.pop()))
    for path in paths:
        if path.is_file() and path.suffix not in (".py", ".pyc") and not is_in_library(path):
            hashes[str(path)] = sha256_of(path)


@functools.cache
def _listen_for_opened_files() -> None:
    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if _opened and event == "open" and isinstance(arguments[0], str | Path) and arguments[1] == "r":
            _opened[-1].add(str(arguments[0]))

    sys.addaudithook(listen)


def is_in_library(path: Path) -> bool:
    return "site-packages" in path.parts or any(map(path.absolute().is_relative_to, _LIBRARY_FOLDERS))


def algorithm_of(run: Run, given: type | None = None) -> RegisteredAlgorithm:
    """`given` is the class as the caller has it in Python, which must be the one that the run began with."""
    if given is None:
        return run.algorithm()
    entry = find_algorithm(given)
    if entry.code and run.record.code:
        # A run of release 0.1.0 recorded no values.
        recorded = {label: entry.code.values.get(label) for label in run.record.code.values}
        is_same = entry.code.model_copy(update={"values": recorded}).digest == run.record.code.digest
    else:
        is_same = not run.record.code and not entry.code and entry.name == run.record.algorithm
    if not is_same:
        raise OfflineRLError(
            f"{run.path} was trained with other code than this {given.__name__}. Pass the class as it was then, or "
            "start a new run."
        )
    return entry


def saved_policy(
    run: Run, path: Path, algorithm: type | None = None, acting: Mapping[str, Any] | None = None
) -> tuple[PolicyModule, int]:
    """The policy, on the CPU, and the update that it was saved at. `acting` changes settings that allow it.

    A user's code is imported only if no built-in actor acts as the saved one did.
    """
    entry = algorithm_of(run, algorithm) if algorithm or acting else None
    weights, card = _read_policy(run, path)
    spaces = files.scalers_of(card).spaces
    # A policy from before format 3 has no probe, so only its code can tell whether the actor was changed.
    code = run.record.code
    is_doubtful = code and files.PROBE not in weights and code.kind == "file" and has_consent(code)
    if card["actor"] != files.CUSTOM and not (acting or is_doubtful):
        policy = files.policy_with(files.built_in_actor(card, spaces), card, weights)
        if not files.share_of_other_actions(policy, weights, EXACT_TOLERANCE):
            return policy, card["step"]

    entry = entry or run.algorithm()
    settings = _acting_settings(run, entry, acting or {})
    policy = files.policy_with(build_algorithm(entry.algorithm, settings, spaces).actor, card, weights)
    if not acting and files.share_of_other_actions(policy, weights, LOOSE_TOLERANCE) > MOST_OTHER_ACTIONS:
        raise OfflineRLError(
            f"The policy in {path} does not act as it did when it was saved. Its actor depends on something that is no "
            "parameter or buffer. Keep that in a buffer, and train again; `offline_rl.check_algorithm` names it."
        )
    return policy, card["step"]


def _read_policy(run: Run, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        return migrations.policy(*load_tensors(path, files.FORMAT_VERSION))
    except DamagedFile as error:
        if path.stem not in ("last", "best") or not run.checkpoints():
            raise
        raise OfflineRLError(
            f"{path} is damaged ({error.fault}). `offline-rl resume` on the run writes it again from the checkpoint."
        ) from None


def _acting_settings(run: Run, entry: RegisteredAlgorithm, changes: Mapping[str, Any]) -> Settings:
    allowed = entry.settings_class.ACTING
    for key in changes:
        if key not in allowed:
            fix = f"Only {' and '.join(allowed)} can." if allowed else f"No setting of {entry.name} can."
            raise OfflineRLError(f"{key} cannot change after training. {fix}")
    settings = run.settings_as(entry.settings_class)
    return resolve(entry, changes, base=settings.model_dump(), given="for the policy") if changes else settings


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    return migrations.checkpoint(*load_tensors(path, CHECKPOINT_VERSION))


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
    last_policy, _ = saved_policy(run, run.saved_policy("last"), algorithm)
    if not run.checkpoints():
        raise OfflineRLError(f"{run.path} has no checkpoint, so only its policy can be loaded. Restore checkpoints/.")
    tensors, record = read_checkpoint(run.checkpoints()[-1])
    entry = algorithm_of(run, algorithm)
    settings = run.settings_as(entry.settings_class)
    trained = build_algorithm(entry.algorithm, settings, last_policy.spaces)
    files.load_weights(trained, with_prefix("algorithm.", tensors))
    trained.requires_grad_(False).eval()
    policy = PolicyModule(trained.actor, last_policy.scalers, trained.action_limits)
    trained.random = Stream(0).at(0)
    dataset = Labels.load(run.labels_path).manifest(run.record.dataset) if trained.relabels else run.record.dataset
    options = BatchOptions.of(settings, dataset, trained.needs)
    return LoadedAlgorithm(trained, policy, record["step"], options.reward_scale, options.reward_shift)


def saved_guard(run: Run) -> Guard:
    """Release 0.1.0 saved none, so its store is asked. With no data, a guard checks only that inputs are finite."""
    dataset = run.record.dataset
    if run.guard_path.exists():
        return load_guard(run.guard_path, dataset)
    with contextlib.suppress(OfflineRLError):
        store = store_of(run)
        if store:
            held_out = held_out_episodes(run.settings, dataset)
            return TrainingData(store, run.settings, held_out, run.record.legacy_preprocessing).guard
    return Guard(numeric(dataset.observations))
