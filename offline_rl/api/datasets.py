"""Fetching, describing, deriving and removing datasets."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from pydantic_core import to_jsonable_python

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import read_json
from offline_rl._core.paths import bundled, minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._schema.manifest import Coding, LoggedColumn, Reference, Spread
from offline_rl._schema.spaces import SpaceField
from offline_rl._sources import catalogue
from offline_rl._sources import fetch as fetching
from offline_rl._sources.mix import MixSource
from offline_rl._store import integrity, staging
from offline_rl._store.source import Source
from offline_rl._store.store import FETCHED_KINDS, Store, store_path, unchecked_manifest

if TYPE_CHECKING:
    from torchrl.data import TensorDictReplayBuffer

__all__ = [
    "Coding", "Dataset", "DatasetInfo", "ExportedDataset", "ListedDataset", "LoggedColumn", "Reference",
    "RemovedDataset", "SpaceField", "Spread",
    "collect", "export_dataset", "fetch", "info", "list_datasets", "load", "mix", "remove", "verify",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Dataset(Mapping[str, Any]):
    """A stored dataset. It can stand wherever an ID can, and `dict(dataset)` is what `--json` prints."""

    dataset_id: str
    episodes: int
    steps: int
    """As logged. A step whose next observation is unknown counts here, and in the returns, but is no transition."""
    transitions: int
    reward_sum: float
    returns: Spread
    fingerprint: str = dataclasses.field(repr=False)
    source: dict[str, Any] = dataclasses.field(repr=False)
    notes: tuple[str, ...] = dataclasses.field(repr=False)
    """What was assumed or repaired in converting it."""
    faults: tuple[str, ...]
    """What may ruin training."""
    path: Path = dataclasses.field(repr=False)

    @classmethod
    def of(cls, store: Store, **more: Any) -> Self:
        values: dict[str, Any] = dict(store.manifest) | {"path": store.path} | more
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})

    def __str__(self) -> str:
        return self.dataset_id

    def __getitem__(self, key: str) -> Any:
        return to_jsonable_python(vars(self)[key])

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclasses.dataclass(frozen=True)
class DatasetInfo(Dataset):
    """A dataset, with its spaces and more statistics."""

    observations: tuple[SpaceField, ...] = dataclasses.field(repr=False)
    actions: tuple[SpaceField, ...] = dataclasses.field(repr=False)
    environment: str | None
    """The ID of the Gymnasium environment that policies are scored in."""
    reference: Reference | None
    infos: tuple[tuple[str, ...], ...]
    element_names: dict[str, list[str]]
    coding: Coding | None = dataclasses.field(repr=False)
    has_rewards: bool
    has_propensities: bool
    lengths: Spread
    terminated_episodes: int
    truncated_episodes: int
    variety: dict[str, Any] | None = dataclasses.field(repr=False)
    """How much the actions and the returns vary; None without rewards."""
    remembers: tuple[str, ...]
    """The `prev()` that a policy sees beside the observation."""
    helpful_past: tuple[str, ...]
    """Further `prev()` that tell more of what follows a step, as where an action takes effect late."""
    measures: dict[str, dict[str, Any]]
    """Each measure's `formula`, and its `mean` over the steps."""
    episode_returns: list[float] = dataclasses.field(repr=False)
    episode_lengths: list[int] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class ListedDataset:
    """A dataset and where it is: `store`, `store, unreadable`, `embedded`, `Minari folder` or `hub`."""

    dataset_id: str
    where: str
    bytes: int
    episodes: int | None = None
    transitions: int | None = None


@dataclasses.dataclass(frozen=True)
class RemovedDataset:
    """A store that was deleted, and the space that this freed."""

    dataset_id: str
    bytes: int


@dataclasses.dataclass(frozen=True)
class ExportedDataset:
    """A Minari dataset that was written: its ID in Minari, and its folder."""

    dataset_id: str
    path: Path


