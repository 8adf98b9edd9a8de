"""All that it takes to open the manifests of earlier releases, in stores and in run folders."""

from typing import Any

from offline_rl._schema.specs import ON_REGISTERED_WRAPPERS


def migrated_manifest(record: dict[str, Any]) -> dict[str, Any]:
    # Before manifests had `has_rewards`, `collect` put a spec's wrappers on top of the registered ones, so that
    # they could act twice. Such data is scored in the environment that really made it.
    if "has_rewards" not in record and record.get("source", {}).get("kind") == "collect":
        environment = record.get("environment") or {}
        if environment.get("additional_wrappers"):
            return record | {"environment": environment | {ON_REGISTERED_WRAPPERS: True}}
    return record
