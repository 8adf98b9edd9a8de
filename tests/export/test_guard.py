"""The guard, the limits and the memory, in Python and in onnxruntime."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_rl
from offline_rl._policy.files import card_of, save_policy
from offline_rl._runs.run import Run
from offline_rl._schema.codec import NO_CHOICE
from tests.support.logs import NAME
from tests.support.oracle import tensors_of
from tests.support.runs import learner_of, read_policy
from tests.support.tank import SMALL, Exported, imported, tank_log

USUAL = {"level": 20.0, "echo": 20.0, "mode": "day"}
CHANGE = 0.7
DISTANCE = 1.5


def cloned(**settings):
    return offline_rl.train("bc", NAME, steps=2, out="run", **SMALL | settings)


def made_wild():
    """Its actor then swings between the bounds, so that only the limits can hold it."""
    file = Path("run/policies/last.safetensors")
    policy, step = read_policy(file)
    generator = torch.Generator().manual_seed(0)
    for network, size in ((policy.actor, 5), (policy.limits.logger, 0.5)):
        tensors_of(network.body)[-2].normal_(0, size, generator=generator)
    save_policy(file, policy.state_dict(), card_of(policy, step))
    return policy


def test_alarms_are_rare_on_new_episodes_and_certain_off_the_log():
    imported(tank_log(200))
    policy = offline_rl.load_policy(cloned())
    assert 0.98 < policy.act(tank_log(100, seed=1)).in_support.mean() < 1

    assert policy.act(USUAL) == (pytest.approx(policy(USUAL)), True)
    for odd in ({"level": 0}, {"level": 99, "echo": 99}, {"level": 17, "echo": 23}):
        action, in_support = policy.act(USUAL | odd)
        assert np.isfinite(action).all()
        assert in_support is False
    for dead in ({"level": math.nan}, {"echo": math.inf}, {"level": 1e39}, {"level": "Bad Input"}, {"mode": "dusk"}):
        action, in_support = policy.act(USUAL | dead)
        assert np.isnan(action).all()
        assert in_support is False


def test_guard_travels_with_the_run_and_is_fitted_again_if_it_is_lost():
    imported()
    run = cloned()
    expected = offline_rl.load_policy(run).act(tank_log(seed=1)).in_support
    guard = Path("run/guard.safetensors").rename("guard")
    assert (offline_rl.load_policy(run).act(tank_log(seed=1)).in_support == expected).all()
    offline_rl.remove(NAME, yes=True)
    assert offline_rl.load_policy(run).act(USUAL | {"level": 99}).in_support
    guard.rename("run/guard.safetensors")
    assert not offline_rl.load_policy(run).act(USUAL | {"level": 99}).in_support


def test_dark_camera_raises_an_alarm():
    pictures = np.random.default_rng(0).integers(0, 256, (200, 8, 8, 3), np.uint8)
    offline_rl.import_arrays(
        NAME,
        observations=pictures,
        actions=np.linspace(0, 1, 200),
        rewards=np.ones(200),
        episode_ids=np.arange(200) // 10,
    )
    policy = offline_rl.load_policy(cloned())
    assert policy.act(pictures[:50]).in_support.mean() > 0.9
    assert not policy.act(0 * pictures[0]).in_support


@pytest.mark.slow
def test_no_choice_is_given_for_a_dead_sensor():
    log = tank_log().assign(order=lambda log: np.where(log["order"] > 5, 7, 2), pump=lambda log: log["mode"])
    imported(log, "level,prev(order),prev(pump, 2)", action="order,pump", action_bounds=None, categorical="order")
    run = cloned()
    policy = offline_rl.load_policy(run)
    exported = Exported(offline_rl.export_policy(run))
    for level in (19, 22, math.nan, 20, 21):
        action, in_support = policy.act({"level": level})
        outputs = exported(pd.DataFrame({"level": [level]}))
        assert action == {"order": outputs["action/order"][0], "pump": outputs["action/pump"][0]}
        assert (action == {"order": NO_CHOICE, "pump": ""}) == math.isnan(level) == (not in_support)
        assert outputs["in_support"][0] == in_support


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 5.4e6])
def test_export_never_breaks_a_limit_and_agrees_with_the_loaded_policy(offset):
    log = tank_log().assign(order=lambda log: log["order"] + offset)
    imported(log, "level,echo,mode,prev(order, 2),prev(level),prev(mode, 3)", action_bounds=(offset, offset + 10))
    run = cloned(max_action_change=CHANGE, max_action_distance=f"order:{DISTANCE}")
    module = made_wild()
    export = offline_rl.export_policy(run)
    exported = Exported(export)
    policy = offline_rl.load_policy(run)
    assert export.details["limits"]["max_action_change"] == {"order": CHANGE}
    assert export.details["guard"]["ranges"]["level"] == pytest.approx([log["level"].min(), log["level"].max()], abs=2)
    cloned_actions = []
    policy._module.limits.logger.register_forward_hook(lambda _, __, action: cloned_actions.append(action.item()))
    reading = st.floats(14, 26) | st.floats(width=32) | st.sampled_from([0, -9999])
    fallback = st.none() | st.floats(0, 10, width=32)
    changes = []

    @settings(max_examples=150)
    @given(
        st.lists(st.tuples(reading, reading, st.sampled_from(["day", "night", "night", "dusk"]), fallback), max_size=12)
    )
    def check(steps):
        policy.reset()
        exported.state = {}
        last = math.nan
        for level, echo, mode, taken in steps:
            row = {"level": level, "echo": echo, "mode": mode}
            outputs = exported(pd.DataFrame([row]))
            decision = policy.act(row)
            action = outputs["action"].item() - offset
            assert outputs["in_support"].item() == decision.in_support
            assert action == pytest.approx(decision.action.item() - offset, abs=1e-3, nan_ok=True)
            assert math.isnan(action) == (not math.isfinite(level + echo) or mode == "dusk")
            if not math.isnan(action):
                low, high = (module.action_scaler.low.item(), module.action_scaler.high.item())
                logger = (high - low) * (cloned_actions[-1] + 1) / 2
                logger = logger if math.isnan(last) else np.clip(logger, last - CHANGE, last + CHANGE)
                assert 0 <= action <= 10
                assert not abs(action - last) > CHANGE
                assert abs(action - logger) <= DISTANCE + 1e-4
                changes.append(abs(action - last))
                last = action
            if taken is not None:
                policy.took(taken + offset)
                exported.state["state/last_action"][:] = taken + offset
                last = taken

    check()
    assert np.nanmax(changes) > 0.999 * CHANGE


def test_policy_remembers_what_training_showed_it():
    log = tank_log(2, 8)
    imported(log, ["level", "mode", "prev(order, 3)", "prev(level)", "PREV(mode,2)"])
    run = offline_rl.train("iql", NAME, steps=2, n_step=1, max_action_change=9.0, validation_fraction=0, **SMALL)
    batch = learner_of(Run.open(run.path)).data.batch(torch.arange(14))
    order = (log["order"] / 5 - 1).to_numpy()
    assert batch["observation"][:7, 3].tolist() == pytest.approx([0, 0, 0, *order[:4]], abs=1e-6)
    assert batch["observation"][7:, 4].tolist() == [0, 0, 0, 1, 1, 1, 1]
    torch.testing.assert_close(batch["next.observation"][:6], batch["observation"][1:7])

    policy = offline_rl.load_policy(run)
    seen = []
    policy._module.limits.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for _, episode in log.groupby("run"):
        policy.reset()
        for _, row in episode[:-1].iterrows():
            policy(row.to_dict())
            policy.took(row["order"])
    torch.testing.assert_close(torch.cat(seen), batch["observation"])
    with pytest.raises(offline_rl.OfflineRLError, match="one observation at a time"):
        policy(log)


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("bc max_action_change=fan:2", "names 'fan', which is no action"),
        ("bc max_action_change=-1", "not valid"),
        ("bc max_action_change=1 frame_stack=2", "cannot both give the past"),
        ("cql measure_limit=hot<=1%", "has only high"),
        ("cql measure_limit=high", "as in hot<=0.01"),
        ("cql measure_limit=high<=0.1 trust_region=false", "does not obey"),
        ("td3bc max_action_change=1", "It belongs to"),
    ],
)
def test_limit_that_would_not_hold_is_refused(cli, words, fault):
    imported(tank_log(3), measure="high: level > 23")
    cli("train", *words.split(), "--dataset", NAME).refused(fault)
    assert not Path("runs").exists()