@overload
def fetch(datasets: str | Dataset, **options: bool) -> Dataset: ...  # type: ignore[overload-overlap]
@overload
def fetch(datasets: Sequence[str | Dataset], **options: bool) -> list[Dataset]: ...
def fetch(  # type: ignore[misc]
    datasets: str | Dataset | Sequence[str | Dataset],
    *,
    force: bool = False,
    from_hub: bool = False,
    infos: bool = False,
    drop_invalid: bool = False,
    yes: bool = False,
) -> Dataset | list[Dataset]:
    """Convert a Minari dataset, or a list of them, into a store, downloading if needed. A store that exists stays.

    `force` converts it again, and `from_hub` downloads it again. Either needs `yes` if the store may be the only copy
    of its old content. `infos` keeps the numeric infos. `drop_invalid` leaves out transitions with NaN or infinity.
    """
    dataset_ids = [fetching.canonical_id(name) for name in _ids(datasets)]
    for dataset_id in dataset_ids if force or from_hub else ():
        fetching.require_fetchable(dataset_id, from_hub)
    fetched = []
    for dataset_id in dataset_ids:
        store = fetching.fetch(dataset_id, force, from_hub, infos, drop_invalid, yes)
        fetching.warn_if_outdated(store)
        fetched.append(Dataset.of(store))
    return fetched[0] if isinstance(datasets, str | Dataset) else fetched


def load(
    dataset_id: str | Dataset, *, batch_size: int | None = 256, sequence_length: int | None = None, **options: object
) -> "TensorDictReplayBuffer":
    """Serve a dataset as a read-only TorchRL replay buffer, fetching it first if needed.

    With `sequence_length`, a batch is [batch_size, sequence_length] consecutive steps, each row from one episode.
    `options` go to `TensorDictReplayBuffer`: `sampler`, `transform`, `generator`, `prefetch` and so on.
    """
    from offline_rl._replay.buffer import replay_buffer

    store = fetching.fetch(str(dataset_id))
    integrity.check_for_training(store)
    return replay_buffer(store, sequence_length, batch_size=batch_size, **options)


def list_datasets(prefix: str = "", *, remote: bool = False) -> list[ListedDataset]:
    """The datasets on this machine whose IDs start with `prefix`, stores first; or with `remote`, those on the hub."""
    if remote:
        from offline_rl._sources.hub import remote_sizes

        return [ListedDataset(dataset_id, "hub", size) for dataset_id, size in remote_sizes(prefix).items()]
    staging.clear_abandoned()
    places = {dataset_id: ("store", store_path(dataset_id)) for dataset_id in catalogue.stored_ids()}
    places.setdefault(EMBEDDED_ID, ("embedded", bundled("datasets") / EMBEDDED_ID))
    for dataset_id in catalogue.minari_ids():
        places.setdefault(dataset_id, ("Minari folder", minari_home() / dataset_id))
    return [_listed(dataset_id, *place) for dataset_id, place in places.items() if dataset_id.startswith(prefix)]


def info(dataset: str | Dataset) -> DatasetInfo:
    """A dataset's spaces, counts, returns and faults. It never downloads."""
    from offline_rl._auto.advice import measure_facts, variety_facts
    from offline_rl._auto.delays import helpful_lags

    store = _local_store(fetching.canonical_id(str(dataset)))
    integrity.require_unchanged(store, [name for name in store.columns if name.startswith("episodes/")])
    terminated = int(store.array("episodes/terminated").sum())
    return DatasetInfo.of(
        store,
        environment=(store.manifest.scoring_environment or {}).get("id"),
        lengths=Spread.of(store.array("episodes/steps")),
        terminated_episodes=terminated,
        truncated_episodes=store.manifest.episodes - terminated,
        variety=variety_facts(store),
        remembers=tuple(map(str, store.manifest.lags)),
        helpful_past=tuple(helpful_lags(store)),
        measures=measure_facts(store),
        episode_returns=store.array("episodes/return").tolist(),
        episode_lengths=store.array("episodes/steps").tolist(),
    )


