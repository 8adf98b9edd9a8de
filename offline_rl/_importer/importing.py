"""One import, from its arguments to a store: where the data comes from, and what it may add to or replace."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError, check_format_version
from offline_rl._core.lists import abbreviated
from offline_rl._core.yaml_files import normal_key, read_yaml
from offline_rl._envs.make import registered_spec
from offline_rl._importer import appending, ogbench
from offline_rl._importer.columns import FILE_COLUMN, Columns
from offline_rl._importer.joining import joined_if_needed
from offline_rl._importer.options import ImportOptions, choices_of, flag, parse_options
from offline_rl._importer.overlaps import holds_all
from offline_rl._importer.pipeline import Stored, read_log
from offline_rl._importer.readers.arrays import memory_table
from offline_rl._importer.readers.files import find_files, hashes_of, minari_folder, open_table, short_names
from offline_rl._importer.readers.frames import FrameTable
from offline_rl._importer.readers.records import by_its_rows, records_table
from offline_rl._importer.readers.table import Reading, Table, Tables, listed, naming_file
from offline_rl._importer.rows import RowFile
from offline_rl._schema import codec
from offline_rl._sources import d4rl
from offline_rl._sources.minari_reader import MinariSource, file_hashes
from offline_rl._store.minari_spaces import described, parse_space, with_bounds
from offline_rl._store.source import BadData, Source
from offline_rl._store.staging import create, why_only_copy
from offline_rl._store.store import STEPS, Store, column_names, store_path, unchecked_manifest

IMPORT_FILE = "import.yaml"
FORMAT_VERSION = 1
_FOR_MINARI = ("infos", "drop_invalid", "action_bounds")


class ImportFile(NamedTuple):
    """What repeats an import. A store has one, and `--config` reads it."""

    name: str | None
    files: list[Path]
    choices: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "ImportFile":
        """A relative path in it starts from the file's own folder."""
        values = {normal_key(key): value for key, value in read_yaml(path).items()}
        check_format_version(path, values.pop("format_version", None), FORMAT_VERSION)
        name = values.pop("name", None)
        files = values.pop("files", None) or []
        if not isinstance(files, list):
            files = [files]
        try:
            choices = choices_of(parse_options(values))
        except OfflineRLError as error:
            raise OfflineRLError(f"In {path}: {error}") from None
        return cls(name and str(name), [path.parent / str(file) for file in files], choices)

    def text(self) -> str:
        files = list(dict.fromkeys(str(path.absolute()) for path in self.files))
        values = {"format_version": FORMAT_VERSION, "name": self.name, "files": files, **self.choices}
        listing = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        return f"# To import these files again: offline-rl import --config FILE --force\n{listing}"


@dataclasses.dataclass(frozen=True)
class _Request:
    name: str
    options: ImportOptions
    paths: Sequence[Path]
    table: Any
    """A DataFrame or a mapping of columns, if there are no paths."""
    append: bool
    yes: bool


def import_log(
    name: str | None, log: Any, choices: Mapping[str, Any], *, config: Path | None, append: bool, force: bool, yes: bool
) -> Store:
    """`log` is a path, a list of paths, a DataFrame or a mapping; or None, to take the files that `config` lists."""
    saved = ImportFile.read(config) if config else ImportFile(None, [], {})
    given_choices = {key: value for key, value in choices.items() if value is not None}
    # A saved `prev()` was part of the observation, and gives way with it.
    options = parse_options(saved.choices | ({"past": ()} if "observation" in given_choices else {}) | given_choices)
    if log is None:
        log = saved.files
    elif isinstance(log, str | os.PathLike):
        log = [log]
    is_files = isinstance(log, list | tuple) and all(isinstance(path, str | os.PathLike) for path in log)
    given = [Path(path) for path in log] if is_files else []
    name = name or saved.name or (ogbench.name_of(given[0], options.env) if len(given) == 1 else None)
    if not name or (is_files and not given):
        lacking = "the log's files" if name else "the new dataset's ID with --name"
        raise OfflineRLError(f"Give {lacking}, or a --config file that holds it.")
    if append and force:
        raise OfflineRLError("--append adds to a store, and --force replaces it. Pass one of them.")
    if len(given) == 1:
        options = dataclasses.replace(options, env=options.env or ogbench.single_task_environment(name, given[0]))

    request = _Request(name, options, find_files(given), log, append, yes)
    action = f"import {abbreviated(request.paths, 3) or 'the table'}"
    store = create(
        name,
        lambda scratch: _source(request, scratch),
        action,
        force=force or append,
        drop_invalid=options.drop_invalid,
    )
    if is_files:
        note("\n".join(["The first transitions, as read:", *_first_transitions(store)]))
        if (store.path / IMPORT_FILE).exists() and (not append or _sources_hold(store.path, ())):
            note(f"To repeat this import: offline-rl import --config {store.path / IMPORT_FILE} --force")
    return store


