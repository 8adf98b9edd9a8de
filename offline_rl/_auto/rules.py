"""What the preset `auto` chooses, and why. `docs/auto.md` explains the rules, and `benchmarks/suite.py` scores them."""

import math
from typing import Any, NamedTuple

from offline_rl._auto.survey import Survey
from offline_rl._settings.registry import RegisteredAlgorithm

ROWS_AN_UPDATE = 50
FEWEST_STEPS = 4000
MOST_STEPS = 20_000
FLOW_FACTOR = 4
USUAL_HORIZON = 100
SHORTEST_HORIZON = 10
LONGEST_HORIZON = 500
SPARSE_SHARE = 0.9
TARGET_RATE = 0.05
VALUE_SIZE = 30
FEWEST_EPISODES = 50
FEWEST_ROWS = 20_000
_OUR_SETTINGS = "offline_rl.algorithms.", "offline_rl._settings.schema"


class Choice(NamedTuple):
    values: dict[str, Any]
    reason: str


class Closeness(NamedTuple):
    """How closely to follow the logged actions, in each algorithm's terms."""

    inverse_temperature: float
    value_weight: float
    """Of Q over its size, against the mean squared distance to the logged action."""
    conservative_weight: float
    distillation_weight: float


CLONING = Closeness(0.1, 0.01, 0.3, 100)
CLOSELY = Closeness(0.3, 1, 0.3, 1)
MODERATELY = Closeness(1, 3, 0.3, 0.03)
FREELY = Closeness(2, 300, 0.1, 0.003)


def choices_for(entry: RegisteredAlgorithm, survey: Survey, replaces_rewards: bool = False) -> list[Choice]:
    """Only for the settings that this algorithm uses. One that a user's class adds may share a name with ours."""
    kind = entry.settings_class
    idle = kind.model_construct(**kind.default_values()).unused(survey.discrete, online=False)
    ours = (group for group in kind.__mro__ if group.__module__.startswith(_OUR_SETTINGS))
    keys = {key for group in ours for key in getattr(group, "model_fields", ())} - idle
    keys &= kind.model_fields.keys()  # A subclass may have dropped a setting of its groups.
    keys -= set() if hasattr(entry.algorithm, "td_target") else {"bounded_targets"}
    horizon, why = _horizon(survey)
    discount = round(1 - 1 / horizon, 3)
    choices = [
        _size(survey, has_flow="flow_steps" in keys),
        Choice({"discount": discount}, why),
        _backups(survey, in_sample=entry.family == "iql"),
        _critics(survey, discount),
        _closeness(survey),
        _shortcuts(),
    ]
    if replaces_rewards:
        keys -= {"n_step", "bounded_targets"}  # Both are made from the logged rewards.
    kept = (Choice({key: value for key, value in values.items() if key in keys}, reason) for values, reason in choices)
    return [choice for choice in kept if choice.values]


