"""What the preset `auto` chooses, and why. `docs/auto.md` explains the rules, and `benchmarks/d4rl.py` scores them.

No rule sorts logs into kinds. Each weight is a continuous function of what the survey measured.
"""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np

from offline_rl._auto.batch_use import BatchUse
from offline_rl._auto.survey import Survey
from offline_rl._auto.weighting import MILD, SHARP, return_weighting
from offline_rl._settings.registry import RegisteredAlgorithm
from offline_rl._settings.resolve import preset_values
from offline_rl.algorithms.base import overrides_relabelling

STEPS_PER_ROOT_ROW = 30
FEWEST_STEPS = 4000
MOST_STEPS = 30_000
MOST_WIDE_STEPS = 15_000
FLOW_FACTOR = 2
MODEL_FACTOR = 2.5
USUAL_HORIZON = 100
SHORTEST_HORIZON = 10
LONGEST_HORIZON = 333
TARGET_RATE = 0.05
VALUE_SIZE = 30
LEAST_RADIUS = 0.7
LEAST_IN_SAMPLE_RADIUS = 0.1
GUIDED_RADIUS = 1.7
UNGUIDED_RADIUS = 4
AMPLE_SHORTFALL = 0.2
AIMLESS_SHORTFALLS = (0.4, 0.7)
AMPLE_EPISODES = 100
AMPLE_ROWS = 40_000
EDGE_CAUTION = 4
SIZED_BY_QUICK = frozenset({"sacn", "edac", "dt", "gcbc", "gciql", "dreamer", "efficientzero"})
"""These share too little with the others for the rules, and take the sizes of the preset `quick`."""
QUICK_ROWS = 200_000
MOST_QUICK_FACTOR = 3
_OUR_SETTINGS = "offline_rl.algorithms.", "offline_rl._settings.schema"
# Whoever sets one of these wants the algorithm's own actor.
_OF_THE_OWN_ACTOR = {"cloning_weight", "warm_start_steps", "soft_backup", "initial_entropy_weight"}
_OF_THE_TRUST_REGION = {"trust_region", "trust_radius", "return_weighting", "actor_period", "edge_caution"}


class Choice(NamedTuple):
    values: dict[str, Any]
    reason: str