def _source(request: _Request, scratch: Path) -> Source:
    """This runs under the dataset's lock."""
    folder = minari_folder(request.paths[0]) if len(request.paths) == 1 else None
    if folder:
        return _minari_source(request, folder)
    store, stored = appending.open_for_append(request.name) if request.append else (None, Stored())
    options = appending.options_for_append(store, request.options) if store else request.options
    earlier_paths = _recorded_paths(store.path) if store else []
    names = short_names(request.paths, earlier_paths)
    files = [_File(path, name, hashes_of(path, name)) for path, name in zip(request.paths, names, strict=True)]
    if store and files:
        files = _not_yet_stored(files, store, options)

    with contextlib.ExitStack() as stack:
        open_tables = functools.partial(_open_tables, request, files, Reading(options, scratch, stack))
        tables, columns = joined_if_needed(open_tables, Reading(options, scratch, stack))
        columns = _with_file_labels(columns, tables, options, store)
        if store:
            columns = appending.columns_for_append(columns, options, store, stored.rows)
        facts = _facts(files, tables.first, options, store)
        source = read_log(tables, columns, options, facts, stored, scratch)

    paths = [*earlier_paths, *(file.path for file in files)]
    kept: dict[str, str | Path] = {IMPORT_FILE: ImportFile(request.name, paths, choices_of(options)).text()}
    if store and not stored.rows:
        return appending.ExtendedStore(store, dataclasses.replace(source, files=kept))
    if store and stored.rows and len(source.rows) == len(stored.rows) and holds_all(stored.rows, source.rows):
        raise appending.already_held(store)
    if not store:
        _require_consent(request, facts["source"].get("files", {}).values(), source.rows)
    return dataclasses.replace(source, files=kept | appending.files_to_keep(source))


@contextlib.contextmanager
def opened_log(paths: Sequence[Path], options: ImportOptions, scratch: Path) -> Iterator[tuple[Tables, Columns]]:
    """The tables of some files, with their columns' roles, for reading without a store."""
    request = _Request("", options, paths, None, append=False, yes=False)
    files = [_File(path, name, {}) for path, name in zip(paths, short_names(paths, []), strict=True)]
    with contextlib.ExitStack() as stack:
        reading = Reading(options, scratch, stack)
        tables, columns = joined_if_needed(functools.partial(_open_tables, request, files, reading), reading)
        yield tables, _with_file_labels(columns, tables, options, None)


@dataclasses.dataclass(frozen=True)
class _File:
    path: Path
    name: str
    hashes: Mapping[str, str]


def _not_yet_stored(files: Sequence[_File], store: Store, options: ImportOptions) -> list[_File]:
    origin = store.manifest.source
    is_same_part = all(getattr(options, key) == origin.get("choices", {}).get(key) for key in ("sheet", "split"))
    held = set(origin.get("files", {}).values()) if is_same_part else set()
    new = [file for file in files if not held.issuperset(file.hashes.values())]
    if not new:
        raise appending.already_held(store)
    if len(new) < len(files):
        note(f"{len(files) - len(new):,} of the files are already in {store.manifest.dataset_id}, and are skipped.")
    return new


