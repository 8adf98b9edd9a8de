"""Study files: named methods, each run on every dataset with every seed."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._auto.preset import Resolved, resolve_on_data
from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean, too_new
from offline_rl._core.paths import bundled
from offline_rl._core.yaml_files import normal_key, read_yaml
from offline_rl._launch import grid
from offline_rl._runs.methods import NamedMethod
from offline_rl._schema.dataset_ids import checked_id
from offline_rl._settings.registry import SETTINGS, Entry, find_algorithm
from offline_rl._settings.resolve import COMMAND_LINE, resolve

FORMAT_VERSION = 1
MAX_NAME_LENGTH = 100
_STUDY_KEYS = ("format_version", "datasets", "seeds", "presets", "settings", "methods")
_METHOD_KEYS = ("algorithm", "presets", "settings", "tuned")
_NOT_SETTINGS = {"dataset": "`datasets`", "seed": "`seeds`", "algorithm": "the method's `algorithm`"}


@dataclasses.dataclass(frozen=True)
class Layer:
    """What a study says for all its methods, for one of them, or for one method on one dataset."""

    origin: str
    presets: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Method:
    name: str
    algorithm: Entry
    layer: Layer
    tuned: dict[str, Layer]


@dataclasses.dataclass(frozen=True)
class Study:
    datasets: list[str]
    seeds: list[str]
    layer: Layer
    methods: list[Method]


def bundled_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted((bundled("configs") / "studies").glob("*.yaml"))}


def study_path(word: str) -> Path | None:
    """The study that a word of `submit` names; None for an algorithm or a setting."""
    if word.lower() in SETTINGS or re.search(r"\.py(:[\w.]*)?$", word):
        return None
    if known := bundled_studies().get(word.lower()):
        return known
    looks_like_file = "=" not in word and ("/" in word or word.lower().endswith((".yaml", ".yml")))
    return Path(word) if looks_like_file or (len(word) < 250 and Path(word).is_file()) else None


def study_folder(path: Path) -> Path:
    return Path("runs") / _plain(path.stem, "study")


def expand(study: Study, overrides: Mapping[str, Any], presets: Sequence[str]) -> list[grid.Point]:
    """Every run, validated. The command line's seeds and datasets replace the study's, and its settings win."""
    choices = {key: grid.choices_of(key, str(value)) for key, value in overrides.items()}
    datasets = list(dict.fromkeys(choices.pop("dataset", study.datasets)))
    seeds = choices.pop("seed", study.seeds)
    if swept := [key for key, values in choices.items() if len(values) > 1]:
        raise OfflineRLError(f"In a study, {swept[0]} takes one value. Add a method to the file for each other value.")
    grid.require_few(len(study.methods) * len(datasets) * len(seeds))
    algorithms = list(dict.fromkeys(method.algorithm for method in study.methods))
    command_line = _layer(COMMAND_LINE, presets, {key: values[0] for key, values in choices.items()})
    grid.warn_of_absent_algorithms([*study.layer.settings, *command_line.settings], algorithms)
    shares = [_shared_out(layer, algorithms) for layer in (study.layer, command_line)]

    points: dict[tuple[str, str], grid.Point] = {}
    for method in study.methods:
        shared, given = (share[method.algorithm] for share in shares)
        for dataset in datasets:
            (settings, automatic), tuned = _settings_on(dataset, method, shared, given)
            named = NamedMethod(name=method.name, tuned=tuned)
            for seed in seeds:
                seeded = resolve(method.algorithm, settings.model_dump() | {"seed": seed}, given="in the seeds")
                name = grid.run_name(_plain(method.name, method.algorithm.name), seeded)
                points.setdefault((method.name, grid.identity(seeded)), grid.Point(name, seeded, named, automatic))
    return list(points.values())


def _shared_out(layer: Layer, algorithms: Sequence[Entry]) -> dict[Entry, Layer]:
    """Each algorithm's part of a layer that is for all methods."""
    return {
        algorithm: Layer(
            layer.origin, presets, {k: v for k, v in layer.settings.items() if grid.applies(k, algorithm, algorithms)}
        )
        for algorithm, presets in grid.presets_by_algorithm(layer.presets, algorithms).items()
    }


def _settings_on(dataset: str, method: Method, shared: Layer, given: Layer) -> tuple[Resolved, dict[str, Any]]:
    """A method's settings on one dataset, and those of them that hold for that dataset alone."""

    def stacked(*layers: Layer) -> Resolved:
        presets = [preset for layer in layers for preset in layer.presets]
        later = [(layer.origin, layer.settings) for layer in layers]
        return resolve_on_data(method.algorithm, {"dataset": dataset}, presets, later=later)

    if not (own := method.tuned.get(dataset)):
        return stacked(shared, method.layer, given), {}
    untuned, tuned = (dict(stacked(shared, method.layer, *last).settings) for last in ([], [own]))
    settings, _ = resolved = stacked(shared, method.layer, own, given)
    keys = [key for key in tuned if key in own.settings or tuned[key] != untuned[key]]
    values = settings.model_dump(mode="json")
    if lost := [key for key in keys if getattr(settings, key) != tuned[key]]:
        warn(f"The command line replaces the tuned {', '.join(lost)} of {method.name!r}.")
    return resolved, {key: values[key] for key in keys if key not in lost}


