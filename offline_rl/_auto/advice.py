"""What to tell a user of a dataset."""

from typing import Any

import numpy as np

from offline_rl._auto.survey import survey_of
from offline_rl._store.store import Store


def variety_facts(store: Store) -> dict[str, Any] | None:
    """How much the actions and the returns vary. That does not foretell what RL gains. None if there are no rewards."""
    if not store.manifest.has_rewards:
        return None
    survey = survey_of(store)
    text = f"given the observation, actions vary {survey.action_variety:.0%} as much as random ones would."
    if survey.return_spread == 0 and survey.usual_reward_share == 1:
        text += " Every episode earns the same, so no action is known to beat another."
    else:
        text += f" Returns vary by {survey.return_spread:.0%} of their size."
    measures = {name: getattr(survey, name) for name in ("action_variety", "predictability", "return_spread")}
    return measures | {"verdict": text}


def measure_facts(store: Store) -> dict[str, dict[str, Any]]:
    facts = {}
    for name, formula in store.manifest.measures.items():
        known = store.measure(name)[np.isfinite(store.measure(name))]
        facts[name] = {"formula": formula, "mean": float(known.mean()) if len(known) else None}
    return facts
