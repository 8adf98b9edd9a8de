"""Study files: named methods, each run on every dataset with every seed."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._auto.preset import Resolved, resolve_on_data
from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, check_format_version, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.yaml_files import normal_key, read_yaml
from offline_rl._launch import grid
from offline_rl._runs.methods import NamedMethod
from offline_rl._schema.dataset_ids import checked_id
from offline_rl._settings.registry import SETTINGS, RegisteredAlgorithm, find_algorithm
from offline_rl._settings.resolve import COMMAND_LINE, resolve
from offline_rl._settings.schema import OnlineSettings, Settings

FORMAT_VERSION = 2
MAX_NAME_LENGTH = 100
_STUDY_KEYS = ("format_version", "datasets", "seeds", "presets", "settings", "finetune", "methods")
_METHOD_KEYS = ("algorithm", "presets", "settings", "tuned", "finetune")
_NOT_SETTINGS = {"dataset": "`datasets`", "seed": "`seeds`", "algorithm": "the method's `algorithm`"}


@dataclasses.dataclass(frozen=True)
class Layer:
    """What a study says for all its methods, for one of them, or for one method on one dataset."""

    origin: str
    presets: Sequence[str]
    settings: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class StudyMethod:
    name: str
    entry: RegisteredAlgorithm
    layer: Layer
    tuned: dict[str, Layer]
    finetuning: Layer | None = None


@dataclasses.dataclass(frozen=True)
class Study:
    datasets: list[str]
    seeds: list[str]
    layer: Layer
    methods: list[StudyMethod]
    version: int
    finetuning: Layer | None = None


def study_path(given: object) -> Path | None:
    """The study that an argument of `submit` names; None if it names an algorithm."""
    word = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not word or word.lower() in SETTINGS or re.search(r"\.py(:[\w.]*)?$", word):
        return None
    bundled_studies = {path.stem: path for path in (bundled("configs") / "studies").glob("*.yaml")}
    if word.lower() in bundled_studies:
        return bundled_studies[word.lower()]
    is_file = "/" in word or word.lower().endswith((".yaml", ".yml")) or os.path.lexists(word)
    return Path(word) if is_file and not Path(word).is_dir() else None


def default_folder(path: Path) -> Path:
    return Path("runs") / (_folder_name(path.stem) or "study")


def _folder_name(text: str) -> str:
    """No shell gives the name a meaning, and it is neither hidden nor a flag."""
    return re.sub(r"[^A-Za-z0-9+.]+", "-", text).strip("-.")[:60]


def expand(study: Study, overrides: Mapping[str, Any], presets: Sequence[str]) -> list[grid.RunSpec]:
    """Every run, validated. The command line's seeds and datasets replace the study's, and its settings win."""
    choices = {key: grid.choices_of(key, value) for key, value in overrides.items()}
    datasets = list(dict.fromkeys(choices.pop("dataset", study.datasets)))
    seeds = choices.pop("seed", study.seeds)
    for key, values in choices.items():
        if len(values) > 1:
            raise OfflineRLError(f"In a study, {key} takes one value. Add a method to the file for each other value.")
    grid.require_few_runs(len(study.methods) * len(datasets) * len(seeds))
    entries = list(dict.fromkeys(method.entry for method in study.methods))
    command_line = _layer(COMMAND_LINE, presets, {key: values[0] for key, values in choices.items()})
    grid.warn_of_absent_algorithms([*study.layer.settings, *command_line.settings], entries)
    if study.finetuning:
        grid.warn_of_absent_algorithms(study.finetuning.settings, entries)
    shared = _by_algorithm(study.layer, entries)
    given = _by_algorithm(command_line, entries)

    has_shared_presets = bool(study.layer.presets or presets)
    auto_by_default = study.version > 1 and not has_shared_presets
    if study.version == 1 and not (has_shared_presets or all(method.layer.presets for method in study.methods)):
        note(
            "Methods with no preset keep their published defaults. In a study with `format_version: 2`, they get auto."
        )

    specs: dict[tuple[str, str], grid.RunSpec] = {}
    dataset_positions = {dataset: position for position, dataset in enumerate(study.datasets)}
    for position, method in enumerate(study.methods):
        for dataset in datasets:
            resolved, named = _resolve_method(
                method, dataset, shared[method.entry], given[method.entry], auto_by_default
            )
            named = named.model_copy(update={"position": position, "dataset_position": dataset_positions.get(dataset)})
            finetuning = _finetuning_of(method, resolved.settings, study.finetuning, entries)
            for seed in seeds:
                settings = resolve(method.entry, resolved.settings.model_dump() | {"seed": seed}, given="in the seeds")
                name = grid.run_name(_folder_name(method.name) or method.entry.name, settings)
                spec = grid.RunSpec(name, settings, named, resolved.automatic, finetuning)
                specs[method.name, grid.identity(settings)] = spec
    if study.finetuning and all(spec.finetuning is None for spec in specs.values()):
        raise OfflineRLError("No method of the study can be fine-tuned. Add one such as iql, or remove `finetune`.")
    return list(specs.values())


def _finetuning_of(
    method: StudyMethod, offline: Settings, shared: Layer | None, entries: Sequence[RegisteredAlgorithm]
) -> dict[str, Any] | None:
    """The study's stage is for every method that can be fine-tuned. The method's own values win."""
    from offline_rl._train.lifecycle import finetuning_settings

    is_able = isinstance(offline, OnlineSettings) and not offline.learns_online
    if method.finetuning and not is_able:
        raise OfflineRLError(f"{method.name!r} has no critic, or is online from its start. Remove its `finetune`.")
    if not (is_able and (shared or method.finetuning)):
        return None
    values = dict(grid.applicable(shared.settings, method.entry, entries)) if shared else {}
    values |= method.finetuning.settings if method.finetuning else {}
    finetuning_settings(method.entry, offline, values)
    return values


def _by_algorithm(layer: Layer, entries: Sequence[RegisteredAlgorithm]) -> dict[RegisteredAlgorithm, Layer]:
    """Each algorithm's part of a layer that is for all methods."""
    return {
        entry: Layer(layer.origin, presets, grid.applicable(layer.settings, entry, entries))
        for entry, presets in grid.presets_by_algorithm(layer.presets, entries).items()
    }


