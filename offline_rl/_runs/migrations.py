"""Reading what earlier releases stored: run records, settings, checkpoints and policies.

Each function takes the content in any version, and gives it in the newest. Tensors are only handled through their own
methods, so this needs no torch. `docs/formats.md` lists the versions.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors

from offline_rl import __version__
from offline_rl._core.values import validated
from offline_rl._core.yaml_files import read_yaml
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.registry import RegisteredAlgorithm
from offline_rl._settings.resolve import Layer
from offline_rl._settings.schema import Settings

Tensors = dict[str, Any]
_NO_LIMIT = 1e30

REMOVED = {
    **dict.fromkeys(["bc", "dt", "gcbc"], ("discount",)),
    **dict.fromkeys(["td3bc", "rebrac", "calql", "sac", "sacn", "edac", "fql"], ("epsilon", "epsilon_env_steps")),
}
"""For each built-in algorithm, the settings that it had in release 0.1.0 and never read."""
ADDED = {"sample_actions": False, "action_temperature": 0, "atari_clip_rewards": True}
"""New settings whose default is not what earlier releases did, with the value that is."""


def without_removed(values: Mapping[str, Any]) -> dict[str, Any]:
    removed = () if values.get("code") else REMOVED.get(str(values.get("algorithm")), ())
    return {key: value for key, value in values.items() if key not in removed}


def _with_added(values: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    return {key: value for key, value in ADDED.items() if key in kind.model_fields} | without_removed(values)


def stored_settings(values: Mapping[str, Any], kind: type[Settings], origin: str) -> Settings:
    return validated(kind, _with_added(values, kind), dict.fromkeys(values, origin))


def is_whole_config(values: Mapping[str, Any]) -> bool:
    """Whether a release wrote the file, as for a run or as a search's answer, and so named every setting."""
    return {"algorithm", "log_every", "frame_stack", "random_shift", "normalize_observations"} <= values.keys()


def config_layer(path: Path | None, entry: RegisteredAlgorithm) -> Layer:
    """A config file's values. One that a release wrote, which names every setting, still repeats its run."""
    values = read_yaml(path) if path else {}
    if is_whole_config(values):
        values = _with_added(values, entry.settings_class)
    return Layer(f"in {path}", values)


def run_record(record: Mapping[str, Any], checkpoints: Sequence[Path]) -> dict[str, Any]:
    if record.get("format_version") not in (1, 2):
        # Another release may have other settings and defaults, which only the algorithm's class knows.
        return {**record, "defaults": record.get("defaults") if record.get("release") == __version__ else None}
    settings = record.get("settings") or _settings_in(checkpoints)
    return {
        **record,
        "format_version": 3,
        "legacy_preprocessing": True,
        "settings": without_removed(settings) if isinstance(settings, dict) else settings,
        "parent": _parent(record.get("parent")),
    }


def _parent(parent: Any) -> Any:
    if not (isinstance(parent, dict) and isinstance(parent.get("settings"), dict)):
        return parent
    return parent | {"settings": without_removed(parent["settings"]), "parent": _parent(parent.get("parent"))}


def _settings_in(checkpoints: Sequence[Path]) -> dict[str, Any] | None:
    """A run in format 1 recorded its settings only in its checkpoints."""
    for path in reversed(checkpoints):
        with (
            contextlib.suppress(safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError),
            safetensors.safe_open(path, framework="np") as file,
        ):
            return json.loads(file.metadata()["offline_rl"])["record"]["settings"]
    return None


def was_scored_in_wrong_maze(dataset: Manifest, attempts: Sequence[Mapping[str, Any]]) -> bool:
    """Releases that did not record simulators evaluated in the maze that the dataset names, even a wrong one."""
    return bool(dataset.names_another_maze and attempts and "simulators" not in attempts[-1])


def policy(weights: Tensors, card: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    if card["format_version"] == 1:
        weights = _renamed_layers(weights)
        card = card | {"actions": [card["action"]], "activation": "relu", "layer_norm": False, "members": 1}
    return _with_limit(weights, "observation_scaler."), card


def checkpoint(tensors: Tensors, record: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    if record["format_version"] == 1:
        tensors = _checkpoint_from_format_1(tensors, record)
    return _with_limit(tensors, "best.observation_scaler."), record


def _with_limit(tensors: Tensors, scaler: str) -> Tensors:
    """Before format 3, a scaler clipped nothing."""
    std = tensors.get(f"{scaler}std")
    return tensors if std is None else {f"{scaler}limit": std.new_full(std.shape, _NO_LIMIT)} | tensors


def _checkpoint_from_format_1(old: Tensors, record: Mapping[str, Any]) -> Tensors:
    saved = _under("algorithm.", old)
    weights = {name: tensor for name, tensor in saved.items() if not name.startswith("optimiser.")}
    updates = saved["optimiser.steps"]
    tensors = _prefixed("algorithm.", _renamed_layers(weights) | {"updates": updates})
    tensors |= _prefixed("best.", _renamed_layers(_under("best.", old)))
    tensors |= _prefixed("sampler.priorities", _under("feed.priorities", old))
    tensors |= _prefixed("acting", _under("acting", old))
    for names, sums, count in record["means"]:
        tensors[f"means.{json.dumps(names)}"] = updates.double().new_tensor([*sums, count])

    # Adam's moments were kept by position, in two groups.
    groups = {"actor": ["actor", "log_entropy_weight"], "critics": ["critics", "state_value"]}
    if record["settings"].get("target_gap") is not None:
        groups["critics"].append("log_multiplier")
    for group, modules in groups.items():
        moments = _under(f"optimiser.{group}.", saved)
        names = [name for module in modules for name in sorted(weights, key=_order) if name.split(".")[0] == module]
        for key, old_key in (("exp_avg", "mean"), ("exp_avg_sq", "square")):
            by_weight = {name: moments[f"{old_key}{position}"] for position, name in enumerate(names)}
            for name, moment in _renamed_layers(by_weight).items():
                tensors[f"optimiser.{name}/{key}"] = moment
                tensors[f"optimiser.{name}/step"] = moments["steps"]
    return tensors


def _order(name: str) -> tuple[int, ...]:
    """In format 1: a module's own weights, then its encoder's, then its MLP's layers, and last their normalisations."""
    match = re.search(r"\.mlp\.(weight|bias|gain|offset)(\d+)$", name)
    if match:
        return 2, match[1] in ("gain", "offset"), int(match[2]), match[1] in ("bias", "offset")
    match = re.search(r"\.towers\.(\d+)\.(\d+)\.(weight|bias)$", name)
    if match:
        return 1, int(match[1]), int(match[2]), match[3] == "bias"
    return (0,)


def _renamed_layers(weights: Tensors) -> Tensors:
    """Format 1 numbered an MLP's tensors itself, and kept a normalisation with the layer before it."""
    renamed = {}
    for name, tensor in weights.items():
        match = re.fullmatch(r"(.*)mlp\.(weight|bias|gain|offset)(\d+)", name)
        if match:
            network, kind, layer = match.groups()
            name = f"{network}body.layers.{int(layer) + (kind in ('gain', 'offset'))}.{kind}"
            tensor = tensor.reshape(len(tensor), 1, -1) if kind == "bias" else tensor
        renamed[name] = tensor
    return renamed


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}
