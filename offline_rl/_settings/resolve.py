"""From presets, a config file and `key=value` words to validated settings."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.values import validated
from offline_rl._core.yaml_files import normal_key, read_yaml
from offline_rl._settings.registry import BUILT_IN, SETTINGS, WITHOUT_AUTO, Entry, find_algorithm
from offline_rl._settings.schema import Settings

COMMAND_LINE = "on the command line"
AUTO = "auto"
BY_AUTO = "chosen by the preset auto"
_read_bundled = functools.cache(read_yaml)

# What papers and other libraries call our settings, where spelling alone would not find them.
_OTHER_NAMES = {
    "gamma": ["discount"],
    "tau": ["target_update_rate", "expectile"],
    "alpha": ["conservative_weight", "initial_entropy_weight", "value_weight"],
    "min_q_weight": ["conservative_weight"],
    "beta": ["inverse_temperature"],
    "lr": ["actor_learning_rate", "critic_learning_rate"],
    "learning_rate": ["actor_learning_rate", "critic_learning_rate"],
    "actor_lr": ["actor_learning_rate"],
    "critic_lr": ["critic_learning_rate"],
    "utd": ["updates_per_env_step"],
    "replay_ratio": ["updates_per_env_step"],
    "buffer_size": ["replay_size"],
}


def resolve(
    algorithm: str | type | Entry,
    overrides: Mapping[str, Any] | None = None,
    *,
    presets: Sequence[str] = (),
    config: Path | None = None,
    base: Mapping[str, Any] | None = None,
    given: str = COMMAND_LINE,
) -> Settings:
    """Later layers win: the defaults, `base`, each preset, the config file, then the overrides."""
    return traced(find_algorithm(algorithm), overrides, presets, config, base, given)[0]


def traced(
    entry: Entry,
    overrides: Mapping[str, Any] | None,
    presets: Sequence[str] = (),
    config: Path | None = None,
    base: Mapping[str, Any] | None = None,
    given: str = COMMAND_LINE,
    automatic: Mapping[str, Any] | None = None,
) -> tuple[Settings, dict[str, str]]:
    """The settings, and where each value came from. `automatic` is what the preset `auto` chose for the dataset."""
    layers = [("in the run", dict(base or {}))]
    for name in presets:
        if name.lower() == AUTO:
            if "dataset" not in entry.settings_class.model_fields:
                raise OfflineRLError(f"The preset auto reads a dataset, and {entry.name} has none. Try --preset quick.")
            if WITHOUT_AUTO.intersection(entry.preset_sections):
                raise OfflineRLError(f"The preset auto has no rules for {entry.name}. Try --preset quick.")
            layers.append((BY_AUTO, dict(automatic or {})))
        elif layer := preset_values(entry, name):
            layers.append((f"in {_preset_path(name)}", layer))
        else:
            raise OfflineRLError(f"The preset {name.lower()} has no values for {entry.name}. Leave it out.")
    if config:
        layers.append((f"in {config}", read_yaml(config)))
    layers.append((given, dict(overrides or {})))

    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        for key, value in _for_algorithm(entry, layer, origin).items():
            values[key], origins[key] = value, origin
    _refuse_unknown(entry, values, origins)
    if str(values.get("algorithm", entry.name)).lower() != entry.name.lower():
        raise OfflineRLError(
            f"algorithm={values['algorithm']} ({origins['algorithm']}) contradicts {entry.name}. Remove one of them."
        )
    if entry.code and values.get("code", entry.code.digest) != entry.code.digest:
        warn(f"code={values['code']} ({origins['code']}) is another version of {entry.name}. This run uses today's.")
    identity = {"algorithm": entry.name} | ({"code": entry.code.digest} if entry.code else {})
    return validated(entry.settings_class, values | identity, origins), origins


def parse_overrides(words: Iterable[str], **flags: object) -> dict[str, Any]:
    """`key=value` words, and the flags that are shorthands for keys (None where not given)."""
    overrides: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    for word in words:
        key, equals, value = word.partition("=")
        if not key or not equals:
            raise OfflineRLError(f"{word!r} is not a setting. Write key=value with no spaces, as in steps=1000.")
        if normal_key(key) in overrides:
            raise OfflineRLError(f"{key} is set twice {COMMAND_LINE}. Keep one.")
        overrides[normal_key(key)] = value
    return overrides


def preset_values(entry: Entry, name: str) -> dict[str, Any]:
    """A preset serves several algorithms, each of which takes the keys that it has."""
    preset, fields = _read_bundled(_preset_path(name)), entry.settings_class.model_fields
    values = dict(preset)
    for section in entry.preset_sections:
        values |= preset.get(section, {})
    return {key: value for key, value in values.items() if key in fields}


def _preset_path(name: str) -> Path:
    presets = {path.stem: path for path in sorted((bundled("configs") / "presets").glob("*.yaml"))}
    if name.lower() not in presets:
        raise OfflineRLError(
            f"There is no preset {name!r}.{did_you_mean(name, [AUTO, *presets])} Choose from "
            f"{', '.join([AUTO, *presets])}, or pass a file with --config."
        )
    return presets[name.lower()]


def _for_algorithm(entry: Entry, layer: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A layer's plain keys, then those under `cql:` or written `cql.key`, which apply to that algorithm alone."""
    shared: dict[str, Any] = {}
    own: dict[str, dict[str, Any]] = {section: {} for section in entry.sections}
    for written, value in layer.items():
        section, dot, rest = normal_key(written).partition(".")
        is_setting = not dot and section in entry.settings_class.model_fields
        if is_setting or (section not in own and section not in BUILT_IN):
            shared[normal_key(written) if is_setting else written] = value
            continue
        entries = {rest: value} if dot else value or {}
        if not isinstance(entries, dict):
            raise OfflineRLError(f"{written!r} ({origin}) is a section. Put its settings on indented lines below it.")
        entries = {normal_key(key): item for key, item in entries.items()}
        if section in own:
            own[section] |= entries
        else:
            _refuse_unknown(find_algorithm(section), entries, dict.fromkeys(entries, origin))
    return functools.reduce(dict.__or__, own.values(), shared)