def _resolve_method(
    method: StudyMethod, dataset: str, shared: Layer, given: Layer, auto_by_default: bool
) -> tuple[Resolved, NamedMethod]:
    """A method's settings on one dataset, and its name with the values that hold for that dataset alone."""

    def stack(*layers: Layer) -> Resolved:
        layers = (shared, method.layer, *layers)
        presets = [preset for layer in layers for preset in layer.presets]
        later = [(layer.origin, layer.settings) for layer in layers]
        return resolve_on_data(
            method.entry, {"dataset": dataset}, presets, later=later, auto_by_default=auto_by_default
        )

    tuning = method.tuned.get(dataset)
    if not tuning:
        return stack(given), NamedMethod(name=method.name)
    resolved = stack(tuning, given)
    untuned = stack().settings.model_dump(mode="json")
    tuned = stack(tuning).settings.model_dump(mode="json")
    final = resolved.settings.model_dump(mode="json")
    keys = [key for key in tuned if key in tuning.settings or tuned[key] != untuned[key]]
    replaced = [key for key in keys if final[key] != tuned[key]]
    if replaced:
        warn(f"The command line replaces the tuned {', '.join(replaced)} of {method.name!r}.")
    return resolved, NamedMethod(name=method.name, tuned={key: final[key] for key in keys if key not in replaced})


def read_study(path: Path) -> Study:
    origin = f"in {path}"
    values = _mapping(read_yaml(path), str(path))
    version = values.get("format_version") or "1"
    check_format_version(path, version, FORMAT_VERSION)
    if version not in ("1", "2"):
        raise OfflineRLError(f"format_version {origin} is {version!r}. Write {FORMAT_VERSION}.")
    _require_known_keys(values, _STUDY_KEYS, origin)
    for key, example in {"datasets": "[mujoco/hopper/medium-v0]", "methods": "{IQL: {algorithm: iql}}"}.items():
        if not values.get(key):
            raise OfflineRLError(f"The study {path} has no {key}. Add a line such as `{key}: {example}`.")
    datasets = list(dict.fromkeys(map(checked_id, _words(values["datasets"], f"`datasets` {origin}"))))
    seeds = grid.parse_seeds(",".join(_words(values.get("seeds", "0"), f"`seeds` {origin}")))
    written_methods = _mapping(values["methods"], f"`methods` {origin}", key=str.strip)
    methods = [_read_method(name, written, datasets, path) for name, written in written_methods.items()]
    shared = _layer(origin, values.get("presets"), values.get("settings"))
    return Study(datasets, seeds, shared, methods, int(version), _read_finetuning(values, origin))


