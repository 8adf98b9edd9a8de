"""Reading checkpoints of format 1, whose networks and optimiser were laid out otherwise."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offline_rl._core.tensor_files import with_prefix
from offline_rl._policy.files import renamed_from_format_1

_RENAMED = {"feed.generator": "generator.rows", "noise.cpu": "generator.noise", "acting": "acting"}


def from_format_1(old: Mapping[str, Tensor], record: Mapping[str, Any]) -> dict[str, Tensor]:
    saved = with_prefix("algorithm.", old)
    weights = {name: tensor for name, tensor in saved.items() if not name.startswith("optimiser.")}
    tensors = {f"algorithm.{name}": tensor for name, tensor in renamed_from_format_1(weights).items()}
    tensors["algorithm.updates"] = saved["optimiser.steps"]
    for group, names in _optimiser_groups(weights, record["settings"]).items():
        moments = with_prefix(f"optimiser.{group}.", saved)
        for key, old_key in (("exp_avg", "mean"), ("exp_avg_sq", "square")):
            by_weight = renamed_from_format_1({name: moments[f"{old_key}{n}"] for n, name in enumerate(names)})
            tensors |= {f"optimiser.{name}/{key}": moment for name, moment in by_weight.items()}
            tensors |= {f"optimiser.{name}/step": moments["steps"] for name in by_weight}
    for names, sums, count in record["means"]:
        tensors[f"means.{json.dumps(names)}"] = torch.tensor([*sums, count], dtype=torch.float64)
    tensors |= {f"sampler.priorities{name}": one for name, one in with_prefix("feed.priorities", old).items()}
    tensors |= {f"best.{name}": one for name, one in renamed_from_format_1(with_prefix("best.", old)).items()}
    return tensors | {new: old[name] for name, new in _RENAMED.items() if name in old}


def _optimiser_groups(weights: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Format 1 kept Adam's moments by position. These are the weights that the positions stood for."""

    def of(*modules: str) -> list[str]:
        return [
            name for module in modules for name in sorted((n for n in weights if n.split(".")[0] == module), key=_order)
        ]

    multiplier = ["log_multiplier"] if settings.get("target_gap") is not None else []
    return {"actor": of("actor", "log_entropy_weight"), "critics": of("critics", "state_value", *multiplier)}


def _order(name: str) -> tuple[int, ...]:
    """A module's own weights, then its encoder's, then its MLP's layers, and last their normalisations."""
    if match := re.search(r"\.mlp\.(weight|bias|gain|offset)(\d+)$", name):
        return 2, match[1] in ("gain", "offset"), int(match[2]), match[1] in ("bias", "offset")
    if match := re.search(r"\.towers\.(\d+)\.(\d+)\.(weight|bias)$", name):
        return 1, int(match[1]), int(match[2]), match[3] == "bias"
    return (0,)