def _size(survey: Survey, has_flow: bool) -> Choice:
    """A flow takes longer than a plain actor to become as exact as the log."""
    steps = min(max(round(survey.transitions / ROWS_AN_UPDATE, -3), FEWEST_STEPS), MOST_STEPS)
    needs_room = steps > 5000 or (survey.inputs > 32 and survey.transitions >= FEWEST_ROWS)
    width = 256 if survey.inputs > 128 else 128 if needs_room else 64
    steps = int(min(steps * (FLOW_FACTOR if has_flow else 1), MOST_STEPS * 3 // 4 if width == 256 else MOST_STEPS))
    actor_rate, critic_rate = (3e-4, 3e-4) if survey.has_images else (2e-3 if width == 64 else 1e-3, 1e-3)
    values = {
        "steps": steps,
        "hidden_width": width,
        "batch_size": 64 if survey.has_images else 256,
        "actor_layers": 2,
        "critic_layers": 2,
        "actor_learning_rate": actor_rate,
        "critic_learning_rate": critic_rate,
        "cosine_schedule": True,
        "normalize_observations": True,
        "log_every": steps // 20,
        "eval_every": steps // 4,
    }
    return Choice(values, f"Sized for {survey.transitions:,} transitions of {survey.inputs:,} numbers each.")


def _horizon(survey: Survey) -> tuple[float, str]:
    length = f"episodes last about {survey.length:,.0f} steps"
    if SPARSE_SHARE < survey.usual_reward_share < 1 and survey.length > 2 * USUAL_HORIZON:
        horizon = min(survey.length / 2, LONGEST_HORIZON)
        return horizon, f"Rewards are sparse and {length}, so values look {horizon:,.0f} steps ahead."
    if survey.terminated_share < 0.5 and survey.length < USUAL_HORIZON:
        horizon = max(survey.length, SHORTEST_HORIZON)
        return horizon, f"The {length} and are cut off, so values look {horizon:,.0f} steps ahead."
    return USUAL_HORIZON, f"The {length}, and values look the usual {USUAL_HORIZON} ahead."


def _backups(survey: Survey, in_sample: bool) -> Choice:
    """Values that are `in_sample`, as IQL's, are those of logged actions anyway, and can follow the log for longer."""
    values = {"n_step": 10 if in_sample else 5, "target_update_rate": TARGET_RATE, "target_update_every": 1}
    if survey.is_random and survey.discrete and not in_sample:
        reason = "The logged actions look random, but after one step alone, safe choices would all be worth the same."
        return Choice(values | {"n_step": 3}, reason)
    if survey.is_random:
        reason = "The logged actions look random, so what followed them says little of a good policy."
        return Choice(values | {"n_step": 1}, reason)
    share = f"{survey.predictability:.0%}"
    return Choice(values, f"The observation explains {share} of the action, so logged steps can carry values far back.")


def _critics(survey: Survey, discount: float) -> Choice:
    size = survey.value_size(discount) or VALUE_SIZE
    values = {"reward_zero": survey.reward_zero, "reward_scale": _rounded(VALUE_SIZE / size, digits=6)}
    values |= {"critic_layer_norm": True, "bounded_targets": True}
    return Choice(
        values, f"Values of about {size:,.3g} become about {VALUE_SIZE}, and cannot run away on actions never tried."
    )


def _closeness(survey: Survey) -> Choice:
    spread = f"Returns vary by {survey.return_spread:.0%} of their size"
    if survey.episodes < FEWEST_EPISODES and survey.transitions < FEWEST_ROWS and not survey.is_random:
        level = CLONING
        reason = f"{survey.episodes} episodes are too few to trust a critic: all but clone the log."
    elif survey.is_random:
        level = FREELY
        reason = "Every action was tried everywhere: follow the critic, not the log."
    elif survey.is_deterministic:
        level = CLOSELY
        reason = "The log hardly shows what other actions do: follow it closely."
    elif survey.is_narrow:
        level = CLOSELY
        reason = f"{spread}, as with one policy: follow the log closely."
    else:
        level = MODERATELY
        reason = f"{spread}: prefer the log's better actions, and stay among them."
    values = {
        "normalize_advantages": True,
        "inverse_temperature": level.inverse_temperature,
        "expectile": 0.7,
        "conservative_weight": level.conservative_weight,
        "cloning_weight": _rounded(VALUE_SIZE / level.value_weight),
        "initial_entropy_weight": 0.03,
        "value_weight": level.value_weight,
        "normalize_q": True,
        "distillation_weight": level.distillation_weight,
        "actor_cloning_weight": _rounded(1 / (level.value_weight * survey.action_size)),
    }
    return Choice(values, reason)


def _shortcuts() -> Choice:
    values = {"proposals": 2, "penalty_fraction": 0.25, "penalty_draws": 1}
    return Choice(values, "With the cloning term, a rough estimate of the penalty is enough.")


def _rounded(value: float, digits: int = 2) -> float:
    """So that another machine's arithmetic chooses the same."""
    return round(value, digits - 1 - math.floor(math.log10(value)))