def _read_finetuning(values: Mapping[str, Any], origin: str) -> Layer | None:
    if "finetune" not in values:
        return None
    return _layer(f"in `finetune` {origin}", None, _mapping(values["finetune"], f"`finetune` {origin}"))


def _read_method(name: str, written: Any, datasets: Sequence[str], path: Path) -> StudyMethod:
    if not (name and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise OfflineRLError(
            f"{name[:MAX_NAME_LENGTH]!r} in {path} cannot name a method. "
            f"Write one line of 1 to {MAX_NAME_LENGTH} characters."
        )
    origin = f"for {name!r} in {path}"
    values = {"algorithm": written} if isinstance(written, str) else _mapping(written, f"The entry {origin}")
    _require_known_keys(values, _METHOD_KEYS, origin)
    algorithm = values.get("algorithm")
    if not isinstance(algorithm, str):
        raise OfflineRLError(f"The method {name!r} in {path} needs one algorithm. Add a line such as `algorithm: iql`.")
    # A file is found beside the study, wherever that is submitted from.
    entry = find_algorithm(str(path.parent / algorithm) if ".py:" in algorithm else algorithm)
    if "dataset" not in entry.settings_class.model_fields:
        raise OfflineRLError(
            f"The method {name!r} in {path} learns online, and a study's methods learn from its datasets. "
            f"Run it with `offline-rl submit {algorithm} env=...`."
        )
    tuned = {}
    for dataset, tuning in _mapping(values.get("tuned"), f"`tuned` {origin}", key=str.strip).items():
        if dataset not in datasets:
            raise OfflineRLError(
                f"{name!r} is tuned for {dataset!r}, which is not among the datasets of {path}."
                f"{did_you_mean(dataset, datasets)} List it there, or remove its values."
            )
        where = f"for {name!r} on {dataset} in {path}"
        settings = _mapping(tuning, f"`tuned` {where}")
        presets = settings.pop("presets", None)
        tuned[dataset] = _layer(where, presets, settings)
    layer = _layer(origin, values.get("presets"), values.get("settings"))
    method = StudyMethod(name, entry, layer, tuned, _read_finetuning(values, origin))
    for layer in (method.layer, *tuned.values()):
        for key in layer.settings:
            if key.partition(".")[0] in SETTINGS:
                raise OfflineRLError(f"{key!r} ({layer.origin}) names an algorithm. Write the setting alone.")
    return method


def _layer(origin: str, presets: Any, settings: Any) -> Layer:
    values = _mapping(settings, f"`settings` {origin}")
    for key, value in values.items():
        is_section = key in SETTINGS and isinstance(value, dict)
        for name in map(normal_key, value if is_section else [grid.setting_name(key)]):
            if name in _NOT_SETTINGS:
                raise OfflineRLError(f"{name} ({origin}) is no setting of a study. Put it in {_NOT_SETTINGS[name]}.")
    return Layer(origin, _words(presets, f"`presets` {origin}"), values)


def _require_known_keys(values: Mapping[str, Any], known: Sequence[str], origin: str) -> None:
    for key in values:
        if key not in known:
            is_setting = key not in _NOT_SETTINGS and any(key in model.model_fields for model in SETTINGS.values())
            hint = " Put it under `settings`." if is_setting else did_you_mean(key, known)
            raise OfflineRLError(f"The key {key!r} ({origin}) is unknown.{hint} The keys there are {', '.join(known)}.")


def _mapping(value: Any, what: str, key: Callable[[str], str] = normal_key) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise OfflineRLError(f"{what} is not a mapping. Write one `name: value` on each indented line below it.")
    return {key(name): item for name, item in (value or {}).items()}


def _words(value: Any, what: str) -> list[str]:
    """A list, or one text with commas."""
    words = value.split(",") if isinstance(value, str) else value or []
    if isinstance(words, dict) or not all(isinstance(word, str) for word in words):
        raise OfflineRLError(f"{what} is not a plain list. Write it as in [a, b].")
    return [word.strip() for word in words]