def _refuse_unknown(entry: Entry, values: Mapping[str, Any], origins: Mapping[str, str]) -> None:
    kind = entry.settings_class
    if not (unknown := [key for key in values if key not in kind.model_fields]):
        return
    if kind.translated is not Settings.translated:
        known = validated(kind, {key: value for key, value in values.items() if key not in unknown}, origins)
        given = (pair for key in unknown for pair in _leaves(normal_key(key), values[key]))
        if advice := list(filter(None, itertools.starmap(known.translated, given))):
            raise OfflineRLError(f"{entry.name} has other names for its settings. {' '.join(advice)}")
    raise _no_such_setting(entry, unknown[0], origins[unknown[0]])


def _leaves(key: str, value: Any) -> list[tuple[str, Any]]:
    """A config file's nested keys, joined by dots."""
    if not isinstance(value, dict):
        return [(key, value)]
    return [leaf for name, item in value.items() for leaf in _leaves(f"{key}.{normal_key(name)}", item)]


def _no_such_setting(entry: Entry, written: str, origin: str) -> OfflineRLError:
    key, fields = normal_key(written), entry.settings_class.model_fields
    if key == "dataset":
        hint = " It learns online: name an environment, as in env=Pendulum-v1."
    elif owners := [name for name, model in SETTINGS.items() if key in model.model_fields]:
        hint = f" It belongs to {', '.join(owners)}."
    elif ours := [name for name in _OTHER_NAMES.get(key, []) if name in fields]:
        hint = f" Did you mean {' or '.join(map(repr, ours))}?"
    else:
        hint = did_you_mean(key, fields)
    return OfflineRLError(
        f"{entry.name} has no setting {written!r} ({origin}).{hint} `offline-rl settings {entry.reference}` lists them."
    )
