"""What `info` prints."""

import sys
from typing import Any

import numpy as np

from offline_rl._auto.advice import variety_facts
from offline_rl._cli.shared import aligned
from offline_rl._core.console import amount
from offline_rl._schema.codec import explained
from offline_rl._schema.manifest import Spread
from offline_rl._schema.spaces import describe
from offline_rl._store.store import Store

BINS, BAR_WIDTH = 10, 40


def facts_of(store: Store) -> dict[str, Any]:
    manifest, terminated = store.manifest, int(store.array("episodes/terminated").sum())
    details = manifest.model_dump(
        mode="json",
        include={
            "observations",
            "actions",
            "reference",
            "infos",
            "element_names",
            "coding",
            "has_rewards",
            "has_propensities",
        },
    )
    return store.summary() | details | {
        "environment": (manifest.scoring_environment or {}).get("id"),
        "lengths": Spread.of(store.array("episodes/steps")).model_dump(),
        "terminated_episodes": terminated,
        "truncated_episodes": manifest.episodes - terminated,
        "variety": variety_facts(store),
    }  # fmt: skip


def as_text(store: Store) -> str:
    manifest, facts = store.manifest, facts_of(store)
    ends = f"{facts['terminated_episodes']:,} terminate" if facts["terminated_episodes"] else "nothing terminates"
    reward_sum = f"{manifest.reward_sum:,.4f}" if abs(manifest.reward_sum) >= 0.1 else amount(manifest.reward_sum)
    rows = [
        ["observations", describe(manifest.observations, bounds=True)],
        ["actions", describe(manifest.actions, bounds=True)],
        ["environment", str(facts["environment"] or "none")],
        ["episodes", f"{manifest.episodes:,} ({ends}, {facts['truncated_episodes']:,} are truncated)"],
        ["steps", f"{manifest.steps:,}, giving {manifest.transitions:,} transitions"],
        ["reward sum", reward_sum if manifest.has_rewards else "none: it has no rewards, and serves only for cloning"],
        ["fingerprint", manifest.fingerprint],
        [
            "source",
            f"{manifest.source.get('kind')} {manifest.source.get('file') or manifest.source.get('revision', '')}",
        ],
    ]
    part = "{dataset_id}: {transitions:,} rows, mean return {mean}, fingerprint {fingerprint}"
    rows += [["", part.format(**one, mean=amount(one["mean_return"]))] for one in manifest.source.get("parts", [])]
    if reference := manifest.reference:
        rows.append(
            ["reference", f"0 is {amount(reference.low)} and 100 is {amount(reference.high)}, from {reference.name}"]
        )
    if manifest.infos:
        rows.append(["infos", ", ".join(map("/".join, manifest.infos))])
    if manifest.has_propensities:
        rows.append(["propensities", "logged"])
    sections = [
        f"{manifest.dataset_id}\n{aligned([['', *row] for row in rows])}",
        _bullets("Columns", explained(manifest.coding) if manifest.coding else ()),
        _histogram("Returns", store.array("episodes/return")) if manifest.has_rewards else "",
        _histogram("Lengths", store.array("episodes/steps")),
        f"Variety: {facts['variety']['verdict']}" if facts["variety"] else "",
        _bullets("Faults", manifest.faults) or "No faults found.",
        _bullets("Notes from conversion", manifest.notes),
    ]
    return "\n\n".join(filter(None, sections))


def _bullets(title: str, lines: tuple[str, ...]) -> str:
    return "\n".join([title, *(f"  - {line}" for line in lines)]) if lines else ""


def _histogram(title: str, values: np.ndarray) -> str:
    spread = Spread.of(values)
    if np.isclose(spread.min, spread.max, rtol=1e-9, atol=0):
        return f"{title}: all {spread.min:,.6g}"
    bins = min(BINS, int(spread.max - spread.min)) if values.dtype.kind == "i" else BINS
    counts, edges = np.histogram(values, bins)
    block = "\u2588" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    rows = [
        [
            "",
            f"{low:,.5g} to {high:,.5g}",
            f"{block * int(np.ceil(BAR_WIDTH * count / counts.max()))} {count:,}".strip(),
        ]
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
    return f"{title}: mean {spread.mean:,.6g}, std {spread.std:,.4g}\n{aligned(rows)}"