def verify(dataset: str | Dataset) -> Dataset:
    """Check every byte of a store against its checksums. A damaged one raises `OfflineRLError`."""
    dataset_id = fetching.canonical_id(str(dataset))
    if not fetching.has_store(dataset_id):
        raise _no_store(dataset_id)
    store = Store.open(store_path(dataset_id))
    integrity.require_whole(store)
    return Dataset.of(store)


def remove(datasets: str | Dataset | Sequence[str | Dataset], *, yes: bool = False) -> list[RemovedDataset]:
    """Delete stores. One that cannot be fetched again needs `yes`. If any is refused, none is deleted."""
    dataset_ids = list(dict.fromkeys(_ids(datasets)))
    for dataset_id in dataset_ids:
        if not fetching.has_store(dataset_id):
            nearest = catalogue.nearest(dataset_id)
            raise OfflineRLError(f"There is no store {dataset_id}.{nearest} `offline-rl list` shows them.")
        if not yes:
            is_fetched = unchecked_manifest(store_path(dataset_id))["source"].get("kind") in FETCHED_KINDS
            risk = staging.why_only_copy(dataset_id) if is_fetched else "it cannot be fetched again"
            if risk:
                raise OfflineRLError(f"{dataset_id} may be the only copy of its data: {risk}. Add --yes to remove it.")
    return [_remove(dataset_id) for dataset_id in dataset_ids]


def collect(
    name: str,
    *,
    env: str | None = None,
    run: str | os.PathLike[str] | None = None,
    replay: str | os.PathLike[str] | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    policy: str | int | None = None,
    noise: float | None = None,
    seed: int | None = None,
    force: bool = False,
    yes: bool = False,
) -> Dataset:
    """Record the dataset `name`: at random in `env`, with the policy of `run`, or from the `replay` of an online run.

    It holds whole episodes, up to `episodes` of them or until there are `steps`; by default 100, or the whole replay.
    `policy` is `last` (the default), `best` or an update. `noise` (0.1) is in half-ranges of the action, or for a
    discrete action a probability. `force` replaces a store, and needs `yes` if that may be the only copy of its data.
    """
    from offline_rl._envs.make import registered_spec
    from offline_rl._inference.collect import Replay, policy_recording, random_recording
    from offline_rl._runs.run import Run

    if [env, run, replay].count(None) != 2 or not isinstance(env, str | None):
        raise OfflineRLError("Pass one of --env ID for a random policy, --run for a trained one, and --replay.")
    for flag, value in (("--policy", policy), ("--noise", noise)):
        if value is not None and run is None:
            mode = "--env acts at random" if env else "--replay saves actions that were already taken"
            raise OfflineRLError(f"{flag} applies to a trained policy, and {mode}. Leave it out, or use --run.")
    if noise is not None and not 0 <= noise < math.inf:
        raise OfflineRLError(f"--noise {noise} is not an amount. Give a finite one, such as 0.1.")
    _require_counts(episodes=episodes, steps=steps, seed=seed)
    if replay is not None and seed is not None:
        warn("--seed has no effect with --replay, which saves the run's episodes in their order.")

    def source(_scratch: Path) -> Source:
        if replay is not None:
            return Replay(Run.open(Path(replay)), episodes, steps)
        count = episodes if episodes or steps else 100
        if run is None:
            return random_recording(registered_spec(str(env)), count, steps, int(seed or 0))
        which = "last" if policy is None else str(policy)
        spread = 0.1 if noise is None else float(noise)
        return policy_recording(Run.open(Path(run)), which, spread, count, steps, int(seed or 0))

    return Dataset.of(staging.create(name, source, f"record {name}", force=force, yes=yes))


