"""From presets, a config file and `key=value` words to validated settings."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.values import validated
from offline_rl._core.yaml_files import normal_key, read_yaml
from offline_rl._settings.registry import BUILT_IN, SETTINGS, RegisteredAlgorithm, find_algorithm
from offline_rl._settings.schema import Settings

COMMAND_LINE = "on the command line"
AUTO = "auto"
PUBLISHED = "published"
DEFAULTS = "defaults"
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


class Layer(NamedTuple):
    origin: str
    """Where the values came from, for messages, such as "in config.yaml"."""
    values: Mapping[str, Any]


def resolve(
    algorithm: str | type | RegisteredAlgorithm,
    overrides: Mapping[str, Any] | None = None,
    *,
    presets: Sequence[str] = (),
    base: Mapping[str, Any] | None = None,
    given: str = COMMAND_LINE,
) -> Settings:
    """Later layers win: the defaults, `base`, each preset, then the overrides."""
    entry = find_algorithm(algorithm)
    layers = [Layer("in the run", base or {}), *preset_layers(entry, presets), Layer(given, overrides or {})]
    return merge_layers(entry, layers)[0]


def preset_layers(
    entry: RegisteredAlgorithm, names: Sequence[str], automatic: Mapping[str, Any] | None = None
) -> list[Layer]:
    """`automatic` is what the preset `auto` chose for the dataset."""
    layers = []
    for name in names:
        if name.lower() in (DEFAULTS, PUBLISHED):
            continue  # The defaults are a published recipe. Another family's takes the place of `published` beforehand.
        if name.lower() != AUTO:
            layers.append(Layer(f"in {_preset_path(name)}", preset_values(entry, name)))
            if not layers[-1].values:
                raise OfflineRLError(f"The preset {name.lower()} has no values for {entry.name}. Leave it out.")
        elif "dataset" not in entry.settings_class.model_fields:
            raise OfflineRLError(f"The preset auto reads a dataset, and {entry.name} has none. Try --preset quick.")
        else:
            layers.append(Layer(BY_AUTO, automatic or {}))
    return layers


def merge_layers(entry: RegisteredAlgorithm, layers: Sequence[Layer]) -> tuple[Settings, dict[str, str]]:
    """The settings, in which later layers win, and the origin of each value that a layer gave."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for layer in layers:
        applicable = _for_algorithm(entry, layer)
        values |= applicable
        origins |= dict.fromkeys(applicable, layer.origin)
    _refuse_unknown(entry, values, origins)
    if str(values.get("algorithm", entry.name)).lower() != entry.name.lower():
        raise OfflineRLError(
            f"algorithm={values['algorithm']} ({origins['algorithm']}) contradicts {entry.name}. Remove one of them."
        )
    values["algorithm"] = entry.name
    if entry.code:
        if values.get("code", entry.code.digest) != entry.code.digest:
            warn(
                f"code={values['code']} ({origins['code']}) is another version of {entry.name}. This run uses today's."
            )
        values["code"] = entry.code.digest
    return validated(entry.settings_class, values, origins), origins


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


def preset_values(entry: RegisteredAlgorithm, name: str) -> dict[str, Any]:
    """A preset serves several algorithms, each of which takes the keys that it has."""
    preset = _read_bundled(_preset_path(name))
    values = preset | preset.get(entry.family or "", {})
    return {key: value for key, value in values.items() if key in entry.settings_class.model_fields}


def _preset_path(name: str) -> Path:
    presets = {path.stem: path for path in sorted((bundled("configs") / "presets").glob("*.yaml"))}
    if name.lower() not in presets:
        names = [AUTO, PUBLISHED, DEFAULTS, *presets]
        raise OfflineRLError(
            f"There is no preset {name!r}.{did_you_mean(name, names)} Choose from {', '.join(names)}, or pass a file "
            "with --config."
        )
    return presets[name.lower()]


def _for_algorithm(entry: RegisteredAlgorithm, layer: Layer) -> dict[str, Any]:
    """A layer's plain keys, then those under `cql:` or written `cql.key`, which apply to that algorithm alone."""
    values: dict[str, Any] = {}
    sections: dict[str, dict[str, Any]] = {section: {} for section in entry.sections}
    for written, value in layer.values.items():
        section, dot, key = normal_key(written).partition(".")
        if not dot and section in entry.settings_class.model_fields:
            values[section] = value
        elif section not in sections and section not in BUILT_IN:
            values[written] = value  # It is refused later, as it was written.
        else:
            content = {key: value} if dot else value or {}
            if not isinstance(content, dict):
                raise OfflineRLError(
                    f"{written!r} ({layer.origin}) is a section. Put its settings on indented lines below it."
                )
            content = {normal_key(name): item for name, item in content.items()}
            if section in sections:
                sections[section] |= content
            else:
                _refuse_unknown(find_algorithm(section), content, dict.fromkeys(content, layer.origin))
    for content in sections.values():
        values |= content
    return values


def _refuse_unknown(entry: RegisteredAlgorithm, values: Mapping[str, Any], origins: Mapping[str, str]) -> None:
    kind = entry.settings_class
    unknown = [key for key in values if key not in kind.model_fields]
    if not unknown:
        return
    if kind.translated is not Settings.translated:
        known = validated(kind, {key: value for key, value in values.items() if key not in unknown}, origins)
        advice = [known.translated(*leaf) for key in unknown for leaf in _leaves(normal_key(key), values[key])]
        if any(advice):
            raise OfflineRLError(f"{entry.name} has other names for its settings. {' '.join(filter(None, advice))}")
    raise _no_such_setting(entry, unknown[0], origins[unknown[0]])


def _leaves(key: str, value: Any) -> list[tuple[str, Any]]:
    """A config file's nested keys, joined by dots."""
    if not isinstance(value, dict):
        return [(key, value)]
    return [leaf for name, item in value.items() for leaf in _leaves(f"{key}.{normal_key(name)}", item)]


def _no_such_setting(entry: RegisteredAlgorithm, written: str, origin: str) -> OfflineRLError:
    key = normal_key(written)
    fields = entry.settings_class.model_fields
    owners = [name for name, kind in SETTINGS.items() if key in kind.model_fields]
    synonyms = [name for name in _OTHER_NAMES.get(key, []) if name in fields]
    if key == "dataset":
        hint = " It learns online: name an environment, as in env=Pendulum-v1."
    elif owners:
        hint = f" It belongs to {', '.join(owners)}."
    elif synonyms:
        hint = f" Did you mean {' or '.join(map(repr, synonyms))}?"
    else:
        hint = did_you_mean(key, fields)
    return OfflineRLError(
        f"{entry.name} has no setting {written!r} ({origin}).{hint} `offline-rl settings {entry.reference}` lists them."
    )
