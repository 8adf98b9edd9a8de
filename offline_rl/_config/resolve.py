"""From presets, a config file and `key=value` words to validated settings."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._config.errors import OfflineRLError, did_you_mean
from offline_rl._config.paths import bundled
from offline_rl._config.settings import SETTINGS, Settings
from offline_rl._config.values import validated
from offline_rl._config.yaml_files import normal_key, read_yaml

COMMAND_LINE = "on the command line"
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
    algorithm: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    presets: Sequence[str] = (),
    config: Path | None = None,
    base: Mapping[str, Any] | None = None,
    given: str = COMMAND_LINE,
) -> Settings:
    """Later layers win: the defaults, `base`, each preset, the config file, then the overrides."""
    algorithm = known_algorithm(algorithm)
    layers = [(f"in {path}", _bundled_layer(algorithm, path)) for path in _default_files(algorithm)]
    layers.append(("in the run", dict(base or {})))
    for path in map(_preset_path, presets):
        if not (layer := _bundled_layer(algorithm, path)):
            raise OfflineRLError(f"The preset {path.stem} has no values for {algorithm}. Leave it out.")
        layers.append((f"in {path}", layer))
    if config:
        layers.append((f"in {config}", read_yaml(config)))
    layers.append((given, dict(overrides or {})))

    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        for key, value in _for_algorithm(algorithm, layer, origin).items():
            values[key], origins[key] = value, origin
    if str(values.get("algorithm", algorithm)).lower() != algorithm:
        raise OfflineRLError(
            f"algorithm={values['algorithm']} ({origins['algorithm']}) contradicts {algorithm}. Remove one of them."
        )
    return validated(SETTINGS[algorithm], values | {"algorithm": algorithm}, origins)


def known_algorithm(name: str) -> str:
    if name.lower() not in SETTINGS:
        raise OfflineRLError(
            f"There is no algorithm {name!r}.{did_you_mean(name.lower(), SETTINGS)} Choose from {', '.join(SETTINGS)}."
        )
    return name.lower()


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


def _default_files(algorithm: str) -> list[Path]:
    names = ["defaults", *(["cql"] if algorithm == "calql" else []), algorithm]
    return [path for name in names if (path := bundled("configs") / f"{name}.yaml").exists()]


def _bundled_layer(algorithm: str, path: Path) -> dict[str, Any]:
    """Our own files serve several algorithms, each of which takes the keys that it has."""
    fields = SETTINGS[algorithm].model_fields
    return {key: value for key, value in _read_bundled(path).items() if key in fields or key == algorithm}


def _preset_path(name: str) -> Path:
    presets = {path.stem: path for path in sorted((bundled("configs") / "presets").glob("*.yaml"))}
    if name.lower() not in presets:
        raise OfflineRLError(
            f"There is no preset {name!r}.{did_you_mean(name, presets)} Choose from {', '.join(presets)}, "
            "or pass a file with --config."
        )
    return presets[name.lower()]


def _for_algorithm(algorithm: str, layer: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A layer's plain keys, then those under `cql:` or written `cql.key`, which apply to that algorithm alone."""
    shared: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for written, value in layer.items():
        section, dot, rest = normal_key(written).partition(".")
        if section not in SETTINGS:
            shared[_known_key(algorithm, written, origin)] = value
            continue
        entries = {rest: value} if dot else value or {}
        if not isinstance(entries, dict):
            raise OfflineRLError(f"{written!r} ({origin}) is a section. Put its settings on indented lines below it.")
        checked = {_known_key(section, key, origin): entry for key, entry in entries.items()}
        if section == algorithm:
            own |= checked
    return shared | own


def _known_key(algorithm: str, written: str, origin: str) -> str:
    key, fields = normal_key(written), SETTINGS[algorithm].model_fields
    if key in fields:
        return key
    if key == "dataset":
        hint = " It learns online: name an environment, as in env=Pendulum-v1."
    elif owners := [name for name, model in SETTINGS.items() if key in model.model_fields]:
        hint = f" It belongs to {', '.join(owners)}."
    elif ours := [name for name in _OTHER_NAMES.get(key, []) if name in fields]:
        hint = f" Did you mean {' or '.join(map(repr, ours))}?"
    else:
        hint = did_you_mean(key, fields)
    raise OfflineRLError(
        f"{algorithm} has no setting {written!r} ({origin}).{hint} `offline-rl settings {algorithm}` lists them all."
    )