def _plain(text: str, otherwise: str) -> str:
    """Text as the start of a folder's name: no shell gives it a meaning, and it is neither hidden nor a flag."""
    return re.sub(r"[^A-Za-z0-9+.]+", "-", text).strip("-.")[:60] or otherwise


def read_study(path: Path) -> Study:
    written = read_yaml(path)
    version = {normal_key(key): value for key, value in written.items()}.get("format_version") or "1"
    if str(version) != str(FORMAT_VERSION):
        raise too_new(path, version, FORMAT_VERSION)
    origin = f"in {path}"
    values = _section(written, _STUDY_KEYS, origin)
    for key, example in {"datasets": "[mujoco/hopper/medium-v0]", "methods": "{IQL: {algorithm: iql}}"}.items():
        if not values.get(key):
            raise OfflineRLError(f"The study {path} has no {key}. Add a line such as `{key}: {example}`.")
    datasets = list(dict.fromkeys(map(checked_id, _words(values["datasets"], f"`datasets` {origin}"))))
    seeds = grid.parse_seeds(",".join(_words(values.get("seeds", "0"), f"`seeds` {origin}")))
    entries = _mapping(values["methods"], f"`methods` {origin}")
    methods = [_method(name, entry, datasets, path) for name, entry in entries.items()]
    return Study(datasets, seeds, _layer(origin, values.get("presets"), values.get("settings")), methods)


def _method(name: str, entry: Any, datasets: Sequence[str], path: Path) -> Method:
    if not (name := name.strip()) or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise OfflineRLError(
            f"{name[:MAX_NAME_LENGTH]!r} in {path} cannot name a method. "
            f"Write one line of 1 to {MAX_NAME_LENGTH} characters."
        )
    origin = f"for {name!r} in {path}"
    values = _section({"algorithm": entry} if isinstance(entry, str) else entry, _METHOD_KEYS, origin)
    if not isinstance(values.get("algorithm"), str):
        raise OfflineRLError(f"The method {name!r} in {path} needs one algorithm. Add a line such as `algorithm: iql`.")
    # A file is found beside the study, wherever that is submitted from.
    algorithm = find_algorithm(str(path.parent / given) if ".py:" in (given := values["algorithm"]) else given)
    if "dataset" not in algorithm.settings_class.model_fields:
        raise OfflineRLError(
            f"The method {name!r} in {path} learns online, and a study's methods learn from its datasets. "
            f"Run it with `offline-rl submit {given} env=...`."
        )
    tuned = {}
    for dataset, own in _mapping(values.get("tuned"), f"`tuned` {origin}").items():
        if dataset not in datasets:
            raise OfflineRLError(
                f"{name!r} is tuned for {dataset!r}, which is not among the datasets of {path}."
                f"{did_you_mean(dataset, datasets)} List it there, or remove its values."
            )
        where = f"for {name!r} on {dataset} in {path}"
        settings = {normal_key(key): value for key, value in _mapping(own, f"`tuned` {where}").items()}
        tuned[dataset] = _layer(where, settings.pop("presets", None), settings)
    layer = _layer(origin, values.get("presets"), values.get("settings"))
    for part in (layer, *tuned.values()):
        if sections := [key for key in part.settings if key.partition(".")[0] in SETTINGS]:
            raise OfflineRLError(f"{sections[0]!r} ({part.origin}) names an algorithm. Write the setting alone.")
    return Method(name, algorithm, layer, tuned)


def _layer(origin: str, presets: Any, settings: Any) -> Layer:
    values = {normal_key(key): value for key, value in _mapping(settings, f"`settings` {origin}").items()}
    for key, value in values.items():
        names = value if key in SETTINGS and isinstance(value, dict) else [key.rpartition(".")[2]]
        for name in _NOT_SETTINGS.keys() & map(normal_key, names):
            raise OfflineRLError(f"{name} ({origin}) is no setting of a study. Put it in {_NOT_SETTINGS[name]}.")
    return Layer(origin, _words(presets, f"`presets` {origin}"), values)


def _section(value: Any, keys: Sequence[str], origin: str) -> dict[str, Any]:
    values = {normal_key(key): entry for key, entry in _mapping(value, f"The entry {origin}").items()}
    for key in values:
        if key not in keys:
            is_setting = key not in _NOT_SETTINGS and any(key in model.model_fields for model in SETTINGS.values())
            hint = " Put it under `settings`." if is_setting else did_you_mean(key, keys)
            raise OfflineRLError(f"The key {key!r} ({origin}) is unknown.{hint} The keys there are {', '.join(keys)}.")
    return values


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise OfflineRLError(f"{what} is not a mapping. Write one `name: value` on each indented line below it.")
    return value or {}


def _words(value: Any, what: str) -> list[str]:
    """A list, or one text with commas."""
    words = value.split(",") if isinstance(value, str) else value or []
    if isinstance(words, dict) or not all(isinstance(word, str) for word in words):
        raise OfflineRLError(f"{what} is not a plain list. Write it as in [a, b].")
    return [word.strip() for word in words]