def mix(
    datasets: str | Dataset | Sequence[str | Dataset],
    name: str,
    *,
    best: float | str | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    force: bool = False,
    yes: bool = False,
) -> Dataset:
    """Join datasets into the new one `name`, or take a subset of one.

    From each it takes the `best` share by return, as 0.1 or "10%", and then `episodes` of those at random. `force`
    replaces a store, and needs `yes` if that may be the only copy of its data.
    """
    share = None if best is None else _share(str(best))
    _require_counts(episodes=episodes, seed=seed)
    if seed is not None and not episodes:
        warn("--seed has no effect without --episodes, since nothing is drawn at random.")
    staging.require_free_name(name, force)
    stores = [fetching.fetch(dataset_id) for dataset_id in _ids(datasets)]
    source = MixSource(stores, int(episodes) if episodes else None, share, int(seed or 0))
    return Dataset.of(staging.create(name, lambda _: source, f"make {name}", force=force, yes=yes))


def export_dataset(
    dataset: str | Dataset, *, name: str | None = None, out: str | os.PathLike[str] | None = None
) -> ExportedDataset:
    """Write a store as a Minari dataset: under `name` or its own ID, into the root folder `out` or Minari's own."""
    from offline_rl._sources.minari_writer import export, free_minari_id

    dataset_id = fetching.canonical_id(str(dataset))
    root = minari_home() if out is None else Path(out)
    minari_id = free_minari_id(dataset_id, name, root)
    export(_local_store(dataset_id), minari_id, root)
    return ExportedDataset(minari_id, root / minari_id)


def _ids(datasets: str | Dataset | Sequence[str | Dataset]) -> list[str]:
    dataset_ids = [str(datasets)] if isinstance(datasets, str | Dataset) else list(map(str, datasets))
    if not dataset_ids:
        raise OfflineRLError("No dataset is named. Pass at least one ID.")
    return dataset_ids


def _require_counts(**counts: int | None) -> None:
    for key, value in counts.items():
        least = 0 if key == "seed" else 1
        if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
            raise OfflineRLError(f"--{key} is {value!r}. Give a whole number, {least} or more.")


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < share <= 1:
            return share
    raise OfflineRLError(f"{text!r} is not a share of the episodes. Write it as 10% or 0.1.")


def _local_store(dataset_id: str) -> Store:
    """Looking at a dataset may convert it, but never starts a download."""
    if not (fetching.has_store(dataset_id) or dataset_id == EMBEDDED_ID or dataset_id in catalogue.minari_ids()):
        raise _no_store(dataset_id)
    return fetching.fetch(dataset_id)


def _no_store(dataset_id: str) -> OfflineRLError:
    fix = f"To download it: `offline-rl fetch {dataset_id}`."
    return OfflineRLError(f"There is no store {dataset_id}.{catalogue.nearest(dataset_id)} {fix}")


def _listed(dataset_id: str, where: str, folder: Path) -> ListedDataset:
    size = _size(folder)
    with contextlib.suppress(OfflineRLError, KeyError, ValueError, TypeError, OverflowError):
        if where == "store":
            manifest = Store.open(folder).manifest
            return ListedDataset(dataset_id, where, size, manifest.episodes, manifest.transitions)
        metadata = read_json(folder / "data" / "metadata.json", "")
        return ListedDataset(dataset_id, where, size, int(metadata["total_episodes"]), int(metadata["total_steps"]))
    return ListedDataset(dataset_id, "store, unreadable" if where == "store" else where, size)


def _remove(dataset_id: str) -> RemovedDataset:
    path = store_path(dataset_id)
    with staging.staging(dataset_id, "remove") as scratch:
        if path.is_symlink():
            note(f"{path} is a link. Only the link is removed; the data stays in {path.resolve()}.")
        size = 0 if path.is_symlink() else _size(path)
        path.rename(scratch / "new")  # Staging clears that away, now or after a crash.
    return RemovedDataset(dataset_id, size)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