def _open_tables(request: _Request, files: Sequence[_File], reading: Reading) -> Tables:
    if not files:
        return Tables(["the table"], _table_in_memory(request.table, reading.options), iter(()))

    def each_in_turn() -> Generator[Table, None, None]:
        trusts_decimal = bool(request.options.decimal) and len(files) == 1
        for file in files:
            with contextlib.ExitStack() as stack:
                yield open_table(file.path, reading._replace(stack=stack), trusts_decimal)

    names = [file.name for file in files]
    tables = reading.stack.enter_context(contextlib.closing(each_in_turn()))
    with naming_file(names, 0):
        return Tables(names, next(tables), tables)


def _table_in_memory(log: Any, options: ImportOptions) -> Table:
    if isinstance(log, Mapping):
        return memory_table(log, options)
    if isinstance(log, list | tuple) and all(isinstance(record, dict) for record in log):
        return records_table("a list", "item", lambda: enumerate(log), options)
    return by_its_rows(FrameTable(log), options)


def _with_file_labels(columns: Columns, tables: Tables, options: ImportOptions, store: Store | None) -> Columns:
    """Each file is an episode, if nothing else labels episodes and the files' names or contents say so."""
    roles = columns.roles
    if "episode" in roles or options.episode is not None:
        return columns
    if store:
        is_episode = store.manifest.source["columns"].get("episode") == [FILE_COLUMN]
    else:
        is_named = all(
            re.search(r"(?<![a-z])(ep|episode|traj|trajectory|demo)[_ -]?\d", name.lower()) for name in tables.names
        )
        is_unplaced = not roles.keys() & {"time", "next_observation"}
        has_discount = "discount" in roles.get("continues", ())
        is_episode = len(tables.names) > 1 and bool(
            tables.first.inferred or (is_unplaced and (is_named or has_discount))
        )
    return dataclasses.replace(columns, roles=roles | {"episode": [FILE_COLUMN]}) if is_episode else columns


def _facts(files: Sequence[_File], first: Table, options: ImportOptions, store: Store | None) -> dict[str, Any]:
    """What the store's description says of its origin, its environment and its reference scores."""
    earlier = store.manifest.source if store else {}
    hashes = dict(earlier.get("files", {}))
    for name, digest in (entry for file in files for entry in file.hashes.items()):
        # Next week's export often has this week's file name.
        hashes[f"{name} ({digest[:8]})" if name in hashes else name] = digest
    stem = files[0].path.stem if files and first.format == "HDF5" else ""
    d4rl_name = d4rl.identify(options.d4rl, stem) if stem or options.d4rl else None
    ogbench_name = ogbench.name_of(files[0].path, options.env) if len(files) == 1 else None
    origin: dict[str, Any] = {"kind": "arrays"}
    if hashes:
        origin = {
            "kind": "import",
            "file": abbreviated([file.name for file in files], 4),
            "files": hashes,
            "d4rl": d4rl_name,
        }
    if ogbench_name:
        origin["ogbench"] = ogbench_name

    facts: dict[str, Any] = {"source": origin, "environment": registered_spec(options.env) if options.env else None}
    if store:
        saved = earlier.get("choices", {})
        reads_otherwise = any(getattr(options, key) != saved.get(key) for key in appending.FILE_OPTIONS)
        if reads_otherwise or not files or earlier.get("kind") == "arrays" or earlier.get("unrepeatable"):
            origin["unrepeatable"] = True  # One import of its files would not give it again.
        return facts | {"environment": store.manifest.environment, "reference": store.manifest.reference}
    if d4rl_name:
        return facts | d4rl.import_options(d4rl_name, facts["environment"])
    if ogbench_name and not options.env:
        return facts | ogbench.import_options(ogbench_name)
    return facts