def choices_for(entry: RegisteredAlgorithm, survey: Survey, given: dict[str, Any], use: BatchUse) -> list[Choice]:
    """`given` has the values that later layers set, some of which the rules build on."""
    keys = _open_keys(entry, survey.discrete)
    if use.replaced:
        keys -= {"n_step", "bounded_targets", "return_weighting"}  # All are made from the logged rewards.
    if given.get("action_chunk", 1) > 1:
        keys -= {"n_step"}  # A backup already spans the chunk.
    wants_own_actor = use.skips_trust_region or any(given.get(key) for key in _OF_THE_OWN_ACTOR)
    if "trust_region" in keys and given.get("trust_region", not wants_own_actor):
        keys -= _OF_THE_OWN_ACTOR
    else:
        keys -= _OF_THE_TRUST_REGION

    if entry.family in SIZED_BY_QUICK:
        choices = [_quick_size(entry, survey, given)]
    else:
        horizon, why = _horizon(survey)
        discount = round(1 - 1 / horizon, 3)
        # A sharp weighting suits only the returns that were surveyed.
        has_other_returns = overrides_relabelling(entry.algorithm) or given.get("best_fraction", 1) < 1
        weighting = return_weighting(survey) if "return_weighting" in keys and not has_other_returns else MILD
        choices = [
            _size(survey, has_flow="flow_steps" in keys),
            Choice({"discount": discount}, why),
            _backups(survey, in_sample=entry.family in ("iql", "idql")),
            _critics(survey, given.get("discount", discount)),
            _distance_from_log(survey, weighting, "trust_region" in keys, in_sample=entry.family == "iql"),
            Choice({"huber_loss": False}, "Where outcomes are a matter of luck, values must fit their mean."),
            _light_penalty(survey),
            _caution(survey),
        ]
    if entry.family == "mobile":
        choices = _with_model(choices, survey, given)
    if overrides_relabelling(entry.algorithm):
        reason = "The rewards are known only once they have been relabelled."
        choices = _with(choices, Choice({"reward_zero": 0, "reward_scale": "auto"}, reason))
    steps = given.get("steps", choices[0].values["steps"])
    choices[0].values.update(log_every=max(steps // 20, 1), eval_every=max(steps // 4, FEWEST_STEPS // 4))
    kept = (Choice({key: value for key, value in values.items() if key in keys}, reason) for values, reason in choices)
    return [choice for choice in kept if choice.values]


def _with(choices: list[Choice], later: Choice) -> list[Choice]:
    """The later choice takes over any keys that it shares with the others."""
    kept = ({key: value for key, value in values.items() if key not in later.values} for values, _ in choices)
    return [*map(Choice, kept, (choice.reason for choice in choices)), later]


def _open_keys(entry: RegisteredAlgorithm, discrete: bool) -> set[str]:
    """The built-in settings that this algorithm uses, and to which a user's class gives no default of its own."""
    kind = entry.settings_class
    keys = set(kind.model_fields)
    inherited: set[str] = set()
    for group in kind.__mro__:
        if group.__module__.startswith(_OUR_SETTINGS):
            inherited.update(getattr(group, "model_fields", ()))
        else:
            keys -= _declared_by(group)
    defaults: dict[str, Any] = kind.default_values() | {"trust_region": True}
    idle = kind.model_construct(**defaults).unused(discrete, online=False)
    idle -= set() if discrete else _OF_THE_OWN_ACTOR
    if not hasattr(entry.algorithm, "td_target"):
        idle.add("bounded_targets")
    return (keys & inherited) - idle


def _declared_by(group: type) -> set[str]:
    return {*inspect.get_annotations(group), *vars(group).get("DEFAULTS", ())}


def _size(survey: Survey, has_flow: bool) -> Choice:
    """A flow takes longer than a plain actor to become as exact as the log."""
    needs_room = survey.transitions > 275_000 or (survey.inputs > 32 and survey.transitions >= 20_000)
    width = 256 if survey.inputs > 128 else 128 if needs_room else 64
    steps = max(round(STEPS_PER_ROOT_ROW * math.sqrt(survey.transitions), -3), FEWEST_STEPS)
    steps = min(steps * (FLOW_FACTOR if has_flow else 1), MOST_WIDE_STEPS if width == 256 else MOST_STEPS)
    actor_rate, critic_rate = (3e-4, 3e-4) if survey.has_images else (2e-3 if width == 64 else 1e-3, 1e-3)
    values = {
        "steps": int(steps),
        "hidden_width": width,
        "batch_size": 64 if survey.has_images else 256,
        "actor_layers": 2,
        "critic_layers": 2,
        "actor_learning_rate": actor_rate,
        "critic_learning_rate": critic_rate,
        "cosine_schedule": True,
        "normalize_observations": True,
    }
    return Choice(values, f"Sized for {survey.transitions:,} transitions of {survey.inputs:,} numbers each.")


def _quick_size(entry: RegisteredAlgorithm, survey: Survey, given: dict[str, Any]) -> Choice:
    values = preset_values(entry, "quick")
    if "sequence_length" in given:
        values.pop("imagination_starts", None)  # It must not be longer.
    factor = min(max(math.sqrt(survey.transitions / QUICK_ROWS), 1), MOST_QUICK_FACTOR)
    values["steps"] = int(round(int(values["steps"]) * factor, -2))
    return Choice(values, f"Sized for {survey.transitions:,} transitions, from the preset quick.")


def _horizon(survey: Survey) -> tuple[float, str]:
    """Values must see a termination coming, and must reach back from a rare reward."""
    ends = min(5 * survey.terminated_share, 1)
    rarity = min(max(2.5 * survey.usual_reward_share - 1.25, 0), 1) if survey.usual_reward_share < 1 else 0
    if_cut_off = min(max(survey.length, SHORTEST_HORIZON), USUAL_HORIZON)
    if_ending = min(max(survey.length, USUAL_HORIZON), LONGEST_HORIZON)
    if_sparse = min(max(2 * survey.length, USUAL_HORIZON), LONGEST_HORIZON)
    horizon = if_cut_off + max(ends * (if_ending - if_cut_off), rarity * (if_sparse - if_cut_off))
    return horizon, (
        f"Episodes last about {survey.length:,.0f} steps, {survey.terminated_share:.0%} of them terminate, and "
        f"{survey.usual_reward_share:.0%} of steps earn the same reward, so values look {horizon:,.0f} steps ahead."
    )


def _backups(survey: Survey, in_sample: bool) -> Choice:
    """Values that are `in_sample`, as IQL's, are those of logged actions anyway, and can follow the log for longer."""
    most = 10 if in_sample else 5
    # After one step alone, all safe choices are worth the same, and a greedy policy picks by the critic's error.
    fewest = 3 if survey.discrete and not in_sample else 1
    randomness = survey.coverage**8
    aimlessness = 0 if in_sample else _aimlessness(survey)
    n_step = round(most - (most - fewest) * max(randomness, aimlessness))
    values = {"n_step": n_step, "target_update_rate": TARGET_RATE, "target_update_every": 1}
    if aimlessness > randomness:
        return Choice(values, "The best episodes owe their rewards to luck, so what the log did next says little.")
    reason = f"The observation explains {survey.predictability:.0%} of the action. Random actions need short backups."
    return Choice(values, reason)


def _aimlessness(survey: Survey) -> float:
    """1 if good episodes fall far short of the best through no lasting skill: the log was not after this reward."""
    from_luck = survey.shortfall * (1 - survey.persistence)
    return float(np.interp(from_luck, AIMLESS_SHORTFALLS, (0, 1)))


def _critics(survey: Survey, discount: float) -> Choice:
    size = survey.value_size(discount) or VALUE_SIZE
    values = {"reward_zero": survey.reward_zero, "reward_scale": _rounded(VALUE_SIZE / size, digits=6)}
    values |= {"critic_layer_norm": True, "bounded_targets": True}
    return Choice(
        values, f"Values of about {size:,.3g} become about {VALUE_SIZE}, and cannot run away on actions never tried."
    )


def _distance_from_log(survey: Survey, weighting: float, has_trust_region: bool, in_sample: bool) -> Choice:
    """There is room to improve as far as good episodes fall short of the best, and few episodes show little."""
    room = max(min(survey.shortfall / AMPLE_SHORTFALL, 1), survey.coverage**4)
    evidence = min(max(survey.episodes / AMPLE_EPISODES, survey.transitions / AMPLE_ROWS), 1)
    # Where the best episodes owe their place to luck, imitating them gains nothing, and only the critics can help.
    luck = max(1 - survey.persistence, survey.coverage**8)
    most = GUIDED_RADIUS + (UNGUIDED_RADIUS - GUIDED_RADIUS) * luck
    # IQL's critics never meet the actor's own actions, so nothing corrects their slope there.
    least = LEAST_IN_SAMPLE_RADIUS if in_sample and has_trust_region else LEAST_RADIUS
    weighting *= evidence * survey.persistence
    # Many episodes that are all as good as the best leave little to gain, and the critics mostly know the others.
    sharpness = max(weighting / SHARP, 1)
    radius = _rounded((least + (most - least) * room) * (evidence / sharpness) ** 2)
    # An actor with no trust region gets a fixed weight of Q against cloning, which grows with the same measures.
    value_weight = _rounded(radius * (1 + 99 * survey.coverage**8))
    values = {
        "trust_region": True,
        "trust_radius": radius,
        "return_weighting": round(weighting, 2),
        "actor_period": 1 if sharpness > 1 else 2,  # Fewer rows of each batch then count.
        "normalize_advantages": True,
        "inverse_temperature": _rounded(0.3 * evidence if has_trust_region else min(value_weight / 3, 2)),
        "expectile": 0.7,
        "cloning_weight": _rounded(VALUE_SIZE / value_weight),
        "initial_entropy_weight": 0.03,
        "value_weight": value_weight,
        "normalize_q": True,
        "distillation_weight": _rounded(min(max(value_weight**-2, 0.003), 100)),
        "actor_cloning_weight": _rounded(1 / (value_weight * survey.action_size)),
    }
    reason = f"In {survey.episodes:,} episodes, a good one falls {survey.shortfall:.0%} short of the best"
    if has_trust_region:
        return Choice(values, f"{reason}. The actor imitates the better ones, and moves their actions uphill on Q.")
    return Choice(values, f"{reason}, which sets how far to leave the log.")


def _with_model(choices: list[Choice], survey: Survey, given: dict[str, Any]) -> list[Choice]:
    """For MOBILE. A short trial gets as short a fit."""
    size = choices[0].values
    fit = {"models": 4, "model_width": 128, "model_layers": 3, "model_learning_rate": 3e-3, "penalty_samples": 1}
    fit["model_steps"] = min(size["steps"], given.get("steps", math.inf))
    size["steps"] = int(MODEL_FACTOR * size["steps"])
    rollouts = {
        "rollout_length": 5,
        "inconsistency_weight": _rounded(0.5 + survey.terminated_share),
        "generated_size": min(max(survey.transitions // 4, 50_000), 250_000),
        "n_step": 1,
        "actor_learning_rate": 3e-4,
        "critic_learning_rate": 5e-4,
        "target_update_rate": 0.02,
        "critic_layer_norm": False,
    }
    choices = _with(choices, Choice(fit, "A smaller model is fitted in minutes."))
    return _with(choices, Choice(rollouts, "Only the critics' doubt keeps the actor near the log, so it goes slowly."))


def _caution(survey: Survey) -> Choice:
    values = {} if survey.has_environment else {"edge_caution": EDGE_CAUTION}
    return Choice(values, "No simulator can show what lies past the logged ranges, so the policy keeps within them.")


def _light_penalty(survey: Survey) -> Choice:
    weight = _rounded(0.3 - 0.2 * survey.coverage**4)
    values = {"conservative_weight": weight, "proposals": 2, "penalty_fraction": 0.125, "penalty_draws": 1}
    return Choice(values, "The policy already stays near the log, so a light and rough penalty is enough.")


def _rounded(value: float, digits: int = 2) -> float:
    """So that another machine's arithmetic chooses the same."""
    return round(value, digits - 1 - math.floor(math.log10(value)))
