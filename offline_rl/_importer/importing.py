"""Making stores from the user's own files, tables and arrays."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._envs.make import registered_spec
from offline_rl._importer.appending import AppendedSource
from offline_rl._importer.options import FILE_NAME, Options, as_yaml, flag, read_choices
from offline_rl._importer.readers.arrays import FrameTable, MemoryTable
from offline_rl._importer.readers.files import find_files, minari_folder, open_files, short_names
from offline_rl._importer.readers.hdf5 import FlatTable
from offline_rl._importer.readers.table import Table, listed
from offline_rl._importer.source import TableSource
from offline_rl._schema import codec as coding
from offline_rl._schema.dataset_ids import require_own_name
from offline_rl._sources import d4rl, ogbench
from offline_rl._sources.minari_reader import MinariSource, file_hashes
from offline_rl._store.integrity import require_whole
from offline_rl._store.minari_spaces import described, parse_space, with_bounds
from offline_rl._store.source import BadData, Source
from offline_rl._store.staging import create
from offline_rl._store.store import STEPS, Store, column_names, store_path

# How a file is written may change from week to week; what its values mean may not.
_FREE_IN_AN_APPEND = ("decimal", "sheet", "time_format", "missing", "drop_invalid", "max_gap", "split_at_jumps")
_FOR_MINARI = ("infos", "drop_invalid", "action_bounds")


def import_log(name: str | None, log: Any, choices: Mapping[str, Any], force: bool) -> Store:
    """`log` is a path, a list of paths, a DataFrame or a mapping. `choices` may hold `config` and `append` too."""
    choices = {key: value for key, value in choices.items() if value is not None}
    append, config = choices.pop("append", False), choices.pop("config", None)
    log = [log] if isinstance(log, str | os.PathLike) else [] if log is None else log
    if config:
        saved_name, saved_files, saved = read_choices(Path(config))
        name, choices = name or saved_name, saved | choices
        log = saved_files if isinstance(log, list) and not log else log
    is_files = isinstance(log, list | tuple) and all(isinstance(path, str | os.PathLike) for path in log)
    name = name or (ogbench.name_of(Path(log[0])) if is_files and len(log) == 1 else None)
    if not name or (is_files and not log):
        lacking = "the log's files" if name else "the new dataset's ID with --name"
        raise OfflineRLError(f"Give {lacking}, or a --config file that holds it.")
    if append and force:
        raise OfflineRLError("--append adds to a store, and --force replaces it. Pass one of them.")
    job = _Import(name, Options.chosen(choices), force, append)
    if is_files:
        return job.of_files(find_files(list(map(Path, log))))
    return job.of_table(lambda: MemoryTable(_flattened(log)) if isinstance(log, Mapping) else FrameTable(log), "table")


def import_arrays(name: str, arrays: Mapping[str, Any], options: Options, force: bool) -> Store:
    """`arrays` has an entry for each role; an observation may be a mapping of arrays."""
    options = options.model_copy(update={"reward": "none"}) if arrays.get("reward") is None else options
    return _Import(name, options, force, append=False).of_table(lambda: MemoryTable(_flattened(arrays)), "arrays")


def _flattened(arrays: Mapping[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            columns |= {f"{name}/{key}": part for key, part in _flattened(value).items()}
        elif value is not None:
            columns[str(name)] = value
    return columns


class _Import:
    def __init__(self, name: str, options: Options, force: bool, append: bool) -> None:
        require_own_name(name)
        self.name, self.options, self.force, self.append = name, options, force, append

    def of_table(self, table: Callable[[], Table], what: str) -> Store:
        def source(scratch: Path) -> Source:
            return self._source(table(), {"kind": "arrays"}, scratch, self._earlier(), [])

        return self._create(source, f"import the {what}")

    def of_files(self, paths: Sequence[Path]) -> Store:
        def source(scratch: Path) -> Source:
            earlier = self._earlier()
            if len(paths) == 1 and (folder := minari_folder(paths[0])):
                return self._minari(folder)
            hashes = {path: _hashes(path, name) for path, name in zip(paths, short_names(paths), strict=True)}
            files = _not_yet_stored(hashes, earlier, self.options) if earlier else list(paths)
            table = open_files(files, self.options, scratch)
            stem = files[0].stem if isinstance(table, FlatTable) else ""
            official = d4rl.identify(self.options.d4rl, stem) if stem or self.options.d4rl else None
            origin = {
                "kind": "import",
                "file": listed(short_names(files), 4),
                "files": _under_new_names({n: h for path in files for n, h in hashes[path].items()}, earlier),
                "d4rl": official,
            }
            origin |= {"ogbench": known} if len(files) == 1 and (known := ogbench.name_of(files[0])) else {}
            return self._source(table, origin, scratch, earlier, [str(path.absolute()) for path in files])

        store = self._create(source, f"import {listed(list(map(str, paths)), 3)}")
        _show_first_transitions(store)
        if (store.path / FILE_NAME).exists():
            note(f"To repeat this import: offline-rl import --config {store.path / FILE_NAME} --force")
        return store

    def _create(self, source: Callable[[Path], Source], action: str) -> Store:
        return create(
            self.name, source, action, force=self.force or self.append, drop_invalid=self.options.drop_invalid
        )

    def _earlier(self) -> Store | None:
        """The store to add to, whose choices become this import's. Call it under the dataset's lock."""
        if not self.append:
            return None
        if not store_path(self.name).exists():
            raise OfflineRLError(f"There is no store {self.name} to add to. Check the name, or leave out --append.")
        store = Store.open(store_path(self.name))
        if "columns" not in store.manifest.source:
            raise OfflineRLError(f"{self.name} was not imported from a log. Import this one apart, and use `mix`.")
        require_whole(store)
        given, saved = self.options.choices(), store.manifest.source.get("choices", {})
        for key, value in given.items() if "choices" in store.manifest.source else ():
            if key not in _FREE_IN_AN_APPEND and saved.get(key) != value:
                had = f"with {flag(key)} {saved[key]}" if key in saved else f"without {flag(key)}"
                raise OfflineRLError(
                    f"{self.name} was imported {had}, and an append repeats its choices. Leave it out."
                )
        self.options = Options.chosen(
            saved | given | {"missing": list(dict.fromkeys([*saved.get("missing", ()), *self.options.missing]))}
        )
        return store

    def _source(
        self, table: Table, origin: dict[str, Any], scratch: Path, earlier: Store | None, files: list[str]
    ) -> Source:
        options = self.options
        known: dict[str, Any] = {"environment": registered_spec(options.env) if options.env else options.environment}
        if official := origin.get("d4rl") or (options.d4rl and d4rl.identify(options.d4rl, "")):
            known |= d4rl.import_options(official, known["environment"])
        if "ogbench" in origin and not known["environment"]:
            known |= ogbench.import_options(origin["ogbench"])
        if earlier:
            known |= {"environment": earlier.manifest.environment, "reference": earlier.manifest.reference}
        log = TableSource(
            table, options.model_copy(update=known), origin, scratch, earlier.manifest if earlier else None
        )
        source = AppendedSource(earlier, log) if earlier else log
        if earlier and (earlier.path / FILE_NAME).exists():
            files = list(dict.fromkeys([*map(str, read_choices(earlier.path / FILE_NAME)[1]), *files]))
        source.files = {FILE_NAME: as_yaml(self.name, files, options)}
        return source

    def _minari(self, folder: Path) -> MinariSource:
        options = self.options
        if idle := [flag(key) for key in options.choices() if key not in _FOR_MINARI] + ["--append"] * self.append:
            raise BadData("it is a Minari dataset, which describes itself", f"Leave out {listed(idle)}.")
        origin = {"kind": "import", "file": folder.resolve().name, "files": file_hashes(folder)}
        source = MinariSource(folder, origin, infos=options.infos)
        if options.action_bounds:
            known = source.description
            actions = with_bounds(parse_space(known.action_space, "action_space"), options.action_bounds)
            changed = described(parse_space(known.observation_space, "observation_space"), actions)
            source.description = known.model_copy(
                update={"actions": changed.actions, "action_space": changed.action_space}
            )
        return source


def _hashes(path: Path, name: str) -> dict[str, str]:
    if path.is_dir():
        files = (file for part in ("meta", "data", "videos") for file in sorted((path / part).rglob("*")))
        return {f"{name}/{file.relative_to(path)}": sha256_of(file) for file in files if file.is_file()}
    if not path.is_file():
        raise BadData(f"{name} is not a regular file", "Save it to disk first.")
    return {name: sha256_of(path)}


def _not_yet_stored(hashes: Mapping[Path, Mapping[str, str]], store: Store, options: Options) -> list[Path]:
    source = store.manifest.source
    stored = set(source.get("files", {}).values()) if options.sheet == source.get("choices", {}).get("sheet") else set()
    new = [path for path, files in hashes.items() if not set(files.values()) <= stored]
    if not new:
        raise BadData(f"{store.manifest.dataset_id} already holds what is in it", "Nothing was changed.")
    if len(new) < len(hashes):
        note(f"{len(hashes) - len(new):,} of the files are already in {store.manifest.dataset_id}, and are skipped.")
    return new


def _under_new_names(hashes: Mapping[str, str], earlier: Store | None) -> dict[str, str]:
    """Next week's export often has this week's file name."""
    taken = earlier.manifest.source.get("files", {}) if earlier else {}
    return {f"{name} ({digest[:8]})" if name in taken else name: digest for name, digest in hashes.items()}


def _show_first_transitions(store: Store, count: int = 3) -> None:
    manifest, lines = store.manifest, ["The first transitions, as read:"]

    def shown(root: str, arrays: list[np.ndarray]) -> str:
        if columns := getattr(manifest.coding, f"{root}s", None):
            arrays = list(map(coding.decoded, columns, coding.split(columns, arrays)))
        digits = 12 if any(column.offsets for column in columns or ()) else 4
        values = [value for array in arrays for value in array.ravel()[:5].tolist()]
        texts = [value if isinstance(value, str) else f"{value:.{digits}g}" for value in values[:4]]
        return f"[{', '.join(texts)}{', ...' if len(values) > 4 else ''}]"

    for row in range(min(count, manifest.transitions)):
        before, action = (
            shown(root, [store.read(column, slice(row, row + 1)) for column in column_names(f"{STEPS}/{root}", fields)])
            for root, fields in (("observation", manifest.observations), ("action", manifest.actions))
        )
        after = shown(
            "observation", [store.next_observations(field, np.array([row])) for field in manifest.observations]
        )
        flags = "".join(f", {key}" for key in ("terminated", "truncated") if store.array(f"{STEPS}/next/{key}")[row, 0])
        reward = f"reward {store.array(f'{STEPS}/next/reward')[row, 0]:.4g}, " if manifest.has_rewards else ""
        lines.append(f"  {before}, action {action} -> {reward}next {after}{flags}")
    note("\n".join(lines))