def _minari_source(request: _Request, folder: Path) -> MinariSource:
    options = request.options
    idle = [flag(key) for key in choices_of(options) if key not in _FOR_MINARI] + ["--append"] * request.append
    if idle:
        raise BadData("it is a Minari dataset, which describes itself", f"Leave out {listed(idle)}.")
    hashes = file_hashes(folder)
    _require_consent(request, hashes.values(), None)
    source = MinariSource(folder, {"kind": "import", "file": folder.name, "files": hashes}, infos=options.infos)
    if options.action_bounds:
        observations = parse_space(source.description.observation_space, "observation_space")
        actions = with_bounds(parse_space(source.description.action_space, "action_space"), options.action_bounds)
        bounded = described(observations, actions)
        changes = {"actions": bounded.actions, "action_space": bounded.action_space}
        source.description = source.description.model_copy(update=changes)
    return source


def _require_consent(request: _Request, new_hashes: Iterable[str], new_rows: RowFile | None) -> None:
    """Without --yes, a store gives way only if its data is still in its sources, or is in the new log."""
    folder = store_path(request.name)
    if request.yes or not folder.exists() or not why_only_copy(request.name) or _sources_hold(folder, new_hashes):
        return
    origin = unchecked_manifest(folder)["source"]
    # A program that passed one table holds that table, or can make it again.
    if origin.get("kind") == "arrays" and not origin.get("unrepeatable") and not request.paths:
        return
    with contextlib.suppress(OfflineRLError, OSError):  # Damaged rows prove nothing.
        old_rows = appending.kept_rows(folder)
        if old_rows and new_rows and holds_all(new_rows, old_rows):
            return
    raise OfflineRLError(
        f"{request.name} may be the only copy of its data: what it was made from has gone or changed, and this log "
        "does not hold all of it. Add --yes to replace it, or use --append to add to it."
    )


def _sources_hold(folder: Path, other_hashes: Iterable[str]) -> bool:
    """Whether every file that a store was made from is still where it was, or has one of these other hashes."""
    origin = unchecked_manifest(folder)["source"]
    if not origin.get("files") or origin.get("unrepeatable"):
        return False
    lacking = set(origin["files"].values()).difference(other_hashes)
    for path in _recorded_paths(folder) if lacking else ():
        with contextlib.suppress(OSError, BadData):
            lacking.difference_update(hashes_of(path, path.name).values())
    return not lacking


def _recorded_paths(folder: Path) -> list[Path]:
    return ImportFile.read(folder / IMPORT_FILE).files if (folder / IMPORT_FILE).exists() else []


def _first_transitions(store: Store, count: int = 3) -> Iterator[str]:
    manifest = store.manifest

    def show(side: str, arrays: Sequence[np.ndarray]) -> str:
        columns = getattr(manifest.coding, side, ())
        if columns:
            arrays = list(map(codec.decoded, columns, codec.split(columns, arrays)))
        digits = 12 if any(column.offsets for column in columns) else 4
        values = [value for array in arrays for value in array.ravel()[:5].tolist()]
        texts = [value if isinstance(value, str) else f"{value:.{digits}g}" for value in values[:4]]
        return f"[{', '.join(texts)}{', ...' if len(values) > 4 else ''}]"

    for row in range(min(count, manifest.transitions)):
        rows = slice(row, row + 1)
        before = [store.read(name, rows) for name in column_names(f"{STEPS}/observation", manifest.observations)]
        action = [store.read(name, rows) for name in column_names(f"{STEPS}/action", manifest.actions)]
        after = [store.next_observations(field, np.array([row])) for field in manifest.observations]
        reward = f"reward {store.read(f'{STEPS}/next/reward', rows).item():.4g}, " if manifest.has_rewards else ""
        flags = "".join(f", {key}" for key in ("terminated", "truncated") if store.read(f"{STEPS}/next/{key}", rows))
        step = f"{show('observations', before)}, action {show('actions', action)}"
        yield f"  {step} -> {reward}next {show('observations', after)}{flags}"
